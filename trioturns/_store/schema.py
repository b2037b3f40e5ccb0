"""The tables. A release must open what any earlier one stored: add a step to `_UPGRADES`.

A new store goes through every format in turn, so it is the same as an upgraded one.

======================  ====================================================  ================
``trioturns_``          has a row for each                                    written under
======================  ====================================================  ================
``meta``                store: its format, and SQLite's last fence
``nodes``               node, with its lease                                  the row's lock
``writers``             node: the number of its last write                    the node's lock
``turns``               turn, live or in the history                          its node's lock
``past_keys``           key of each turn in the history                       its node's lock
``endings``             minute or hour, status and node: a count of turns     the node's lock
``claims``              place in a key's queue. The lowest ``seq`` holds it   the key's lock
``lanes``, ``slots``    shared lane, and each turn that has or wants a slot   the lane's lock
``resumables``          resumable turn that has not ended                     its node's lock
``stops``               such a turn, and each node that has stopped it        that node's lock
``questions``           open question, and each turn that shows it            its home's lock
``news``                thing that a node has yet to hear                     no lock
``calls``               model call: the journal                               its node's lock
``totals``              owner, day, model and accuracy: the journal's sums    the owner's lock
======================  ====================================================  ================

Every table has a primary key, without which logical replication refuses updates.
"""

from __future__ import annotations

import math
from typing import Final

from .database import Database, StoreFault

_FORMAT_1: Final = """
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
CREATE TABLE trioturns_claims (
    name text NOT NULL, seq bigint NOT NULL, turn text NOT NULL, keys text NOT NULL,
    PRIMARY KEY (name, seq)
);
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
CREATE TABLE trioturns_spend (
    owner text NOT NULL, day_number bigint NOT NULL, accuracy text NOT NULL,
    calls bigint NOT NULL, input_tokens bigint NOT NULL, output_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL, micros bigint NOT NULL, femtos bigint NOT NULL,
    unpriced bigint NOT NULL, turns bigint NOT NULL,
    PRIMARY KEY (owner, day_number, accuracy)
);
CREATE INDEX trioturns_spend_day ON trioturns_spend (day_number)
"""

