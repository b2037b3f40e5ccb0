"""The asyncio loop that `run_in_asyncio` uses. It knows whose each task and thread is."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

import attrs
import trio

from .._core.crashes import LOGGER, describe
from .._core.signal import Stopped
from .asyncio_scopes import home_of
from .asyncio_task import Task

T = TypeVar("T")
Args = TypeVarTuple("Args")


@attrs.frozen
class Offspring:
    """The tasks and the executor calls that one call has started, and that still run."""

    tasks: set[Task] = attrs.Factory(set)
    threads: set[concurrent.futures.Future[Any]] = attrs.Factory(set)


OFFSPRING: contextvars.ContextVar[Offspring] = contextvars.ContextVar("trioturns offspring")


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._threads = concurrent.futures.ThreadPoolExecutor(512, "trioturns asyncio")
        self.set_default_executor(self._threads)
        self.set_task_factory(_make_task)
        self.set_exception_handler(_log_without_content)

    def run_in_executor(
        self, executor: Any, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        future = (executor or self._threads).submit(func, *args)
        if (offspring := OFFSPRING.get(None)) is not None:
            offspring.threads.add(future)
            future.add_done_callback(offspring.threads.discard)
        return asyncio.wrap_future(future, loop=self)


def _make_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Task:
    home_of(sys._getframe(2))  # The caller of create_task may be a task group.
    task = Task(coro, loop=loop, **options)
    if (offspring := OFFSPRING.get(None)) is not None:
        offspring.tasks.add(task)
        task.add_done_callback(offspring.tasks.discard)
    return task


def _log_without_content(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    error = context.get("exception")
    if not isinstance(error, Stopped):
        LOGGER.error("asyncio reports %s", "a fault" if error is None else describe(error))


class LoopPool:
    """One loop serves every call, since asyncio clients are tied to the loop they began on."""

    def __init__(self) -> None:
        self.calls = 0
        self._running: tuple[Loop, threading.Thread, threading.Event] | None = None

    def loop(self) -> Loop:
        if self._running is None:
            loop, over = Loop(), threading.Event()
            thread = threading.Thread(target=_serve, args=(loop, over), name="trioturns asyncio")
            thread.daemon = True
            thread.start()
            self._running = loop, thread, over
        return self._running[0]

    async def clear(self) -> None:
        if self._running is not None and not self.calls:
            (loop, thread, over), self._running = self._running, None
            loop.call_soon_threadsafe(over.set)
            loop.call_soon_threadsafe(loop.stop)
            await trio.to_thread.run_sync(thread.join, 5, limiter=trio.CapacityLimiter(1))


def _serve(loop: Loop, over: threading.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        asyncio.set_event_loop(loop)
        while not over.is_set():
            # A task that raises one of these ends the loop's run, which other turns need.
            with contextlib.suppress(KeyboardInterrupt, SystemExit):
                loop.run_forever()
