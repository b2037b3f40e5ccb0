"""asyncio-only libraries, on a loop in a thread of its own."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

import outcome
import trio

from .._core.crashes import LOGGER, describe
from .._core.guest import Guest
from .._core.loop import from_any_thread
from .._core.region import Cut, Region, current_region
from .._core.signal import Stopped
from .._core.steps import Step
from .pools import pool_of

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: The call whose code this is, so that the tasks and threads it starts can be found.
_GUEST: contextvars.ContextVar[AsyncioGuest] = contextvars.ContextVar("trioturns asyncio call")


class _Executor(concurrent.futures.ThreadPoolExecutor):
    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if (guest := _GUEST.get(None)) is not None:
            guest.threads.add(future)
            future.add_done_callback(guest.threads.discard)
        return future


def _make_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coro, loop=loop, **options)
    if (guest := _GUEST.get(None)) is not None:
        guest.tasks.add(task)
        task.add_done_callback(guest.tasks.discard)
    return task


def _log_without_content(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if error is None or not isinstance(error, Stopped):
        LOGGER.error("asyncio reports %s", "a fault" if error is None else describe(error))


class _Loops:
    """One loop serves every call, since asyncio clients are tied to the loop they began on."""

    def __init__(self) -> None:
        self.calls = 0
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread, threading.Event] | None
        self._running = None

    def loop(self) -> asyncio.AbstractEventLoop:
        if self._running is None:
            loop, over = asyncio.new_event_loop(), threading.Event()
            loop.set_task_factory(_make_task)
            loop.set_default_executor(_Executor(512, "trioturns asyncio"))
            loop.set_exception_handler(_log_without_content)
            thread = threading.Thread(target=_serve, args=(loop, over), name="trioturns asyncio")
            thread.daemon = True
            thread.start()
            self._running = loop, thread, over
        return self._running[0]

    async def clear(self) -> None:
        if self._running is not None and not self.calls:
            (loop, thread, over), self._running = self._running, None
            over.set()
            loop.call_soon_threadsafe(loop.stop)
            await trio.to_thread.run_sync(thread.join, 5, limiter=trio.CapacityLimiter(1))


def _serve(loop: asyncio.AbstractEventLoop, over: threading.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        asyncio.set_event_loop(loop)
        while not over.is_set():
            # A task that raises one of these ends the loop's run. Its caller gets it too.
            with contextlib.suppress(KeyboardInterrupt, SystemExit):
                loop.run_forever()


class AsyncioGuest(Guest):
    def __init__(self, parent: Region, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(parent)
        self.tasks: set[asyncio.Task[Any]] = set()
        self.threads: set[concurrent.futures.Future[Any]] = set()
        self._asyncio = loop
        self._token = trio.lowlevel.current_trio_token()
        self._main: asyncio.Task[Any] | None = None
        self._cancels_sent = 0

    async def run(self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        done = trio.Event()
        results: list[outcome.Outcome[T]] = []
        report = from_any_thread(done.set)

        async def oversee() -> None:
            _GUEST.set(self)
            results.append(await self._call(fn, args))
            await self._clear_up()
            report()

        self._overseer = asyncio.run_coroutine_threadsafe(oversee(), self._asyncio)
        await done.wait()
        return results[0].unwrap()

    async def _call(
        self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]
    ) -> outcome.Outcome[T]:
        async def main() -> outcome.Outcome[T]:
            return await outcome.acapture(fn, *args)

        self._main = self._asyncio.create_task(main())
        self._cancel_main()
        await asyncio.wait([self._main])
        result: outcome.Outcome[T] | None = None if self._main.cancelled() else self._main.result()
        if result is None or isinstance(getattr(result, "error", None), asyncio.CancelledError):
            if self.cancelled:
                return outcome.Error(Stopped(self.signal.reason or "stopped"))
            return outcome.Error(RuntimeError("asyncio code cancelled its own call"))
        return result

    async def _clear_up(self) -> None:
        """Cancel the tasks that the call has left, and wait for them and for its threads."""
        cancelled: set[asyncio.Task[Any]] = set()
        while tasks := [task for task in self.tasks if not task.done()] or self.threads:
            if not self.steps_under_way:
                for task in self.tasks - cancelled:
                    cancelled.add(task)
                    task.cancel()
            if tasks is self.threads:
                await asyncio.sleep(0.002)
            else:
                await asyncio.wait(self.tasks, timeout=0.01 if self.steps_under_way else None)

    def interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._asyncio.call_soon_threadsafe(self._cancel_main)

    def _cancel_main(self) -> None:
        # asyncio delivers a cancel once. It gets one at the stop, and one more at the end
        # of the grace, so that cleanup which awaits is not cut short before then.
        due = self.cancelled + self.overdue.stopped
        if self._main is not None and self._cancels_sent < due and not self.steps_under_way:
            self._cancels_sent = due
            self._main.cancel()

    @contextlib.contextmanager
    def shield(self, step: Step) -> Iterator[Cut]:
        """`_cancel_main` holds back while a step is under way. This is the step's limit."""
        cut = types.SimpleNamespace(cancelled_caught=False, sent=False, open=True)
        task = asyncio.current_task(self._asyncio) if _on(self._asyncio) else None
        earlier = 0 if task is None else task.cancelling()

        def expire() -> None:
            if cut.open and task is not None:
                cut.sent = task.cancel()

        try:
            with step.overdue.on_stop(lambda: self._asyncio.call_soon_threadsafe(expire)):
                yield cut
        except asyncio.CancelledError:
            if not (cut.sent and task is not None and task.uncancel() <= earlier):
                raise
            cut.cancelled_caught = True
        finally:
            cut.open = False

    async def on_node(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        if not _on(self._asyncio):
            return await self.parent.on_node(fn, *args)
        answer: asyncio.Future[outcome.Outcome[T] | None] = self._asyncio.create_future()

        def deliver(result: outcome.Outcome[T] | None) -> None:
            self._asyncio.call_soon_threadsafe(answer.set_result, result)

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
            if not isinstance(result, outcome.Value):
                raise cancellation
            # It was done after all, so its value must not be lost. Cancel at the next await.
            task = asyncio.current_task()
            assert task is not None
            task.uncancel()
            task.cancel()
        assert result is not None
        return result.unwrap()


def _on(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


async def run(fn: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
    loops = pool_of(_Loops)
    loops.calls += 1
    try:
        guest = AsyncioGuest(current_region(), loops.loop())
        return await guest.attend(functools.partial(guest.run, fn, args))
    finally:
        loops.calls -= 1
