"""Lifecycle events, and their subscribers."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final, Self

import attrs

from .._core.lifecycle import EventKind, Reason, Status
from .._core.loop import Changes

MAX_UNREAD_EVENTS: Final = 250_000


class EventsMissed(Exception):
    """Events were lost, so the stream can't go on without a gap."""


@attrs.frozen(kw_only=True)
class TurnEvent:
    """A step in a turn's life. ``stopping`` has a ``reason``, and ``finished`` a ``status``."""

    kind: EventKind
    turn_id: str
    node: str
    keys: tuple[str, ...] = attrs.field(repr=False)
    reason: Reason | None = None
    status: Status | None = None


class Subscription:
    """An async iterator of `TurnEvent`. It ends when the node has closed."""

    def __init__(self) -> None:
        self._events: deque[TurnEvent] = deque()
        self._changes = Changes()
        self._missed = self._closed = False

    def _put(self, event: TurnEvent) -> None:
        self._missed |= len(self._events) >= MAX_UNREAD_EVENTS
        if not self._missed:
            self._events.append(event)
        self._changes.notify()

    def _close(self) -> None:
        self._closed = True
        self._changes.notify()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TurnEvent:
        await self._changes.until(lambda: self._events or self._missed or self._closed)
        if self._events:
            return self._events.popleft()
        if self._missed:
            raise EventsMissed("the subscriber fell too far behind, or a link was down too long")
        raise StopAsyncIteration


class EventBus:
    def __init__(self) -> None:
        self.subscribers: dict[str | None, set[Subscription]] = {}
        #: Passes this node's events on, while some other node wants them.
        self.forward: Callable[[TurnEvent], None] | None = None
        self._closed = False

    def publish(self, event: TurnEvent) -> None:
        if self.forward is not None:
            self.forward(event)
        self.deliver(event)

    def deliver(self, event: TurnEvent) -> None:
        for key in (None, *event.keys):
            for subscription in self.subscribers.get(key, ()):
                subscription._put(event)

    @contextlib.contextmanager
    def subscribe(self, key: str | None) -> Iterator[Subscription]:
        subscription = Subscription()
        if self._closed:
            subscription._close()
        self.subscribers.setdefault(key, set()).add(subscription)
        try:
            yield subscription
        finally:
            subscription._close()
            self.subscribers[key].remove(subscription)
            if not self.subscribers[key]:
                del self.subscribers[key]

    def report_gap(self) -> None:
        for subscriptions in self.subscribers.values():
            for subscription in subscriptions:
                subscription._missed = True
                subscription._changes.notify()

    def close(self) -> None:
        self._closed = True
        for subscriptions in self.subscribers.values():
            for subscription in subscriptions:
                subscription._close()
