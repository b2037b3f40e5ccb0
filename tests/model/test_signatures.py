"""Tools whose hints are text, as they are in most typed applications."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated, NotRequired, Required, TypedDict

import pydantic
import pytest
import typing_extensions

from tests.model.test_converse import question, results
from trioturns.testing import Answer, ScriptedModel

if TYPE_CHECKING:
    from sqlite3 import Connection, Cursor


class Loose(TypedDict, total=False):
    x: Required[int]
    y: Annotated[Required[int], "up"]
    z: int


class Backported(typing_extensions.TypedDict):
    x: int
    y: int
    z: Annotated[NotRequired[int], "out"]


async def move_loosely(to: Loose):
    return "moved"


async def move(to: Backported):
    return "moved"


async def look_up(db: Connection, row: int) -> Cursor:
    return row


async def count(limit: int = pydantic.Field(5)):
    return limit


@pytest.mark.parametrize("tool", [move_loosely, move])
async def test_a_typed_dict_requires_what_its_hints_say(tool):
    calls = [(tool.__name__, {"to": to}) for to in ({"x": 1, "y": 2}, {"x": 1})]
    script, history = ScriptedModel(Answer(tool_calls=calls), "ok"), question()
    await script.model().converse(history, [tool])
    schema = script.requests[0].body["tools"][0]["function"]["parameters"]
    whole, partial = results(history)
    assert schema["properties"]["to"]["required"] == ["x", "y"]
    assert whole == "moved" and "not run" in partial


async def test_only_the_hints_that_the_model_sees_must_be_importable():
    script, history = ScriptedModel(Answer(tool_calls=[("look_up", {"row": 7})]), "ok"), question()
    await script.model().converse(history, [functools.partial(look_up, None)])
    assert results(history) == ["7"]


@pytest.mark.parametrize(
    ("tool", "words"),
    [(look_up, "tool look_up: the type of db .*Connection"), (count, "tool count: .*limit.*Field")],
)
async def test_a_parameter_that_cannot_be_read_is_named(tool, words):
    with pytest.raises(TypeError, match=words):
        await ScriptedModel().model().converse(question(), [tool])
