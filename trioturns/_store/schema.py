"""The tables. A release must open what any earlier one stored: add a step to `_MIGRATIONS`."""

from __future__ import annotations

from typing import Final

from .database import Database, StoreFault

_VERSION_1: Final = """
-- One row. Every write locks it, so writes are serial. The counter orders queues, stamps
-- changes and gives fences. `settings` is its value when nodes or lanes last changed.
CREATE TABLE trioturns_meta (
    version bigint NOT NULL, counter bigint NOT NULL, settings bigint NOT NULL
);
INSERT INTO trioturns_meta VALUES (1, 0, 0);

CREATE TABLE trioturns_nodes (
    id text PRIMARY KEY, name text NOT NULL, url text,
    lease double precision NOT NULL, expires double precision NOT NULL
);

CREATE TABLE trioturns_lanes (
    name text PRIMARY KEY, size bigint NOT NULL, paused_until double precision
);

-- `changed` is stamped when there is news for the turn's node. A `status` with no
-- `ended_at` marks a dead node's turn, which `node` has taken over to run on_end.
CREATE TABLE trioturns_turns (
    id text PRIMARY KEY, node text NOT NULL, seq bigint NOT NULL,
    keys text NOT NULL, owner text, lane text, tags text NOT NULL,
    state text NOT NULL, status text, begun integer NOT NULL, has_keys integer NOT NULL,
    slot_seq bigint, has_slot integer NOT NULL DEFAULT 0, committed integer NOT NULL DEFAULT 0,
    stop text, forced integer NOT NULL DEFAULT 0, changed bigint,
    registered_at double precision NOT NULL, ended_at double precision
);
CREATE INDEX trioturns_turns_live ON trioturns_turns (node) WHERE ended_at IS NULL;
CREATE INDEX trioturns_turns_ended ON trioturns_turns (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX trioturns_turns_news ON trioturns_turns (node, changed) WHERE changed IS NOT NULL;
CREATE INDEX trioturns_turns_slots ON trioturns_turns (lane, has_slot, slot_seq)
    WHERE slot_seq IS NOT NULL;

-- The queue of each key. The lowest `seq` is its head.
CREATE TABLE trioturns_claims (
    name text NOT NULL, seq bigint NOT NULL, turn text NOT NULL, keys text NOT NULL,
    PRIMARY KEY (name, seq)
);

-- The journal. A cost is micros / 10^6 + femtos / 10^15, so that both databases add it up
-- exactly. No owner is the empty string.
CREATE TABLE trioturns_calls (
    id text PRIMARY KEY, turn text NOT NULL, owner text NOT NULL, model text NOT NULL,
    input_tokens bigint NOT NULL, output_tokens bigint NOT NULL, cached_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL, reasoning_tokens bigint NOT NULL,
    micros bigint, femtos bigint, accuracy text NOT NULL,
    started_at double precision NOT NULL, settled integer NOT NULL
);
CREATE INDEX trioturns_calls_turn ON trioturns_calls (turn);
CREATE INDEX trioturns_calls_time ON trioturns_calls (started_at);
CREATE INDEX trioturns_calls_owner ON trioturns_calls (owner, started_at);

-- The journal's totals for each owner and UTC day, kept in the same transactions.
CREATE TABLE trioturns_spend (
    owner text NOT NULL, day_number bigint NOT NULL, accuracy text NOT NULL,
    calls bigint NOT NULL, input_tokens bigint NOT NULL, output_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL, micros bigint NOT NULL, femtos bigint NOT NULL,
    unpriced bigint NOT NULL, turns bigint NOT NULL,
    PRIMARY KEY (owner, day_number, accuracy)
);
CREATE INDEX trioturns_spend_day ON trioturns_spend (day_number)
"""

_MIGRATIONS: Final = (_VERSION_1,)
VERSION: Final = len(_MIGRATIONS)


def check_version(found: int) -> None:
    if found > VERSION:
        raise StoreFault(
            f"it has schema version {found}, and this trioturns knows up to {VERSION}: "
            "upgrade trioturns"
        )


def prepare(database: Database) -> None:
    """Bring the schema up to date. Any number of nodes may do this at once."""
    if _version(database) < VERSION:
        database.begin_schema_change()
        for migration in _MIGRATIONS[_version(database) :]:
            for statement in migration.split(";"):
                database.run(statement)
        database.commit()


def _version(database: Database) -> int:
    if not database.has_table("trioturns_meta"):
        return 0
    version: int = database.run("SELECT version FROM trioturns_meta")[0][0]
    check_version(version)
    return version
