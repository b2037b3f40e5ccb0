"""Real SIGINTs to a real application."""

import pytest

from tests.helpers import program, script

APP = """
    import sys, trio, trioturns

    async def body():
        trioturns.defer(cleanup)
        print("running")
        await trioturns.current_signal().wait()
        print("asked")
        await trio.lowlevel.wait_readable(sys.stdin)
        await trio.sleep(2)
        print("never cancelled")

    async def cleanup():
        print("cleaning")
        await trio.sleep(0.05)
        print("cleaned")

    async def host(shape, grace):
        async with trioturns.open_node(on_end=lambda ending: print(ending.status)) as node:
            if shape == "run_turn":
                await node.run_turn(body, stop_mode="ask", grace=grace)
            await node.start_turn(body, stop_mode="ask", grace=grace)
            await trio.sleep_forever()

    async def main(shape, grace):
        if shape != "child task":
            return await host(shape, grace)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(host, shape, grace)

    try:
        trio.run(main, sys.argv[1], float(sys.argv[2]))
    except* KeyboardInterrupt:
        print("interrupted")
"""
SHAPES = ["main task", "child task", "run_turn"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_ctrl_c_closes_the_node_and_propagates(tmp_path, shape):
    async with program(script(tmp_path, APP), shape, 0.1) as app:
        assert await app.line() == "running"
        await app.ctrl_c()
        lines = (await app.rest()).splitlines()
    assert lines == ["asked", "cleaning", "cleaned", "shutdown", "interrupted"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_second_ctrl_c_is_force(tmp_path, shape):
    async with program(script(tmp_path, APP), shape, 3600) as app:
        assert await app.line() == "running"
        await app.ctrl_c()
        assert await app.line() == "asked"
        await app.ctrl_c()
        await app.process.stdin.aclose()
        lines = (await app.rest()).splitlines()
    assert lines == ["cleaning", "cleaned", "shutdown", "interrupted"]


DRAINING = """
    import trio.testing, trioturns

    async def body():
        await trio.testing.wait_all_tasks_blocked()
        print("draining")
        print(await trioturns.current_signal().wait())
        await trio.sleep(0.05)
        print("not forced")

    async def main():
        async with trioturns.open_node(drain=3600) as node:
            await node.start_turn(body, stop_mode="ask", grace=3600)

    try:
        trio.run(main)
    except* KeyboardInterrupt:
        print("interrupted")
"""


async def test_ctrl_c_ends_a_drain_and_leaves_the_grace(tmp_path):
    async with program(script(tmp_path, DRAINING)) as app:
        assert await app.line() == "draining"
        await app.ctrl_c()
        assert (await app.rest()).splitlines() == ["shutdown", "not forced", "interrupted"]
