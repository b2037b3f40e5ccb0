"""From a request to a running task: registration, keys, and then the lane."""

from __future__ import annotations

import contextvars
import copy
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Final

from trio.lowlevel import enable_ki_protection

from .._core.lifecycle import Move, State
from .._core.options import DEFAULTS, IfBusy, Options, check_async
from .._core.refusals import NodeClosing, OverBudget, Refused
from .._core.region import OUTSIDE, Region, current_region
from .._core.run import Run
from .._core.task import run_turn_task
from .lanes import Gate, SharedGate

if TYPE_CHECKING:
    from .runner import Runner

MAX_WAITING: Final = 1_000_000  # Turns of one node, in all its queues.
MAX_GENERATIONS: Final = 64
WRITE_ALLOWANCE: Final = 1.0

# Python 3.11 is slow to get a member from its enumeration, and every turn needs these.
_PREPARED, _QUEUED, _GO_AHEAD, _ADMIT = State.PREPARED, State.QUEUED, Move.GO_AHEAD, Move.ADMIT


class Admission:
    """A turn waits for its keys first, so that it holds no slot while it does."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.gates: dict[str, Gate] = {}
        self.admitted = 0

    def check(self, fn: object, given: Mapping[str, Any]) -> Options:
        check_async(fn)
        if not given:
            return DEFAULTS
        options = Options(given)
        if options.lane is not None and options.lane not in self.gates:
            known = ", ".join(map(repr, self.gates)) or "none"
            raise ValueError(
                f"unknown lane {options.lane!r}: declare it in open_node(lanes=...). "
                f"This node's lanes: {known}"
            )
        return options

    @enable_ki_protection
    async def register(
        self, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...], options: Options, go: bool
    ) -> Run:
        """Register a turn, and with ``go`` give it the go-ahead. No checkpoint follows that.

        The caller must checkpoint first, and then holds the turn before its body runs.
        """
        runner = self._runner
        region = current_region()
        if region is not OUTSIDE:
            region.check()
        elder = None if region is OUTSIDE or options.detach else self.elder_in(region)
        if runner.closing and (elder is None or elder.host is not runner):
            raise NodeClosing
        if runner.needs_owners and options.owner is None and elder is None:
            raise OverBudget(None)
        if len(runner.live) - self.admitted >= MAX_WAITING:
            raise Refused(f"{MAX_WAITING} turns already wait on this node")

        if elder is not None and options.owner is None and elder.options.owner is not None:
            options = copy.copy(options)
            options.owner = elder.options.owner
        run = Run(runner, runner.ids.new(options.owner), fn, args, options)
        run.context = contextvars.copy_context()
        take_slot, eager = False, go
        if options.lane is not None:
            take_slot = self.gates[options.lane].enrol(run, elder, self._displaced_in_lane)
        runner.live[run.id] = run
        if elder is not None:
            elder.adopt(run, region)
        elif options.lane is not None and runner.shared is not None:
            eager = eager and self.gates[options.lane].admits_at_once
        try:
            if await runner.store.register(
                run, wait=elder is None, eager=eager, take_slot=take_slot
            ):
                run.has_keys = True
        except BaseException:
            self.leave(run)
            run.not_registered()
            runner.forget(run)
            raise
        run.registered()
        if go:
            self.go_ahead(run)
        return run

    def _displaced_in_lane(self, run: Run) -> int:
        options, runner = run.options, self._runner
        if options.if_busy is not IfBusy.REPLACE or not options.keys:
            return 0
        ahead = filter(None, map(runner.live.get, runner.store.local_turns(options.keys[0])))
        return sum(other.options.lane == options.lane for other in ahead)

    def elder_in(self, region: Region) -> Run | None:
        """Return the turn whose child a turn started in ``region`` is."""
        root = region.root
        if not isinstance(root, Run) or root.task is None:
            return None
        if root.loop.thread != self._runner.loop.thread:
            return None
        if sum(1 for _ in root.lineage()) >= MAX_GENERATIONS:
            raise RecursionError(f"child turns can nest at most {MAX_GENERATIONS} deep")
        return root

    @enable_ki_protection
    def go_ahead(self, run: Run) -> None:
        if run.state is not _PREPARED:
            return  # It has been stopped.
        run.move(_GO_AHEAD)
        if run.has_keys:
            self._request_slot(run)
        elif run.options.if_busy is IfBusy.REPLACE:
            self._runner.store.displace(run)
        if not run.admitted and run.signal._fired is None:
            self._runner.store.note(run)
            self._limit_wait(run)

    def _limit_wait(self, run: Run) -> None:
        now, gate = run.loop.now(), self.gates.get(run.options.lane or "")
        limit = now + run.options.queue_timeout
        if not (run.has_keys and isinstance(gate, SharedGate) and limit < now + WRITE_ALLOWANCE):
            return run.stop_at(limit)

        def answered() -> None:
            if run.state is _QUEUED and not run.admitted:
                run.stop_at(limit)

        # Only the store knows whether a slot is free, and asking it is not yet queueing.
        run.stop_at(now + WRITE_ALLOWANCE)
        gate.store.after_writing(answered)

    def keys_granted(self, run: Run) -> None:
        if not run.has_keys:
            run.has_keys = True
            if run.state is _QUEUED:
                self._request_slot(run)

    def _request_slot(self, run: Run) -> None:
        if run.options.lane is None:
            self.admit(run)
        else:
            self.gates[run.options.lane].request(run)

    def admit(self, run: Run) -> None:
        run.admitted = True
        self.admitted += 1
        self._runner.store.begin(run, self._begin)
        if run.state is _QUEUED:  # For a write, which even queue_timeout=0 allows.
            limit = run.registered_at + run.options.queue_timeout
            run.stop_at(max(limit, run.loop.now() + WRITE_ALLOWANCE))

    def _begin(self, run: Run) -> None:
        if run.state is _QUEUED:
            run.move(_ADMIT)
            if run.timer is not None:
                run.stop_at(math.inf)
            self._spawn(run)

    def withdraw(self, run: Run) -> None:
        if run.options.lane is not None:
            self.gates[run.options.lane].withdraw(run)
        self._spawn(run)

    def _spawn(self, run: Run) -> None:
        context, run.context = run.context, None
        assert context is not None
        start_soon: Callable[..., None] = self._runner.tasks.start_soon
        context.run(start_soon, run_turn_task, run, name=run.id)

    def leave(self, run: Run) -> None:
        self.admitted -= run.admitted
        if run.options.lane is not None:
            self.gates[run.options.lane].leave(run)
