"""A stand-in model. It generates nothing: it plays back the answers that it is given."""

from __future__ import annotations

import contextlib
import json
import math
import re
import ssl
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import attrs
import trio

from trioturns.model import Model

from . import _dialects, _serving


def _pieces(text: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(re.findall(r"\s*\S+|\s+", text) if isinstance(text, str) else text)


@attrs.frozen
class Answer:
    """One response. Its text streams a word at a time, and each word counts as a token."""

    #: The text, or the pieces to stream it in.
    text: tuple[str, ...] = attrs.field(default="", converter=_pieces)
    #: Each is a tool's name and its arguments.
    tool_calls: Sequence[tuple[str, Mapping[str, Any] | str]] = attrs.field(
        default=(), kw_only=True
    )
    #: Seconds before the response begins. With `math.inf` it never does.
    delay: float = attrs.field(default=0, kw_only=True)
    #: Seconds before each piece.
    interval: float = attrs.field(default=0, kw_only=True)
    #: Seconds between the last piece and the usage. With `math.inf` the stream stalls.
    linger: float = attrs.field(default=0, kw_only=True)
    #: With an error status, the text is the provider's message.
    status: int = attrs.field(default=200, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    #: By default, a quarter of the request's bytes.
    input_tokens: int | None = attrs.field(default=None, kw_only=True)
    cached_tokens: int = attrs.field(default=0, kw_only=True)
    reasoning_tokens: int = attrs.field(default=0, kw_only=True)


@attrs.define
class SeenRequest:
    """A request that reached the model, and what became of its response."""

    path: str
    headers: Mapping[str, str] = attrs.field(repr=False)
    body: dict[str, Any] = attrs.field(repr=False)
    #: How many events of a stream have been sent.
    events_sent: int = 0
    #: Whether the response was sent to its end.
    finished: bool = False
    #: Set when the response is finished, or the client has hung up.
    over: trio.Event = attrs.field(factory=trio.Event, repr=False)


class ScriptedModel:
    """Gives its answers in order, and then repeats the last.

    An answer is an `Answer`, a string, or a function from the request's body to either. It
    speaks OpenAI Chat Completions, OpenAI Responses and Anthropic Messages, by the request's
    path. Like the real ones, it rejects a chat history in which a tool call has no result.
    """

    def __init__(self, *answers: Answer | str | Callable[[dict[str, Any]], Answer | str]) -> None:
        self._answers = answers or ("OK",)
        self._arrival = trio.lowlevel.ParkingLot()
        #: Every request so far, in order.
        self.requests: list[SeenRequest] = []

    async def wait_for_request(self, number: int = 1) -> SeenRequest:
        """Wait for the request with this number, counted from 1, and return it."""
        await trio.lowlevel.checkpoint()
        while len(self.requests) < number:
            await self._arrival.park()
        return self.requests[number - 1]

    def model(self, name: str = "scripted", **options: Any) -> Model:
        """Return a `Model` that reaches this one in process, so a virtual clock works."""
        transport = _serving.InProcess(self._respond)
        return Model(name, base_url="http://scripted.invalid/v1", transport=transport, **options)

    @contextlib.asynccontextmanager
    async def serve(self, *, tls: ssl.SSLContext | None = None) -> AsyncIterator[str]:
        """Serve on a loopback port, and give the ``base_url``, which ends in ``/v1``."""
        async with _serving.serve(self._respond, tls) as origin:
            yield f"{origin}/v1"

    def _respond(self, path: str, headers: Mapping[str, str], content: bytes) -> _serving.Response:
        try:
            body = dict(json.loads(content))
        except (ValueError, TypeError):
            body = {}
        script = self._answers[min(len(self.requests), len(self._answers) - 1)]
        seen = SeenRequest(path, headers, body)
        self.requests.append(seen)
        self._arrival.unpark_all()
        if (fault := _dialects.fault_in(path, body)) is not None:
            return _dialects.respond(Answer(fault[1], status=fault[0]), seen, 0)
        answer = script(body) if callable(script) else script
        answer = Answer(answer) if isinstance(answer, str) else answer
        tokens = math.ceil(len(content) / 4) if answer.input_tokens is None else answer.input_tokens
        return _dialects.respond(answer, seen, tokens)
