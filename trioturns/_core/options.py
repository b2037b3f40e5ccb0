"""Checking what callers pass, before anything has happened."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypedDict

from .lifecycle import Choice
from .signal import StopSignal

DEFAULT_TIMEOUT: Final = 300.0
DEFAULT_GRACE: Final = 3.0
MAX_NAMES: Final = 64  # Keys of one turn; tags of one turn.
MAX_NAME_LENGTH: Final = 512
MAX_COUNT: Final = 1 << 44  # So that sums fit a database's integers.


class IfBusy(Choice):
    """What a new turn does when its first key is held."""

    REJECT = "reject"
    QUEUE = "queue"
    REPLACE = "replace"


class StopMode(Choice):
    """Whether a stop cancels the step under way, or waits for it until the grace ends."""

    CANCEL = "cancel"
    ASK = "ask"


class TurnOptions(TypedDict, total=False):
    """The keywords of `Node.start_turn` and its relatives."""

    keys: Iterable[str]
    if_busy: str
    lane: str | None
    owner: str | None
    tags: Mapping[str, str]
    timeout: float | None
    queue_timeout: float | None
    grace: float
    stop_mode: str
    stop_on: Iterable[StopSignal]
    detach: bool


class Options:
    """`TurnOptions`, checked. The defaults are on the class, so they cost nothing."""

    keys: tuple[str, ...] = ()
    if_busy = IfBusy.REJECT
    lane: str | None = None
    owner: str | None = None
    tags: Mapping[str, str] = types.MappingProxyType({})
    timeout = DEFAULT_TIMEOUT
    queue_timeout = math.inf
    grace = DEFAULT_GRACE
    stop_mode = StopMode.CANCEL
    stop_on: tuple[StopSignal, ...] = ()
    detach = False

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if name not in _CHECKS:
                raise TypeError(
                    f"unknown option {name!r}: the options are {', '.join(_CHECKS)}. To pass "
                    "a keyword to the turn's function, use functools.partial"
                )
            check = _CHECKS[name]
            setattr(self, name, value if check is None else check(value))


def seconds(name: str, value: float, *, forever: bool = False) -> float:
    """Check a duration."""
    if type(value) not in (float, int) and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value}")
    if value == math.inf and not forever:
        raise ValueError(f"{name} must be a finite number of seconds")
    return float(value)


def limit(name: str, value: float | None) -> float:
    """Check a duration for which `None` means no limit."""
    if value is None:
        return math.inf
    return seconds(name, value, forever=True)


def count(name: str, value: int, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if not least <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be at least {least} and at most 2**44, not {value}")
    return value


def identifier(name: str, value: str, *, shortest: int = 1) -> str:
    """Check a key, owner or the like: something that every store can keep unchanged."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}: use str(...)")
    if not shortest <= len(value) <= MAX_NAME_LENGTH:
        raise ValueError(f"{name} must have {shortest} to {MAX_NAME_LENGTH} characters")
    if not value.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value):
        raise ValueError(f"{name} must not hold a NUL or a lone surrogate")
    return value


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    if type(keys) is list and len(keys) == 1:  # The usual case.
        return (identifier("a key", keys[0]),)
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


def _tags(tags: Mapping[str, str]) -> Mapping[str, str]:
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


def is_async(fn: Any) -> bool:
    """Tell whether calling ``fn`` gives a coroutine, without calling it."""
    if type(fn) is types.FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    for _ in range(32):  # Through partials, decorators and callable objects.
        if inspect.iscoroutinefunction(fn):
            return True
        if not callable(fn):
            return False
        if inspect.iscoroutinefunction(type(fn).__call__):
            return True
        fn = getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)
    return False


def check_callable(fn: object) -> None:
    if inspect.iscoroutine(fn):
        fn.close()
        raise TypeError(
            "expected a function but got a coroutine object: pass the function and "
            "its arguments, as in (fn, arg), not (fn(arg))"
        )
    if not callable(fn):
        raise TypeError(f"expected a function but got {type(fn).__name__}")


def check_async(fn: object) -> None:
    if not is_async(fn):
        check_callable(fn)
        raise TypeError(
            "expected an async function but got a sync one: define it with 'async def', "
            "bind arguments with functools.partial instead of a lambda, or pass "
            "(trioturns.run_in_thread, fn) for blocking code"
        )


_CHECKS: Final[dict[str, Callable[[Any], object] | None]] = {
    "keys": _keys,
    "if_busy": IfBusy,
    "lane": None,  # The node knows its lanes.
    "owner": lambda owner: None if owner is None else identifier("owner", owner),
    "tags": _tags,
    "timeout": functools.partial(limit, "timeout"),
    "queue_timeout": functools.partial(limit, "queue_timeout"),
    "grace": functools.partial(seconds, "grace"),
    "stop_mode": StopMode,
    "stop_on": _signals,
    "detach": bool,
}
DEFAULTS: Final = Options({})
