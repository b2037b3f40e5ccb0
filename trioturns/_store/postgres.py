"""PostgreSQL, through psycopg's sync API: its async one does not run on trio."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
from collections.abc import Iterable
from typing import Final

import psycopg
import psycopg.conninfo

from .database import LOCK_TIMEOUT, Database, Locked, Row, StoreFault

_DEFAULTS: Final = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
    "application_name": "trioturns",
    "client_encoding": "UTF8",
}
_SETTINGS: Final = (
    f"SET lock_timeout = {int(LOCK_TIMEOUT * 1000)};"
    # A node that is paused in a transaction must not keep the lock from the others.
    "SET idle_in_transaction_session_timeout = 2000;"
    "SET statement_timeout = 30000;"
    # The live tables grow from nothing in seconds, long before statistics catch up. Every
    # statement is written for an index, so the planner is given no other choice.
    "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;"
    "SET enable_bitmapscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan"
)
_SCHEMA_LOCK: Final = int.from_bytes(b"trioturn")

#: libpq quotes parts of the URL in its messages, so only these phrases are passed on.
_SAFE_PHRASES: Final = re.compile(
    "password authentication failed|no password supplied|does not exist|connection refused"
    "|timeout expired|permission denied|too many (clients|connections)|no space left"
    "|(resolve|translate) host|no pg_hba.conf entry|is (starting up|shutting down)|read-only"
    "|closed the connection|terminating connection|certificate",
    re.IGNORECASE,
)


def _fault(error: psycopg.Error) -> StoreFault:
    phrase = _SAFE_PHRASES.search(str(error))
    kind = Locked if isinstance(error, psycopg.errors.LockNotAvailable) else StoreFault
    return kind(type(error).__name__ + (f" ({phrase[0].lower()})" if phrase else ""))


class Postgres(Database):
    NOW = "date_part('epoch', clock_timestamp())"
    AMONG = "= ANY (ARRAY(SELECT json_array_elements_text(?::json)))"
    # A plain equality lets the planner read a whole index for each row, if its statistics
    # were taken while the table was empty.
    IS = "= ANY (ARRAY[{}])"
    DROP_CLAIMS = """DELETE FROM trioturns_claims AS claim
        USING $rows(name text, seq bigint) AS gone
        WHERE claim.name $is(gone.name) AND claim.seq = gone.seq"""

    def __init__(self, url: str) -> None:
        try:
            settings = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            raise StoreFault("the URL is malformed: percent-encode special characters") from None
        try:
            conninfo = psycopg.conninfo.make_conninfo("", **settings)
            self._connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=1)
        except psycopg.Error as error:
            raise _fault(error) from None
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._cursor = psycopg.RawCursor(self._connection)
        try:
            self.run(_SETTINGS)
        except BaseException:
            self.close()
            raise

    @classmethod
    def _finish(cls, statement: str) -> str:
        numbers = itertools.count(1)
        return re.sub(r"\?", lambda _: f"${next(numbers)}", statement)

    @classmethod
    def _rows(cls, columns: list[list[str]]) -> str:
        fields = (f"(value->>{n})::{kind} AS {name}" for n, (name, kind) in enumerate(columns))
        return f"(SELECT {', '.join(fields)} FROM jsonb_array_elements(?::jsonb))"  # noqa: S608

    def _execute(self, statement: str, parameters: list[object]) -> list[Row]:
        try:
            cursor = self._cursor.execute(statement.encode(), parameters or None)
            return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            raise _fault(error) from None

    def begin(self, *, flush: bool) -> None:
        self.run("BEGIN ISOLATION LEVEL READ COMMITTED")

    def begin_schema_change(self) -> None:
        self.begin(flush=True)
        self.run("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    def has_table(self, name: str) -> bool:
        tables = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.run(tables, name))

    def listen(self, node: str) -> int:
        self._connection.add_notify_handler(lambda _: setattr(self, "poked", True))
        self.run(f"LISTEN trioturns_{node}")
        return self._socket.fileno()

    def poke(self, nodes: Iterable[str]) -> None:
        self.run(
            "SELECT pg_notify('trioturns_' || id, '') FROM $rows(id text) AS nodes",
            [[node] for node in nodes],
        )

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):  # A server that hangs would not hear a cancel.
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()
