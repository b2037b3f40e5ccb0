"""What must hold with no option set: bounded memory, true statuses, and no turn of another's."""

import contextlib
import tracemalloc

import anyio
import pytest

import trioturns
from tests.helpers import begin, forever, nothing
from trioturns._node import recent

pytestmark = pytest.mark.any_loop


async def replay(node, turn, after=0):
    async with node.watch(turn.id, after=after) as events:
        return [event.status or event.value async for event in events]


async def test_memory_follows_the_encoded_size(node):
    async def body():
        for _ in range(10):
            trioturns.emit([{"x": 1, "y": []}] * 2000)  # 30 kB.

    tracemalloc.start()
    try:
        ending = await (await node.start_turn(body)).wait()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 450_000
    assert ending.partial == ([{"x": 1, "y": []}] * 2000,) * 10


async def test_ended_turns_keep_only_so_many_bytes_and_the_oldest_go_first(node, monkeypatch):
    async def body():
        trioturns.emit("é" * 500)

    monkeypatch.setattr(recent, "KEEP_BYTES", 2500)
    turns = []
    for _ in range(3):
        await (turn := await node.start_turn(body)).wait()
        turns.append(turn)
    with pytest.raises(trioturns.UnknownTurn):
        await replay(node, turns[0])
    assert await replay(node, turns[0], after=1) == ["completed"]  # It has missed nothing.
    assert (await node.stop_turn(turns[0].id)).status == "completed"
    assert [await replay(node, turn) for turn in turns[1:]] == [["é" * 500, "completed"]] * 2


@pytest.mark.parametrize("late", [False, True, "second"])
async def test_a_turn_that_is_gone_drops_its_values_at_once(node, autojump_clock, late):
    async def body():
        trioturns.emit("private")
        await anyio.sleep(1)

    turn = await begin(node, body)
    if late == "second":
        turn.stop()
        turn.stop("gone")
    if late:
        await turn.wait()
    if late != "second":
        await node.stop_turn(turn.id, reason="gone")
    with pytest.raises(trioturns.UnknownTurn):
        await replay(node, turn)


@pytest.mark.parametrize("reason", ["lost", "shutdown", "deadline", "over_budget", "replaced"])
async def test_a_status_cannot_be_forged(node, reason):
    async def body():
        raise trioturns.Stopped(reason)

    with pytest.raises(ValueError, match="'stopped' or 'gone'"):
        trioturns.StopSource().stop(reason)
    ending = await (await node.start_turn(body)).wait()
    assert (ending.status, ending.notice) == ("stopped", None)


async def test_a_shared_lane_needs_a_store():
    with pytest.raises(ValueError, match="shared lane needs a store"):
        async with trioturns.open_node(lanes={"l": trioturns.Lane(1, shared=True)}):
            pass


@pytest.mark.parametrize("how", ["detach", "on_end", "intake"])
async def test_a_turn_that_an_owned_turn_starts_keeps_the_owner(autojump_clock, how):
    async def body():
        if how == "detach":
            await node.start_turn(forever, detach=True)
        elif how == "intake":
            rows = node.intake(anyio.sleep, [9], lane="l", keys=lambda row: ["k"], detach=True)
            async with rows as results:
                await anext(results)

    async def on_end(ending):
        if how == "on_end" and ending.status == "completed":
            await node.start_turn(forever)

    async with trioturns.open_node(on_end=on_end, lanes={"l": 1}) as node:
        first = await node.start_turn(body, owner="ann")
        await anyio.sleep(1)
        [other] = [turn for turn in await node.turns() if turn.id != first.id]
        assert (other.owner, (await node.stop_turn(other.id, by="bob")).state) == ("ann", "unknown")


async def test_one_id_tells_nothing_of_the_next(node):
    numbers = [int((await node.start_turn(nothing)).id.split("-")[1]) for _ in range(50)]
    ordered = sorted(numbers)
    assert numbers != ordered and min(map(int.__sub__, ordered[1:], ordered)) > 1_000_000


# trio warns of each generator that it has to close.
@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected:ResourceWarning")
@pytest.mark.parametrize("resource", ["watch", "subscribe", "intake"])
@pytest.mark.parametrize("how", ["a stop", "a break", "an exit stack"])
async def test_a_block_is_safe_in_a_generator_and_in_an_exit_stack(
    node, autojump_clock, resource, how
):
    def block():
        if resource == "intake":
            return node.intake(anyio.sleep, [0, 1000], lane="two")
        return node.watch(sibling.id) if resource == "watch" else node.subscribe()

    async def generator():
        async with block():
            yield

    async def enter(stack):
        await stack.enter_async_context(block())

    async def body():
        if how == "an exit stack":
            async with contextlib.AsyncExitStack() as stack, anyio.create_task_group() as tasks:
                tasks.start_soon(enter, stack)
        else:
            async for _ in generator():
                await anyio.sleep(1 if how == "a break" else 1000)
                break

    sibling, turn = await node.start_turn(anyio.sleep, 10), await node.start_turn(body)
    await anyio.sleep(5)
    await node.stop_turn(turn.id)
    ending = await turn.wait()
    assert (ending.status, ending.crash) == ("stopped" if how == "a stop" else "completed", None)
    assert (await sibling.wait()).status == "completed"
    assert (anyio.current_time(), await node.turns()) == (10, [])
