"""Telling a paid call from other requests, and bounding what it can cost."""

from __future__ import annotations

import enum
import json
import re
from typing import Any, Final

import attrs

from ._estimate import estimate_tokens

#: The most that one attachment is taken to cost, and what it is estimated at.
MAX_ATTACHMENT_TOKENS: Final = 50_000
USUAL_ATTACHMENT_TOKENS: Final = 1000
_TEMPLATE_TOKENS: Final = 64
_SAMPLE: Final = 2048


class Api(enum.Enum):
    CHAT = enum.auto()
    COMPLETIONS = enum.auto()
    RESPONSES = enum.auto()
    MESSAGES = enum.auto()
    EMBEDDINGS = enum.auto()
    #: Paid for, but in a form that may not be understood. Its row is then ``unknown``.
    OTHER = enum.auto()


_PATHS: Final = {
    Api.CHAT: re.compile(r"/chat/completions$"),
    Api.COMPLETIONS: re.compile(r"/completions$"),
    Api.RESPONSES: re.compile(r"/responses$"),
    Api.MESSAGES: re.compile(
        r"/messages$|/model/(.+)/invoke(?:-with-response-stream)?$"  # Anthropic, Bedrock,
        r"|/models/([^/]+):(?:streamR|r)awPredict$"  # and Vertex.
    ),
    Api.EMBEDDINGS: re.compile(r"/embeddings$"),
    Api.OTHER: re.compile(
        r"/responses/compact$|/images/(?:generations|edits|variations)$"
        r"|/audio/(?:speech|transcriptions|translations)$|/models/([^/]+):(?:streamG|g)enerateContent$"
    ),
}
_PROMPT_FIELDS: Final = ("messages", "input", "prompt", "system", "instructions", "tools")
_FORM_MODEL: Final = re.compile(rb'name="model"\r\n\r\n([!-~]{1,200})\r\n')
_ATTACHMENT_FIELDS: Final = frozenset({"data", "file_data", "url", "image_url", "file_id"})


def api_of(method: str, path: str) -> tuple[Api, str | None] | None:
    """Return the API that a path belongs to, and the model if the path names it."""
    for api, pattern in _PATHS.items() if method == "POST" else ():
        if match := pattern.search(path.rstrip("/")):
            return api, next(filter(None, match.groups()), None)
    return None


@attrs.frozen(repr=False)
class ModelRequest:
    api: Api
    model: str
    max_input_tokens: int
    #: `None` if the request sets no limit, and can be given one.
    max_output_tokens: int | None
    _fields: dict[str, Any]

    def estimate_input(self) -> int:
        """This runs as a call is cut, so a long prompt is sampled."""
        texts, attachments = _parts(self._fields)
        text = "\n".join(texts)
        stride = max(1, len(text) // _SAMPLE) * 128
        sample = "".join(text[start : start + 128] for start in range(0, len(text), stride))
        tokens = estimate_tokens(sample) * len(text) // max(1, len(sample))
        tokens += 2 * len(texts) + USUAL_ATTACHMENT_TOKENS * len(attachments)
        return min(self.max_input_tokens, tokens)

    def limited_to(self, tokens: int, host: str) -> bytes:
        """Return the body with a limit on its output, in all of its choices together."""
        name = "max_output_tokens" if self.api is Api.RESPONSES else "max_tokens"
        if self.api is Api.CHAT and host.endswith(("openai.com", "azure.com")):
            name = "max_completion_tokens"  # Their reasoning models refuse the older name.
        return json.dumps(self._fields | {name: max(1, tokens // _choices(self._fields))}).encode()


def model_request(api: Api, model: str | None, body: bytes) -> ModelRequest | None:
    """Read a request's body. Other services use some of these paths, and then it is `None`."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        if api is not Api.OTHER:
            return None
        fields = {"model": match[1].decode()} if (match := _FORM_MODEL.search(body)) else {}
        body = body[:MAX_ATTACHMENT_TOKENS]
    model = model or fields.get("model")
    if not isinstance(model, str) or not model.isprintable() or not model:
        # Single-model servers, Azure's deployments and stored prompts need no name.
        if api is not Api.OTHER and not fields.keys() & {"prompt", "input", "messages"}:
            return None
        if api is Api.MESSAGES:
            return None
        model = "unknown"
    # No tokenizer makes more than one token of a byte.
    size = len(body) + _TEMPLATE_TOKENS
    if any(name.encode() in body for name in ('data"', 'url"', 'file_id"')):
        for attachment in _parts(fields)[1]:
            inline = len(attachment) > 2048
            bound = (
                min(len(attachment), MAX_ATTACHMENT_TOKENS)
                if inline
                else 4 * USUAL_ATTACHMENT_TOKENS
            )
            size += bound - len(attachment)
    return ModelRequest(api, model[:512], size, _max_output(api, fields), fields)


def _choices(fields: dict[str, Any]) -> int:
    return max(1, fields["n"]) if type(fields.get("n")) is int else 1


def _max_output(api: Api, fields: dict[str, Any]) -> int | None:
    names = "max_completion_tokens", "max_output_tokens", "max_tokens"
    limits = [limit for name in names if type(limit := fields.get(name)) is int and limit >= 0]
    if limits:
        return min(max(limits) * _choices(fields), 1 << 40)
    return {Api.EMBEDDINGS: 0, Api.OTHER: 4096}.get(api)


def _parts(fields: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Split a prompt's strings into text, and images and files with their references."""
    texts: list[str] = []
    attachments: list[str] = []
    unvisited = [("", fields[name]) for name in _PROMPT_FIELDS if name in fields]
    while unvisited:
        name, item = unvisited.pop()
        if isinstance(item, str):
            attached = name in _ATTACHMENT_FIELDS and " " not in item
            (attachments if attached else texts).append(item)
        elif isinstance(item, dict):
            unvisited.extend(item.items())
        elif isinstance(item, list):
            unvisited.extend(("", each) for each in item)
    return texts, attachments
