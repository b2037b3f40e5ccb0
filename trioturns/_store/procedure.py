"""The stored procedure through which PostgreSQL runs a whole `Transaction`.

It is put together from every `Operation`, and has no rules of its own. What it gives is this:

- It starts when the whole request has arrived, and commits before it answers. So a node that
  is slow, paused or far away keeps no lock from the others.
- The server keeps its plans, so the client needs no prepared statement, and its settings end
  with its transaction. So it works through a pooler, and leaves nothing on the connection.

Its name holds a hash of its text, so two releases that share a database each have their own.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from typing import Final

from .database import LOCK_TIMEOUT, Database, Operation, Transaction, returns_rows, to_json

OUT_OF_STEP: Final = "TT001"
#: The first half of each advisory lock's number, which keeps ours apart from the application's.
LOCK_SPACE: Final = int.from_bytes(b"turn")

_BODY: Final = """
DECLARE
    _me text := _data->>'node';
    _started float8 := date_part('epoch', pg_postmaster_start_time());
    _operation jsonb; _rows jsonb; _answer jsonb; _answers jsonb[] := '{{}}';
BEGIN
    -- Each statement must see what was committed while this one waited for its locks.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    -- The live tables grow from nothing in seconds, long before statistics catch up. Every
    -- statement is written for an index, so the planner is given no other choice.
    SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off;
    SET LOCAL enable_material = off; SET LOCAL jit = off;
    -- Or it could still read a whole table, by way of an index that has all the columns it needs.
    SET LOCAL enable_indexonlyscan = off;
    SET LOCAL plan_cache_mode = force_generic_plan;
    SET LOCAL lock_timeout = {lock_timeout};
    IF (_data->'writes')::boolean THEN
        -- A key, a fence or a journal row that a crash could take back is worth nothing.
        IF current_setting('synchronous_commit') = 'off' THEN
            SET LOCAL synchronous_commit = on;
        END IF;
        -- Only a warning tells of a commit that has stopped waiting for its standby.
        SET LOCAL client_min_messages = warning;
        -- This server may be a standby that never heard of the last fences. Fewer than one is
        -- given in a microsecond, so the clock is ahead of them all. Other writers wait here.
        UPDATE trioturns_meta SET server_started = _started WHERE server_started <> _started;
        IF FOUND THEN
            PERFORM setval('trioturns_numbers', greatest(
                nextval('trioturns_numbers'), ($now * 1e6)::bigint, counter)) FROM trioturns_meta;
        END IF;
        PERFORM pg_advisory_xact_lock({lock_space}, value::integer)
        FROM jsonb_array_elements(_data->'locks');
    END IF;
    FOR _operation IN SELECT jsonb_array_elements(_data->'operations') LOOP
        _rows := _operation->1;
        _answer := NULL;
        CASE (_operation->0)::integer
{cases}
        END CASE;
        _answers := array_append(_answers, coalesce(_answer, '[]'));
    END LOOP;
    _data := to_jsonb(_answers);
    COMMIT;
END"""


class Procedure:
    """The procedure's name and tables, the statement that creates it, and its argument."""

    def __init__(self, dialect: type[Database]) -> None:
        cases = {operation: _case(operation, dialect) for operation in Operation.ALL}
        in_order = sorted(cases, key=cases.__getitem__)  # Whatever the order of imports was.
        self._numbers = {operation: number for number, operation in enumerate(in_order)}
        body = dialect.translate(_BODY).format(
            lock_timeout=int(LOCK_TIMEOUT * 1000),
            lock_space=LOCK_SPACE,
            cases="\n".join(
                f"WHEN {n} THEN\n{cases[operation]}" for operation, n in self._numbers.items()
            ),
        )
        self.name = f"trioturns_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
        self.tables = frozenset(re.findall(rb"trioturns_\w+", body.encode()))
        self.definition = (
            f"CREATE OR REPLACE PROCEDURE {self.name}(INOUT _data jsonb) "
            f"LANGUAGE plpgsql AS $${body}$$"
        )

    def argument(self, transaction: Transaction) -> str:
        """Return a transaction as JSON. Its locks are sorted, so that no two calls can deadlock."""
        return to_json(
            {
                "node": transaction.node,
                "writes": transaction.writes,
                "locks": sorted(map(lock_number, transaction.locks)),
                "operations": [
                    (self._numbers[operation], rows) for operation, rows in transaction.operations
                ],
            }
        )


def _case(operation: Operation, dialect: type[Database]) -> str:
    lines = []
    statements = operation.on_postgres
    for statement in statements:
        text = dialect.translate(statement, operation.columns)
        if returns_rows(statement):
            text = f"WITH answer AS ({text}) SELECT jsonb_agg(answer) INTO _answer FROM answer"  # noqa: S608
        lines.append(f"{text};")
    found = "_answer IS NOT NULL" if returns_rows(statements[0]) else "FOUND"
    if operation.required:
        lines.insert(1, f"IF NOT ({found}) THEN RAISE SQLSTATE '{OUT_OF_STEP}'; END IF;")
    if operation.guarded:
        lines = [lines[0], f"IF {found} THEN", *lines[1:], "END IF;"]
    return "\n".join(lines)


def lock_number(name: str) -> int:
    """Two names with one number only wait for each other when they need not."""
    return zlib.crc32(name.encode()) >> 1
