"""Awaiting one of the application's asyncio functions from trio.

The function gets an asyncio task, and the trio task waits for that to end, whatever happens.
trio's cancellation lasts, while asyncio's is delivered once. So the task gets one cancel when the
trio task is cancelled, and one more when its region is overdue. Cleanup that awaits is not cut
short between the two.

Cancels are sent from a callback, never directly. The task is then suspended, so a protected step
that it is about to enter can't find a cancel already inside, and its first line always runs.

Cleanup, which is a deferred function or ``on_end``, is shielded from everybody else's cancels.
`asyncio.run` sends one to every task on its way out, which is just when cleanup runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Final

import outcome
import sniffio
import trio
from trio.lowlevel import enable_ki_protection

from .asyncio_shield import call_soon, cancel_from_outside, make_shieldable, shield_whole_task
from .latch import Latch
from .lifecycle import Reason
from .loop import from_any_thread
from .region import REGION, Region, call_directly
from .waiting import asyncio_task

_AWAITED: contextvars.ContextVar[weakref.ref[asyncio.Task[Any]]] = contextvars.ContextVar(
    "trioturns awaited task"
)
_UNSHIELDED = contextlib.nullcontext()
#: Between a task's two cancels lie at least these seconds and these rounds of the loop, even under
#: ``force``. A framework's cleanup takes a few rounds to pass the first on to its own tasks. If it
#: were cut before that, they would run on. On a busy loop, one round can outlast the seconds.
LEAST_GAP: Final = 0.05
LEAST_ROUNDS: Final = 16


class CancelledByOthers(RuntimeError):
    """Something other than trioturns has cancelled a task that trioturns made."""


class Canceller:
    """Gives each task its two cancels. It is called on the tasks' loop."""

    def __init__(self, overdue: Latch) -> None:
        self._overdue = overdue
        #: For each task that has had its first cancel, what fires once it may have its second.
        self._gap_over: dict[asyncio.Task[Any], Latch] = {}
        self._due_second: set[asyncio.Task[Any]] = set()

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Send the first cancel, and if the region is overdue the second. Neither comes twice."""
        loop = task.get_loop()
        if task not in self._gap_over:
            self._gap_over[task] = Latch()
            cancel_from_outside(task)
            self._leave_gap(task, LEAST_ROUNDS, loop.time() + LEAST_GAP)
        if self._overdue.stopped and task not in self._due_second:
            self._due_second.add(task)
            self._gap_over[task].listen(functools.partial(cancel_from_outside, task))

    def _leave_gap(self, task: asyncio.Task[Any], rounds: int, until: float) -> None:
        if task.done():
            return
        if rounds:
            task.get_loop().call_soon(self._leave_gap, task, rounds - 1, until)
        else:
            task.get_loop().call_at(until, self._gap_over[task].fire, Reason.STOPPED)


def in_awaited_task() -> bool:
    """Tell whether the running asyncio task is one that `call_in_task` made."""
    awaited = _AWAITED.get(None)
    return awaited is not None and (task := asyncio_task()) is not None and awaited() is task


def as_crash_if_stray(error: BaseException) -> BaseException:
    """A `CancelledError` that came of no cancel of the running task is a crash, and no stop."""
    task = asyncio_task() if isinstance(error, asyncio.CancelledError) else None
    if task is None or task.cancelling():
        return error
    crash = RuntimeError("this code awaited a task or a future that was cancelled")
    crash.__cause__ = error
    return crash.with_traceback(error.__traceback__)


class _Call:
    """One function in one task. asyncio's debug log shows a task's callbacks and its result, so
    the arguments and the outcome are kept here.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, region: Region, call: Callable[[], Awaitable[Any]]
    ) -> None:
        self._loop = loop
        self._call = call
        self._overdue = region.overdue
        self._is_cleanup = region.finalizing or region.root.is_on_end
        self._task: asyncio.Task[None] | None = None
        self._begun = False
        self._result: outcome.Outcome[Any] | None = None
        self._canceller = Canceller(self._overdue)
        self._cut: Callable[[], None] | None = None
        self._second_cancel: object = None
        self._raise_cancel: Callable[[], object] | None = None
        waiter = self._waiter = trio.lowlevel.current_task()
        self._wake = from_any_thread(functools.partial(trio.lowlevel.reschedule, waiter))

    async def run(self) -> Any:
        # An eager task factory would run the function's first lines inside this trio task.
        call_soon(self._loop, self._start)
        await trio.lowlevel.wait_task_rescheduled(self._abort)
        self._overdue.forget(self._second_cancel)
        result, self._result = self._result, None
        if result is None or isinstance(getattr(result, "error", None), asyncio.CancelledError):
            if self._raise_cancel is not None:
                self._raise_cancel()
            raise CancelledByOthers("asyncio code cancelled the task of this call")
        return result.unwrap()

    def _start(self) -> None:
        coroutine = self._capture()
        try:
            self._task = self._loop.create_task(coroutine)
        except Exception as error:  # From the application's task factory.
            coroutine.close()
            self._task, self._result = None, outcome.Error(error)
            return self._wake()
        self._waiter.custom_sleep_data = self._task  # For `idleness.py`.
        self._task.add_done_callback(self._finish)

    def _finish(self, _: object) -> None:
        if self._is_cleanup and not self._begun:  # It was cancelled before its shield was up.
            self._start()
        else:
            self._wake()

    async def _capture(self) -> None:
        """No exception reaches asyncio, which would let a `KeyboardInterrupt` end the loop."""
        self._begun = True
        task = asyncio.current_task()
        assert task is not None
        _AWAITED.set(weakref.ref(task))
        make_shieldable(task)  # An eager task gets here before `births.py` has seen it.
        sniffio.current_async_library_cvar.set(None)  # anyio.run may have left "trio" there.
        try:
            with shield_whole_task(task) if self._is_cleanup else _UNSHIELDED as self._cut:
                try:
                    self._result = outcome.Value(await self._call())
                except asyncio.CancelledError as cancel:
                    raise as_crash_if_stray(cancel)  # noqa: B904 (it has its cause)
        except BaseException as error:
            self._result = outcome.Error(error)

    def _abort(self, raise_cancel: Callable[[], object]) -> trio.lowlevel.Abort:
        self._raise_cancel = raise_cancel
        self._cancel_soon()
        self._second_cancel = self._overdue.listen(self._cancel_soon)
        return trio.lowlevel.Abort.FAILED

    def _cancel_soon(self) -> None:
        call_soon(self._loop, self._cancel)

    def _cancel(self) -> None:
        if self._task is None:
            return
        if self._cut is not None:
            self._cut()
        elif self._begun or (self._task.done() and not self._is_cleanup):
            self._canceller.cancel(self._task)
        else:
            self._cancel_soon()


@enable_ki_protection
async def call_in_task(
    loop: asyncio.AbstractEventLoop, fn: Callable[..., object], *args: object
) -> Any:
    """Call ``fn(*args)``, sync or async, in a task of ``loop``, and wait until that is over.

    This has no bound of its own: a task that ignores its cancels makes its turn ``abandoned``.
    """
    return await _Call(loop, REGION.get(), functools.partial(call_directly, fn, *args)).run()
