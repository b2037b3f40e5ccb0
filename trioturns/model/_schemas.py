"""Turning a type hint into a JSON schema, and into a check of the values that come back."""

from __future__ import annotations

import enum
import json
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Any, NamedTuple


class JsonType(NamedTuple):
    """A type that JSON can hold."""

    schema: dict[str, Any]
    #: Turns a JSON value into an argument, or raises `ValueError`.
    read: Callable[[Any], Any]


_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def _require(fits: bool, value: Any) -> Any:
    if not fits:
        raise ValueError
    return value


def _scalar(kind: type) -> JsonType:
    def read(value: Any) -> Any:
        if kind is float and type(value) is int:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        return _require(type(value) is kind, value)

    return JsonType({"type": _SCALARS[kind]}, read)


def _union(options: list[JsonType]) -> JsonType:
    def read(value: Any) -> Any:
        for option in options:
            try:
                return option.read(value)
            except ValueError:
                continue
        raise ValueError

    return JsonType({"anyOf": [option.schema for option in options]}, read)


def record_type(fields: dict[str, JsonType], required: list[str]) -> JsonType:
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
    return JsonType(schema | {"additionalProperties": False}, read)


def _is_required(hint: Any, by_default: bool) -> bool:
    """A `TypedDict` whose hints are text has not seen its `Required` and `NotRequired`."""
    origin = typing.get_origin(hint)
    if origin is typing.Annotated:
        return _is_required(typing.get_args(hint)[0], by_default)
    return origin is typing.Required or (by_default and origin is not typing.NotRequired)


def json_type(hint: Any) -> JsonType:
    """Raise `TypeError` for a hint that JSON can't hold."""
    origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Annotated, typing.Required, typing.NotRequired):
        inner, notes = json_type(args[0]), [note for note in args[1:] if isinstance(note, str)]
        return JsonType(
            inner.schema | ({"description": " ".join(notes)} if notes else {}), inner.read
        )
    if hint is Any:
        return JsonType({}, lambda value: value)
    if hint in _SCALARS:
        return _scalar(hint)
    if origin is typing.Literal:
        return JsonType({"enum": list(args)}, lambda value: _require(value in args, value))
    if origin in (typing.Union, types.UnionType):
        return _union([json_type(arg) for arg in args])
    if isinstance(hint, enum.EnumType):
        return JsonType({"enum": [member.value for member in list[Any](hint)]}, hint)
    if hasattr(hint, "__required_keys__"):  # `is_typeddict` is false for that of typing_extensions.
        hints = typing.get_type_hints(hint, include_extras=True)
        required = sorted(
            n for n, h in hints.items() if _is_required(h, n in hint.__required_keys__)
        )
        return record_type({name: json_type(field) for name, field in hints.items()}, required)
    if origin in (list, abc.Sequence):
        item = json_type(args[0] if args else Any)
        return JsonType(
            {"type": "array", "items": item.schema},
            lambda value: [item.read(each) for each in _require(type(value) is list, value)],
        )
    if origin in (dict, abc.Mapping) and args[:1] in ((), (str,)):
        item = json_type(args[1] if args else Any)
        return JsonType(
            {"type": "object", "additionalProperties": item.schema},
            lambda value: {
                k: item.read(v) for k, v in _require(type(value) is dict, value).items()
            },
        )
    raise TypeError
