"""A first turn: start it, stop it, and see what the stop did."""

import trio

import trioturns


async def work():
    trioturns.defer(print, "cleaned up")
    trioturns.emit("starting a command that would run for a minute")
    await trioturns.run_command(["sh", "-c", "sleep 60 | sleep 60"])


async def main():
    async with trioturns.open_node() as node:
        turn = await node.start_turn(work, keys=["chat:1"], timeout=30)
        async with node.watch(turn.id) as events:
            print((await anext(events)).value)
        await trio.sleep(0.2)

        receipt = await node.stop_turn(turn.id)  # It returns when the processes are gone.
        print(f"{receipt.state} as {receipt.status}")


if __name__ == "__main__":
    trio.run(main)
