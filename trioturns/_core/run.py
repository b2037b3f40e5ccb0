"""One turn on its node: its state, its parts, and what a stop does to them.

`Run` is the outermost region of the turn's code. Its state is a `Life`, and all that it gathers is
in parts that know nothing of each other. `task.py` holds the code that its task runs.

A stop fires three latches, in this order:

1. ``signal``, at once. Code can see the stop, and nothing new may begin.
2. ``cut``, as the turn's nursery is cancelled: at once, or with ``stop_mode="ask"`` when the grace
   ends. A crash fires it too. It is for work that is in no nursery.
3. ``overdue``, when the grace ends. Commands are killed, and children are forced.

Everything here runs on the node's loop, and no change of state waits.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .attempts import OUTLASTED, Attempt
from .bill import Bill, Journal
from .crashes import LOGGER
from .ending import Ending
from .inspection import show_executor_job
from .instruments import Instrument
from .ladder import Ladder
from .latch import Latch, Stopped
from .leftovers import BornTask, Leftovers
from .lifecycle import REQUESTED_REASONS, EventKind, Life, Phase, Reason, State
from .loop import Loop, Timer
from .parts import AdoptedProcesses, Attachment, Attachments, Children, Deferred
from .region import AppCaller, Protection, Region, Root
from .signal import StopSignal
from .story import Story
from .turn_options import Options, StopMode
from .values import Inbox, Output, Question
from .waiting import Changes, asyncio_task


class Desk(Protocol):
    """The part of the node that keeps its turns' questions."""

    async def ask(self, run: Run, region: Region, question: Question, alone: bool) -> bytes: ...

    async def back_to_work(self, run: Run) -> None:
        """Hold a task that has woken in a ``waiting`` turn, until that has a slot again."""


@attrs.frozen(kw_only=True)
class NodeContext:
    """What a turn's code needs of its node. It is the same for all of a node's turns."""

    name: str
    loop: Loop
    on_asyncio: bool
    adopts: bool
    call_app: AppCaller
    journal: Journal
    desk: Desk
    instrument: Instrument | None
    on_end: Callable[[Ending[Any]], object] | None
    #: The exceptions that close the node, wherever the application raises them.
    interrupts: tuple[type[BaseException], ...]
    #: Closes the node, which then raises this one of them.
    interrupt: Callable[[BaseException], None]
    #: Tells whether the node is closing, or about to.
    leaving: Callable[[], bool]


class Supervisor(Protocol):
    """The part of the node that gives a turn its place, and speaks for it to the store."""

    def changed(self, run: Run) -> None:
        """Put a new state on record. The start and the end have their own records."""

    def announce(self, run: Run, kind: EventKind) -> None:
        """Tell the subscribers."""

    def withdraw(self, run: Run) -> None:
        """Take a stopped turn out of its lane's queue, and give it a task to end in."""

    def back_off(self, run: Run, seconds: float) -> None: ...

    def note_commit(self, run: Run) -> None: ...

    async def fence(self, run: Run) -> int | None:
        """Return the next fence, or `None` if the turn no longer holds its keys."""


