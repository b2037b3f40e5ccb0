"""PostgreSQL as it is hosted: behind a pooler, with a standby, and with other people's settings."""

import contextlib

import pytest
import trio

import trioturns
from tests.cli.running import in_a_process as cli
from tests.helpers import eventually, forever, nothing, reaches, require
from tests.postgres import PASSWORD, find_pgbouncer, find_programs, running_server
from trioturns import Lane, open_node

from .helpers import call_a_model, connect, fence, query, start_when_possible, tables_of

LANES = {"shared": Lane(1, shared=True)}


@pytest.fixture(scope="module")
def server():
    """One that these tests may crash. It acknowledges commits long before it stores them."""
    require(find_programs(), "PostgreSQL's initdb")
    settings = {"synchronous_commit": "off", "wal_writer_delay": "10s", "wal_level": "logical"}
    with running_server(find_programs(), **settings) as running:
        yield running


def pooled(server, url):
    require(find_pgbouncer(), "PgBouncer")
    return server.pooler(url)


async def use_everything(a, b):
    holder = await reaches(await a.start_turn(forever, keys=["k"], lane="shared"))
    waiter = await b.start_turn(call_a_model, keys=["k"], lane="shared", if_busy="queue")
    assert [turn.id for turn in await b.turns(key="k")] == [holder.id, waiter.id]
    assert (await b.stop_turn(holder.id)).status == "stopped"
    assert (await waiter.wait()).status == "completed"
    async with trio.open_nursery() as nursery:
        for node in [a, b] * 15:
            nursery.start_soon(lambda node=node: node.run_turn(fence, keys=["k"], if_busy="queue"))
    assert await a.run_turn(fence) < await b.run_turn(fence)
    assert (await b.usage()).output_tokens == 2


async def test_it_works_through_a_pooler_and_leaves_nothing_on_its_connections(postgres):
    leftovers = """SELECT name FROM pg_settings WHERE source = 'session'
        UNION ALL SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()"""
    with pooled(postgres, postgres.new_database()) as url:
        async with open_node(store=url, lanes=LANES) as a, open_node(store=url, lanes=LANES) as b:
            await use_everything(a, b)
        with connect(url) as one, connect(url) as other:  # That is the whole pool.
            for connection in (one, other):
                connection.execute("BEGIN")
                assert connection.execute(leftovers).fetchall() == []


@pytest.mark.parametrize(
    "setup",
    [
        "CREATE PUBLICATION everything FOR ALL TABLES",
        "ALTER DATABASE {} SET default_transaction_isolation = serializable",
        "CREATE SCHEMA app; ALTER DATABASE {} SET search_path = app",
    ],
    ids=["replication", "isolation", "schema"],
)
async def test_it_works_whatever_the_database_is_set_to(server, setup, caplog):
    url = server.new_database()
    query(url, setup.format(url.rpartition("/")[2]))
    async with open_node(store=url, lanes=LANES) as a, open_node(store=url, lanes=LANES) as b:
        await use_everything(a, b)
    keyless = """SELECT relname FROM pg_class WHERE relname LIKE 'trioturns%' AND relkind = 'r'
        AND oid NOT IN (SELECT conrelid FROM pg_constraint WHERE contype = 'p')"""
    assert (query(url, keyless), caplog.text) == ([], "")


async def test_a_crash_takes_back_no_key_fence_or_journal_row(server):
    url = server.new_database()
    async with open_node(store=url) as node:
        holder = await node.start_turn(forever, keys=["k"])
        await node.run_turn(call_a_model)
        before = await node.run_turn(fence)
        server.stop()
        server.start()
        after = await (await start_when_possible(node, fence)).wait()
        assert (after.unwrap() > before, (await node.usage()).calls) == (True, 1)
        with pytest.raises(trioturns.Busy):
            await node.start_turn(nothing, keys=["k"])
        assert holder.state == "running"


@pytest.mark.parametrize("pooler", [False, True], ids=["direct", "pooled"])
async def test_a_failover_to_a_standby_that_lagged(pooler):
    """The standby knows of ``ended`` as the holder, and has never heard of ``unknown``."""
    require(find_programs(), "PostgreSQL's initdb")
    with running_server(find_programs()) as server, contextlib.ExitStack() as stack:
        direct = server.new_database()
        url = stack.enter_context(pooled(server, direct)) if pooler else direct
        async with open_node(store=url, lanes=LANES) as node:
            over = trio.Event()
            ended = await reaches(await node.start_turn(over.wait, keys=["a", "b"], lane="shared"))
            heir = await node.start_turn(forever, keys=["b"], lane="shared", if_busy="queue")
            await node.usage()
            server.make_standby()
            over.set()
            await reaches(heir)
            unknown = await reaches(await node.start_turn(forever, keys=["c"]))
            for _ in range(40):  # A sequence is logged 32 numbers ahead.
                before = await node.run_turn(fence)
            await node.run_turn(call_a_model)
            await node.usage()
            server.fail_over()  # The loop stands still, so behind the pooler nothing breaks.

            with trio.fail_after(20):
                assert (await unknown.wait()).status == "lost"
            async with open_node(store=direct, lanes=LANES) as other:
                assert (await node.usage()).output_tokens == 2
                assert await other.run_turn(fence, keys=["a", "c"]) > before
                assert (await other.stop_turn(ended.id)).status == "completed"
                assert [(t.id, t.state) for t in await other.turns()] == [(heir.id, "running")]
                waiter = await other.start_turn(nothing, lane="shared")
                await other.usage()
                assert waiter.state == "queued"
                heir.stop()
                assert (await waiter.wait()).status == "completed"


