"""The state of one turn, and what moves it. `task.py` holds the code that its task runs."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import trio
from trio.lowlevel import enable_ki_protection

from .calls import Call
from .crashes import LOGGER
from .ending import Ending
from .instruments import Instrument
from .ladder import Ladder
from .ledger import Ledger
from .lifecycle import TRANSITIONS, EventKind, Move, Reason, State, Status
from .loop import Changes, Loop, Timer
from .options import Options, StopMode
from .region import OUTSIDE, Region, Root, current_region
from .signal import Stopped, StopSignal

if TYPE_CHECKING:
    from .steps import Step

# Python 3.11 is slow to get a member from its enumeration, and every turn needs these.
_REGISTERING, _REGISTER = State.REGISTERING, Move.REGISTER
_ABANDONED, _WORK_OVER = State.ABANDONED, Move.WORK_OVER
_RELEASE, _FINISHED = Move.RELEASE, EventKind.FINISHED


class BodyOver(Stopped):
    """Refuses a step to a task that its turn's body has left behind. It stops nothing else."""


class Host(Protocol):
    """What a turn needs from its node."""

    loop: Loop
    on_end: Callable[[Ending[Any]], object] | None
    name: str
    closing: bool
    limits_output: bool
    instrument: Instrument | None
    #: When the node must give its turns up, unless it renews its lease first.
    lost_at: float

    def announce(self, run: Run, kind: EventKind) -> None: ...

    def no_longer_abandoned(self, run: Run) -> None: ...

    def withdraw(self, run: Run) -> None:
        """Take a waiting turn out of its lane's queue, and give it a task to end in."""

    def release(self, run: Run, ending: Ending[Any]) -> None:
        """Free the keys and the lane, and then call `Run.end`."""

    def forget(self, run: Run) -> None: ...

    def interrupt(self, error: BaseException) -> None:
        """Close the node, and raise ``error`` from it."""

    def back_off(self, run: Run, seconds: float) -> None: ...

    def note_commit(self, run: Run) -> None: ...

    async def fence(self, run: Run) -> int | None:
        """Return the next fence, or `None` if the turn no longer holds its keys."""

    async def open_call(
        self, owner: str | None, call: Call, flexible: bool, provider: str | None
    ) -> Call | None:
        """Store a row and return it priced, or `None` if it would pass the budget."""

    def settle_call(self, owner: str | None, call: Call, sent: bool, error: str | None) -> Call: ...


