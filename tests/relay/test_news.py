"""How the peers of a hub hear of each other."""

import contextlib
import types

import pytest
import trio

from tests.helpers import eventually, forever, nothing, reaches
from tests.proxy import open_proxy
from tests.relay.conftest import dialling, listening
from trioturns import emit, inbox, open_node
from trioturns._relay import news


@pytest.fixture
async def star(monkeypatch):
    """A hub that has had its one round of news, and a peer of it. Others join through a proxy."""
    monkeypatch.setattr(news, "PACE", 1e6)

    @contextlib.asynccontextmanager
    async def join():
        async with open_node(relay=dialling(proxy.url)) as node:
            await node.relay.wait_connected(1)
            yield node

    async with (
        open_node(relay=listening()) as hub,
        open_node(relay=dialling(hub.relay.url)) as near,
        open_proxy(hub.relay.url) as proxy,
    ):
        await near.relay.wait_connected(1)
        async with join():
            await eventually(lambda: len(near._cluster.mesh.reachable()) == 2)
        yield types.SimpleNamespace(hub=hub, near=near, proxy=proxy, join=join)


async def test_a_crowd_that_joins_costs_no_message_for_each_pair(star):
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(10):
            await stack.enter_async_context(star.join())
        await star.hub.cluster_statistics()  # A round trip to each.
        assert star.proxy.traffic.count(b'"type":"peers"') == 11  # The greetings.


async def test_a_request_does_not_wait_for_the_next_round(star):
    async with star.join() as far:
        turn = await reaches(await far.start_turn(forever))
        assert (await star.near.stop_turn(turn.id)).status == "stopped"
    async with star.join() as far:
        assert await star.near.send((await far.start_turn(forever)).id, "hello")


async def test_a_subscriber_does_not_wait_for_the_next_round(star):
    async with star.near.subscribe() as events, star.join() as far:
        await eventually(lambda: far._runner.bus.forward)
        turn = await far.start_turn(nothing)
        assert (await anext(events)).turn_id == turn.id


async def test_old_news_of_a_broken_link_ends_no_later_watch_or_subscription(star):
    async def echo():
        emit("ready")
        emit(await eventually(inbox))

    async with star.join() as far:
        turn, first = (
            await star.near.start_turn(echo),
            far._cluster.mesh.route(star.hub._runner.ids.node),
        )
        star.proxy.drop_connections()
        await eventually(
            lambda: far._cluster.mesh.route(star.hub._runner.ids.node) not in (None, first)
        )
        async with far.watch(turn.id) as values, far.subscribe() as events:
            assert (await anext(values)).value == "ready"
            assert await star.near.send((await far.start_turn(forever)).id, "asks for news")
            await star.near.send(turn.id, "again")
            with trio.fail_after(10):
                assert (await anext(values)).value == ["again"]
                while (await anext(events)).turn_id != turn.id:
                    pass
