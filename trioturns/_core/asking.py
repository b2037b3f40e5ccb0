"""Waiting for a person, as code in a turn does it. The node's side is in `_node/desk.py`."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from threading import get_ident
from typing import Any, Final, TypeVar, TypeVarTuple

import attrs

from .channel import ask, on_node
from .idleness import is_only_task
from .options import identifier, limit
from .region import Region, current_region
from .requests import open_turn
from .run import Run
from .values import Question, decode, encode
from .waiting import checkpoint

T = TypeVar("T")
Args = TypeVarTuple("Args")

ANSWER_TIMEOUT: Final = 3600.0


@attrs.frozen
class TakeMessage:
    """Take the oldest message that has been sent to the turn, if there is one."""

    def apply(self, region: Region) -> bytes | None:
        run = open_turn(region, "receive")
        return None if run is None else run.inbox.take_one()


@attrs.frozen
class TimeLeft:
    """Say how far off the turn's deadline is."""

    def apply(self, region: Region) -> float:
        assert region.loop is not None
        return region.root.deadline - region.loop.now()


async def ask_user(
    value: object, *, id: str | None = None, timeout: float | None = ANSWER_TIMEOUT
) -> Any:
    """Emit a JSON value as a question, and return the answer that `Node.answer` gives to it.

    The event's ``question`` is ``id``, or else a random one. The turn's ancestors show it too, so
    no two open questions in a family can have the same id. After ``timeout`` seconds this raises
    `TimeoutError`.

    While the turn does nothing but wait for answers it is ``waiting``: its deadline stands still,
    and its slot is lent out. It has a slot again before this returns or raises, unless it is
    stopped. In a resumable turn, a question with an ``id`` and its answer outlast the attempt.
    """
    root = _turn_of("ask_user").root
    question = Question(
        id=os.urandom(8).hex() if id is None else identifier("a question's id", id),
        named=id is not None,
        encoded=encode(value),
        timeout=limit("timeout", timeout),
    )
    await checkpoint()
    if (parent := root.other_process) is None:
        return decode(await _beside_turn(_ask, question, True))
    try:
        return decode(await on_node(_ask, question, is_only_task()))
    finally:
        parent.set_time_left(ask(TimeLeft()))


async def _ask(question: Question, alone: bool) -> bytes:
    region = current_region()
    region.check()
    run = open_turn(region, "ask")
    assert run is not None
    return await run.node.desk.ask(run, region, question, alone)


async def receive() -> Any:
    """Wait for the next message that `Node.send` delivers, and take it out of the `inbox`.

    This alone does not make a turn ``waiting``, but nor does it keep one from being so. In a task
    that outlives a completed turn, it raises `RuntimeError`.
    """
    region = _turn_of("receive")
    await checkpoint()
    while True:
        region.check()
        if (message := ask(TakeMessage())) is not None:
            return decode(message)
        await wait_for_message(until_stopped=True)


async def wait_for_message(*, until_stopped: bool) -> None:
    await _beside_turn(_wait_for_message, until_stopped)


async def _wait_for_message(until_stopped: bool) -> None:
    region = current_region()
    run = region.root
    assert isinstance(run, Run)
    arrivals, heeds_stop = run.inbox.arrivals, until_stopped and not region.protected
    key = region.signal.listen(arrivals.notify) if heeds_stop else None

    def is_due() -> object:
        outlived = until_stopped and run.life.sealed  # As a bare asyncio task may.
        return run.inbox or outlived or (heeds_stop and region.signal.fired)

    try:
        await arrivals.until(is_due)
    finally:
        region.signal.forget(key)
        await run.back_to_work()


def _turn_of(call: str) -> Region:
    region = current_region()
    if region.root.turn_id is None:
        raise RuntimeError(f"{call}() needs a turn: call it from the body of one")
    return region


def _beside_turn(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> Awaitable[T]:
    """`on_node` for code that runs on either library, so that a task can be seen to wait in it."""
    loop = current_region().loop
    return fn(*args) if loop is not None and loop.thread == get_ident() else on_node(fn, *args)
