"""A node under load, for the chaos test. It appends all that it does to a shared log."""

import contextlib
import json
import os
import random
import sys

import trio

import trioturns
from tests.helpers import SECRET
from trioturns.model import Model


async def main(store, base_url, log_path, mark):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*entry):
        os.write(log, json.dumps(entry).encode() + b"\n")

    async def body(key):
        turn = trioturns.current_turn()
        note("began", turn.id)
        turn.nursery.start_soon(trioturns.run_command, ["sh", "-c", f"setsid sleep {mark} & wait"])
        await model.complete([{"role": "user", "content": turn.id}])
        async with trioturns.commit() as fence:
            note("committed", turn.id, key, fence)

    async def stay_busy():
        """Have a command and a model call under way, for whenever a fault comes."""
        turn = trioturns.current_turn()
        script = f"(setsid sleep 100 {mark} & echo $!); sleep 100 {mark}"
        async with trioturns.open_command(["sh", "-c", script]) as command:
            note("busy", turn.id, os.getpid(), int(await command.read_line()))
            await model.complete([{"role": "user", "content": turn.id}], user="never answered")

    async def keep_one_busy():
        while True:
            with contextlib.suppress(trioturns.StoreUnavailable):
                turn = await node.start_turn(
                    stay_busy, keys=[f"busy {os.getpid()}"], if_busy="queue"
                )
                note("started", turn.id)
                await turn.wait()
            await trio.sleep(0.02)

    async def churn():
        while True:
            key = random.choice("abcdef")
            options = {
                "keys": [key],
                "lane": "shared",
                "if_busy": random.choice(["queue", "replace"]),
            }
            with contextlib.suppress(trioturns.StoreUnavailable):
                turn = await node.start_turn(body, key, **options)
                note("started", turn.id)
                if random.random() < 0.2:
                    await node.stop_key(random.choice("abcdef"), wait=False)
                await turn.wait()
            await trio.sleep(0.02)

    async with (
        Model("m", base_url=base_url) as model,
        trioturns.open_node(
            store=store,
            relay=trioturns.Relay(secret=SECRET, listen="127.0.0.1:0"),
            lanes={"shared": trioturns.Lane(4, shared=True)},
            on_end=lambda ending: note("ended", ending.turn_id, ending.status),
            lease=2,
        ) as node,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon(churn)
        nursery.start_soon(keep_one_busy)
        print("up")
        await trio.to_thread.run_sync(sys.stdin.readline)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
