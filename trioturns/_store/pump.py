"""Group commit: one task takes all that has gathered to the database, over and over."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Final, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from .._core.crashes import LOGGER
from .._core.loop import Loop
from .._core.refusals import StoreUnavailable
from .batch import Ask, Asks, Batch, News, Tells
from .connection import Connection
from .database import Locked, StoreFault
from .session import RENEWALS, Member, Session

Q = TypeVar("Q")
T = TypeVar("T")

TICK: Final = 0.25
#: In ticks with no write getting through: when endings stop waiting, and when asks fail.
#: Ticks are counted, and not seconds, so that a stall of our own loop is not the store's.
ENDINGS_PATIENCE: Final = 2
ASKS_PATIENCE: Final = 12
#: A round that takes this long has its connection cut. Each cut doubles it, up to eightfold.
ROUND_LIMIT: Final = 5.0
OPEN_TIMEOUT: Final = 15.0
CLOSE_TIMEOUT: Final = 10.0
MAX_ASKS: Final = 1000  # Of each kind, in one transaction.
#: While turns wait for other nodes, looks at the store are between these apart.
QUICK_LOOKS: Final = 0.001, 0.05

_SILENCE: Final = "it does not answer"


def unavailable(why: object) -> StoreUnavailable:
    return StoreUnavailable(f"the store is unavailable: {why}")


class Pump:
    def __init__(
        self,
        loop: Loop,
        connection: Connection,
        member: Member,
        deliver: Callable[[News, float], None],
    ) -> None:
        self.asks, self.tells = Asks(), Tells()
        #: Whether this node takes over the turns of dead ones.
        self.recovers: Callable[[], bool] = lambda: False
        self.url: Callable[[], str | None] = lambda: None
        #: The turns that wait for a key, and for a slot.
        self.awaiting_keys: set[str] = set()
        self.awaiting_slots: set[str] = set()
        self._loop = loop
        self._connection = connection
        self._member = member
        self._session = Session(member)
        self._deliver = deliver
        self._under_way: Asks | None = None
        # To call when the tells so far are written, or the store is slow; or only when written.
        self._soon: list[Callable[[], None]] = []
        self._soon_under_way: list[Callable[[], None]] = []
        self._once_written: list[Callable[[], None]] = []
        self._idle: trio.CancelScope | None = None
        self._pending = self._ticking = self._closed = False
        self._why = _SILENCE
        self._stalled_ticks = 0
        self._fault: StoreFault | None = None
        self._renew_at = -math.inf
        self._joined = self._suspects = False
        self._stalled_since: float | None = None
        self._round_limit = ROUND_LIMIT
        self._url: str | None = None

    # What the store calls

    def wake(self) -> None:
        self._pending = True
        if self._idle is not None:
            self._idle.cancel()
            self._idle = None
        if not self._ticking:
            self._ticking = True
            self._loop.call_later(TICK, self._tick)

    @enable_ki_protection
    async def ask(self, queue: list[Ask[Q, T]], ask: Ask[Q, T]) -> T:
        if self._closed:
            await trio.lowlevel.checkpoint()
            raise unavailable("the node is closed")
        queue.append(ask)
        self.wake()
        result: T = await trio.lowlevel.wait_task_rescheduled(ask.abort)
        return result

    def after_writing(self, callback: Callable[[], None], *, patient: bool) -> None:
        if not patient and (self._fault is not None or self._stalled_ticks >= ENDINGS_PATIENCE):
            callback()
        else:
            (self._once_written if patient else self._soon).append(callback)
        self.wake()

    # Rounds

    async def open(self) -> None:
        """Join the store. Its first news is delivered with no checkpoint after it."""
        with trio.move_on_after(OPEN_TIMEOUT):
            while (fault := await self._round()) is not None or self._suspects:
                if not isinstance(fault, Locked | None):
                    raise unavailable(fault)
                await trio.sleep(0.01 if fault else 0.1)
                self._renew_at = -math.inf
            return
        raise unavailable(self._why)

    async def serve(self) -> None:
        pause = TICK
        while True:
            if not self._pending:
                await self._rest(pause if self.awaiting_keys or self.awaiting_slots else TICK)
            pause = QUICK_LOOKS[0] if self._pending else min(pause * 1.5, QUICK_LOOKS[1])
            if (fault := await self._round()) is None:
                continue
            if not isinstance(fault, Locked):
                await trio.sleep(0.1)
            await self._look()  # Stops must land while the store can only be read.

    async def close(self) -> None:
        """Write what is left, and leave. `serve` must have ended."""
        with trio.move_on_after(CLOSE_TIMEOUT, shield=True) as limit:
            while await self._round(leaving=True) is not None:
                if not (self.tells.releases or self.tells.settlements):
                    break
                await trio.sleep(0.1)
        self._closed = True
        self._give_up(unavailable("the node is closed"))
        if limit.cancelled_caught and (self.tells.releases or self.tells.settlements):
            LOGGER.error("the node closed with endings that the store did not take")

    async def _rest(self, seconds: float) -> None:
        with trio.move_on_at(min(self._loop.now() + seconds, self._renew_at)) as self._idle:
            if (pokes := self._connection.pokes) is None:
                await trio.sleep_forever()
            else:
                await trio.lowlevel.wait_readable(pokes)
        self._idle = None

    async def _look(self) -> None:
        try:
            await self._run(Batch(Asks(), Tells()))
        except StoreFault:
            return

    async def _run(self, batch: Batch) -> None:
        began = self._loop.now()
        limit = self._loop.call_later(self._round_limit, self._cut_connection)
        try:
            news = await self._connection.call(functools.partial(self._session.round, batch=batch))
        finally:
            self._loop.cancel(limit)
        if news.renewed:
            self._renew_at, self._url = began + self._member.lease / RENEWALS, batch.url
        self._suspects = news.suspects
        self._pending |= news.again
        self._deliver(news, began)

    def _cut_connection(self) -> None:
        self._round_limit = min(self._round_limit * 2, ROUND_LIMIT * 8)
        self._connection.interrupt()

    async def _round(self, *, leaving: bool = False) -> StoreFault | None:
        batch, written = self._take(leaving), self._once_written
        self._soon_under_way, self._soon, self._once_written = self._soon, [], []
        self._under_way = batch.asks
        try:
            await self._run(batch)
        except BaseException as fault:
            self._put_back(batch, written, retry_asks=isinstance(fault, Locked | trio.Cancelled))
            if not isinstance(fault, StoreFault):
                raise
            if not isinstance(fault, Locked):
                self._note_outage(fault)
            self._why = str(fault)
            self.wake()  # So that patience runs out, also if it was only a renewal.
            return fault
        self._stalled_ticks, self._round_limit = 0, ROUND_LIMIT
        if batch.writes:
            self._note_success()
        elif self._stalled_since is not None and self._loop.now() - self._stalled_since > TICK:
            self._renew_at = -math.inf  # The next write takes note of the break.
        else:
            self._stalled_since = None
        for callback in (*self._soon_under_way, *written):
            callback()
        for queue in batch.asks.queues():
            for ask in queue:
                ask.wake(ask.answer)
        self._under_way, self._soon_under_way = None, []
        return None

    def _take(self, leaving: bool) -> Batch:
        now, asks, tells = self._loop.now(), Asks(), self.tells
        self.tells, url = Tells(), self.url()
        if self._stalled_since is None:
            self._stalled_since = now
        for waiting, taken in zip(self.asks.queues(), asks.queues(), strict=True):
            if waiting:
                taken += [ask for ask in waiting[:MAX_ASKS] if ask.task or ask.outlives_caller]
                del waiting[:MAX_ASKS]
                for ask in taken:
                    ask.sent = True
        self._pending = any(self.asks.queues())
        return Batch(
            asks,
            tells,
            renew=now >= self._renew_at or url != self._url,
            url=url,
            recovers=self.recovers(),
            stalled_for=now - self._stalled_since,
            waits_for_slots=bool(self.awaiting_slots),
            leaving=leaving,
        )

    def _put_back(
        self, batch: Batch, written: list[Callable[[], None]], *, retry_asks: bool
    ) -> None:
        batch.tells.take_in(self.tells)
        self.tells, self._pending = batch.tells, True
        self._once_written[:0], self._soon[:0] = written, self._soon_under_way
        self._soon_under_way = []
        if retry_asks:
            for waiting, taken in zip(self.asks.queues(), batch.asks.queues(), strict=True):
                waiting[:0] = taken
            self._under_way = None

    def _note_success(self) -> None:
        self._joined, self._stalled_since = True, None
        self._why = _SILENCE
        if self._fault is not None:
            self._fault = None
            LOGGER.info("the store is back")

    def _note_outage(self, fault: StoreFault) -> None:
        if self._fault is None and self._joined:
            LOGGER.warning("the store is unavailable: %s", fault)
        self._fault = fault
        self._renew_at = -math.inf  # Only a write can show that it is back.
        self._give_up(unavailable(fault))

    # Patience

    def _tick(self) -> None:
        self._ticking = self._pending or self._under_way is not None
        if not self._ticking:
            self._stalled_ticks = 0
            return
        self._loop.call_later(TICK, self._tick)
        self._stalled_ticks += 1
        if self._stalled_ticks >= ASKS_PATIENCE:
            self._give_up(unavailable(self._why))
        elif self._stalled_ticks >= ENDINGS_PATIENCE:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        callbacks, self._soon_under_way, self._soon = self._soon_under_way + self._soon, [], []
        for callback in callbacks:
            callback()

    def _give_up(self, error: StoreUnavailable) -> None:
        self._stop_waiting()
        queues: list[list[Ask[Any, Any]]] = list(self.asks.queues())
        for queue in (*queues, *(self._under_way.queues() if self._under_way else ())):
            for ask in queue:
                ask.wake(StoreUnavailable(*error.args))
        for queue in queues:
            queue.clear()
