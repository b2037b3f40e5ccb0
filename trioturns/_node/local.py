"""Stopping, steering and reading this node's own turns, for local and remote callers alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from .._core.ending import Receipt, ReceiptState
from .._core.lifecycle import State, Status
from .._core.run import Run
from .._store.protocol import Requester, may_act
from .runner import Runner


class UnknownTurn(LookupError):
    """There is no such turn, it ended over a minute ago, or it has another owner."""


def live_turn(runner: Runner, turn_id: str, by: Requester) -> Run | None:
    run = runner.live.get(turn_id)
    return run if run is not None and may_act(by, run.options.owner) else None


def receipt_now(run: Run) -> Receipt:
    """Report on a turn that has been given its stop."""
    if run.ending is not None:
        return Receipt(run.id, ReceiptState.ENDED, run.ending.status)
    abandoned = run.state is State.ABANDONED
    return Receipt(run.id, ReceiptState.ABANDONED if abandoned else ReceiptState.STOPPING)


async def final_receipt(run: Run) -> Receipt:
    await run.changes.until(lambda: run.ending is not None or run.state is State.ABANDONED)
    return receipt_now(run)


def late_receipt(runner: Runner, turn_id: str, by: Requester) -> Receipt:
    """Report on a turn that is not live here."""
    ended = runner.recent.get(turn_id)
    if ended is not None and may_act(by, ended.owner):
        return Receipt(turn_id, ReceiptState.ENDED, ended.status)
    return Receipt(turn_id, ReceiptState.UNKNOWN)


def deliver(runner: Runner, turn_id: str, message: object, size: int, by: Requester) -> bool:
    run = live_turn(runner, turn_id, by)
    if run is None or run.body_over or run.signal.stopped:
        return False
    return run.books().mailbox.deliver(message, size)


@attrs.frozen
class Emitted:
    """What a turn has emitted. ``values`` grows while ``run`` is live."""

    values: Sequence[Any]
    run: Run | None
    _status: Status | None = None

    @property
    def status(self) -> Status | None:
        if self.run is None:
            return self._status
        return None if self.run.ending is None else self.run.ending.status

    def has_reached(self, seq: int) -> bool:
        return seq <= len(self.values) + (self.status is not None)


def emitted_by(runner: Runner, turn_id: str, by: Requester) -> Emitted | None:
    if (run := live_turn(runner, turn_id, by)) is not None:
        return Emitted(run.books().mailbox.emitted, run)
    ended = runner.recent.get(turn_id)
    if ended is not None and may_act(by, ended.owner):
        return Emitted(ended.emitted, None, ended.status)
    return None
