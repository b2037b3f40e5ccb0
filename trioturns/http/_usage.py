"""Reading usage out of a response, whole or cut short.

The fields are those of the providers' SDK types: ``CompletionUsage`` and ``ResponseUsage``
in openai, ``Usage`` and ``MessageDeltaUsage`` in anthropic.
"""

from __future__ import annotations

import json
import re
from typing import Any, Final

from trioturns.lowlevel import Meter

from ._estimate import estimate_tokens
from ._requests import Api, ModelRequest

#: A stream is searched in pieces of this size. Whoever reads it parses each event, so
#: doing that here too would double the cost.
_PIECE: Final = 16 << 10

_STRING: Final = r'":\s*"([^"\\]*(?:\\.[^"\\]*)*)"'
_CHAT_TEXT: Final = re.compile(
    r'"(?:content|text|arguments|reasoning(?:_content)?|refusal)' + _STRING
)
_TEXT: Final = {
    Api.CHAT: _CHAT_TEXT,
    Api.EMBEDDINGS: _CHAT_TEXT,
    Api.RESPONSES: re.compile('"delta' + _STRING),
    Api.MESSAGES: re.compile('"(?:text|thinking|partial_json)' + _STRING),
}
_USAGE: Final = re.compile(r'"usage":\s*(?=\{)')
_FINISHED: Final = re.compile(r'_reason":\s*"\w|"choices":\s*\[\]|\ndata: ?\[DONE\]')
_decode_at: Final = json.JSONDecoder(strict=False).raw_decode


class UsageReader:
    def __init__(self, request: ModelRequest, streamed: bool) -> None:
        self._request = request
        self._streamed = streamed
        self._unread = bytearray()
        self._next_look = _PIECE
        self._usage: dict[str, Any] = {}
        self._finished = False
        # What has been generated since the last report of usage.
        self._deltas = self._estimated = 0
        self._texts: list[str] = []

    def feed(self, chunk: bytes) -> None:
        unread = self._unread
        unread += chunk
        if self._streamed and len(unread) >= self._next_look:
            end = max(unread.rfind(b"\n\n"), unread.rfind(b"\n\r\n"), 0)
            self._read_events(unread[:end].decode(errors="replace"))
            del unread[:end]
            self._next_look = 2 * len(unread) + _PIECE

    def _read_events(self, text: str) -> None:
        since = 0
        for match in _USAGE.finditer(text):
            if self._take_usage(text, match.end()):
                since = text.find("\n", match.end()) % (len(text) + 1)
                self._deltas, self._estimated, self._texts = 0, 0, []
        if since or self._usage:
            self._finished |= _FINISHED.search(text) is not None
        pieces = list(filter(None, _TEXT[self._request.api].findall(text, since)))
        self._deltas += len(pieces)
        self._texts += pieces
        if len(self._texts) > 512:
            self._estimate()

    def _take_usage(self, text: str, start: int) -> bool:
        try:
            return self._merge(_decode_at(text, start)[0])
        except (ValueError, RecursionError):  # The stream was cut in the middle of it.
            return False

    def _merge(self, usage: object) -> bool:
        names = "prompt_tokens", "input_tokens", "output_tokens"
        if not isinstance(usage, dict) or not any(type(usage.get(name)) is int for name in names):
            return False
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        return True

    def _estimate(self) -> int:
        escaped, self._texts = "".join(self._texts), []
        try:
            self._estimated += estimate_tokens(_decode_at(f'"{escaped}"')[0])
        except ValueError:
            self._estimated += estimate_tokens(escaped)
        # A delta is never less than a token, and on most servers it is just one.
        return self._deltas if self._estimated < 1.3 * self._deltas else self._estimated

    def report_to(self, meter: Meter, *, whole: bool) -> None:
        """Report all that is known. If that is nothing, the row stays ``unknown``."""
        text, self._unread = self._unread.decode(errors="replace"), bytearray()
        if self._streamed:
            self._read_events(text)
        elif whole:
            self._read_body(text)
        if not self._usage and not self._deltas:
            return
        counts = _counts(self._usage, self._request.api)
        final = self._finished or not self._streamed or self._request.api is Api.RESPONSES
        exact = bool(self._usage) and final and not self._deltas
        if not self._usage:
            counts["input_tokens"] = self._request.estimate_input()
        counts["output_tokens"] += self._estimate()
        meter.report(**counts, exact=exact)

    def _read_body(self, text: str) -> None:
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            return
        if not (isinstance(body, dict) and self._merge(body.get("usage"))):
            self._texts = list(filter(None, _CHAT_TEXT.findall(text)))
            self._deltas = len(self._texts)


def _counts(usage: dict[str, Any], api: Api) -> dict[str, int]:
    def count(name: str, detail: str | None = None) -> int:
        value = usage.get(name)
        if detail is not None:
            value = value.get(detail) if isinstance(value, dict) else None
        return min(value, 1 << 40) if type(value) is int and value > 0 else 0

    if api is Api.MESSAGES:  # Anthropic leaves the cache out of input_tokens.
        read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
        return {
            "input_tokens": count("input_tokens") + read + written,
            "output_tokens": count("output_tokens"),
            "cached_tokens": read,
            "cache_write_tokens": written,
            "reasoning_tokens": count("output_tokens_details", "thinking_tokens"),
        }
    chat = "prompt_tokens" in usage
    into, out = (
        ("prompt_tokens", "completion_tokens") if chat else ("input_tokens", "output_tokens")
    )
    return {
        "input_tokens": count(into),
        "output_tokens": count(out),
        "cached_tokens": count(f"{into}_details", "cached_tokens"),
        "cache_write_tokens": count(f"{into}_details", "cache_write_tokens"),
        "reasoning_tokens": count(f"{out}_details", "reasoning_tokens"),
    }
