"""The turns that ended lately, for late stops and late watchers."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Final, NamedTuple

from .._core.ending import Ending
from .._core.lifecycle import Status
from .._core.loop import Loop

KEEP_SECONDS: Final = 60.0
KEEP_TURNS: Final = 100_000
_PLAIN: Final = {status: status.value for status in Status}


class Ended(NamedTuple):
    at: float
    status: Status
    owner: str | None
    emitted: tuple[Any, ...]


class RecentTurns:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # Plain tuples: the garbage collector stops tracking most of them.
        self._turns: OrderedDict[str, tuple[float, str, str | None, tuple[Any, ...]]]
        self._turns = OrderedDict()
        self._sweep_due = False

    def add(self, ending: Ending[Any]) -> None:
        status = _PLAIN[ending.status]
        self._turns[ending.turn_id] = self._loop.now(), status, ending.owner, ending.partial
        if len(self._turns) > KEEP_TURNS:
            self._turns.popitem(last=False)
        if not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(KEEP_SECONDS + 1, self._sweep)

    def get(self, turn_id: str) -> Ended | None:
        found = self._turns.get(turn_id)
        if found is None or self._loop.now() > found[0] + KEEP_SECONDS:
            return None
        at, status, owner, emitted = found
        return Ended(at, Status(status), owner, emitted)

    def _sweep(self) -> None:
        cutoff = self._loop.now() - KEEP_SECONDS
        while self._turns and (oldest := next(iter(self._turns.values()))[0]) < cutoff:
            self._turns.popitem(last=False)
        self._sweep_due = bool(self._turns)
        if self._turns:
            self._loop.call_at(oldest + KEEP_SECONDS + 1, self._sweep)
