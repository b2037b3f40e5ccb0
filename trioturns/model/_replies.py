"""A model's reply, and putting one together from a body or from a stream's chunks."""

from __future__ import annotations

import json
import os
from typing import Any

import attrs

import trioturns

from ._errors import ModelError, message_in

#: With these a server says that it gave up, and not that the answer is over.
_FAILURES = ("error", "abort", "aborted", "cancelled", "insufficient_system_resource")


def parse_arguments(text: str) -> Any:
    """Parse strict JSON, or raise `ValueError`."""

    def refuse(_: str) -> None:
        raise ValueError

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError from None


@attrs.frozen
class ToolCall:
    """A request to run a tool. ``arguments`` is JSON text, as the model wrote it."""

    id: str
    name: str
    arguments: str = attrs.field(repr=False)


@attrs.frozen
class Reply:
    """A whole answer. A ``finish_reason`` of ``"length"`` means that a token limit cut it."""

    text: str = attrs.field(repr=False)
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str | None
    #: The journal row of the attempt that gave this reply.
    call: trioturns.Call

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an entry for the history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _object_or_empty(call.arguments)},
                }
                for call in self.tool_calls
            ]
        return message


def _object_or_empty(arguments: str) -> str:
    """Some servers parse the history's arguments, and reject it all over broken ones."""
    try:
        return arguments if isinstance(parse_arguments(arguments), dict) else "{}"
    except ValueError:
        return "{}"


@attrs.define
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)


class Assembler:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: list[str] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[object, _PartialCall] = {}

    def add(self, data: str | bytes, part: str) -> str:
        """Take a chunk (``"delta"``) or a whole body (``"message"``), and return its text."""
        try:
            return self._add(json.loads(data), part)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            pass  # Not chained: the exception would carry the body.
        raise ModelError("the model server sent something that is not a chat completion")

    def _add(self, body: dict[str, Any], part: str) -> str:
        if body.get("error") or body.get("object") == "error":
            raise ModelError("the model server reported an error", None, message_in(body))
        choices = [body["choices"][0]] if part == "message" else body.get("choices") or ()
        text = ""
        for choice in choices:
            if choice.get("index"):
                continue
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if self.finish_reason in _FAILURES:
                raise ModelError("the model server reported an error", None, message_in(choice))
            delta = choice.get(part) or {}
            text += _text_of(delta.get("content") or delta.get("refusal") or "")
            for position, call in enumerate(delta.get("tool_calls") or ()):
                self._add_call(call, position if part == "message" else call.get("index"))
        self._texts.append(text)
        return text

    def _add_call(self, piece: dict[str, Any], index: object) -> None:
        call, given_id = self._by_index.get(index), piece.get("id")
        # Some servers give every call the same index, or none.
        if call is None or (
            given_id and call.id and given_id != call.id and piece["function"].get("name")
        ):
            call = self._by_index[index] = _PartialCall()
            self._calls.append(call)
        function = piece.get("function") or {}
        call.id = call.id or str(given_id or "")
        call.name = call.name or str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    @property
    def empty(self) -> bool:
        return not (self._calls or any(self._texts))

    def reply(self, row: trioturns.Call) -> Reply:
        calls: dict[str, ToolCall] = {}
        for call in self._calls:
            unique = call.id if call.id and call.id not in calls else f"call_{os.urandom(8).hex()}"
            calls[unique] = ToolCall(
                unique, call.name or "unnamed", "".join(call.arguments).strip() or "{}"
            )
        return Reply("".join(self._texts), tuple(calls.values()), self.finish_reason, row)


def _text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")
