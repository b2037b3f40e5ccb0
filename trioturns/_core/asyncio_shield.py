"""Shielding any asyncio task in a protected step, as a cancel scope does on trio.

asyncio has no shield for a block. But everything that cancels a task calls its ``cancel`` method,
so while a task is in a step, `_Guard` stands in for that method on the instance. Code may also
have kept the bound method from earlier, as in ``call_later(5, task.cancel)``. So a task that is
born in a turn gets a `_Cancel` in that method's place, which looks for a guard each time. It gets
that before ``create_task`` returns, which for an eager task is after its first lines have run.

A step must keep out the cancels from outside it, and let in its own, such as httpx's timeouts.
asyncio does not say where a cancel comes from. But a timer or a done callback runs in the context
that set it up, and a context variable there names the steps that were open. So each cancel has a
*depth*: how many of the task's open steps its source is inside. It is held back while a deeper step
has its shield up, and is sent when that step ends.

anyio's scopes need none of this. A step also enters a shielded anyio scope, so those around it
send nothing, and what still comes from anyio is from inside.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import anyio
import attrs

from .crashes import LOGGER, describe, without
from .latch import Stopped
from .step import Step

#: The pause between the cancels of an overdue step. With none, a task that has to wait
#: all the same, as for the children of its `asyncio.TaskGroup`, would spin.
CUT_INTERVAL: Final = 0.1

#: The message of a cancel that a task has sent itself in a step. From Python 3.13 a task group that
#: fails does that, in place of a cancel that it has taken back. So this one may be taken back too.
_SELF_SENT: Final = "the task cancelled itself"

_STAND_INS: Final = ("cancelling", "uncancel")
_OPEN_STEPS: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar(
    "trioturns open steps", default=()
)


@attrs.define(eq=False)
class Shield:
    """One protected step of one task."""

    #: Tells whether the shield is up.
    scope: anyio.CancelScope
    #: Stands for the step in `_OPEN_STEPS`, which every task born in the step inherits.
    mark: object = attrs.Factory(object)
    cuts: int = 0
    cancelled_caught: bool = False


class _Cancel:
    """A task's ``cancel``, which goes by way of its guard while it has one."""

    __slots__ = ("_task", "guard")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = weakref.ref(task)
        self.guard: _Guard | None = None

    def __call__(self, *args: Any, **options: Any) -> bool:
        if self.guard is not None:
            # A waiter that passes its own cancel on always gives a message, if only None.
            self.guard.waiter_may_be_cancelled |= bool(args or options)
            return self.guard.cancel(*args, **options)
        return (task := self._task()) is not None and type(task).cancel(task, *args, **options)


def make_shieldable(task: asyncio.Task[Any]) -> _Cancel:
    if not isinstance(cancel := task.cancel, _Cancel):
        cancel = task.cancel = _Cancel(task)  # type: ignore[method-assign]
    return cancel


