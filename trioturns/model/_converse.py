"""The tool loop.

The history is valid at every await, so there is nothing to repair after a stop. A tool
call enters it together with a result that says "never started", and that result is
rewritten as the tool starts and as it ends.
"""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final

import trio

import trioturns

from ._errors import TooManyRounds
from ._replies import Reply, ToolCall
from ._tools import BadArguments, Tool

if TYPE_CHECKING:
    from ._client import Model

NEVER_STARTED: Final = "This tool call never started, so it had no effects."
INTERRUPTED: Final = (
    "This tool call was interrupted before it finished. It may have had some or all of its effects."
)


async def converse(
    model: Model,
    history: list[dict[str, Any]],
    functions: Iterable[Callable[..., Any]],
    max_rounds: int,
    max_parallel: int,
    params: dict[str, Any],
) -> Reply:
    if not isinstance(history, list):
        raise TypeError("history must be a list of messages, which converse adds to")
    if not all(type(limit) is int and limit >= 1 for limit in (max_rounds, max_parallel)):
        raise ValueError("max_rounds and max_parallel must be ints, and at least 1")
    listed = [Tool(fn) for fn in functions]
    tools = {tool.name: tool for tool in listed}
    if len(tools) < len(listed):
        raise ValueError("two tools have the same name")
    if tools:
        params = {**params, "tools": [tool.description for tool in listed]}
    if params.get("parallel_tool_calls") is False:
        max_parallel = 1

    for _ in range(max_rounds):
        trioturns.check_stop()  # What a stopped turn has not read goes in its ending.
        history += [{"role": "user", "content": _as_text(sent)} for sent in trioturns.inbox()]
        async with model.stream(history, **params) as stream:
            async for text in stream:
                trioturns.emit(text)
        reply = stream.reply
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": NEVER_STARTED}
            for call in reply.tool_calls
        ]
        history += [reply.message, *results]
        if not results:
            return reply
        if reply.finish_reason in ("length", "content_filter"):
            results.pop()["content"] = "This tool call was not run: the reply was cut off in it."
        waiting = zip(reply.tool_calls, results, strict=False)
        async with trio.open_nursery() as nursery:
            for _ in results[:max_parallel]:
                nursery.start_soon(_work_through, waiting, tools)
    trioturns.check_stop()
    raise TooManyRounds(f"the model still wanted tools after {max_rounds} rounds")


async def _work_through(
    waiting: Iterator[tuple[ToolCall, dict[str, str]]], tools: dict[str, Tool]
) -> None:
    try:
        for call, result in waiting:
            trioturns.check_stop()
            await trio.lowlevel.checkpoint_if_cancelled()
            await _run(call, tools, result)
    except* trioturns.Stopped:
        pass  # In "ask" mode that must not cancel the other tools. The loop raises it again.


async def _run(call: ToolCall, tools: dict[str, Tool], result: dict[str, str]) -> None:
    try:
        if (tool := tools.get(call.name)) is None:
            raise BadArguments("there is no tool of that name")
        arguments = tool.read_arguments(call.arguments)
    except BadArguments as error:
        result["content"] = f"This tool call was not run: {error}."
        return

    unfinished: list[Awaitable[object]] = []

    def in_thread() -> None:  # A thread can finish after the stop, and then that is the truth.
        with _recording(result) as record:
            value = tool.fn(**arguments)
            unfinished.append(value) if inspect.isawaitable(value) else record(value)

    if not tool.is_async:
        await trioturns.run_in_thread(in_thread)
    if tool.is_async or unfinished:
        with _recording(result) as record:
            record(await (unfinished[0] if unfinished else tool.fn(**arguments)))


@contextlib.contextmanager
def _recording(result: dict[str, str]) -> Iterator[Callable[[object], None]]:
    result["content"] = INTERRUPTED
    try:
        yield lambda value: result.update(content=_as_text(value))
    except Exception as error:
        result["content"] = f"This tool call failed: {type(error).__name__}: {error}"


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )
    except (TypeError, ValueError):
        return str(value)
