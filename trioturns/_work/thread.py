"""Blocking code in a thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Final, TypeVar, TypeVarTuple

import trio

from .._core.guest import Guest
from .._core.options import check_callable, is_async
from .._core.region import current_region
from .pools import pool_of

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_THREADS: Final = 512


class _Threads:
    """Our own limiter, since an abandoned thread would keep a token of trio's 40."""

    def __init__(self) -> None:
        self.room = trio.CapacityLimiter(MAX_THREADS)
        self.unlimited = trio.CapacityLimiter(float("inf"))

    async def clear(self) -> None:
        pass


async def run_in_thread(fn: Callable[[*Args], T], *args: *Args) -> T:
    """Call ``fn(*args)`` in a thread, as part of the current turn.

    The thread sees the stop through `check_stop` and `current_signal`, which also fire if
    just this call is cancelled. Nothing can end a thread from outside, so this returns or
    raises only when the thread is over. One that ignores a stop makes its turn
    ``abandoned``. For code that must be killable, use `run_in_process`.
    """
    check_callable(fn)
    if is_async(fn):
        raise TypeError("run_in_thread needs a sync function: await an async one directly")
    region = current_region()
    if not trio.lowlevel.in_trio_task():
        return await region.on_node(run_in_thread, fn, *args)
    region.check()
    threads = pool_of(_Threads)
    async with threads.unlimited if region.protected else threads.room:
        region.check()
        call = functools.partial(trio.to_thread.run_sync, fn, *args, limiter=threads.unlimited)
        return await Guest(region).attend(call)
