"""`converse` acts on a message from the user at once."""

import asyncio
import functools
import math

import anyio
import pytest

import trioturns
from tests.helpers import begin
from tests.model.test_converse import nap, naps, question, results
from trioturns.testing import Answer, ScriptedModel

pytestmark = pytest.mark.any_loop


@pytest.mark.parametrize(
    ("first", "kept"),
    [
        (Answer("Never.", delay=math.inf), []),
        (Answer("In long prose", interval=2), [("assistant", "In long")]),
        (Answer("Stalled.", linger=math.inf), [("assistant", "Stalled.")]),
    ],
    ids=["silent", "answering", "stalled"],
)
async def test_a_steer_cuts_the_reply_under_way(node, autojump_clock, first, kept):
    script, history = ScriptedModel(first, "A table."), question()
    converse = functools.partial(script.model().converse, history, max_rounds=1)
    turn = await begin(node, converse)
    await anyio.sleep(5)
    await node.send(turn.id, "Make it a table.")
    ending = await turn.wait()
    assert (ending.unwrap().text, ending.unread, anyio.current_time()) == ("A table.", (), 5)
    assert [(message["role"], message["content"]) for message in history[1:]] == [
        *kept,
        ("user", "Make it a table."),
        ("assistant", "A table."),
    ]
    assert script.requests[0].over.is_set() and len(ending.calls) == 2


async def test_after_a_steer_the_tool_under_way_finishes_and_no_other_starts(node, autojump_clock):
    script, history = ScriptedModel(naps(2, 2), "Fine."), question()
    turn = await begin(
        node, functools.partial(script.model().converse, history, [nap], max_parallel=1)
    )
    await node.send(turn.id, "Don't!")
    await turn.wait()
    done, skipped = results(history)
    assert (done, "never started" in skipped, anyio.current_time()) == ("slept 2", True, 2)


async def test_a_steer_after_a_stop_stays_unread_and_cuts_nothing(node, autojump_clock):
    script, history = ScriptedModel(Answer("a b", interval=1)), question()
    turn = await begin(node, script.model().converse, history, stop_mode="ask")
    turn.stop()
    accepted = await node.send(turn.id, "Late.")
    ending = await turn.wait()
    assert (history[-1]["content"], ending.unread) == ("a b", ("Late.",) * accepted)


async def test_of_two_conversations_in_a_turn_only_one_is_cut(node, autojump_clock):
    async def both():
        async with anyio.create_task_group() as tasks:
            for history in question(), question():
                tasks.start_soon(script.model().converse, history)

    script = ScriptedModel(Answer("Hm.", delay=1))
    turn = await begin(node, both)
    await node.send(turn.id, "Go on.")
    assert ((await turn.wait()).status, len(script.requests)) == ("completed", 3)


async def test_a_steer_goes_to_the_conversation_and_not_to_one_in_its_tool(node, autojump_clock):
    async def research():
        return (await inner.model().converse(question())).text

    inner = ScriptedModel(Answer("In long prose", interval=2))
    outer, history = ScriptedModel(Answer(tool_calls=[("research", {})]), "A table."), question()
    turn = await begin(node, outer.model().converse, history, [research])
    await anyio.sleep(3)
    await node.send(turn.id, "Make it a table.")
    await turn.wait()
    assert (results(history), history[-2]["content"]) == (["In long prose"], "Make it a table.")


async def test_a_child_turn_that_a_tool_starts_takes_its_own_steers(node, autojump_clock):
    async def research():
        child = await begin(node, inner.model().converse, question())
        await node.send(child.id, "Briefly.")
        return (await child.wait()).unwrap().text

    inner = ScriptedModel(Answer("In long prose", delay=2), "Brief.")
    outer, history = ScriptedModel(Answer(tool_calls=[("research", {})]), "Done."), question()
    await node.run_turn(outer.model().converse, history, [research])
    assert results(history) == ["Brief."]


@pytest.mark.parametrize("stop", [False, True])
async def test_a_conversation_in_cleanup_leaves_a_message_unread(node, autojump_clock, stop):
    async def body():
        trioturns.defer(script.model().converse, history)
        await anyio.sleep(1)

    script, history = ScriptedModel(Answer("A title.", delay=1)), question()
    turn = await begin(node, body)
    await node.send(turn.id, "And then?")
    if stop:
        turn.stop()
    ending = await turn.wait()
    assert (ending.unread, [m["content"] for m in history]) == (("And then?",), ["Go.", "A title."])


@pytest.mark.asyncio_only
async def test_a_conversation_goes_on_in_a_task_that_outlives_its_turn(node, autojump_clock):
    async def body():
        return asyncio.create_task(script.model().converse(question()))

    script = ScriptedModel(Answer("A summary.", delay=1))
    assert (await (await node.run_turn(body))).text == "A summary."
