"""The life of a turn, as tables. Nothing here does I/O or reads a clock."""

from __future__ import annotations

import enum
from typing import Final, Self


class Choice(enum.StrEnum):
    """A string enumeration that forgives case and spaces, and lists its values."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, str):
            for member in cls:
                if member == value.strip().lower():
                    return member
        choices = ", ".join(repr(member.value) for member in cls)
        raise ValueError(f"not a valid {cls.__name__}: use one of {choices}")


class State(Choice):
    """Where a turn is now."""

    REGISTERING = "registering"
    PREPARED = "prepared"
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    ABANDONED = "abandoned"
    FINALIZING = "finalizing"
    ENDED = "ended"


class Reason(Choice):
    """Why a signal fired."""

    STOPPED = "stopped"
    GONE = "gone"
    REPLACED = "replaced"
    DEADLINE = "deadline"
    OVER_BUDGET = "over_budget"
    SHUTDOWN = "shutdown"
    LOST = "lost"


class Status(Choice):
    """How a turn ended. Every `Reason` is also a status."""

    COMPLETED = "completed"
    STOPPED = "stopped"
    GONE = "gone"
    REPLACED = "replaced"
    DEADLINE = "deadline"
    OVER_BUDGET = "over_budget"
    FAILED = "failed"
    SHUTDOWN = "shutdown"
    LOST = "lost"
    NEVER_STARTED = "never_started"


class Notice(Choice):
    """What the application should tell its user about a turn that left no answer."""

    DEADLINE = "deadline"
    OVER_BUDGET = "over_budget"
    INTERRUPTED = "interrupted"


class EventKind(Choice):
    """What `Node.subscribe` reports."""

    STARTED = "started"
    STOPPING = "stopping"
    ABANDONED = "abandoned"
    FINISHED = "finished"


class Move(Choice):
    """What can happen to a turn."""

    REGISTER = "register"
    GO_AHEAD = "go_ahead"
    ADMIT = "admit"
    STOP = "stop"
    ABANDON = "abandon"
    WORK_OVER = "work_over"
    RELEASE = "release"


class BodyEnd(Choice):
    """How the body's own code came to an end."""

    NEVER_BEGAN = "never_began"
    RETURNED = "returned"
    CUT = "cut"
    CRASHED = "crashed"


#: A missing entry is an illegal move. A stop in a state with no ``STOP`` entry comes
#: too late to matter.
TRANSITIONS: Final[dict[State, dict[Move, State]]] = {
    State.REGISTERING: {Move.REGISTER: State.PREPARED, Move.STOP: State.REGISTERING},
    State.PREPARED: {Move.GO_AHEAD: State.QUEUED, Move.STOP: State.STOPPING},
    State.QUEUED: {Move.ADMIT: State.RUNNING, Move.STOP: State.STOPPING},
    State.RUNNING: {
        Move.STOP: State.STOPPING,
        Move.ABANDON: State.ABANDONED,
        Move.WORK_OVER: State.FINALIZING,
    },
    State.STOPPING: {Move.ABANDON: State.ABANDONED, Move.WORK_OVER: State.FINALIZING},
    State.ABANDONED: {Move.STOP: State.ABANDONED, Move.WORK_OVER: State.FINALIZING},
    State.FINALIZING: {Move.ABANDON: State.ABANDONED, Move.RELEASE: State.ENDED},
    State.ENDED: {},
}

#: (how the body ended, was it stopped first, did it commit) -> status, where `None`
#: stands for the stop's own reason.
STATUSES: Final[dict[tuple[BodyEnd, bool, bool], Status | None]] = {
    (BodyEnd.NEVER_BEGAN, True, False): Status.NEVER_STARTED,
    (BodyEnd.RETURNED, False, False): Status.COMPLETED,
    (BodyEnd.RETURNED, False, True): Status.COMPLETED,
    (BodyEnd.RETURNED, True, False): None,
    (BodyEnd.RETURNED, True, True): Status.COMPLETED,
    (BodyEnd.CUT, True, False): None,
    (BodyEnd.CUT, True, True): None,
    (BodyEnd.CRASHED, False, False): Status.FAILED,
    (BodyEnd.CRASHED, False, True): Status.FAILED,
    (BodyEnd.CRASHED, True, False): None,
    (BodyEnd.CRASHED, True, True): None,
}

#: (status, did it commit) -> notice. A missing entry is no notice.
NOTICES: Final[dict[tuple[Status, bool], Notice]] = {
    (Status.DEADLINE, False): Notice.DEADLINE,
    (Status.OVER_BUDGET, False): Notice.OVER_BUDGET,
    (Status.FAILED, False): Notice.INTERRUPTED,
    (Status.FAILED, True): Notice.INTERRUPTED,
    (Status.SHUTDOWN, False): Notice.INTERRUPTED,
    (Status.LOST, False): Notice.INTERRUPTED,
}


def status_of(end: BodyEnd, reason: Reason | None, committed: bool) -> Status:
    return STATUSES[end, reason is not None, committed] or Status(str(reason))


#: The reasons that a caller may give.
REQUESTED_REASONS: Final = {"stopped": Reason.STOPPED, "gone": Reason.GONE}


def requested_reason(reason: str) -> Reason:
    try:
        return REQUESTED_REASONS[reason.strip().lower()]
    except (AttributeError, KeyError):
        raise ValueError("the reason for a stop must be 'stopped' or 'gone'") from None
