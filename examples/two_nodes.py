"""A stop between two nodes. They share a process here, and would not in production."""

import secrets

import trio

import trioturns
from trioturns import Relay, open_node


async def count():
    for number in range(1, 1000):
        trioturns.emit(number)
        await trio.sleep(0.05)


async def main():
    secret = secrets.token_urlsafe(32)
    async with (
        open_node(name="a", relay=Relay(secret=secret, listen="127.0.0.1:0")) as a,
        open_node(name="b", relay=Relay(secret=secret, peers=[a.relay.url])) as b,
    ):
        await b.relay.wait_connected(1)
        turn = await a.start_turn(count, owner="ann")

        async with b.watch(turn.id, by="ann") as events:
            async for event in events:
                print(event.status or event.value)
                if event.seq == 3:
                    print("bob:", (await b.stop_turn(turn.id, by="bob")).state)
                    print("ann:", (await b.stop_turn(turn.id, by="ann")).state)


if __name__ == "__main__":
    trio.run(main)
