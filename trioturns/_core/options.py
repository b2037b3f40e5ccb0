"""Checking what callers pass, before anything has happened."""

from __future__ import annotations

import inspect
import math
import numbers
from typing import Any, Final

DEFAULT_GRACE: Final = 3.0
MAX_NAME_LENGTH: Final = 512
MAX_COUNT: Final = 1 << 44  # So that sums fit a database's integers.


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


def optional_name(name: str, value: str | None) -> str | None:
    return None if value is None else identifier(name, value)


def is_async(fn: Any) -> bool:
    """Tell whether calling ``fn`` gives a coroutine, without calling it."""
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
