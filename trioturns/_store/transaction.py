"""The turns' part of one write: stops, releases, keys and shared lanes.

Every write holds the one lock of the store, so this reads, decides in Python and writes
with nobody in between. Each step is a fixed number of statements for the whole batch.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping

from .._core.lifecycle import Reason, Status
from .._core.refusals import LaneFull, OverBudget, Refused
from . import queries
from .batch import Ask, Batch, Registration, StopRequest
from .database import Database, Row, to_json
from .journal import Journal
from .keys import Claim, can_take, holders_after
from .protocol import may_act

_REGISTER = """
    INSERT INTO trioturns_turns (id, seq, keys, owner, lane, tags, state, begun, has_keys,
        slot_seq, has_slot, node, registered_at)
    SELECT *, CAST(? AS text), CAST(? AS double precision) FROM $rows(
        id text, seq bigint, keys text, owner text, lane text, tags text, state text,
        begun integer, has_keys integer, slot_seq bigint, has_slot integer) AS turns"""
_HEADS = """
    SELECT claim.name, claim.turn, claim.keys
    FROM $rows(name text) AS wanted CROSS JOIN trioturns_claims AS claim
    WHERE claim.name $is(wanted.name)
    AND claim.seq = (SELECT min(seq) FROM trioturns_claims WHERE name = wanted.name)"""
#: Ends a statement that changes this node's live turns, and never those taken from it.
_MINE = "WHERE id $among AND node = ? AND state <> 'ended'"


class Transaction:
    def __init__(self, database: Database, node: str, now: float, numbers: Iterator[int]) -> None:
        self._database = database
        self._node = node
        self._now = now
        self._numbers = numbers
        self.stamp = next(numbers)
        #: The nodes that have news.
        self.told: set[str] = set()
        self._heads: dict[str, Claim | None] = {}
        self._lanes: set[str] = set()

    def apply(self, batch: Batch, journal: Journal) -> None:
        """Stops come first, so that a release grants nothing to a turn that they stop."""
        asks, tells = batch.asks, batch.tells
        self._stop(batch)
        self._note(batch)
        if tells.releases:
            self._release(tells.releases)
        self._change_lanes(batch)
        self._fill_lanes()
        if tells.settlements:
            journal.settle(list(tells.settlements.values()))
        owners = [ask.question.turn.options.owner for ask in asks.registrations]
        journal.load_spending(owners + [ask.question[1] for ask in asks.calls])
        if asks.registrations:
            self._register(asks.registrations, journal)
        for call in asks.calls:
            call.answer = journal.open(*call.question)
        journal.write()
        if asks.fences:
            self._fence(asks.fences)

    def _tell(self, change: str, turn_ids: list[str], *values: object) -> None:
        """Change live turns, and stamp them so that their nodes find out."""
        if turn_ids:
            rows = self._database.run(
                f"UPDATE trioturns_turns SET {change}, changed = ? "  # noqa: S608
                "WHERE id $among AND status IS NULL RETURNING node",
                *(*values, self.stamp, turn_ids),
            )
            self.told.update(node for (node,) in rows)

    # Stops

    def _stop(self, batch: Batch) -> None:
        flags: dict[tuple[Reason, bool], list[str]] = {}

        def flag(request: StopRequest, turn_ids: list[str]) -> None:
            flags.setdefault((request.reason, request.force), []).extend(turn_ids)

        if stops := batch.asks.stops:
            found = queries.find(
                self._database, [(a.question.target, a.question.by) for a in stops]
            )
            for stop, whereabouts in zip(stops, found, strict=True):
                stop.answer = whereabouts
                flag(stop.question, [stop.question.target] * (whereabouts is not None))
        for ask in batch.asks.key_stops:
            queue = self._database.run(
                "SELECT turn, owner FROM trioturns_claims JOIN trioturns_turns ON id $is(turn) "
                "WHERE name = ? ORDER BY trioturns_claims.seq",
                ask.question.target,
            )
            ask.answer = [turn for turn, owner in queue if may_act(ask.question.by, owner)]
            flag(ask.question, ask.answer)
        if batch.tells.displacers:
            flags[Reason.REPLACED, False] = self._displaced(batch.tells.displacers)
        for (reason, force), turn_ids in flags.items():
            self._tell(
                "stop = coalesce(stop, ?), forced = forced | ?", turn_ids, reason.value, int(force)
            )

    def _displaced(self, displacers: dict[str, str]) -> list[str]:
        rows = self._database.run(
            "SELECT id, seq FROM trioturns_turns WHERE id $among", list(displacers)
        )
        newest = {displacers[turn_id]: seq for turn_id, seq in sorted(rows, key=lambda row: row[1])}
        ahead = self._database.run(
            """SELECT turn.id FROM $rows(name text, seq bigint) AS newest
               CROSS JOIN trioturns_claims AS claim CROSS JOIN trioturns_turns AS turn
               WHERE claim.name $is(newest.name) AND claim.seq < newest.seq
               AND turn.id $is(claim.turn) AND turn.stop IS NULL""",
            list(newest.items()),
        )
        return [turn_id for (turn_id,) in ahead]

    # States and releases

    def _update_mine(self, change: str, turn_ids: Iterable[str], *values: object) -> list[Row]:
        if not (listed := list(turn_ids)):
            return []
        return self._database.run(
            f"UPDATE trioturns_turns SET {change} {_MINE} RETURNING keys, seq, lane",  # noqa: S608
            *(*values, listed, self._node),
        )

    def _note(self, batch: Batch) -> None:
        tells = batch.tells
        self._update_mine("committed = 1", tells.committed.keys() - tells.releases.keys())
        states = {id: state for id, state in tells.states.items() if id not in tells.releases}
        for state, turn_ids in _grouped(states).items():
            begun = {"queued": ", begun = 0", "running": ", begun = 1"}.get(state, "")
            self._update_mine(f"state = ?{begun}", turn_ids, state)

    def _release(self, releases: dict[str, Status]) -> None:
        claims = []
        for status, turn_ids in _grouped(releases).items():
            change = "state = 'ended', status = ?, ended_at = ?, slot_seq = NULL, changed = NULL"
            for keys, seq, lane in self._update_mine(change, turn_ids, status, self._now):
                claims += [(key, seq) for key in json.loads(keys)]
                if lane is not None:
                    self._lanes.add(lane)
        if claims:
            self._database.run(self._database.DROP_CLAIMS, claims)
            freed = [key for key, _ in claims]
            self._load_heads(freed)
            self._load_heads([key for head in self._heads.values() if head for key in head[1]])
            self._tell("has_keys = 1", list(holders_after(freed, self._heads.__getitem__)))

    def _load_heads(self, keys: list[str]) -> None:
        if missing := dict.fromkeys(key for key in keys if key not in self._heads):
            self._heads |= missing
            for key, turn_id, its_keys in self._database.run(_HEADS, [[key] for key in missing]):
                self._heads[key] = turn_id, tuple(json.loads(its_keys))

    # Shared lanes

    def _change_lanes(self, batch: Batch) -> None:
        tells, run = batch.tells, self._database.run
        for lane, limit in tells.lane_limits.items():
            run(
                "INSERT INTO trioturns_lanes VALUES (?, ?, NULL) "
                "ON CONFLICT (name) DO UPDATE SET size = excluded.size",
                *(lane, limit),
            )
            run("UPDATE trioturns_meta SET settings = ?", self.stamp)
        for lane, pause in tells.lane_pauses.items():
            until = self._now + pause
            run(
                "UPDATE trioturns_lanes SET paused_until = ? "
                "WHERE name = ? AND coalesce(paused_until, 0) < ?",
                *(until, lane, until),
            )
        self._lanes.update(tells.lane_limits, tells.lane_pauses)
        if tells.slot_requests:
            rows = run(
                """UPDATE trioturns_turns SET slot_seq = asked.seq
                   FROM $rows(id text, seq bigint) AS asked
                   WHERE trioturns_turns.id $is(asked.id) AND node = ? AND status IS NULL
                   AND slot_seq IS NULL RETURNING lane""",
                [(turn_id, next(self._numbers)) for turn_id in tells.slot_requests],
                self._node,
            )
            self._lanes.update(lane for (lane,) in rows)

    def _free_slots(self, lanes: Iterable[str]) -> dict[str, int]:
        rows = self._database.run(
            """SELECT name, size - (SELECT count(*) FROM trioturns_turns
                   WHERE lane = name AND has_slot = 1 AND slot_seq IS NOT NULL)
               FROM trioturns_lanes WHERE name $among AND coalesce(paused_until, 0) <= ?""",
            *(list(lanes), self._now),
        )
        return dict(rows)

    def _fill_lanes(self) -> None:
        for lane, free in self._free_slots(self._lanes).items() if self._lanes else ():
            self._database.run(
                "UPDATE trioturns_lanes SET paused_until = NULL "
                "WHERE name = ? AND paused_until IS NOT NULL",
                lane,
            )
            first = self._database.run(
                "SELECT id FROM trioturns_turns WHERE lane = ? AND has_slot = 0 "
                "AND slot_seq IS NOT NULL ORDER BY slot_seq LIMIT ?",
                *(lane, max(0, free)),
            )
            self._tell("has_slot = 1", [turn_id for (turn_id,) in first])

    # New turns

    def _register(self, asks: list[Ask[Registration, bool]], journal: Journal) -> None:
        self._load_heads([key for ask in asks for key in ask.question.turn.options.keys])
        lanes = {str(ask.question.turn.options.lane) for ask in asks if ask.question.take_slot}
        free = self._free_slots(lanes) if lanes else {}
        turns, claims = [], []
        for ask in asks:
            try:
                granted = ask.answer = self._admit(ask.question, free, journal)
            except Refused as refusal:
                ask.answer = refusal.with_traceback(None)
                continue
            turn, seq, slot = ask.question.turn, next(self._numbers), ask.question.take_slot
            options, begun = turn.options, granted and ask.question.eager
            keys, tags = (
                to_json(options.keys),
                to_json(dict(options.tags)) if options.tags else "{}",
            )
            progress = "running" if begun else "prepared", int(begun), int(granted)
            head = turn.id, seq, keys, options.owner, options.lane, tags
            turns.append((*head, *progress, seq if slot else None, int(slot)))
            for key in options.keys:
                claims.append((key, seq, turn.id, keys))
                self._heads[key] = self._heads[key] or (turn.id, options.keys)
        if turns:
            self._database.run(_REGISTER, self._node, self._now, turns)
        if claims:
            self._database.run(
                "INSERT INTO trioturns_claims "
                "SELECT * FROM $rows(name text, seq bigint, turn text, keys text) AS claims",
                claims,
            )

    def _admit(self, new: Registration, free: dict[str, int], journal: Journal) -> bool:
        options = new.turn.options
        granted = not options.keys or can_take(options, new.wait, self._heads.__getitem__)
        # A child, which is a turn that never waits, is part of its parent's turn.
        if (limit := journal.limit_on_turn(options.owner, counted=new.wait)) is not None:
            raise OverBudget(limit)
        if new.take_slot:
            lane = str(options.lane)
            if free.get(lane, 0) <= 0:
                raise LaneFull(lane, child=True)
            free[lane] -= 1
        if new.wait:
            journal.count_turn(options.owner)
        return granted

    def _fence(self, asks: list[Ask[str, int | None]]) -> None:
        rows = self._database.run(
            f"SELECT id FROM trioturns_turns {_MINE} AND status IS NULL AND has_keys = 1",  # noqa: S608
            *([ask.question for ask in asks], self._node),
        )
        holders = {turn_id for (turn_id,) in rows}
        for ask in asks:
            ask.answer = next(self._numbers) if ask.question in holders else None


def _grouped(labels: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for turn_id, label in labels.items():
        groups.setdefault(str(label), []).append(turn_id)
    return groups
