"""Each public call at a small, a usual and ten times the usual size.

The figure is the time for one item at ten times the size, beside that at the usual size.
A ratio near 10 would be quadratic.
"""

import contextlib
import functools
import os
import pathlib
import sys
import tempfile
import time

import trio
import trio.testing

import trioturns
from tests.helpers import SECRET, forever, nothing, sh_git
from trioturns import Lane, Relay, git, lowlevel, open_node
from trioturns.asgi import TurnStream
from trioturns.testing import Answer, ScriptedModel

from .harness import interleave, record

CASES = []


def case(name, usual, *, stores=("memory",)):
    """The function sets up, and gives the coroutine function to time."""

    def register(fn):
        CASES.extend(
            (name + ("" if store == "memory" else f", {store}"), usual, store, fn)
            for store in stores
        )
        return fn

    return register


BOTH = ("memory", "SQLite")


async def together(count, fn):
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(fn, number)


async def park(node, count, **options):
    await together(count, lambda _: node.start_turn(forever, **options))
    await trio.testing.wait_all_tasks_blocked()


@case("keys of one turn", 6, stores=BOTH)
async def keys(node, size):
    async def run():
        for _ in range(50):
            await node.run_turn(nothing, keys=list(map(str, range(size))))

    return run


@case("waiters for one key, queued and run", 100, stores=BOTH)
async def waiters(node, size):
    return lambda: together(size, lambda _: node.run_turn(nothing, keys=["k"], if_busy="queue"))


@case("turns that replace each other", 300, stores=BOTH)
async def replace(node, size):
    async def one(_):
        await (await node.start_turn(nothing, keys=["k"], if_busy="replace")).wait()

    return lambda: together(size, one)


@case("waiters for a shared lane", 100, stores=BOTH)
async def lane_waiters(node, size):
    return lambda: together(size, lambda _: node.run_turn(nothing, lane="shared"))


@case("`stop_key` on a queue", 500, stores=BOTH)
async def stop_key(node, size):
    await park(node, size, keys=["k"], if_busy="queue")
    return lambda: node.stop_key("k")


@case("`turns`", 500, stores=BOTH)
async def turns(node, size):
    await park(node, size)
    return node.turns


@case("rows through `intake`", 100, stores=BOTH)
async def intake(node, size):
    async def run():
        async with node.intake(trio.sleep, [0] * size, lane="local") as results:
            async for _ in results:
                pass

    return run


@case("children in protected steps, stopped", 300)
async def children(node, size):
    async def task(_):
        with trioturns.must_finish():
            await node.run_turn(released.wait)

    released = trio.Event()
    turn = await node.start_turn(together, size, task)
    await trio.testing.wait_all_tasks_blocked()

    async def run():
        turn.stop()
        released.set()
        await turn.wait()

    return run


@case("`defer`, `must_finish` and `commit`", 200, stores=BOTH)
async def steps(node, size):
    async def body():
        for _ in range(size):
            trioturns.defer(int)
            with trioturns.must_finish():
                async with trioturns.commit():
                    trioturns.check_stop()

    return lambda: node.run_turn(body)


@case("turns with one signal in `stop_on`", 500)
async def stop_on(node, size):
    source = trioturns.StopSource()
    await park(node, size, stop_on=[source.signal])

    async def run():
        source.stop()
        await trio.testing.wait_all_tasks_blocked()

    return run


async def talk(count):
    for number in range(count):
        trioturns.emit({"n": number})
        await trio.lowlevel.checkpoint()


async def read(node, turn):
    async with node.watch(turn.id) as events:
        async for _ in events:
            pass


@case("values through `emit` and `watch`", 2000)
async def values(node, size):
    async def run():
        await read(node, await node.start_turn(talk, size))

    return run


@case("watchers of one turn of 20 values", 100)
async def watchers(node, size):
    async def run():
        turn = await node.start_turn(talk, 20)
        await together(size, lambda _: read(node, turn))

    return run


@case("values through `TurnStream`", 1000)
async def asgi(node, size):
    async def send(_):
        pass

    async def run():
        await TurnStream(node, (await node.start_turn(talk, size)).id)(
            {"headers": []}, forever, send
        )

    return run


