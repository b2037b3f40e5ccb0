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
        # A cancellation may be all that this task sees of a Ctrl-C in the main task.
        hurried = (KeyboardInterrupt, trio.Cancelled)
        if cause is not None and any(isinstance(leaf, hurried) for leaf in leaves(cause)):
            self._interrupted = True
        with trio.CancelScope(shield=True), on_ctrl_c(self._hurry):
            if self._drain:
                self._draining.deadline = trio.current_time() + self._drain
                with self._draining:
                    await self._wait()
            runner.stop_all(Reason.SHUTDOWN)
            await self._wait()

    async def _wait(self) -> None:
        while True:
            try:
                return await self._runner.wait_until_empty()
            except KeyboardInterrupt as error:
                self.interruption = self.interruption or error


@enable_ki_protection
async def stop_and_wait(runs: Collection[Run], cause: BaseException | None) -> None:
    """Stop turns whose caller leaves with ``cause``. A Ctrl-C meanwhile is ``force``."""
    interrupted = cause is not None and any(isinstance(e, INTERRUPTS) for e in leaves(cause))

    def stop(force: bool = True) -> None:
        for run in runs:
            run.stop(Reason.SHUTDOWN if interrupted else Reason.STOPPED, force=force)

    stop(force=False)
    with trio.CancelScope(shield=True), on_ctrl_c(stop):
        try:
            for run in runs:
                while run.ending is None:
                    await run.changes.next().wait()
        except KeyboardInterrupt:
            stop()  # The node's own close waits for the rest.
            raise
