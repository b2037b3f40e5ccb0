"""One kind of write fails every time, while the database takes all others."""

import contextlib
import random

import pytest
import trio
import trio.testing

import trioturns
from tests.helpers import eventually, forever, nothing, reaches
from trioturns import open_node
from trioturns._store import outbox

from .helpers import call_a_model, query, start_when_possible
from .test_resuming import closing, cluster  # noqa: F401 (a fixture)

# ruff: noqa: F811 (Tests name the fixture.)


@contextlib.contextmanager
def failing(store, change, table, when="true", code="raise_exception"):
    """A trigger that is at fault, as one that an application has added could be."""
    head = f"CREATE TRIGGER broken BEFORE {change} ON trioturns_{table} FOR EACH ROW WHEN ({when})"
    if isinstance(store, str):
        function = f"broken() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE {code}; END'"
        query(store, f"CREATE FUNCTION {function}; {head} EXECUTE FUNCTION broken()")
    else:
        error = "RAISE(ABORT, 'no')" if code == "check_violation" else "json('not JSON')"
        query(store, f"{head} BEGIN SELECT {error}; END")
    try:
        yield
    finally:
        postgres = isinstance(store, str)
        query(store, "DROP FUNCTION broken CASCADE" if postgres else "DROP TRIGGER broken")


async def test_a_release_that_always_fails_holds_up_no_other(store, caplog):
    async with open_node(store=store) as node:
        turns = [await reaches(await node.start_turn(forever, keys=[key])) for key in "abkcd"]
        with failing(store, "DELETE", "claims", "OLD.name = 'k'"):
            for turn in turns:
                turn.stop()
            for turn in turns:
                await turn.wait()
            await node.run_turn(nothing, keys=list("abcd"))
            await node.usage()  # A turn does not wait long for its release.
            assert query(store, "SELECT name FROM trioturns_claims") == [("k",)]
            assert "is set aside" in caplog.text and "unavailable" not in caplog.text
        with trio.fail_after(20):
            await node.run_turn(nothing, keys=["k"], if_busy="queue")
        assert [record.status for record in await node.history(key="k")] == ["completed", "stopped"]


async def test_a_release_that_always_breaks_the_connection_holds_up_no_other(postgres):
    url = postgres.new_database()
    async with open_node(store=url) as node:
        turn = await reaches(await node.start_turn(forever, keys=["k"]))
        with failing(url, "DELETE", "claims", "OLD.name = 'k'", code="query_canceled"):
            turn.stop()
            await turn.wait()
            await start_when_possible(node, nothing, keys=["other"])
        turn = await start_when_possible(node, nothing, keys=["k"], if_busy="queue")
        assert (await turn.wait()).status == "completed"


async def test_a_start_that_always_fails_fails_alone(store):
    async def start(key):
        try:
            await node.run_turn(nothing, keys=[key])
        except trioturns.StoreUnavailable:
            refused.append(key)

    refused = []
    async with open_node(store=store) as node:
        with failing(store, "INSERT", "claims", "NEW.name = 'k'"):
            async with trio.open_nursery() as nursery:
                for key in "abkcd":
                    nursery.start_soon(start, key)
    assert refused == ["k"]


