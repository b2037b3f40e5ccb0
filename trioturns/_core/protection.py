"""Protected steps: shared writes and cleanup, which a stop does not cut."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .asyncio_shield import shield_task
from .blocks import block_only
from .channel import ask, on_node
from .crashes import LOGGER, describe, without
from .latch import Stopped
from .lifecycle import Phase, Reason, Status
from .loop import from_any_thread
from .options import seconds
from .region import REGION, Region, current_region
from .requests import NoteCommit, NoteFinalizerFailure, OpenStep, open_turn
from .run import Run
from .step import Step
from .waiting import asyncio_task

STEP_TIMEOUT: Final = 30.0


@contextlib.contextmanager
@enable_ki_protection
def _protected(
    timeout: float, *, cleanup: bool, only_if: Callable[[], bool] | None = None
) -> Iterator[Step]:
    """Run a block as a step. If its limit cuts it short, raise `Stopped`."""
    around = current_region()
    step = Step(around, timeout, cleanup=cleanup, only_if=only_if)
    step.cover_current_task()
    if (parent := around.root.other_process) is not None:
        parent.open_step(step)
    else:
        step.call(OpenStep(step).apply, around)
    REGION.set(step)
    try:
        task = asyncio_task()
        with _shield_on_trio(step) if task is None else shield_task(task, step) as shield:
            yield step
        if shield.cancelled_caught:
            raise step.stop_error()
    finally:
        REGION.set(around)
        if parent is not None:
            parent.close_step(step)
        else:
            step.call(step.close)


@contextlib.contextmanager
def _shield_on_trio(step: Step) -> Iterator[trio.CancelScope]:
    """Keep cancellation out of ``step`` until it is overdue."""
    scope = trio.CancelScope(shield=step.only_if is None)
    if not trio.lowlevel.in_trio_task():
        yield scope  # Nothing can cancel a thread, so the scope is never entered.
        return
    raise_shield = from_any_thread(lambda: setattr(scope, "shield", step.wants_shield()))
    with (
        scope,
        step.limit.on_stop(from_any_thread(scope.cancel)),
        step.signal.on_stop(raise_shield),
    ):
        yield scope


@block_only
def must_finish(timeout: float = STEP_TIMEOUT) -> contextlib.AbstractContextManager[object]:
    """Protect a shared write: it happens whole, or not at all.

    After a stop the block can't begin, and raises `Stopped`. Once it has begun, no outer
    cancellation reaches it, and helpers go on working in it. If it is still going
    ``timeout`` seconds after the stop, it is cancelled and raises `Stopped`. One that is
    nested in another protected step shares that step's limit.

    Leaving the block raises nothing. The stop lands at the next await or helper call.
    """
    return _protected(seconds("timeout", timeout), cleanup=False)


@block_only
def finish_if_stopped(
    worth_it: Callable[[], bool] = lambda: True, timeout: float = STEP_TIMEOUT
) -> contextlib.AbstractContextManager[object]:
    """Like `must_finish`, but ordinary cancellations get through until the turn is stopped.

    ``worth_it()`` is called at the stop. If it is false, or raises, the block is cut as usual.
    """
    if current_region().surely_protected:
        return contextlib.nullcontext()
    only_if = functools.partial(_worth_it, worth_it)
    return _protected(seconds("timeout", timeout), cleanup=False, only_if=only_if)


def _worth_it(worth_it: Callable[[], bool]) -> bool:
    try:
        return bool(worth_it())
    except Exception as error:  # Whoever stops the turn calls this, and may be the node itself.
        LOGGER.error("the worth_it of finish_if_stopped raised %s", describe(error))
        return False


@block_only
def finalizer(timeout: float = STEP_TIMEOUT) -> contextlib.AbstractContextManager[object]:
    """Run inline cleanup, also after a stop, for at most ``timeout`` seconds.

    If the time runs out, the block is cancelled and the code after it goes on. That, and
    an exception from the block (which propagates), go in `Ending.finalizer_failures`.
    """
    return _finalizer(seconds("timeout", timeout))


@contextlib.contextmanager
@enable_ki_protection
def _finalizer(timeout: float) -> Iterator[None]:
    step, too_slow = None, f"TooSlowError after {timeout:g} s"
    try:
        with _protected(timeout, cleanup=True) as step:
            yield
    except BaseException as error:
        if step is None:
            raise
        rest = without(error, (Stopped,)) if step.limit.stopped else error
        failure = too_slow if rest is None else describe(rest)
        ask(NoteFinalizerFailure(failure), step)
        if rest is error:
            raise
        if rest is not None:
            raise rest from None
    else:
        if step.limit.stopped:  # It ignored its cancellation, and got to its end late.
            ask(NoteFinalizerFailure(too_slow), step)


@contextlib.asynccontextmanager
async def commit(timeout: float = STEP_TIMEOUT) -> AsyncIterator[int]:
    """Write the turn's result: `must_finish`, after checking that its keys are still held.

    The value is a fence, an int that rises with every commit in the store. A resource that
    refuses a fence lower than the last it saw can't be written by a former key holder.
    Outside a turn it is 0.

    After a clean exit the turn counts as committed: if its body then returns without
    being cut, it is ``completed`` even though a stop came meanwhile.
    """
    region = current_region()
    if region.finalizing:
        raise RuntimeError(
            "commit() is for the turn's result and can't be used in a finalizer: "
            "use must_finish() for a write that cleans up"
        )
    if region.root.other_process is not None:
        raise RuntimeError(
            "commit() does not work in run_in_process: return the value, and commit it "
            "in the turn's own process"
        )
    protection = must_finish(timeout)
    region.check()
    fence = await on_node(_fence)
    with protection:
        _check_that_keys_stay(region)
        yield fence
        ask(NoteCommit(), region)
        if isinstance(run := region.root, Run) and run.attempt is not None:
            # If its node dies from here on, it is lost like any other turn, and not run again.
            await on_node(run.attempt.make_last, run.id, Status.LOST)


def _check_that_keys_stay(region: Region) -> None:
    """A bare asyncio task may get here after the turn's last wait for steps has begun."""
    if (run := open_turn(region, "commit")) is not None and run.life.phase > Phase.WINDING_DOWN:
        raise RuntimeError(f"can't commit: turn {run.id} is over")


async def _fence() -> int:
    await trio.lowlevel.checkpoint()
    if (run := open_turn(current_region(), "commit")) is None:
        return 0
    if (fence := await run.supervisor.fence(run)) is None:
        run.stop(Reason.LOST)
        raise run.signal.error(Reason.LOST)
    return fence
