"""``history``, ``inspect``, ``usage --by``, and input as people type it."""

import datetime
import json
import os
import pty
import sys
import termios

import pytest
import trio

import trioturns
from tests.helpers import SECRET, forever, nothing, reaches
from tests.looking.test_history import PRICES, crash, ended
from tests.looking.test_inspect import inspected
from tests.store.helpers import call_a_model, query
from trioturns import Relay, open_node
from trioturns.cli.connecting import Problem
from trioturns.cli.moments import moment

from .running import HOSTILE, cli, in_a_process

NOW = datetime.datetime(2027, 3, 10, 9, 30, tzinfo=datetime.UTC)


async def test_history_and_usage_answer_the_first_questions(tmp_path):
    store = tmp_path / "turns.db"
    async with open_node(name="web", store=store, prices=PRICES) as node:
        assert (await cli("history", store=store)).out == "The history is empty.\n"
        await ended(node, call_a_model, "m", owner="ann")
        paid = await ended(node, call_a_model, "n", owner=HOSTILE, keys=["k"])
        failed = await ended(node, crash, tags={HOSTILE: HOSTILE})
    shown = await cli("history", "--since", "Yesterday", "-n", "2", store=store)
    _, first, second = shown.out.splitlines()
    assert first.startswith(failed) and "crash=KeyError at test_history.py" in first
    assert "6.000000" in second and (first + second).isprintable() and "--limit" in shown.err

    async def ids(*args):
        return [
            turn["id"]
            for turn in json.loads((await cli("history", "--json", *args, store=store)).out)
        ]

    assert await ids("--status", "Failed, never-started") == [failed]
    assert await ids("--owner", HOSTILE, "--key", "k") == [paid]
    assert await ids("--until", "1 hour ago") == []

    rows = json.loads((await cli("usage", "--by", "owner, Model", "--json", store=store)).out)
    found = [(row["owner"], row["model"], row["cost"], row["exact"]["calls"]) for row in rows]
    assert found == [(HOSTILE, "n", "6", 1), ("ann", "m", "3", 1)]
    [day] = json.loads((await cli("usage", "--by", "day", "--json", store=store)).out)
    assert day["day"] == str(datetime.datetime.now(datetime.UTC).date())
    table = (await cli("usage", "--by", "owner", "--by", "model", store=store)).out.splitlines()
    assert table[2].split()[:3] == ["ann", "m", "1"] and table[1].isprintable()
    assert (
        await cli("usage", "--by", "day", "--until", "2020-01-01", store=store)
    ).out == "No calls.\n"


@pytest.mark.parametrize("way", ["relay", "store"])
async def test_inspect_and_stop_take_a_prefix(tmp_path, way):
    async def build():
        await call_a_model()
        await trioturns.run_command(["sleep", "60"])

    store, relay = tmp_path / "turns.db", Relay(secret=SECRET, listen="127.0.0.1:0")
    async with open_node(store=store, relay=relay, prices=PRICES) as node:
        where = {"store": store} if way == "store" else {"peers": node.relay.url, "secret": SECRET}
        holder = await node.start_turn(build, keys=[HOSTILE], owner="ann")
        waiter = await node.start_turn(nothing, keys=[HOSTILE], if_busy="queue")
        await inspected(node, holder.id, lambda found: "sleep" in repr(found.commands))
        shown = await cli("inspect", holder.id[:30].upper(), **where)
        assert shown.code == 0 and shown.out.replace("\n", "").isprintable()
        for words in (" in build\n", " in run_command\n", " sleep\n", "m: 1 tokens in, 2 out"):
            assert words in shown.out
        assert f"behind turn {holder.id}" in (await cli("inspect", waiter.id, **where)).out
        found = json.loads((await cli("inspect", holder.id, "--json", **where)).out)
        assert found["stack"][0]["frames"][0]["function"] == "build"
        assert found["timeline"][0]["what"] == "running"

        for command in ("inspect", "stop"):
            refused = await cli(command, holder.id[:8], **where)
            assert refused.code == 2 and "more than one" in refused.err
        assert (await cli("inspect", "ffff-1", **where)).code == 4
        assert (await cli("stop", waiter.id[:-3], **where)).out.startswith(waiter.id)
        assert "never_started (stopped)" in (await cli("inspect", waiter.id, **where)).out


