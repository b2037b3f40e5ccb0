"""Several nodes on one store, with no relay: guarantees 14, 15, 17 and 20."""

import collections
import itertools
import signal
import time

import pytest
import trio

import trioturns
from tests.helpers import deaf, eventually, forever, nothing, reaches, worker
from trioturns import Lane, open_node
from trioturns._node import supervisor
from trioturns._store.news import KeyGone
from trioturns._store.sql import Member, SqlStore

from .helpers import pause_between_writes, query

LANES = {"shared": Lane(1, shared=True)}


def only_on(kind):
    """For a test that waits for seconds, and whose subject is the same on both databases."""
    return pytest.mark.parametrize("store", [kind], indirect=True)


@pytest.fixture
async def pair(store):
    async with (
        open_node(name="a", store=store, lanes=LANES) as a,
        open_node(name="b", store=store, lanes=LANES) as b,
    ):
        yield a, b


@pytest.mark.parametrize("if_busy", ["reject", "queue", "replace"])
async def test_50_starts_on_one_key_over_two_nodes(pair, if_busy):
    inside, answers = [], collections.Counter()

    async def body():
        inside.append(1)
        trioturns.defer(inside.pop)
        assert len(inside) == 1
        await trio.sleep(0.002)

    async def start(node):
        try:
            ending = await (await node.start_turn(body, keys=["k"], if_busy=if_busy)).wait()
            answers[ending.crash or ending.status] += 1
        except trioturns.Busy:
            answers["busy"] += 1

    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(start, pair[number % 2])
    allowed = {"reject": {"busy"}, "queue": set(), "replace": {"replaced", "never_started"}}
    assert answers.total() == 50 and answers["completed"] >= 1
    assert set(answers) <= allowed[if_busy] | {"completed"}


async def test_opposite_key_orders_do_not_deadlock(pair):
    async def churn(node, keys):
        for _ in range(15):
            await node.run_turn(nothing, keys=keys, if_busy="queue")

    with trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(churn, pair[0], ["a", "b"])
            nursery.start_soon(churn, pair[1], ["b", "a"])
    assert [node.statistics().endings["completed"] for node in pair] == [15, 15]


async def test_a_shared_lane_counts_abandoned_work_on_another_node(pair):
    a, b = pair
    over = trio.Event()

    async def stuck():
        with trio.CancelScope(shield=True):
            await over.wait()

    first = await reaches(await a.start_turn(stuck, lane="shared", grace=0))
    second = await b.start_turn(forever, lane="shared")
    assert (await b.stop_turn(first.id)).state == "abandoned"
    assert second.state == "queued"
    over.set()
    await reaches(second)
    third = await a.start_turn(nothing, lane="shared")
    b.lanes["shared"].limit = 2
    assert ((await third.wait()).status, a.lanes["shared"].limit) == ("completed", 2)


async def test_a_stop_goes_through_the_store_and_checks_the_owner(pair):
    async def body():
        trioturns.defer(cleaned_up.append, True)
        trioturns.defer(trio.sleep, 0.05)
        await forever()

    (a, b), cleaned_up = pair, []
    turn = await reaches(await a.start_turn(body, owner="ann", keys=["k"], tags={"n": 1}))
    [listed] = await b.turns(owner="ann")
    assert (listed.id, listed.node, listed.state) == (turn.id, "a", "running")
    assert (listed.keys, listed.tags, await b.turns(key="x")) == (("k",), {"n": 1}, [])
    for by in (None, "bob"):
        assert (await b.stop_turn(turn.id, by=by)).state == "unknown"
    assert turn.state == "running"
    with pytest.raises(trioturns.Unreachable, match="relay"):
        async with b.watch(turn.id, by="ann"):
            pass
    for _ in range(2):
        receipt = await b.stop_turn(turn.id, by="ann", reason="gone")
        assert (receipt.state, receipt.status, cleaned_up) == ("ended", "gone", [True])
    assert (await b.stop_turn("0123456789abcdef-7")).state == "unknown"


@pytest.mark.parametrize("resume", [None, 1])
async def test_a_receipt_from_the_store_counts_what_the_turn_has_left(store, nursery, resume):
    async def body():
        nursery.start_soon(forever)
        nursery.start_soon(forever)
        await forever()

    async with open_node(store=store, resumable={"body": body}) as a, open_node(store=store) as b:
        turn = await reaches(await a.start_turn(body, keys=["k"], resume=resume))
        [first], late = await b.stop_key("k"), await b.stop_turn(turn.id)
        assert (first.left, late.left, (await turn.wait()).left) == (2, 2, 2)


