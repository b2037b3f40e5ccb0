"""Describing a typed function to a model, and checking the arguments that come back."""

from __future__ import annotations

import enum
import functools
import inspect
import json
import re
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from ._replies import parse_arguments


class BadArguments(Exception):
    """The model's arguments don't fit the tool. The text is for the model."""


class _Type(NamedTuple):
    schema: dict[str, Any]
    #: Turns a JSON value into an argument, or raises `ValueError`.
    read: Callable[[Any], Any]


_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def _require(fits: bool, value: Any) -> Any:
    if not fits:
        raise ValueError
    return value


def _scalar(kind: type) -> _Type:
    def read(value: Any) -> Any:
        if kind is float and type(value) is int:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        return _require(type(value) is kind, value)

    return _Type({"type": _SCALARS[kind]}, read)


def _union(options: list[_Type]) -> _Type:
    def read(value: Any) -> Any:
        for option in options:
            try:
                return option.read(value)
            except ValueError:
                continue
        raise ValueError

    return _Type({"anyOf": [option.schema for option in options]}, read)


def _record(fields: dict[str, _Type], required: list[str]) -> _Type:
    def read(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError("the arguments must be a JSON object")
        if wrong := [name for name in required if name not in value]:
            raise ValueError(f"{wrong[0]!r} is missing")
        return {name: read_field(name, item) for name, item in value.items()}

    def read_field(name: str, value: Any) -> Any:
        if name not in fields:
            raise ValueError(f"there is no parameter {name!r}")
        try:
            return fields[name].read(value)
        except (ValueError, OverflowError):
            raise ValueError(f"{name!r} must fit {json.dumps(fields[name].schema)}") from None

    properties = {name: field.schema for name, field in fields.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    return _Type(schema | {"additionalProperties": False}, read)


def _type(hint: Any) -> _Type:
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        inner, notes = _type(args[0]), [note for note in args[1:] if isinstance(note, str)]
        return _Type(inner.schema | ({"description": " ".join(notes)} if notes else {}), inner.read)
    if hint is Any:
        return _Type({}, lambda value: value)
    if hint in _SCALARS:
        return _scalar(hint)
    if origin is typing.Literal:
        return _Type({"enum": list(args)}, lambda value: _require(value in args, value))
    if origin in (typing.Union, types.UnionType):
        return _union([_type(arg) for arg in args])
    if isinstance(hint, enum.EnumType):
        return _Type({"enum": [member.value for member in list[Any](hint)]}, hint)
    if typing.is_typeddict(hint):
        hints = typing.get_type_hints(hint, include_extras=True)
        optional = {n for n, h in hints.items() if typing.get_origin(h) is typing.NotRequired}
        required = sorted(hint.__required_keys__ - optional)
        return _record({name: _type(field) for name, field in hints.items()}, required)
    if origin in (list, abc.Sequence):
        item = _type(args[0] if args else Any)
        return _Type(
            {"type": "array", "items": item.schema},
            lambda value: [item.read(each) for each in _require(type(value) is list, value)],
        )
    if origin in (dict, abc.Mapping) and args[:1] in ((), (str,)):
        item = _type(args[1] if args else Any)
        return _Type(
            {"type": "object", "additionalProperties": item.schema},
            lambda value: {
                k: item.read(v) for k, v in _require(type(value) is dict, value).items()
            },
        )
    raise TypeError


class Tool:
    def __init__(self, fn: Callable[..., Any]) -> None:
        plain = fn.func if isinstance(fn, functools.partial) else fn
        self.fn = fn
        self.name: str = getattr(plain, "__name__", "")
        if not callable(fn) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise TypeError("a tool must be a function with a plain ASCII name, and not a lambda")
        self.is_async = inspect.iscoroutinefunction(
            inspect.unwrap(plain)
        ) or inspect.iscoroutinefunction(fn)
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError(f"tool {self.name} must return its result, and not yield it")
        # What a partial has bound is the application's choice, and hidden from the model.
        bound = fn.keywords if isinstance(fn, functools.partial) else {}
        parameters = [p for p in inspect.signature(fn).parameters.values() if p.name not in bound]
        hints = typing.get_type_hints(plain, include_extras=True)
        fields = {parameter.name: self._field(parameter, hints) for parameter in parameters}
        self._arguments = _record(fields, [p.name for p in parameters if p.default is p.empty])
        function = {"name": self.name, "parameters": self._arguments.schema}
        if description := inspect.getdoc(plain):
            function["description"] = description
        self.description = {"type": "function", "function": function}

    def _field(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> _Type:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"tool {self.name}: {parameter.name} must be a plain, named parameter")
        try:
            return _type(hints.get(parameter.name))
        except (TypeError, RecursionError):
            raise TypeError(
                f"tool {self.name}: annotate {parameter.name} with a type that JSON can hold: "
                "str, int, float, bool, list, dict, Literal, Enum, TypedDict, or a union of them"
            ) from None

    def read_arguments(self, text: str) -> dict[str, Any]:
        try:
            given = parse_arguments(text)
        except ValueError:
            raise BadArguments("the arguments are not valid JSON") from None
        try:
            arguments: dict[str, Any] = self._arguments.read(given)
        except ValueError as error:
            raise BadArguments(str(error)) from None
        return arguments
