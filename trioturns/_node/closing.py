"""Stopping turns because whoever waits for them is leaving: a caller, or the node itself."""

from __future__ import annotations

from collections.abc import Collection

import trio
from trio.lowlevel import enable_ki_protection

from .._core.crashes import leaves
from .._core.lifecycle import Reason
from .._core.run import Run
from .._core.task import INTERRUPTS
from .interrupts import on_ctrl_c
from .runner import Runner


class Closer:
    def __init__(self, runner: Runner, drain: float) -> None:
        self._runner = runner
        self._drain = drain
        self._draining = trio.CancelScope()
        self._interrupted = False
        #: Around the application's ``async with`` block.
        self.block = trio.CancelScope()
        #: The `KeyboardInterrupt` or `SystemExit` that the node will raise.
        self.interruption: BaseException | None = None

    def interrupt(self, error: BaseException) -> None:
        """Close the node because a turn, a finalizer or a hook raised ``error``."""
        if isinstance(error, KeyboardInterrupt) and self._interrupted:
            self._hurry()
        self._interrupted = self._runner.closing = True
        self.interruption = self.interruption or error
        self.block.cancel()

    def _hurry(self) -> None:
        """The first Ctrl-C ends a drain that it did not cause. The second is ``force``."""
        self._draining.cancel()
        if self._interrupted:
            self._runner.stop_all(Reason.SHUTDOWN, force=True)
        self._interrupted = True

    @enable_ki_protection
    async def close(self, cause: BaseException | None) -> None:
        """Wait until every turn is over. Each one's grace and finalizers bound this."""
        runner = self._runner
        runner.closing = True
        if cause is not None and any(map(_tells_of_an_interrupt, leaves(cause))):
            self._interrupted = True
        with trio.CancelScope(shield=True), on_ctrl_c(self._hurry):
            if self._drain:
                self._draining.deadline = trio.current_time() + self._drain
                with self._draining:
                    await self._wait()
            runner.stop_all(Reason.SHUTDOWN)
            await self._wait()
        runner.closed = True

    async def _wait(self) -> None:
        while True:
            try:
                return await self._runner.wait_until_empty()
            except KeyboardInterrupt as error:
                self.interruption = self.interruption or error


@enable_ki_protection
async def stop_and_wait(runs: Collection[Run], cause: BaseException | None) -> None:
    """Stop turns whose caller leaves with ``cause``. A second Ctrl-C is ``force``."""
    interrupted = cause is not None and any(map(_tells_of_an_interrupt, leaves(cause)))

    def stop(force: bool) -> None:
        for run in runs:
            closing = interrupted or run.host.closing
            run.stop(Reason.SHUTDOWN if closing else Reason.STOPPED, force=force)

    def hear_ctrl_c() -> None:
        nonlocal interrupted
        stop(force=interrupted)
        interrupted = True

    stop(force=False)
    with trio.CancelScope(shield=True), on_ctrl_c(hear_ctrl_c):
        for run in runs:  # A KeyboardInterrupt here leaves the waiting to the node's close.
            while run.ending is None:
                await run.changes.next().wait()


def _tells_of_an_interrupt(error: BaseException) -> bool:
    """All that a sibling of the interrupted task gets is a cancellation, with its cause."""
    if isinstance(error, trio.Cancelled):
        cause = f"{error.source} {error.reason}"
        return any(kind.__name__ in cause for kind in INTERRUPTS)
    return isinstance(error, INTERRUPTS)
