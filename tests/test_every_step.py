"""Each kind of stop, at each scheduler step of each representative turn."""

import contextlib
import itertools
import subprocess

import anyio
import pytest
import trio

import trioturns
from tests.helpers import counts, nothing
from tests.loops import wait_all_tasks_blocked
from tests.work.conftest import Tree, impatient  # noqa: F401
from trioturns import commit, defer, must_finish, run_command
from trioturns._core.stepping import Follower
from trioturns.testing import Answer, ScriptedModel

#: The status that each kind of stop gives to a body that it cuts.
KINDS = {
    "stop": "stopped",
    "force": "stopped",
    "deadline": "deadline",
    "close": "shutdown",
    "cancel": "stopped",
}
TIMEOUT = 10


class Scenario:
    """A turn with a key, a lane and two finalizers. A subclass says what its work is."""

    #: Its deadline stands still for part of its work.
    pauses = False

    def __init__(self, node):
        self.node, self.log, self.requests = node, [], []

    async def prepare(self):
        pass

    async def body(self):
        self.log.append("body")
        defer(self.log.append, "sync finalizer")
        defer(self.write, "finalizer")
        try:
            await self.work()
            self.log.append("returned")
        finally:
            self.log.append("over")
            self.heard = trioturns.current_signal().stopped

    async def write(self, name):
        self.log.append(f"begin {name}")
        await anyio.lowlevel.checkpoint()
        self.log.append(f"end {name}")

    async def check_before_the_node_closes(self):
        pass

    async def check(self, ending):
        pass


class ProtectedSteps(Scenario):
    async def work(self):
        trioturns.current_turn().start_soon(anyio.sleep_forever)
        await anyio.lowlevel.checkpoint()
        with must_finish():
            await self.write("shared")
        try:
            await anyio.lowlevel.checkpoint()
        finally:
            with trioturns.finalizer():
                await self.write("inline")
        async with commit():
            await self.write("result")
        await anyio.lowlevel.checkpoint()


class Children(Scenario):
    async def work(self):
        await self.node.start_turn(self.child, "unwaited")
        await self.node.run_turn(self.child, "child", "grandchild", lane="one")

    async def child(self, name, *descendants):
        self.log.append(f"begin {name}")
        defer(self.log.append, f"end {name}")
        with must_finish():
            await self.write(f"write of {name}")
        if descendants:
            await self.node.run_turn(self.child, *descendants, lane="one")

    async def check(self, ending):
        log = [entry for entry in self.log if entry != "landed"]
        assert not log or log[-3] == "begin finalizer"  # After all that the children do.


class Queues(Scenario):
    """It waits for its key and then for its lane, and other turns then wait for it."""

    async def prepare(self):
        await self.node.start_turn(self.hold, 3, keys=["k"])
        await self.node.start_turn(self.hold, 6, lane="one")

    async def hold(self, steps):
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        self.log.append(f"held for {steps}")

    async def work(self):
        assert {"held for 3", "held for 6"} <= set(self.log)
        with contextlib.suppress(trioturns.NodeClosing):
            await self.node.start_turn(nothing, keys=["k"], if_busy="queue", detach=True)
            await self.node.start_turn(nothing, lane="one", detach=True)
        # trio orders each trial anew, so every one of the stops could miss a shorter body.
        await self.hold(8)


class Questions(Scenario):
    """It and its child ask at once. Another turn borrows their slot, and answers both."""

    pauses = True

    async def work(self):
        self.id, self.counted, self.got = trioturns.current_turn().id, [], []
        with contextlib.suppress(trioturns.NodeClosing):
            await self.node.start_turn(self.borrow, lane="one", detach=True)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.node.run_turn, self.ask, "child's")
                await self.ask("own")

    async def ask(self, question):
        self.got.append(await trioturns.ask_user("?", id=question, timeout=100 * TIMEOUT))
        assert self.log.count("begin borrowing") == self.log.count("end borrowing")

    async def borrow(self):
        self.log.append("begin borrowing")
        try:
            for question in ("child's", "own", "own"):
                if await self.node.answer(self.id, question, question):
                    self.counted.append(question)
            await wait_all_tasks_blocked()
        finally:
            self.log.append("end borrowing")

    async def check_before_the_node_closes(self):
        if "body" in self.log:
            await self.node.run_turn(nothing, lane="one")  # After the borrower.
            assert not await self.node.answer(self.id, "own", "too late")
            assert self.node.statistics().waiting == 0

    async def check(self, ending):
        if "body" in self.log:
            assert set(self.got) <= set(self.counted) and self.counted.count("own") <= 1


class Commands(Scenario):
    """An ordinary command that leaves a descendant, and a protected one."""

    async def work(self):
        self.tree = Tree()
        await run_command(["sh", "-c", f"{self.tree.sleep} &"])
        with must_finish():
            self.log.append("begin command")
            self.log.append((await run_command(["printf", "end command"])).stdout.decode())

    async def check(self, ending):
        assert "body" not in self.log or self.tree.pids() == []


