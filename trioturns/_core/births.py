"""Telling each region of the tasks and executor threads that are born in it.

On asyncio, two methods of the loop are wrapped on the instance, which leaves the application's task
factory and executor as they are. Outside a turn the wrappers only pass the call on, and the last
node to close removes them. On trio an instrument does the same.

Three more methods are wrapped in the same way:

- ``get_task_factory``. With the eager factory, anyio's groups go past ``create_task``, and call the
  constructor that the factory holds. So a turn is given one whose constructor notes the birth.
- ``_add_reader``, to keep turns out of the application's connections, as uvloop does by itself.
  asyncio calls a protocol in the context of whoever last resumed its reading. So once a turn had
  read a long request, the server's next requests on that connection would be born in that turn.
- ``call_exception_handler``, so that a task that ended with `Stopped` is not reported. That is no
  crash, and a framework that has just cancelled its tasks does not ask how they ended.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import trio

from .asyncio_shield import make_shieldable
from .asyncio_tasks import in_awaited_task
from .crashes import without
from .latch import Stopped
from .leftovers import BornTask
from .region import OUTSIDE, REGION, Region, Root
from .stacks import ExecutorJob
from .stepping import maybe_followed
from .waiting import asyncio_task

AnyTask: TypeAlias = asyncio.Task[Any] | trio.lowlevel.Task

#: A trio task that was born in a turn, with that turn. The task's threads inherit this.
_TRIO_TASK: contextvars.ContextVar[tuple[Root, weakref.ref[trio.lowlevel.Task]]]
_TRIO_TASK = contextvars.ContextVar("trioturns trio task")
#: The same on asyncio. A task's context is copied as it is made, so the list is filled afterwards.
_ASYNCIO_TASK: contextvars.ContextVar[list[BornTask]]
_ASYNCIO_TASK = contextvars.ContextVar("trioturns asyncio task")
#: In an executor's thread, ``task`` is the bare asyncio task that gave it its present work.
_EXECUTOR = threading.local()


def starting_task(turn: Root) -> AnyTask | None:
    """Return the task that the running code works for, unless that is surely one of ``turn``'s own.

    A thread that can't be traced to a task counts as the turn's own.
    """
    if not turn.on_asyncio:
        root, task = _TRIO_TASK.get((None, None))
        return task() if root is turn and task is not None else None
    if threading.get_ident() == turn.thread:
        return _bare_task()
    return getattr(_EXECUTOR, "task", None)


def works_for_live_task(turn: Root) -> bool:
    """Tell whether the running code is in a task that outlives ``turn``, or in a thread of one."""
    if (task := starting_task(turn)) is not None:
        return BornTask(task).place() is not None
    return turn.on_asyncio and any(born.place() for born in _ASYNCIO_TASK.get(()))


def _bare_task() -> asyncio.Task[Any] | None:
    return None if in_awaited_task() else asyncio_task()


class _TrioBirths(trio.abc.Instrument):
    """One for a trio run, however many nodes it has."""

    users = 0

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        if (region := task.context.get(REGION, OUTSIDE)) is not OUTSIDE:
            region.note_task(task)
            with contextlib.suppress(RuntimeError):  # A system task may share a context in use.
                task.context.run(_TRIO_TASK.set, (region.root, weakref.ref(task)))


_instrument: trio.lowlevel.RunVar[_TrioBirths] = trio.lowlevel.RunVar("trioturns births")


@contextlib.contextmanager
def noting_trio_births() -> Iterator[None]:
    births = _instrument.get(_TrioBirths())
    _instrument.set(births)
    births.users += 1
    trio.lowlevel.add_instrument(births)
    try:
        yield
    finally:
        births.users -= 1
        if not births.users:
            trio.lowlevel.remove_instrument(births)


class _AsyncioBirths:
    """The wrappers of one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._loop = loop
        self._create_task: Callable[..., asyncio.Task[Any]] = loop.create_task
        self._get_task_factory = loop.get_task_factory
        self._run_in_executor: Callable[..., asyncio.Future[Any]] = loop.run_in_executor
        self._report = loop.call_exception_handler
        self._ours = {
            "call_exception_handler": self.call_exception_handler,
            "create_task": self.create_task,
            "get_task_factory": self.get_task_factory,
            "run_in_executor": self.run_in_executor,
            "trioturns_births": self,
        }
        self._add_reader: Any = getattr(loop, "_add_reader", None)
        if self._add_reader is not None:
            self._ours["_add_reader"] = self.add_reader
        self._theirs = {name: vars(loop)[name] for name in self._ours if name in vars(loop)}
        vars(loop).update(self._ours)

    def remove(self) -> None:
        attributes = vars(self._loop)
        for name, ours in self._ours.items():
            if attributes.get(name) is ours:  # Or somebody has wrapped ours since.
                del attributes[name]
                if name in self._theirs:
                    attributes[name] = self._theirs[name]

    def add_reader(
        self, descriptor: object, callback: object, *args: object, **options: object
    ) -> object:
        region = REGION.get()
        if isinstance(transport := getattr(callback, "__self__", None), asyncio.ReadTransport):
            # Reading begins in a callback, so one first seen in a task is older than the node.
            opened_outside = region is OUTSIDE or asyncio_task() is not None
            if getattr(transport, "__dict__", {}).setdefault("trioturns_outside", opened_outside):
                region = OUTSIDE
        token = REGION.set(region)
        try:
            return self._add_reader(descriptor, callback, *args, **options)
        finally:
            REGION.reset(token)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if (error := context.get("exception")) is None or without(error, (Stopped,)) is not None:
            self._report(context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        return _make_task(self._create_task, coro, **options)

    def get_task_factory(self) -> object:
        factory = self._get_task_factory()
        in_turn = REGION.get() is not OUTSIDE
        if sys.version_info >= (3, 12) and in_turn and factory is asyncio.eager_task_factory:
            constructor: Any = functools.partial(_make_task, asyncio.Task)
            return asyncio.create_eager_task_factory(constructor)
        return factory

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        if (region := REGION.get()) is OUTSIDE or not callable(func):
            return self._run_in_executor(executor, func, *args)
        if executor is not None and not _shares_objects(executor):
            region.note_thread(submitted := executor.submit(func, *args))
            return asyncio.wrap_future(submitted, loop=self._loop)
        # asyncio's own future is done as soon as it is cancelled, while the thread runs on.
        done = ExecutorJob()
        work = functools.partial(_run, region, _bare_task(), done, func)
        future = self._run_in_executor(executor, work, *args)
        future.add_done_callback(lambda _: done.cancel())  # This does nothing once it has begun.
        region.note_thread(done)
        return future


def _make_task(
    create: Callable[..., asyncio.Task[Any]], coro: Any, **options: Any
) -> asyncio.Task[Any]:
    context: contextvars.Context | None = options.get("context")
    region = REGION.get() if context is None else context.get(REGION, OUTSIDE)
    if region is OUTSIDE:
        return create(coro, **options)
    born: list[BornTask] = []
    if context is not None:
        with contextlib.suppress(RuntimeError):  # It is in use.
            context.run(_ASYNCIO_TASK.set, born)
    token = _ASYNCIO_TASK.set(born)
    try:
        task = create(maybe_followed(coro, region), **options)
    finally:
        _ASYNCIO_TASK.reset(token)
    born.append(BornTask(task))
    region.note_task(task)
    make_shieldable(task)
    return task


def _shares_objects(executor: object) -> bool:
    """Tell whether it can be given our wrapper. Other executors pickle what they are given."""
    interpreters = getattr(concurrent.futures, "InterpreterPoolExecutor", ())  # From Python 3.14.
    is_threads = isinstance(executor, concurrent.futures.ThreadPoolExecutor)
    return is_threads and not isinstance(executor, interpreters)


def _run(
    region: Region,
    task: asyncio.Task[Any] | None,
    done: ExecutorJob,
    func: Callable[..., object],
    *args: Any,
) -> object:
    done.thread = threading.get_ident()
    if not done.set_running_or_notify_cancel():
        return None
    token, _EXECUTOR.task = REGION.set(region), task
    try:
        return func(*args)
    finally:
        REGION.reset(token)
        _EXECUTOR.task = None
        done.set_result(None)


@contextlib.contextmanager
def noting_asyncio_births(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    births: _AsyncioBirths = vars(loop).get("trioturns_births") or _AsyncioBirths(loop)
    births.users += 1
    try:
        yield
    finally:
        births.users -= 1
        if not births.users:
            births.remove()
