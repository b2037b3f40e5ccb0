"""Running a turn's body in its nursery, and judging how it ended.

On asyncio the body has a task of its own, and the loop runs other code before that task begins and
after it ends. A stop could land in either gap. So `Body` takes the turn's last look at the
stop, and notes the body's end, in the body's own task: there is no gap on either library.
"""

from __future__ import annotations

import asyncio
import contextvars
import subprocess
from collections.abc import Awaitable, Callable
from typing import Any, Final

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from .asyncio_tasks import CancelledByOthers, as_crash_if_stray
from .crashes import LOGGER, describe, leaves, raised_by_awaiting, without
from .ending import TurnEnded
from .latch import Stopped
from .lifecycle import REQUESTED_REASONS, BodyEnd, EventKind, Phase, Reason, State
from .region import REGION
from .requests import BodyOver
from .run import Run

CANCELS: Final = (trio.Cancelled, asyncio.CancelledError)
#: These end a body early, and are no crash.
STOPS: Final = (*CANCELS, Stopped)


@disable_ki_protection
async def _call(fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
    return await fn(*args)


class Body:
    """One run of a turn's body. It leaves the body's ``value`` and the turn's ``crash`` if any."""

    def __init__(self, turn: Run) -> None:
        self.value: object = None
        self.crash: BaseException | None = None
        self._turn = turn
        self._began = self._returned = False
        self._raised: list[BaseException] = []

    async def run(self, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> None:
        """Run the body and its tasks to their end."""
        turn = self._turn
        if turn.life.reason is not None:
            return turn.life.enter(Phase.WINDING_DOWN)
        try:
            async with trio.open_nursery() as turn.nursery:
                if turn.on_asyncio:
                    await self._run_on_asyncio(fn, args)
                else:
                    await self._run_in_own_task(fn, args)
        except BaseException as error:  # From its tasks, or from a scope that it left open.
            self._heed(error)
            self._raised += getattr(error, "exceptions", [error])
        turn.nursery = None
        REGION.set(turn)
        if not self._began:  # It was stopped, or its task was cancelled or could not be made.
            if not self._crashes():
                turn.stop(Reason.SHUTDOWN if turn.node.leaving() else Reason.STOPPED)
            turn.life.enter(Phase.WINDING_DOWN)
        if self._began or self._crashes():
            self._judge()

    async def _run_on_asyncio(
        self, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]
    ) -> None:
        left_behind = contextvars.Context()

        async def in_asyncio_task() -> None:
            nonlocal left_behind
            await self._run_in_own_task(fn, args)
            left_behind = contextvars.copy_context()

        try:
            await self._turn.call_app(in_asyncio_task)
        finally:
            for variable, value in left_behind.items():  # Cleanup sees what the body has set.
                variable.set(value)

    @enable_ki_protection
    async def _run_in_own_task(
        self, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]
    ) -> None:
        turn = self._turn
        if turn.life.reason is not None:
            return
        self._began, deadline = True, turn.loop.now() + turn.options.timeout
        turn.signal.expire_at(deadline, turn.loop.now)
        turn.stop_at(deadline)
        turn.story.mark(State.RUNNING)
        turn.supervisor.announce(turn, EventKind.STARTED)
        try:
            self.value, self._returned = await _call(fn, args), True
        except BaseException as error:
            self._raised.append(error if turn.life.reason else as_crash_if_stray(error))
            self._heed(self._raised[-1])
        self._wind_down()

    def _heed(self, error: BaseException) -> None:
        """Act on the exceptions that are requests to stop rather than crashes."""
        turn, nursery = self._turn, self._turn.nursery
        from_others = turn.on_asyncio and not (nursery and nursery.cancel_scope.cancel_called)
        self._heed_budget()
        for leaf in leaves(error):
            if isinstance(leaf, turn.node.interrupts):
                for run in turn.lineage():
                    if run.attempt is not None and isinstance(leaf, SystemExit):
                        run.attempt.exited = True
                turn.stop(Reason.SHUTDOWN)
                turn.node.interrupt(leaf)
            elif isinstance(leaf, Stopped) and not isinstance(leaf, BodyOver):
                # It may come from another signal, or be made by hand. So it can't give the turn a
                # reason that a caller could not, such as `lost`.
                turn.stop(REQUESTED_REASONS.get(leaf.reason, Reason.STOPPED))
            elif isinstance(leaf, asyncio.CancelledError | CancelledByOthers) and from_others:
                # As asyncio.run cancels every task on its way out.
                turn.stop(Reason.SHUTDOWN if turn.node.leaving() else Reason.STOPPED)

    def _heed_budget(self) -> None:
        """Blocking code may have outrun the stop that a refusal in its thread has posted."""
        if self._turn.bill.refusal is not None:
            self._turn.stop(Reason.OVER_BUDGET)

    def _wind_down(self) -> None:
        """The body is over: cancel its tasks, and start the clock on them."""
        turn = self._turn
        assert turn.nursery is not None
        self._heed_budget()
        if (reason := turn.signal.reason) is not None:
            turn.stop(reason)  # Blocking code may have outrun the deadline's timer.
        turn.life.enter(Phase.WINDING_DOWN)
        if not self._returned:
            turn.mark_cut()
            turn.stop_children(turn.life.reason or Reason.STOPPED)
        if turn.nursery.child_tasks:
            turn.cancel()
            turn.start_ladder(turn.options.grace)
        for step in list(turn.steps):
            step.start_limit()

    def _crashes(self) -> list[BaseException]:
        """Separate what the turn did wrong from what the stop caused."""
        turn, life = self._turn, self._turn.life
        expected: tuple[type[BaseException], ...] = (*STOPS, *turn.node.interrupts)
        if life.stopped_first:
            expected += (TurnEnded,)  # Its children end without a value, which is not its fault.
            if turn.adopted is not None and turn.adopted.signalled:
                expected += (subprocess.CalledProcessError,)  # Nor is a process that it ended.
        if turn.on_asyncio:
            expected += (CancelledByOthers,)
        return [rest for error in self._raised if (rest := without(error, expected)) is not None]

    def _judge(self) -> None:
        turn, life = self._turn, self._turn.life
        if not (crashes := self._raised and self._crashes()):
            if not self._returned:
                turn.stop(Reason.STOPPED)  # If nothing else has, its nursery's scope has cut it.
            # A commit would complete the turn, but what it has saved may be half an answer.
            whole = self._returned and not (life.stopped_first and turn.bill.cut_an_answer)
            return life.judge_body(BodyEnd.RETURNED if whole else BodyEnd.CUT)
        crash = crashes[0] if len(crashes) == 1 else BaseExceptionGroup("a turn crashed", crashes)
        self.crash = _wrong_library(crash, turn.on_asyncio) or crash
        LOGGER.error("turn %s crashed: %s", turn.id, describe(self.crash))
        life.judge_body(BodyEnd.CRASHED)
        turn.stop_children(life.ending_reason or Reason.STOPPED)


def _wrong_library(crash: BaseException, on_asyncio: bool) -> BaseException | None:
    """Explain the obscure error of a body that was written for the other library."""
    ours, other = ("asyncio", "trio") if on_asyncio else ("trio", "asyncio")
    if type(crash) not in (RuntimeError, TypeError) or not raised_by_awaiting(crash, other):
        return None
    bridge = "lowlevel.run_on_node" if on_asyncio else "run_in_asyncio"
    explained = RuntimeError(
        f"this turn's code uses {other}, but its node was opened on {ours}: open the node on "
        f"{other}, or call that code through trioturns.{bridge}"
    )
    LOGGER.error("%s", explained)
    return explained.with_traceback(crash.__traceback__)
