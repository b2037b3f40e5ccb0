"""`emit` and `watch`, `send` and `inbox`, `subscribe` and `turns`: here and from afar."""

import contextlib
import tracemalloc

import pytest
import trio

import trioturns
from tests.helpers import SECRET, eventually, forever, nothing, reaches, worker
from tests.relay.conftest import dialling, listening, open_pair
from trioturns import emit, open_node
from trioturns._node import events as events_module
from trioturns._node import feeds, requests, watching


@pytest.fixture(params=["same node", "direct", "hub"])
async def pair(request):
    async with open_pair(request.param == "hub") as opened:
        if request.param == "same node":
            opened.near = opened.far
        yield opened


async def count(up_to, pause=0):
    for number in range(1, up_to + 1):
        emit(number)
        if pause:
            await trio.sleep(pause)


async def read_all(node, turn_id, **options):
    async with node.watch(turn_id, **options) as events:
        return [(event.seq, event.value, event.status) async for event in events]


async def test_a_watcher_gets_every_value_and_then_the_status(pair):
    async def body():
        value = {"list": [1.5, None, True], "text": "é\ud800\x1b"}
        emit(value)
        value["list"].clear()
        await trio.sleep(0.02)
        emit((1, 2))

    turn = await pair.far.start_turn(body)
    values = {"list": [1.5, None, True], "text": "é\ud800\x1b"}, [1, 2]
    expected = [(1, values[0], None), (2, values[1], None), (3, None, "completed")]
    assert await read_all(pair.near, turn.id) == expected
    assert (await turn.wait()).partial == values
    for after in range(4):
        assert await read_all(pair.near, turn.id, after=after) == expected[after:]
    with pytest.raises(trioturns.EventsMissed):
        await read_all(pair.near, turn.id, after=4)
    with pytest.raises(trioturns.UnknownTurn):
        await read_all(pair.near, turn.id + "0")


async def test_a_watcher_drops_after_3_and_resumes_on_another_node(pair):
    turn = await pair.far.start_turn(count, 10_000, 0.002)
    async with pair.far.watch(turn.id) as events:
        seen = [(await anext(events)).value for _ in range(3)]
    async with pair.near.watch(turn.id, after=3) as events:
        seen += [(await anext(events)).value for _ in range(3)]
        assert turn.state == "running"
        await pair.near.stop_turn(turn.id)
        *rest, last = [event async for event in events]
    assert seen + [event.value for event in rest] == list((await turn.wait()).partial)
    assert (last.seq, last.status) == (len(seen) + len(rest) + 1, "stopped")


async def test_a_watch_has_no_gap_or_repeat_across_broken_links(pair):
    turn, seen = await pair.far.start_turn(count, 300, 0.001), []
    async with pair.near.watch(turn.id) as events:
        async for event in events:
            seen.append(event.value)
            if event.seq in (5, 100):
                pair.proxy.drop_connections()
    assert seen == [*range(1, 301), None]


async def test_a_watch_goes_on_while_the_turns_node_drains(nursery):
    async def drain(url, task_status):
        async with open_node(relay=dialling(url), drain=0.3) as node:
            await node.relay.wait_connected(1)
            task_status.started(await node.start_turn(count, 10_000, 0.001))

    async with open_node(relay=listening()) as node:
        turn = await nursery.start(drain, node.relay.url)
        *values, last = await read_all(node, turn.id)
    assert (tuple(value for _, value, _ in values), last[2]) == (
        (await turn.wait()).partial,
        "shutdown",
    )


async def test_a_watcher_that_stops_reading_costs_no_memory_and_delays_nothing(pair):
    async def flood():
        for _ in range(3000):
            emit(piece)
        await forever()

    piece = "x" * 10_000  # One string, so that the turn's own log is small.
    turn = await reaches(await pair.far.start_turn(flood))
    tracemalloc.start()
    try:
        async with pair.near.watch(turn.id) as events:
            await trio.sleep(0.2)
            assert (await pair.near.stop_turn(turn.id)).status == "stopped"
            assert tracemalloc.get_traced_memory()[1] < 5_000_000
            tracemalloc.stop()
            assert sum([event.value == piece async for event in events]) == 3000
    finally:
        tracemalloc.stop()


async def test_a_watch_of_a_killed_node_ends_as_lost(store):
    relay = {"secret": SECRET, "listen": "127.0.0.1:0"}
    async with (
        open_node(store=store, relay=dialling(), lease=2) as node,
        worker(store=store, relay=relay, lease=2, turns=[{}]) as app,
        node.watch(app.turn_ids[0]) as events,
    ):
        assert (await anext(events)).value == "working"
        await app.kill()
        assert [(event.seq, event.status) async for event in events] == [(2, "lost")]


