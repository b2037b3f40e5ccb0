"""Reading what a turn emits, on its own node or from another."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any, Final, Self

import attrs
import trio

from .._core.lifecycle import State, Status
from .._core.loop import Changes
from .._core.refusals import StoreUnavailable
from .._store.protocol import Requester, Whereabouts
from .events import EventsMissed
from .local import Emitted, UnknownTurn, emitted_by
from .requests import PATIENCE, Requests, Unreachable

if TYPE_CHECKING:
    from .._relay.exchanges import Exchange
    from .cluster import Cluster

#: How long a watcher waits for a broken link to mend, if no store vouches for the node.
RECONNECT_TIMEOUT: Final = 10.0
#: A backlog is read with a turn for other tasks after this many events.
_BURST: Final = 64


@attrs.frozen(slots=False)
class Emission:
    """One event of a watched turn. The last has a ``status``, and no ``value``."""

    seq: int
    value: Any = attrs.field(repr=False)
    status: Status | None = None


class Watcher:
    """An async iterator of `Emission`. It ends after the one that has a status."""

    def __init__(self, after: int) -> None:
        self._seq = after
        self._done = False

    @property
    def finished(self) -> bool:
        """Whether the last event has been read, by this watcher or before its ``after``."""
        return self._done

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Emission:
        raise NotImplementedError

    async def _pace(self) -> None:
        if self._seq % _BURST:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()

    def _next(self, value: object, status: Status | None = None) -> Emission:
        self._seq += 1
        self._done = status is not None
        return Emission(self._seq, value, status)


class _LocalWatcher(Watcher):
    def __init__(self, emitted: Emitted, after: int) -> None:
        super().__init__(after)
        self.changes = Changes()
        self._emitted = emitted
        self._done = after > len(emitted.values)

    async def __anext__(self) -> Emission:
        emitted = self._emitted
        if self._seq < len(emitted.values) or emitted.status is not None:
            await self._pace()
        while self._seq >= len(emitted.values) and emitted.status is None and not self._done:
            await self.changes.next().wait()
        if self._done:
            raise StopAsyncIteration
        if self._seq < len(emitted.values):
            value = emitted.values[self._seq]
            return self._next(value if type(value) is str else copy.deepcopy(value))
        return self._next(None, emitted.status)


class _RemoteWatcher(Watcher):
    def __init__(
        self,
        requests: Requests,
        cluster: Cluster,
        node: str,
        turn_id: str,
        by: Requester,
        after: int,
    ) -> None:
        super().__init__(after)
        self._requests = requests
        self._cluster = cluster
        self._node = node
        self._turn_id = turn_id
        self._by = by
        self._exchange: Exchange | None = None
        self._values: deque[Any] = deque()
        self._status: Status | None = None
        self._owes_ack = self._heard = False

    async def __anext__(self) -> Emission:
        if self._values or self._status is not None:
            await self._pace()
        while not (self._values or self._status or self._done):
            await self.fetch(RECONNECT_TIMEOUT)
        if self._done:
            raise StopAsyncIteration
        if self._values:
            return self._next(self._values.popleft())
        return self._next(None, self._status)

    def close(self) -> None:
        if self._exchange is not None:
            self._exchange.close()
            self._exchange = None

    async def fetch(self, patience: float) -> None:
        """Take in the next frame, asking again from the same place if the route broke."""
        if self._owes_ack and self._exchange is not None:
            self._exchange.tell("more")
        self._owes_ack = False
        while self._status is None and not self._done:
            if self._exchange is None:
                await self._connect(patience)
                continue
            frame = await self._exchange.reply("values", "refusal")
            if frame is not None and frame["type"] == "refusal":
                if frame["why"] == "ended":
                    self._done = True
                    return
                raise _gap() if frame["why"] == "gap" else _unknown()
            if frame is not None and frame["after"] == self._seq:
                self._values.extend(frame["values"])
                self._status = frame["status"] and Status(frame["status"])
                self._owes_ack = bool(frame["ack"])
                self._heard = True
                return
            self.close()

    async def _connect(self, patience: float) -> None:
        request = {"type": "watch", "turn": self._turn_id, "after": self._seq}
        until = trio.current_time() + patience
        while (now := trio.current_time()) < until:
            self._exchange = await self._cluster.exchanges.ask_when_possible(
                self._node, request, min(until, now + 0.25), standing=True
            )
            if self._exchange is not None:
                return
            if (found := await self._ask_the_store()) is None:
                continue
            if found.state is State.ENDED and self._end_from_store(found.status):
                return
            if found.state is not State.ENDED and found.node_alive and self._heard:
                until = now + patience  # The link will mend, or the lease will lapse.
        raise Unreachable("the turn's node can't be reached")

    async def _ask_the_store(self) -> Whereabouts | None:
        if (store := self._requests.runner.shared) is None:
            return None
        try:
            found = await store.find(self._turn_id, self._by)
        except StoreUnavailable:
            return None
        if found is None and not self._requests.on_another_store(self._node):
            raise _unknown()
        return found

    def _end_from_store(self, status: Status | None) -> bool:
        """What a lost turn emitted died with its node, so only a watch under way can end."""
        if status is Status.NEVER_STARTED and self._seq <= 1:
            self._status, self._done = status, self._seq == 1
        elif status is Status.LOST and self._heard:
            self._status = status
        elif status in (Status.LOST, Status.NEVER_STARTED):
            raise EventsMissed("the turn's events were lost with its node")
        return self._status is not None


def _unknown() -> UnknownTurn:
    return UnknownTurn("no such turn is known: it may have ended over a minute ago")


def _gap() -> EventsMissed:
    return EventsMissed("after= is past the last event of this turn")


@contextlib.asynccontextmanager
async def watch(
    requests: Requests, turn_id: str, after: int, by: Requester
) -> AsyncIterator[Watcher]:
    await trio.lowlevel.checkpoint()
    if (node := requests.other_node(turn_id)) is None:
        with _watch_here(requests, turn_id, after, by) as watcher:
            yield watcher
    elif (cluster := requests.relay_for(turn_id, by)) is not None:
        with contextlib.closing(_RemoteWatcher(requests, cluster, node, turn_id, by, after)) as far:
            await far.fetch(PATIENCE)
            yield far
    else:
        store = requests.runner.shared
        if store is not None and await store.find(turn_id, by) is not None:
            raise Unreachable("the turn runs on another node: both need a relay to watch it")
        raise _unknown()


@contextlib.contextmanager
def _watch_here(requests: Requests, turn_id: str, after: int, by: Requester) -> Iterator[Watcher]:
    if (emitted := emitted_by(requests.runner, turn_id, by)) is None:
        raise _unknown()
    if not emitted.has_reached(after):
        raise _gap()
    watcher = _LocalWatcher(emitted, after)
    listeners = set() if emitted.run is None else emitted.run.books().mailbox.listeners
    listeners.add(watcher.changes.notify)
    try:
        yield watcher
    finally:
        listeners.discard(watcher.changes.notify)
