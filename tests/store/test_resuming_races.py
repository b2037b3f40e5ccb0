"""Guarantees 40 and 41, where a handover meets an outage, a commit, a stop or a child."""

import sys

import pytest
import trio

import trioturns
from tests.helpers import eventually, forever, nothing
from trioturns import ask_user, current_turn, save_progress
from trioturns._store import outbox
from trioturns._store.database import StoreFault
from trioturns._store.resumables import Resumables

from .helpers import locked, query
from .test_resuming import closing, cluster  # noqa: F401 (a fixture)

# ruff: noqa: F811 (Tests name the fixture.)


async def judged_dead(store, name):
    """End a node's lease as a long pause would, and wait until another has taken its turns."""
    [(node,)] = query(store, f"SELECT id FROM trioturns_nodes WHERE name = '{name}'")
    turns = f"SELECT id FROM trioturns_turns WHERE node = '{node}' AND ended_at IS NULL"

    def taken():
        # Each time, since the node is not really paused, and may renew before it is judged.
        query(store, f"UPDATE trioturns_nodes SET expires = 1 WHERE id = '{node}' AND expires > 1")
        return not query(store, turns)

    await eventually(taken)


@closing
async def test_a_commit_that_the_store_never_had_ends_nothing(cluster):
    async def body():
        if current_turn().attempt == 1:
            async with trioturns.commit():
                await judged_dead(cluster.store, "old")
        else:
            await forever()

    old = await cluster.open(body, name="old", lanes={"a": 1})
    await cluster.open(lease=1.2)
    turn = await old.start(lane="a")
    status = (await turn.wait()).status
    await eventually(lambda: len(cluster.runs) == 2)
    assert (status, cluster.endings) == ("handed_over", [])
    assert (await old.stop_turn(turn.id)).status == "stopped"


@closing
async def test_a_value_that_an_outage_has_lost_is_made_again(cluster):
    async def body():
        await release.wait()
        return "the value"

    release, node = trio.Event(), await cluster.open(body, lease=1.2)
    turn = await node.start()
    await eventually(lambda: cluster.runs)
    async with locked(cluster.store):
        release.set()
        assert (await turn.wait()).status == "handed_over"
    assert (await cluster.ended()).unwrap() == "the value"


@closing
async def test_a_survivor_never_reports_completed_without_the_value(cluster):
    async def body():
        old.start_drain()
        trioturns.defer(judged_dead, cluster.store, "old")
        return "the value"

    # It drains and recovers nothing, or it might claim the turn back, and end it with the value.
    old = await cluster.open(body, name="old", on_end=None, relay=None, drain=60, recover=False)
    await cluster.open(lease=1.2)
    await old.start()
    assert (await cluster.ended()).status == "lost"


@closing
async def test_progress_that_is_saved_as_a_waiting_turn_leaves_keeps_its_deadline(cluster):
    async def body():
        if current_turn().attempt > 1:
            return current_turn().deadline - trio.current_time()
        try:
            await ask_user("sure?")
        finally:
            with trioturns.finalizer():
                await save_progress("asked")

    old = await cluster.open(body)
    turn = await old.start(timeout=100)
    await eventually(lambda: turn.state == "waiting")
    await cluster.close(old)
    await cluster.open(body)
    assert 90 < (await cluster.ended()).unwrap() < 100


@closing
async def test_a_body_that_exits_its_node_meets_a_death(cluster):
    async def body():
        sys.exit(3)

    await cluster.open(lease=1.2)
    for attempt in (1, 2):
        with pytest.raises(SystemExit):
            async with trioturns.open_node(store=cluster.store, resumable={"job": body}) as node:
                if attempt == 1:
                    await node.start_turn(body, resume=2)
                await forever()
    assert (await cluster.ended()).status == "lost"


@closing
async def test_a_queued_turn_meets_no_death_when_its_node_loses_its_lease(cluster):
    old = await cluster.open(nothing, lease=1.2, lanes={"one": 1})
    await old.start_turn(forever, lane="one")
    turn = await old.start(lane="one", resume=1)
    async with locked(cluster.store):
        await eventually(lambda: turn.state != "queued")
    await cluster.ended(2)
    assert [ending.status for ending in cluster.endings] == ["lost", "completed"]