async def test_with_no_store_a_watch_of_a_vanished_node_raises(monkeypatch):
    monkeypatch.setattr(watching, "RECONNECT_TIMEOUT", 0.1)
    async with open_pair() as pair:
        turn = await pair.far.start_turn(forever)
        async with pair.near.watch(turn.id) as events, pair.proxy.cut():
            with pytest.raises(trioturns.Unreachable):
                await anext(events)


async def test_replay_lasts_a_minute(node, autojump_clock):
    turn = await node.start_turn(count, 1)
    await trio.sleep(60)
    assert len(await read_all(node, turn.id)) == 2
    await trio.sleep(0.1)
    with pytest.raises(trioturns.UnknownTurn):
        await read_all(node, turn.id)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    "value",
    [object(), b"bytes", float("nan"), "x" * (2**20 + 1), nested(65), nested(5000)],
    ids=type,
)
async def test_what_is_no_json_or_too_large_is_refused(node, value):
    with pytest.raises((TypeError, ValueError)):
        emit(value)
    with pytest.raises((TypeError, ValueError)):
        await node.send("any", value)


async def test_the_largest_values_cross_the_relay(pair):
    async def echo():
        await go.wait()
        for message in trioturns.inbox():
            emit(message)

    go, values = trio.Event(), ["🔑" * 2**20, nested(64)]
    turn = await pair.far.start_turn(echo)
    for value in values:
        assert await pair.near.send(turn.id, value)
    go.set()
    assert [value for _, value, _ in await read_all(pair.near, turn.id)][:2] == values


async def test_messages_are_read_in_order_or_come_back_unread(pair):
    async def body():
        await eventually(lambda: read.extend(trioturns.inbox()) or len(read) == 2)
        await forever()

    read = []
    turn = await pair.far.start_turn(body)
    assert await pair.near.send(turn.id, "one") and await pair.near.send(turn.id, {"two": 2})
    await eventually(lambda: len(read) == 2)
    assert await pair.near.send(turn.id, "three")
    turn.stop()
    assert not await pair.near.send(turn.id, "too late")
    assert (read, (await turn.wait()).unread) == (["one", {"two": 2}], ("three",))


async def test_an_inbox_is_bounded(node):
    turn = await node.start_turn(forever)
    assert [await node.send(turn.id, n) for n in range(1001)] == [True] * 1000 + [False]


async def test_a_message_whose_answer_is_lost_is_not_called_undelivered():
    async with open_pair() as pair:
        turn = await pair.near.start_turn(forever)
        pair.proxy.cut_on_reply(b'"answer"')
        with pytest.raises(trioturns.Unreachable, match="may have arrived"):
            await pair.far.send(turn.id, "hello")
    assert (await turn.wait()).unread == ("hello",)


async def test_events_and_listings_come_from_every_node(pair):
    async with pair.near.subscribe("k") as of_key, pair.near.subscribe() as of_all:
        await pair.far.run_turn(nothing)
        turn = await reaches(await pair.far.start_turn(forever, keys=["k"], tags={"n": 1}))
        [listed] = await pair.near.turns()
        assert (listed.id, listed.node, listed.state, listed.keys) == (
            turn.id,
            "far",
            "running",
            ("k",),
        )
        assert (listed.tags, await pair.near.turns(owner="nobody")) == ({"n": 1}, [])
        assert {s.name: s.running for s in await pair.near.cluster_statistics()}["far"] == 1
        turn.stop("gone")
        events = [await anext(of_key) for _ in range(3)]
        assert [(e.turn_id, e.node, e.kind, e.reason, e.status) for e in events] == [
            (turn.id, "far", "started", None, None),
            (turn.id, "far", "stopping", "gone", None),
            (turn.id, "far", "finished", None, "gone"),
        ]
        assert [await anext(of_all) for _ in range(5)][2:] == events


async def test_a_subscription_covers_a_node_that_joins_later():
    async with open_node(relay=listening()) as node, node.subscribe() as events:
        async with open_node(name="late", relay=dialling(node.relay.url)) as late:
            await late.relay.wait_connected(1)
            await node.cluster_statistics()  # A round trip behind the subscription.
            await late.run_turn(nothing)
        assert [(await anext(events)).node for _ in range(2)] == ["late", "late"]


async def test_a_long_listing_comes_in_pages(pair):
    for _ in range(250):
        await pair.far.start_turn(forever)
    assert len(await pair.near.turns()) == 250


