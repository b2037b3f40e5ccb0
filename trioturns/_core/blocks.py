"""Context managers that can't be mistaken for decorators.

What `contextlib.contextmanager` makes is also a decorator. On an async function it is left again
as soon as the coroutine object exists, so it would silently cover none of the function's code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

from trio.lowlevel import enable_ki_protection

T = TypeVar("T")
P = ParamSpec("P")


class _Block(Generic[T]):
    __slots__ = ("_manager", "_name")

    def __init__(self, name: str, manager: AbstractContextManager[T]) -> None:
        self._name, self._manager = name, manager

    @enable_ki_protection
    def __enter__(self) -> T:
        return self._manager.__enter__()

    @enable_ki_protection
    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._manager.__exit__(*exc_info)

    def __call__(self, fn: object) -> NoReturn:
        raise TypeError(
            f"{self._name}() is no decorator: put `with {self._name}():` in the function"
        )


def block_only(
    make: Callable[P, AbstractContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """Have the context managers that ``make`` returns refuse to decorate a function."""

    @functools.wraps(make)
    def make_block(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[T]:
        return _Block(make.__name__, make(*args, **kwargs))

    return make_block