_FORMAT_2: Final = """
ALTER TABLE trioturns_meta DROP COLUMN settings;
-- When the server that last gave a fence was started.
ALTER TABLE trioturns_meta ADD COLUMN server_started double precision NOT NULL DEFAULT 0;

-- Format 1 does not say which nodes had an on_end, so any node may recover their turns.
ALTER TABLE trioturns_nodes ADD COLUMN has_on_end integer NOT NULL DEFAULT 0;
CREATE TABLE trioturns_writers (node text PRIMARY KEY, number bigint NOT NULL);

CREATE TABLE trioturns_slots (
    turn text PRIMARY KEY, lane text NOT NULL, granted integer NOT NULL, seq bigint NOT NULL
);
CREATE INDEX trioturns_slots_queue ON trioturns_slots (lane, granted, seq);
INSERT INTO trioturns_slots
    SELECT id, lane, has_slot, slot_seq FROM trioturns_turns WHERE slot_seq IS NOT NULL;

-- Whether a turn behind it has already stopped it as replaced.
ALTER TABLE trioturns_claims ADD COLUMN displaced integer NOT NULL DEFAULT 0;
CREATE INDEX trioturns_claims_turn ON trioturns_claims (turn);

-- A `status` with no `ended_at` marks the turn of a dead node, which `node` has taken over to
-- run on_end. `seq` orders the turns that one node registered at one time.
DROP INDEX trioturns_turns_news;
DROP INDEX trioturns_turns_slots;
ALTER TABLE trioturns_turns DROP COLUMN has_keys;
ALTER TABLE trioturns_turns DROP COLUMN slot_seq;
ALTER TABLE trioturns_turns DROP COLUMN has_slot;
ALTER TABLE trioturns_turns DROP COLUMN changed;
ALTER TABLE trioturns_turns DROP COLUMN stop;
ALTER TABLE trioturns_turns DROP COLUMN forced;

-- History. `name` is that of the function, `timeline` is JSON, and `left_alive` is `Ending.left`.
ALTER TABLE trioturns_turns ADD COLUMN name text;
ALTER TABLE trioturns_turns ADD COLUMN node_name text;
ALTER TABLE trioturns_turns ADD COLUMN parent text;
ALTER TABLE trioturns_turns ADD COLUMN started_at double precision;
ALTER TABLE trioturns_turns ADD COLUMN timeline text;
ALTER TABLE trioturns_turns ADD COLUMN reason text;
ALTER TABLE trioturns_turns ADD COLUMN crash text;
ALTER TABLE trioturns_turns ADD COLUMN left_alive integer NOT NULL DEFAULT 0;
ALTER TABLE trioturns_turns ADD COLUMN micros numeric;
ALTER TABLE trioturns_turns ADD COLUMN femtos bigint;
ALTER TABLE trioturns_turns ADD COLUMN input_tokens bigint;
ALTER TABLE trioturns_turns ADD COLUMN output_tokens bigint;
ALTER TABLE trioturns_turns ADD COLUMN accuracy text;
ALTER TABLE trioturns_turns ADD COLUMN attempt integer NOT NULL DEFAULT 1;
ALTER TABLE trioturns_turns ADD COLUMN kept_until double precision;
UPDATE trioturns_turns SET kept_until = ended_at;
DROP INDEX trioturns_turns_ended;
CREATE INDEX trioturns_turns_kept ON trioturns_turns (kept_until) WHERE kept_until IS NOT NULL;
CREATE INDEX trioturns_turns_status ON trioturns_turns (status, ended_at)
    WHERE ended_at IS NOT NULL;
CREATE INDEX trioturns_turns_owner ON trioturns_turns (owner, status, ended_at)
    WHERE ended_at IS NOT NULL AND owner IS NOT NULL;
CREATE INDEX trioturns_turns_parent ON trioturns_turns (parent, status, ended_at)
    WHERE parent IS NOT NULL;
-- `owner` is only the start of the owner, so that an index entry is never too long.
CREATE TABLE trioturns_past_keys (
    name text NOT NULL, status text NOT NULL, ended_at double precision NOT NULL,
    turn text NOT NULL, owner text, kept_until double precision NOT NULL,
    PRIMARY KEY (name, status, ended_at, turn)
);
CREATE INDEX trioturns_past_keys_owner ON trioturns_past_keys (name, owner, status, ended_at)
    WHERE owner IS NOT NULL;
CREATE INDEX trioturns_past_keys_kept ON trioturns_past_keys (kept_until);
-- How many turns ended in the `width` seconds from `start`. Nodes share no row.
CREATE TABLE trioturns_endings (
    width bigint NOT NULL, start bigint NOT NULL, status text NOT NULL, node text NOT NULL,
    turns bigint NOT NULL, kept_until double precision NOT NULL,
    PRIMARY KEY (width, start, status, node)
);
CREATE INDEX trioturns_endings_kept ON trioturns_endings (kept_until);

-- `resumables.py` explains these. `arguments`, `options` and `progress` are JSON. A turn is on
-- offer if it has `offered_until`. No lane is the empty string.
CREATE TABLE trioturns_resumables (
    turn text PRIMARY KEY, name text NOT NULL, arguments text NOT NULL, options text NOT NULL,
    lane text NOT NULL, registered_at double precision NOT NULL, seq bigint NOT NULL,
    deaths_left bigint NOT NULL, patience double precision NOT NULL, has_on_end integer NOT NULL,
    progress text, time_left double precision, verdict text, offered_until double precision
);
CREATE INDEX trioturns_resumables_offered ON trioturns_resumables (name, lane, registered_at, seq)
    WHERE offered_until IS NOT NULL;
CREATE INDEX trioturns_resumables_due ON trioturns_resumables (offered_until)
    WHERE offered_until IS NOT NULL;
CREATE TABLE trioturns_stops (
    turn text NOT NULL, node text NOT NULL, reason text NOT NULL, PRIMARY KEY (turn, node)
);

-- `questions.py` explains these. An answer is sealed for `public_key`, unless that is empty.
CREATE TABLE trioturns_questions (
    turn text NOT NULL, id text NOT NULL, home text NOT NULL, asking text NOT NULL,
    attempt integer NOT NULL, public_key text NOT NULL, answer text, PRIMARY KEY (turn, id)
);
CREATE INDEX trioturns_questions_home ON trioturns_questions (home);

-- A cost is micros / 10^6 + femtos / 10^15, so that both databases add it up exactly. No owner
-- is the empty string. `open_on` is the node that has yet to settle the row.
ALTER TABLE trioturns_calls ADD COLUMN provider text;
ALTER TABLE trioturns_calls ADD COLUMN response_model text;
ALTER TABLE trioturns_calls ADD COLUMN open_on text;
ALTER TABLE trioturns_calls DROP COLUMN settled;
CREATE INDEX trioturns_calls_open ON trioturns_calls (open_on) WHERE open_on IS NOT NULL;

-- `part` is empty, but for calls with no owner. Those go in a part for each node, so that
-- they share no row. Counts of turns have no model. A sum of micros can outgrow a bigint.
CREATE TABLE trioturns_totals (
    owner text NOT NULL, day_number bigint NOT NULL, model text NOT NULL,
    accuracy text NOT NULL, part text NOT NULL,
    calls bigint NOT NULL, input_tokens bigint NOT NULL, output_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL, micros numeric NOT NULL, femtos bigint NOT NULL,
    unpriced bigint NOT NULL, turns bigint NOT NULL,
    PRIMARY KEY (owner, day_number, model, accuracy, part)
);
CREATE INDEX trioturns_totals_day ON trioturns_totals (day_number);
INSERT INTO trioturns_totals
    SELECT owner, $floor(started_at / 86400), model, accuracy, '', count(*), sum(input_tokens),
        sum(output_tokens), sum(cached_tokens), coalesce(sum(micros), 0),
        coalesce(sum(femtos), 0), count(*) - count(micros), 0
    FROM trioturns_calls WHERE model <> '' GROUP BY 1, 2, 3, 4;
-- What is left of the old totals is their turns, and any calls whose rows were deleted.
INSERT INTO trioturns_totals
    SELECT owner, day_number, '', accuracy, '', sum(calls), sum(input_tokens), sum(output_tokens),
        sum(cached_tokens), sum(micros), sum(femtos), sum(unpriced), sum(turns)
    FROM (
        SELECT * FROM trioturns_spend UNION ALL
        SELECT owner, day_number, accuracy, -calls, -input_tokens, -output_tokens,
            -cached_tokens, -micros, -femtos, -unpriced, 0 FROM trioturns_totals
    ) AS both_tables GROUP BY 1, 2, 4 HAVING sum(calls) <> 0 OR sum(turns) <> 0;
DROP TABLE trioturns_spend
"""

