"""What a node has to say to the database, gathered into one transaction, and what comes back."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import attrs
import outcome
import trio

from .._core.calls import Call
from .._core.ending import Ending
from .._core.lifecycle import Reason, State, Status
from .protocol import Entry, Requester, Whereabouts

Q = TypeVar("Q")
T = TypeVar("T")


class Ask(Generic[Q, T]):
    """A request whose caller waits. The store's thread sets `answer`, and trio delivers it."""

    __slots__ = ("answer", "outlives_caller", "question", "sent", "task")

    def __init__(self, question: Q, *, outlives_caller: bool = False) -> None:
        self.outlives_caller = outlives_caller
        self.question = question
        self.answer: T | Exception
        self.sent = False
        #: `None` once the caller has its result, or has left.
        self.task: trio.lowlevel.Task | None = trio.lowlevel.current_task()

    def abort(self, _: object) -> trio.lowlevel.Abort:
        self.task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def wake(self, result: T | Exception) -> None:
        task, self.task = self.task, None
        if task is not None:
            failed = isinstance(result, Exception)
            packed = outcome.Error(result) if failed else outcome.Value(result)  # type: ignore[arg-type]
            trio.lowlevel.reschedule(task, packed)


@attrs.frozen
class Registration:
    turn: Entry
    wait: bool
    eager: bool
    take_slot: bool


@attrs.frozen
class StopRequest:
    #: A turn's id, or a key.
    target: str
    reason: Reason
    force: bool
    by: Requester


@attrs.define
class Asks:
    """If a transaction fails, these fail."""

    registrations: list[Ask[Registration, bool]] = attrs.Factory(list)
    stops: list[Ask[StopRequest, Whereabouts | None]] = attrs.Factory(list)
    key_stops: list[Ask[StopRequest, list[str]]] = attrs.Factory(list)
    fences: list[Ask[str, int | None]] = attrs.Factory(list)
    calls: list[Ask[tuple[Call, str | None], bool]] = attrs.Factory(list)
    #: These alone need no transaction.
    finds: list[Ask[tuple[str, Requester], Whereabouts | None]] = attrs.Factory(list)

    def queues(self) -> tuple[list[Ask[Any, Any]], ...]:
        return self.registrations, self.stops, self.key_stops, self.fences, self.calls, self.finds


@attrs.define
class Tells:
    """If a transaction fails, these go in the next. Each can safely be applied twice."""

    states: dict[str, State] = attrs.Factory(dict)
    committed: dict[str, None] = attrs.Factory(dict)
    #: From each replacing turn to its first key.
    displacers: dict[str, str] = attrs.Factory(dict)
    slot_requests: dict[str, None] = attrs.Factory(dict)
    lane_limits: dict[str, int] = attrs.Factory(dict)
    lane_pauses: dict[str, float] = attrs.Factory(dict)
    releases: dict[str, Status] = attrs.Factory(dict)
    settlements: dict[str, tuple[Call, str | None, bool]] = attrs.Factory(dict)

    def tables(self) -> tuple[dict[str, Any], ...]:
        return (
            self.states, self.committed, self.displacers, self.slot_requests,
            self.lane_limits, self.lane_pauses, self.releases, self.settlements,
        )  # fmt: skip

    def take_in(self, newer: Tells) -> None:
        for mine, theirs in zip(self.tables(), newer.tables(), strict=True):
            mine.update(theirs)


@attrs.define
class Batch:
    asks: Asks
    tells: Tells
    renew: bool = False
    #: Whether this node takes over the turns of dead ones.
    recovers: bool = False
    #: For how long this node has been trying to reach the store.
    stalled_for: float = 0.0
    #: Where other nodes can dial this one.
    url: str | None = None
    waits_for_slots: bool = False
    leaving: bool = False

    @property
    def writes(self) -> bool:
        return (
            self.renew or self.leaving or any(self.tells.tables()) or any(self.asks.queues()[:-1])
        )


@attrs.define
class News:
    """What the node learns from one round."""

    renewed: bool = False
    lease_lost: bool = False
    stops: list[tuple[str, Reason, bool]] = attrs.Factory(list)
    have_keys: list[str] = attrs.Factory(list)
    have_slots: list[str] = attrs.Factory(list)
    adopted: list[Ending[Any]] = attrs.Factory(list)
    peers: dict[str, str | None] | None = None
    lane_limits: dict[str, int] = attrs.Factory(dict)
    lanes_to_resume: list[str] = attrs.Factory(list)
    #: A lease has lapsed, but this node is too new to judge it.
    suspects: bool = False
    #: There is more to do at once.
    again: bool = False
