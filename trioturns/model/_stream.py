"""Reading a streamed reply, under the idle limit."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any, Final, Self

import httpx
import httpx_sse
import trio

from trioturns import http

from ._errors import ModelError, message_in
from ._replies import Assembler, Reply

_ERROR_LINE: Final = re.compile(rb"^error: ?(.*)", re.MULTILINE)


class ReplyStream:
    """An async iterator of the pieces of a reply's text. See `Model.stream`."""

    def __init__(self, response: httpx.Response, idle_timeout: float) -> None:
        self._response = response
        self._idle_timeout = idle_timeout
        self._tail = response.stream = _Tail(response.stream)
        self._events = httpx_sse.EventSource(response).aiter_sse()
        self._assembler = Assembler()
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        """The whole reply, once the stream has been read to its end."""
        if self._reply is None:
            raise RuntimeError("there is no whole reply until the stream is read to its end")
        return self._reply

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while self._reply is None:
            with within(self._idle_timeout):
                event = await anext(self._events, None)
                while event is not None and not event.data:
                    event = await anext(self._events, None)
            if event is None or event.data.strip() == "[DONE]":
                await self._finish(said_done=event is not None)
            elif event.event == "error":
                raise ModelError("the model server reported an error", None, _message(event.data))
            elif text := self._assembler.add(event.data, "delta"):
                return text
        raise StopAsyncIteration

    async def _finish(self, *, said_done: bool) -> None:
        if self._assembler.finish_reason is None and (match := _ERROR_LINE.search(self._tail.data)):
            said = _message(match[1].decode(errors="replace"))
            raise ModelError("the model server reported an error", None, said)
        if self._assembler.finish_reason is None and (self._assembler.empty or not said_done):
            raise ModelError("the model's stream ended before the reply did")
        with trio.move_on_after(0.2):  # If the body ends now, its connection can be reused.
            await self._drain()
        await self._close()
        self._reply = self._assembler.reply(self._response.extensions[http.METER].settle())

    async def _close(self) -> None:
        await self._response.aclose()
        await self._drain()  # Now at once. It ends httpx's generators, from the inside out.

    async def _drain(self) -> None:
        with contextlib.suppress(httpx.HTTPError, httpx.StreamError):
            async for _ in self._events:
                pass


class _Tail(httpx.AsyncByteStream):
    """Keeps the end of a stream. llama.cpp sends errors in a field that SSE readers drop."""

    def __init__(self, stream: Any) -> None:
        self.data = b""
        self._stream = stream
        self._chunks: AsyncIterator[bytes] = aiter(stream)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await anext(self._chunks)
        self.data = self.data[-1024:] + chunk
        return chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def _message(data: str) -> str:
    try:
        return message_in(json.loads(data))
    except (ValueError, RecursionError):
        return data


class within:
    """Bounds a wait for the server, and turns what httpx raises into `ModelError`."""

    __slots__ = ("_scope", "_seconds")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._scope = trio.CancelScope(relative_deadline=seconds)

    def __enter__(self) -> None:
        self._scope.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._scope.__exit__(kind, error, traceback)
        if self._scope.cancelled_caught:
            raise ModelError(f"the model server sent no answer for {self._seconds:g} s") from None
        if isinstance(error, httpx_sse.SSEError):
            raise ModelError("the model server did not answer with an event stream") from None
        if isinstance(error, httpx.HTTPError):
            problem = f"the connection to the model server failed ({type(error).__name__})"
            raise ModelError(problem) from error
