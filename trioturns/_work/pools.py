"""Warm keepers, workers and the asyncio loop, which the turns of one trio run share.

What is idle is cleared when the last node closes, and when the run ends.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from .._core.region import current_region


class Pool(Protocol):
    async def clear(self) -> None:
        """Get rid of everything idle. The pool stays usable."""


T = TypeVar("T")
P = TypeVar("P", bound=Pool)


class ColdStarts:
    """A few processes start at once. Other callers wait, and take any that comes free."""

    def __init__(self) -> None:
        #: The callers in `take`.
        self.waiting = 0
        self._room = max(2, os.cpu_count() or 1)
        self._queue = trio.lowlevel.ParkingLot()

    @enable_ki_protection
    async def take(
        self, idle: Callable[[], Awaitable[T | None]], start: Callable[[], Awaitable[T]]
    ) -> T:
        self.waiting += 1
        try:
            while (found := await idle()) is None and not self._room:
                await self._queue.park()
            if found is not None:
                return found
            self._room -= 1
            try:
                return await start()
            finally:
                self._room += 1
        finally:
            self.waiting -= 1
            if self._room:
                self._queue.unpark()

    def one_came_free(self) -> None:
        self._queue.unpark()


class _Pools:
    def __init__(self) -> None:
        self.by_type: dict[type[Pool], Pool] = {}
        self.nodes = 0

    async def clear(self) -> None:
        with trio.CancelScope(shield=True):  # Idle things end within a moment.
            for pool in reversed(list(self.by_type.values())):
                await pool.clear()

    async def clear_at_exit(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            await self.clear()


_pools: trio.lowlevel.RunVar[_Pools] = trio.lowlevel.RunVar("trioturns pools")


def _current() -> _Pools:
    try:
        return _pools.get()
    except LookupError:
        _pools.set(_Pools())
        return _pools.get()


def pool_of(kind: type[P]) -> P:
    pools = _current()
    if kind not in pools.by_type:
        pool = kind()
        if not pools.by_type:
            trio.lowlevel.spawn_system_task(pools.clear_at_exit, name="trioturns pools")
        pools.by_type[kind] = pool
    return pools.by_type[kind]  # type: ignore[return-value]


@contextlib.asynccontextmanager
async def keeping_warm() -> AsyncIterator[None]:
    pools = _current()
    pools.nodes += 1
    try:
        yield
    finally:
        pools.nodes -= 1
        if not pools.nodes:
            await pools.clear()


@contextlib.asynccontextmanager
@enable_ki_protection
async def place_in(room: trio.CapacityLimiter) -> AsyncIterator[None]:
    """Queue for a place. A protected step does not: it must not wait for other turns' work."""
    if current_region().protected:
        yield
        return
    ticket = object()
    try:
        room.acquire_on_behalf_of_nowait(ticket)
    except trio.WouldBlock:
        await room.acquire_on_behalf_of(ticket)
    try:
        yield
    finally:
        room.release_on_behalf_of(ticket)
