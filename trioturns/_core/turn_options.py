"""The keywords of `Node.start_turn`, as callers write them and once they are checked."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Final, Literal, TypeAlias, TypedDict

from .lifecycle import Choice
from .money import Amount, optional_money
from .options import DEFAULT_GRACE, count, identifier, limit, optional_name, seconds
from .signal import StopSignal

DEFAULT_TIMEOUT: Final = 300.0
DEFAULT_RESUME_WITHIN: Final = 3600.0
MAX_NAMES: Final = 64  # Keys of one turn; tags of one turn.

Tags: TypeAlias = Mapping[str, str | int | float | None]


class IfBusy(Choice):
    """What a new turn does when its first key is held."""

    REJECT = "reject"
    QUEUE = "queue"
    REPLACE = "replace"


class StopMode(Choice):
    """Whether a stop cancels the step under way, or waits for it until the grace ends."""

    CANCEL = "cancel"
    ASK = "ask"


class RowOptions(TypedDict, total=False):
    """The `TurnOptions` that `Node.intake` takes just as `Node.start_turn` does."""

    if_busy: IfBusy | Literal["reject", "queue", "replace"]
    owner: str | None
    tags: Tags
    timeout: float | None
    queue_timeout: float | None
    grace: float
    stop_mode: StopMode | Literal["cancel", "ask"]
    stop_on: Iterable[StopSignal]
    detach: bool
    forward: bool
    max_cost: Amount | None


class TurnOptions(RowOptions, total=False):
    """The keywords of `Node.start_turn` and its relatives."""

    keys: Iterable[str]
    lane: str | None
    resume: int | None
    resume_within: float | None


class Options:
    """`TurnOptions`, checked. The class holds the defaults."""

    keys: tuple[str, ...] = ()
    if_busy = IfBusy.REJECT
    lane: str | None = None
    owner: str | None = None
    tags: Mapping[str, Any] = types.MappingProxyType({})
    timeout = DEFAULT_TIMEOUT
    queue_timeout = math.inf
    grace = DEFAULT_GRACE
    stop_mode = StopMode.CANCEL
    stop_on: tuple[StopSignal, ...] = ()
    detach = False
    forward = False
    resume: int | None = None
    resume_within = DEFAULT_RESUME_WITHIN
    max_cost: Decimal | None = None

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if name not in _CHECKS:
                raise TypeError(
                    f"unknown option {name!r}: the options are {', '.join(_CHECKS)}. To pass "
                    "a keyword to the turn's function, use functools.partial"
                )
            check = _CHECKS[name]
            setattr(self, name, value if check is None else check(value))


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, (str, bytes)):
        raise TypeError("keys must be a list of strings, not one string: write keys=[key]")
    try:
        given = tuple(keys)
    except TypeError:
        raise TypeError(f"keys must be a list of strings, not {type(keys).__name__}") from None
    for key in given:
        identifier("a key", key)
    if len(given) > MAX_NAMES:
        raise ValueError(f"a turn can have at most {MAX_NAMES} keys")
    return tuple(dict.fromkeys(given))


def _tags(tags: Tags) -> Tags:
    if not isinstance(tags, Mapping):
        raise TypeError(f"tags must be a mapping, not {type(tags).__name__}")
    if len(tags) > MAX_NAMES:
        raise ValueError(f"a turn can have at most {MAX_NAMES} tags")
    for name, value in tags.items():
        identifier("a tag's name", name)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("a tag's value must be a finite number")
        if not isinstance(value, (int, float, type(None))):
            identifier("a tag's value", value, shortest=0)
    return types.MappingProxyType(dict(tags))


def _signals(signals: Iterable[StopSignal]) -> tuple[StopSignal, ...]:
    given = tuple(signals) if isinstance(signals, Iterable) else (None,)
    if not all(isinstance(signal, StopSignal) for signal in given):
        raise TypeError("stop_on must be a list of signals: write stop_on=[source.signal]")
    return given


_CHECKS: Final[dict[str, Callable[[Any], object] | None]] = {
    "keys": _keys,
    "if_busy": IfBusy,
    "lane": None,  # The node knows its lanes.
    "owner": functools.partial(optional_name, "owner"),
    "tags": _tags,
    "timeout": functools.partial(limit, "timeout"),
    "queue_timeout": functools.partial(limit, "queue_timeout"),
    "grace": functools.partial(seconds, "grace"),
    "stop_mode": StopMode,
    "stop_on": _signals,
    "detach": bool,
    "forward": bool,
    "resume": lambda deaths: None if deaths is None else count("resume", deaths, least=1),
    "resume_within": functools.partial(limit, "resume_within"),
    "max_cost": optional_money,
}