class _Guard:
    """Stands in for a task's three methods, while it has a step open or a cancel held back."""

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        self._anyio = anyio.get_current_task()
        self._shields: list[Shield] = []
        #: For each depth, the messages of the cancels that have yet to be sent.
        self._held: list[list[object]] = [[]]
        self.waiter_may_be_cancelled = False
        self._cancel = functools.partial(type(task).cancel, task)
        self._cancelling, self._uncancel = task.cancelling, task.uncancel
        make_shieldable(task).guard = self
        for name in _STAND_INS:
            setattr(task, name, getattr(self, name))

    @staticmethod
    def of(task: asyncio.Task[Any]) -> _Guard:
        return make_shieldable(task).guard or _Guard(task)

    def cancel(self, msg: object = None) -> bool:
        if self._is_anyios(msg):
            return self._cancel(msg)
        if (sender := asyncio.current_task(self._task.get_loop())) is not None:
            if sender is self._task and msg is None and self._shielded_depth():
                msg = _SELF_SENT
            return self._cancel_from(0, msg)  # A task that calls cancel() means the whole task.
        marks = _OPEN_STEPS.get()
        return self._cancel_from(sum(shield.mark in marks for shield in self._shields), msg)

    def cancelling(self) -> int:
        return self._cancelling() + sum(map(len, self._due()))

    def uncancel(self) -> int:
        if due := self._due():
            due[-1].pop()  # As when a timeout's block ends before its cancel has landed.
        elif _SELF_SENT in self._held[0] and not self._cancelling():
            self._held[0].remove(_SELF_SENT)
        else:
            self._uncancel()
        return self.cancelling()

    def cancel_again(self, caught: asyncio.CancelledError) -> None:
        # anyio sends its own again, and heeds its own shields as it does.
        if not self._is_anyios(msg := next(iter(caught.args), None)):
            self._uncancel()
            self._held[-1].append(msg)
            self._task.get_loop().call_soon(self._send_due)
        self._step_aside()

    def _is_anyios(self, msg: object) -> bool:
        return msg is not None and self._anyio.has_pending_cancellation()

    @contextlib.contextmanager
    def shielded(self, shield: Shield) -> Iterator[None]:
        self._shields.append(shield)
        self._held.append([])
        around = _OPEN_STEPS.get()
        _OPEN_STEPS.set((*around, shield.mark))
        try:
            with shield.scope:
                yield
        except asyncio.CancelledError:
            if not shield.cuts:
                raise
            shield.cancelled_caught = True
        finally:
            _OPEN_STEPS.set(around)
            for _ in range(shield.cuts):
                self.uncancel()
            self._shields.remove(shield)
            inner = self._held.pop()
            self._held[-1] += inner
            if any(self._held):
                self._task.get_loop().call_soon(self._send_due)
            self._step_aside()

    def cut(self, shield: Shield) -> None:
        """Keep cancelling an overdue step until it ends, but no step that is nested in it."""
        if shield in self._shields and not self._task.done():
            self._cancel_from(self._shields.index(shield) + 1, None)
            shield.cuts += 1
            self._task.get_loop().call_later(CUT_INTERVAL, self.cut, shield)

    def _cancel_from(self, depth: int, msg: object) -> bool:
        if depth >= self._shielded_depth():
            return self._cancel(msg)
        self._held[depth].append(msg)
        # The task may end before this lands. Told "no", a task that awaits it keeps the cancel.
        return False

    def _shielded_depth(self) -> int:
        up = (depth for depth, each in enumerate(self._shields, 1) if each.scope.shield)
        return max(up, default=0)

    def _due(self) -> list[list[object]]:
        """The held cancels that no shield keeps out any more. Code sees no others."""
        return [messages for messages in self._held[self._shielded_depth() :] if messages]

    def _send_due(self) -> None:
        if self.waiter_may_be_cancelled and self._task.done() and self._due():
            self._log_crash()
        for messages in self._due():
            if self._task.done():  # All that a cancel does now is keep its error from the log.
                messages.clear()
            while messages:
                self._cancel(messages.pop())
        self._step_aside()

    def _log_crash(self) -> None:
        """Nobody else may: a waiter that has kept its cancel gets that in place of the error."""
        error = None if self._task.cancelled() else self._task.exception()
        if error is not None and (crash := without(error, (Stopped,))) is not None:
            LOGGER.error("a task crashed while its cancel was held back: %s", describe(crash))

    def _step_aside(self) -> None:
        cancel = make_shieldable(self._task)
        if not (self._shields or any(self._held)) and cancel.guard is self:
            cancel.guard = None
            for name in _STAND_INS:
                delattr(self._task, name)


def cancel_from_outside(task: asyncio.Task[Any]) -> None:
    """Cancel ``task`` as from outside all its steps. Call this from a callback of its loop."""
    contextvars.Context().run(task.cancel)


def cancel_again(caught: Iterable[asyncio.CancelledError]) -> None:
    """Have the cancels that the running task has caught land at the next await they can reach."""
    for cancel in caught:
        task = asyncio.current_task()
        assert task is not None
        _Guard.of(task).cancel_again(cancel)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Have ``loop`` call ``callback``, from any thread, unless the loop has closed."""
    with contextlib.suppress(RuntimeError):
        (loop.call_soon if _is_running(loop) else loop.call_soon_threadsafe)(callback)


def _is_running(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


@contextlib.contextmanager
def shield_task(task: asyncio.Task[Any], step: Step) -> Iterator[Shield]:
    """Keep cancellation out of the running task until ``step`` is overdue."""
    loop, guard = task.get_loop(), _Guard.of(task)
    shield = Shield(anyio.CancelScope(shield=step.only_if is None))

    def raise_shield() -> None:
        if not _is_running(loop):
            return call_soon(loop, raise_shield)
        # At once if the stop has come already, since its cancel may be next in the queue.
        shield.scope.shield = step.wants_shield()

    with contextlib.ExitStack() as stack:
        stack.enter_context(guard.shielded(shield))
        stack.enter_context(step.signal.on_stop(raise_shield))
        stack.enter_context(step.limit.on_stop(lambda: call_soon(loop, lambda: guard.cut(shield))))
        if step.cleanup and step.loop is None and step.root.other_process is None:
            stack.callback(loop.call_later(step.timeout, step.expire).cancel)  # No node keeps time.
        yield shield


@contextlib.contextmanager
def shield_whole_task(task: asyncio.Task[Any]) -> Iterator[Callable[[], None]]:
    """Keep every outer cancel out of the running task, and give the one function that cuts it."""
    guard, shield = _Guard.of(task), Shield(anyio.CancelScope(shield=True))
    with guard.shielded(shield):
        yield lambda: guard.cut(shield)
    if shield.cancelled_caught:
        raise asyncio.CancelledError