@closing
async def test_the_stop_of_a_caller_that_is_cancelled_outlasts_a_death(cluster):
    async def body():
        caller.cancel()
        try:
            await forever()
        finally:
            with trioturns.finalizer():
                await trio.sleep(0.1)
                if current_turn().attempt == 1:
                    await judged_dead(cluster.store, "old")

    old = await cluster.open(body, name="old")
    await cluster.open(body, lease=1.2)
    with trio.CancelScope() as caller:
        await old.run_turn(old.job, resume=3)
    await eventually(lambda: cluster.endings or len(cluster.runs) > 1)
    assert ([ending.status for ending in cluster.endings], len(cluster.runs)) == (["stopped"], 1)


@pytest.mark.parametrize("asker", ["its node", "another"])
@closing
async def test_a_stop_lands_while_the_store_is_down(cluster, asker, monkeypatch):
    node, other = await cluster.open(forever), await cluster.open()
    await other.relay.wait_connected()
    turn = await node.start()
    await eventually(lambda: cluster.runs)
    monkeypatch.setattr(outbox, "CALLERS_PATIENCE", 2)
    async with locked(cluster.store):
        receipt = await (other if asker == "another" else node).stop_turn(turn.id)
        assert (receipt.state, turn.state) == ("stopping", "finalizing")
    assert (await cluster.ended()).status == "stopped"


@closing
async def test_stop_key_follows_a_turn_that_its_node_is_handing_over(cluster):
    async def body():
        trioturns.defer(trio.sleep, 0.3)
        await ask_user("sure?")

    old = await cluster.open(body, drain=60)
    await cluster.open(body)
    turn = await old.start(keys=["k"])
    await eventually(lambda: turn.state == "waiting")
    old.start_drain()
    assert [receipt.status for receipt in await old.stop_key("k")] == ["stopped"]


@closing
async def test_the_next_attempt_waits_until_the_dead_ones_children_are_released(cluster):
    async def body():
        if current_turn().attempt == 1:
            return await old.run_turn(forever_with_key)
        return await new.run_turn(nothing, keys=["child"])

    async def forever_with_key():
        await old.start_turn(forever, keys=["child"])
        started.set()

    async def slow_on_end(_):
        await trio.sleep(0.5)

    started = trio.Event()
    old = await cluster.open(body, name="old", on_end=None, relay=None, drain=60)
    turn = await old.start()
    await started.wait()
    old.start_drain()  # So that it does not resume the turn itself.
    new = await cluster.open(body)
    await cluster.open(lease=1.2, on_end=slow_on_end)
    await judged_dead(cluster.store, "old")
    await eventually(lambda: any(ending.turn_id == turn.id for ending in cluster.endings))
    assert cluster.endings[-1].status == "completed"


@closing
async def test_a_claim_whose_answer_is_lost_runs_the_turn_once(cluster, monkeypatch):
    async def body():
        if current_turn().attempt == 1:
            await forever()
        await trio.sleep(0.5)

    def take_once(self, *args):
        monkeypatch.setattr(Resumables, "_take", take)
        monkeypatch.setattr(outbox, "MAX_REQUESTS", 2)  # So that what follows is split.
        raise StoreFault("the connection broke")

    take, old = Resumables._take, await cluster.open(body)
    await old.start()
    await eventually(lambda: cluster.runs)
    await cluster.open(body, name="new")
    monkeypatch.setattr(Resumables, "_take", take_once)
    await cluster.close(old)
    await eventually(lambda: len(cluster.runs) == 2)
    await cluster.open(body, name="third")
    await cluster.ended()
    assert [name for name, _ in cluster.runs] == [None, "new"]


@pytest.mark.any_loop
@closing
async def test_its_own_node_can_stop_it(cluster):
    node = await cluster.open(forever)
    turn = await node.start(owner="ann")
    await eventually(lambda: cluster.runs)
    assert (await node.stop_turn(turn.id, by="bob")).state == "unknown"
    receipt = await node.stop_turn(turn.id, by="ann")
    assert (receipt.state, receipt.status) == ("ended", "stopped")
