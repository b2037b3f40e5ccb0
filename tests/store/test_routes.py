"""A turn gets the same answer whichever way it is asked: on its node, by relay, or by the store."""

import contextlib

import pytest
import trio

import trioturns
from tests.helpers import SECRET, eventually, forever, nothing, reaches
from trioturns import Relay, open_node
from trioturns._node import recent


def listening():
    return Relay(secret=SECRET, listen="127.0.0.1:0")


@pytest.fixture(params=["same node", "relay", "store"])
async def nodes(request, store):
    """The node that runs turns, and the one that asks about them."""
    relay = listening() if request.param == "relay" else None
    async with open_node(store=store, relay=relay) as home, contextlib.AsyncExitStack() as stack:
        asker = home
        if request.param != "same node":
            asker = await stack.enter_async_context(open_node(store=store, relay=relay))
        if relay is not None:
            await asker.relay.wait_connected()
        yield home, asker


async def can_be_replayed(node, turn):
    with contextlib.suppress(trioturns.UnknownTurn):
        async with node.watch(turn.id, by=trioturns.SYSTEM):
            return True
    return False


async def say_something():
    trioturns.emit("private")


@pytest.mark.parametrize("call", ["stop_turn", "stop_key"])
async def test_what_an_ended_turn_said_goes_with_its_chat(nodes, call):
    home, asker = nodes
    anns, bobs, other = turns = [
        await home.start_turn(say_something, keys=[key], owner=owner, if_busy="queue")
        for key, owner in [("chat", "ann"), ("chat", "bob"), ("other", "ann")]
    ]
    for turn in turns:
        await turn.wait()
    for target in ["chat"] if call == "stop_key" else [bobs.id, anns.id]:
        await getattr(asker, call)(target, reason="gone", by="ann")
    with trio.fail_after(20):
        while await can_be_replayed(home, anns):
            await trio.sleep(0.01)
    assert await can_be_replayed(home, bobs) and await can_be_replayed(home, other)


async def test_a_turn_that_only_the_history_has_is_still_ended(nodes, monkeypatch):
    home, asker = nodes
    monkeypatch.setattr(recent, "KEEP_SECONDS", -0.5)
    await (turn := await home.start_turn(nothing, owner="ann")).wait()
    receipt = await asker.stop_turn(turn.id, by="ann")
    assert (receipt.state, receipt.status) == ("ended", "completed")
    assert (await asker.stop_turn(turn.id, by="bob")).state == "unknown"


async def test_a_node_with_no_store_finds_a_turn_that_has_moved(tmp_path):
    settings = {"store": tmp_path / "turns.db", "resumable": {"job": forever}}
    async with open_node(relay=listening(), **settings) as old:
        turn = await reaches(await old.start_turn(forever, resume=1))
        await trio.sleep(0.5)
    async with (
        open_node(relay=listening(), **settings) as new,
        open_node(relay=Relay(secret=SECRET, peers=[new.relay.url])) as asker,
    ):
        await asker.relay.wait_connected()
        await eventually(lambda: new.statistics().running)
        [listed] = await asker.turns()
        assert (listed.id, listed.age >= 0.49) == (turn.id, True)
        found = await asker.inspect(turn.id)
        assert (found.reached, found.attempt) == (True, 2)
        receipt = await asker.stop_turn(turn.id)
        assert (receipt.state, receipt.status) == ("ended", "stopped")


async def test_a_node_with_no_store_does_not_call_a_turn_on_offer_unknown(tmp_path):
    settings = {"store": tmp_path / "turns.db", "resumable": {"job": forever}}
    async with (
        open_node(relay=listening(), drain=3600, **settings) as old,
        open_node(relay=Relay(secret=SECRET, peers=[old.relay.url])) as asker,
    ):
        await asker.relay.wait_connected()
        old.start_drain()
        turn = await old.start_turn(forever, resume=1)
        assert (await turn.wait()).status == "handed_over"
        assert (await asker.stop_turn(turn.id)).state == "unreachable"
