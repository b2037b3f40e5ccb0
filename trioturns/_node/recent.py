"""The turns that ended lately, for late stops and late watchers."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Final, NamedTuple

from .._core.ending import Ending
from .._core.lifecycle import Status
from .._core.loop import Loop
from .._core.values import Output
from .._store.protocol import Requester, may_act

KEEP_SECONDS: Final = 60.0
KEEP_TURNS: Final = 100_000
#: Of all their values together. Past this, those of the oldest turns go first.
KEEP_BYTES: Final = 256 << 20


class Ended(NamedTuple):
    """What is known of an ended turn, even if its values have been dropped."""

    at: float
    status: Status
    owner: str | None
    emitted: int
    left: int
    keys: tuple[str, ...]


class RecentTurns:
    """Bounded by age, by number, and by the size of what they emitted."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._turns: OrderedDict[str, Ended] = OrderedDict()
        self._outputs: OrderedDict[str, Output] = OrderedDict()
        #: For each key, the turns in ``_outputs`` that had it.
        self._by_key: dict[str, set[str]] = {}
        self._bytes = 0
        self._sweep_due = False

    def add(self, ending: Ending[Any], output: Output, *, gone: bool) -> None:
        now, turn_id, emitted, keys = self._loop.now(), ending.turn_id, len(output), ending.keys
        self._turns[turn_id] = Ended(now, ending.status, ending.owner, emitted, ending.left, keys)
        if emitted and not gone:  # What is gone must not be read again.
            self._outputs[turn_id] = output
            for key in keys:
                self._by_key.setdefault(key, set()).add(turn_id)
            self._bytes += output.size
        while self._bytes > KEEP_BYTES:
            self.drop_values(next(iter(self._outputs)))
        if len(self._turns) > KEEP_TURNS:
            self._drop_oldest()
        if not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(KEEP_SECONDS + 1, self._sweep)

    def find(self, turn_id: str, by: Requester) -> Ended | None:
        ended = self._turns.get(turn_id)
        fresh = ended is not None and self._loop.now() <= ended.at + KEEP_SECONDS
        return ended if ended and fresh and may_act(by, ended.owner) else None

    def output_of(self, turn_id: str) -> Output | None:
        return self._outputs.get(turn_id)

    def drop_values(self, turn_id: str) -> None:
        if (output := self._outputs.pop(turn_id, None)) is not None:
            self._bytes -= output.size
            for key in self._turns[turn_id].keys:
                self._by_key[key].remove(turn_id)
                if not self._by_key[key]:
                    del self._by_key[key]

    def drop_values_of_key(self, key: str, by: Requester) -> None:
        for turn_id in list(self._by_key.get(key, ())):
            if may_act(by, self._turns[turn_id].owner):
                self.drop_values(turn_id)

    def _drop_oldest(self) -> None:
        self.drop_values(next(iter(self._turns)))
        self._turns.popitem(last=False)

    def _sweep(self) -> None:
        cutoff = self._loop.now() - KEEP_SECONDS
        while self._turns and (oldest := next(iter(self._turns.values())).at) < cutoff:
            self._drop_oldest()
        self._sweep_due = bool(self._turns)
        if self._turns:
            self._loop.call_at(oldest + KEEP_SECONDS + 1, self._sweep)
