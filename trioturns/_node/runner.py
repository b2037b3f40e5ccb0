"""The turns of one node: the table of live ones, and what they and the store call on."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, Final

import attrs
import trio

from .._core.calls import Call
from .._core.crashes import LOGGER, describe
from .._core.ending import Ending
from .._core.instruments import CallEnd, CallStart, Instrument, TurnStart, observe
from .._core.lifecycle import EventKind, Reason, State, Status
from .._core.loop import Changes, Loop, Timer
from .._core.money import Budget, Pricer, optional_money
from .._core.run import Run
from .._core.task import call_on_end
from .._store.protocol import SharedStore, Store, TurnInfo
from .admission import Admission
from .events import EventBus, TurnEvent
from .ids import TurnIds
from .lanes import SharedGate
from .recent import RecentTurns

#: A request is not squeezed below this to fit a budget.
LEAST_OUTPUT: Final = 64
_NOTED: Final = frozenset({EventKind.STOPPING, EventKind.ABANDONED})


class Runner:
    """The `Host` of the node's turns, and the `Client` of its store."""

    store: Store
    #: The same store, if other nodes can see it.
    shared: SharedStore | None = None
    #: A shielded nursery. Nothing but a stop cancels a turn.
    tasks: trio.Nursery
    interrupt: Callable[[BaseException], None]

    def __init__(
        self,
        name: str,
        ids: TurnIds,
        on_end: Callable[[Ending[Any]], object] | None,
        pricer: Pricer,
        budget: Budget | None,
        instrument: Instrument | None,
    ) -> None:
        self.name = name
        self.ids = ids
        self.on_end = on_end
        self.instrument = instrument
        self.loop = Loop()
        self.bus = EventBus()
        self.recent = RecentTurns(self.loop)
        self.admission = Admission(self)
        self.live: dict[str, Run] = {}
        self.held: set[Run] = set()
        self.endings = dict.fromkeys(Status, 0)
        self.escalated = self.abandoned = 0
        self.closing = self.closed = False
        #: Asks a node that is thought dead how its turn really ended.
        self.second_opinion: Callable[[str], Awaitable[Status | None]] | None = None
        self.lost_at = math.inf
        self.needs_owners = budget is not None
        self._needs_prices = budget is not None and budget.limits_cost
        self.limits_output = self._needs_prices or (
            budget is not None and budget.tokens_per_day is not None
        )
        self._pricer = pricer
        self._observed_calls: dict[str, Callable[[CallEnd], None]] = {}
        self._lease_timer: Timer | None = None
        self._recovering: set[str] = set()
        self._emptied = Changes()

    def describe(self, run: Run) -> TurnInfo:
        options = run.options
        return TurnInfo(
            id=run.id,
            node=self.name,
            state=run.state,
            age=self.loop.now() - run.registered_at,
            keys=options.keys,
            owner=options.owner,
            lane=options.lane,
            tags=options.tags,
        )

    def turns(self, key: str | None, owner: str | None) -> list[TurnInfo]:
        ids = self.live if key is None else self.store.local_turns(key)
        runs = filter(None, map(self.live.get, ids))
        return [
            self.describe(run)
            for run in runs
            if run.state is not State.REGISTERING and owner in (None, run.options.owner)
        ]

    def stop_all(self, reason: Reason, *, force: bool = False) -> None:
        """Stop every turn. Children hear it from their parents, whose steps shelter them."""
        for run in list(self.live.values()):
            if run.elder is None or run.elder.host is not self:
                run.stop(reason, force=force)

    def forget(self, run: Run) -> None:
        del self.live[run.id]
        if not self.live:
            self._emptied.notify()

    async def wait_until_empty(self) -> None:
        await self._emptied.until(lambda: not self.live and not self._recovering)

    # What turns call

    def announce(self, run: Run, kind: EventKind) -> None:
        if kind in _NOTED:
            if kind is EventKind.ABANDONED:
                self.held.add(run)
                self.abandoned += not run.books().abandoned
            self.store.note(run)
        if self.bus.subscribers or self.bus.forward:
            event = TurnEvent(
                kind=kind,
                turn_id=run.id,
                node=self.name,
                keys=run.options.keys,
                reason=run.signal.reason if kind is EventKind.STOPPING else None,
                status=None if run.ending is None else run.ending.status,
            )
            self.bus.publish(event)

    def no_longer_abandoned(self, run: Run) -> None:
        self.held.remove(run)
        self.store.note(run)

    def withdraw(self, run: Run) -> None:
        self.admission.withdraw(run)

    def release(self, run: Run, ending: Ending[Any]) -> None:
        self.store.release(ending, self._released)

    def _released(self, ending: Ending[Any]) -> None:
        run = self.live[ending.turn_id]
        self.admission.leave(run)
        self.endings[ending.status] += 1
        self.escalated += ending.escalated
        self.recent.add(ending)
        self.forget(run)
        run.end(ending)

    def back_off(self, run: Run, seconds: float) -> None:
        for turn in run.lineage():
            if turn.options.lane is not None and turn.host is self:
                return self.admission.gates[turn.options.lane].back_off(seconds)

    def note_commit(self, run: Run) -> None:
        self.store.note(run, committed=True)

    async def fence(self, run: Run) -> int | None:
        lost = run.id not in self.live or run.stop_reason() is Reason.LOST
        return None if lost else await self.store.fence(run)

    async def open_call(
        self, owner: str | None, call: Call, flexible: bool, provider: str | None
    ) -> Call | None:
        row = self._priced(call)
        if row.cost is None and self._needs_prices:
            LOGGER.error("model %r has no price, so a budget can't allow it", row.model)
            return None
        while not await self.store.open_call(row, owner):
            if not flexible or row.output_tokens <= LEAST_OUTPUT:
                return None
            row = self._priced(attrs.evolve(row, output_tokens=row.output_tokens // 2))
        if self.instrument is not None:
            self._observed_calls[row.id] = observe(self.instrument.call, CallStart(row, provider))
        return row

    def settle_call(self, owner: str | None, call: Call, sent: bool, error: str | None) -> Call:
        row = self._priced(call)
        self.store.settle_call(row, owner, sent)
        if self.instrument is not None:
            self._observed_calls.pop(row.id)(CallEnd(row, error))
        return row

    def _priced(self, call: Call) -> Call:
        try:
            return attrs.evolve(call, cost=optional_money(self._pricer(call)))
        except Exception as error:  # What was reserved, if anything, then stands.
            LOGGER.error("the prices function raised %s", describe(error))
            return call

    # What the store calls

    def keys_granted(self, turn_id: str) -> None:
        if (run := self.live.get(turn_id)) is not None:
            self.admission.keys_granted(run)

    def slot_granted(self, turn_id: str) -> None:
        if (run := self.live.get(turn_id)) is not None and run.options.lane is not None:
            self.admission.gates[run.options.lane].grant(run)

    def stop_requested(self, turn_id: str, reason: Reason, force: bool) -> None:
        if (run := self.live.get(turn_id)) is not None:
            run.stop(reason, force=force)
            if run.state is State.FINALIZING:  # Too late, but whoever asked should know why.
                self.store.note(run)

    def lane_resized(self, lane: str, limit: int) -> None:
        if isinstance(gate := self.admission.gates.get(lane), SharedGate):
            gate.limit = limit
            gate.changes.notify()

    def lease_renewed(self, lost_at: float) -> None:
        if self.loop.now() >= self.lost_at:
            self.lease_lost()  # The timer is late, as after a pause.
        self.lost_at = lost_at
        self.loop.cancel(self._lease_timer)
        self._lease_timer = self.loop.call_at(lost_at, self.lease_lost)

    def lease_lost(self) -> None:
        runs = [run for run in self.live.values() if run.state is not State.REGISTERING]
        if any(not run.signal.stopped for run in runs):
            LOGGER.warning("node %s could not renew its lease: stopping its turns", self.name)
        for run in runs:
            if run.elder is None or run.elder.host is not self:
                run.stop(Reason.LOST)

    def recover(self, ending: Ending[Any]) -> None:
        if not (self.closed or ending.turn_id in self._recovering or ending.turn_id in self.live):
            self._recovering.add(ending.turn_id)
            self.tasks.start_soon(self._recover, ending)

    async def _recover(self, ending: Ending[Any]) -> None:
        status = None if self.second_opinion is None else await self.second_opinion(ending.turn_id)
        if status is not None:  # Its node has only lost the store, and has run on_end itself.
            return self.store.release(attrs.evolve(ending, status=status), self._forget_recovery)
        if self.instrument is not None:
            observe(self.instrument.turn, TurnStart(ending.turn_id, self.name, 0.0))(ending)
        if self.on_end is not None:
            await call_on_end(self, ending, None)
        self.store.release(ending, self._recovered)

    def _forget_recovery(self, ending: Ending[Any]) -> None:
        self._recovering.remove(ending.turn_id)
        self._emptied.notify()

    def _recovered(self, ending: Ending[Any]) -> None:
        self._forget_recovery(ending)
        self.endings[ending.status] += 1
        event = TurnEvent(
            kind=EventKind.FINISHED,
            turn_id=ending.turn_id,
            node=self.name,
            keys=ending.keys,
            status=ending.status,
        )
        self.bus.publish(event)
