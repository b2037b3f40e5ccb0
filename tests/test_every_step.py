"""Each kind of stop, at each step of representative turns."""

import contextlib

import pytest
import trio

import trioturns
from tests.helpers import counts, nothing
from trioturns.testing import Answer, ScriptedModel, stop_at_every_step


async def test_the_helper_finds_the_one_place_where_a_write_can_be_torn(node, autojump_clock):
    async def transfer(protection):
        await trio.sleep(1)
        with protection():
            accounts[0] -= 1
            await trio.sleep(1)
            accounts[1] += 1

    for protection, totals in ((contextlib.nullcontext, {-1, 0}), (trioturns.must_finish, {0})):
        accounts, seen, statuses = [0, 0], set(), []
        async for ending in stop_at_every_step(node, transfer, protection):
            seen.add(sum(accounts))
            statuses.append(ending.status)
            accounts = [0, 0]
        assert seen == totals
        assert (statuses[0], statuses[1], statuses[-1]) == ("never_started", "stopped", "completed")


async def test_the_helper_gives_up_on_a_turn_with_no_end(node, autojump_clock):
    async def endless():
        while True:
            await trio.sleep(0)

    with pytest.raises(RuntimeError, match="over 20 steps"):
        async for _ in stop_at_every_step(node, endless, max_steps=20):
            pass


class Scenario:
    """Protected steps, a child, tasks, a queue behind it, and model calls with tools."""

    def __init__(self, node, commands):
        self.node, self.commands, self.log = node, commands, []
        self.script = ScriptedModel(Answer("a b", tool_calls=[("tool", {})]), "c d")
        self.history = [{"role": "user", "content": "Go."}]

    async def write(self, name):
        self.log.append(f"begin {name}")
        await (trioturns.run_command(["true"]) if self.commands else trio.sleep(0))
        self.log.append(f"end {name}")

    async def tool(self) -> None:
        with trioturns.must_finish():
            await self.write("tool")

    async def child(self):
        self.log.append("begin child")
        trioturns.defer(self.log.append, "end child")
        await (trioturns.run_command(["true"]) if self.commands else trio.sleep(0))

    async def body(self):
        self.log.append("begin body")
        trioturns.defer(self.log.append, "end body")
        trioturns.defer(self.write, "finalizer")
        trioturns.current_turn().nursery.start_soon(trio.sleep_forever)
        self.waiter = await self.node.start_turn(
            nothing, keys=["k"], if_busy="queue", lane="one", detach=True
        )
        await self.node.run_turn(self.child, lane="one")
        if not self.commands:
            await self.script.model().converse(self.history, [self.tool])
        async with trioturns.commit():
            await self.write("result")

    async def check(self, ending, cut_as):
        begun = [entry[6:] for entry in self.log if entry.startswith("begin")]
        assert sorted(begun) == sorted(entry[4:] for entry in self.log if entry.startswith("end"))
        assert len(begun) == len(set(begun)) and ("finalizer" in begun) == ("body" in begun)
        assert ending.committed == ("result" in begun)
        assert ending.status == (
            "completed" if ending.committed else cut_as if begun else "never_started"
        )
        assert (ending.crash, ending.abandoned, ending.finalizer_failures) == (None, False, ())
        assert len(ending.calls) == len(self.script.requests)
        await ScriptedModel("valid").model().complete(self.history)


@pytest.mark.parametrize("mode", ["cancel", "ask"])
@pytest.mark.parametrize("how", ["stop", "force", "deadline", "commands"])
async def test_a_stop_at_every_step(mock_clock, how, mode):
    ended, scenarios = [], []
    stops = {
        "force": lambda turn: turn.stop(force=True),
        "deadline": lambda turn: mock_clock.jump(11),
    }

    async def body():
        await scenarios[-1].body()

    async with trioturns.open_node(lanes={"one": 1}, on_end=ended.append) as node:
        options = {"keys": ["k"], "lane": "one", "timeout": 10, "grace": 60, "stop_mode": mode}
        runs = stop_at_every_step(node, body, stop=stops.get(how, trioturns.Turn.stop), **options)
        scenarios.append(Scenario(node, how == "commands"))
        async for ending in runs:
            await scenarios[-1].check(ending, "deadline" if how == "deadline" else "stopped")
            await node.run_turn(nothing, keys=["k"], if_busy="queue")
            assert counts(node) == (0, 0, 0)
            scenarios.append(Scenario(node, how == "commands"))
    assert runs.step > 20 and len({ending.turn_id for ending in ended}) == len(ended)
