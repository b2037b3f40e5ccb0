"""Sorting exceptions into stops and crashes, and naming a crash without its content."""

from __future__ import annotations

import itertools
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

LOGGER = logging.getLogger("trioturns")

#: An exception that crossed from another process carries its place under this name.
PLACE_ATTRIBUTE = "_trioturns_place"
#: And what `add_to_crash` was given, under this one.
_DETAIL_ATTRIBUTE = "_trioturns_detail"

#: These ask the process to end.
INTERRUPTS = (KeyboardInterrupt, SystemExit)

_PLUMBING = frozenset(
    {"trioturns", "trio", "asyncio", "outcome", "contextlib", "threading", "concurrent"}
)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions in ``error``, however deeply they are grouped."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def without(error: BaseException, kinds: tuple[type[BaseException], ...]) -> BaseException | None:
    """Return what is left of ``error`` once exceptions of these kinds are taken out."""
    if isinstance(error, BaseExceptionGroup):
        found, rest = error.split(kinds)
        return error if found is None else rest
    return None if isinstance(error, kinds) else error


def place_of(error: BaseException) -> str | None:
    """Name the innermost frame of ``error`` that belongs to the application.

    Failing that, it takes an installed package's, since the application may be one.
    """
    if (place := vars(error).get(PLACE_ATTRIBUTE)) is not None:
        return str(place)
    if not (frames := list(traceback.walk_tb(error.__traceback__))):
        return None
    frame, line = min(reversed(frames), key=lambda entry: _remoteness(entry[0]))
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"


def add_to_crash(error: BaseException, detail: str) -> None:
    """Have logs and `Ending.crash` show ``detail`` after the class. It must hold no content."""
    vars(error)[_DETAIL_ATTRIBUTE] = detail


def describe(error: BaseException) -> str:
    """Return the class and place of ``error``. Its message is content, and stays out."""
    first = next(leaves(error))
    name, place = type(first).__qualname__, place_of(first) or place_of(error)
    if (detail := vars(first).get(_DETAIL_ATTRIBUTE)) is not None:
        name += f" ({detail})"
    return storable(name if place is None else f"{name} at {place}")


def storable(text: str) -> str:
    """Escape what a log or a database refuses, such as the name of a file that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def raised_by_awaiting(error: BaseException, library: str) -> bool:
    """Tell whether ``error`` came of calling into ``library`` directly, with no loop of its kind.

    This only chooses a better message for an error that is raised anyway.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    below_us = list(itertools.dropwhile(_calls_the_body, frames))
    packages = [_package(frame) for frame in below_us]
    runs_a_loop = any(
        _package(frame) == library and frame.f_code.co_name.startswith("run") for frame in below_us
    )
    return packages[-1:] == [library] and "trioturns" not in packages and not runs_a_loop


def is_plumbing(frame: FrameType) -> bool:
    """Tell whether a frame is of the code that runs the application's, and not its own."""
    is_a_demo = str(frame.f_globals.get("__name__")).startswith("trioturns.cli.")
    return _package(frame) in _PLUMBING and not is_a_demo


def _remoteness(frame: FrameType) -> tuple[bool, bool, bool]:
    """Order frames by how unlikely they are to be the application's own."""
    folders = frame.f_code.co_filename.split(os.sep)
    installed = "site-packages" in folders or "dist-packages" in folders
    return is_plumbing(frame), _package(frame) in sys.stdlib_module_names, installed


def _calls_the_body(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("trioturns._core.", "outcome."))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
