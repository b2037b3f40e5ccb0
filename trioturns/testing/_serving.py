"""Playing a scripted response back: in process, or from a loopback HTTP server."""

from __future__ import annotations

import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Self

import attrs
import h11
import httpx
import trio

if TYPE_CHECKING:
    from ._script import SeenRequest


@attrs.frozen
class Response:
    seen: SeenRequest
    delay: float
    status: int
    headers: Mapping[str, str]
    #: Seconds to wait, and then bytes to send.
    chunks: list[tuple[float, bytes]]


Respond = Callable[[str, Mapping[str, str], bytes], Response]


class _Playback(httpx.AsyncByteStream):
    def __init__(self, response: Response) -> None:
        self._seen = response.seen
        self._chunks = response.chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        seen = self._seen
        if seen.finished or seen.over.is_set():
            raise StopAsyncIteration
        wait, chunk = self._chunks[seen.events_sent]
        await trio.sleep(wait)
        seen.events_sent += 1
        seen.finished = seen.events_sent == len(self._chunks)
        return chunk

    async def aclose(self) -> None:
        self._seen.over.set()


class InProcess(httpx.AsyncBaseTransport):
    def __init__(self, respond: Respond) -> None:
        self._respond = respond

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = self._respond(request.url.path, dict(request.headers), await request.aread())
        try:
            await trio.sleep(response.delay)
        except BaseException:
            response.seen.over.set()
            raise
        return httpx.Response(response.status, headers=response.headers, stream=_Playback(response))


@contextlib.asynccontextmanager
async def serve(respond: Respond, tls: ssl.SSLContext | None) -> AsyncIterator[str]:
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    port, failure = listeners[0].socket.getsockname()[1], None
    async with listeners[0], trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, functools.partial(_talk, respond, tls), listeners)
        try:
            yield f"{'http' if tls is None else 'https'}://127.0.0.1:{port}"
        except Exception as error:  # A test's failure reads better outside a group.
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure


async def _talk(respond: Respond, tls: ssl.SSLContext | None, stream: trio.abc.Stream) -> None:
    if tls is not None:
        stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
    http, request, body = h11.Connection(h11.SERVER), None, bytearray()
    try:
        # Reading goes on during a response, so that a client that hangs up is seen at once.
        async with trio.open_nursery() as nursery:
            while not isinstance(event := http.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA or event is h11.PAUSED:
                    http.receive_data(bytes(await stream.receive_some()))
                    if http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                        http.start_next_cycle()
                elif isinstance(event, h11.Request):
                    request, body = event, bytearray()
                elif isinstance(event, h11.Data):
                    body += event.data
                elif request is not None:
                    headers = {
                        name.decode(): value.decode("latin-1") for name, value in request.headers
                    }
                    path = request.target.decode().partition("?")[0]
                    nursery.start_soon(_play, http, stream, respond(path, headers, bytes(body)))
            nursery.cancel_scope.cancel()
    except* (trio.BrokenResourceError, h11.ProtocolError):
        pass


async def _play(http: h11.Connection, stream: trio.abc.Stream, response: Response) -> None:
    async with contextlib.aclosing(_Playback(response)) as chunks:
        await trio.sleep(response.delay)
        head = h11.Response(status_code=response.status, headers=list(response.headers.items()))
        await stream.send_all(http.send(head))
        async for chunk in chunks:
            data = http.send(h11.Data(data=chunk))
            await stream.send_all(
                data + (http.send(h11.EndOfMessage()) if response.seen.finished else b"")
            )
