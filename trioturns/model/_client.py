"""Requests to a chat server: their bodies, and their retries."""

from __future__ import annotations

import contextlib
import itertools
import json
import random
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Self

import httpx
import trio

import trioturns
from trioturns import http, lowlevel

from ._converse import converse
from ._errors import ModelError, error_from
from ._replies import Assembler, Reply
from ._stream import ReplyStream, within

Messages = Sequence[Mapping[str, Any]]

LONGEST_RETRY_WAIT: Final = 120.0
_RETRIED_STATUSES: Final = frozenset({408, 409, 429, 500, 502, 503, 504, 529})
_RETRIED_ERRORS: Final = (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError)


class Model:
    """A model on an OpenAI-compatible server: OpenAI, Ollama, vLLM, llama.cpp, OpenRouter.

    Use it with ``async with``, and share it between turns. A stop cuts a call at once, and
    every attempt gets a journal row. With ``finish_on_stop`` a call under way runs to its
    end instead, so that its cost is exact.

    A stream fails after ``idle_timeout`` seconds with no event: keep-alive comments don't
    count. `complete` waits ``timeout`` for the response, and as long for its body.
    An attempt that fails before the answer begins
    is made again up to ``retries`` times. ``client_options`` go to `trioturns.http.client`.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str | None = None,
        finish_on_stop: bool = False,
        idle_timeout: float | None = 120,
        timeout: float | None = 600,
        retries: int = 2,
        **client_options: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError("a model needs a name: pass it as the first argument")
        if type(retries) is not int or retries < 0:
            raise ValueError("retries must be an int, and at least 0")
        self.name = name.strip()
        self._url = _endpoint(base_url)
        self._headers = {"Content-Type": "application/json", **_authorization(api_key)}
        self._idle_timeout = lowlevel.check_seconds("idle_timeout", idle_timeout)
        self._timeout = lowlevel.check_seconds("timeout", timeout)
        self._retries = retries
        self._client = http.client(finish_on_stop=finish_on_stop, **client_options)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the model's connections."""
        await self._client.aclose()

    async def complete(self, messages: Messages, **params: Any) -> Reply:
        """Return the whole reply to ``messages``. ``params`` go in the request as they are.

        Raises `ModelError`.
        """
        body = self._body(messages, params, stream=False)
        async with self._respond(body, self._timeout) as response:
            assembler = Assembler()
            with within(self._timeout):
                assembler.add(await response.aread(), "message")
        return assembler.reply(response.extensions[http.METER].settle())

    @contextlib.asynccontextmanager
    async def stream(self, messages: Messages, **params: Any) -> AsyncIterator[ReplyStream]:
        """Like `complete`, but give the reply's text in pieces as it comes.

        A stream that is cut short, or reports an error, raises `ModelError`. Leaving the
        block early closes the connection, and the call is journalled as ``estimated``.
        """
        params = {"stream_options": {"include_usage": True}, **params}
        body = self._body(messages, params, stream=True)
        async with self._respond(body, self._idle_timeout) as response:
            stream = ReplyStream(response, self._idle_timeout)
            try:
                yield stream
            finally:
                await stream._close()

    async def converse(
        self,
        history: list[dict[str, Any]],
        tools: Iterable[Callable[..., Any]] = (),
        *,
        max_rounds: int = 16,
        max_parallel: int = 8,
        **params: Any,
    ) -> Reply:
        """Let the model call ``tools`` until it answers, adding each step to ``history``.

        A tool is a typed function, sync or async. Its docstring describes it to the model,
        and an exception that it raises becomes its result. Text is emitted as it streams.
        Before each request, the turn's inbox is added as messages from the user.

        However this ends, ``history`` is valid for the next request. Each tool call in it
        has its result, or says that it was interrupted, or that it never started.
        """
        return await converse(self, history, tools, max_rounds, max_parallel, params)

    def _body(self, messages: Messages, params: dict[str, Any], *, stream: bool) -> bytes:
        if isinstance(messages, (str, Mapping)):
            raise TypeError("messages must be a list, like [{'role': 'user', 'content': text}]")
        if "stream" in params or "model" in params:
            raise TypeError("stream= and model= are set for you: use stream(), or another Model")
        fields = {name: value for name, value in params.items() if value is not None}
        fields |= {"model": self.name, "messages": list(messages), "stream": stream}
        return json.dumps(fields, allow_nan=False, ensure_ascii=False).encode(errors="replace")

    @contextlib.asynccontextmanager
    async def _respond(self, body: bytes, patience: float) -> AsyncIterator[httpx.Response]:
        for attempt in itertools.count():
            try:
                response = await self._attempt(body, patience)
                break
            except ModelError as error:
                delay = error.retry_after
                if delay is None:
                    delay = min(0.5 * 2**attempt, 8) * random.uniform(0.75, 1)  # noqa: S311
                if error.status == 429:
                    lowlevel.back_off(min(delay, LONGEST_RETRY_WAIT))
                passing = error.status in _RETRIED_STATUSES or isinstance(
                    error.__cause__, _RETRIED_ERRORS
                )
                if not passing or attempt >= self._retries or delay > LONGEST_RETRY_WAIT:
                    raise
            await _wait_unless_stopped(delay)
        try:
            yield response
        finally:
            await response.aclose()

    async def _attempt(self, body: bytes, patience: float) -> httpx.Response:
        if self._client.is_closed:
            raise ModelError("this Model is closed")
        limit = httpx.Timeout(None, connect=10)
        request = self._client.build_request(
            "POST", self._url, content=body, headers=self._headers, timeout=limit
        )
        with within(patience):
            response = await self._client.send(request, stream=True)
            if response.is_success:
                return response
            async with contextlib.aclosing(response):
                await response.aread()
        raise error_from(response)


async def _wait_unless_stopped(delay: float) -> None:
    """Waiting to retry is no step under way, so it ends on a stop in ``ask`` mode too."""
    until = trio.current_time() + delay
    with trio.move_on_at(until):
        await trioturns.current_signal().wait()
    trioturns.check_stop()
    await trio.sleep_until(until)  # Only a protected step gets here early.


def _endpoint(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(str(base_url).strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("base_url must be an http or https URL, like http://localhost:11434/v1")
    path = url.raw_path.decode().partition("?")[0].rstrip("/").removesuffix("/chat/completions")
    return url.copy_with(path=f"{path}/chat/completions")


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("api_key has a line break or a non-ASCII character in it")
    return {"Authorization": f"Bearer {key}"} if key else {}