async def test_force_goes_through_the_store(pair):
    a, b = pair
    turn = await reaches(await a.start_turn(forever, stop_mode="ask", grace=3600))
    assert (await b.stop_turn(turn.id, wait=False)).state == "pending"
    await reaches(turn, "stopping")
    assert (await b.stop_turn(turn.id, force=True)).status == "stopped"


async def test_stop_key_reaches_every_node_and_lets_no_waiter_begin(pair):
    a, b = pair
    turns = [await node.start_turn(forever, keys=["k"], if_busy="queue") for node in (a, b, a, b)]
    await reaches(turns[0])
    receipts = await a.stop_key("k", reason="gone")
    assert [receipt.turn_id for receipt in receipts] == [turn.id for turn in turns]
    assert [receipt.status for receipt in receipts] == ["gone"] + ["never_started"] * 3


async def test_every_other_node_hears_of_a_key_that_is_gone(store):
    heard = []
    listener = SqlStore(store, Member("0123", "idle", 30, False, 0, lambda: False), read_only=False)
    async with open_node(store=store) as node, listener.joined(heard.append, lambda: None):
        await node.stop_key("only stopped")
        for by in ("ann", None, "no\0body", trioturns.SYSTEM):
            await node.stop_key("ключ", reason="gone", by=by)
        await eventually(lambda: KeyGone("ключ", trioturns.SYSTEM) in heard)
    gone = [(news.key, news.by) for news in heard if isinstance(news, KeyGone)]
    assert gone == [("ключ", by) for by in ("ann", None, None, trioturns.SYSTEM)]


TURNS = [
    {"keys": ["k"], "lane": "shared", "owner": "ann", "tags": {"chat": "7"}},
    {"keys": ["k"], "if_busy": "queue"},
]


async def test_a_killed_nodes_turns_end_as_lost_exactly_once(store):
    ended = []
    async with (
        open_node(store=store, lease=2, lanes=LANES, on_end=ended.append) as a,
        open_node(store=store, lease=2, on_end=ended.append),
        worker(store=store, lease=2, turns=TURNS) as victim,
    ):
        successor = await a.start_turn(nothing, keys=["k"], lane="shared", if_busy="queue")
        await victim.kill()
        assert (await successor.wait()).status == "completed"
        receipt = await a.stop_turn(victim.turn_ids[0], by="ann")
        usage = await a.usage(owner="ann")
    lost, queued = sorted(ended[:-1], key=lambda ending: ending.status)
    assert [lost.turn_id, queued.turn_id] == victim.turn_ids
    assert (lost.status, lost.notice, lost.owner, lost.tags) == (
        "lost",
        "interrupted",
        "ann",
        {"chat": "7"},
    )
    assert (queued.status, queued.notice, receipt.status) == ("never_started", None, "lost")
    assert [(call.accuracy, call.output_tokens) for call in lost.calls] == [("unknown", 20)]
    assert (usage.unknown.calls, usage.calls) == (1, 1)


@only_on("sqlite")
async def test_the_next_node_to_start_recovers_but_an_observer_does_not(store):
    async with worker(store=store, lease=1, turns=TURNS[:1]) as victim:
        await victim.kill()
    await trio.sleep(1.1)
    async with open_node(store=store, recover=False) as observer:
        assert [turn.id for turn in await observer.turns()] == victim.turn_ids
        assert (
            await observer.stop_turn(victim.turn_ids[0], by="ann", wait=False)
        ).state == "pending"
    ended = []
    async with open_node(store=store, on_end=ended.append) as node:
        await node.run_turn(nothing, keys=["k"])
    assert [ending.status for ending in ended] == ["lost", "completed"]


@only_on("postgres")
async def test_on_end_is_run_again_if_the_survivor_dies_in_it(store):
    async with worker(store=store, lease=1, turns=TURNS[:1]) as first:
        async with worker(store=store, lease=1, on_end_takes=25) as second:
            await first.kill()
            assert await second.line() == "on_end lost"
    ended = []
    async with open_node(store=store, lease=1, on_end=ended.append):
        await eventually(lambda: ended)
    assert [(ending.turn_id, ending.status) for ending in ended] == [(first.turn_ids[0], "lost")]