class Run(Root):
    __slots__ = (
        "admitted", "args", "body_over", "changes", "context", "elder", "ending", "fn",
        "has_keys", "host", "id", "ladder", "ledger", "nursery", "options",
        "registered_at", "state", "timer", "too_late_to_cut",
    )  # fmt: skip

    def __init__(
        self,
        host: Host,
        turn_id: str,
        fn: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        options: Options,
    ) -> None:
        self.host = host
        self.id = turn_id
        self.fn: Callable[..., Awaitable[Any]] | None = fn
        self.args = args
        self.options = options
        self.context: contextvars.Context | None = None
        self.registered_at = host.loop.now()
        self.state = _REGISTERING
        self.signal = StopSignal()
        self.parent = OUTSIDE
        self.task = None
        self.depth = 0
        self.thread = host.loop.thread
        self.changes = Changes()
        #: The turn whose child this is.
        self.elder: Run | None = None
        self.nursery: trio.Nursery | None = None
        self.ladder: Ladder | None = None
        self.ledger: Ledger | None = None
        self.ending: Ending[Any] | None = None
        #: The limit on preparing, then on queueing, then on running.
        self.timer: Timer | None = None
        self.has_keys = self.admitted = self.body_over = False
        #: One of the turn's tasks had crashed before the stop came.
        self.too_late_to_cut = False

    def __repr__(self) -> str:
        return f"<turn {self.id} {self.state}>"

    def books(self) -> Ledger:
        if self.ledger is None:
            self.ledger = Ledger()
        return self.ledger

    def move(self, move: Move) -> None:
        self.state = TRANSITIONS[self.state][move]

    def stop_at(self, when: float) -> None:
        """Replace the limit on the turn's present phase."""
        loop = self.host.loop
        if self.timer is not None:
            loop.cancel(self.timer)
        self.timer = None if when == math.inf else loop.call_at(when, self._time_up)

    def _time_up(self) -> None:
        self.stop(Reason.DEADLINE)

    def registered(self) -> None:
        """Note that the store has the turn, and act on a stop that came meanwhile."""
        self.move(_REGISTER)
        if self.signal._fired is not None:
            self.move(Move.STOP)
            self.host.announce(self, EventKind.STOPPING)
            self.host.withdraw(self)
        for signal in self.options.stop_on:
            listener = functools.partial(self.host.loop.post, self._follow, signal)
            self.books().links.append((signal, signal._listen(listener)))

    def not_registered(self) -> None:
        """Nobody gets this turn, but a stop that found its id in the store may be waiting."""
        about = self.options.keys, self.options.owner, self.options.tags
        self.ending = Ending(self.id, Status.NEVER_STARTED, None, *about)
        self._wake_waiters()
        self.leave_elder()

    def _wake_waiters(self) -> None:
        self.changes.notify()
        if self.ledger is not None:
            self.ledger.mailbox.notify()

    def _follow(self, signal: StopSignal) -> None:
        self.stop(signal.reason or Reason.STOPPED)

    # Stopping

    @enable_ki_protection
    def stop(self, reason: Reason, *, force: bool = False) -> None:
        if self.signal._fired is None and Move.STOP in TRANSITIONS[self.state]:
            self._first_stop(self.signal.reason or reason)
        if force and self.ladder is not None:
            self.ladder.force()

    def _first_stop(self, reason: Reason) -> None:
        was = self.state
        self.move(Move.STOP)
        self.stop_at(math.inf)
        if self.nursery is not None and self.ladder is None:
            self.too_late_to_cut = self.nursery.cancel_scope.cancel_called
            self.ladder = Ladder(self, self.options.grace)
        self.signal._fire(reason)  # First, so that a listener can still raise a shield.
        if self.options.stop_mode is StopMode.CANCEL:
            self.cancel()
        if self.state is not was:
            self.host.announce(self, EventKind.STOPPING)
        if was is State.PREPARED or was is State.QUEUED:
            self.host.withdraw(self)
        if self.ledger is not None:
            self.ledger.stop_children(reason)

    def cancel(self) -> None:
        if self.nursery is not None:
            self.nursery.cancel_scope.cancel()

    def mark_overdue(self) -> None:
        if self.state is not State.FINALIZING and not self.overdue.stopped:
            self.overdue._fire(self.signal.reason or Reason.STOPPED)
            self.books().stop_children(self.signal.reason)

    def abandon(self) -> None:
        if self.state is not State.ABANDONED:
            self.move(Move.ABANDON)
            self.host.announce(self, EventKind.ABANDONED)
            self.books().abandoned = True
            LOGGER.warning("turn %s is abandoned: its work ignores the stop", self.id)
            self.changes.notify()
            if self.elder is not None and self.elder.ladder is not None:
                self.elder.ladder.look_again()

    def finalize(self) -> None:
        was = self.state
        self.state = TRANSITIONS[was][_WORK_OVER]
        if was is _ABANDONED:
            self.host.no_longer_abandoned(self)

    def dismiss_ladder(self) -> None:
        if self.ladder is not None:
            self.ladder.dismiss()
            self.ladder = None

    def end(self, ending: Ending[Any]) -> None:
        self.move(_RELEASE)
        self.ending = ending
        self.host.announce(self, _FINISHED)
        self._wake_waiters()
        if self.elder is not None:
            self.elder.books().calls.update((call.id, call) for call in ending.calls)
            self.leave_elder()

    # Family

    def adopt(self, child: Run, region: Region) -> None:
        child.elder = self
        self.books().children[child] = region

    def leave_elder(self) -> None:
        elder, self.elder = self.elder, None
        if elder is not None:
            ledger = elder.books()
            del ledger.children[self]
            if not ledger.children:
                ledger.childless.notify()
            if elder.ladder is not None:
                elder.ladder.look_again()

    def lineage(self) -> Iterator[Run]:
        """Yield this turn, then its ancestors."""
        run: Run | None = self
        while run is not None:
            yield run
            run = run.elder

    def waits_for_caller(self) -> bool:
        """Tell whether the running code would wait for itself by waiting for this turn."""
        region = current_region()
        caller = None if region is OUTSIDE else region.root.delays
        return caller is not None and self in caller.lineage()

    @property
    def children_winding_down(self) -> bool:
        children = self.books().children
        return bool(children) and all(c.state is not State.ABANDONED for c in children)

    # What the code inside the turn reaches through its region

    @property
    def loop(self) -> Loop:
        return self.host.loop

    @property
    def overdue(self) -> StopSignal:
        return self.books().overdue

    @property
    def grace(self) -> float:
        return self.options.grace if self.ladder is None else self.ladder.grace

    @property
    def turn_id(self) -> str:
        return self.id

    @property
    def deadline(self) -> float:
        return self.signal._deadline

    @property
    def instrument(self) -> Instrument | None:
        return self.host.instrument

    @property
    def delays(self) -> Run:
        return self

    @property
    def steps_under_way(self) -> int:
        return len(self.books().steps)

    def stop_reason(self) -> Reason | None:
        """Return the signal's reason, reading the clock for timers that may be late."""
        reason = self.signal.reason
        if reason is None and self.host.lost_at != math.inf:
            return Reason.LOST if self.host.loop.now() >= self.host.lost_at else None
        return reason

    def check(self) -> None:
        if (reason := self.stop_reason()) is not None:
            raise Stopped(reason)

    @property
    def refusing(self) -> bool:
        return self.signal.stopped or (self.body_over and self.nursery is not None)

    def open_step(self, step: Step) -> None:
        if self.body_over and self.nursery and not (step.cleanup or step.nested or step.only_if):
            step.parent.check()
            raise BodyOver
        step.open()

    def hold(self, step: Step) -> None:
        self.books().steps.add(step)

    def release(self, step: Step) -> None:
        ledger = self.books()
        ledger.steps.remove(step)
        if self.task is None:
            return  # It was in a thread that trio let go of.
        if self.signal.stopped or step.overdue.stopped:
            ledger.stop_children(self.signal.reason)
        if self.state is State.FINALIZING and not step.closed and self.ladder is None:
            self.ladder = Ladder(self, 0.0)  # A deferred finalizer has run out of time.
        elif self.ladder is not None and not ledger.steps:
            self.ladder.restart()

    def _require_task(self, action: str) -> Ledger:
        if self.task is None:
            raise RuntimeError(f"can't {action}: turn {self.id} is over")
        return self.books()

    def defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> object:
        key = object()
        self._require_task("defer").deferred[key] = fn, args
        return key

    def close_at_end(self, close: Callable[[], object]) -> object:
        return self.defer(close, ())

    def undefer(self, key: object) -> None:
        self.books().deferred.pop(key, None)

    def note_finalizer_failure(self, failure: str) -> None:
        self.books().finalizer_failures.append(failure)
        LOGGER.error("a finalizer of turn %s failed: %s", self.id, failure)

    def note_escalation(self) -> None:
        if self.signal.stopped:
            self.books().escalated = True

    def note_commit(self) -> None:
        self.books().committed = True
        self.host.note_commit(self)

    def emit(self, value: object, size: int) -> None:
        self._require_task("emit").mailbox.emit(value, size)

    def take_inbox(self) -> list[Any]:
        return self.books().mailbox.take()

    def back_off(self, seconds: float) -> None:
        self.host.back_off(self, seconds)

    async def fence(self) -> int:
        fence = await self.host.fence(self)
        if fence is None:
            self.stop(Reason.LOST)
            raise Stopped(self.signal.reason or Reason.LOST)
        return fence

    @property
    def budgeted(self) -> bool:
        return self.host.limits_output

    async def open_call(self, call: Call, flexible: bool, provider: str | None) -> Call:
        ledger = self._require_task("make a call")
        row = await self.host.open_call(self.options.owner, call, flexible, provider)
        if row is None:
            self.stop(Reason.OVER_BUDGET)
            raise Stopped(self.signal.reason or Reason.OVER_BUDGET)
        ledger.calls[row.id] = row
        ledger.unsettled.add(row.id)
        return row

    def settle_call(self, call: Call, sent: bool, error: str | None) -> Call:
        if call.id not in self.books().unsettled:
            return self.books().calls.get(call.id, call)  # The turn's end has settled it.
        self.books().unsettled.remove(call.id)
        row = self.host.settle_call(self.options.owner, call, sent, error)
        if sent:
            self.books().calls[row.id] = row
        else:
            self.books().calls.pop(row.id, None)
        return row
