"""The command line, as a user runs it, against real nodes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import trio
from click.testing import CliRunner
from rich.cells import cell_len

import trioturns
from tests.helpers import ROOT, SECRET, alive, eventually, forever, program, reaches
from tests.postgres import PASSWORD, free_port
from trioturns import Relay, lowlevel, open_node
from trioturns.cli import main
from trioturns.cli.output import duration

from .running import HOSTILE, cli, in_a_process


@pytest.fixture(params=["relay", "store"])
async def cluster(request, tmp_path):
    store = tmp_path / "turns.db" if request.param == "store" else None
    relay = Relay(secret=SECRET, listen="127.0.0.1:0")
    async with open_node(
        name="web" + HOSTILE, store=store, relay=relay, lanes={HOSTILE: 2}
    ) as node:
        node.variables = {
            "secret": SECRET,
            **({"store": store} if store else {"peers": node.relay.url}),
        }
        yield node


async def test_ps_and_top_show_turns_and_no_control_character(cluster):
    assert (await cli("ps", **cluster.variables)).out == "No live turns.\n"
    options = {"keys": [HOSTILE], "owner": HOSTILE, "lane": HOSTILE, "tags": {HOSTILE: HOSTILE}}
    turn = await reaches(await cluster.start_turn(forever, **options))
    for command in ("ps", "top"):
        shown = await cli(command, **cluster.variables)
        assert (shown.code, shown.err) == (0, "")
        assert turn.id in shown.out and r"keys=\x1b[2J\x9b\u202e[bold]\n" in shown.out
        assert shown.out.replace("\n", "").isprintable()
    [listed] = json.loads((await cli("ps", "--json", "--key", HOSTILE, **cluster.variables)).out)
    assert (listed["id"], listed["keys"], listed["state"]) == (turn.id, [HOSTILE], "running")
    [seen] = json.loads((await cli("top", "--json", **cluster.variables)).out)["nodes"]
    assert (seen["running"], seen["lanes"][HOSTILE]["in_use"]) == (1, 1)


async def test_ps_and_top_show_a_turn_that_waits_for_a_person(cluster):
    turn = await reaches(await cluster.start_turn(trioturns.ask_user, "Go on?"), "waiting")
    await cluster.usage()  # Its state is stored.
    await reaches(await cluster.start_turn(forever))
    listed = (await cli("ps", **cluster.variables)).out.splitlines()
    assert listed[1].split()[:2] == [turn.id, "waiting"]
    rows = [line.split() for line in (await cli("top", **cluster.variables)).out.splitlines()]
    columns, counts = rows[rows.index(["Nodes"]) + 1 :][:2]
    assert dict(zip(columns[1:4], counts[1:4], strict=True)) == {
        "RUNNING": "1",
        "WAITING": "1",
        "QUEUED": "0",
    }
    assert rows[rows.index(["Turns"]) + 2][:2] == [turn.id, "waiting"]


async def test_a_piped_table_has_its_columns_in_line(cluster):
    async with open_node(name="日本", relay=Relay(secret=SECRET, peers=[cluster.relay.url])) as far:
        await far.relay.wait_connected()
        for node in cluster, far:
            await reaches(await node.start_turn(forever))
        lines = (await cli("ps", peers=cluster.relay.url, secret=SECRET)).out.splitlines()
    starts = {cell_len(re.split("DETAILS|name=", line)[0]) for line in lines}
    assert (len(lines), len(starts)) == (3, 1) and lines == [line.rstrip() for line in lines]


@pytest.mark.parametrize("idle", [False, True])
async def test_stopping_a_key_as_gone_ends_its_shell(tmp_path, idle):
    async with open_node(store=(store := tmp_path / "turns.db")) as node:
        pid = int((await node.shell("k").run("sleep 600 & echo $!")).stdout)
        if not idle:
            await node.start_turn(forever, keys=["k"])
        assert (await cli("stop", "--key", "k", "--reason", "gone", store=store)).code == 0
        await eventually(lambda: not alive(pid))


async def test_a_stop_goes_by_its_peer_while_the_store_is_down(cluster):
    turn = await reaches(await cluster.start_turn(forever))
    down = f"postgresql://127.0.0.1:{free_port()}/turns"
    done = await cli("stop", turn.id, store=down, peers=cluster.relay.url, secret=SECRET)
    assert (done.code, turn.state) == (0, "ended") and "store is unavailable" in done.err


async def test_top_does_not_count_a_handover_as_an_end(tmp_path):
    settings = {"store": tmp_path / "turns.db", "resumable": {"job": forever}, "drain": 3600}
    relay = Relay(secret=SECRET, listen="127.0.0.1:0")
    async with open_node(name="old", relay=relay, **settings) as node:
        node.start_drain()
        await (await node.start_turn(forever, resume=1)).wait()
        shown = await cli("top", peers=node.relay.url, secret=SECRET)
    assert re.search(r"^old( +0){7} ", shown.out, re.MULTILINE)


async def test_ctrl_c_leaves_a_stop_that_waits(tmp_path):
    async with open_node(store=(store := tmp_path / "turns.db")) as node:
        turn = await reaches(await node.start_turn(forever, stop_mode="ask", grace=3600))
        async with program("-m", "trioturns", "stop", turn.id, "--store", store) as stop:
            await reaches(turn, "stopping")
            await stop.ctrl_c()
            said = await stop.rest()
        turn.stop(force=True)
    assert (said, stop.process.returncode) == ("", 130)


async def test_stop_by_id_and_by_key_with_its_exit_codes(cluster):
    async def stop(*args):
        done = await cli("stop", *args, **cluster.variables)
        return done.code, done.out

    turn = await reaches(
        await cluster.start_turn(forever, owner="ann", stop_mode="ask", grace=3600)
    )
    assert await stop(turn.id, "--force", "--reason", "GONE") == (0, f"{turn.id} ended as gone\n")
    turns = [await cluster.start_turn(forever, keys=["k"], if_busy="queue") for _ in range(2)]
    code, out = await stop("--key", "k", "--json")
    assert (code, [receipt["turn_id"] for receipt in json.loads(out)]) == (
        0,
        [turn.id for turn in turns],
    )
    assert [(await stop(*args))[0] for args in (["nonsense"], ["--key", "k"], [])] == [4, 4, 2]
    over = trio.Event()

    async def stuck():
        with trio.CancelScope(shield=True):
            await over.wait()

    try:
        assert (await stop((await cluster.start_turn(stuck, grace=0)).id))[0] == 5
    finally:
        over.set()


async def test_stop_says_what_the_turn_has_left(cluster, nursery):
    async def body():
        nursery.start_soon(forever)
        await forever()

    turn = await reaches(await cluster.start_turn(body))
    said = (await cli("stop", turn.id, **cluster.variables)).out
    assert said == f"{turn.id} ended as stopped, and left 1 of its tasks or processes running\n"


async def test_usage_separates_exact_from_estimated(tmp_path):
    async def calls():
        for exact in (True, True, False):
            async with lowlevel.metered_call("m", max_input_tokens=1, max_output_tokens=1) as meter:
                meter.report(input_tokens=1000, output_tokens=10, exact=exact)
        async with lowlevel.metered_call("m", max_input_tokens=9000, max_output_tokens=90):
            pass

    store = tmp_path / "turns.db"
    async with open_node(store=store, prices={"m": trioturns.Price(1, 0)}) as node:
        await node.run_turn(calls, owner="ann")
    lines = [
        line.split()
        for line in (await cli("usage", "--store", store, "--since", "Today")).out.splitlines()
    ]
    assert lines[1:5] == [
        ["exact", "2", "2,000", "0", "20", "0.002000", "0"],
        ["estimated", "1", "1,000", "0", "10", "0.001000", "0"],
        ["total", "3", "3,000", "0", "30", "0.003000", "0"],
        ["unknown", "(upper", "bound)", "1", "9,000", "0", "90", "0.009000", "0"],
    ]
    totals = json.loads(
        (
            await cli(
                "usage", "--json", "--owner", "ann", "--since", "24h", store=f"sqlite:///{store}"
            )
        ).out
    )
    assert (totals["cost"], totals["estimated"]["calls"]) == ("0.003", 1)
    assert "2027-01-31" in (await cli("usage", "--since", "1/2/27", store=store)).err


async def test_each_mistake_gets_one_clear_line(tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    async with open_node(relay=Relay(secret=SECRET, listen="127.0.0.1:0")) as node:
        cases = [
            ({"peers": node.relay.url, "secret": SECRET + "x"}, 3, "different secret"),
            ({"peers": f"ws://{closed}", "secret": SECRET}, 3, "nothing listens there"),
            ({"peers": f"http://{closed}", "secret": SECRET}, 2, "ws:// or wss://"),
            ({"peers": closed, "secret": SECRET}, 2, "needs a scheme"),
            ({"peers": node.relay.url}, 2, "TRIOTURNS_SECRET"),
            ({"store": tmp_path / "typo.db"}, 2, "no store at"),
            ({"store": f"postgres://u:{PASSWORD}@{closed}/d"}, 3, "connection refused"),
            ({"store": f"postgres:/u:{PASSWORD}@{closed}/d"}, 2, "a file or a URL"),
            ({}, 2, "--peer"),
        ]
        for variables, code, words in cases:
            done = await (in_a_process if code == 3 else cli)("ps", **variables)  # No log line.
            assert (done.code, done.out, done.err.count("\n")) == (code, "", 1), done.err
            assert words in done.err and PASSWORD not in done.err
    assert list(tmp_path.iterdir()) == []


async def test_a_tls_hub_with_a_secret_from_a_file(tmp_path, tls):
    secret = (await cli("secret")).out
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + secret.replace("\n", "\r\n").encode())
    tls.certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "hub.pem")
    tls.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    options = [
        "--listen",
        "127.0.0.1:0",
        "--secret-file",
        tmp_path / "secret",
        "--tls-cert",
        tmp_path / "hub.pem",
    ]
    async with program("-m", "trioturns", "relay", "--json", *options) as hub:
        url = json.loads(await hub.line())["url"]
        async with open_node(relay=Relay(secret=secret, peers=[url], tls=tls.client)) as node:
            await node.relay.wait_connected(1)
            turn = await node.start_turn(forever)
            done = await in_a_process(
                "stop", turn.id, "--peer", url, "--tls-ca", tmp_path / "ca.pem", secret=secret
            )
            assert (done.code, turn.state) == (0, "ended")
        hub.signal(signal.SIGTERM)
        assert (await hub.rest(), hub.process.returncode) == ("", 0)


def test_importing_the_library_loads_nothing_heavy():
    source = "import sys, trioturns; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True, check=True
    )
    heavy = {"click", "rich", "httpx", "trio_websocket", "sqlite3", "psycopg", "genai_prices"}
    assert heavy.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["ps", "--store", f"host=h password={PASSWORD}"], "--store must be a file or a URL"),
        (["relay", "--tls-key", __file__], "--tls-key needs --tls-cert"),
        (["usage"], "the journal is in the store"),
        (["demo", "--command", " "], "--command is empty"),
    ],
)
def test_options_that_cannot_work_are_refused(args, words):
    done = CliRunner().invoke(main, args)
    assert (done.exit_code, done.stdout) == (2, "")
    assert words in done.stderr and PASSWORD not in done.stderr


async def test_a_second_hub_on_a_port_says_that_it_is_taken():
    async with open_node(relay=Relay(secret=SECRET, listen="127.0.0.1:0")) as node:
        done = await in_a_process(
            "relay", "--listen", node.relay.url.removeprefix("ws://"), secret=SECRET
        )
    assert done.code == 2 and "another node already listens" in done.err


def test_ages_are_shown_in_two_units_at_most():
    assert [duration(age) for age in (59.9, 61, 3599, 3660)] == [
        "59.9s",
        "1m01s",
        "59m59s",
        "1h01m",
    ]


async def test_top_on_a_terminal_fits_the_screen_and_shows_a_peer_that_is_down():
    screen = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100", "LINES": "20"}
    environment = {**os.environ, **screen, "TRIOTURNS_SECRET": SECRET}
    async with open_node(relay=Relay(secret=SECRET, listen="127.0.0.1:0")) as node:
        for _ in range(30):
            await node.start_turn(forever, tags={"long": "x" * 500})
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            down = f"ws://127.0.0.1:{closed.getsockname()[1]}"
            peers = "--peer", node.relay.url, "--peer", down
            async with program("-m", "trioturns", "top", *peers, env=environment) as top:
                assert await top.line() == f"Warning: can't reach {down}: nothing listens there"
                while "trioturns top" not in await top.line():
                    pass
                shown = [await top.line() for _ in range(18)]
                await top.ctrl_c()
                await top.rest()
    assert top.process.returncode == 130
    assert any(down in line and "nothing listens there" in line for line in shown)
    assert any("of 30)" in line for line in shown)
    assert (
        all(line.count("x") < 100 for line in shown) and sum("long=" in line for line in shown) > 1
    )


@pytest.mark.parametrize("which", [("--key", "k"), ("--owner", "ann"), None])
async def test_stopping_a_holder_with_its_queue_lets_none_of_the_queue_run(cluster, which):
    async def work(number):
        ran.append(number)
        await forever()

    ran, options = [], {"keys": ["k"], "owner": "ann", "if_busy": "queue"}
    turns = [await cluster.start_turn(work, number, **options) for number in range(30)]
    await reaches(turns[0])
    which = which or [turn.id for turn in turns]
    assert (await cli("stop", *which, **cluster.variables)).code == 0
    assert ran == [0]