_FORMAT_2_ON_SQLITE: Final = """
CREATE TABLE trioturns_news (
    id integer PRIMARY KEY AUTOINCREMENT, node text NOT NULL, kind text NOT NULL,
    turn text, detail text
);
CREATE INDEX trioturns_news_node ON trioturns_news (node)
"""

_FORMAT_2_ON_POSTGRES: Final = """
ALTER TABLE trioturns_meta ADD PRIMARY KEY (version);
-- It gives fences, and the ids of news.
CREATE SEQUENCE trioturns_numbers OWNED BY trioturns_meta.counter;
CREATE TABLE trioturns_news (
    id bigint NOT NULL DEFAULT nextval('trioturns_numbers'), node text NOT NULL,
    kind text NOT NULL, turn text, detail text, PRIMARY KEY (node, id)
)
"""

#: For each format, what leads to it from the one before: on both databases, and then on each.
_UPGRADES: Final[tuple[tuple[str, dict[str, str]], ...]] = (
    (_FORMAT_1, {}),
    (_FORMAT_2, {"sqlite": _FORMAT_2_ON_SQLITE, "postgres": _FORMAT_2_ON_POSTGRES}),
)
VERSION: Final = len(_UPGRADES)


def check_version(found: int) -> None:
    if found > VERSION:
        raise StoreFault(
            f"it has schema version {found}, and this trioturns knows up to {VERSION}: "
            "upgrade trioturns"
        )


def version_of(database: Database) -> int:
    """Return the store's format, which is 0 for an empty database."""
    if not database.has_table("trioturns_meta"):
        return 0
    version: int = database.run("SELECT version FROM trioturns_meta")[0]["version"]
    check_version(version)
    return version


def upgrade(database: Database) -> None:
    """Bring the format up to date, wholly or not at all. Many nodes may do this at once."""
    database.begin_schema_change()
    if (version := version_of(database)) < VERSION:
        if version:
            _refuse_if_in_use(database)  # Before the lock too, which would hold live nodes up.
            database.exclude_writers()
            _refuse_if_in_use(database)
        scripts = []
        for common, special in _UPGRADES[version:]:
            scripts += [common, special.get(database.NAME, "")]
        scripts.append(f"UPDATE trioturns_meta SET version = {VERSION}")  # noqa: S608
        database.run_script(";".join(scripts))
    database.run("COMMIT")


def _refuse_if_in_use(database: Database) -> None:
    """An older node would go on with its turns, and know nothing of the new tables."""
    [live] = database.run(
        "SELECT count(*) AS nodes, max(expires) - $now AS lease FROM trioturns_nodes "
        "WHERE expires > $now"
    )
    if live["nodes"]:
        raise StoreFault(
            f"its format must be upgraded, and an older trioturns has {live['nodes']} node(s) on "
            "it: close them all, and then open this one. If they were killed, their leases "
            f"lapse in {math.ceil(live['lease'])} s"
        )
