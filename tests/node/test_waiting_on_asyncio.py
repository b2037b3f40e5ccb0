"""asyncio's own ways to wait for a task that asks a question."""

import asyncio

import anyio
import pytest

import trioturns
from tests.helpers import begin

from .test_waiting import approval, first_events

pytestmark = pytest.mark.asyncio_only


async def by_gather():
    await asyncio.gather(approval(), approval("other"))


async def by_task_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(approval())


async def by_task():
    await asyncio.create_task(approval())


async def by_wait():
    await asyncio.wait([asyncio.create_task(approval())])


async def by_wait_for():
    await asyncio.wait_for(approval(), 100)


@pytest.mark.parametrize("body", [by_gather, by_task_group, by_task, by_wait, by_wait_for])
async def test_waiting_for_a_task_that_asks_is_no_work(node, body):
    assert (await begin(node, body)).state == "waiting"


async def test_a_task_that_gives_up_on_the_asker_ends_the_wait(node, autojump_clock):
    async def body():
        asker = asyncio.create_task(approval())
        await asyncio.wait([asker], timeout=5)
        await asyncio.sleep(5)
        await asker

    turn, states = await begin(node, body, lane="one"), []
    for _ in range(3):
        states.append((turn.state, node.lanes["one"].statistics().in_use))
        await anyio.sleep(6)
    assert states == [("waiting", 0), ("running", 1), ("waiting", 0)]


async def test_the_question_of_a_bare_task_ends_with_the_turn(any_store):
    async def body():
        tasks.append(asyncio.create_task(approval()))
        await first_events(node, trioturns.current_turn().id, 1)

    tasks = []
    async with trioturns.open_node(store=any_store) as node:
        turn = await node.start_turn(body)
        await turn.wait()
        assert not await node.answer(turn.id, "ok", "late")
        with pytest.raises(TimeoutError):
            await tasks[0]


async def test_a_bare_task_does_not_wait_for_a_message_to_a_turn_that_is_over(node, autojump_clock):
    async def body():
        listener = asyncio.create_task(trioturns.receive())
        await asyncio.sleep(1)
        return listener

    listener = await node.run_turn(body)
    with pytest.raises(RuntimeError, match="is over"), anyio.fail_after(1):
        await listener
