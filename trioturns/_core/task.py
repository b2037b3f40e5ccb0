"""The one task of a turn: its body, its finalizers, and ``on_end``."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from typing import Any, Final

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from .crashes import LOGGER, describe, leaves, without
from .ending import Ending, TurnEnded
from .hook import Hook
from .instruments import Instrument, TurnStart, observe
from .ladder import Ladder
from .ledger import Ledger
from .lifecycle import NOTICES, BodyEnd, EventKind, Reason, State, status_of
from .run import BodyOver, Host, Run
from .signal import REGION, Stopped
from .steps import finalizer

ON_END_TIMEOUT: Final = 30.0

INTERRUPTS: Final = (KeyboardInterrupt, SystemExit)
_STOPS: Final = (trio.Cancelled, Stopped, *INTERRUPTS)
# Python 3.11 is slow to get a member from its enumeration, and every turn needs these.
_NEVER_BEGAN, _RETURNED = BodyEnd.NEVER_BEGAN, BodyEnd.RETURNED
_STARTED = EventKind.STARTED


@disable_ki_protection
async def _call_body(fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...]) -> Any:
    return await fn(*args)


@disable_ki_protection
async def call_either(fn: Callable[..., object], *args: object) -> object:
    """Call a function of the application's that may be sync or async."""
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result


@enable_ki_protection
async def run_turn_task(run: Run) -> None:
    """Take a turn from its admission, or its withdrawal, to its release.

    The node spawns this in a shielded nursery, so the only cancellation in here is that
    of the turn's own nursery, and nothing that the application raises gets out.
    """
    try:
        REGION.set(run)
        run.task = trio.lowlevel.current_task()
        observed = None if run.host.instrument is None else _observe(run, run.host.instrument)
        end, reason, value, error = _NEVER_BEGAN, _reason_so_far(run), None, None
        if reason is None:
            _begin(run)
            from_tasks = None
            try:
                async with trio.open_nursery() as run.nursery:
                    try:
                        value = await _call_body(run.fn, run.args)  # type: ignore[arg-type]
                        end = _RETURNED
                    except BaseException as raised:
                        end, error = BodyEnd.CUT, raised
                        _heed(run, raised)
                    reason = _wind_down(run, failed=error is not None)
            except BaseException as raised:  # From its tasks, or of a scope that it left open.
                from_tasks = raised
            if error is not None or from_tasks is not None:
                end, reason, error = _judge(run, end, reason, error, from_tasks)

        if run.ledger is not None and run.ledger.children:
            await _see_children_out(run, run.ledger, crashed=end is BodyEnd.CRASHED)
        _work_over(run)
        if run.ledger is not None:
            await _run_deferred(run, run.ledger)
        run.task = None
        ending = _ending(run, end, reason, value, error)
        if run.host.on_end is not None:
            await call_on_end(run.host, ending, run)
        if observed is not None:
            observed(ending)
    except BaseException:
        run.host.forget(run)  # The node is crashing, and must not wait for this turn first.
        raise
    run.host.release(run, ending)


def _observe(run: Run, instrument: Instrument) -> Callable[[Ending[Any]], None]:
    waited = run.host.loop.now() - run.registered_at
    return observe(instrument.turn, TurnStart(run.id, run.host.name, waited))


def _reason_so_far(run: Run) -> Reason | None:
    if (reason := run.stop_reason()) is not None:
        run.stop(reason)  # The clock may show one whose timer is late.
    return reason


def _begin(run: Run) -> None:
    now = run.host.loop.now
    deadline = now() + run.options.timeout
    run.signal._expire_at(deadline, now)
    run.stop_at(deadline)
    run.host.announce(run, _STARTED)


def _heed(run: Run, error: BaseException) -> None:
    """Act on the exceptions that are requests to stop rather than crashes."""
    for leaf in leaves(error):
        if isinstance(leaf, INTERRUPTS):
            run.stop(Reason.SHUTDOWN)
            run.host.interrupt(leaf)
        elif isinstance(leaf, Stopped) and not isinstance(leaf, BodyOver):
            run.stop(leaf.reason)  # It may come from a signal that isn't the turn's.


def _wind_down(run: Run, *, failed: bool) -> Reason | None:
    """The body is over: cancel its tasks, and return the reason that came before that."""
    assert run.nursery is not None
    reason = _reason_so_far(run)
    run.body_over = True
    if failed and run.ledger is not None:
        run.ledger.stop_children(reason or Reason.STOPPED)
    if run.nursery.child_tasks:
        run.cancel()
        if run.ladder is None:
            run.ladder = Ladder(run, run.options.grace)
        for step in () if run.ledger is None else list(run.ledger.steps):
            step.start_limit()
    return reason


