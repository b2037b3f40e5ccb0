"""Looking back and looking in: the arguments of those calls, and the search for a turn.

A question about a turn goes the quickest way that is open: to this node, over the relay, or through
the store. If the turn's node does not answer, the store still knows who the turn is, and its state.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import numbers
import re
from collections.abc import Iterable
from typing import Final, TypeAlias, cast, get_args

import attrs
import trio

from .._core.attempts import is_resumable
from .._core.inspection import Inspection
from .._core.lifecycle import State, Status
from .._core.options import count, identifier, optional_name, seconds
from .._core.refusals import StoreUnavailable
from .._store.protocol import Listing, Requester, TurnInfo, may_act
from .._store.records import MINUTE, Period, Search, UsageField
from . import findings
from .examining import Examiner
from .ids import clean_id, node_of
from .requests import PATIENCE, Requests, Unreachable
from .watching import UnknownTurn

#: An aware datetime, a date, which stands for its start in UTC, or Unix time.
Moment: TypeAlias = datetime.datetime | datetime.date | float

#: How long a turn's node gets to answer. A worker may keep it waiting for a part of that.
ANSWER_TIMEOUT: Final = 2.0


def period(since: Moment | None, until: Moment | None) -> Period:
    return Period(_unix_time("since", since, 0.0), _unix_time("until", until, math.inf))


def _unix_time(name: str, moment: Moment | None, default: float) -> float:
    if moment is None:
        return default
    if not isinstance(moment, datetime.date | numbers.Real):
        kind = type(moment).__name__
        raise TypeError(f"{name} must be a datetime, a date or Unix time, not {kind}")
    if not isinstance(moment, datetime.date):
        return min(seconds(name, moment), 2.0**40)
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time(), datetime.UTC)
    if moment.tzinfo is None:
        raise ValueError(f"{name} needs a time zone: pass tzinfo=datetime.UTC")
    return max(0.0, moment.timestamp())


def search(
    status: str | Iterable[str] | None,
    owner: str | None,
    key: str | None,
    parent: str | None,
    within: Period,
    limit: int,
) -> Search:
    given = Status if status is None else [status] if isinstance(status, str) else status
    if not (statuses := tuple(dict.fromkeys(map(Status, given)))):
        raise ValueError("status is empty: pass None for every status")
    return Search(
        statuses=statuses,
        owner=optional_name("owner", owner),
        key=optional_name("key", key),
        parent=None if parent is None else identifier("parent", clean_id(parent)),
        period=within,
        limit=count("limit", limit, least=1),
    )


def whole_steps(within: Period, step: int) -> Period:
    """Widen a period to whole steps."""
    if count("step", step, least=MINUTE) % MINUTE:
        raise ValueError(f"step must be whole minutes, in seconds, unlike {step}")
    until = within.until if within.until == math.inf else math.ceil(within.until / step) * step
    return Period(within.since // step * step, until)


def usage_fields(fields: tuple[str, ...]) -> tuple[UsageField, ...]:
    names = tuple(field.strip().lower() if isinstance(field, str) else field for field in fields)
    if any(name not in get_args(UsageField) for name in names):
        raise ValueError("usage can be grouped by 'owner', 'model' and 'day', each as an argument")
    if len(set(names)) < len(names):
        raise ValueError("usage can be grouped by each field only once")
    return cast(tuple[UsageField, ...], names)


@attrs.frozen
class Finder:
    """Finds a turn anywhere in the cluster. Its methods are trio code."""

    _requests: Requests
    _examiner: Examiner

    async def turns(self, key: str | None, owner: str | None) -> list[TurnInfo]:
        requests, store = self._requests, self._requests.shared
        stored = Listing([], {}) if store is None else await store.turns(key, owner)
        others = stored.others
        if requests.cluster is not None:
            listed = {turn.id for turn in others}
            members = () if store is None else store.members
            asked = await requests.cluster.turns(key, owner, but=members)
            others += [turn for turn in asked if turn.id not in listed]
        ids = requests.roster.live if key is None else requests.store.local_turns(key)
        own = [
            attrs.evolve(turn, age=stored.own_ages.get(turn.id, turn.age))
            for turn in requests.roster.describe(ids, owner)
        ]
        return sorted(own + others, key=lambda turn: -turn.age)

    async def inspect(self, turn_id: str, by: Requester) -> Inspection:
        requests, node = self._requests, node_of(turn_id)
        if turn_id in requests.roster.live:
            node = requests.ids.node
        elif node is not None and is_resumable(turn_id):  # It may have moved on from there.
            with contextlib.suppress(StoreUnavailable):  # If it has not, the relay is enough.
                holder = await requests.store.records.node_of(turn_id)
                node = node if holder is None else holder
        if node is None:
            found = None
        elif node in (requests.ids.node, ""):
            found = await self._examiner.look_at(turn_id)
        else:
            found = await self._inspect_elsewhere(node, turn_id, by)
        if found is None or not may_act(by, found.owner):
            raise UnknownTurn("there is no such turn, or it is no longer kept")
        return found

    async def _inspect_elsewhere(self, node: str, turn_id: str, by: Requester) -> Inspection | None:
        requests, store = self._requests, self._requests.shared
        if store is None and is_resumable(turn_id):
            return await self._inspect_anywhere(turn_id, by)
        if store is None or requests.on_another_store(node):
            # A node that has left our store looks like one on another, but its history is here.
            with contextlib.suppress(StoreUnavailable):
                if store is not None and (stored := await store.records.look_up(turn_id)):
                    return stored
            return await self._ask_over_relay(node, turn_id, by, only_way=True)
        if (found := await self._ask_over_relay(node, turn_id, by, only_way=False)) is not None:
            return found
        stored = await store.records.look_up(turn_id)
        if stored is None or stored.state is State.ENDED or not may_act(by, stored.owner):
            return stored
        if requests.cluster is None or requests.cluster.mesh.route(node) is None:
            with trio.move_on_after(ANSWER_TIMEOUT), contextlib.suppress(StoreUnavailable):
                return _read(await store.inspections.ask(turn_id)) or stored
        return stored

    async def _inspect_anywhere(self, turn_id: str, by: Requester) -> Inspection | None:
        """Without the store, nothing says which node has a resumable turn."""
        cluster, found = self._requests.cluster, None
        for node in () if cluster is None else sorted(cluster.mesh.reachable()):
            found = await self._ask_over_relay(node, turn_id, by, only_way=False) or found
            if found is not None and (found.reached or found.record):
                break
        return found

    async def _ask_over_relay(
        self, node: str, turn_id: str, by: Requester, *, only_way: bool
    ) -> Inspection | None:
        if (cluster := self._requests.relay_for(turn_id, by)) is None:
            return None
        request, reply = {"type": "examine", "turn": turn_id}, None
        until = trio.current_time() + (PATIENCE if only_way else 0)  # For a route to come.
        with trio.move_on_at(until + ANSWER_TIMEOUT):
            if exchange := await cluster.exchanges.ask_when_possible(node, request, until):
                with exchange:
                    reply = await exchange.reply("findings")
        if reply is None and only_way and node in cluster.mesh.met:
            raise Unreachable("the turn's node does not answer")
        return None if reply is None else _read(reply["findings"])

    async def ids_from(self, prefix: str, limit: int) -> list[str]:
        if not re.fullmatch("[0-9a-f-]{1,64}", prefix):
            return []
        requests = self._requests
        ids = [*await requests.store.records.ids_from(prefix, limit), *requests.roster.live]
        if requests.cluster is not None:
            listed = () if requests.shared is None else requests.shared.members
            ids += [turn.id for turn in await requests.cluster.turns(None, None, but=listed)]
        return sorted({turn_id for turn_id in ids if turn_id.startswith(prefix)})[:limit]


def _read(text: str) -> Inspection | None:
    try:
        return findings.decode(text)
    except ValueError:  # Such as a state that only a newer release knows.
        return None
