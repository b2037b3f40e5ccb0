"""Telling a model call from other requests, and bounding what it can cost."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterator
from typing import Any, Final

import attrs

from ._estimate import estimate_tokens

#: The output that is reserved for a request which sets no limit of its own.
ASSUMED_MAX_OUTPUT: Final = 4096
#: The most that one base64 attachment is taken to cost.
MAX_ATTACHMENT_TOKENS: Final = 50_000
_TEMPLATE_TOKENS: Final = 64
_SAMPLE: Final = 2048


class Api(enum.Enum):
    CHAT = enum.auto()
    RESPONSES = enum.auto()
    MESSAGES = enum.auto()
    EMBEDDINGS = enum.auto()


_PATHS: Final = {
    "/completions": Api.CHAT,
    "/responses": Api.RESPONSES,
    "/responses/compact": Api.RESPONSES,
    "/messages": Api.MESSAGES,
    "/embeddings": Api.EMBEDDINGS,
}
_PROMPT_FIELDS: Final = ("messages", "input", "prompt", "system", "instructions", "tools")


def api_of(method: str, path: str) -> Api | None:
    path = path.rstrip("/")
    found = (api for ending, api in _PATHS.items() if path.endswith(ending))
    return next(found, None) if method == "POST" else None


@attrs.frozen(repr=False)
class ModelRequest:
    api: Api
    model: str
    max_input_tokens: int
    max_output_tokens: int
    _prompt: list[Any]

    def estimate_input(self) -> int:
        """This runs as a call is cut, so a long prompt is sampled."""
        text = "\n".join(string for string in _strings(self._prompt) if not _is_blob(string))
        stride = max(1, len(text) // _SAMPLE) * 128
        sample = "".join(text[start : start + 128] for start in range(0, len(text), stride))
        messages = sum(len(field) for field in self._prompt if isinstance(field, list))
        tokens = estimate_tokens(sample) * len(text) // max(1, len(sample)) + 3 * messages
        return min(self.max_input_tokens, tokens)


def model_request(api: Api, body: bytes) -> ModelRequest | None:
    """Read a request's body. Other services use these paths too, and then it is `None`."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    model, prompt = fields.get("model"), [fields[name] for name in _PROMPT_FIELDS if name in fields]
    if not isinstance(model, str) or not model.isprintable() or not model:
        if api is not Api.CHAT or not prompt:
            return None
        model = "unknown"  # Single-model servers, and Azure's deployments, need no name.
    elif api is Api.MESSAGES and "messages" not in fields:
        return None
    # No tokenizer makes more than one token of a byte.
    size = len(body) + _TEMPLATE_TOKENS
    if size > MAX_ATTACHMENT_TOKENS:
        blobs = (len(string) for string in _strings(prompt) if _is_blob(string))
        size -= sum(max(0, length - MAX_ATTACHMENT_TOKENS) for length in blobs)
    return ModelRequest(api, model[:512], size, _max_output(api, fields), prompt)


def _max_output(api: Api, fields: dict[str, Any]) -> int:
    if api is Api.EMBEDDINGS:
        return 0
    names = "max_completion_tokens", "max_output_tokens", "max_tokens"
    limits = [limit for name in names if type(limit := fields.get(name)) is int and limit >= 0]
    choices = fields["n"] if type(fields.get("n")) is int else 1
    return min(max(limits, default=ASSUMED_MAX_OUTPUT) * max(1, choices), 1 << 40)


def _is_blob(string: str) -> bool:
    return len(string) > 4096 and string.isascii() and " " not in string and "\n" not in string


def _strings(value: object) -> Iterator[str]:
    unvisited = [value]
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, (list, dict)):
            unvisited.extend(item.values() if isinstance(item, dict) else item)
