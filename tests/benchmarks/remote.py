"""Stops and streams between two processes."""

import statistics
import tempfile

import trio

from .harness import cpu_seconds, percentile, record
from .pairs import hear, open_pair


async def latencies(rounds, *pairs):
    samples = [[await pair.stop_latency() for pair in pairs] for _ in range(rounds + 2)]
    return list(zip(*samples[2:], strict=True))


async def main():
    name = "remote stop, p50"
    async with open_pair("trioturns") as ours, open_pair("websocket") as bare:
        mine, theirs = await latencies(150, ours, bare)
        record(
            name,
            "ms",
            statistics.median(mine),
            "one bare websocket message",
            statistics.median(theirs),
            "<= 1.4x",
        )
        record(
            "remote stop, p99",
            "ms",
            percentile(mine, 0.99),
            "one bare websocket message",
            percentile(theirs, 0.99),
        )
        peers = {
            "SAQ polling at 1 ms": 100,
            "SAQ": 9,
            "Celery": 40,
            "Celery prefetching 64": 40,
            "DBOS": 9,
            "DBOS polling at 10 ms": 9,
        }
        for peer, rounds in peers.items():
            async with open_pair(peer) as pair:
                mine, theirs = map(statistics.median, await latencies(rounds, ours, pair))
            record(name, "ms", mine, peer, theirs, "<= 0.75x")
        await streams(ours, bare)
    await idle()


async def streams(ours, bare):
    await ours.worker.stdin.send_all(b"talk 1 1000000 0\n")
    await ours.requester.stdin.send_all(f"read {await hear(ours.worker)}\n".encode())
    count, seconds = map(float, (await hear(ours.requester)).split())
    record("events to one remote watcher", "/s", count / seconds, target=">= 50000")

    async def events_seen():
        await ours.requester.stdin.send_all(b"count\n")
        return int((await hear(ours.requester)).split()[0]), trio.current_time()

    await ours.worker.stdin.send_all(b"talk 1000 3000 0.1\n")
    await hear(ours.worker)
    await ours.requester.stdin.send_all(b"watch\n")
    await trio.sleep(3)
    first, began = await events_seen()
    mine, theirs = await latencies(500, ours, bare)
    last, ended = await events_seen()
    name = f"remote stop, p99, while 1,000 turns stream {(last - first) / (ended - began):,.0f} events/s"
    record(
        name,
        "ms",
        percentile(mine, 0.99),
        "an idle bare websocket on the same cores",
        percentile(theirs, 0.99),
        "<= 5",
    )


async def idle():
    with tempfile.TemporaryDirectory() as folder:
        for label, store in (("memory", None), ("SQLite", f"sqlite:///{folder}/turns.db")):
            async with open_pair("trioturns", store=store) as pair:
                record(
                    f"idle CPU with a link up and a parked turn, {label}",
                    "%",
                    await idle_cpu(pair),
                    target="<= 0.5",
                )


async def idle_cpu(pair):
    await pair.worker.stdin.send_all(b"start\n")
    await trio.sleep(1)
    before = cpu_seconds(pair.worker.pid)
    await trio.sleep(10)
    return (cpu_seconds(pair.worker.pid) - before) * 10