async def test_stop_by_owner_spares_the_others(tmp_path):
    async with open_node(store=(store := tmp_path / "turns.db")) as node:
        owners = "ann", "ann", "bob", None
        turns = [await reaches(await node.start_turn(forever, owner=name)) for name in owners]
        assert (await cli("stop", "--owner", "ann", store=store)).code == 0
        assert [turn.id for turn in await node.turns()] == [turn.id for turn in turns[2:]]
        assert (await cli("stop", "--owner", "ann", store=store)).code == 4


async def test_inspect_with_read_only_credentials_shows_what_the_store_knows(postgres):
    url = postgres.new_database()
    async with open_node(store=url, lanes={"l": 1}) as node:
        query(url, "CREATE ROLE onlooker LOGIN PASSWORD 'x' IN ROLE pg_read_all_data")
        turn = [await node.start_turn(forever, lane="l") for _ in range(2)][1]
        await node.usage()  # Its state is stored.
        shown = await cli("inspect", turn.id, store=f"postgresql://onlooker:x@{url.split('@')[1]}")
    assert "a slot in the lane l" in shown.out
    assert shown.code == 3 and "not reached" in shown.err


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (" Yesterday\n", "03-09 00:00"),
        ("today", "03-10 00:00"),
        ("now", "03-10 09:30"),
        ("7 days", "03-03 09:30"),
        ("7 Days ago", "03-03 09:30"),
        ("last week", "03-03 09:30"),
        ("an hour ago", "03-10 08:30"),
        ("1h30m", "03-10 08:00"),
        ("1.5 hrs", "03-10 08:00"),
        ("22:00", "03-09 22:00"),
        ("9:00", "03-10 09:00"),
        ("22:00 UTC", "03-09 22:00"),
        ("9:00Z", "03-10 09:00"),
        ("23:00+14:00", "03-10 09:00"),
        ("23:00-11:00", "03-09 10:00"),
        ("yesterday 9:15", "03-09 09:15"),
        ("2027/3/1", "03-01 00:00"),
        ("2027-03-01 22:00 UTC", "03-01 22:00"),
        ("2027-03-01t22:00+02:00", "03-01 20:00"),
    ],
)
def test_times_as_people_type_them(text, meant):
    assert f"{moment('--since', text, NOW).astimezone(datetime.UTC):%m-%d %H:%M}" == meant


@pytest.mark.parametrize(
    "text", ["", "7", "soon", "5ms", "3 fortnights", "2027-13-01", "9" * 30 + "d"]
)
def test_a_time_that_means_nothing_is_refused(text):
    with pytest.raises(Problem, match="--until must be"):
        moment("--until", text, NOW)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["history", "--peer", "ws://127.0.0.1:1"], "--store"),
        (["history", "--store", "~/turns.db", "--status", "faild"], "--status takes"),
        (["history", "--store", "~/turns.db", "--owner", ""], "--owner must"),
        (["usage", "--store", "~/turns.db", "--by", "user"], "owner, model, day"),
        (["usage", "--store", "~/turns.db", "--since", "1h", "--until", "2h"], "later than"),
        (["ps", "--store", "mysql://127.0.0.1/db"], "--store must"),
        (["ps", "--secret-file=~/secret", "--peer", "127.0.0.1:1"], "--peer needs a scheme"),
        (["relay", "--secret-file=~/secret", "--listen", "0.0.0.0:0"], "--allow-plaintext"),
    ],
)
async def test_an_error_speaks_of_options(tmp_path, monkeypatch, args, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "secret").write_text(SECRET)
    async with open_node(store=tmp_path / "turns.db"):
        pass
    done = await (in_a_process if args[0] == "relay" else cli)(*args)  # A hub catches signals.
    assert done.code == 2 and words in done.err and "=" not in done.err and "None" not in done.err


async def test_q_leaves_top_and_the_terminal_as_it_was(tmp_path):
    ours, theirs = pty.openpty()
    before, seen = termios.tcgetattr(theirs), b""
    argv = [sys.executable, "-m", "trioturns", "top", "--store", tmp_path / "turns.db"]
    async with (
        open_node(store=tmp_path / "turns.db"),
        trio.lowlevel.FdStream(ours) as terminal,
        trio.open_nursery() as nursery,
    ):
        options = {"stdin": theirs, "stdout": theirs, "env": {**os.environ, "TERM": "xterm"}}
        top = await nursery.start(
            lambda task_status: trio.run_process(argv, task_status=task_status, **options)
        )
        with trio.fail_after(30):
            while b"No live turns" not in seen:
                seen += await terminal.receive_some()
            await terminal.send_all(b"xq")
            assert await top.wait() == 0
        assert termios.tcgetattr(theirs) == before
    os.close(theirs)
