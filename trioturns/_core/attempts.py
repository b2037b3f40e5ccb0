"""The part that only a resumable turn has. `_store/resumables.py` tells the whole story."""

from __future__ import annotations

import json
from typing import Final, Protocol

import attrs

from .lifecycle import Life, Reason, Status
from .values import MAX_VALUE_SIZE, encode

#: The events of attempt ``n`` are numbered from ``(n - 1) * EVENTS_PER_ATTEMPT``. No attempt can
#: emit that many values.
EVENTS_PER_ATTEMPT: Final = 10**8
#: The reasons for a stop that end an attempt, and not the turn. The store counts the deaths.
OUTLASTED: Final = frozenset([Reason.SHUTDOWN, Reason.LOST])


def is_resumable(turn_id: str) -> bool:
    """Tell from its id whether a turn may have moved on from the node that the id names."""
    return turn_id[16:18] == "-0"


def stored_form(what: str, value: object) -> str:
    """Check a JSON value that the store is to keep, and return it as text that any store can."""
    try:
        size = len(encode(value))
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{what} must be JSON of at most 1 MiB ({error}): keep the data in your own "
            "database, and pass its id"
        ) from None
    if size > MAX_VALUE_SIZE:
        raise ValueError(
            f"{what} can take at most 1 MiB: keep the data in your own database, and pass its id"
        )
    return json.dumps(value, separators=(",", ":"))


class AttemptStore(Protocol):
    """What an attempt writes for the next one, or to rule that out."""

    async def save(self, turn_id: str, progress: str, time_left: float) -> bool:
        """Store progress, unless the turn is no longer this node's."""

    async def settle(self, turn_id: str, verdict: Status) -> bool:
        """Store that the turn ends like this, if this node can't say more, and never runs again.

        It is false if the turn is no longer this node's, or the store does not answer in time.
        """

    def clear_verdict(self, turn_id: str) -> None:
        """Let the turn run after all, as one that was prepared does at its go-ahead."""

    def stop(self, turn_id: str, reason: Reason) -> None:
        """Stop the turn, wherever it is by the time that this is written."""


@attrs.define(kw_only=True, repr=False)
class Attempt:
    """One run of a resumable turn's body. ``arguments`` and ``progress`` are JSON."""

    store: AttemptStore
    name: str
    arguments: str
    number: int = 1
    progress: str | None = None
    #: How old the turn was when this node took it over.
    earlier_age: float = 0.0
    #: The turn was stored before its go-ahead, without which it must never run.
    prepared: bool = False
    #: The store has confirmed that there will be no other attempt.
    is_last: bool = False
    #: Its own code has closed the node, which counts as a death.
    exited: bool = False

    async def make_last(self, turn_id: str, verdict: Status) -> None:
        if await self.store.settle(turn_id, verdict):
            self.is_last = True

    async def settle(self, turn_id: str, life: Life) -> None:
        """Make sure that a turn whose work is over either ends here, or is handed over.

        Without the store's word it may be running elsewhere, and ``on_end`` is not ours to call.
        The verdict is never ``completed``, since no other node has the value.
        """
        if life.outlasts and not life.hands_over:
            completed = life.status is Status.COMPLETED
            await self.make_last(turn_id, Status.LOST if completed else life.status)
            if not self.is_last:
                life.disown()
                if completed and not life.committed:
                    self.store.clear_verdict(turn_id)
