"""Protected steps: shared writes and cleanup, which a stop does not cut."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from threading import get_ident
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .crashes import LOGGER, describe, without
from .lifecycle import Reason
from .loop import Loop, Timer
from .options import seconds
from .region import Region, current_region
from .signal import REGION, Stopped, StopSignal

STEP_TIMEOUT: Final = 30.0


class Step(Region):
    """The books of one protected step. `open` and `close` run on the node's loop."""

    __slots__ = (
        "_closed",
        "_holding",
        "_link",
        "_loop",
        "_overdue",
        "_timer",
        "_worth_it",
        "cleanup",
        "nested",
        "only_if",
        "timeout",
    )

    def __init__(self, parent: Region, timeout: float, *, cleanup: bool) -> None:
        self.parent = parent
        self.signal = parent.signal
        self.timeout = timeout
        self.cleanup = cleanup
        #: It is part of the step around it, and shares that one's limit.
        self.nested = parent.surely_protected and not cleanup
        #: If set, the step is shielded only from the stop on, and only if this is true then.
        self.only_if: Callable[[], bool] | None = None
        self.task = self.thread = None
        self._loop = parent.loop
        self._overdue = StopSignal()
        self._closed = self._holding = False
        self._link: tuple[StopSignal, object] | None = None
        self._timer: Timer | None = None
        self._worth_it: bool | None = None

    @property
    def loop(self) -> Loop | None:
        return self._loop

    @property
    def overdue(self) -> StopSignal:
        return self._overdue

    @property
    def protected(self) -> bool:
        return not self._waived

    @property
    def surely_protected(self) -> bool:
        return self.only_if is None or self._worth_it is True

    @property
    def finalizing(self) -> bool:
        return self.cleanup or self.parent.finalizing

    @property
    def closed(self) -> bool:
        return self._closed or self._waived

    @property
    def _waived(self) -> bool:
        """Whether the step turned out not to be worth finishing, and so is ordinary code."""
        # In a worker, reading the signal counts as having seen the stop. So that comes last.
        if self.only_if is None or self._worth_it:
            return False
        return self._worth_it is False or (self.signal.stopped and not self.wants_shield())

    def check(self) -> None:
        if self._waived:
            self.parent.check()
        if self._overdue.stopped:
            raise self.stop_error()

    def stop_error(self) -> Stopped:
        return Stopped(self.signal.reason or Reason.DEADLINE)

    def wants_shield(self) -> bool:
        if self.only_if is None:
            return True
        if self._worth_it is None:
            self._worth_it = self.root.turn_signal.stopped and self.only_if()
        return self._worth_it

    def cover_current_task(self) -> None:
        if trio.lowlevel.in_trio_task():
            self.thread, self.task = get_ident(), trio.lowlevel.current_task()
            self.depth = len(self.task.child_nurseries)

    def open(self) -> None:
        parent = self.parent
        if not self.cleanup:
            parent.check()
        if self.only_if is None:
            self._hold()
        if self.cleanup:
            self.start_limit()
        elif self.nested:
            self._link = parent.overdue, parent.overdue._listen(self._expire)
        else:
            self._link = parent.signal, parent.signal._listen(self._at_stop)

    def mirror(self) -> None:
        """Open a step whose limit another process keeps."""
        if self.only_if is None:
            self._hold()
        else:
            self._link = self.signal, self.signal._listen(self._at_stop)

    def waive(self) -> None:
        """Note that the process which runs this step finds it not worth finishing."""
        self._worth_it = False
        if self._holding:
            self._at_stop()
            self._let_go()

    def close(self) -> None:
        self._closed = True
        if self._link is not None:
            self._link[0]._forget(self._link[1])
        if self._loop is not None:
            self._loop.cancel(self._timer)
        self._let_go()

    def _at_stop(self) -> None:
        self.start_limit()
        if self.wants_shield():
            self._hold()
        else:
            self._link = self.parent.overdue, self.parent.overdue._listen(self._expire)

    def start_limit(self) -> None:
        if (loop := self._loop) is not None and self._timer is None and not self.nested:
            when = loop.now() + self.timeout
            self._overdue._expire_at(when, loop.now)
            self._timer = loop.call_at(when, self._expire)

    def _expire(self) -> None:
        self._overdue._fire(Reason.DEADLINE)
        self._let_go()

    def _hold(self) -> None:
        """The regions around count a step only while it shields something."""
        if not (self._holding or self._closed):
            self._holding = True
            self.parent.hold(self)

    def _let_go(self) -> None:
        if self._holding:
            self._holding = False
            self.parent.release(self)


@contextlib.contextmanager
@enable_ki_protection
def _protected(
    timeout: float, *, cleanup: bool, only_if: Callable[[], bool] | None = None
) -> Iterator[Step]:
    """Run a block as a step. If its limit cuts it short, raise `Stopped`."""
    parent = current_region()
    root = parent.root
    step = Step(parent, timeout, cleanup=cleanup)
    step.only_if = only_if
    step.cover_current_task()
    step.call(root.open_step, step)
    REGION.set(step)
    try:
        with parent.shield(step) as cut:
            yield step
        if cut.cancelled_caught:
            raise step.stop_error()
    finally:
        REGION.set(parent)
        step.call(root.close_step, step)


def must_finish(timeout: float = STEP_TIMEOUT) -> contextlib.AbstractContextManager[object]:
    """Protect a shared write: it happens whole, or not at all.

    After a stop the block can't begin, and raises `Stopped`. Once it has begun, no outer
    cancellation reaches it, and helpers go on working in it. If it is still going
    ``timeout`` seconds after the stop, it is cancelled and raises `Stopped`. One that is
    nested in another protected step shares that step's limit.

    Leaving the block raises nothing. The stop lands at the next await or helper call.
    """
    return _protected(seconds("timeout", timeout), cleanup=False)


def finish_if_stopped(
    worth_it: Callable[[], bool] = lambda: True, timeout: float = STEP_TIMEOUT
) -> contextlib.AbstractContextManager[object]:
    """Like `must_finish`, but ordinary cancellations get through until the turn is stopped.

    ``worth_it()`` is called at the stop. If it is false, or raises, the block is cut as usual.
    """
    if current_region().surely_protected:
        return contextlib.nullcontext()
    only_if = functools.partial(_ask, worth_it)
    return _protected(seconds("timeout", timeout), cleanup=False, only_if=only_if)


def _ask(worth_it: Callable[[], bool]) -> bool:
    try:
        return bool(worth_it())
    except Exception as error:  # Whoever stops the turn calls this, and may be the node itself.
        LOGGER.error("the worth_it of finish_if_stopped raised %s", describe(error))
        return False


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
        rest = without(error, (Stopped,)) if step.overdue.stopped else error
        failure = too_slow if rest is None else describe(rest)
        step.call(step.root.note_finalizer_failure, failure)
        if rest is error:
            raise
        if rest is not None:
            raise rest from None
    else:
        if step.overdue.stopped:  # It ignored its cancellation, and got to its end late.
            step.call(step.root.note_finalizer_failure, too_slow)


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
    region.root.check_commit()
    protection = must_finish(timeout)
    region.check()
    fence = await region.on_node(_fence)
    with protection:
        yield fence
        region.call(region.root.note_commit)


async def _fence() -> int:
    await trio.lowlevel.checkpoint()
    return await current_region().root.fence()
