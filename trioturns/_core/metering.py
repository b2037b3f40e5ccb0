"""Putting a paid call in the journal: before it is sent, and once more when it ends."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import functools
import importlib
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from threading import get_ident
from types import ModuleType
from typing import Final, NotRequired, TypedDict, Unpack

import trio

from .bill import Bill
from .calls import Accuracy, Call
from .channel import on_node
from .forwarding import spawn_in
from .imports import hooking_imports
from .lifecycle import Reason
from .meter import (
    LOOP_PATIENCE,
    Meter,
    bill_of,
    checked_units,
    loop_answers,
    stop_refused_turns,
)
from .options import count, identifier, optional_name
from .refusals import OverBudget
from .region import Region, Root, current_region
from .run import Run
from .waiting import asyncio_task, checkpoint

#: The output that is reserved for a request which sets no limit of its own.
ASSUMED_MAX_OUTPUT: Final = 4096
_BUDGET_PATIENCE: Final = 5.0
#: Longer than a store takes to fail, so only a loop that is blocked in mid-write runs into it.
_ROW_PATIENCE: Final = 60.0
_HTTP_LIBRARIES: Final = ("httpx", "httpx2", "httpcore", "httpcore2", "aiohttp")

#: The `metered_call` whose block the code is in, and the turn that it is for.
_AROUND: contextvars.ContextVar[tuple[Meter, Root] | None] = contextvars.ContextVar(
    "trioturns metered call", default=None
)


class Terms(TypedDict):
    """What is known of a call before it is sent. The rest are as in `trioturns.Call`."""

    max_input_tokens: int
    max_output_tokens: int | None
    #: Upper bounds on ``units``.
    max_units: NotRequired[Mapping[str, float]]
    provider: NotRequired[str | None]
    operation: NotRequired[str]
    url: NotRequired[str | None]
    tier: NotRequired[str | None]
    inference_geo: NotRequired[str | None]


def _upper_bound(
    region: Region,
    model: str,
    *,
    max_input_tokens: int,
    max_output_tokens: int | None,
    max_units: Mapping[str, float] | None = None,
    provider: str | None = None,
    operation: str = "chat",
    url: str | None = None,
    tier: str | None = None,
    inference_geo: str | None = None,
) -> Call:
    assumed = ASSUMED_MAX_OUTPUT if max_output_tokens is None else max_output_tokens
    return Call(
        id=os.urandom(12).hex(),
        turn_id=region.root.turn_id,
        model=identifier("model", model),
        input_tokens=count("max_input_tokens", max_input_tokens, least=0),
        output_tokens=count("max_output_tokens", assumed, least=0),
        units=checked_units(max_units),
        accuracy=Accuracy.UNKNOWN,
        started_at=time.time(),
        provider=optional_name("provider", provider),
        operation=identifier("operation", operation),
        url=url,
        tier=optional_name("tier", tier),
        inference_geo=optional_name("inference_geo", inference_geo),
    )


async def open_meter(model: str, **terms: Unpack[Terms]) -> Meter:
    """The first half of `metered_call`. The caller must call `Meter.settle`."""
    region = current_region()
    row = call = _upper_bound(region, model, **terms)
    flexible, bill = terms["max_output_tokens"] is None, bill_of(region)
    region.check()
    if region.root.other_process is None and bill is None:
        await checkpoint()
    elif bill is not None and _is_blocked(region, bill):
        row = _reserve_unstored(region, bill, call, flexible)
    else:
        row = await on_node(_reserve, call, flexible)
    return _meter_unless_stopped(region, call, row)


def open_meter_sync(model: str, **terms: Unpack[Terms]) -> Meter:
    """`open_meter` for sync code, in a thread or a worker.

    While sync code blocks the node's loop, as this does on the loop's own thread, the store
    can't be asked. The row is then stored once the call is settled, and a node whose budget
    limits calls raises `RuntimeError`.
    """
    region = current_region()
    row = call = _upper_bound(region, model, **terms)
    flexible, loop = terms["max_output_tokens"] is None, region.root.loop
    region.check()
    if region.root.other_process is not None:
        # In a thread, since this one may be running a loop already.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            reserve = functools.partial(trio.run, on_node, _reserve, call, flexible)
            row = thread.submit(contextvars.copy_context().run, reserve).result()
    elif (bill := bill_of(region)) is not None and loop is not None:
        if loop.thread == get_ident() or _is_blocked(region, bill):
            row = _reserve_unstored(region, bill, call, flexible)
        else:
            answer = concurrent.futures.Future[Call]()
            start = functools.partial(spawn_in, region, _reserve_for_thread, call, flexible, answer)
            loop.post(functools.partial(contextvars.copy_context().run, start))
            row = _wait_for_row(region, answer)
    return _meter_unless_stopped(region, call, row)


def _is_blocked(region: Region, bill: Bill) -> bool:
    """If the answer means a refusal, a loop that is merely busy gets longer to show it."""
    return not loop_answers(region, _BUDGET_PATIENCE if bill.needs_store else LOOP_PATIENCE)


def _reserve_unstored(region: Region, bill: Bill, call: Call, flexible: bool) -> Call:
    with _stopping_if_refused(region):
        return bill.open_unstored(call, flexible, asyncio_task())


def _wait_for_row(region: Region, answer: concurrent.futures.Future[Call]) -> Call:
    def withdraw(_: object) -> None:
        if answer.exception() is None:
            _withdraw(Meter(region, answer.result(), limited=False))

    if not concurrent.futures.wait([answer], _ROW_PATIENCE).done:
        answer.add_done_callback(withdraw)
        raise RuntimeError("the event loop is blocked, so a model call could not be journalled")
    return answer.result()


def _withdraw(meter: Meter) -> None:
    meter.never_sent()
    meter.settle()


async def _reserve(call: Call, flexible: bool) -> Call:
    await trio.lowlevel.checkpoint()
    region = current_region()
    if (bill := bill_of(region)) is None:
        return call
    with _stopping_if_refused(region):
        return await bill.open(call, flexible, region.asyncio_caller)


async def _reserve_for_thread(
    call: Call, flexible: bool, answer: concurrent.futures.Future[Call]
) -> None:
    try:
        answer.set_result(await _reserve(call, flexible))
    except trio.Cancelled:
        answer.set_exception(RuntimeError("trio has stopped running, so the call was not made"))
        raise
    except BaseException as error:
        answer.set_exception(error)


@contextlib.contextmanager
def _stopping_if_refused(region: Region) -> Iterator[None]:
    try:
        yield
    except OverBudget:
        stop_refused_turns(region)
        if isinstance(run := region.root, Run) and not run.life.sealed:
            raise run.signal.error(Reason.OVER_BUDGET) from None
        raise  # There is no turn to stop: this is ``on_end``, or a task that outlived its turn.


def _meter_unless_stopped(region: Region, asked: Call, row: Call) -> Meter:
    meter = Meter(region, row, limited=row.output_tokens < asked.output_tokens)
    try:
        region.check()
    except BaseException:
        _withdraw(meter)
        raise
    return meter


@contextlib.asynccontextmanager
async def metered_call(model: str, **terms: Unpack[Terms]) -> AsyncIterator[Meter]:
    """Account for one paid request, which the block sends.

    On entry a row with the upper bounds, ``max_input_tokens`` and ``max_output_tokens``, is
    stored as ``unknown``, and counts against the owner's budget and the turn's ``max_cost``.
    If that would pass one, the turn is stopped as ``over_budget``. Call `Meter.report` as you
    learn more. However the block ends, the row is settled with the last report, or stays
    ``unknown`` if there was none.

    With ``max_output_tokens=None``, 4,096 are assumed. If they don't fit, fewer are reserved,
    and the request must then be limited to `Meter.output_limit`. If that cuts the answer, call
    `Meter.hit_limit`.

    ``max_units``, ``provider``, ``operation``, ``url``, ``tier`` and ``inference_geo`` are
    optional, and are for the price and the node's instrument. That also hears of an `Exception`
    from the block as the call's failure. Requests that the block makes with an adopted client
    get no second row.

    After a stop it raises `Stopped` and stores nothing. Outside a turn there is no journal.
    """
    meter, outer = await open_meter(model, **terms), _AROUND.get()
    _AROUND.set((meter, current_region().root))
    try:
        yield meter
    except Exception as error:
        meter.fail(error)
        raise
    finally:
        _AROUND.set(outer)
        meter.settle()


def in_metered_call() -> bool:
    """Tell whether the running code is in the block of a `metered_call` of its own turn."""
    around = _AROUND.get()
    return around is not None and not around[0].settled and around[1] is current_region().root


def adopting_model_calls() -> contextlib.AbstractContextManager[None]:
    """Journal the model calls of other libraries' HTTP clients, in turns, for this block.

    Each library is hooked once the application has imported it, so the others cost nothing.
    """
    return hooking_imports(_HTTP_LIBRARIES, _adopting_calls_of)


@contextlib.contextmanager
def _adopting_calls_of(library: ModuleType) -> Iterator[None]:
    # That package is a layer above this one, and is slow to import, so it is loaded by name.
    with importlib.import_module("trioturns.http._adoption").adopting_calls_of(library):
        yield
