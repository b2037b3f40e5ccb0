"""Turns on a loop that has `asyncio.eager_task_factory`."""

import asyncio
import sys

import anyio
import pytest

import trioturns
from tests.helpers import begin, forever

pytestmark = [
    pytest.mark.asyncio_only,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12"),
]


@pytest.fixture
async def eager_node(node):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    return node


@pytest.fixture(autouse=True)
def skip_what_uvloop_cannot(loop_name):
    if loop_name == "uvloop" and sys.version_info[:2] == (3, 13):
        pytest.skip("uvloop passes eager_start, which this Python's eager factory does not take")


async def ask():
    await trioturns.ask_user("may I?")


@pytest.mark.parametrize(
    ("in_group", "in_body", "state"), [(forever, ask, "running"), (ask, None, "waiting")]
)
async def test_the_tasks_of_an_anyio_group_are_the_turns(eager_node, in_group, in_body, state):
    async def body():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(in_group)
            if in_body is not None:
                await in_body()

    assert (await begin(eager_node, body)).state == state
    assert asyncio.get_running_loop().get_task_factory() is asyncio.eager_task_factory


async def test_a_cancel_method_that_the_bodys_first_line_kept_waits_for_a_step(
    eager_node, autojump_clock
):
    async def body():
        asyncio.get_running_loop().call_later(1, asyncio.current_task().cancel)
        with trioturns.must_finish():
            await asyncio.sleep(2)
            log.append("written")
        await forever()

    log = []
    turn = await eager_node.start_turn(body)
    assert ((await turn.wait()).status, log) == ("stopped", ["written"])


async def test_a_task_counts_once_after_a_turn_has_saved_and_restored_the_factory(
    eager_node, autojump_clock
):
    async def body():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(loop.get_task_factory())
        tasks.append(asyncio.create_task(forever()))
        await forever()

    tasks = []
    turn = await begin(eager_node, body)
    turn.stop()
    assert (await turn.wait()).left == 1
    tasks[0].cancel()