async def test_a_node_paused_past_its_lease_cannot_commit(store):
    turns = [{"keys": ["k"], "body": "commit_when_told"}]
    async with (
        open_node(store=store, lease=2, on_end=lambda ending: None) as node,
        worker(store=store, lease=2, turns=turns) as old,
    ):
        pause_between_writes(old, store)
        successor = await reaches(await node.start_turn(forever, keys=["k"], if_busy="queue"))
        await old.say("go")
        old.signal(signal.SIGCONT)
        lines = [await old.line()]
        while not lines[-1].startswith("on_end"):
            lines.append(await old.line())
        assert "committed" not in lines and lines[-1] == "on_end lost"
        await trio.sleep(0.2)  # Its late release must not free the key again.
        with pytest.raises(trioturns.Busy) as caught:
            await node.start_turn(nothing, keys=["k"])
        assert caught.value.turn_id == successor.id


@only_on("postgres")
async def test_a_stop_for_a_paused_node_is_pending_and_lands_later(store):
    async with open_node(store=store) as node, worker(store=store, turns=[{}]) as app:
        pause_between_writes(app, store)
        assert (await node.stop_turn(app.turn_ids[0])).state == "pending"
        app.signal(signal.SIGCONT)
        assert await app.line() == "on_end stopped"


@only_on("sqlite")
async def test_a_draining_node_keeps_its_lease(store):
    async with open_node(store=store, lease=2):
        async with open_node(store=store, lease=2, drain=10) as draining:
            turn = await draining.start_turn(deaf, 2.5)
    assert (await turn.wait()).status == "completed"


async def test_many_nodes_create_the_schema_at_once(store):
    opened = []

    async def join():
        async with open_node(store=store) as node:
            opened.append(await node.run_turn(nothing))

    async with trio.open_nursery() as nursery:
        for _ in range(12):
            nursery.start_soon(join)
    assert len(opened) == 12


@only_on("sqlite")
async def test_a_stop_that_comes_during_cleanup_waits_for_it(pair):
    async def body():
        trioturns.defer(trio.sleep, 2)

    turn = await reaches(await pair[0].start_turn(body), "finalizing")
    assert (await pair[1].stop_turn(turn.id)).status == "completed"


async def test_no_wait_is_enough_for_a_shared_lane_with_room(pair, monkeypatch):
    monkeypatch.setattr(supervisor, "WRITE_ALLOWANCE", 60)  # However slow the machine is.
    a, b = pair
    holder = await a.start_turn(forever, lane="shared", queue_timeout=0)
    await reaches(holder)
    with trio.fail_after(20):
        ending = await (await b.start_turn(nothing, lane="shared", queue_timeout=0)).wait()
    assert (ending.status, ending.reason) == ("never_started", "deadline")


async def test_work_that_has_ended_is_no_longer_called_abandoned(pair):
    a, b = pair
    work_over, cleaned_up = trio.Event(), trio.Event()

    async def body():
        trioturns.defer(cleaned_up.wait)
        with trio.CancelScope(shield=True):
            await work_over.wait()

    turn = await reaches(await a.start_turn(body))
    assert (await a.stop_turn(turn.id, force=True)).state == "abandoned"
    work_over.set()
    await reaches(turn, "finalizing")
    await a.usage()  # A round trip, so that the store has what this node knows.
    receipt, held = await b.stop_turn(turn.id, wait=False), a.statistics().held
    cleaned_up.set()
    assert (receipt.state, held) == ("stopping", 0)


async def test_a_child_never_waits_for_a_lane_that_another_node_has_filled(pair):
    async def parent():
        with pytest.raises(trioturns.LaneFull):
            await b.start_turn(nothing, lane="shared", keys=["k"])
        await b.run_turn(nothing, keys=["k"])

    a, b = pair
    await reaches(await a.start_turn(forever, lane="shared"))
    await b.run_turn(parent)


async def test_turns_are_listed_oldest_first_however_late_the_stores_answer_is_read(store):
    async def keep_the_loop_busy():
        while True:
            time.sleep(0.03)
            await trio.lowlevel.checkpoint()

    async with open_node(store=store) as a, open_node(store=store) as b:
        turns = []
        for node in (a, b, a):
            turns.append(await node.start_turn(forever, keys=["k"], if_busy="queue"))
            await trio.sleep(0.002)  # SQLite's clock has only milliseconds.
        await a.start_turn(keep_the_loop_busy, keys=["busy"])
        for node in (a, b):
            assert [turn.id for turn in await node.turns(key="k")] == [turn.id for turn in turns]


async def test_turns_that_were_stored_together_are_listed_in_their_order(store):
    async with open_node(store=store) as a, open_node(store=store) as b:
        turns = [await a.start_turn(forever, keys=["k"], if_busy="queue") for _ in range(40)]
        query(store, "UPDATE trioturns_turns SET registered_at = 1800000")  # As in one batch.
        for node, key in itertools.product((a, b), (None, "k")):
            assert [turn.id for turn in await node.turns(key=key)] == [turn.id for turn in turns]
