"""Calls from another node, and the command line."""

import contextlib
import os
import sys

import trioturns
from tests.helpers import SECRET, forever
from trioturns import Relay, open_node

from .cases import case, journal, park, read, talk, together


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


async def peer_of(node):
    peer = await node.enter(open_node(relay=Relay(secret=SECRET, peers=[node.relay.url])))
    await peer.relay.wait_connected(1)
    return peer


@case("`stop_turn` at once, through the relay", 500)
async def stops(node, size):
    parked, peer = await park(node, size), await peer_of(node)
    return lambda: together(size, lambda number: peer.stop_turn(parked[number].id))


@case("`stop_turn` at once, through the store", 100, stores=["SQLite"])
async def stored_stops(node, size):
    parked, peer = await park(node, size), await node.enter(open_node(store=node.folder / "db"))
    return lambda: together(size, lambda number: peer.stop_turn(parked[number].id))


@case("remote watchers of one turn of 20 values", 100)
async def watchers(node, size):
    peer = await peer_of(node)

    async def run():
        turn = await node.start_turn(talk, 20)
        await together(size, lambda _: read(peer, turn))

    return run


@case("messages through a remote `send`", 100)
async def messages(node, size):
    turn, peer = await node.start_turn(forever), await peer_of(node)
    return lambda: together(size, lambda number: peer.send(turn.id, number))


@case("remote `turns`", 500)
async def turns(node, size):
    await park(node, size)
    return (await peer_of(node)).turns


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
