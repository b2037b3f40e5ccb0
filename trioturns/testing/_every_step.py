"""Running a turn again and again, with the stop one step later each time."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

import trio

import trioturns

T = TypeVar("T")

_WATCHER: contextvars.ContextVar[_StepCounter] = contextvars.ContextVar("trioturns step counter")


class _StepCounter(trio.abc.Instrument):
    """A checkpoint is two places: where the task begins to wait, and where it is resumed."""

    def __init__(self, at: int, act: Callable[[], object]) -> None:
        self.caller = trio.lowlevel.current_task()
        self.landed = False
        self._left = at
        self._act = act

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        # The turn's tasks, and its children's, inherit the variable.
        if task is not self.caller and task.context.get(_WATCHER) is self:
            self._left -= 1
            if self._left == -1:
                self.landed = True
                self._act()

    after_task_step = before_task_step


class EveryStep(Generic[T]):
    """See `stop_at_every_step`. ``step`` is the number of the place that was tried last."""

    def __init__(
        self,
        start: Callable[[], Awaitable[trioturns.Turn[T]]],
        stop: Callable[[trioturns.Turn[T]], object],
        max_steps: int,
    ) -> None:
        self.step = -1
        self._start = start
        self._stop = stop
        self._max_steps = max_steps
        self._exhausted = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> trioturns.Ending[T]:
        if self._exhausted:
            raise StopAsyncIteration
        self.step += 1
        if self.step > self._max_steps:
            raise RuntimeError(f"the turn has over {self._max_steps} steps: does it ever end?")
        counter = _StepCounter(self.step, lambda: self._stop(turn))
        token = _WATCHER.set(counter)
        try:
            turn = await self._start()
        finally:
            _WATCHER.reset(token)
        trio.lowlevel.add_instrument(counter)
        try:
            ending = await turn.wait()
        finally:
            trio.lowlevel.remove_instrument(counter)
        self._exhausted = not counter.landed
        return ending


def stop_at_every_step(
    node: trioturns.Node,
    fn: Callable[..., Awaitable[T]],
    *args: object,
    stop: Callable[[trioturns.Turn[T]], object] = trioturns.Turn.stop,
    max_steps: int = 10_000,
    **options: Any,
) -> EveryStep[T]:
    """Run ``fn(*args)`` as a turn many times, and yield each `trioturns.Ending`.

    The first run is stopped before its body begins. Each later one is stopped one place
    further on: as one of its tasks begins to wait at a checkpoint, or as it is resumed.
    The last run is not stopped. Assert your invariants in the loop, and reset your state.

    ``stop(turn)`` is what lands, for instance ``lambda turn: turn.stop(force=True)``.
    ``options`` go to `trioturns.Node.start_turn`.
    """
    return EveryStep(lambda: node.start_turn(fn, *args, **options), stop, max_steps)
