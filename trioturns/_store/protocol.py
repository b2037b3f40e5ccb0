"""What a node asks of its store, and what the store tells the node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final, Protocol

import attrs

from .._core.calls import Call
from .._core.ending import Ending
from .._core.lifecycle import Reason, State, Status
from .._core.money import Usage
from .._core.options import Options


class System:
    """The type of `SYSTEM`."""

    def __repr__(self) -> str:
        return "trioturns.SYSTEM"


#: Pass this as ``by=`` to act on any owner's turn.
SYSTEM: Final = System()

Requester = str | System | None


def may_act(by: Requester, owner: str | None) -> bool:
    return owner is None or by is SYSTEM or by == owner


@attrs.frozen(kw_only=True)
class TurnInfo:
    """A live turn. ``node`` is its node's name, and ``age`` counts from its registration."""

    id: str
    node: str
    state: State
    age: float
    keys: tuple[str, ...] = attrs.field(repr=False)
    owner: str | None = attrs.field(repr=False)
    lane: str | None = attrs.field(repr=False)
    tags: Mapping[str, str] = attrs.field(repr=False)


@attrs.frozen
class Whereabouts:
    """What the store knows of a turn, live or lately ended."""

    state: State
    status: Status | None
    node_alive: bool


class Entry(Protocol):
    """A turn of this node, as the store sees it."""

    id: str
    options: Options
    state: State


class Client(Protocol):
    """The node's side. These are sync, and may be told the same thing twice."""

    closing: bool

    def keys_granted(self, turn_id: str) -> None: ...

    def slot_granted(self, turn_id: str) -> None: ...

    def stop_requested(self, turn_id: str, reason: Reason, force: bool) -> None: ...

    def lane_resized(self, lane: str, limit: int) -> None: ...

    def lease_renewed(self, lost_at: float) -> None: ...

    def lease_lost(self) -> None: ...

    def recover(self, ending: Ending[Any]) -> None:
        """Run ``on_end`` for a dead node's turn, and then release it."""


class Store(Protocol):
    """Async methods raise `StoreUnavailable`. Sync ones take effect as soon as they can."""

    async def register(self, turn: Entry, *, wait: bool, eager: bool, take_slot: bool) -> bool:
        """Join the queue of each of the turn's keys, and tell whether it holds them all.

        Without ``wait`` it holds them or is refused. ``eager`` says that its body will
        begin at once if it does. ``take_slot`` takes a free slot of its shared lane.
        If this raises, also `trio.Cancelled`, it leaves nothing behind.
        """

    def displace(self, turn: Entry) -> None:
        """Stop, as ``replaced``, every turn ahead of this one for its first key."""

    def begin(self, turn: Entry, then: Callable[[Any], None]) -> None:
        """Record that the body may begin, and then call ``then(turn)``."""

    def note(self, turn: Entry, *, committed: bool = False) -> None:
        """Record the turn's state."""

    def release(self, ending: Ending[Any], then: Callable[[Ending[Any]], None]) -> None:
        """Free all that the turn holds, and call ``then``, also if the store is down."""

    async def fence(self, turn: Entry) -> int | None:
        """Return the next fence, or `None` if the turn no longer holds its keys."""

    def local_turns(self, key: str) -> list[str]:
        """List this node's turns that hold or wait for ``key``, in order."""

    async def open_call(self, call: Call, owner: str | None) -> bool:
        """Store a journal row, unless it would pass the budget."""

    def settle_call(self, call: Call, owner: str | None, sent: bool) -> None:
        """Replace a row with its final form, or remove it if it was not sent."""

    async def usage(self, owner: str | None, since: float | None) -> Usage: ...


class SharedStore(Store, Protocol):
    """A store that other nodes see too."""

    #: The ids of the nodes that are on it.
    members: Collection[str]

    def request_slot(self, turn: Entry) -> None:
        """Join the queue of the turn's shared lane."""

    def after_writing(self, then: Callable[[], None]) -> None:
        """Call ``then`` when all that was asked so far is stored, and its news delivered."""

    def set_lane(self, lane: str, *, limit: int | None = None, pause: float = 0) -> None: ...

    async def stop(
        self, turn_id: str, reason: Reason, force: bool, by: Requester
    ) -> Whereabouts | None:
        """Store a stop for the turn's node to find."""

    async def stop_key(self, key: str, reason: Reason, force: bool, by: Requester) -> list[str]:
        """Store a stop for each turn that holds or waits for ``key``, and list them."""

    async def find(self, turn_id: str, by: Requester) -> Whereabouts | None: ...

    async def turns(self, key: str | None, owner: str | None) -> list[TurnInfo]: ...
