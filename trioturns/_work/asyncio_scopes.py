"""Where an asyncio cancel comes from, which asyncio does not say.

A timer or a done callback runs in the context that set it up, and so in that region. But
code in a step can reschedule a timeout, or add a task to a group, that was opened outside.
So those two are recognised on the call stack, and keep the region where they were first seen.
"""

from __future__ import annotations

import asyncio
from types import FrameType
from typing import Final

import anyio

from .._core.region import OUTSIDE, Region
from .._core.signal import REGION

_MODULES: Final = frozenset({"asyncio.timeouts", "asyncio.taskgroups"})


def home_of(caller: FrameType) -> Region | None:
    """If ``caller`` is a method of a timeout or a task group, return its region."""
    if caller.f_globals.get("__name__") not in _MODULES:
        return None
    # A weak table would leak, since a region can lead back to the scope through a traceback.
    notes: dict[str, Region] = getattr(caller.f_locals.get("self"), "__dict__", {})
    return notes.setdefault("_trioturns_region", REGION.get(OUTSIDE))


def is_anyio_scope(caller: FrameType) -> bool:
    in_anyio = str(caller.f_globals.get("__name__")).startswith("anyio.")
    return in_anyio and isinstance(caller.f_locals.get("self"), anyio.CancelScope)


def source_of_cancel(caller: FrameType, loop: asyncio.AbstractEventLoop) -> Region:
    if (home := home_of(caller)) is not None:
        return home
    if asyncio.current_task(loop) is not None:  # A task's own cancel() means the whole task.
        return OUTSIDE
    return REGION.get(OUTSIDE)