async def test_a_subscriber_that_falls_behind_is_told(node, monkeypatch):
    monkeypatch.setattr(events_module, "MAX_UNREAD_EVENTS", 3)
    async with node.subscribe() as events:
        for _ in range(3):
            await node.run_turn(nothing)
        assert len([await anext(events) for _ in range(3)]) == 3
        with pytest.raises(trioturns.EventsMissed):
            await anext(events)


async def test_the_end_of_a_stream_crosses_a_hub_before_the_news_that_its_node_has_gone(nursery):
    async def work_and_leave(task_status):
        async with open_node(relay=dialling(hub.relay.url)) as node:
            await node.relay.wait_connected(1)
            task_status.started(await node.start_turn(count, 10_000, 0.0005))
            await leave.wait()

    async with (
        open_node(relay=listening()) as hub,
        open_node(relay=dialling(hub.relay.url)) as node,
    ):
        for _ in range(8):
            leave = trio.Event()
            async with node.watch((await nursery.start(work_and_leave)).id) as events:
                async for event in events:
                    if event.seq == 5:
                        leave.set()
            assert event.status == "shutdown"


@pytest.mark.parametrize("kept", [10, 1])
async def test_events_during_a_broken_link_are_replayed_or_reported_missing(monkeypatch, kept):
    monkeypatch.setattr(feeds, "REPLAY_EVENTS", kept)
    async with open_pair() as pair, pair.near.subscribe() as events:
        async with pair.proxy.cut():
            await eventually(lambda: not pair.near.statistics().links)
            await pair.far.run_turn(nothing)
        with contextlib.nullcontext() if kept == 10 else pytest.raises(trioturns.EventsMissed):
            assert [(await anext(events)).kind for _ in range(2)] == ["started", "finished"]


async def test_a_lost_turns_values_are_a_gap_and_a_queued_one_just_ends(tmp_path):
    store, relay = tmp_path / "db", {"secret": SECRET, "listen": "127.0.0.1:0"}
    turns = [{"keys": ["k"]}, {"keys": ["k"], "if_busy": "queue"}]
    async with (
        open_node(store=store, relay=dialling(), lease=2) as node,
        worker(store=store, relay=relay, lease=2, turns=turns) as app,
    ):
        await app.kill()
        await node.run_turn(nothing, keys=["k"], if_busy="queue")
        with pytest.raises(trioturns.EventsMissed):
            await read_all(node, app.turn_ids[0])
        assert await read_all(node, app.turn_ids[1]) == [(1, None, "never_started")]
        assert await read_all(node, app.turn_ids[1], after=1) == []


async def test_a_watcher_that_has_caught_up_after_a_large_value_gets_the_next():
    async def body():
        emit("x" * feeds.ACK_BYTES)
        await go.wait()
        emit("next")

    go = trio.Event()
    async with open_pair() as pair:
        turn = await pair.far.start_turn(body)
        async with pair.near.watch(turn.id) as events:
            await anext(events)
            with trio.move_on_after(0.01):
                await anext(events)  # This confirms what it has read.
            await pair.near.turns()  # A round trip behind that.
            go.set()
            assert [event.value async for event in events] == ["next", None]


async def test_one_subscriber_leaving_does_not_end_anothers_events():
    async with open_pair() as pair, pair.near.subscribe() as events:
        async with pair.near.subscribe():
            pass
        await pair.far.run_turn(nothing)
        assert [(await anext(events)).kind for _ in range(2)] == ["started", "finished"]


async def test_a_listing_leaves_out_a_node_whose_link_breaks_in_it():
    async with open_pair() as pair:
        await pair.near.start_turn(forever)
        own = await pair.far.start_turn(forever)
        pair.proxy.cut_on_reply(b'"turns"')
        assert [turn.id for turn in await pair.far.turns()] == [own.id]


async def test_a_message_for_a_node_out_of_reach_is_not_delivered(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE", 0.01)
    async with open_pair() as pair:
        turn = await pair.far.start_turn(forever)
        async with pair.proxy.cut():
            await eventually(lambda: not pair.near.statistics().links)
            assert await pair.near.send(turn.id, "hello") is False
    assert (await turn.wait()).unread == ()


async def test_the_store_tells_a_turn_out_of_reach_from_an_unknown_one(tmp_path, monkeypatch):
    async with open_node(store=tmp_path / "db", relay=dialling()) as gone:
        turn = await gone.start_turn(count, 1)
        await turn.wait()
    async with open_node(store=tmp_path / "db", relay=dialling()) as node:
        with pytest.raises(trioturns.UnknownTurn):
            await read_all(node, turn.id + "0", by=trioturns.SYSTEM)
        monkeypatch.setattr(watching, "PATIENCE", 0.05)
        with pytest.raises(trioturns.Unreachable):
            await read_all(node, turn.id)
