"""The tasks that were born in a turn, and counting those that live on after it is cut.

A bare asyncio task or a trio system task is in none of the turn's nurseries, so the turn can't end
it. All that it can do is wait a moment, and then say how many are left, and where they came from.
"""

from __future__ import annotations

import asyncio
import os
import weakref
from typing import Any, Final

import trio

#: How long they may take to end, once the turn's own work has, before they are counted.
PATIENCE: Final = 0.25


class BornTask:
    """A task of either library. It is not kept alive."""

    __slots__ = ("task",)

    def __init__(self, task: asyncio.Task[Any] | trio.lowlevel.Task) -> None:
        self.task = weakref.ref(task)

    def place(self) -> str | None:
        """Name the task's function, or return `None` if it has ended."""
        task = self.task()
        if isinstance(task, trio.lowlevel.Task):
            coroutine: Any = task.coro
            if getattr(coroutine, "cr_frame", None) is None:
                return None
        elif task is None or task.done():
            return None
        else:
            coroutine = task.get_coro()
        if (code := getattr(coroutine, "cr_code", None)) is None:
            return type(coroutine).__qualname__
        return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno} in {code.co_name}"


class Leftovers(list[BornTask]):
    """The tasks of one turn. Those that have ended are dropped whenever the list has doubled."""

    _tidy_at = 64

    def add(self, born: BornTask) -> None:
        if self and self[-1].task is born.task:  # Both `create_task` and its factory have seen it.
            return
        self.append(born)
        if len(self) >= self._tidy_at:
            self._tidy_at = 64 + 2 * len(self.places())

    def places(self) -> list[str]:
        """Return the place of each one that is alive, and forget the others."""
        alive = [(born, place) for born in self if (place := born.place()) is not None]
        self[:] = [born for born, _ in alive]
        return [place for _, place in alive]

    def tasks(self) -> list[asyncio.Task[Any] | trio.lowlevel.Task]:
        """Return the tasks themselves. Some may have ended."""
        tasks = (born.task() for born in self)
        return [task for task in tasks if task is not None]

    async def wait(self, until: float) -> list[str]:
        """Wait until all have ended or the time has come, and return `places`."""
        pause = 0.0005
        while (places := self.places()) and (left := until - trio.current_time()) > 0:
            await trio.sleep(min(pause, left))
            pause = min(pause * 2, 0.02)
        return places
