"""What is remembered of a turn: who it was, when each thing happened, and how it ended.

None of it is content. Times are Unix time by the clock of the turn's node, as in the journal.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Final, NamedTuple

import attrs

from .calls import Accuracy
from .crashes import storable
from .ending import Ending
from .lifecycle import Reason, State, Status
from .options import MAX_NAME_LENGTH

#: A turn can wait and go on any number of times. Past this many, marks go from the middle.
MAX_MARKS: Final = 32
#: The marks that are not states. Each is for the first process that got the signal after a stop.
SIGTERM: Final = "sigterm"
SIGKILL: Final = "sigkill"


class Mark(NamedTuple):
    """One moment in a turn's timeline.

    ``what`` is a `State` that the turn entered, ``"sigterm"``, ``"sigkill"``, or
    ``"handed_over"`` for the end of an attempt.
    """

    what: str
    at: float


@attrs.frozen(kw_only=True)
class TurnRecord:
    """An ended turn, from `Node.history`. Times are Unix time.

    A turn that an older trioturns stored has no ``name``, ``node``, ``timeline`` or figures.
    """

    id: str
    #: The name of its function.
    name: str | None
    #: The name of the node that ran it.
    node: str | None
    #: The id of the turn that it was a child of.
    parent: str | None
    keys: tuple[str, ...] = attrs.field(repr=False)
    owner: str | None = attrs.field(repr=False)
    tags: Mapping[str, Any] = attrs.field(repr=False)
    lane: str | None = attrs.field(repr=False)
    status: Status
    reason: Reason | None
    #: The class and place of an exception that it raised.
    crash: str | None
    registered_at: float
    #: When its body began, if it ever did.
    started_at: float | None
    ended_at: float
    #: The cost and tokens of its calls and its children's. With an unpriced call, no cost.
    cost: Decimal | None
    input_tokens: int
    output_tokens: int
    #: That of the least accurate of those calls. With ``unknown``, the figures are upper bounds.
    accuracy: Accuracy
    attempt: int = 1
    timeline: tuple[Mark, ...] = attrs.field(default=(), repr=False)


class Story:
    """The part of a turn that outlives it. It holds none of the turn's values.

    The fields from ``status`` on are set by `finish`.
    """

    __slots__ = (
        *("id", "name", "node", "parent", "lane", "attempt", "marks", "registered_at"),
        *("started_at", "status", "reason", "crash", "keys", "owner", "tags", "ended_at"),
        *("cost", "input_tokens", "output_tokens", "accuracy", "left"),
    )

    def __init__(
        self,
        turn_id: str,
        name: str | None = None,
        node: str | None = None,
        parent: str | None = None,
        lane: str | None = None,
    ) -> None:
        self.id, self.name, self.node, self.parent, self.lane = turn_id, name, node, parent, lane
        self.attempt = 1
        self.marks: list[tuple[str, float]] = []
        self.registered_at = time.time()
        self.started_at: float | None = None

    def continue_from(
        self, attempt: int, registered_at: float, marks: Iterable[tuple[str, float]]
    ) -> None:
        """Begin with what the store has of a turn's earlier attempts."""
        self.attempt, self.registered_at = attempt, registered_at
        for what, at in marks:
            self.mark(what, at)

    def mark(self, what: str, at: float | None = None) -> None:
        marks, now = self.marks, at or time.time()
        if marks and marks[-1][0] == what:
            return
        if what == State.RUNNING and self.started_at is None:
            self.started_at = now
        if len(marks) == MAX_MARKS:
            del marks[MAX_MARKS // 2]
        marks.append((what, now))

    def mark_once(self, what: str) -> None:
        if all(what != earlier for earlier, _ in self.marks):
            self.mark(what)

    @property
    def timeline(self) -> tuple[Mark, ...]:
        return tuple(Mark(str(what), at) for what, at in self.marks)

    def finish(self, ending: Ending[Any]) -> Story:
        """Note how the turn has ended, and that this is now."""
        self.status, self.reason, self.crash = ending.status, ending.reason, ending.crash
        self.keys, self.owner, self.tags = ending.keys, ending.owner, ending.tags
        self.ended_at, self.left = time.time(), ending.left
        self.cost, self.accuracy = ending.cost, Accuracy.EXACT
        self.input_tokens = self.output_tokens = 0
        for call in ending.calls:
            self.input_tokens += call.input_tokens
            self.output_tokens += call.output_tokens
            self.accuracy = max(self.accuracy, call.accuracy, key=list(Accuracy).index)
        return self

    def record(self) -> TurnRecord:
        fields = attrs.fields(TurnRecord)
        return TurnRecord(**{field.name: getattr(self, field.name) for field in fields})


def name_of(fn: object) -> str:
    """Name a turn's function. Its repr would show the arguments of a partial."""
    for _ in range(32):
        if isinstance(name := getattr(fn, "__name__", None), str):
            return storable(name)[:MAX_NAME_LENGTH]
        if (inner := getattr(fn, "func", None)) is None:
            break
        fn = inner
    return type(fn).__name__
