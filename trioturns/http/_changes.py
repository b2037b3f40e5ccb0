"""The two changes that metering may make to a request. Neither is made to a signed one.

A chat stream reports its usage only if it is asked to, and with no usage a reasoning model's
cost can't even be estimated. So it is asked, and the extra event is taken out again.

A request with no output limit gets one when the budget has too little room left for it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final

from ._apis import Api
from ._bodies import EVENT_END, parse_event
from ._requests import SETTINGS_FIELDS, ModelRequest

#: To miss a signature would break its request. So any "sign" counts, but for some ordinary words.
_SIGNING: Final = re.compile(
    r"(?<!as|de)sign(?!al|-?up|-?in\b)|hmac|sha-?256|digest|md5", re.IGNORECASE
)
#: These report usage unasked. Mistral refuses to be asked.
_ALWAYS_REPORT: Final = ("mistral_ai", "openrouter", "perplexity")
_LIMITABLE: Final = (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES, Api.GEMINI, Api.CONVERSE)
#: OpenAI's reasoning models refuse ``max_tokens``, also behind a gateway.
_OPENAI_REASONER: Final = re.compile(r"(^|/)(o\d|gpt-([5-9]|\d\d(?!-turbo)))")
_USAGE: Final = re.compile(rb'"usage":\s*\{')
#: An unfinished event that grows past this is passed on, since no report of usage is so long.
_MAX_HELD: Final = 64 << 10
_EVENT: Final = re.compile(rb".*?(?:%b)|.+" % EVENT_END.pattern, re.DOTALL)


def is_signed(headers: Mapping[str, str]) -> bool:
    """Whether a header vouches for the body, as with AWS's Signature Version 4."""
    scheme, space, _ = headers.get("authorization", "").partition(" ")
    return _SIGNING.search(" ".join([scheme if space else "", *headers])) is not None


def can_be_limited(request: ModelRequest) -> bool:
    return request.api in _LIMITABLE


def with_limit(request: ModelRequest, tokens: int) -> dict[str, Any]:
    """Return the fields with a limit on the output, in all of its choices together."""
    fields, each = request.fields, max(1, tokens // request.choices)
    if request.api in (Api.GEMINI, Api.CONVERSE):
        gemini = request.api is Api.GEMINI
        usual = "generationConfig" if gemini else "inferenceConfig"
        place = next((name for name in SETTINGS_FIELDS if name in fields), usual)
        settings = fields[place] if isinstance(fields.get(place), dict) else {}
        return fields | {place: settings | {"maxOutputTokens" if gemini else "maxTokens": each}}
    name = "max_output_tokens" if request.api is Api.RESPONSES else "max_tokens"
    at_openai = request.url.startswith("https://api.openai.com/") or "azure" in request.provider
    if request.api is Api.CHAT and (at_openai or _OPENAI_REASONER.search(request.model.lower())):
        name = "max_completion_tokens"
    return fields | {name: each}


def must_ask_for_usage(request: ModelRequest) -> bool:
    options = request.fields.get("stream_options") or {}
    return (
        request.api in (Api.CHAT, Api.COMPLETIONS)
        and request.fields.get("stream") is True
        and request.provider not in _ALWAYS_REPORT
        and isinstance(options, dict)
        and not options.get("include_usage")
    )


def asking_for_usage(fields: dict[str, Any]) -> dict[str, Any]:
    options = fields.get("stream_options") or {}
    return fields | {"stream_options": options | {"include_usage": True}}


def refuses_to_be_asked(error_body: bytes) -> bool:
    return b"stream_options" in error_body or b"include_usage" in error_body


class UsageEventFilter:
    """Takes out the event that has usage and nothing else. Its ``choices[0]`` breaks callers.

    An event is held back until it is whole, which delays nothing: no reader could use part of one.
    """

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        if self._held or not chunk.endswith(b"\n\n"):
            searched = max(0, len(self._held) - 3)
            self._held += chunk
            end = max((gap.end() for gap in EVENT_END.finditer(self._held, searched)), default=0)
            if len(self._held) - end > _MAX_HELD:
                end = len(self._held)
            chunk = bytes(self._held[:end])
            del self._held[:end]
        if not _USAGE.search(chunk):
            return chunk
        return b"".join(event for event in _EVENT.findall(chunk) if not _is_only_usage(event))

    def flush(self) -> bytes:
        rest, self._held = bytes(self._held), bytearray()
        return b"" if _is_only_usage(rest) else rest


def _is_only_usage(raw: bytes) -> bool:
    event = parse_event(raw.decode(errors="replace"))
    choices = event.get("choices") or []
    return (
        isinstance(event.get("usage"), dict)
        and not event.get("error")
        and isinstance(choices, list)
        and not any(map(_says_something, choices))
    )


def _says_something(choice: object) -> bool:
    if not isinstance(choice, dict) or not isinstance(delta := choice.get("delta") or {}, dict):
        return True
    return bool(choice.get("finish_reason") or choice.get("text") or any(delta.values()))
