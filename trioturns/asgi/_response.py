"""`TurnStream`: the HTTP side of streaming a turn. What it writes is up to a format."""

from __future__ import annotations

import contextlib
import http
from collections.abc import Awaitable, Callable, MutableMapping
from typing import TYPE_CHECKING, Any, Final, Literal, Self, TypeAlias

import anyio

import trioturns

from ._ag_ui import AgUi
from ._plain import Plain, read_last_id
from ._translator import Translator
from ._vercel import Vercel

try:
    from starlette.responses import Response  # FastAPI encodes anything else as JSON.
except ImportError:
    if not TYPE_CHECKING:
        Response = object

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

ProtocolName: TypeAlias = Literal["vercel", "ag-ui"]

_PROTOCOLS: Final[dict[str, type[Translator]]] = {"vercel": Vercel, "ag-ui": AgUi}

#: No stream is silent for longer than this, or a proxy would close it.
KEEP_ALIVE: Final = 15.0
_HANDOVER_POLL: Final = 0.1

#: Milliseconds until a browser asks again: after a stream has broken, and during an outage.
RETRY, RETRY_IN_OUTAGE = 500, 2000

#: The id of the end of a turn whose other events, and their number, have gone with its node.
_LAST_ID: Final = 10**12 - 1

#: Which of a key's turns `TurnStream.for_key` prefers. One that is on its way out comes last.
_RANKS: Final = {"running": 0, "waiting": 0, "queued": 1}

