"""A turn as the application sees it: from outside, and from within."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio

from .ending import Ending
from .lifecycle import State, requested_reason
from .mailbox import snapshot
from .options import check_callable
from .region import Root, current_region
from .run import Run
from .signal import StopSignal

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

    def stop(self, reason: str = "stopped", *, force: bool = False) -> None:
        """Stop the turn, from any thread, without waiting for it.

        ``reason`` is ``"stopped"`` or ``"gone"``, and the first one given wins. ``force``
        skips the grace, also of a stop that is under way.
        """
        run = self._run
        run.loop.post(functools.partial(run.stop, requested_reason(reason), force=force))

    async def wait(self) -> Ending[T_co]:
        """Wait until the turn is really over, its cleanup done and its keys free.

        Cancelling the wait does not stop the turn.
        """
        run = self._run
        if run.ending is not None:
            await trio.lowlevel.checkpoint()
        elif run.waits_for_caller():
            raise RuntimeError(
                "a turn can't wait for itself or for one of its ancestors: that would never end"
            )
        while run.ending is None:
            await run.changes.next().wait()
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
        """When the turn's time runs out, on trio's clock."""
        return self._root.deadline

    @property
    def nursery(self) -> trio.Nursery:
        """A nursery whose tasks are cancelled when the body returns."""
        if not isinstance(self._root, Run) or self._root.nursery is None:
            raise RuntimeError(
                "the turn's nursery is open only in its own process, until its body ends"
            )
        return self._root.nursery


def current_turn() -> CurrentTurn:
    """Return the turn that the running code belongs to, or raise `RuntimeError`."""
    root = current_region().root
    if root.turn_id is None:
        raise RuntimeError("this code is not running in a turn")
    return CurrentTurn(root, root.turn_id)


def current_signal() -> StopSignal:
    """Return the signal of the current turn. Outside a turn it never fires."""
    return current_region().signal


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
    turn this raises `RuntimeError`.
    """
    check_callable(fn)
    region = current_region()
    region.call(region.root.defer, fn, args)


def emit(value: object) -> None:
    """Send a JSON value to the turn's watchers, and add it to `Ending.partial`.

    It never waits for a watcher. Outside a turn the value is checked and dropped.
    """
    region = current_region()
    region.call(region.root.emit, *snapshot(value))


def inbox() -> list[Any]:
    """Take the messages that `Node.send` has delivered since the last call."""
    region = current_region()
    return region.call(region.root.take_inbox)
