"""Feeding rows of work through a lane, with back-pressure and retries."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import random
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Final, Generic, Self, TypeVar

import trio

from .._core.ending import Ending
from .._core.lifecycle import Status
from .._core.options import IfBusy, Options
from .._core.refusals import Busy, LaneFull, NodeClosing, Refused, StoreUnavailable
from .._core.run import Run
from .._core.services import open_services
from .._core.signal import StopSignal
from .closing import stop_and_wait
from .lanes import Gate
from .runner import Runner

Row = TypeVar("Row")
T = TypeVar("T")

FIRST_BACK_OFF: Final = 1.0
LONGEST_BACK_OFF: Final = 60.0
MAX_UNREAD_RESULTS: Final = 1000  # No new row is pulled past this,
MAX_AWAITING_KEYS: Final = 100  # or this,
MAX_AWAITING_RETRY: Final = 10_000  # or this.

_RETRIED: Final = (Status.FAILED, Status.DEADLINE)
_NO_ROW: Final[Any] = object()


class _Job(Generic[Row]):
    def __init__(self, number: int, row: Row, options: Options) -> None:
        self.number = number
        self.row = row
        self.options = options
        self.attempts = self.refusals = 0
        self.last_ending: Ending[Any] | None = None

    def __lt__(self, other: Self) -> bool:
        return self.number < other.number


class Intake(Generic[Row, T]):
    """An async iterator of ``(row, ending)``, in the order in which rows finish."""

    def __init__(
        self,
        runner: Runner,
        gate: Gate,
        fn: Callable[[Row], Awaitable[T]],
        options_for: Callable[[Row], Options],
        attempts: int,
        elder: Run | None,
        stop_on: tuple[StopSignal, ...],
    ) -> None:
        self._runner = runner
        self._gate = gate
        self._fn = fn
        self._options_for = options_for
        self._attempts = attempts
        self._elder = elder
        self._stop_on = stop_on
        # A freed slot and a finished row matter to the same tasks, so they share one signal.
        self._changes = gate.changes
        self._unfinished: dict[int, _Job[Row]] = {}
        self._ready: list[_Job[Row]] = []  # A heap: the oldest row goes first.
        self._runs: set[Run] = set()
        self._waiting: list[Run] = []
        #: The numbers of the rows that back off after a refusal, for a key or for anything else.
        self._key_busy: set[int] = set()
        self._no_room: set[int] = set()
        self._results: deque[tuple[Row, Ending[T]]] = deque()
        self._error: Exception | None = None
        self._starting = self._pulled_all = self._over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Row, Ending[T]]:
        await self._changes.until(lambda: self._results or self._over)
        if self._results:
            self._changes.notify()
            return self._results.popleft()
        error, self._error = self._error, None
        raise StopAsyncIteration if error is None else error

    @contextlib.asynccontextmanager
    async def _feeding(self, rows: Iterable[Row] | AsyncIterable[Row]) -> AsyncIterator[Self]:
        source = aiter(rows) if isinstance(rows, AsyncIterable) else iter(rows)
        cause = None
        try:
            async with open_services() as services:
                services.start_soon(self._serve, source)
                yield self
        except BaseException as error:
            cause = error
            raise
        finally:
            await stop_and_wait(self._runs, cause)

    async def _serve(self, source: AsyncIterator[Row] | Iterable[Row]) -> None:
        async with trio.open_nursery() as followers:
            async with trio.open_nursery() as pulling:
                pulling.start_soon(self._pull, source)
                await self._launch(followers)
                pulling.cancel_scope.cancel()
            await self._changes.until(lambda: not self._runs)
            followers.cancel_scope.cancel()
        for job in list(self._unfinished.values()):  # A refusal has cut the intake short.
            self._finish(job)
        self._over = True
        self._changes.notify()

    def _slot_free(self) -> bool:
        self._waiting = [run for run in self._waiting if not (run.admitted or run.ending)]
        return (
            not self._starting
            and len(self._waiting) < MAX_AWAITING_KEYS
            and not any(run.has_keys for run in self._waiting)
            and self._gate.welcomes(self._elder)
        )

    def _wants_row(self) -> bool:
        return (
            not self._ready
            and self._slot_free()
            and not self._no_room
            and len(self._waiting) + len(self._key_busy) < MAX_AWAITING_KEYS
            and len(self._results) < MAX_UNREAD_RESULTS
            and len(self._unfinished) - len(self._runs) < MAX_AWAITING_RETRY
        )

    async def _pull(self, source: AsyncIterator[Row] | Iterable[Row]) -> None:
        try:
            for number in itertools.count():
                await self._changes.until(self._wants_row)
                if self._runner.closing and self._elder is None:
                    raise NodeClosing
                if any(signal.stopped for signal in self._stop_on):
                    break
                if isinstance(source, AsyncIterator):
                    row = await anext(source, _NO_ROW)
                else:
                    row = next(iter(source), _NO_ROW)
                if row is _NO_ROW:
                    break
                job = self._unfinished[number] = _Job(number, row, self._options_for(row))
                self._make_ready(job)
        except Exception as error:  # The rows under way still finish, and are reported.
            self._error = error
        self._pulled_all = True
        self._changes.notify()

    def _make_ready(self, job: _Job[Row]) -> None:
        self._key_busy.discard(job.number)
        self._no_room.discard(job.number)
        heapq.heappush(self._ready, job)
        self._changes.notify()

    async def _launch(self, followers: trio.Nursery) -> None:
        def all_done() -> bool:
            return self._pulled_all and not self._unfinished

        while True:
            await self._changes.until(lambda: all_done() or (self._ready and self._slot_free()))
            if all_done():
                return
            job = heapq.heappop(self._ready)
            self._starting = True
            try:
                run = await self._runner.admission.register(
                    self._fn, (job.row,), job.options, go=True
                )
            except (Busy, LaneFull, StoreUnavailable) as refusal:
                if isinstance(refusal, Busy) and job.options.if_busy is IfBusy.REJECT:
                    self._finish(job)
                else:
                    job.refusals += 1
                    (self._key_busy if isinstance(refusal, Busy) else self._no_room).add(job.number)
                    followers.start_soon(self._retry_later, job, job.refusals)
            except Refused as refusal:
                self._error = refusal
                return
            else:
                self._runs.add(run)
                self._waiting.append(run)
                followers.start_soon(self._follow, job, run)
            finally:
                self._starting = False
                self._changes.notify()

    async def _follow(self, job: _Job[Row], run: Run) -> None:
        await run.changes.until(lambda: run.ending)
        ending = run.ending
        assert ending is not None
        if job.last_ending is None or ending.status is not Status.NEVER_STARTED:
            job.last_ending = ending  # A retry that never began must not hide an attempt that did.
        self._runs.remove(run)
        self._changes.notify()
        job.attempts += 1
        if ending.status in _RETRIED and not ending.committed and job.attempts < self._attempts:
            await self._retry_later(job, job.attempts)
        else:
            self._finish(job)

    async def _retry_later(self, job: _Job[Row], failures: int) -> None:
        longest = min(LONGEST_BACK_OFF, FIRST_BACK_OFF * 2 ** min(failures - 1, 16))
        await trio.sleep(longest * random.uniform(0.5, 1))  # noqa: S311
        self._make_ready(job)

    def _finish(self, job: _Job[Row]) -> None:
        ending = job.last_ending
        if ending is None:
            options = job.options
            turn_id = self._runner.ids.new(options.owner)
            ending = Ending(
                turn_id, Status.NEVER_STARTED, None, options.keys, options.owner, options.tags
            )
        del self._unfinished[job.number]
        self._results.append((job.row, ending))
