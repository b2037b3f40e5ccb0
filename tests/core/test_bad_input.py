"""Misuse raises before any side effect, and names the fix."""

import datetime
import functools
import math

import anyio
import pytest

import trioturns
from tests.helpers import begin, nothing

pytestmark = pytest.mark.any_loop


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"timeout": -1}, ValueError, "timeout must be zero or more"),
        ({"timeout": math.nan}, ValueError, "timeout .* nan"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"timeout": True}, TypeError, "number of seconds"),
        ({"queue_timeout": -0.1}, ValueError, "queue_timeout"),
        ({"grace": math.nan}, ValueError, "grace"),
        ({"grace": math.inf}, ValueError, "finite"),
        ({"lane": "three"}, ValueError, "unknown lane 'three'.*open_node.*'one', 'two'"),
        ({"keys": "chat:1"}, TypeError, r"keys=\[key\]"),
        ({"keys": [17]}, TypeError, "must be a str"),
        ({"keys": None}, TypeError, "list of strings"),
        ({"keys": [""]}, ValueError, "1 to 512"),
        ({"keys": ["a\0"]}, ValueError, "NUL"),
        ({"keys": list(map(str, range(65)))}, ValueError, "at most 64"),
        ({"if_busy": "wait"}, ValueError, "'reject', 'queue', 'replace'"),
        ({"if_busy": True}, ValueError, "'reject', 'queue', 'replace'"),
        ({"stop_mode": "kill"}, ValueError, "'cancel', 'ask'"),
        ({"owner": 5}, TypeError, "owner"),
        ({"tags": ["a"]}, TypeError, "mapping"),
        ({"tags": dict.fromkeys(map(str, range(65)), 1)}, ValueError, "at most 64 tags"),
        ({"tags": {"a": []}}, TypeError, "tag's value"),
        ({"tags": {"a": math.nan}}, ValueError, "tag's value"),
        ({"stop_on": trioturns.StopSource().signal}, TypeError, "list of signals"),
        ({"stop_on": [trioturns.StopSource()]}, TypeError, "source.signal"),
        ({"timout": 1}, TypeError, "unknown option 'timout'"),
    ],
)
async def test_bad_options(node, options, error, words, autojump_clock):
    holder = await begin(node, keys=["k"])
    with pytest.raises(error, match=words):
        await node.start_turn(nothing, **{"keys": ["k"], "if_busy": "replace", **options})
    assert [(turn.id, turn.state) for turn in await node.turns()] == [(holder.id, "running")]


async def test_bad_functions(node, autojump_clock):
    called = []
    with pytest.raises(TypeError, match=r"async def.*run_in_thread"):
        await node.start_turn(lambda: called.append(1))
    with pytest.raises(TypeError, match=r"coroutine object.*\(fn, arg\)"):
        await node.run_turn(nothing())
    with pytest.raises(TypeError, match="got int"):
        await node.start_turn(5)
    assert (called, node.statistics().endings) == ([], {})


async def test_every_kind_of_async_callable_is_accepted(node, autojump_clock):
    class Callable:
        async def __call__(self):
            return "ran"

    @functools.wraps(Callable.__call__)
    def decorated():
        return Callable()()

    for fn in (Callable(), Callable().__call__, functools.partial(Callable()), decorated):
        assert await node.run_turn(fn) == "ran"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"drain": -1}, "drain"),
        ({"lease": math.nan}, "lease"),
        ({"lease": 0.09}, "at least 0.1 seconds"),
        ({"lanes": {"a": 0}}, "at least 1"),
        ({"lanes": {"a": 1.5}}, "int"),
        ({"lanes": ["a"]}, "map names to limits"),
        ({"on_end": "f"}, "function"),
        ({"relay": "ws://h"}, "Relay"),
        ({"prices": {"m": 3}}, "Price"),
        ({"prices": [trioturns.Price(1, 1)]}, "map model names"),
        ({"instrument": trioturns.lowlevel.Instrument}, "must be an instance"),
        ({"instrument": "otel"}, "must be an instance"),
        ({"budget": 5}, r"Budget\(\.\.\.\)"),
        ({"budget": trioturns.Budget(turns_per_day=1)}, "needs a named store"),
    ],
)
async def test_bad_node_settings(options, words, autojump_clock):
    with pytest.raises((TypeError, ValueError), match=words):
        async with trioturns.open_node(**options):
            await anyio.sleep_forever()


async def test_bad_stops_and_steps(node, autojump_clock):
    turn = await begin(node)
    with pytest.raises(ValueError, match="'stopped' or 'gone'"):
        await node.stop_turn(turn.id, reason="deadline")
    with pytest.raises(TypeError, match=r"turn\.id"):
        await node.stop_turn(turn)
    for step in (trioturns.must_finish, trioturns.finalizer):
        with pytest.raises(ValueError, match="timeout"):
            step(timeout=-1)
    with (
        pytest.raises(TypeError, match="sync callable"),
        trioturns.current_signal().on_stop(nothing),
    ):
        pass
    assert turn.state == "running"


async def test_a_function_that_wraps_itself_is_refused_and_hangs_nothing(node):
    def endless():
        pass

    endless.__wrapped__ = endless
    with pytest.raises(TypeError, match="got a sync one"):
        await node.start_turn(endless)


@pytest.mark.parametrize(
    ("amount", "words"),
    [("$2", "plain number"), (-1, "from 0"), (math.nan, "from 0"), (10**12, "to a trillion")],
)
def test_bad_amounts(amount, words):
    with pytest.raises(ValueError, match=words):
        trioturns.Price(amount, 1)
    with pytest.raises(ValueError, match=words):
        trioturns.Budget(cost_per_day=amount)


async def test_bad_requests_to_a_node(node, autojump_clock):
    turn = await begin(node, owner="7")
    with pytest.raises(TypeError, match=r"owner's str or trioturns\.SYSTEM, not int"):
        await node.stop_turn(turn.id, by=7)
    with pytest.raises(TypeError, match="a datetime, a date or Unix time, not str"):
        await node.history(since="2027-01-01")
    with pytest.raises(ValueError, match="needs a time zone"):
        await node.usage(since=datetime.datetime(2027, 1, 1))
    with pytest.raises(RuntimeError, match="pass relay="):
        await node.relay.wait_connected()
    with pytest.raises(TypeError, match="function from a row to its keys"):
        node.intake(anyio.sleep, [1], lane="one", keys=["k"])
    for rows in ("text", 5):
        with pytest.raises(TypeError, match="rows must be a sync or async iterable"):
            node.intake(anyio.sleep, rows, lane="one")
    assert turn.state == "running"