class AdoptedProcesses(Scenario):
    """Other libraries' processes: one that is left running, and one that is waited for."""

    async def work(self):
        self.tree = Tree()
        self.process = subprocess.Popen(self.tree.sleep.split())
        await anyio.lowlevel.checkpoint()
        await anyio.run_process(["true"])

    async def check(self, ending):
        if "body" in self.log:
            with self.process:
                left = self.tree.pids()
                self.process.kill()
            assert (self.process.pid in left) if ending.status == "completed" else not left


class ShellCalls(Scenario):
    """A call that changes the directory and a variable, in a shell that has a server."""

    async def prepare(self):
        self.shell, self.server, self.tree = self.node.shell("k", cwd="/"), Tree(), Tree()
        await self.shell.run(f"{self.server.sleep} >/dev/null 2>&1 & export SERVER=$!")

    async def work(self):
        await self.shell.run(f"cd /usr; {self.tree.sleep} >/dev/null 2>&1 & export JOB=$!")
        self.log.append("ran")

    async def check_before_the_node_closes(self):
        done = await self.shell.run("for pid in $SERVER $JOB; do kill -0 $pid && echo $PWD; done")
        if done.stdout != b"/usr\n/usr\n":  # All of the call lasts, or none of it.
            assert (done.stdout, self.tree.pids()) == (b"/\n", []) and "ran" not in self.log

    async def check(self, ending):
        assert self.server.pids() == self.tree.pids() == []


class ModelCalls(Scenario):
    """A streamed call that asks for a tool, the tool, and the call that ends the talk."""

    async def prepare(self):
        self.script = ScriptedModel(Answer("a", tool_calls=[("tool", {})]), "b")
        self.requests, self.history = self.script.requests, [{"role": "user", "content": "Go."}]

    async def tool(self) -> None:
        with must_finish():
            await self.write("tool")

    async def work(self):
        await self.script.model().converse(self.history, [self.tool])

    async def check(self, ending):
        assert all(request.over.is_set() for request in self.requests)
        assert all(call.input_tokens > 0 for call in ending.calls)
        await ScriptedModel("It refuses a broken history.").model().complete(self.history)


class Landing(trio.abc.Instrument):
    """Acts just before or just after one step of any task: the turn's, its caller's, the node's."""

    def __init__(self, place, act):
        self.left, self.act, self.active = place, act, False

    def before_task_step(self, task):
        self.left -= 1
        if self.left == -1:
            self.act()

    after_task_step = before_task_step

    def following(self):
        """An instrument sees no asyncio task, so those of the turn are followed."""
        on_asyncio = not trio.lowlevel.in_trio_task()
        follower = Follower(lambda: self.active and self.before_task_step(None))
        return follower.following() if on_asyncio else contextlib.nullcontext()

    def __enter__(self):
        self.active = True
        trio.lowlevel.add_instrument(self)

    def __exit__(self, *_):
        self.active = False
        trio.lowlevel.remove_instrument(self)  # This raises if `act` did.


