"""What the git, HTTP and model helpers are built on, for helpers of your own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from threading import get_ident
from typing import TypeVar, TypeVarTuple

import anyio

from ._core import options
from ._core.asking import wait_for_message
from ._core.channel import ask, on_node
from ._core.crashes import add_to_crash
from ._core.instruments import CallEnd, CallStart, CommandEnd, Instrument, TurnStart
from ._core.meter import Meter, bill_of
from ._core.metering import (
    ASSUMED_MAX_OUTPUT,
    Terms,
    in_metered_call,
    metered_call,
    open_meter,
    open_meter_sync,
)
from ._core.protection import finish_if_stopped
from ._core.region import current_region
from ._core.requests import BackOff, CloseWithTurn
from ._core.signal import StopSignal
from ._core.stepping import Follower, follow_steps
from ._core.turn import is_trio_code
from ._core.waiting import asyncio_task
from ._work.results import cut_commands
from ._work.spec import default_environment

__all__ = [
    "ASSUMED_MAX_OUTPUT",
    "CallEnd",
    "CallStart",
    "CommandEnd",
    "Follower",
    "Instrument",
    "Meter",
    "Terms",
    "TurnStart",
    "add_to_crash",
    "adopting",
    "back_off",
    "check_seconds",
    "close_with_turn",
    "cut_commands",
    "cut_signal",
    "default_environment",
    "finish_if_stopped",
    "follow_steps",
    "in_cleanup",
    "in_metered_call",
    "metered_call",
    "open_meter",
    "open_meter_sync",
    "run_on_node",
    "turn_signal",
    "wait_for_inbox",
]

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def run_on_node(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await the trio function ``fn`` on the turn's own loop, in the turn's own process.

    There, this is ``await fn(*args)``. From asyncio and from `run_in_process` the call
    and its cancellation are forwarded, and protected steps carry over.
    """
    return await on_node(fn, *args)


def turn_signal() -> StopSignal:
    """Return the signal that fires when the current turn is stopped, and for nothing else.

    In `run_in_thread` and the like, `current_signal` also fires if just that call is cancelled.
    """
    return StopSignal(current_region().root.turn_signal)


def cut_signal() -> StopSignal:
    """Return the signal that fires when work that begins here must be cut.

    That is when a task here would be cancelled, or when the turn's body has failed. It is for work
    that no cancellation reaches, such as that of a bare asyncio task. It never fires for a turn
    that completes with no stop.
    """
    return StopSignal(current_region().cut)


def close_with_turn(close: Callable[[], object]) -> Callable[[], None]:
    """Like `defer`, but return a function that takes the registration back.

    ``close`` is called on the node's loop. Outside a turn, and in `run_in_process`, it is
    never called. Nor is it for an asyncio task that outlives a completed turn.
    """
    region = current_region()
    if region.root.other_process is not None:
        return lambda: None
    request, loop = CloseWithTurn(close, is_trio_code(region), asyncio_task()), region.root.loop
    if loop is None or loop.thread == get_ident():
        return ask(request, region)
    # A thread does not wait for the loop, which may be waiting for it.
    undo: list[Callable[[], None]] = []
    loop.post(lambda: undo.append(request.apply(region)))
    return lambda: loop.post(lambda: undo[0]())


def adopting() -> bool:
    """Tell whether the running code is in a turn, or ``on_end``, of an open node that adopts."""
    root = (region := current_region()).root
    return root.adopts and (root.other_process is not None or bill_of(region) is not None)


def in_cleanup() -> bool:
    """Tell whether the running code is in a `finalizer` block or a deferred function."""
    return current_region().finalizing


async def wait_for_inbox() -> None:
    """Wait until `trioturns.inbox` has something to give. Outside a turn it never has."""
    if current_region().root.turn_id is None:
        await anyio.sleep_forever()
    await wait_for_message(until_stopped=False)


def back_off(seconds: float) -> None:
    """Pause admission to the current turn's lane, if it has one, as after an HTTP 429."""
    ask(BackOff(options.seconds("back_off", seconds)))


def check_seconds(name: str, value: float | None) -> float:
    """Check a time limit as trioturns does. `None` gives infinity."""
    return options.limit(name, value)
