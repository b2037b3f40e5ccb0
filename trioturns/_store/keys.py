"""The rules for keys, which every store follows.

Each key has a queue. A turn joins the queues of all its keys at once, and holds them
when it heads them all. So every queue is in arrival order: no turn can starve, and no
two can wait for each other.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from .._core.options import IfBusy, Options
from .._core.refusals import Busy

#: A turn's id and its keys.
Claim: TypeAlias = tuple[str, tuple[str, ...]]
HeadOf: TypeAlias = Callable[[str], Claim | None]


def can_take(options: Options, wait: bool, head_of: HeadOf) -> bool:
    """Tell whether a new turn gets its keys now, or must queue. Otherwise raise `Busy`."""
    free = True
    first = options.keys[0]
    for key in options.keys:
        if (head := head_of(key)) is not None:
            # Another key may be held only by a turn that we queue behind anyway.
            if not wait or options.if_busy is IfBusy.REJECT or first not in head[1]:
                raise Busy(key, head[0])
            free = False
    return free


def holders_after(freed: Iterable[str], head_of: HeadOf) -> Iterator[str]:
    """Yield the turns that hold their keys now that a turn has left these queues."""
    for claim in dict.fromkeys(filter(None, map(head_of, freed))):
        if all(head_of(key) == claim for key in claim[1]):
            yield claim[0]


class KeyQueues:
    """The queues of one node's turns, in memory."""

    def __init__(self) -> None:
        self._queues: dict[str, OrderedDict[str, Claim]] = {}

    def head_of(self, key: str) -> Claim | None:
        queue = self._queues.get(key)
        return None if queue is None else next(iter(queue.values()))

    def join(self, turn_id: str, keys: tuple[str, ...]) -> None:
        claim = turn_id, keys
        for key in keys:
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = OrderedDict()
            queue[turn_id] = claim

    def leave(self, turn_id: str, keys: tuple[str, ...]) -> bool:
        """Take a turn out, and tell whether any of its keys still has a queue."""
        others = False
        for key in keys:
            if (queue := self._queues.get(key)) is not None:
                queue.pop(turn_id, None)
                if queue:
                    others = True
                else:
                    del self._queues[key]
        return others

    def turns(self, key: str) -> list[str]:
        return list(self._queues.get(key, ()))

    def ahead_of(self, turn_id: str, key: str) -> Iterator[str]:
        """Yield the turns ahead of this one for ``key``, nearest first."""
        backwards = reversed(self._queues[key])
        if turn_id in backwards:  # The search leaves the iterator just past it.
            yield from backwards
