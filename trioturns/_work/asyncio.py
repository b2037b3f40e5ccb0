"""The entry to `asyncio_guest`, which is imported only when it is used."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio

from .._core.options import check_callable
from .._core.region import current_region

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def run_in_asyncio(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await ``fn(*args)`` on an asyncio loop, as part of the current turn.

    The loop runs in a thread, and lives as long as the node. Cancelling this call cancels
    the asyncio task, and waits for it. Tasks that ``fn`` leaves behind are cancelled when it
    ends, and they and its executor threads are waited for. The signal, protected steps,
    `defer`, `emit`, `run_command`, git and metered clients all work inside.
    """
    from . import asyncio_guest

    check_callable(fn)
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("run_in_asyncio is called from trio: in asyncio, await fn directly")
    await trio.lowlevel.checkpoint()
    current_region().check()
    return await asyncio_guest.run(fn, args)
