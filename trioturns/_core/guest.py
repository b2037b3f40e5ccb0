"""Guests: a turn's work that runs in a thread, in a process or on an asyncio loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from .crashes import without
from .lifecycle import Reason
from .loop import Loop, from_any_thread
from .region import Region
from .signal import REGION, Stopped, StopSignal

if TYPE_CHECKING:
    from .steps import Step

T = TypeVar("T")


class Guest(Region):
    """trio's cancellation can't reach a guest, so its signal also fires for that."""

    nursery: trio.Nursery

    def __init__(self, parent: Region) -> None:
        self.parent = parent
        self.task = self.thread = None
        self.signal = StopSignal()
        self.signal._expire_at(parent.signal._deadline, parent.signal._clock)
        self.cancelled = False
        self.steps_under_way = 0
        self._loop = parent.loop
        self._closed = False

    @property
    def loop(self) -> Loop | None:
        return self._loop

    @property
    def closed(self) -> bool:
        return self._closed

    def check(self) -> None:
        self.parent.check()
        if self.cancelled:
            raise Stopped(self.signal.reason or Reason.STOPPED)

    def hold(self, step: Step) -> None:
        self.steps_under_way += 1
        self.parent.hold(step)

    def release(self, step: Step) -> None:
        self.steps_under_way -= 1
        self.parent.release(step)
        if self.cancelled and not self.steps_under_way:
            self.interrupt()

    def interrupt(self) -> None:
        """The guest is cancelled, or has just left its last protected step since it was."""

    def _pass_on_stop(self) -> None:
        self.signal._fire(self.parent.signal.reason or Reason.STOPPED)

    def _cancel(self) -> None:
        self.cancelled = True
        self._pass_on_stop()
        self.interrupt()

    @enable_ki_protection
    async def attend(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await ``work``, which must end only when the guest really has.

        A cancellation is passed to the guest, and raised once it is over. So this has no
        bound of its own: a guest that goes on makes its turn ``abandoned``.
        """
        parent, done = self.parent, trio.Event()
        result: outcome.Outcome[T] | None = None
        interruption: BaseException | None = None

        async def run() -> None:
            nonlocal result
            REGION.set(self)
            with trio.CancelScope(shield=True):
                result = await outcome.acapture(work)
            done.set()

        overdue = parent.overdue
        stop_key = parent.signal._listen(self._pass_on_stop)
        overdue_key = overdue._listen(from_any_thread(self._cancel))
        try:
            async with trio.open_nursery() as self.nursery:
                self.nursery.start_soon(run)
                with trio.CancelScope() as waiting:
                    while not done.is_set():
                        try:
                            await done.wait()
                        except BaseException as error:
                            interruption, waiting.shield = error, True
                            self._cancel()
        finally:
            self._closed = True
            parent.signal._forget(stop_key)
            overdue._forget(overdue_key)
        assert result is not None
        crashed = isinstance(result, outcome.Error) and without(result.error, (Stopped,))
        if isinstance(interruption, KeyboardInterrupt) or (interruption and not crashed):
            raise interruption
        if self.cancelled and not crashed:
            self.check()
        return result.unwrap()

    def serve(
        self,
        region: Region,
        scope: trio.CancelScope,
        request: tuple[Callable[..., Awaitable[Any]], tuple[Any, ...]],
        answer: Callable[[outcome.Outcome[Any] | None], None],
    ) -> None:
        """Run an `on_node` request. The answer is `None` if ``scope`` cancelled it."""

        @enable_ki_protection
        async def run() -> None:
            REGION.set(region)
            scope.shield = True  # Cancellation reaches it by way of the guest.
            with scope:
                result = await outcome.acapture(self.parent.on_node, request[0], *request[1])
            cut = isinstance(result, outcome.Error) and not without(result.error, (trio.Cancelled,))
            answer(None if cut else result)

        try:
            self.nursery.start_soon(run)
        except RuntimeError:
            answer(outcome.Error(RuntimeError("the call that this code belongs to is over")))
