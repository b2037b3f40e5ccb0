"""Stores that are restarted, locked, full, slow, newer or misnamed."""

import contextlib
import logging
import resource
import signal
import sqlite3
import threading
import traceback

import anyio
import pytest
import trio

import trioturns
from tests.helpers import SECRET, eventually, forever, nothing, reaches, worker
from tests.postgres import PASSWORD
from tests.proxy import open_proxy
from trioturns import lowlevel, open_node
from trioturns._store import history, lease, outbox, writer

from .helpers import connect, locked, start_when_possible


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(outbox, "CALLERS_PATIENCE", 6)


@contextlib.asynccontextmanager
async def restarted(postgres):
    await trio.to_thread.run_sync(postgres.stop)
    try:
        yield
    finally:
        postgres.start()


@contextlib.asynccontextmanager
async def full():
    """No file can be written past its first byte, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    logging.disable()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        logging.disable(logging.NOTSET)


async def lives_through(store, outage):
    in_call, commit_now = trio.Event(), trio.Event()

    async def calling():
        async with lowlevel.metered_call("m", max_input_tokens=9, max_output_tokens=9) as meter:
            meter.report(input_tokens=1, output_tokens=2, exact=False)
            in_call.set()
            await forever()

    async def committing():
        await commit_now.wait()
        async with trioturns.commit():
            pass

    async with open_node(store=store, lease=60) as node:
        stopped = await node.start_turn(calling, keys=["stopped"])
        committer = await node.start_turn(committing)
        waiter = await node.start_turn(nothing, keys=["stopped"], if_busy="queue")
        await in_call.wait()
        timed = await node.start_turn(forever, keys=["timed"], timeout=0.7)
        async with outage:
            commit_now.set()
            assert (await node.stop_turn(stopped.id)).status == "stopped"
            with pytest.raises(trioturns.StoreUnavailable) as caught:
                await node.start_turn(nothing, keys=["refused"])
            assert (await timed.wait()).status == "deadline"
            assert (await committer.wait()).crash.startswith("StoreUnavailable")
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))
        assert (await waiter.wait()).status == "completed"
        await (await start_when_possible(node, nothing)).wait()
        async with open_node(store=store) as other:
            await other.run_turn(nothing, keys=["stopped", "timed", "refused"])
            assert (await other.stop_turn(timed.id)).status == "deadline"
            assert (await other.usage()).estimated.output_tokens == 2
            assert await other.turns() == []


async def test_a_locked_store(store):
    await lives_through(store, locked(store))


async def test_a_restarted_server(postgres):
    await lives_through(postgres.new_database(), restarted(postgres))


async def test_a_full_disk(tmp_path):
    await lives_through(tmp_path / "turns.db", full())


async def test_a_server_that_hangs(postgres):
    async with open_proxy(postgres.port) as proxy:
        url = postgres.new_database().replace(str(postgres.port), str(proxy.port))
        await lives_through(url, proxy.frozen())


async def test_a_commit_whose_answer_is_lost_leaves_no_key_behind(postgres):
    async with open_proxy(postgres.port) as proxy:
        url = postgres.new_database()
        async with open_node(
            store=url.replace(str(postgres.port), str(proxy.port)) + "?sslmode=disable"
        ) as node:
            proxy.cut_on_reply(b"[[], [], [], []")  # A start's steps answer with no rows.
            with pytest.raises(trioturns.StoreUnavailable):
                await node.start_turn(nothing, keys=["k"])
            turn = await start_when_possible(node, nothing, keys=["k"])
            assert (await turn.wait()).status == "completed"


async def test_a_stored_stop_lands_while_the_store_can_only_be_read(store):
    async with open_node(store=store) as a, open_node(store=store) as b:
        turn, other = [await reaches(await a.start_turn(forever)) for _ in range(2)]
        await b.stop_turn(turn.id, wait=False)
        async with locked(store):
            other.stop()
            assert (await turn.wait()).status == "stopped"


@pytest.mark.any_loop
async def test_after_an_outage_nodes_give_up_their_turns_but_judge_nobody(store):
    ended = []
    async with (
        open_node(store=store, lease=2, on_end=ended.append) as a,
        open_node(store=store, lease=2, on_end=ended.append) as b,
    ):
        turns = [await reaches(await node.start_turn(forever)) for node in (a, b)]
        async with locked(store):
            assert [(await turn.wait()).status for turn in turns] == ["lost", "lost"]
            await anyio.sleep(1.5)
        for node in (a, b):
            await (await start_when_possible(node, nothing)).wait()
    assert sorted(ending.status for ending in ended) == ["completed"] * 2 + ["lost"] * 2


async def test_a_newer_schema_is_refused_and_left_alone(store):
    async with open_node(store=store):
        pass
    with connect(store) as connection:
        connection.execute("UPDATE trioturns_meta SET version = 99")
        with pytest.raises(trioturns.StoreUnavailable, match=r"version 99.*upgrade trioturns"):
            async with open_node(store=store):
                pass
        assert connection.execute("SELECT count(*) FROM trioturns_nodes").fetchall() == [(0,)]


async def test_ended_turns_are_pruned_and_journal_rows_kept(store, monkeypatch):
    async def call():
        async with lowlevel.metered_call("m", max_input_tokens=1, max_output_tokens=1):
            pass

    monkeypatch.setattr(history, "KEEP_ENDED", 0)
    async with open_node(store=store, lease=3, history=0) as node:
        await node.run_turn(call, keys=["k"])
        with connect(store) as connection:
            rows = "SELECT count(*) FROM trioturns_turns"
            await eventually(lambda: connection.execute(rows).fetchall() == [(0,)])
        assert (await node.usage()).calls == 1


async def test_sqlite_files_are_private(tmp_path):
    async with open_node(store=f" SQLite:///{tmp_path}/turns.db\n") as node:
        await node.run_turn(nothing)
        modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"turns.db": 0o600, "turns.db-wal": 0o600, "turns.db-shm": 0o600}
    assert [path.name for path in tmp_path.iterdir()] == ["turns.db"]  # It alone can be copied.


async def test_the_memory_store_starts_no_thread():
    before = set(threading.enumerate())
    async with open_node() as node:
        await node.run_turn(nothing, keys=["k"])
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("given", ["turns.db", f"mysql://u:{PASSWORD}@h/d", "sqlite://h/x", 5, ""])
async def test_any_other_store_names_the_forms(given):
    with pytest.raises(
        (ValueError, TypeError), match=r"pathlib\.Path, 'sqlite:///path', 'postgresql:"
    ) as caught:
        async with open_node(store=given):
            pass
    assert PASSWORD not in str(caught.value)


async def test_a_store_that_cannot_be_opened_says_why(tmp_path, postgres):
    (tmp_path / "text").write_text("This is no database. " * 100)
    cases = {
        tmp_path / "text": "not a database",
        tmp_path / "missing" / "turns.db": "directory does not exist",
        f"sqlite://{tmp_path}/turns.db": "four slashes",
        "sqlite:///:memory:": "store=None",
        postgres.url().replace(PASSWORD, PASSWORD + "x"): "password authentication failed",
        postgres.url().replace(PASSWORD, PASSWORD + "%zz"): "percent-encode",
        f"sqlite:///{tmp_path}/turns.db?timeout=30": "takes no options",
        postgres.url("missing"): "database does not exist",
    }
    for given, words in cases.items():
        with pytest.raises(
            (trioturns.StoreUnavailable, ValueError, OSError), match=words
        ) as caught:
            async with open_node(store=given):
                pass
        assert PASSWORD not in "".join(traceback.format_exception(caught.value)[-1:])
        assert caught.value.__context__ is None or PASSWORD not in repr(caught.value.__context__)


async def test_a_newcomer_gives_the_living_time_to_come_back(postgres, monkeypatch):
    monkeypatch.setattr(lease, "PROBATION", lease.PROBATION * 10)  # However slow the machine is.
    url, theirs, ours = postgres.new_database(), [], []
    async with open_proxy(postgres.port) as proxy, trio.open_nursery() as nursery:

        async def cut_off(task_status):
            async with proxy.cut():
                task_status.started()
                await trio.sleep(1.6)

        proxied = url.replace(str(postgres.port), str(proxy.port))
        async with open_node(store=proxied, lease=1, on_end=theirs.append) as old:
            turn = await reaches(await old.start_turn(forever))
            await nursery.start(cut_off)
            await old.stop_turn(turn.id)
            await trio.sleep(1.3)
            async with open_node(store=url, lease=1, on_end=ours.append) as new:
                assert (await new.stop_turn(turn.id)).status == "stopped"
    assert (len(theirs), ours) == (1, [])


async def test_brief_stalls_do_not_hold_recovery_back(store):
    ended = []
    async with (
        open_node(store=store, lease=3, on_end=ended.append),
        worker(store=store, lease=3, turns=[{}]) as app,
    ):
        await app.kill()
        with trio.fail_after(20):
            while not ended:
                async with locked(store):
                    await trio.sleep(0.6)
                await trio.sleep(0.6)
    assert ended[0].status == "lost"


async def test_a_connection_that_hangs_for_good_is_replaced(postgres, monkeypatch):
    monkeypatch.setattr(writer, "SILENCE_LIMIT", 4)
    async with open_proxy(postgres.port) as proxy:
        async with open_node(
            store=postgres.new_database().replace(str(postgres.port), str(proxy.port))
        ) as node:
            proxy.strand_connections()
            assert (await (await start_when_possible(node, nothing)).wait()).status == "completed"


async def test_a_call_under_way_when_the_node_closes_gets_an_answer(store, nursery):
    async def keep_asking():
        while (await node.stop_turn("0123456789abcdef-1")).state == "unknown":
            pass
        answered.set()

    answered = trio.Event()
    async with open_node(store=store) as node:
        for _ in range(3):
            nursery.start_soon(keep_asking)
        await trio.sleep(0.05)
    await eventually(lambda: not nursery.child_tasks)
    assert answered.is_set()


async def test_queue_timeout_holds_while_the_store_is_locked(store):
    async with open_node(store=store, lanes={"one": 1}) as node:
        holder = await reaches(await node.start_turn(forever, lane="one"))
        waiter = await node.start_turn(nothing, lane="one", queue_timeout=1)
        async with locked(store):
            holder.stop()
            assert (await waiter.wait()).status == "never_started"


async def test_a_node_that_has_only_lost_the_store_is_asked_how_its_turn_ended(postgres, nursery):
    async def body():
        nursery.start_soon(forever)
        began.set()
        await forever()

    url, ours, began = postgres.new_database(), [], trio.Event()
    relay = trioturns.Relay(secret=SECRET, listen="127.0.0.1:0")
    async with (
        open_proxy(postgres.port) as proxy,
        open_node(store=url, relay=relay, lease=2.5, on_end=ours.append) as survivor,
        open_node(
            store=url.replace(str(postgres.port), str(proxy.port)), relay=relay, lease=2.5
        ) as old,
    ):
        await old.relay.wait_connected(1)
        turn = await old.start_turn(body, keys=["k"])
        await began.wait()
        async with proxy.cut():
            turn.stop()
            await survivor.run_turn(nothing, keys=["k"], if_busy="queue")
            async with open_node(store=url) as without_relay:
                receipt = await without_relay.stop_turn(turn.id)
    assert (receipt.status, receipt.left) == ("stopped", 1)
    assert [ending.status for ending in ours] == ["completed"]


async def test_a_stop_or_a_watch_that_meets_a_start_which_then_fails_still_ends(tmp_path):
    async def watch(turn_id, task_status):
        async with node.watch(turn_id) as events:
            task_status.started()
            assert [event.status async for event in events] == ["never_started"]

    async def stop(turn_id):
        receipts.append(await node.stop_turn(turn_id))

    receipts, start = [], trio.CancelScope()

    async def start_a_turn():
        with start:
            await node.start_turn(forever, keys=["k"])

    async with open_node(store=tmp_path / "turns.db") as node:
        with contextlib.closing(sqlite3.connect(tmp_path / "turns.db")) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            with trio.fail_after(10):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(start_a_turn)
                    # Another node can read the id as soon as the store has it.
                    [run] = (await eventually(lambda: node._roster.live)).values()
                    await nursery.start(watch, run.id)
                    nursery.start_soon(stop, run.id)
                    await eventually(lambda: run.signal.stopped)
                    start.cancel()
    assert [(receipt.state, receipt.status) for receipt in receipts] == [("ended", "never_started")]


async def test_a_directory_or_an_old_sqlite_is_refused_with_the_fix(tmp_path, monkeypatch):
    with pytest.raises(IsADirectoryError, match=r"must be a file, like .*turns\.db"):
        async with open_node(store=tmp_path):
            pass
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(trioturns.StoreUnavailable, match=r"too old: 3\.35 is needed"):
        async with open_node(store=tmp_path / "turns.db"):
            pass
    assert list(tmp_path.iterdir()) == []


async def test_a_closed_node_does_not_connect_again(tmp_path):
    async with open_node(store=tmp_path / "turns.db") as node:
        pass
    with pytest.raises(trioturns.StoreUnavailable, match="the node is closed"):
        await node.turns()


async def test_a_row_that_cannot_be_read_fails_the_listing_and_is_not_quoted(tmp_path, caplog):
    store = tmp_path / "turns.db"
    async with open_node(store=store) as a, open_node(store=store) as b:
        turn = await reaches(await a.start_turn(forever))
        with connect(store) as connection:
            connection.execute("UPDATE trioturns_turns SET state = 'nonsense'")
            with pytest.raises(trioturns.StoreUnavailable, match="ValueError") as caught:
                await b.turns()
            connection.execute("UPDATE trioturns_turns SET state = 'running'")
        assert "the store raised ValueError" in caplog.text
        assert "nonsense" not in f"{caplog.text} {caught.value}"
        assert [found.id for found in await b.turns()] == [turn.id]


async def test_a_lost_lease_spares_the_child_of_a_shared_write(tmp_path):
    async def parent():
        with trioturns.must_finish():
            child = await node.start_turn(finish.wait)
            children.append(child)
            await child.wait()
        await forever()

    store, finish, children = tmp_path / "turns.db", trio.Event(), []
    async with open_node(store=store, lease=3) as node:
        turn = await node.start_turn(parent)
        await reaches((await eventually(lambda: children))[0])
        with connect(store) as connection:
            connection.execute("DELETE FROM trioturns_nodes")
        await reaches(turn, "stopping")
        finish.set()
        assert [(await t.wait()).status for t in (turn, *children)] == ["lost", "completed"]


async def test_an_instrument_hears_of_a_dead_nodes_turn(tmp_path, monkeypatch):
    class Instrument:
        def turn(self, start):
            return lambda ending: heard.append((start.turn_id, start.node, ending.status))

    heard = []
    monkeypatch.setattr(lease, "PROBATION", 0)
    async with open_node(store=tmp_path / "live.db") as node:
        turn = await reaches(await node.start_turn(forever))
        with connect(tmp_path / "live.db") as live, connect(tmp_path / "dead.db") as dead:
            live.backup(dead)
            dead.execute("UPDATE trioturns_nodes SET expires = 0")
    async with open_node(name="heir", store=tmp_path / "dead.db", instrument=Instrument()):
        assert await eventually(lambda: heard) == [(turn.id, "heir", "lost")]