def _judge(
    run: Run,
    end: BodyEnd,
    reason: Reason | None,
    from_body: BaseException | None,
    from_tasks: BaseException | None,
) -> tuple[BodyEnd, Reason | None, BaseException | None]:
    """Separate what the stop caused from what the turn did wrong."""
    raised = [] if from_body is None else [from_body]
    if from_tasks is not None:
        _heed(run, from_tasks)
        raised += getattr(from_tasks, "exceptions", [from_tasks])
    # A stopped turn's children end without a value, which is no fault of its own.
    expected = _STOPS if reason is None else (*_STOPS, TurnEnded)
    crashes = [rest for error in raised if (rest := without(error, expected)) is not None]
    if not crashes:
        if end is BodyEnd.CUT and reason is None:
            run.stop(Reason.STOPPED)  # By one of its tasks, or through its nursery's scope.
            reason = run.signal.reason
        return end, reason, None
    crash = crashes[0] if len(crashes) == 1 else BaseExceptionGroup("a turn crashed", crashes)
    LOGGER.error("turn %s crashed: %s", run.id, describe(crash))
    if run.ledger is not None:
        run.ledger.stop_children(reason or Reason.STOPPED)
    task_crashed_first = run.too_late_to_cut and from_tasks is not None
    return BodyEnd.CRASHED, None if task_crashed_first else reason, crash


async def _see_children_out(run: Run, ledger: Ledger, *, crashed: bool) -> None:
    timer = None
    if not run.signal.stopped:
        run.dismiss_ladder()
        if crashed:
            force = functools.partial(ledger.stop_children, Reason.STOPPED, force=True)
            timer = run.loop.call_later(run.options.grace, force)
    await ledger.wait_for_children()
    run.loop.cancel(timer)


def _work_over(run: Run) -> None:
    if run.signal._fired is None:
        run.signal._clock = None  # The deadline no longer applies.
        run.stop_at(math.inf)
    if run.ladder is not None:
        run.dismiss_ladder()
    run.finalize()
    run.fn, run.args, run.nursery = None, (), None


async def _run_deferred(run: Run, ledger: Ledger) -> None:
    for signal, key in ledger.links:
        signal._forget(key)
    while ledger.deferred:
        _, (fn, args) = ledger.deferred.popitem()
        try:
            with finalizer():
                await call_either(fn, *args)
                await ledger.wait_for_children()
        except BaseException as error:  # finalizer() has put it on record.
            _pass_on_interrupts(run.host, error)
            ledger.stop_children(Reason.STOPPED)
        await ledger.wait_for_children()
        run.dismiss_ladder()
        if run.state is State.ABANDONED:
            run.finalize()
    for call_id in list(ledger.unsettled):  # As of a worker that was killed.
        run.settle_call(ledger.calls[call_id], True, None)


def _pass_on_interrupts(host: Host, error: BaseException) -> None:
    for leaf in leaves(error):
        if isinstance(leaf, INTERRUPTS):
            host.interrupt(leaf)


def _ending(
    run: Run, end: BodyEnd, reason: Reason | None, value: object, error: BaseException | None
) -> Ending[Any]:
    options, ledger = run.options, run.ledger
    committed = ledger is not None and ledger.committed
    status = status_of(end, reason, committed)
    notice = NOTICES.get((status, committed))
    if ledger is None and error is None:  # The usual case.
        return Ending(
            run.id, status, notice, options.keys, options.owner, options.tags, reason, value=value
        )
    ledger = run.books()
    return Ending(
        *(run.id, status, notice, options.keys, options.owner, options.tags, reason),
        committed=committed,
        escalated=ledger.escalated,
        abandoned=ledger.abandoned,
        crash=None if error is None else describe(error),
        finalizer_failures=tuple(ledger.finalizer_failures),
        calls=tuple(ledger.calls.values()),
        partial=tuple(ledger.mailbox.emitted),
        unread=tuple(ledger.mailbox.take()),
        value=value,
        error=error,
    )


@enable_ki_protection
async def call_on_end(host: Host, ending: Ending[Any], run: Run | None) -> None:
    """Call the application's hook outside every turn. Its failure is logged, no more."""
    assert host.on_end is not None
    hook = Hook(host, ending, run)
    REGION.set(hook)
    timer = host.loop.call_later(ON_END_TIMEOUT, hook.time_up)
    try:
        with trio.CancelScope() as scope, hook.overdue.on_stop(scope.cancel):
            await call_either(host.on_end, ending)
    except BaseException as error:
        _pass_on_interrupts(host, error)
        expected = _STOPS if hook.overdue.stopped else (trio.Cancelled, *INTERRUPTS)
        if (crash := without(error, expected)) is not None:
            LOGGER.error("on_end of turn %s raised %s", ending.turn_id, describe(crash))
    host.loop.cancel(timer)
    if hook.overdue.stopped:
        LOGGER.error("on_end of turn %s ran out of time", ending.turn_id)
