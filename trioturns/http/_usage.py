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
_ANY_TEXT: Final = re.compile('"(?:content|text|arguments)' + _STRING)
_TEXT: Final = {
    # Some servers send reasoning under two names, side by side.
    Api.CHAT: re.compile(
        '"(?:content|arguments|reasoning(?:_content)?|refusal)'
        + _STRING
        + r'(?:,\s*"reasoning(?:_content)?":\s*"\1")?'
    ),
    Api.RESPONSES: re.compile('"delta' + _STRING),
    Api.MESSAGES: re.compile('"(?:text|thinking|partial_json)' + _STRING),
}
_USAGE: Final = re.compile(r'"usage":\s*(?=\{)')
#: Usage is final if one of these comes in its event, or later.
_LAST_WORD: Final = re.compile(
    r'(?:finish|stop)_reason":\s*"\w|"choices":\s*\[\]|\ndata: ?\[DONE\]'
    r'|"type":\s*"response\.(?:completed|incomplete|failed)"'
)
_OUTPUT_NAMES: Final = {"completion_tokens", "output_tokens"}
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
        since = event = 0
        for match in _USAGE.finditer(text):
            if self._take_usage(text, match.end()):
                event = text.rfind("\n", 0, match.start()) + 1
                since = text.find("\n", match.end()) % (len(text) + 1)
                self._deltas, self._estimated, self._texts, self._finished = 0, 0, [], False
        if self._usage:
            self._finished |= _LAST_WORD.search(text, event) is not None
        pieces = list(filter(None, _TEXT.get(self._request.api, _ANY_TEXT).findall(text, since)))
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
        if not isinstance(usage, dict) or not any(_number(usage, name) for name in names):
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
        asks_output = self._request.api is not Api.EMBEDDINGS
        reported = counts["input_tokens"] and (
            not asks_output or self._usage.keys() & _OUTPUT_NAMES
        )
        exact = bool(reported) and (self._finished or not self._streamed) and not self._deltas
        counts["input_tokens"] = counts["input_tokens"] or self._request.estimate_input()
        counts["output_tokens"] += self._estimate()
        meter.report(**counts, exact=exact)

    def _read_body(self, text: str) -> None:
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            return
        if isinstance(body, dict):
            self._merge(body.get("usage"))
        if not self._usage.keys() & _OUTPUT_NAMES and self._request.api is not Api.OTHER:
            self._texts = list(filter(None, _ANY_TEXT.findall(text)))
            self._deltas = len(self._texts)


def _number(usage: object, *path: str) -> int:
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return min(usage, 1 << 36) if type(usage) is int and usage > 0 else 0


def _counts(usage: dict[str, Any], api: Api) -> dict[str, int]:
    if api is Api.MESSAGES:
        # Anthropic leaves the cache out of input_tokens, and compaction out of every figure.
        steps = usage["iterations"][:64] if isinstance(usage.get("iterations"), list) else []
        parts = [
            usage,
            *(s for s in steps if isinstance(s, dict) and s.get("type") == "compaction"),
        ]
        fresh, read, written, output = (
            sum(_number(part, f"{name}_tokens") for part in parts)
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        return {
            "input_tokens": fresh + read + written,
            "output_tokens": output,
            "cached_tokens": read,
            "cache_write_tokens": written,
            "reasoning_tokens": _number(usage, "output_tokens_details", "thinking_tokens"),
        }
    chat = "prompt_tokens" in usage
    into, out = (
        ("prompt_tokens", "completion_tokens") if chat else ("input_tokens", "output_tokens")
    )
    # Some servers count reasoning in the total only.
    rest = _number(usage, "total_tokens") - _number(usage, into)
    return {
        "input_tokens": _number(usage, into),
        "output_tokens": max(_number(usage, out), rest),
        "cached_tokens": _number(usage, f"{into}_details", "cached_tokens"),
        "cache_write_tokens": _number(usage, f"{into}_details", "cache_write_tokens"),
        "reasoning_tokens": _number(usage, f"{out}_details", "reasoning_tokens"),
    }
