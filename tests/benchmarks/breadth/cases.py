"""The list of cases, and the pieces that they share."""

import trio
import trio.testing

import trioturns
from tests.helpers import forever
from trioturns import lowlevel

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
    async def start(_):
        turns.append(await node.start_turn(forever, **options))

    turns = []
    await together(count, start)
    await trio.testing.wait_all_tasks_blocked()
    return turns


async def talk(count):
    for number in range(count):
        trioturns.emit({"n": number})
        await trio.lowlevel.checkpoint()


async def read(node, turn):
    async with node.watch(turn.id) as events:
        async for _ in events:
            pass


async def journal(node, size):
    async def call(_):
        async with lowlevel.metered_call("m", max_input_tokens=1, max_output_tokens=1):
            pass

    await node.run_turn(together, size, call, owner="ann")
