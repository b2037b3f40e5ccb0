"""The tool loop.

The history is valid at every await, so there is nothing to repair after a stop. A tool
call enters it together with a result that says "never started", and that result is
rewritten as the tool starts and as it ends. Entries are only ever added at the end, so
an application can save just those that are new.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import anyio.lowlevel
import attrs

import trioturns
from trioturns import lowlevel

from ._errors import TooManyRounds
from ._events import Event
from ._history import NO_REPLY, Message
from ._replies import Reply, ToolCall
from ._results import (
    INTERRUPTED,
    NEVER_STARTED,
    as_text,
    describe_failure,
    describe_interruption,
    shortened,
)
from ._stream import ReplyStream
from ._together import run_together
from ._tools import BadArguments, OfferedTool

#: The turn whose tool the running code is in. A child turn inherits it, but is another turn.
_TOOL_OF: contextvars.ContextVar[str | None] = contextvars.ContextVar("tool of", default=None)


def _turn_id() -> str | None:
    try:
        return trioturns.current_turn().id
    except RuntimeError:
        return None


@attrs.define
class _ToolRun:
    """One tool call, and the entry in the history that holds its result."""

    call: ToolCall
    entry: Message
    max_result: int
    failed: bool = True

    def tell(self, text: str) -> None:
        self.entry["content"] = shortened(text, self.max_result)

    def succeed(self, value: object) -> None:
        self.tell(as_text(value))
        self.failed = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.tell(INTERRUPTED)
        with lowlevel.cut_commands() as cut:
            try:
                yield
            except Exception as error:
                self.tell(describe_failure(error))
            except BaseException:
                self.tell(describe_interruption(cut))
                raise


@attrs.define(repr=False)
class Conversation:
    """One call of `Model.converse`."""

    _ask: Callable[[list[Message]], ReplyStream]
    _history: list[Message]
    _tools: dict[str, OfferedTool]
    _max_parallel: int
    _max_result: int
    _on_event: Callable[[Event], object] | None
    #: The user's messages are for it. They are not for one that runs in a tool, or in cleanup.
    _takes_steers: bool = attrs.field(
        init=False, factory=lambda: _TOOL_OF.get() != _turn_id() and not lowlevel.in_cleanup()
    )

    async def run(self, max_rounds: int) -> Reply:
        tool_rounds = 0
        self._take_steers()
        for number in itertools.count(1):
            await self._report({"type": "round", "number": number})
            reply = await self._hear()
            if reply is not None and reply.tool_calls:
                await self._run_tools(reply)
                if (tool_rounds := tool_rounds + 1) == max_rounds:
                    break
            elif reply is not None:
                text = reply.text if reply.text.strip() else NO_REPLY
                self._history.append(reply.message | {"content": text})
                if trioturns.current_signal().stopped or not self._take_steers():
                    return reply
            self._take_steers()
        trioturns.check_stop()
        raise TooManyRounds(f"the model still wanted tools after {max_rounds} rounds")

    def _take_steers(self) -> bool:
        trioturns.check_stop()  # What a stopped turn has not read goes in its ending.
        return self._takes_steers and self._add_steers(trioturns.inbox())

    def _add_steers(self, steers: list[Any]) -> bool:
        if steers and self._history and self._history[-1].get("role") == "tool":
            self._history.append({"role": "assistant", "content": NO_REPLY})
        self._history += [{"role": "user", "content": as_text(steer)} for steer in steers]
        return bool(steers)

    async def _hear(self) -> Reply | None:
        """Stream one reply. Return `None` if a steer cut it."""
        said: list[str] = []
        replies: list[Reply] = []
        steers: list[Any] = []
        hearing = anyio.CancelScope()

        def on_steer() -> bool:
            steers.extend(trioturns.inbox())
            if steers:  # Or else another task of the turn has taken it.
                hearing.cancel()
            return bool(steers)

        async def hear() -> None:
            with hearing:
                async with self._ask(self._history) as stream:
                    while (piece := await stream.next_piece()) is not None:
                        if piece.reasoning:
                            await self._report({"type": "reasoning", "text": piece.reasoning})
                        if piece.text:
                            with contextlib.suppress(RuntimeError):  # Its turn may have completed.
                                trioturns.emit(piece.text)
                            said.append(piece.text)
                    replies.append(stream.reply)

        try:
            await self._listening_for_steers(hear, on_steer)
        finally:
            if steers and "".join(said).strip():  # The user has read it, and may be answering it.
                self._history.append({"role": "assistant", "content": "".join(said)})
            self._add_steers(steers)
        return None if steers else replies[0]

    async def _run_tools(self, reply: Reply) -> None:
        runs = [
            _ToolRun(
                call,
                {"role": "tool", "tool_call_id": call.id, "content": NEVER_STARTED},
                self._max_result,
            )
            for call in reply.tool_calls
        ]
        self._history += [reply.message, *(run.entry for run in runs)]
        if reply.finish_reason in ("length", "content_filter"):
            runs.pop().tell("This tool call was not run: the reply was cut off in it.")
        first, waiting = runs[: self._max_parallel], deque(runs[self._max_parallel :])
        workers = [functools.partial(self._work_through, run, waiting) for run in first]

        def on_steer() -> bool:
            waiting.clear()
            return True

        await self._listening_for_steers(lambda: run_together(*workers), on_steer)

    async def _work_through(self, first: _ToolRun, waiting: deque[_ToolRun]) -> None:
        token = _TOOL_OF.set(_turn_id())
        try:
            for run in itertools.chain([first], _draining(waiting)):
                call = run.call
                trioturns.check_stop()
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self._report(
                    {
                        "type": "tool_call",
                        "id": call.id,
                        "name": call.name,
                        "arguments": call.arguments,
                    }
                )
                trioturns.check_stop()
                await self._run_tool(run)
                await self._report(
                    {
                        "type": "tool_result",
                        "id": call.id,
                        "name": call.name,
                        "content": run.entry["content"],
                        "failed": run.failed,
                    }
                )
        except* trioturns.Stopped:
            pass  # In "ask" mode that must not cancel the other tools. `run` raises it again.
        finally:
            _TOOL_OF.reset(token)

    async def _run_tool(self, run: _ToolRun) -> None:
        try:
            if (tool := self._tools.get(run.call.name)) is None:
                raise BadArguments("there is no tool of that name")
            arguments = tool.read_arguments(run.call.arguments)
        except BadArguments as error:
            return run.tell(f"This tool call was not run: {error}.")

        unfinished: list[Awaitable[object]] = []

        def in_thread() -> None:  # A thread can finish after the stop, and then that is the truth.
            with run.running():
                value = tool.fn(**arguments)
                if inspect.isawaitable(value):  # It is async after all, as a lambda may be.
                    unfinished.append(value)
                else:
                    run.succeed(value)

        if not tool.is_async:
            await trioturns.run_in_thread(in_thread)
        if tool.is_async or unfinished:
            with run.running():
                run.succeed(await (unfinished[0] if unfinished else tool.fn(**arguments)))

    async def _report(self, event: Event) -> None:
        outcome: Any = None if self._on_event is None else self._on_event(event)
        if inspect.isawaitable(outcome):
            await outcome

    async def _listening_for_steers(
        self, work: Callable[[], Awaitable[None]], on_steer: Callable[[], bool]
    ) -> None:
        """Await ``work``. Call ``on_steer`` whenever the inbox has a message, until it is true."""
        if not self._takes_steers:
            return await work()
        listening = anyio.CancelScope()

        async def listen() -> None:
            with listening:
                await lowlevel.wait_for_inbox()
                # After a stop in "ask" mode the step may finish, and the message stays unread.
                while not trioturns.current_signal().stopped and not on_steer():
                    await lowlevel.wait_for_inbox()

        async def do_work() -> None:
            try:
                await work()
            finally:
                listening.cancel()

        await run_together(do_work, listen)


def _draining(waiting: deque[_ToolRun]) -> Iterator[_ToolRun]:
    while waiting:
        yield waiting.popleft()
