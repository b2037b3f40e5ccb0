"""The reviewer workload: seven hours of reviews in a lane of 4, through the real `intake`.

The rows are drawn as the trios agent server drew them for its published figures.
"""

import heapq
import logging
import math
import os
import signal
import subprocess
import time
import types

import trio
import trio.testing

import trioturns
from tests.helpers import alive

from .harness import record

HOUR, TIMEOUT, GRACE = 3600, 300, 3
#: Seed, rows an hour, median seconds, shares of hearing and deaf stalls; then the rows that
#: this must draw, and the ideal numbers done with deaf work on the loop and killed.
SCENARIOS = [
    (17121, 45, 120, 0.04, 0.01, 287, 287, 287),
    (17122, 45, 180, 0.08, 0, 263, 263, 263),
    (17123, 120, 180, 0.04, 0.01, 701, 422, 502),
    (17124, 120, 180, 0.05, 0, 717, 480, 480),
]


def mulberry32(state):
    mask = 0xFFFFFFFF
    while True:
        state = (state + 0x6D2B79F5) & mask
        mixed = (state ^ state >> 15) * (state | 1) & mask
        mixed ^= (mixed + (mixed ^ mixed >> 7) * (mixed | 61)) & mask
        yield (mixed ^ mixed >> 14) / 2**32


class Workload:
    def __init__(self, seed, rate, median, hearing, deaf):
        draws, self.arrivals, now = mulberry32(seed), [], 0
        while (now := now - math.log(1 - next(draws)) * HOUR / rate) < 6 * HOUR:
            self.arrivals.append(now)

        def attempt():
            fate, u1, u2, lead = (next(draws) for _ in range(4))
            z = math.sqrt(-2 * math.log(1 - u1)) * math.cos(2 * math.pi * u2)
            length = min(270, max(5, round(median * math.exp(0.7 * z))))
            if fate < 0.05:
                return "crash", 0.3 * length
            if fate < 0.05 + hearing:
                return "hearing", 180 + int(lead * 119) + 120
            return ("deaf", 1800) if fate < 0.05 + hearing + deaf else ("success", length)

        self.attempts = [[attempt() for _ in range(8)] for _ in self.arrivals]
        self.tries = [0] * len(self.arrivals)
        self.working = self.most = 0

    async def rows(self):
        for row, arrival in enumerate(self.arrivals):
            await trio.sleep_until(arrival)
            yield row

    async def review(self, row, killed=False):
        fate, length = self.attempts[row][self.tries[row] % 8]
        self.tries[row] += 1
        self.working += 1
        self.most = max(self.most, self.working)
        try:
            with trio.CancelScope(shield=fate == "deaf"):
                # A kill is modelled as the stall ending there. `real_processes` does it for real.
                await trio.sleep(TIMEOUT + GRACE if killed and fate == "deaf" else length)
            if fate != "success":
                raise RuntimeError
        finally:
            self.working -= 1


async def through_intake(workload, killed):
    async def review(row):
        await workload.review(row, killed)

    done = 0
    async with trioturns.open_node(lanes={"review": 4}) as node:
        with trio.move_on_at(7 * HOUR):
            async with node.intake(
                review, workload.rows(), lane="review", attempts=1000
            ) as results:
                async for _, ending in results:
                    done += ending.status == "completed"
    return done


async def control(workload):
    """A slot is freed at the timeout, and the work is left running."""
    waiting, slots, finished = [], trio.Semaphore(0), []

    async def attempt(row, over):
        try:
            await workload.review(row)
            over.succeeded = True
        except RuntimeError:
            pass
        over.event.set()

    async def slot():
        while True:
            await slots.acquire()
            row, over = (
                heapq.heappop(waiting),
                types.SimpleNamespace(event=trio.Event(), succeeded=False),
            )
            nursery.start_soon(attempt, row, over)
            with trio.move_on_after(TIMEOUT):
                await over.event.wait()
            finished.append(row) if over.succeeded else offer(row)

    def offer(row):
        heapq.heappush(waiting, row)
        slots.release()

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.deadline = 7 * HOUR
        for _ in range(4):
            nursery.start_soon(slot)
        async for row in workload.rows():
            offer(row)
    return len(finished)


async def simulate(fn, settings, *args):
    workload = Workload(*settings)
    clock = trio.testing.MockClock(autojump_threshold=0)
    done = await trio.to_thread.run_sync(lambda: trio.run(fn, workload, *args, clock=clock))
    return done, workload


def with_a_grandchild(is_deaf):
    signal.signal(signal.SIGTERM, signal.SIG_IGN if is_deaf else signal.getsignal(signal.SIGTERM))
    grandchild = subprocess.check_output(["sh", "-c", "sleep 60 >/dev/null & echo $!"])
    trioturns.emit([os.getpid(), int(grandchild)])
    time.sleep(60)


async def real_processes():
    async def one(is_deaf):
        await node.run_turn(trioturns.run_in_process, abs, 1, lane="review")  # A warm worker.
        began = time.perf_counter()
        turn = await node.start_turn(
            trioturns.run_in_process, with_a_grandchild, is_deaf, timeout=1, lane="review"
        )
        ending = await turn.wait()
        freed[is_deaf].append((time.perf_counter() - began - 1) * 1e3)
        left.extend(filter(alive, ending.partial[0]))

    freed, left = {False: [], True: []}, []
    async with trioturns.open_node(lanes={"review": 10}) as node, trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(one, number % 2 == 1)
            await trio.sleep(0.45)
    for is_deaf, name in ((False, "hearing"), (True, "deaf")):
        record(f"deadline to a free slot, 5 {name} process turns", "ms", sorted(freed[is_deaf])[2])
    record("processes left by those 10 turns", "", len(left), target="<= 0")


async def main():
    logging.disable()  # The crashes are on purpose.
    for *settings, rows, on_the_loop, if_killed in SCENARIOS:
        most = 0
        for killed, ideal in ((False, on_the_loop), (True, if_killed)):
            done, workload = await simulate(through_intake, settings, killed)
            assert len(workload.arrivals) == rows
            most, where = (
                max(most, workload.most),
                "killed at the grace" if killed else "on the loop",
            )
            record(
                f"seed {settings[0]}, {rows} rows: done, deaf work {where}",
                "",
                done,
                "ideal",
                ideal,
                ">= 0.98x",
            )
        done, workload = await simulate(control, settings)
        record(
            f"seed {settings[0]}: most at once",
            "",
            most,
            f"the control, which did {done}",
            workload.most,
            "<= 4",
        )
    logging.disable(logging.NOTSET)
    await real_processes()