class Run(Root):
    """One turn. `Turn` is the handle on it that users get."""

    loop: Loop
    parent_turn: Run | None = None
    #: Only a resumable turn has this part.
    attempt: Attempt | None = None
    #: Made when another library first starts a process in it.
    adopted: AdoptedProcesses | None = None
    #: Made when its work is told to end.
    ladder: Ladder | None = None
    finalizer_failures: tuple[str, ...] = ()
    #: Some stop has said ``gone``, even if not the first. So its output is not kept after its end.
    gone = False
    #: Its listeners on the signals of ``stop_on``.
    _followed: tuple[contextlib.AbstractContextManager[None], ...] = ()

    def __init__(
        self, node: NodeContext, supervisor: Supervisor, story: Story, options: Options
    ) -> None:
        self.loop, self.signal = node.loop, Latch()
        self.node, self.supervisor, self.options = node, supervisor, options
        self.id = self.turn_id = story.id
        self.story = story
        self.owner, self.instrument = options.owner, node.instrument
        self.on_asyncio, self.thread = node.on_asyncio, node.loop.thread
        self.adopts = node.adopts
        self.registered_at = node.loop.now()
        self.life = Life()
        self.ending: Ending[Any] | None = None
        #: Notified when it is abandoned, when a protected step ends, and when it has ended.
        self.changes = Changes()

        self._cut, self._overdue = Latch(), Latch()
        self.nursery: trio.Nursery | None = None
        #: The protected steps that are under way.
        self.steps: dict[Protection, None] = {}
        #: The limit on the present phase.
        self._timer: Timer | None = None

        self.children = Children()
        self.attachments = Attachments()
        self.leftovers = Leftovers()
        self.deferred: dict[Deferred, None] = {}
        self.output = Output()
        self.inbox = Inbox()
        self.bill = Bill(node.journal, story.id, options.owner, options.max_cost)

    def __repr__(self) -> str:
        return f"<turn {self.id} {self.state}>"

    @property
    def state(self) -> State:
        return self.life.state

    def lineage(self) -> Iterator[Run]:
        """Yield this turn, then its ancestors."""
        run: Run | None = self
        while run is not None:
            yield run
            run = run.parent_turn

    async def back_to_work(self) -> None:
        """Call this after a wait, during which the turn may have lent its slot out."""
        if self.life.waiting:
            await self.node.desk.back_to_work(self)

    def end(self, ending: Ending[Any]) -> None:
        self.life.enter(Phase.ENDED)
        self.ending = ending
        if self._overdue.fired and not self._cut.fired:
            # It was not cut, so the asyncio tasks that outlive it are not out of time.
            self._overdue = Latch()
        for following in self._followed:
            following.__exit__(None, None, None)
        self.changes.notify()
        self.output.notify()
        self.inbox.arrivals.notify()
        if (parent := self.parent_turn) is not None:
            parent.bill.rows.update((call.id, call) for call in ending.calls)
            parent.children.remove(self)
            self._nudge_parent()
            self.parent_turn = None

    def _nudge_parent(self) -> None:
        if self.parent_turn is not None and self.parent_turn.ladder is not None:
            self.parent_turn.ladder.look_again()

    # Stopping

    def stop_at(self, when: float) -> None:
        """Replace the limit on the present phase: on preparing, on queueing, or on running."""
        self.lift_limit()
        self._timer = self.loop.call_at(when, self._time_is_up)

    def lift_limit(self) -> None:
        if self._timer is not None:
            self.loop.cancel(self._timer)
            self._timer = None

    def _time_is_up(self) -> None:
        self.stop(Reason.DEADLINE)

    def follow(self, signal: StopSignal) -> None:
        """Stop when ``signal`` fires, until the turn has ended."""
        self._followed += (signal.on_stop(functools.partial(self._stop_with, signal)),)
        self._followed[-1].__enter__()

    def _stop_with(self, signal: StopSignal) -> None:
        self.loop.post(self.request_stop, signal.reason or Reason.STOPPED)

    def request_stop(self, reason: Reason, force: bool = False) -> None:
        """`stop` for somebody who means the whole turn, and not just its attempt on this node."""
        if self.attempt is not None and reason in REQUESTED_REASONS:
            self.attempt.store.stop(self.id, reason)
        self.stop(reason, force=force)

    @enable_ki_protection
    def stop(self, reason: Reason, *, force: bool = False) -> None:
        """Stop the turn. Only the first stop counts, but a later one can still ``force`` it."""
        life, nursery, before = self.life, self.nursery, self.state
        self.gone |= reason is Reason.GONE
        reason = self.signal.reason or reason
        # Only a crash of one of its tasks cancels the nursery of a running turn before its stop.
        if life.stop(reason, after_crash=bool(nursery and nursery.cancel_scope.cancel_called)):
            self.lift_limit()
            if self.attempt is not None and reason not in OUTLASTED:
                self.attempt.store.stop(self.id, reason)  # In case this node dies in the grace.
            if nursery is not None or life.phase is Phase.WINDING_DOWN:
                self.start_ladder(self.options.grace)
            self.signal.fire(reason)  # First, so that a listener can still raise a shield.
            if self.options.stop_mode is StopMode.CANCEL:
                self.cancel()
            if self.state is not before:
                self.supervisor.changed(self)
                self.supervisor.announce(self, EventKind.STOPPING)
            if before is not State.REGISTERING and not life.admitted:
                self.supervisor.withdraw(self)
            self.stop_children(reason)
        if force and self.ladder is not None:
            self.ladder.force()

    def stop_children(self, reason: Reason | None) -> None:
        self.children.stop(reason, force=self._overdue.stopped)

    def start_ladder(self, grace: float) -> None:
        if self.ladder is None:
            self.ladder = Ladder(self, self.loop, grace)

    def dismiss_ladder(self) -> None:
        if self.ladder is not None:
            self.ladder.dismiss()
            self.ladder = None

    # What its ladder calls

    @property
    def sheltered(self) -> bool:
        return bool(self.steps)

    def cancel(self) -> None:
        if self.nursery is not None:
            self.nursery.cancel_scope.cancel()
        # Cancelling the tasks that a finished body has left does not cut the turn.
        if self.life.stopped_first or self.life.phase is Phase.RUNNING:
            self.mark_cut()

    def mark_cut(self) -> None:
        if self.cut.fired is None:
            self.cut.fire(self.signal.reason or Reason.STOPPED)
            self.attachments.cut()

    def mark_overdue(self) -> None:
        if self.life.phase < Phase.FINALIZING and not self._overdue.stopped:
            self._overdue.fire(self.signal.reason or Reason.STOPPED)
            self.stop_children(self.signal.reason)

    def abandon(self) -> None:
        """Report that work goes on, unless the turn waits for children that still have time."""
        if not (self.life.abandoned or self.children.winding_down):
            self.life.abandon()
            self.supervisor.changed(self)
            self.supervisor.announce(self, EventKind.ABANDONED)
            LOGGER.warning("turn %s is abandoned: its work goes on past its time", self.id)
            self.changes.notify()
            self._nudge_parent()

    # Its rules as a region

    @property
    def overdue(self) -> Latch:
        return self._overdue

    @property
    def cut(self) -> Latch:
        return self._cut

    @property
    def grace(self) -> float:
        return self.options.grace if self.ladder is None else self.ladder.grace

    @property
    def deadline(self) -> float:
        return self.signal.deadline

    @property
    def call_app(self) -> AppCaller:
        return self.node.call_app

    @property
    def refusing(self) -> bool:
        return self.signal.stopped or self.life.phase is Phase.WINDING_DOWN

    def check(self) -> None:
        # A stop that came too late to cut the turn refuses nothing to the tasks that outlive it.
        reason = None if self.life.sealed else self.signal.reason
        if (reason := reason or self._cut.fired) is not None:
            raise Stopped(reason)

    def hold(self, step: Protection) -> None:
        self.steps[step] = None
        if self.life.phase >= Phase.WINDING_DOWN and not self.life.sealed:
            step.start_limit()

    def release(self, step: Protection) -> None:
        del self.steps[step]
        if self.life.sealed:
            return  # It was in a bare asyncio task, or in a thread that trio let go of.
        self.changes.notify()
        if self.signal.stopped or step.limit.stopped:
            self.stop_children(self.signal.reason)
        if self.life.phase is Phase.FINALIZING and not step.closed and self.ladder is None:
            self.start_ladder(0.0)  # A deferred function has run out of time.
        elif self.ladder is not None and not self.steps:
            self.ladder.restart()

    def note_task(self, task: asyncio.Task[Any] | trio.lowlevel.Task) -> None:
        if not self.life.sealed:
            self.leftovers.add(BornTask(task))

    def note_thread(self, done: concurrent.futures.Future[Any]) -> None:
        if not self.life.sealed:
            show = functools.partial(show_executor_job, done)
            thread = Attachment(None, self, asyncio_task(), survives_cut=True, show=show)
            self.attachments.add(thread)
            done.add_done_callback(lambda _: self.loop.post(self.attachments.remove, thread))