async def test_a_connection_that_was_closed_while_idle_costs_no_start(postgres, caplog):
    url = postgres.new_database()
    ours = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'trioturns'"
    async with open_node(store=url) as node:
        holder = await node.start_turn(forever, keys=["k"])
        old = query(url, f"SELECT pid, pg_terminate_backend(pid) {ours}")
        await eventually(
            lambda: {pid for (pid,) in query(url, f"SELECT pid {ours}")} - dict(old).keys()
        )
        await node.run_turn(nothing)
        assert (len(old), holder.state) == (2, "running")


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("postgres", ""),
        ("postgresql+psycopg", "?sslmode=prefer"),
        ("postgresql+psycopg2", ""),
        ("postgres", "/\n"),
        ("postgresql", "/?sslmode=prefer"),
        ("PostgreSQL+asyncpg", "?ssl=disable&prepared_statement_cache_size=0"),
    ],
)
async def test_the_urls_of_sqlalchemy_and_a_trailing_slash_work(postgres, scheme, options):
    async with open_node(
        store=postgres.new_database().replace("postgresql", scheme) + options
    ) as node:
        await node.run_turn(nothing)


async def test_the_tls_that_an_asyncpg_url_asks_for_is_required(postgres):
    url = postgres.new_database().replace("postgresql", "postgresql+asyncpg") + "?ssl=require"
    with pytest.raises(trioturns.StoreUnavailable, match="does not support ssl"):
        async with open_node(store=url):
            pass


async def test_a_role_that_owns_nothing_can_run_turns_with_the_documented_grants(postgres):
    url = postgres.new_database()
    role = f"user_of_{url.rpartition('/')[2]}"
    async with open_node(store=url, lanes=LANES) as owner:
        query(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        query(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
        query(url, f"GRANT USAGE, UPDATE ON SEQUENCE trioturns_numbers TO {role}")
        async with open_node(store=url.replace("//turns", f"//{role}"), lanes=LANES) as node:
            await use_everything(owner, node)


async def test_a_read_only_node_needs_only_select(postgres):
    url = postgres.new_database()
    role = f"reader_of_{url.rpartition('/')[2]}"
    async with open_node(store=url, name="worker") as node:
        await node.run_turn(call_a_model)
        turn = await node.start_turn(forever, keys=["k"])
        await node.usage()
        query(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        query(url, f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
        async with open_node(store=url.replace("//turns", f"//{role}"), read_only=True) as reader:
            assert [(t.id, t.node) for t in await reader.turns(key="k")] == [(turn.id, "worker")]
            assert (await reader.usage()).calls == 1
            with pytest.raises(trioturns.StoreUnavailable, match="read_only=True"):
                await reader.start_turn(nothing)


async def test_commands_that_look_need_only_select_and_none_makes_a_store(postgres):
    url = postgres.new_database()
    for command in (["ps"], ["usage"], ["stop", "--key", "k"]):
        done = await cli(*command, store=url)
        assert (done.code, "no node has ever used" in done.err, tables_of(url)) == (3, True, [])
    async with open_node(store=url) as node:
        turn = await node.start_turn(forever)
        read_only = f"{url}?options=-c%20default_transaction_read_only%3Don"
        listed, summed = [await cli(command, store=read_only) for command in ("ps", "usage")]
        assert (listed.code, summed.code, turn.id[:16] in listed.out) == (0, 0, True)


async def test_a_read_only_node_creates_nothing(store, tmp_path):
    with pytest.raises(
        (trioturns.StoreUnavailable, FileNotFoundError), match=r"no (node has ever|store at)"
    ):
        async with open_node(store=store, read_only=True):
            pass
    assert (list(tmp_path.iterdir()), tables_of(store)) == ([], [])
    async with open_node(store=store):
        pass
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    async with open_node(store=store, read_only=True) as reader:
        assert (await reader.turns(), query(store, "SELECT * FROM trioturns_nodes")) == ([], [])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


async def test_a_commit_that_stopped_waiting_for_its_standby_does_not_count():
    """A timeout ends that wait with a mere warning, which a role can even turn off."""
    require(find_programs(), "PostgreSQL's initdb")
    with running_server(find_programs()) as server:

        def wait_for(standby):
            query(server.url(), f"ALTER SYSTEM SET synchronous_standby_names = '{standby}'")
            query(server.url(), "SELECT pg_reload_conf()")

        async with open_node(store=server.url()):
            query(server.url(), "ALTER ROLE turns SET statement_timeout = 500")
            query(server.url(), "ALTER ROLE turns SET client_min_messages = error")
        async with open_node(store=server.url()) as node:
            wait_for("absent")
            with pytest.raises(trioturns.StoreUnavailable, match="standby"):
                with trio.move_on_after(10):
                    while await node.start_turn(forever):  # The setting takes a moment.
                        await trio.sleep(0.1)
            wait_for("")
            await start_when_possible(node, nothing)


async def test_the_history_can_be_paged_where_the_server_rounds_floats(postgres):
    url = postgres.new_database()
    query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET extra_float_digits = 0")
    async with open_node(store=url) as node:
        await node.run_turn(nothing)
        await node.usage()
        query(url, "UPDATE trioturns_turns SET ended_at = 1700000000.123456")  # It rounds up.
        [last] = await node.history()
        assert await node.history(until=last.ended_at) == []