class Trial:
    """One run of a scenario on a node of its own, with one stop in one place."""

    def __init__(self, kind, mode, place, clock):
        self.kind, self.clock, self.endings = kind, clock, []
        self.landing, self.caller = Landing(place, self.land), anyio.CancelScope()
        self.options = {
            "keys": ["k"],
            "if_busy": "queue",
            "lane": "one",
            "tags": {"tried": "yes"},
            "timeout": TIMEOUT,
            "queue_timeout": TIMEOUT,
            "grace": 60,
            "stop_mode": mode,
        }

    def land(self):
        self.scenario.log.append("landed")
        if self.kind == "deadline":
            self.clock.jump(TIMEOUT + 1)
        elif self.kind in ("close", "cancel"):
            self.caller.cancel()
        else:
            self.turn.stop(force=self.kind == "force")

    async def run(self, scenario_class):
        async with contextlib.AsyncExitStack() as outside:
            async with trioturns.open_node(lanes={"one": 1}, on_end=self.endings.append) as node:
                events = await outside.enter_async_context(node.subscribe())
                self.node, self.scenario = node, scenario_class(node)
                await self.scenario.prepare()
                with self.landing.following():
                    await self.call()
                self.ended_in_time = [ending for ending in self.endings if ending.tags]
                if self.kind != "close":
                    await self.scenario.check_before_the_node_closes()
                    await wait_all_tasks_blocked()
                    self.check_that_nothing_is_held()
                    await node.run_turn(nothing, keys=["k"], lane="one")
            self.finished = [event.turn_id async for event in events if event.kind == "finished"]

    async def call(self):
        if self.kind == "cancel":
            with self.landing, self.caller:
                await self.node.run_turn(self.scenario.body, **self.options)
        else:
            self.turn = await self.node.start_turn(self.scenario.body, **self.options)
            with self.landing, self.caller:  # To close, it leaves the turn and the node's block.
                await self.turn.wait()

    async def check(self):
        """Return the status, or `None` if the caller was cancelled before there was a turn."""
        assert sorted(ending.turn_id for ending in self.endings) == sorted(set(self.finished))
        assert len(self.finished) == len(set(self.finished))
        assert [ending.crash for ending in self.endings if ending.crash] == []
        self.check_that_nothing_is_held()
        self.check_that_what_began_finished_once()
        endings = [ending for ending in self.endings if ending.tags]
        if not endings:
            assert self.kind == "cancel" and "body" not in self.scenario.log
            return None
        [ending] = endings
        assert self.kind == "close" or self.ended_in_time == [ending]
        self.check_that_the_status_is_true(ending)
        [record] = [record for record in await self.node.history() if record.tags]
        assert (record.id, record.status) == (ending.turn_id, ending.status)
        assert (record.started_at is not None) == ("body" in self.scenario.log)
        assert len(ending.calls) == (await self.node.usage()).calls == len(self.scenario.requests)
        await self.scenario.check(ending)
        return ending.status

    def check_that_nothing_is_held(self):
        lane = self.node.statistics().lanes["one"]
        assert (counts(self.node), lane.in_use, lane.waiting) == ((0, 0, 0), 0, 0)

    def check_that_what_began_finished_once(self):
        log = self.scenario.log
        begun = [entry[6:] for entry in log if entry.startswith("begin ")]
        assert sorted(begun) == sorted(entry[4:] for entry in log if entry.startswith("end "))
        assert len(log) == len(set(log))
        assert ("body" in log) == ("finalizer" in begun) == ("sync finalizer" in log)

    def check_that_the_status_is_true(self, ending):
        log = self.scenario.log
        assert (ending.abandoned, ending.finalizer_failures) == (False, ())
        assert ending.committed == ("end result" in log)
        if "body" not in log:
            assert ending.status == "never_started"
        elif "returned" in log and (ending.committed or not self.scenario.heard):
            assert ending.status == "completed"
        else:
            assert ending.status == KINDS[self.kind]
        # A close or a cancel has first to wake the caller. The others take effect at once.
        at_once = {"stop", "force"} if self.scenario.pauses else {"stop", "force", "deadline"}
        if self.kind in at_once and {"landed", "body"} <= set(log):
            assert self.kind == "deadline" or log.index("body") < log.index("landed")
            assert self.scenario.heard == (
                log.index("body") < log.index("landed") < log.index("over")
            )


EVERY_STOP = list(itertools.product(KINDS, ["cancel", "ask"]))
ONE_STOP = [("stop", "cancel")]


def cases(scenarios, **stops_on_each_loop):
    return [
        (loop, scenario, *stop)
        for scenario in scenarios
        for loop, stops in stops_on_each_loop.items()
        for stop in stops
    ]


@pytest.mark.parametrize(
    ("loop_name", "scenario", "kind", "mode"),
    # Both asyncio loops run callbacks in the order of their calls, so their steps are the same.
    cases(
        [ProtectedSteps, Children, Queues, Questions],
        trio=EVERY_STOP,
        asyncio=EVERY_STOP,
        uvloop=ONE_STOP,
    ),
    indirect=["loop_name"],
)
async def test_a_stop_at_every_step(mock_clock, scenario, kind, mode):
    await try_every_step(mock_clock, scenario, kind, mode)


@pytest.mark.parametrize(
    ("loop_name", "scenario", "kind", "mode"),
    cases([Commands, ModelCalls], trio=EVERY_STOP, asyncio=ONE_STOP, uvloop=ONE_STOP)
    + cases(
        [AdoptedProcesses, ShellCalls],
        trio=[("stop", "cancel"), ("force", "ask"), ("close", "cancel")],
        asyncio=ONE_STOP,
        uvloop=[("deadline", "cancel")],
    ),
    indirect=["loop_name"],
)
@pytest.mark.usefixtures("impatient")
async def test_a_stop_at_every_step_of_real_work(mock_clock, node, scenario, kind, mode):
    """The idle ``node`` keeps the keepers warm from one trial to the next."""
    await try_every_step(mock_clock, scenario, kind, mode)


async def try_every_step(mock_clock, scenario, kind, mode):
    statuses = set()
    for place in itertools.count():
        trial = Trial(kind, mode, place, mock_clock)
        try:
            await trial.run(scenario)
            statuses.add(await trial.check())
        except AssertionError as error:
            error.add_note(f"place {place}: {trial.scenario.log}")
            raise
        if "landed" not in trial.scenario.log:
            break
    assert {KINDS[kind], "completed"} <= statuses
