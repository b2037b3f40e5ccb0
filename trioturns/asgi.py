"""A turn's output as server-sent events, for any ASGI framework on trio."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Final

import trio

import trioturns

__all__ = ["TurnStream"]

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

KEEP_ALIVE: Final = 15.0

_HEADERS: Final = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class TurnStream:
    """An ASGI response that streams what a turn on any node emits. Return it from an endpoint.

    Each value is one event, as JSON, with its ``seq`` as the id. The last event is named
    ``end``, and holds ``{"status": ...}``. A browser's ``EventSource`` resumes by itself,
    through ``Last-Event-ID``, on whichever worker it reaches. A disconnect stops nothing.

    The status is 404 for a turn that is unknown or not ``by``'s, 400 for an id that the turn
    never sent, 503 if its node is out of reach, and 204 once the end has been read.
    """

    def __init__(
        self, node: trioturns.Node, turn_id: str, *, by: trioturns.Requester = None
    ) -> None:
        self._node = node
        self._turn_id = turn_id
        self._by = by

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        last = dict(scope["headers"]).get(b"last-event-id", b"").strip() or b"0"
        if not (last.isdigit() and len(last) <= 12):
            return await _refuse(send, 400)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_on_disconnect, receive, nursery.cancel_scope)
            with contextlib.suppress(OSError):  # How ASGI servers report a client that left.
                await self._respond(int(last), send)
            nursery.cancel_scope.cancel()

    async def _respond(self, after: int, send: Send) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                watch = self._node.watch(self._turn_id, after=after, by=self._by)
                events = await stack.enter_async_context(watch)
            except trioturns.UnknownTurn:
                return await _refuse(send, 404)
            except trioturns.EventsMissed:
                return await _refuse(send, 400)
            except (trioturns.Unreachable, trioturns.StoreUnavailable):
                return await _refuse(send, 503)
            if events.finished:
                return await _refuse(send, 204)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            text = "retry: 500\n\n"
            # If the stream breaks now, the browser asks again and gets the status.
            with contextlib.suppress(trioturns.UnknownTurn, trioturns.Unreachable):
                while text:
                    await send(
                        {"type": "http.response.body", "body": text.encode(), "more_body": True}
                    )
                    text = await _next_text(events)
            await send({"type": "http.response.body"})


async def _next_text(events: trioturns.Watcher) -> str:
    with trio.move_on_after(KEEP_ALIVE):
        if (event := await anext(events, None)) is None:
            return ""
        if event.status is None:
            return f"id: {event.seq}\ndata: {json.dumps(event.value)}\n\n"
        return f"id: {event.seq}\nevent: end\ndata: {json.dumps({'status': event.status})}\n\n"
    return ": keep-alive\n\n"


async def _refuse(send: Send, status: int) -> None:
    await send({"type": "http.response.start", "status": status, "headers": _HEADERS[1:2]})
    await send({"type": "http.response.body"})


async def _cancel_on_disconnect(receive: Receive, scope: trio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