_NO_STORE: Final = (b"cache-control", b"no-store")
_HEADERS: Final = [
    (b"content-type", b"text/event-stream"),
    _NO_STORE,
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class TurnStream(Response):
    """An ASGI response that streams what a turn on any node emits. Return it from an endpoint.

    Each value is one event, as JSON, with its ``seq`` as the id. One from `trioturns.ask_user`
    is named ``question``, and ``resumed`` begins a new attempt. The last is named ``end``, and
    holds ``{"status": ...}``. A browser's ``EventSource`` resumes by itself, through
    ``Last-Event-ID``, on whichever worker it reaches. A disconnect stops nothing.

    With ``protocol="vercel"`` or ``"ag-ui"`` it speaks to the clients of the Vercel AI SDK or of
    AG-UI instead, always from the turn's start. Emitted strings become text, and that protocol's
    events pass through. However the turn ends, what is open is closed, and the ending is true.

    The status is 404 for a turn that is unknown or not ``by``'s, 400 for an id that the turn
    never sent, 503 if its node is out of reach, and 204 once the end has been read. Any error
    would close an ``EventSource`` for good, so in place of the 503 it gets an empty stream.
    If the turn's node has died or closed, the stream has only the end, or for a turn that
    completed the status is 404.

    A server such as uvicorn waits for its responses before it shuts the application down. So at
    `trioturns.Node.shutdown_signal` a stream starts the node's drain, which bounds its own turn.
    The stream of another node's turn ends at once, and the browser resumes it elsewhere.
    The client of a protocol does not resume by itself, and is told that it lost the connection.
    """

    def __init__(
        self,
        node: trioturns.Node,
        turn_id: str,
        *,
        by: trioturns.Requester = None,
        protocol: ProtocolName | None = None,
    ) -> None:
        self._protocol = _PROTOCOLS.get(str(protocol).strip().lower())
        if protocol is not None and self._protocol is None:
            raise ValueError(f"protocol must be 'vercel', 'ag-ui' or None, not {protocol!r}")
        if not isinstance(turn_id, str):
            raise TypeError(f"a turn id is a str, not {type(turn_id).__name__}: pass turn.id")
        if not isinstance(by, trioturns.Requester):  # Or `for_key` would just find no turn.
            raise TypeError(f"by must be an owner's str, not {type(by).__name__}: use str(...)")
        self._node = node
        self._turn_id = turn_id
        self._key: str | None = None
        self._by = by
        self._quiet = False
        # What Starlette and FastAPI expect of a response.
        self.status_code, self.raw_headers, self.background = 200, list(_HEADERS), None
        if self._protocol is not None:
            self.raw_headers += self._protocol.HEADERS

    @classmethod
    def for_key(
        cls,
        node: trioturns.Node,
        key: str,
        *,
        by: trioturns.Requester = None,
        protocol: ProtocolName | None = None,
    ) -> Self:
        """Stream the turn that runs with ``key``, on any node, or else the first in its queue.

        This is for a page that was reloaded, and knows its chat but no turn id. The status is
        204 if there is no such turn of ``by``'s. An ``EventSource`` stays with the turn that it
        began with, and gets 204 once that is no longer the key's.
        """
        stream = cls(node, "", by=by, protocol=protocol)
        stream._key = key
        return stream

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            with contextlib.suppress(OSError):  # How ASGI servers report a client that left.
                await self._respond(scope, send)
            tasks.cancel_scope.cancel()

        # The response has the new task, so that no event has to resume the framework's layers.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(respond)
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()
        if self.background is not None:
            await self.background()

    async def _respond(self, scope: Message, send: Send) -> None:
        headers = dict(scope["headers"])
        last_id = b"" if self._protocol else headers.get(b"last-event-id", b"")
        events: trioturns.Watcher | trioturns.Emission | None
        async with contextlib.AsyncExitStack() as stack:
            try:
                last_turn, after = read_last_id(last_id)
                turn_id = await self._find_turn(last_turn)
                watch = self._node.watch(turn_id, after=after, by=self._by)
                events = await stack.enter_async_context(watch)
            except trioturns.UnknownTurn:
                return await self._refuse(send, 404 if self._key is None else 204)
            except trioturns.EventsMissed as missed:
                if missed.status is None:
                    return await self._refuse(send, 400)
                if missed.status == "completed":  # An end alone would pass for the whole answer.
                    return await self._refuse(send, 404 if self._key is None else 204)
                if after == _LAST_ID:
                    return await self._refuse(send, 204)
                events = trioturns.Emission(_LAST_ID, None, missed.status)
            except (trioturns.Unreachable, trioturns.StoreUnavailable):
                if (
                    self._protocol
                    or b"text/event-stream" not in headers.get(b"accept", b"").lower()
                ):
                    return await self._refuse(send, 503)
                events = None
            if isinstance(events, trioturns.Watcher) and events.finished:
                return await self._refuse(send, 204)
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            if scope.get("method") == "HEAD":
                pass
            elif events is None:
                await self._send(send, f"retry: {RETRY_IN_OUTAGE}\n\n")
            elif self._protocol is None:
                await self._send(send, f"retry: {RETRY}\n\n")
                await self._stream(events, Plain(None if self._key is None else turn_id), send)
            else:
                await self._send(send, ": open\n\n")  # Some servers hold headers until a body.
                await self._stream(events, self._protocol(turn_id), send)
            await send({"type": "http.response.body"})

    async def _find_turn(self, last_turn: str | None) -> str:
        if self._key is None:
            return self._turn_id
        try:
            on_key = await self._node.turns(key=self._key)
        except ValueError:  # It may come from the URL, and be one that no turn can have.
            on_key = []
        turns = [
            turn
            for turn in on_key
            if turn.state not in ("registering", "prepared")  # It may yet be given up.
            and (self._by is trioturns.SYSTEM or turn.owner in (None, self._by))
            and last_turn in (None, turn.id)
        ]
        if not turns:
            raise trioturns.UnknownTurn
        return min(turns, key=lambda turn: _RANKS.get(turn.state, len(_RANKS))).id

    async def _stream(
        self, events: trioturns.Watcher | trioturns.Emission, writer: Plain | Translator, send: Send
    ) -> None:
        """The last words are sent outside the task group, where a shutdown can't cut them off."""
        if isinstance(events, trioturns.Emission):  # Only its end is left of the turn.
            return await self._send(send, writer.write(events))
        text, ending = "", None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_alive, send)
            tasks.start_soon(self._make_way, events, tasks.cancel_scope)
            with contextlib.suppress(trioturns.UnknownTurn, trioturns.EventsMissed, OSError):
                async for event in events:
                    if event.status is not None:
                        ending = writer.write(event)
                        break
                    text += writer.write(event)
                    if not events.buffered:
                        await self._send(send, text)
                        text = ""
            tasks.cancel_scope.cancel()
        await self._send(send, ending or writer.write_break())

    async def _refuse(self, send: Send, status: int) -> None:
        # The clients of both protocols show the body as the error's message.
        body = http.HTTPStatus(status).phrase if self._protocol and status != 204 else ""
        await send({"type": "http.response.start", "status": status, "headers": [_NO_STORE]})
        await send({"type": "http.response.body", "body": body.encode()})

    async def _send(self, send: Send, text: str) -> None:
        if text:
            self._quiet = False
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        with contextlib.suppress(OSError):
            while True:
                await anyio.sleep(KEEP_ALIVE / 2)
                if self._quiet:
                    await self._send(send, ": keep-alive\n\n")
                else:
                    self._quiet = True

    async def _make_way(self, events: trioturns.Watcher, stream: anyio.CancelScope) -> None:
        await self._node.shutdown_signal.wait()
        self._node.start_drain()
        while not events.remote:  # noqa: ASYNC110 (nothing signals that a turn was handed over)
            await anyio.sleep(_HANDOVER_POLL)
        stream.cancel()