async def test_with_too_much_set_aside_new_work_is_refused_and_nothing_is_lost(store, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_SET_ASIDE", 3)
    async with open_node(store=store) as node:
        with failing(store, "DELETE", "calls"):
            for _ in range(3):
                await node.run_turn(call_a_model)
            assert (await node.usage()).exact.calls == 0
            with pytest.raises(trioturns.StoreUnavailable, match="keep failing"):
                await node.start_turn(nothing)
    async with open_node(store=store) as node:  # The first tried once more as it closed.
        assert (await node.usage()).exact.calls == 3


async def test_a_node_that_can_write_nothing_gives_up_its_turns(store, caplog):
    async with open_node(store=store, lease=1) as node:
        turn = await reaches(await node.start_turn(forever, keys=["k"]))
        with failing(store, "UPDATE", "writers"), trio.fail_after(20):
            assert (await turn.wait()).status == "lost"
            await eventually(lambda: "the store is unavailable" in caplog.text)
        turn = await start_when_possible(node, nothing, keys=["k"], if_busy="queue")
        assert (await turn.wait()).status == "completed"


@closing
async def test_a_handover_never_overtakes_its_turns_go_ahead(cluster, caplog):
    """The store has a prepared turn down as one that must never run, until its go-ahead."""

    async def body():
        return "the value"

    old = await cluster.open(body, lanes={"l": 1}, on_end=None)
    await reaches(await old.start_turn(forever, lane="l"))
    go_ahead = "OLD.verdict IS NOT NULL AND NEW.verdict IS NULL"
    with failing(cluster.store, "UPDATE", "resumables", go_ahead):
        async with old.prepare_turn(old.job, resume=3, lane="l") as turn:
            pass
        await cluster.open(body, lanes={"l": 1})
        old.start_drain()
        assert (await turn.wait()).status == "handed_over"
        assert "is set aside" in caplog.text
    assert (await cluster.ended()).unwrap() == "the value"


@closing
async def test_a_claim_that_always_fails_holds_up_no_other(cluster, caplog):
    old = await cluster.open(lambda _: forever())
    await old.start("bad", owner="bad")
    await eventually(lambda: cluster.runs)
    with failing(cluster.store, "UPDATE", "turns", "NEW.owner = 'bad' AND OLD.node = ''"):
        await cluster.close(old)
        other = await cluster.open(lambda _: forever())
        await other.start("good")
        await eventually(lambda: len(cluster.runs) == 2)
        caplog.clear()
        await cluster.open(lambda _: forever(), name="new", lease=3)
        await eventually(lambda: "keeps failing" in caplog.text)
        await cluster.close(other)
        await eventually(lambda: ("new", 2, "good") in cluster.runs, within=10)
    await eventually(lambda: ("new", 2, "bad") in cluster.runs, within=10)


async def test_a_takeover_that_always_fails_does_not_pile_up(store, caplog, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_SET_ASIDE", 3)
    async with open_node(store=store, lease=3) as node:
        with failing(store, "DELETE", "nodes"):
            query(store, "INSERT INTO trioturns_nodes VALUES ('dead', 'dead', NULL, 30, 1, 0)")
            await eventually(lambda: caplog.text.count("keeps failing") >= 3, within=20)
            await node.run_turn(nothing)
        await eventually(lambda: len(query(store, "SELECT id FROM trioturns_nodes")) == 1)


async def test_a_lanes_older_limit_never_overwrites_a_newer_one(store):
    async with open_node(store=store, lanes={"l": trioturns.Lane(1, shared=True)}) as node:
        await node.usage()
        with failing(store, "UPDATE", "lanes", "NEW.size = 2"):
            node.lanes["l"].limit = 2
            await trio.testing.wait_all_tasks_blocked()  # So that the next is a write of its own.
            node.lanes["l"].limit = 3
            await node.usage()
    assert query(store, "SELECT size FROM trioturns_lanes") == [(3,)]  # Closing tries once more.


@pytest.mark.parametrize(
    ("store", "code"),
    [
        ("sqlite", "check_violation"),
        ("postgres", "check_violation"),
        ("postgres", "string_data_right_truncation"),  # As from an audit table's short column.
        ("postgres", "program_limit_exceeded"),  # As from an index of that table.
        ("postgres", "untranslatable_character"),
    ],
    indirect=["store"],
)
async def test_a_release_that_breaks_an_applications_rule_is_not_dropped(store, code):
    async with open_node(store=store) as node:
        turn = await reaches(await node.start_turn(forever, keys=["k"]))
        with failing(store, "DELETE", "claims", code=code):
            turn.stop()
            await turn.wait()
            await node.usage()
        with trio.fail_after(10):
            await node.run_turn(nothing, keys=["k"], if_busy="queue")


async def test_an_applications_table_is_not_taken_for_ours_by_its_name(postgres):
    audit = """CREATE TABLE trioturns_claims_audit (entry text PRIMARY KEY);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            INSERT INTO trioturns_claims_audit -- This is too long for its index.
            SELECT string_agg(md5(n::text), '') FROM generate_series(1, 120) AS n;
            RETURN OLD;
        END$$;
        CREATE TRIGGER audit BEFORE DELETE ON trioturns_claims
            FOR EACH ROW EXECUTE FUNCTION audit()"""
    async with open_node(store=(store := postgres.new_database())) as node:
        query(store, audit)
        await node.run_turn(nothing, keys=["k"])
        await node.usage()
        query(store, "DROP TRIGGER audit ON trioturns_claims")
        with trio.fail_after(10):
            await node.run_turn(nothing, keys=["k"], if_busy="queue")


@pytest.mark.parametrize("row", ["'stop', 't', '?'", "'gone', NULL, '['", "'gone', NULL, NULL"])
async def test_a_damaged_row_of_news_is_left_out(tmp_path, caplog, row):
    async with open_node(store=(store := tmp_path / "turns.db")) as node:
        news = "trioturns_news (node, kind, turn, detail)"
        query(store, f"INSERT INTO {news} SELECT id, {row} FROM trioturns_nodes")
        for _ in range(2):
            await node.run_turn(nothing, keys=["k"])
        assert query(store, "SELECT id FROM trioturns_news WHERE kind IN ('stop', 'gone')") == []
    assert caplog.text.count("damaged row of news") == 1


async def test_a_question_that_the_database_cannot_hold_fails_its_asker(postgres):
    async def body():
        with pytest.raises(ValueError, match="rejected a value"):
            await trioturns.ask_user("?", id="\N{CYRILLIC CAPITAL LETTER YA}", timeout=2)

    url = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    async with open_node(store=url) as node:
        await node.run_turn(body)


async def test_names_that_are_too_long_for_an_index_fail_their_caller(postgres):
    codes = random.Random(0).sample(range(0x20000, 0x2A000), 1024)  # So that they don't compress.
    owner, model = "".join(map(chr, codes[:512])), "".join(map(chr, codes[512:]))
    async with open_node(store=postgres.new_database()) as node:
        with pytest.raises(ValueError, match="ProgramLimitExceeded"):
            await node.run_turn(call_a_model, model, owner=owner)
