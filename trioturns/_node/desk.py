"""The open questions of a node's turns, and the way of an answer to one.

A question shows in its turn and in each ancestor that has the same owner. The topmost of those is
its *home*. Whatever decides between two answers, or between an answer and the timeout, must be one
thing. With a shared store that is the question's row, so every answer goes there, from any node.
Without one it is the `Asking` here, and other nodes use the relay.

`ask` and `back_to_work` run in the asker's own task, on either library.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from typing import Final

import trio

from .._core.asyncio_shield import cancel_again
from .._core.forwarding import on_trio
from .._core.idleness import Steps
from .._core.latch import Latch
from .._core.region import Region
from .._core.requests import CloseWithTurn
from .._core.run import Run
from .._core.values import Question
from .._store.protocol import Requester, SharedStore, StoredQuestion
from .pauses import Asking, Pause
from .roster import Roster
from .supervisor import TurnSupervisor

MAX_OPEN: Final = 1000  # Questions of one turn, with its descendants.


class Desk:
    """Keeps a `Pause` for each turn that has a question open, itself or in a descendant."""

    def __init__(
        self, roster: Roster, supervisor: TurnSupervisor, shared: SharedStore | None
    ) -> None:
        self._roster = roster
        self._supervisor = supervisor
        self._store = None if shared is None else shared.questions
        self._pauses: dict[Run, Pause] = {}
        self._steps = Steps()

    async def ask(self, run: Run, region: Region, question: Question, alone: bool) -> bytes:
        asking = Asking(question, run, region, alone)
        shown_in = list(_shown_in(run))
        home = shown_in[-1]
        attempt = home.attempt.number if home.attempt is not None and question.named else 0
        stored = StoredQuestion(question.id, [turn.id for turn in shown_in], asking.give, attempt)
        with self._listed(asking) as pause:
            try:
                with self._open(asking, home, stored):
                    if self._store is not None:
                        await on_trio(run.loop, self._store.open, stored)
                    question.open = asking.answer is None  # An earlier attempt may have had one.
                    for turn in shown_in:
                        turn.output.add_question(question)
                    await self._wait(asking, pause)
                    if asking.answer is None and self._store is not None:
                        region.check()
                        question.open = False
                        await on_trio(run.loop, self._store.withdraw, stored)
            finally:
                asking.expire()
                await self.back_to_work(run)
                for call in asking.calls():
                    call.signal.expire_at(run.signal.deadline, run.signal.clock)
        region.check()
        if asking.answer is None:
            raise TimeoutError("the question got no answer before its timeout, or its turn's end")
        return asking.answer

    async def _wait(self, asking: Asking, pause: Pause) -> None:
        region, loop = asking.region, asking.run.loop
        timer = loop.call_later(asking.question.timeout, asking.expire)
        heeded = region.overdue if region.protected else region.signal
        try:
            with heeded.on_stop(asking.expire):
                pause.look_soon()
                while asking.answer is None and not asking.expired:
                    await asking.changes.wait()
        finally:
            loop.cancel(timer)

    @contextlib.contextmanager
    def _listed(self, asking: Asking) -> Iterator[Pause]:
        """Put a question in the pauses of its turn and its ancestors, and yield the first."""
        family = list(itertools.takewhile(self._is_here, asking.run.lineage()))
        question_id = asking.question.id
        if (top := self._pauses.get(family[-1])) is not None:
            if question_id in top.askings:
                raise ValueError(
                    "a question with this id is already open in this turn or in its family: give "
                    "each its own id, such as that of its tool call"
                )
            if len(top.askings) >= MAX_OPEN:
                raise RuntimeError(f"a turn can have at most {MAX_OPEN} questions open")
        pause = None
        for run in reversed(family):
            if run not in self._pauses:
                self._pauses[run] = Pause(run, self._supervisor, self._steps, pause)
            pause = self._pauses[run]
            pause.askings[question_id] = asking
        assert pause is not None
        try:
            yield pause
        finally:
            for each in pause.lineage():
                del each.askings[question_id]
                if not each.askings:
                    self._pauses.pop(each.run).close()

    def _is_here(self, run: Run) -> bool:
        return run.supervisor is self._supervisor

    @contextlib.contextmanager
    def _open(self, asking: Asking, home: Run, stored: StoredQuestion) -> Iterator[None]:
        """Close the question after the block, or with its turn if a bare task outlives that."""

        def close() -> None:
            asking.expire()
            if self._store is not None and stored.attempt and home.life.hands_over:
                return self._store.leave_open(stored)
            asking.question.open = False
            if self._store is not None:
                self._store.close(stored)

        take_back = CloseWithTurn(close, from_trio=True, user=None).apply(asking.run)
        try:
            yield
        finally:
            take_back()
            close()

    async def back_to_work(self, run: Run) -> None:
        """Wait until ``run`` and its ancestors have their slots again, or ``run`` is stopped.

        No cancellation cuts this short, since the code after it would work with no slot.
        """
        pause, cancels = self._pauses.get(run), list[asyncio.CancelledError]()
        with contextlib.nullcontext() if pause is None else pause.kept_awake():
            for turn in reversed([turn for turn in run.lineage() if turn.life.waiting]):
                cancels += await self._take_slot(turn, unless=run.signal)
        cancel_again(cancels)

    async def _take_slot(self, run: Run, unless: Latch) -> list[asyncio.CancelledError]:
        self._supervisor.end_wait(run)
        with unless.on_stop(run.changes.notify):
            return await run.changes.outlast_cancels(lambda: not run.life.waiting or unless.fired)

    async def answer(self, turn_id: str, question_id: str, encoded: bytes, by: Requester) -> bool:
        """Answer a question that is on this node, or in its store."""
        await trio.lowlevel.checkpoint()
        if self._store is not None:
            return await self._store.answer(turn_id, question_id, encoded, by)
        run = self._roster.find(turn_id, by)
        if run is None or run not in self._pauses:
            return False
        asking = self._pauses[run].askings.get(question_id)
        if asking is None or asking.expired or run not in _shown_in(asking.run):
            return False
        asking.question.open = False
        return asking.give(encoded)


def _shown_in(run: Run) -> Iterator[Run]:
    return itertools.takewhile(
        lambda turn: turn.owner == run.owner and turn.supervisor is run.supervisor, run.lineage()
    )
