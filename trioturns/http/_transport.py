"""The one metering transport, under httpx and httpx2 alike."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Final, Self

import anyio
import anyio.lowlevel
import trio

import trioturns
from trioturns import lowlevel

from . import _quiet
from ._leases import Lease, Network
from ._providers import provider_of
from ._requests import ModelRequest, api_of, model_request
from ._usage import UsageReader

#: The key of a model call's `trioturns.lowlevel.Meter` in ``response.extensions``.
METER: Final = "trioturns_meter"

_CREDENTIALS: Final = ("authorization", "x-api-key", "api-key")
_FRAMING: Final = ("content-length", "transfer-encoding")


def _was_turned_away(status: int) -> bool:
    """After another error, such as a gateway's timeout, the model may still have run."""
    return (300 <= status < 500 and status not in (408, 499)) or status in (503, 529)


class Transport:
    def __init__(self, library: Any, network: Network, finish_on_stop: bool) -> None:
        self._library = library
        self._network = network
        self._finish_on_stop = finish_on_stop

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._network.aclose()

    async def handle_async_request(self, request: Any) -> Any:
        trioturns.check_stop()
        for name in _CREDENTIALS:  # A key that was read from a file ends in a newline.
            if (value := request.headers.get(name)) and value != value.strip():
                request.headers[name] = value.strip()
        api = api_of(request.method, request.url.path)
        call = None if api is None else model_request(*api, await request.aread())
        finish = self._finish_on_stop and call is not None
        body: _Body = _as_stream(self._library, _Body)(await self._network.lend(request), finish)
        try:
            return await body.request(self._library, request, call)
        except BaseException as error:
            await body.abort(error)
            _scrub(self._library, error)
            raise


def _scrub(library: Any, error: BaseException) -> None:
    """h11 quotes the bytes that it rejects, which may be a credential or an answer."""
    if isinstance(error, library.ProtocolError):
        error.args = (re.split(r"""[:(]? ?(?:bytearray|b['"])""", str(error))[0],)
        error.__cause__ = error.__context__ = None


def _must_stop() -> bool:
    try:
        trioturns.check_stop()
    except trioturns.Stopped:
        return True
    return False


@functools.cache
def _as_stream(library: Any, kind: type) -> Any:
    return type(kind.__name__, (kind, library.AsyncByteStream), {})


class _Content:
    """A request's body. httpx's own is a generator, which a cancelled send leaves open."""

    def __init__(self, content: bytes) -> None:
        self._unsent = content

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        content, self._unsent = self._unsent, b""
        if not content:
            raise StopAsyncIteration
        return content


