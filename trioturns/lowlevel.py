"""What the git, HTTP and model helpers are built on, for helpers of your own."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from ._core import options
from ._core.instruments import CallEnd, CallStart, CommandEnd, Instrument, TurnStart
from ._core.metering import Meter, metered_call, open_meter
from ._core.region import current_region
from ._core.signal import StopSignal
from ._core.steps import finish_if_stopped
from ._work.spec import default_environment

__all__ = [
    "CallEnd",
    "CallStart",
    "CommandEnd",
    "Instrument",
    "Meter",
    "TurnStart",
    "back_off",
    "check_seconds",
    "close_with_turn",
    "default_environment",
    "finish_if_stopped",
    "metered_call",
    "open_meter",
    "run_on_node",
    "turn_signal",
]

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def run_on_node(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await the trio function ``fn`` on the turn's own loop, in the turn's own process.

    There, this is ``await fn(*args)``. From `run_in_asyncio` and `run_in_process` the call
    and its cancellation are forwarded, and protected steps carry over.
    """
    return await current_region().on_node(fn, *args)


def turn_signal() -> StopSignal:
    """Return the signal that fires when the current turn is stopped, and for nothing else.

    In a thread, a worker or asyncio, `current_signal` also fires if just that call is cancelled.
    """
    return current_region().root.turn_signal


def close_with_turn(close: Callable[[], object]) -> Callable[[], None]:
    """Like `defer`, but return a function that takes the registration back.

    ``close`` is called on the node's loop. Outside a turn, and in `run_in_process`, it is
    never called.
    """
    region = current_region()
    key = region.call(region.root.close_at_end, close)
    return functools.partial(region.call, region.root.undefer, key)


def back_off(seconds: float) -> None:
    """Pause admission to the current turn's lane, if it has one, as after an HTTP 429."""
    region = current_region()
    region.call(region.root.back_off, options.seconds("back_off", seconds))


def check_seconds(name: str, value: float | None) -> float:
    """Check a time limit as trioturns does. `None` gives infinity."""
    return options.limit(name, value)
