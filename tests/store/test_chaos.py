"""Three node processes on PostgreSQL, under load, while they and the database are abused."""

import collections
import contextlib
import functools
import json
import math
import random
import signal
import subprocess

import psycopg
import trio

import trioturns
from tests.helpers import alive, eventually, program
from tests.work.conftest import Tree
from trioturns.testing import Answer, ScriptedModel


def turn_of(request):
    return request.body["messages"][0]["content"]


async def test_nothing_is_left_or_lost(postgres, tmp_path):
    store, log, tree, rng = postgres.new_database(), tmp_path / "log", Tree(), random.Random(8)
    model = ScriptedModel(lambda body: Answer("ok", delay=math.inf if "user" in body else 0.05))

    def entries(kind):
        return [
            rest for first, *rest in map(json.loads, log.read_text().splitlines()) if first == kind
        ]

    async def some_work_gets_done():
        before = len(entries("committed"))
        await eventually(lambda: len(entries("committed")) >= before + 5, within=40)

    def busy_turn_of(node):
        """The turn whose command lives and whose model call waits, and that command's pid."""
        waiting = {turn_of(seen) for seen in model.requests if not seen.over.is_set()}
        for turn, host, sleeper in entries("busy"):
            if host == node.process.pid and turn in waiting and alive(sleeper):
                return turn, sleeper

    async with model.serve() as url, contextlib.AsyncExitStack() as stack:

        async def start():
            argv = "-m", "tests.store.churner", store, url, log, tree.mark
            node = await stack.enter_async_context(program(*argv, stderr=subprocess.DEVNULL))
            assert await node.line() == "up"
            return node

        nodes, struck = [await start() for _ in range(3)], []
        for fault in rng.sample(["kill", "kill", "pause", "restart"], 4):
            await some_work_gets_done()
            victim = rng.randrange(3)
            turn, sleeper = await eventually(functools.partial(busy_turn_of, nodes[victim]), 40)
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
            if fault != "restart":  # A quick restart costs no lease.
                struck.append(turn)
                await eventually(lambda sleeper=sleeper: not alive(sleeper))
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
    assert collections.Counter(map(turn_of, model.requests)) <= rows
    statuses = collections.defaultdict(list)
    for turn, status in entries("ended"):
        statuses[turn].append(status)
    assert {turn for (turn,) in entries("started") + entries("began")} <= statuses.keys()
    assert [set(statuses[turn]) for turn in struck] == [{"lost"}] * 3
    # Only a survivor repeats `on_end`, and only with these two statuses.
    assert all(
        sum(status not in ("lost", "never_started") for status in ends) <= 1
        for ends in statuses.values()
    )
    assert not any("never_started" in statuses[turn] for (turn,) in entries("began"))
    assert {"completed", "lost", "replaced"} <= set().union(*statuses.values())
    fences = [fence for _, _, fence in entries("committed")]
    assert len(set(fences)) == len(fences)
