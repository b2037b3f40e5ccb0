"""Three node processes on PostgreSQL, under load, while they and the database are abused."""

import collections
import contextlib
import json
import random
import signal
import subprocess

import psycopg
import trio

import trioturns
from tests.helpers import eventually, program
from tests.work.conftest import Tree
from trioturns.testing import Answer, ScriptedModel


async def test_nothing_is_left_or_lost(postgres, tmp_path):
    store, log, tree, rng = postgres.new_database(), tmp_path / "log", Tree(), random.Random(8)
    model = ScriptedModel(Answer("ok", delay=0.05))

    def entries(kind):
        return [
            rest for first, *rest in map(json.loads, log.read_text().splitlines()) if first == kind
        ]

    async def some_work_gets_done():
        before = len(entries("committed"))
        await eventually(lambda: len(entries("committed")) >= before + 5, within=40)

    async with model.serve() as url, contextlib.AsyncExitStack() as stack:

        async def start():
            argv = "-m", "tests.store.churner", store, url, log, tree.mark
            node = await stack.enter_async_context(program(*argv, stderr=subprocess.DEVNULL))
            assert await node.line() == "up"
            return node

        nodes = [await start() for _ in range(3)]
        for fault in rng.sample(["kill", "kill", "pause", "restart"], 4):
            await some_work_gets_done()
            victim = rng.randrange(3)
            if fault == "kill":
                await nodes[victim].kill()
                nodes[victim] = await start()
            elif fault == "pause":
                nodes[victim].signal(signal.SIGSTOP)
                await trio.sleep(3)
                nodes[victim].signal(signal.SIGCONT)
            else:
                await trio.to_thread.run_sync(postgres.stop)
                await trio.to_thread.run_sync(postgres.start)
        await some_work_gets_done()
        await eventually(lambda: len({turn[:16] for turn, *_ in entries("started")}) == 5)
        with psycopg.connect(store, autocommit=True) as database:
            await eventually(
                lambda: database.execute("SELECT count(*) FROM trioturns_nodes").fetchone() == (3,)
            )
            for node in nodes:
                await node.say("close")
            for node in nodes:
                assert (await node.rest(), node.process.returncode) == ("", 0)
            rows = collections.Counter(
                turn for (turn,) in database.execute("SELECT turn FROM trioturns_calls")
            )
            assert database.execute("SELECT * FROM trioturns_claims").fetchall() == []

    async with trioturns.open_node(store=store) as auditor:
        assert (await auditor.turns(), (await auditor.usage()).calls, tree.pids()) == (
            [],
            rows.total(),
            [],
        )
    assert (
        collections.Counter(seen.body["messages"][0]["content"] for seen in model.requests) <= rows
    )
    statuses = collections.defaultdict(set)
    for turn, status in entries("ended"):
        statuses[turn].add(status)
    assert {turn for (turn,) in entries("started")} <= statuses.keys()
    assert not any("never_started" in statuses[turn] for (turn,) in entries("began"))
    assert {"completed", "lost", "replaced"} <= set().union(*statuses.values())
    fences = [fence for _, _, fence in entries("committed")]
    assert len(set(fences)) == len(fences)