class _Body:
    """One exchange, and then its response's stream. Closing it settles everything, once."""

    def __init__(self, lease: Lease, finish_on_stop: bool) -> None:
        self._lease = lease
        self._finish_on_stop = finish_on_stop
        self._on_trio = trio.lowlevel.in_trio_task()
        self._meter: lowlevel.Meter | None = None
        self._reader: UsageReader | None = None
        self._response: Any = None
        self._chunks: AsyncIterator[bytes] | None = None
        self._read_ahead: deque[bytes] = deque()
        self._unregister: Callable[[], None] | None = None
        self._reading = self._whole = self._closed = False
        # Kept, since the collector closes a dropped stream from outside the turn.
        self._stop = lowlevel.turn_signal()
        self._sent_before_stop = False
        self._finishing: anyio.Event | None = None
        self._read_over: anyio.Event | None = None

    async def request(self, library: Any, request: Any, call: ModelRequest | None) -> Any:
        self._library = library
        self._lease.sent = False
        if call is not None:
            self._meter = await lowlevel.open_meter(
                call.model,
                max_input_tokens=call.max_input_tokens,
                max_output_tokens=call.max_output_tokens,
                provider=provider_of(request.url.host, request.url.path),
            )
        else:
            trioturns.check_stop()
        if call is not None and self._meter is not None and self._meter.output_limit is not None:
            content = call.limited_to(self._meter.output_limit, request.url.host)
            headers = {
                name: value for name, value in request.headers.items() if name not in _FRAMING
            }
            request = library.Request(
                request.method,
                request.url,
                headers=headers,
                content=content,
                extensions=request.extensions,
            )
        self._sent_before_stop = not self._stop.stopped
        response = self._response = await self._send(request)
        headers, extensions = response.headers.copy(), dict(response.extensions)
        self._chunks = aiter(response.stream)
        if call is not None and self._meter is not None:
            extensions[METER] = self._meter
            if response.status_code >= 400:
                self._meter.fail(response.status_code)
            if _was_turned_away(response.status_code):
                self._meter.report(input_tokens=0, output_tokens=0)
            elif response.status_code < 300:
                streamed = "text/event-stream" in headers.get("content-type", "").lower()
                self._reader = UsageReader(call, streamed)
                if headers.pop("content-encoding", None):  # Decode here, and only here.
                    headers.pop("content-length", None)
                    self._chunks = response.aiter_bytes()
        self._unregister = lowlevel.close_with_turn(self._close_for_turn)
        return library.Response(
            response.status_code, headers=headers, stream=self, extensions=extensions
        )

    async def _send(self, request: Any) -> Any:
        stream = request.stream
        if isinstance(stream, self._library.ByteStream):
            request.stream = _as_stream(self._library, _Content)(b"".join(stream))
        try:
            if not self._finish_on_stop:
                return await self._lease.send(request)
            with lowlevel.finish_if_stopped(lambda: self._lease.sent):
                return await self._lease.send(request)
        finally:
            request.stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await (self._read_protected() if self._finish_on_stop else self._read())
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def _read(self) -> bytes | None:
        if self._closed:
            if self._whole:
                return None
            raise self._library.ReadError("the response was closed before its end")
        assert self._chunks is not None
        self._reading, token = True, _quiet.OURS.set(True)
        try:
            chunk = await anext(self._chunks, None)
        except BaseException as error:
            self._reading = False
            await self.abort(error)
            _scrub(self._library, error)
            raise
        finally:
            self._reading = False
            _quiet.OURS.reset(token)
            if self._read_over is not None:
                self._read_over.set()
        if chunk is None:
            self._whole = True
            await self.abort()
        elif self._reader is not None:
            self._reader.feed(chunk)
        return chunk

    async def _read_protected(self) -> bytes | None:
        """A cancelled read kills the connection, so a stop must not cancel one."""
        if self._finishing or (self._stop.stopped and _must_stop()):
            await self._finish()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._read_ahead:
            return self._read_ahead.popleft()
        if self._closed:
            if not self._whole:
                trioturns.check_stop()
            return await self._read()
        with lowlevel.finish_if_stopped():
            return await self._read()

    async def _finish(self) -> None:
        """Read to the end, for an exact row, or wait for the task that is doing so."""
        if self._closed:
            return
        with trioturns.finalizer(), contextlib.suppress(Exception):
            if self._finishing is not None:
                return await self._finishing.wait()
            self._finishing = anyio.Event()
            try:
                if self._reading:  # Another task's read is under way, and is protected.
                    self._read_over = anyio.Event()
                    await self._read_over.wait()
                while (chunk := await self._read()) is not None:
                    self._read_ahead.append(chunk)
            finally:
                self._finishing.set()

    async def aclose(self) -> None:
        # A protected step may close a call that it began after the stop, as at any other time.
        stopped = self._stop.stopped and (self._sent_before_stop or _must_stop())
        if self._finish_on_stop and stopped:
            await self._finish()
        await self.abort()

    async def _close_for_turn(self) -> None:
        await (self.aclose() if self._on_trio else trioturns.run_in_asyncio(self.aclose))

    async def abort(self, error: BaseException | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        if self._meter is not None and isinstance(error, Exception):  # A stop is no Exception.
            self._meter.fail(error)
        reusable, token = False, _quiet.OURS.set(True)
        try:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(Exception):
                if self._whole:
                    await self._response.aclose()
                    reusable = True
                else:
                    await self._lease.cut()
                    await self._unwind()
        finally:
            _quiet.OURS.reset(token)
            try:
                self._settle()
            finally:
                await self._lease.end(reusable=reusable)

    async def _unwind(self) -> None:
        """Closing httpx's outer generator would leave its inner ones to the collector.

        With the socket closed, reading on makes them all end at once.
        """
        if self._chunks is not None and not self._reading:
            try:
                if self._lease.real:
                    async for chunk in self._chunks:
                        if self._reader is not None:
                            self._reader.feed(chunk)
            finally:
                await self._response.aclose()

    def _settle(self) -> None:
        if self._unregister is not None:
            self._unregister()
        if self._meter is not None:
            if self._response is None and not self._lease.sent:
                self._meter.never_sent()
            elif self._reader is not None:
                self._reader.report_to(self._meter, whole=self._whole)
            self._meter.settle()