@case("messages through `send`", 100)
async def messages(node, size):
    turn = await node.start_turn(forever)
    return lambda: together(size, lambda number: node.send(turn.id, number))


@case("events through `subscribe`", 500)
async def events(node, size):
    async def run():
        async with node.subscribe() as seen:
            await together(size, lambda _: node.run_turn(nothing))
            for _ in range(2 * size):
                await anext(seen)

    return run


async def journal(node, size):
    async def call(_):
        async with lowlevel.metered_call("m", max_input_tokens=1, max_output_tokens=1):
            pass

    await node.run_turn(together, size, call, owner="ann")


@case("journal rows, written and then added up", 500, stores=BOTH)
async def rows(node, size):
    async def run():
        await journal(node, size)
        await node.usage(owner="ann", since=time.time() - 60)

    return run


@case("kB through `run_command`", 1500)
async def output(node, size):
    await trioturns.run_command(["true"])
    return lambda: trioturns.run_command(["cat"], stdin=bytes(size * 1000))


@case("lines through `open_command`", 2000)
async def lines(node, size):
    async def run():
        async with trioturns.open_command(["seq", str(size)]) as command:
            while await command.read_line():
                pass

    return run


@case("kB through `run_in_process`", 1000)
async def payload(node, size):
    await trioturns.run_in_process(abs, 1)
    return lambda: trioturns.run_in_process(bytes, bytes(size * 1000))


@case("files in a `git.worktree`", 200)
async def worktree(node, size):
    sh_git(node.folder, "init")
    for number in range(size):
        (node.folder / f"{number}.txt").write_text(str(number))
    sh_git(node.folder, "add", ".")
    sh_git(node.folder, "commit", "-m", "Add files")
    return lambda: node.run_turn(git.worktree, node.folder, "HEAD")


@case("messages in the history of `converse`", 200)
async def history(node, size):
    messages = [{"role": "user", "content": "Some words of a question. " * 20}] * size
    return lambda: node.run_turn(ScriptedModel("ok").model().converse, messages)


@case("pieces of `Model.stream`", 500)
async def pieces(node, size):
    return lambda: node.run_turn(ScriptedModel(Answer("word " * size)).model().converse, [])


@case("peers that join a hub and are surveyed", 10)
async def peers(node, size):
    async def run():
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(size):
                await stack.enter_async_context(
                    open_node(relay=Relay(secret=SECRET, peers=[node.relay.url]))
                )
            await node.relay.wait_connected(size)
            await node.cluster_statistics()

    return run


def command_line(*args, before=lambda node, size: park(node, size, keys=["k"], if_busy="queue")):
    async def set_up(node, size):
        await before(node, size)
        env = {**os.environ, "TRIOTURNS_SECRET": SECRET, "TRIOTURNS_STORE": str(node.folder / "db")}
        return lambda: trioturns.run_command([sys.executable, "-m", "trioturns", *args], env=env)

    return set_up


for words in (["ps"], ["top"], ["stop", "--key", "k"]):
    case(f"turns for `trioturns {' '.join(words)}`", 200, stores=["SQLite"])(command_line(*words))
case("rows for `trioturns usage`", 500, stores=["SQLite"])(
    command_line("usage", "--since", "1h", before=journal)
)


async def main():
    async def measure(store, set_up, size):
        with tempfile.TemporaryDirectory() as name:
            folder, lanes = pathlib.Path(name), {"local": 4, "shared": Lane(4, shared=True)}
            relay = Relay(secret=SECRET, listen="127.0.0.1:0")
            async with open_node(
                store=None if store == "memory" else folder / "db", lanes=lanes, relay=relay
            ) as node:
                node.folder = folder
                run = await set_up(node, size)
                began = time.perf_counter()
                await run()
                return (time.perf_counter() - began) / size * 1e6

    for name, usual, store, set_up in CASES:
        sizes = max(1, usual // 10), usual, usual * 10
        contenders = (functools.partial(measure, store, set_up, size) for size in sizes)
        small, normal, large = await interleave(1, *contenders)
        record(
            f"{sizes[2]:,} {name}",
            "µs",
            large,
            f"{sizes[0]:,} take {small:,.0f}; {usual:,}",
            normal,
            "<= 2x",
        )
