"""Hooks for tracing and metrics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

import attrs

from .calls import Call
from .crashes import LOGGER, describe
from .ending import Ending

T = TypeVar("T")
Args = TypeVarTuple("Args")


@attrs.frozen
class TurnStart:
    """A turn that has got its task, after ``waited`` seconds in queues."""

    turn_id: str
    node: str
    waited: float


@attrs.frozen
class CallStart:
    """A paid call's row, with its upper bounds, and its provider's name if that is known."""

    row: Call
    provider: str | None


@attrs.frozen
class CallEnd:
    """A paid call's final row. If it failed, ``error`` is an HTTP status or a class's name."""

    row: Call
    error: str | None


@attrs.frozen
class CommandEnd:
    """A command whose tree is gone. It has no ``returncode`` if it could not be run."""

    returncode: int | None
    killed: bool


class Instrument(Protocol):
    """Pass one to `open_node`. `trioturns.otel.OpenTelemetry` is one.

    Each method is called on the node's loop as something begins, in that thing's own
    context, and returns what to call when it is over. Neither call may block. If one
    raises, that is logged and the turn goes on.
    """

    def turn(self, start: TurnStart, /) -> Callable[[Ending[Any]], object]:
        """A turn is about to run its body, or to end without one."""

    def command(self) -> Callable[[CommandEnd], object]:
        """A turn has started a command."""

    def call(self, start: CallStart, /) -> Callable[[CallEnd], object]:
        """A turn has journalled a paid call, which it is about to send."""


def observe(begin: Callable[[*Args], Callable[[T], object]], *args: *Args) -> Callable[[T], None]:
    """Call an instrument's method, and return its second half. Neither raises."""

    def finish(result: T) -> None:
        try:
            if end is not None:
                end(result)
        except Exception as error:
            LOGGER.error("an instrument raised %s", describe(error))

    end = None
    try:
        end = begin(*args)
    except Exception as error:
        LOGGER.error("an instrument raised %s", describe(error))
    return finish
