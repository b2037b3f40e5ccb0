"""One call of `run_in_asyncio`: forwarding the cancel in, and the helpers' work out."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

import anyio
import outcome
import trio

from .._core.guest import Guest
from .._core.loop import from_any_thread
from .._core.region import Cut, Region, current_region
from .._core.signal import Stopped
from .._core.steps import Step
from .asyncio_loop import OFFSPRING, Loop, LoopPool, Offspring
from .asyncio_task import Shield, Task
from .pools import pool_of

T = TypeVar("T")
Args = TypeVarTuple("Args")


class AsyncioGuest(Guest):
    """asyncio delivers a cancel once. A task gets one at the stop, and one more at the end
    of the grace, so that cleanup which awaits is not cut short before then.

    This is driven by callbacks and has no task of its own, which asyncio code could cancel.
    """

    def __init__(self, parent: Region, loop: Loop) -> None:
        super().__init__(parent)
        self._asyncio = loop
        self._token = trio.lowlevel.current_trio_token()
        self._late = self.overdue
        self._offspring = Offspring()
        self._main: asyncio.Task[outcome.Outcome[Any]] | None = None
        self._cancels: dict[asyncio.Task[Any], int] = {}
        self._done = trio.Event()
        self._report = from_any_thread(self._done.set)

    async def run(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        self._asyncio.call_soon_threadsafe(self._start, fn, args)
        await self._done.wait()
        assert self._main is not None
        result: outcome.Outcome[T] | None = None if self._main.cancelled() else self._main.result()
        if result is None or isinstance(getattr(result, "error", None), asyncio.CancelledError):
            if self.cancelled:
                raise Stopped(self.signal.reason or "stopped")
            raise RuntimeError("asyncio code cancelled the task of this call")
        return result.unwrap()

    def _start(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> None:
        OFFSPRING.set(self._offspring)
        self._main = self._asyncio.create_task(outcome.acapture(fn, *args))
        self._main.add_done_callback(self._clear_up)
        self._cancel_main()

    def interrupt(self) -> None:
        self._soon(self._cancel_main)

    def _soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._asyncio.call_soon_threadsafe(callback)

    def _cancel_main(self) -> None:
        if self._main is not None and self.cancelled:
            self._cancel_task(self._main)

    def _cancel_task(self, task: asyncio.Task[Any]) -> None:
        if self._cancels.get(task, 0) < (due := 1 + self._late.stopped):
            self._cancels[task] = due
            contextvars.Context().run(task.cancel)  # It is from outside every step.

    def _clear_up(self, _: object = None, pause: float = 0.0005) -> None:
        """Cancel the tasks that the call has left, and wait for them and for its threads."""
        left = [task for task in self._offspring.tasks if not task.done()]
        if not (left or self._offspring.threads):
            return self._report()
        for task in () if self.steps_under_way else left:  # It may be part of such a step.
            # A new task gets to start. One that closes a dropped generator breaks otherwise.
            self._asyncio.call_soon(self._cancel_task, task)
        self._asyncio.call_later(pause, self._clear_up, None, min(pause * 2, 0.02))

    @contextlib.contextmanager
    def shield(self, step: Step) -> Iterator[Cut]:
        task = asyncio.current_task() if _on(self._asyncio) else None
        if not isinstance(task, Task):
            with self.parent.shield(step) as theirs:
                yield theirs
            return
        shield = Shield(step, anyio.CancelScope(shield=step.only_if is None))

        def raise_shield() -> None:
            if not _on(self._asyncio):
                return self._soon(raise_shield)
            # At once if the stop has come already, since its cancel may be next in the queue.
            shield.scope.shield = step.wants_shield()

        with (
            task.shielded(shield),
            step.signal.on_stop(raise_shield),
            step.overdue.on_stop(lambda: self._soon(lambda: task.cut(shield))),
        ):
            yield shield

    async def on_node(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        if not _on(self._asyncio):
            return await self.parent.on_node(fn, *args)
        answer: asyncio.Future[outcome.Outcome[T] | None] = self._asyncio.create_future()

        def deliver(result: outcome.Outcome[T] | None) -> None:
            self._soon(lambda: answer.set_result(result))

        scope = trio.CancelScope()
        serve = functools.partial(self.serve, current_region(), scope, (fn, args), deliver)
        self._token.run_sync_soon(serve)
        cancellation = None
        while not answer.done():
            try:
                await asyncio.wait([answer])
            except asyncio.CancelledError as error:
                cancellation = error
                self._token.run_sync_soon(scope.cancel)
        result = answer.result()
        if cancellation is not None:
            task = asyncio.current_task()
            if not (isinstance(result, outcome.Value) and isinstance(task, Task)):
                raise cancellation
            task.cancel_again(cancellation)  # It was done after all: its value must not be lost.
        assert result is not None
        return result.unwrap()


def _on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


async def run(fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
    loops = pool_of(LoopPool)
    loops.calls += 1
    try:
        guest = AsyncioGuest(current_region(), loops.loop())
        return await guest.attend(functools.partial(guest.run, fn, args))
    finally:
        loops.calls -= 1
