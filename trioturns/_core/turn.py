"""A turn as the application sees it: from outside, and from within."""

from __future__ import annotations

import contextlib
import contextvars
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio

from .asyncio_tasks import in_awaited_task
from .blocks import block_only
from .channel import ask
from .ending import Ending
from .forwarding import is_home, on_trio
from .hook import waits_for_caller
from .lifecycle import RequestedReason, State, requested_reason
from .options import check_async, check_callable
from .progress import ReadAttempt
from .region import OUTSIDE, REGION, Region, Root, current_region
from .requests import Defer, Emit, StartSoon, TakeInbox
from .run import Run
from .signal import StopSignal
from .values import encode
from .waiting import asyncio_task, checkpoint

T_co = TypeVar("T_co", covariant=True)
Args = TypeVarTuple("Args")


class Turn(Generic[T_co]):
    """A handle on a turn that this node runs. Dropping it stops nothing."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    def __repr__(self) -> str:
        return f"<Turn {self.id} {self.state}>"

    @property
    def id(self) -> str:
        """The name of this turn on every node. No other turn ever has it."""
        return self._run.id

    @property
    def state(self) -> State:
        """Where the turn is now."""
        return self._run.state

    def stop(self, reason: RequestedReason = "stopped", *, force: bool = False) -> None:
        """Stop the turn, from any thread, without waiting for it.

        ``reason`` is ``"stopped"`` or ``"gone"``, and the first one given wins. ``force``
        skips the grace, also of a stop that is under way.

        A handler of `signal.signal` runs in the middle of other code, and must not call this. Use
        `trio.open_signal_receiver`, or asyncio's ``loop.add_signal_handler``.
        """
        run = self._run
        run.loop.post(run.request_stop, requested_reason(reason), force)

    async def wait(self) -> Ending[T_co]:
        """Wait until the turn is really over, its cleanup done and its keys free.

        Cancelling the wait does not stop the turn.
        """
        run = self._run
        if run.ending is not None:
            await checkpoint()
        elif not is_home(run.loop):
            return await on_trio(run.loop, self.wait)
        elif waits_for_caller(run) and (asyncio_task() is None or in_awaited_task()):
            # Any other asyncio task that was born in the turn may be the application's.
            raise RuntimeError(
                "a turn can't wait for itself or for one of its ancestors: that would never end"
            )
        parent = run.parent_turn
        try:
            while run.ending is None:
                await run.changes.wait()
        finally:
            if parent is not None and current_region().root is parent:
                await parent.back_to_work()
        return run.ending


class CurrentTurn:
    """The turn that the running code belongs to. See `current_turn`."""

    __slots__ = ("_root", "id")

    def __init__(self, root: Root, turn_id: str) -> None:
        self._root = root
        self.id = turn_id

    def __repr__(self) -> str:
        return f"<CurrentTurn {self.id}>"

    @property
    def deadline(self) -> float:
        """When the turn's time runs out, on the clock of the library that opened its node."""
        return self._root.deadline

    @property
    def attempt(self) -> int:
        """How many times the body of a resumable turn has begun, this time included."""
        return ask(ReadAttempt(), self._root)[0]

    @property
    def progress(self) -> Any:
        """What `save_progress` last stored, in this attempt or an earlier one, or `None`."""
        return json.loads(ask(ReadAttempt(), self._root)[1] or "null")

    @property
    def nursery(self) -> trio.Nursery:
        """A nursery whose tasks are cancelled when the body returns. On trio only."""
        if self._root.on_asyncio and asyncio_task() is not None:
            raise RuntimeError("a nursery is for trio: on asyncio, use current_turn().start_soon")
        if not isinstance(self._root, Run) or self._root.nursery is None:
            raise RuntimeError(
                "the turn's nursery is open only in its own process, until its body ends"
            )
        return self._root.nursery

    def start_soon(self, fn: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run ``fn(*args)`` in a task that is cancelled, and waited for, when the body returns.

        This works on either library, and from a thread. If the task raises, the turn fails. It is
        not protected by a step that it is started from.
        """
        check_async(fn)
        region = current_region()
        region = region if region.root is self._root else self._root
        context = None if region.root.other_process else contextvars.copy_context()
        ask(StartSoon(fn, args, is_trio_code(region), context), region)


def is_trio_code(region: Region) -> bool:
    """Tell whether a function that the caller hands over is for trio, whatever its node runs on."""
    return trio.lowlevel.in_trio_task() and region.root.other_process is None


def current_turn() -> CurrentTurn:
    """Return the turn that the running code belongs to, or raise `RuntimeError`."""
    root = current_region().root
    if root.turn_id is None:
        raise RuntimeError("this code is not running in a turn")
    return CurrentTurn(root, root.turn_id)


def current_signal() -> StopSignal:
    """Return the signal of the current turn. Outside a turn it never fires."""
    return StopSignal(current_region().signal)


def check_stop() -> None:
    """Raise `Stopped` if the turn is stopped or past its deadline.

    It works in sync code and in threads. In a protected step it raises only once that
    step's own limit has passed.
    """
    current_region().check()


def defer(fn: Callable[[*Args], object], *args: *Args) -> None:
    """Have ``fn(*args)``, sync or async, called when the turn's work is really over.

    Deferred functions run newest first, each as a `finalizer` of 30 seconds. One that
    fails is recorded in `Ending.finalizer_failures`, and the others still run. Outside a
    turn this raises `RuntimeError`. ``fn`` runs on the library of the code that defers it.
    """
    check_callable(fn)
    region = current_region()
    ask(Defer(fn, args, is_trio_code(region)), region)


def emit(value: object) -> None:
    """Send a JSON value to the turn's watchers, and add it to `Ending.partial`.

    It never waits for a watcher. Outside a turn the value is checked and dropped.
    """
    ask(Emit(encode(value)))


def inbox() -> list[Any]:
    """Take the messages that `Node.send` has delivered since the last call."""
    return ask(TakeInbox())


@block_only
@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Put a block outside the current turn: what it starts is never the turn's.

    Use it to open something that later turns will share, such as a pool or an MCP connection. The
    block's own awaits are still cancelled with the task that runs them.
    """
    around = REGION.get()
    REGION.set(OUTSIDE)
    try:
        yield
    finally:
        REGION.set(around)
