"""Describing a tool to a model, and checking the arguments that come back."""

from __future__ import annotations

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from ._replies import parse_arguments
from ._schemas import JsonType, json_type, record_type


@attrs.frozen
class Tool:
    """A tool that has its JSON schema already, as an MCP server's tools do.

    ``fn``, sync or async, gets the model's arguments as keywords. They are not checked
    against ``schema``. A tuple of the same fields works too.
    """

    name: str
    schema: Mapping[str, Any] = attrs.field(repr=False)
    fn: Callable[..., Any] = attrs.field(repr=False)
    description: str | None = attrs.field(default=None, repr=False)


ToolLike: TypeAlias = Callable[..., Any] | Tool | tuple[Any, ...]


class BadArguments(Exception):
    """The model's arguments don't fit the tool. The text is for the model."""


class OfferedTool:
    """A tool that has been checked. ``read`` turns a JSON object into its keywords."""

    def __init__(self, tool: Tool, read: Callable[[Any], dict[str, Any]] = dict) -> None:
        fn = tool.fn
        if not isinstance(tool.name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", tool.name, re.A):
            raise TypeError("a tool needs a plain ASCII name, so it can't be a bare lambda")
        if not isinstance(tool.schema, Mapping) or not callable(fn):
            raise TypeError(f"tool {tool.name} must be a name, a JSON schema and a function")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"tool {tool.name} must return its result, and not yield it")
        self.name = tool.name
        self.fn = fn
        self.is_async = any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(_unbound(fn)))))
        function = {"name": tool.name, "parameters": dict(tool.schema)}
        if tool.description:
            function["description"] = tool.description
        #: The tool's entry in a request.
        self.declaration = {"type": "function", "function": function}
        self._read = read

    def read_arguments(self, text: str) -> dict[str, Any]:
        try:
            given = parse_arguments(text)
        except ValueError:
            raise BadArguments("the arguments are not valid JSON") from None
        if not isinstance(given, dict):
            raise BadArguments("the arguments must be a JSON object")
        try:
            return self._read(given)
        except ValueError as error:
            raise BadArguments(str(error)) from None


def offer_tools(tools: Iterable[ToolLike]) -> dict[str, OfferedTool]:
    listed = list(map(_offer, tools))
    by_name = {tool.name: tool for tool in listed}
    if len(by_name) < len(listed):
        raise ValueError("two tools have the same name")
    return by_name


def _offer(tool: ToolLike) -> OfferedTool:
    if isinstance(tool, tuple) and len(tool) in (3, 4):
        tool = Tool(*tool)
    if isinstance(tool, Tool):
        return OfferedTool(tool)
    if not callable(tool):
        raise TypeError("a tool must be a typed function, or a Tool(name, schema, fn)")
    plain = _unbound(tool)
    name = getattr(plain, "__name__", "")
    # What a partial has bound is the application's choice, and hidden from the model.
    bound = tool.keywords if isinstance(tool, functools.partial) else {}
    parameters = [p for p in inspect.signature(tool).parameters.values() if p.name not in bound]
    fields = {parameter.name: _field(name, plain, parameter) for parameter in parameters}
    arguments = record_type(fields, [p.name for p in parameters if p.default is p.empty])
    return OfferedTool(Tool(name, arguments.schema, tool, inspect.getdoc(plain)), arguments.read)


def _unbound(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fn.func if isinstance(fn, functools.partial) else fn


def _hint(fn: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """Evaluate this hint alone. The others may name what is imported only for type checkers."""
    namespace = getattr(inspect.unwrap(fn), "__globals__", None) or vars(inspect.getmodule(fn))
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    return typing.get_type_hints(holder, namespace, include_extras=True)["it"]


def _field(tool: str, fn: Callable[..., Any], parameter: inspect.Parameter) -> JsonType:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"tool {tool}: {parameter.name} must be a plain, named parameter")
    if type(parameter.default).__module__.startswith("pydantic"):  # It would be passed as it is.
        raise TypeError(
            f"tool {tool}: give {parameter.name} a plain default, and not a pydantic Field. "
            'To describe it, use Annotated[type, "text"]'
        )
    try:
        return json_type(_hint(fn, parameter))
    except NameError as error:
        raise TypeError(f"tool {tool}: the type of {parameter.name} is unknown: {error}") from None
    except (TypeError, RecursionError):
        raise TypeError(
            f"tool {tool}: annotate {parameter.name} with a type that JSON can hold: "
            "str, int, float, bool, list, dict, Literal, Enum, TypedDict, or a union of them"
        ) from None
