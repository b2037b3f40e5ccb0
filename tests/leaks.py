"""A million turns on one node, under one long-lived signal, must leave nothing behind."""

import gc
import sys
import threading

import trio

import trioturns
from tests.helpers import forever, nothing, open_descriptors

ROUNDS, AT_ONCE = 10_000, 100


async def heavy():
    await trioturns.run_command(["true"])
    await trioturns.run_in_thread(int)


async def main():
    source, samples = trioturns.StopSource(), []
    async with trioturns.open_node(lanes={"lane": AT_ONCE // 2}) as node:
        for number in range(1, ROUNDS + 1):
            turns = [
                await node.start_turn(
                    forever if place % 10 == 0 else nothing,
                    keys=[f"{number}:{place}"],
                    lane="lane",
                    stop_on=[source.signal],
                )
                for place in range(AT_ONCE)
            ]
            for turn in turns[::10]:
                turn.stop()
            for turn in turns:
                await turn.wait()
            if number % 20 == 0:
                await node.run_turn(heavy, stop_on=[source.signal])
            if number % 2000 == 0:  # By the first, the record of recent endings is full.
                gc.collect()
                samples.append(
                    (sys.getallocatedblocks(), open_descriptors(), threading.active_count())
                )
                print(f"{number * AT_ONCE:9,} turns: blocks, descriptors, threads {samples[-1]}")
    return all(last <= first * 1.02 for first, last in zip(samples[0], samples[-1], strict=True))


if __name__ == "__main__":
    sys.exit(0 if trio.run(main) else 1)
