"""The races of examples/chat/chats.py, with one node and no browser."""

import contextlib
import copy

import pytest
import trio

import trioturns
from examples.chat.chats import NOTICES, Chats, NoSuchChat
from examples.chat.database import Database
from tests.helpers import as_url
from trioturns.testing import Answer, ScriptedModel


class HeldDatabase(Database):
    """Holds up the statements that have ``word`` in them or in their values, until ``go``."""

    def __init__(self, url, word):
        super().__init__(url)
        self.word, self.reached, self.go = word, trio.Event(), trio.Event()

    async def run(self, statement, *values):
        if self.word in statement or self.word in values:
            self.reached.set()
            await self.go.wait()
        return await super().run(statement, *values)


@contextlib.asynccontextmanager
async def chatting(store, hold, script):
    database = HeldDatabase(as_url(store), hold)
    await database.create_tables()
    chats = Chats(database, script.model(), 20, 3000)
    settings = {"lanes": {"model": 4}, "budget": trioturns.Budget(tokens_per_day=3000), "drain": 0}
    async with (
        chats.model,
        trioturns.open_node(store=as_url(store), on_end=chats.on_end, **settings) as chats.node,
    ):
        yield chats, await chats.create("ann", "title")


async def texts_at_rest(chats, chat):
    with trio.fail_after(20):
        while (state := await chats.state(chat))["turns"]:
            await trio.sleep(0.02)
    return [message["text"] for message in state["messages"]]


def sent(script):
    return [[said["content"] for said in request.body["messages"]] for request in script.requests]


async def test_an_early_steer_reaches_the_model_once(store):
    script = ScriptedModel("A")
    async with chatting(store, "SELECT role, body", script) as (chats, chat):
        await chats.say("ann", chat, "one", "queue")
        await chats.database.reached.wait()
        await chats.say("ann", chat, "early", "steer")
        chats.database.go.set()
        await texts_at_rest(chats, chat)
    assert sent(script) == [["one"], ["one", "A", "early"]]


@pytest.mark.parametrize(("tokens", "last"), [(5, "B"), (5000, NOTICES["over_budget"])])
async def test_a_late_steer_gets_an_answer_or_a_notice(store, tokens, last):
    script = ScriptedModel(Answer("A", input_tokens=tokens), "B")
    async with chatting(store, "assistant", script) as (chats, chat):
        await chats.say("ann", chat, "one", "queue")
        await chats.database.reached.wait()
        await chats.say("ann", chat, "late", "steer")
        chats.database.go.set()
        assert await texts_at_rest(chats, chat) == ["one", "A", "late", last]
    assert sent(script)[1:] == ([["one", "A", "late"]] if last == "B" else [])


async def test_a_late_steer_shows_behind_a_message_that_runs_before_it(store):
    script = ScriptedModel("A", "B", "C")
    async with chatting(store, "assistant", script) as (chats, chat):
        await chats.say("ann", chat, "one", "queue")
        await chats.database.reached.wait()
        await chats.say("ann", chat, "late", "steer")
        await chats.say("ann", chat, "two", "queue")
        chats.database.go.set()
        assert await texts_at_rest(chats, chat) == ["one", "A", "two", "B", "late", "C"]
    assert sent(script)[-1] == ["one", "A", "two", "B", "late"]


class SlowNode:
    """A node that is slow to register a turn, as another worker's may be."""

    def __init__(self, node):
        self._node, self.reached, self.go = node, trio.Event(), trio.Event()

    @contextlib.asynccontextmanager
    async def prepare_turn(self, *args, **options):
        self.reached.set()
        await self.go.wait()
        async with self._node.prepare_turn(*args, **options) as turn:
            yield turn


async def test_a_message_that_is_overtaken_shows_in_the_order_that_it_ran(store):
    script = ScriptedModel("A", "B")
    async with chatting(store, "nothing", script) as (chats, chat):
        other = copy.copy(chats)
        other.node = SlowNode(chats.node)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.say, "ann", chat, "slow", "queue")
            await other.node.reached.wait()
            await chats.say("ann", chat, "quick", "queue")
            other.node.go.set()
        assert await texts_at_rest(chats, chat) == ["quick", "A", "slow", "B"]
    assert sent(script) == [["quick"], ["quick", "A", "slow"]]


async def test_a_queued_message_gets_a_notice_at_shutdown_but_not_at_a_stop(store):
    async with chatting(store, "SELECT role, body", ScriptedModel("A")) as (chats, chat):
        for text in "one", "two", "three":
            await chats.say("ann", chat, text, "queue")
        await chats.node.stop_turn((await chats.state(chat))["turns"][1]["id"], by="ann")
    notice = NOTICES["interrupted"]
    rows = await chats.database.run("SELECT body FROM messages ORDER BY thread, created")
    assert [text for (text,) in rows] == ["one", notice, "two", "three", notice]


async def test_a_message_to_a_chat_just_deleted_calls_no_model(store):
    script = ScriptedModel("A")
    async with chatting(store, "nothing", script) as (chats, chat):
        await chats.delete("ann", chat)
        with pytest.raises(NoSuchChat):
            await chats.say("ann", chat, "one", "queue")
        assert await texts_at_rest(chats, chat) == []
    assert sent(script) == []
