"""One node's standing in the database: its lease, its rounds, and dead nodes. This blocks."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Final

import attrs

from .._core.money import Budget
from . import queries, schema
from .batch import Batch, News
from .database import Database, Locked, StoreFault
from .journal import Journal
from .transaction import Transaction

#: A lease is renewed this many times in its length.
RENEWALS: Final = 6
#: How long an ended turn stays in the store.
KEEP_ENDED: Final = 120.0
#: A new node can't know of an outage just before it, so the living get this long to renew.
PROBATION: Final = 1.0
_PRUNED_AT_ONCE: Final = 2000


@attrs.define
class Member:
    """This node, as the others see it."""

    id: str
    name: str
    lease: float
    budget: Budget | None


class Session:
    """Its own state moves on only after a commit, so a round that fails can be repeated."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._expires = -math.inf
        self._seen = self._settings_seen = -1
        self._prune_at = 0.0
        self._joined_at = math.inf
        self._url: str | None = None
        #: When each recent break in this node's use of the store ended, and its length.
        self._breaks: list[tuple[float, float]] = []

    def round(self, database: Database, batch: Batch) -> News:
        news, database.poked = News(), False
        if batch.writes:
            try:
                self._write(database, batch, news)
            except Locked:
                with contextlib.suppress(StoreFault):
                    database.rollback()
                raise
        else:
            counter, settings = database.run("SELECT counter, settings FROM trioturns_meta")[0]
            self._read(database, batch, news, counter != self._seen, settings)
            self._seen, self._settings_seen = counter, settings
        news.again |= database.poked
        return news

    def _read(
        self, database: Database, batch: Batch, news: News, changed: bool, settings: int
    ) -> None:
        if changed:
            queries.read_news(database, self._member.id, self._seen, news)
        if settings != self._settings_seen:
            news.peers = dict(database.run("SELECT id, url FROM trioturns_nodes"))
            news.lane_limits = dict(database.run("SELECT name, size FROM trioturns_lanes"))
        if batch.waits_for_slots:
            lapsed = database.run("SELECT name FROM trioturns_lanes WHERE paused_until <= $now")
            news.lanes_to_resume = [lane for (lane,) in lapsed]
        if finds := batch.asks.finds:
            found = queries.find(database, [ask.question for ask in finds])
            for ask, whereabouts in zip(finds, found, strict=True):
                ask.answer = whereabouts

    def _write(self, database: Database, batch: Batch, news: News) -> None:
        asks, member = batch.asks, self._member
        needed = 1 + len(asks.registrations) + len(asks.fences) + len(batch.tells.slot_requests)
        began = time.monotonic()
        database.begin(flush=bool(asks.fences or asks.calls or batch.tells.settlements))
        version, counter, settings, now = database.run(
            "UPDATE trioturns_meta SET counter = counter + ? "
            "RETURNING version, counter, settings, $now",
            needed,
        )[0]
        schema.check_version(version)
        work = Transaction(database, member.id, now, iter(range(counter - needed + 1, counter + 1)))
        self._note_break(now, batch.stalled_for + time.monotonic() - began)
        # The database's clock decides too, since ours may have stood still.
        if batch.renew or now >= self._expires - member.lease / 2:
            self._renew(database, work, now, batch.url, news)
            if batch.recovers and self._adopt_the_dead(database, work, now, news):
                work.told.add(member.id)
        work.apply(batch, Journal(database, member.budget))
        if news.lease_lost:
            for fence in asks.fences:
                fence.answer = None
        if now >= self._prune_at:
            news.again = self._prune(database, now)
        if batch.leaving:
            self._leave(database, work)
        if others := work.told - {member.id}:
            database.poke(others)
        changed = member.id in work.told or counter - needed != self._seen
        self._read(database, batch, news, changed, settings)
        database.commit()
        self._seen, self._settings_seen = counter, settings
        if news.renewed:
            self._expires, self._url = now + member.lease, batch.url

    def _note_break(self, now: float, length: float) -> None:
        self._joined_at = min(self._joined_at, now)
        if self._expires != -math.inf:  # A late renewal shows that this node was paused.
            lease = self._member.lease
            length = max(length, now - (self._expires - lease + lease / RENEWALS))
        if length > 0.03:
            self._breaks = [*(old for old in self._breaks if old[1] > length), (now, length)]

    def _may_judge(self, lease: float, now: float) -> bool:
        """After an outage that could have cost a node its lease, it gets a whole one again."""
        return not any(length > lease / 3 and now < end + lease for end, length in self._breaks)

    def _renew(
        self, database: Database, work: Transaction, now: float, url: str | None, news: News
    ) -> None:
        member = self._member
        kept = database.run(
            "UPDATE trioturns_nodes SET expires = ?, url = ? WHERE id = ? RETURNING id",
            *(now + member.lease, url, member.id),
        )
        if not kept:
            database.run(
                "INSERT INTO trioturns_nodes VALUES (?, ?, ?, ?, ?)",
                *(member.id, member.name, url, member.lease, now + member.lease),
            )
        if not kept or url != self._url:
            database.run("UPDATE trioturns_meta SET settings = ?", work.stamp)
        news.renewed, news.lease_lost = True, not kept or now >= self._expires

    def _adopt_the_dead(
        self, database: Database, work: Transaction, now: float, news: News
    ) -> bool:
        """Take over the turns of nodes whose leases have lapsed. Only one node can.

        They keep their keys until ``on_end`` has run here. If this node dies first, the
        next one takes them over in the same way.
        """
        lapsed = database.run("SELECT id, lease FROM trioturns_nodes WHERE expires < ?", now)
        dead = [node for node, lease in lapsed if self._may_judge(lease, now)]
        if dead and now < self._joined_at + PROBATION:
            news.suspects = True
            return False
        if dead:
            database.run("DELETE FROM trioturns_nodes WHERE id $among", dead)
            database.run(
                """UPDATE trioturns_turns SET node = ?, changed = ?, state = 'finalizing',
                   status = CASE begun WHEN 1 THEN 'lost' ELSE 'never_started' END,
                   slot_seq = CASE has_slot WHEN 1 THEN slot_seq END
                   WHERE node $among AND ended_at IS NULL""",
                *(self._member.id, work.stamp, dead),
            )
            database.run("UPDATE trioturns_meta SET settings = ?", work.stamp)
        return bool(dead)

    def _prune(self, database: Database, now: float) -> bool:
        pruned = database.run(
            "SELECT id FROM trioturns_turns WHERE ended_at < ? LIMIT ?",
            *(now - KEEP_ENDED, _PRUNED_AT_ONCE),
        )
        if pruned:
            database.run("DELETE FROM trioturns_turns WHERE id $among", [id for (id,) in pruned])
        more = len(pruned) == _PRUNED_AT_ONCE
        self._prune_at = now if more else now + 1
        return more

    def _leave(self, database: Database, work: Transaction) -> None:
        """Leave, or let the lease lapse if there are turns that were taken over too late."""
        me = self._member.id
        if database.run(
            "SELECT 1 FROM trioturns_turns WHERE node = ? AND ended_at IS NULL LIMIT 1", me
        ):
            database.run("UPDATE trioturns_nodes SET expires = 0, url = NULL WHERE id = ?", me)
        else:
            database.run("DELETE FROM trioturns_nodes WHERE id = ?", me)
        database.run("UPDATE trioturns_meta SET settings = ?", work.stamp)
