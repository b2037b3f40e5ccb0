"""Stop signals: a flag that is set once, with a reason."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import enable_ki_protection

from .crashes import LOGGER, describe
from .lifecycle import Reason
from .loop import from_any_thread

if TYPE_CHECKING:
    from .region import Region

#: Where the running code was spawned from. `current_region` checks that it still holds.
REGION: contextvars.ContextVar[Region] = contextvars.ContextVar("trioturns region")


class Stopped(BaseException):
    """Raised where stopped code asks to go on. Let it propagate.

    Like `trio.Cancelled`, it is not an `Exception`, and it can arrive in a group.
    """

    def __init__(self, reason: str = "stopped") -> None:
        self.reason = Reason(reason)
        super().__init__(self.reason.value)


class StopSignal:
    """Tells whether work should stop, and why. Any thread may use it.

    Get one from `current_signal` or from a `StopSource`.
    """

    __slots__ = ("_clock", "_deadline", "_fired", "_listeners")

    def __init__(self) -> None:
        self._fired: Reason | None = None
        self._deadline = math.inf
        self._clock: Callable[[], float] | None = None
        self._listeners: dict[object, Callable[[], object]] = {}

    def __repr__(self) -> str:
        return f"<StopSignal {self.reason or 'not stopped'}>"

    @property
    def reason(self) -> Reason | None:
        """The first reason given, or `None`."""
        # Blocking code keeps the timer from firing, so the clock is read here.
        clock = self._clock
        if self._fired is None and clock is not None and clock() >= self._deadline:
            return self._fired or Reason.DEADLINE
        return self._fired

    @property
    def stopped(self) -> bool:
        """Whether the signal has fired."""
        return self.reason is not None

    def check(self) -> None:
        """Raise `Stopped` if the signal has fired.

        A turn's own signal holds this back inside a protected step, like `check_stop`.
        """
        if (reason := self.reason) is None:
            return
        if (region := REGION.get(None)) is not None and region.signal is self:
            region = region.settled()
            if region.signal is self and region.protected:
                return region.check()
        raise Stopped(reason)

    async def wait(self) -> Reason:
        """Wait until the signal fires, and return the reason."""
        if trio.lowlevel.in_trio_task():
            fired = trio.Event()
            with self.on_stop(from_any_thread(fired.set)):
                await fired.wait()
        else:
            import asyncio

            event, loop = asyncio.Event(), asyncio.get_running_loop()
            with self.on_stop(lambda: loop.call_soon_threadsafe(event.set)):
                await event.wait()
        assert self._fired is not None
        return self._fired

    @contextlib.contextmanager
    def on_stop(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call ``callback()`` once if the signal fires in this block, or already has.

        It runs in whichever thread fires the signal, so it must not block. If it raises,
        the class and place are logged and the stop goes on.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("on_stop needs a sync callable; to run async code, await signal.wait()")
        key = self._listen(callback)
        try:
            yield
        finally:
            self._forget(key)

    # The rest is for trioturns itself. Each dict operation is atomic, and whoever pops
    # a listener calls it, so one that races with another thread's stop runs just once.

    def _listen(self, callback: Callable[[], object]) -> object:
        key = object()
        self._listeners[key] = callback
        if self._fired is not None:
            self._notify(key)
        return key

    def _forget(self, key: object) -> None:
        self._listeners.pop(key, None)

    def _expire_at(self, deadline: float, clock: Callable[[], float] | None) -> None:
        self._deadline, self._clock = deadline, clock

    def _fire(self, reason: Reason) -> None:
        if self._fired is None:
            self._fired = reason
            for key in list(self._listeners):
                self._notify(key)

    def _notify(self, key: object) -> None:
        if (callback := self._listeners.pop(key, None)) is not None:
            try:
                callback()
            except BaseException as error:
                LOGGER.error("an on_stop callback raised %s", describe(error))


class StopSource:
    """A signal of your own. Pass `signal` in a turn's ``stop_on`` to stop it with this."""

    __slots__ = ("_lock", "_signal")

    def __init__(self) -> None:
        self._signal = StopSignal()
        self._lock = threading.Lock()

    @property
    def signal(self) -> StopSignal:
        """The signal that `stop` fires."""
        return self._signal

    @enable_ki_protection
    def stop(self, reason: str = "stopped") -> None:
        """Fire the signal, from any thread. The first reason wins."""
        checked = Reason(reason)
        if self._lock.acquire(blocking=False):  # Never released: it picks the first.
            self._signal._fire(checked)
