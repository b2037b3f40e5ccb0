"""Regions: the nested stretches of code that each have their own rule for stopping.

The outermost is a `Root`: a turn, or the world outside every turn. Inside it lie
protected steps, and guests (work in a thread, a process or an asyncio loop). A context
variable names the innermost, so that no function needs a signal parameter.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

import trio

from .crashes import LOGGER
from .loop import Loop, from_any_thread, shared_loop
from .options import DEFAULT_GRACE
from .signal import REGION, StopSignal

if TYPE_CHECKING:
    from .calls import Call
    from .instruments import Instrument
    from .run import Run
    from .steps import Step

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Cut(Protocol):
    """Tells, after a step, whether its limit cut it short."""

    @property
    def cancelled_caught(self) -> bool: ...


class Region:
    """By default a region follows the rules of the one around it."""

    __slots__ = ("depth", "parent", "signal", "task", "thread")

    parent: Region
    signal: StopSignal
    #: The region covers `task`, and the tasks in its nurseries from `depth` on.
    task: trio.lowlevel.Task | None
    depth: int
    thread: int | None

    @property
    def root(self) -> Root:
        return self.parent.root

    @property
    def loop(self) -> Loop | None:
        """The loop that keeps this region's books, if there is one in this process."""
        return self.parent.loop

    @property
    def overdue(self) -> StopSignal:
        """Fires when work here has had all the time that it gets."""
        return self.parent.overdue

    @property
    def protected(self) -> bool:
        return self.parent.protected

    @property
    def surely_protected(self) -> bool:
        """Whether it is protected, and no stop can find that it is not worth finishing."""
        return self.parent.surely_protected

    @property
    def finalizing(self) -> bool:
        return self.parent.finalizing

    @property
    def closed(self) -> bool:
        return False

    @property
    def refusing(self) -> bool:
        """Whether code that this region covers may be refused a step."""
        return self.signal.stopped

    def check(self) -> None:
        """Raise `Stopped` if nothing new may begin here."""
        self.parent.check()

    def hold(self, step: Step) -> None:
        """Note that a protected step is under way inside."""
        self.parent.hold(step)

    def release(self, step: Step) -> None:
        self.parent.release(step)

    def shield(self, step: Step) -> contextlib.AbstractContextManager[Cut]:
        """Keep cancellation out of ``step`` until it is overdue."""
        return self.parent.shield(step)

    async def on_node(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Await ``fn`` on the turn's own trio loop, from wherever this code runs."""
        return await self.parent.on_node(fn, *args)

    def call(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        """Call ``fn`` on the thread that keeps this region's books."""
        loop = self.loop
        return fn(*args) if loop is None else loop.call(fn, *args)

    def settled(self) -> Region:
        """Return the innermost region, from this one out, that the running code is in.

        Context variables follow the spawner, but shields and cancellation follow the
        nursery, so a task can inherit the name of a region that does not cover it.
        """
        region = self
        while not region._covers_caller():
            region = region.parent
        return region

    def _covers_caller(self) -> bool:
        if self.closed:
            return False
        if self.thread is None:
            return True
        if self.thread != get_ident():
            # Asking whose thread this is takes a trip to the loop, so only a refusal does.
            if not self.refusing or (task := _task_behind_thread()) is None:
                return True
        elif trio.lowlevel.in_trio_task():
            task = trio.lowlevel.current_task()
        else:
            return False
        while task is not self.task:
            nursery = task.eventual_parent_nursery or task.parent_nursery
            if nursery is None:
                return False
            task = nursery.parent_task
            if task is self.task:
                return nursery in task.child_nurseries[self.depth :]
        return True


def _task_behind_thread() -> trio.lowlevel.Task | None:
    """Return the task that waits for this thread in `trio.to_thread.run_sync`, if any does."""
    try:
        task = trio.from_thread.run_sync(trio.lowlevel.current_task)
    except (RuntimeError, trio.RunFinishedError, trio.Cancelled):
        return None
    is_system_task = (
        task.parent_nursery is None or task.parent_nursery.parent_task.parent_nursery is None
    )
    return None if is_system_task else task


class Root(Region):
    """The outermost region. This base class is the world outside every turn."""

    __slots__ = ()

    @property
    def root(self) -> Root:
        return self

    @property
    def loop(self) -> Loop | None:
        return shared_loop() if trio.lowlevel.in_trio_task() else None

    @property
    def overdue(self) -> StopSignal:
        return NEVER

    @property
    def protected(self) -> bool:
        return False

    @property
    def surely_protected(self) -> bool:
        return self.protected

    @property
    def finalizing(self) -> bool:
        return False

    @property
    def turn_signal(self) -> StopSignal:
        """Fires for a stop alone. A guest's signal also fires for an ordinary cancellation."""
        return self.signal

    @property
    def grace(self) -> float:
        return DEFAULT_GRACE

    @property
    def turn_id(self) -> str | None:
        return None

    @property
    def deadline(self) -> float:
        return math.inf

    @property
    def instrument(self) -> Instrument | None:
        return None

    @property
    def delays(self) -> Run | None:
        """The turn that can't end before this code does."""
        return None

    def check(self) -> None:
        pass

    def hold(self, step: Step) -> None:
        pass

    def release(self, step: Step) -> None:
        pass

    @contextlib.contextmanager
    def shield(self, step: Step) -> Iterator[Cut]:
        scope = trio.CancelScope(shield=step.only_if is None)
        if not trio.lowlevel.in_trio_task():
            yield scope  # Nothing can cancel a thread, so the scope is never entered.
            return
        with scope, step.overdue.on_stop(from_any_thread(scope.cancel)):
            if scope.shield:
                yield scope
                return
            raise_shield = from_any_thread(lambda: setattr(scope, "shield", step.wants_shield()))
            with step.signal.on_stop(raise_shield):
                yield scope

    async def on_node(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        return await fn(*args)

    def open_step(self, step: Step) -> None:
        step.open()

    def close_step(self, step: Step) -> None:
        step.close()

    def defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> object:
        raise RuntimeError(
            "defer() needs a turn to clean up after: call it from a turn's body, or use try/finally"
        )

    def close_at_end(self, close: Callable[[], object]) -> object:
        """`defer` for something that lives in this process, if the turn does too."""
        return None

    def undefer(self, key: object) -> None:
        pass

    def note_finalizer_failure(self, failure: str) -> None:
        LOGGER.error("a finalizer failed: %s", failure)

    def note_escalation(self) -> None:
        pass

    def check_commit(self) -> None:
        """Raise if `commit` can't work here."""

    def note_commit(self) -> None:
        pass

    def emit(self, value: object, size: int) -> None:
        pass

    def take_inbox(self) -> list[Any]:
        return []

    def back_off(self, seconds: float) -> None:
        pass

    async def fence(self) -> int:
        return 0

    @property
    def budgeted(self) -> bool:
        """Whether a budget limits what calls here may use."""
        return False

    async def open_call(self, call: Call, flexible: bool, provider: str | None) -> Call:
        """Journal ``call`` before it is sent, and return it with its price.

        If it is ``flexible``, its output may be lowered to what the budget has room for.
        """
        return call

    def settle_call(self, call: Call, sent: bool, error: str | None) -> Call:
        return call


class _Outside(Root):
    def __init__(self) -> None:
        self.signal = NEVER
        self.thread = None


NEVER = StopSignal()
OUTSIDE = _Outside()


def current_region() -> Region:
    region = REGION.get(OUTSIDE)
    return region if region is OUTSIDE else region.settled()
