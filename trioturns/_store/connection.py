"""A database connection as trio uses it: in a thread, and made again after a fault."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

from .._core.crashes import LOGGER, describe
from . import schema
from .database import Database, Locked, StoreFault

T = TypeVar("T")


class Connection:
    def __init__(self, connect: Callable[[], Database], listen_as: str | None = None) -> None:
        #: Readable when another node has poked this one. Use it only between calls.
        self.pokes: int | None = None
        self._connect = connect
        self._listen_as = listen_as
        self._database: Database | None = None
        self._limiter = trio.CapacityLimiter(1)  # Not trio's 40, which others can use up.
        self._in_use = threading.Lock()
        self._closed = False

    async def call(self, fn: Callable[[Database], T]) -> T:
        """Call ``fn`` in a thread, or raise `StoreFault`. A cancelled call still runs."""
        result = await trio.to_thread.run_sync(
            self._call, fn, limiter=self._limiter, abandon_on_cancel=True
        )
        if isinstance(result, StoreFault):
            raise result
        return result

    def _call(self, fn: Callable[[Database], T]) -> T | StoreFault:
        with self._in_use:
            ready = False
            try:
                database = self._database or self._open()
                ready = True
                return fn(database)
            except Exception as error:
                if not (ready and isinstance(error, Locked)):
                    self._disconnect()
                if isinstance(error, StoreFault):
                    return type(error)(str(error))  # With no context: that quotes the URL.
                LOGGER.error("the store raised %s", describe(error))
                return StoreFault(describe(error))
            finally:
                if self._closed:
                    self._disconnect()

    def _open(self) -> Database:
        if self._closed:
            raise StoreFault("the node is closed")
        database = self._database = self._connect()
        schema.prepare(database)
        if self._listen_as is not None:
            self.pokes = database.listen(self._listen_as)
        return database

    def _disconnect(self) -> None:
        database, self._database, self.pokes = self._database, None, None
        if database is not None:
            database.close()

    def _disconnect_when_free(self) -> None:
        with self._in_use:
            self._disconnect()

    def interrupt(self) -> None:
        """Make the call under way fail, if there is one."""
        if self._in_use.locked() and (database := self._database) is not None:
            database.interrupt()

    async def aclose(self) -> None:
        self._closed = True
        self.interrupt()
        if self._database is not None:
            with trio.move_on_after(2, shield=True):  # Or else the call under way closes it.
                await trio.to_thread.run_sync(
                    self._disconnect_when_free,
                    limiter=trio.CapacityLimiter(1),
                    abandon_on_cancel=True,
                )
