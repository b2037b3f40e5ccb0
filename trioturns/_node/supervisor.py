"""Taking a registered turn through its queues, giving it a task, and releasing it.

A turn waits for its keys first, and then for a slot, so that it holds no slot while it waits for
keys. It has no task until it has both, or is stopped. Its place in each queue is taken at once, in
sync code, since trio runs the tasks that are ready in no fixed order.

`_serve` is the whole of a turn's task, from top to bottom.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .._core.attempts import OUTLASTED
from .._core.ending import Ending
from .._core.lifecycle import BodyEnd, EventKind, Phase, Reason, Status
from .._core.loop import Loop
from .._core.run import Run
from .._core.task import perform, unfinished
from .._core.turn_options import IfBusy
from .._store.protocol import SharedStore, Store
from .events import EventBus, TurnEvent
from .lanes import Lane, open_gate
from .roster import Roster

#: Asking the store is not yet queueing, so even ``queue_timeout=0`` allows this long for it.
WRITE_ALLOWANCE: Final = 1.0


@attrs.define
class Work:
    """What a turn is to run, and the context of the code that started it."""

    fn: Callable[..., Awaitable[Any]]
    args: tuple[Any, ...]
    context: contextvars.Context


@attrs.define
class _Wait:
    """What is kept for a ``waiting`` turn until it has a slot again."""

    #: What was left of its ``timeout``.
    time_left: float
    then: Callable[[], object]


class TurnSupervisor:
    """The `Supervisor` of all the node's turns."""

    def __init__(
        self,
        *,
        loop: Loop,
        roster: Roster,
        store: Store,
        shared: SharedStore | None,
        bus: EventBus,
        lanes: Mapping[str, Lane],
        tasks: trio.Nursery,
    ) -> None:
        self.gates = {
            name: open_gate(name, lane, loop, self._admit, shared) for name, lane in lanes.items()
        }
        self._roster = roster
        self._store = store
        self._shared = shared
        self._bus = bus
        #: A shielded nursery. Nothing but a stop cancels a turn.
        self._tasks = tasks
        #: The work of each turn that has no task yet.
        self._unspawned: dict[Run, Work] = {}
        #: When each turn's ``queue_timeout`` ends, while the store is asked for its slot.
        self._asking: dict[Run, float] = {}
        self._waits: dict[Run, _Wait] = {}

    # From the go-ahead to the task

    def registered(self, run: Run, work: Work, *, has_keys: bool) -> None:
        """Take a turn that the store now has, and act on a stop that came meanwhile."""
        self._unspawned[run] = work
        run.life.enter(Phase.PREPARED)
        if has_keys:
            run.life.receive_keys()
        if run.life.reason is not None:
            self.changed(run)
            self.announce(run, EventKind.STOPPING)
            self.withdraw(run)
        for signal in run.options.stop_on:
            run.follow(signal)

    @enable_ki_protection
    def go_ahead(self, run: Run) -> None:
        """Admit a prepared turn now, or else leave it queued, with a limit on its wait."""
        life = run.life
        if life.reason is not None:
            return
        life.enter(Phase.QUEUED)
        if (attempt := run.attempt) is not None:
            life.make_resumable(OUTLASTED, ran_before=attempt.number > 1)
            if attempt.prepared:
                attempt.store.clear_verdict(run.id)
            if self._roster.draining:
                if run.options.if_busy is IfBusy.REPLACE and not life.has_keys:
                    self._store.displace(run)
                return self._roster.hand_over_if_idle(run)
        if life.has_keys and self._takes_slot(run):
            return self._admit(run)
        if not life.has_keys and run.options.if_busy is IfBusy.REPLACE:
            self._store.displace(run)
        if life.reason is None and not life.admitted:
            run.story.mark(run.state)
            self._store.note(run)
            limit = run.loop.now() + run.options.queue_timeout
            gate = self.gates.get(run.options.lane or "")
            if life.has_keys and gate is not None and gate.shared:
                self._asking[run], limit = limit, max(limit, run.loop.now() + WRITE_ALLOWANCE)
            run.stop_at(limit)

    def keys_granted(self, run: Run) -> None:
        waiting = not run.life.has_keys and run.life.phase is Phase.QUEUED
        run.life.receive_keys()
        if waiting and run.life.reason is None and self._takes_slot(run):
            self._admit(run)

    def slot_answered(self, run: Run) -> None:
        """The store has replied to a request for a slot, so `WRITE_ALLOWANCE` is over."""
        if (limit := self._asking.pop(run, None)) is not None:
            run.stop_at(limit)

    def _takes_slot(self, run: Run) -> bool:
        """Take a slot now, or else a place in the lane's queue."""
        return run.options.lane is None or self.gates[run.options.lane].request(run)

    def _admit(self, run: Run) -> None:
        """Act on a turn's getting its slot: for the first time, or again after ``waiting``."""
        if run.life.admitted:
            return self._go_on(run)
        run.life.admit()
        self._roster.admitted += 1
        if self._shared is None or self._shared.has_begun(run):
            self._begin(run)
        else:
            limit = run.registered_at + run.options.queue_timeout
            run.stop_at(max(limit, run.loop.now() + WRITE_ALLOWANCE))
        self._spawn(run)

    def _begin(self, run: Run) -> None:
        run.life.enter(Phase.RUNNING)
        run.lift_limit()

    def withdraw(self, run: Run) -> None:
        if run.options.lane is not None:
            self.gates[run.options.lane].withdraw(run)
        self._spawn(run)

    def _spawn(self, run: Run) -> None:
        self._asking.pop(run, None)
        work = self._unspawned.pop(run)
        start_soon: Callable[..., None] = self._tasks.start_soon
        work.context.run(start_soon, self._serve, run, work.fn, work.args, name=run.id)

    @enable_ki_protection
    async def _serve(
        self, run: Run, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]
    ) -> None:
        try:
            if self._shared is not None and run.life.phase is Phase.QUEUED:
                with trio.CancelScope() as recording, run.signal.on_stop(recording.cancel):
                    if run.life.reason is None:
                        await self._shared.begin(run)
                if run.life.reason is None:
                    self._begin(run)
            ending = await perform(run, fn, args)
            if ending.status is Status.HANDED_OVER:
                return await self._hand_over(run, ending)
            await self._store.release(run.story.finish(ending))
        except Exception as error:  # Of our own code. The other turns get an orderly close.
            error.__suppress_context__ = True  # What it was handling may be content.
            run.node.interrupt(ExceptionGroup("the node has crashed", [error]))
            return self._lose(run)
        except BaseException:
            self._lose(run)
            raise
        self.leave(run)
        self._roster.count(ending)
        self._roster.recent.add(ending, run.output, gone=run.gone)
        run.end(ending)
        self.announce(run, EventKind.FINISHED)

    def _lose(self, run: Run) -> None:
        """The node is crashing, and neither it nor anybody else must wait for this turn."""
        run.life.lose()
        run.dismiss_ladder()
        self.leave(run)
        run.end(unfinished(run.id, Status.LOST, run.options))

    async def _hand_over(self, run: Run, ending: Ending[Any]) -> None:
        """End this attempt. Only its waiters here are told: the turn itself goes on elsewhere."""
        assert self._shared is not None
        assert run.attempt is not None
        began = run.life.body_end is not BodyEnd.NEVER_BEGAN
        died = run.life.reason is Reason.LOST or run.attempt.exited
        await self._shared.hand_over(run, began=began, died=died)
        self.leave(run)
        self._roster.count(ending)
        run.end(ending)

    def leave(self, run: Run) -> None:
        self._roster.forget(run.id)
        self._waits.pop(run, None)
        if run.options.lane is not None:
            self.gates[run.options.lane].leave(run)

    # Waiting for a person

    def begin_wait(self, run: Run, then: Callable[[], object]) -> None:
        """Stop the turn's deadline, and lend its slot out. Call ``then`` when it goes on."""
        self._waits[run] = _Wait(run.deadline - run.loop.now(), then)
        run.life.begin_wait()
        run.signal.expire_at(math.inf, run.loop.now)
        run.lift_limit()
        if run.options.lane is not None:
            self.gates[run.options.lane].step_away(run)
        self.changed(run)
        if self._roster.draining:
            self._roster.hand_over_if_idle(run)

    def end_wait(self, run: Run) -> None:
        """Have a turn go on as soon as it has a slot. A stopped one takes a slot when it can."""
        if (wait := self._waits.get(run)) is not None:
            if not run.life.waiting:  # Its cleanup may save what is left of its deadline.
                run.signal.expire_at(run.loop.now() + wait.time_left, None)
            if run.options.lane is None or self.gates[run.options.lane].come_back(run):
                self._go_on(run)

    def _go_on(self, run: Run) -> None:
        wait = self._waits.pop(run)
        if run.life.waiting:
            run.life.end_wait()
            run.signal.expire_at(run.loop.now() + wait.time_left, run.loop.now)
            run.stop_at(run.deadline)
            self.changed(run)
            run.changes.notify()
            wait.then()

    # What a turn calls

    def changed(self, run: Run) -> None:
        run.story.mark(run.state)
        self._roster.note_state(run)
        self._store.note(run)

    def announce(self, run: Run, kind: EventKind) -> None:
        if self._bus.wanted:
            event = TurnEvent(
                kind=kind,
                turn_id=run.id,
                node=run.node.name,
                keys=run.options.keys,
                reason=run.life.reason if kind is EventKind.STOPPING else None,
                status=None if run.ending is None else run.ending.status,
            )
            self._bus.publish(event)

    def back_off(self, run: Run, seconds: float) -> None:
        for turn in run.lineage():
            if turn.options.lane is not None and turn.supervisor is self:
                return self.gates[turn.options.lane].back_off(seconds)

    def note_commit(self, run: Run) -> None:
        self._store.note(run, committed=True)

    async def fence(self, run: Run) -> int | None:
        return None if run.signal.reason is Reason.LOST else await self._store.fence(run)
