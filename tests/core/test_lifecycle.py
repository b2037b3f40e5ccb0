"""Guarantees 1 to 7, and the tables behind them."""

import functools
import itertools
import json
import math
import pickle

import anyio
import attrs
import outcome
import pytest
import trio
import trio.testing

import trioturns
from tests.helpers import begin, counts, deaf, forever, nothing
from trioturns._core import lifecycle

pytestmark = pytest.mark.any_loop


def test_every_phase_can_be_reached_and_can_reach_the_end():
    def reachable(phase):
        seen, unvisited = {phase}, [phase]
        while unvisited:
            new = set(lifecycle.NEXT[unvisited.pop()]) - seen
            seen |= new
            unvisited += new
        return seen

    assert reachable(lifecycle.Phase.REGISTERING) == set(lifecycle.Phase)
    assert all(lifecycle.Phase.ENDED in reachable(phase) for phase in lifecycle.Phase)
    shown = {*itertools.chain(*lifecycle.STATES.values()), lifecycle.State.ABANDONED}
    assert shown | {"waiting"} == set(lifecycle.State)


def test_the_status_table_gives_every_status():
    found = set()
    for (end, stopped, committed), reason in itertools.product(
        lifecycle.STATUSES, lifecycle.Reason
    ):
        life = lifecycle.Life()
        if stopped:
            life.stop(reason)
        if committed:
            life.commit()
        life.judge_body(end)
        found.add(life.status)
    assert found | {"handed_over"} == set(lifecycle.Status)  # That one ends an attempt.


async def test_a_turn_gives_its_value(node, autojump_clock):
    async def add(a, b):
        return a + b

    turn = await node.start_turn(add, 1, 2, keys=["k"], owner="ann", tags={"kind": "sum"})
    ending = await turn.wait()
    assert (ending.turn_id, ending.status, ending.notice) == (turn.id, "completed", None)
    assert (ending.keys, ending.owner, ending.tags) == (("k",), "ann", {"kind": "sum"})
    assert ending.unwrap() == ending.unwrap() == ending.outcome.unwrap() == 3
    assert turn.state == "ended"
    assert await node.run_turn(add, 3, 4) == 7


@pytest.mark.parametrize(
    "call",
    [
        lambda: trioturns.emit({"at": object()}),
        lambda: json.loads("?"),
        lambda: attrs.fields(int),
    ],
    ids=["ours", "standard", "installed"],
)
async def test_a_crash_in_a_library_has_the_applications_place(node, call):
    async def body():
        call()

    ending = await (await node.start_turn(body)).wait()
    assert f" at test_lifecycle.py:{call.__code__.co_firstlineno} " in ending.crash


async def test_a_crash_is_the_turns_own_exception(node, autojump_clock):
    error = KeyError("x")

    async def crash():
        raise error

    ending = await (await node.start_turn(crash)).wait()
    assert (ending.status, ending.notice) == ("failed", "interrupted")
    assert ending.crash.startswith("KeyError at test_lifecycle.py:")
    assert isinstance(ending.outcome, outcome.Error)
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            ending.unwrap()
        assert caught.value is error


async def test_a_stop_before_the_body_means_no_body(node, autojump_clock):
    ran = []

    async def body():
        ran.append(True)

    turn = await node.start_turn(body, keys=["k"], lane="one")
    receipt = await node.stop_turn(turn.id)
    ending = await turn.wait()
    assert (receipt.state, receipt.status) == ("ended", "never_started")
    assert (ran, ending.notice, counts(node)) == ([], None, (0, 0, 0))


async def test_no_go_ahead_means_no_body_and_free_keys(node, autojump_clock):
    with pytest.raises(ZeroDivisionError):
        async with node.prepare_turn(forever, keys=["k"]) as turn:
            await anyio.sleep(1)
            assert turn.state == "prepared"
            with pytest.raises(trioturns.Busy):
                await node.start_turn(nothing, keys=["k"])
            raise ZeroDivisionError
    ending = await turn.wait()
    assert (ending.status, ending.notice) == ("never_started", None)
    await node.run_turn(nothing, keys=["k"])


async def test_a_prepared_turn_can_be_stopped_from_its_own_block(node, autojump_clock):
    async with node.prepare_turn(forever) as turn:
        assert (await node.stop_turn(turn.id)).status == "never_started"
    assert (await turn.wait()).status == "never_started"


@pytest.mark.parametrize("block", [forever, functools.partial(deaf, 11)])
async def test_preparing_takes_ten_seconds_at_most(node, block, autojump_clock):
    with pytest.raises((trio.TooSlowError, TimeoutError)):
        async with node.prepare_turn(nothing) as turn:
            await block()
    assert anyio.current_time() == (10 if block is forever else 11)
    assert (await turn.wait()).status == "never_started"


async def test_a_cancelled_start_leaves_no_turn_and_a_later_cancel_keeps_the_handle(
    node, autojump_clock
):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await node.start_turn(forever)
    assert scope.cancelled_caught
    assert await node.turns() == []

    for steps in range(4):
        handles = []

        async def start(handles=handles):
            handles.append(await node.start_turn(forever))

        async with anyio.create_task_group() as nursery:
            nursery.start_soon(start)
            for _ in range(steps):
                await anyio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert [turn.id for turn in await node.turns()] == [turn.id for turn in handles]
        for turn in handles:
            await node.stop_turn(turn.id)


async def test_every_turn_finishes_exactly_once(autojump_clock):
    async def crash():
        raise ValueError

    ended = []
    async with trioturns.open_node(on_end=ended.append) as node, node.subscribe() as events:
        turns = [
            await node.start_turn(nothing),
            await node.start_turn(crash),
            await node.start_turn(forever, timeout=1, keys=["k"]),
            await node.start_turn(forever, keys=["k"], if_busy="queue", queue_timeout=0.5),
            await begin(node),
        ]
        turns[-1].stop()
        turns[-1].stop(force=True)
        seen = {turn.id: [] for turn in turns}
        with anyio.move_on_after(100):
            async for event in events:
                seen[event.turn_id].append(event.status or event.kind)
    assert list(seen.values()) == [
        ["started", "completed"],
        ["started", "failed"],
        ["started", "stopping", "deadline"],
        ["stopping", "never_started"],
        ["started", "stopping", "stopped"],
    ]
    assert sorted(ending.turn_id for ending in ended) == sorted(seen)


async def test_the_deadline_counts_from_the_start_of_the_body(node, autojump_clock):
    async def body():
        assert trioturns.current_turn().deadline == 57
        await forever()

    await node.start_turn(anyio.sleep, 50, lane="one")
    ending = await (await node.start_turn(body, lane="one", timeout=7)).wait()
    assert (ending.status, ending.notice, ending.crash) == ("deadline", "deadline", None)
    assert anyio.current_time() == 57


@pytest.mark.parametrize("timeout", [None, math.inf])
async def test_a_turn_can_have_no_deadline(node, timeout, autojump_clock):
    await node.run_turn(anyio.sleep, 1e6, timeout=timeout)
    assert anyio.current_time() == 1e6


async def test_blocking_code_cannot_outrun_its_deadline(node, autojump_clock):
    wrote = []

    async def check():
        autojump_clock.jump(2)
        assert trioturns.current_signal().reason == "deadline"
        trioturns.check_stop()
        wrote.append("check")

    async def commit():
        autojump_clock.jump(2)
        async with trioturns.commit():
            wrote.append("commit")

    async def just_return():
        autojump_clock.jump(2)

    for body in (check, commit, just_return):
        ending = await (await node.start_turn(body, timeout=1)).wait()
        assert (ending.status, ending.crash) == ("deadline", None)
    assert wrote == []


async def test_the_first_reason_wins(node, autojump_clock):
    turn = await begin(node, deaf, 2.5, timeout=1)
    turn.stop("gone")
    await anyio.sleep(0.5)
    turn.stop("stopped")
    ending = await turn.wait()
    assert (ending.status, ending.notice, ending.abandoned) == ("gone", None, False)


async def test_a_deadline_that_has_passed_beats_a_later_stop(node, autojump_clock):
    turn = await begin(node, timeout=1)
    autojump_clock.jump(1)
    turn.stop()
    assert (await turn.wait()).status == "deadline"


async def test_force_only_hurries(node, autojump_clock):
    turn = await begin(node, stop_mode="ask", grace=100)
    turn.stop("gone")
    await anyio.sleep(1)
    turn.stop(force=True)
    assert (await turn.wait()).status == "gone"
    assert anyio.current_time() == 1


async def test_a_body_that_swallows_the_stop_is_still_stopped(node, autojump_clock):
    async def swallow():
        try:
            await forever()
        except BaseException:
            return "a lie"

    turn = await begin(node, swallow)
    turn.stop()
    ending = await turn.wait()
    assert ending.status == "stopped"
    with pytest.raises(trioturns.TurnEnded) as caught:
        ending.unwrap()
    assert (caught.value.status, caught.value.ending) == ("stopped", ending)


async def test_a_crash_after_a_stop_keeps_the_stops_status(node, autojump_clock):
    async def body():
        try:
            await forever()
        finally:
            raise OSError

    turn = await begin(node, body)
    turn.stop()
    ending = await turn.wait()
    assert (ending.status, ending.notice, ending.crash[:7]) == ("stopped", None, "OSError")
    with pytest.raises(trioturns.TurnEnded) as caught:
        ending.unwrap()
    assert isinstance(caught.value.__cause__, OSError)


@pytest.mark.parametrize("in_task", [False, True])
async def test_a_stop_after_a_crash_does_not_hide_it(node, in_task, autojump_clock):
    async def crash():
        await anyio.lowlevel.checkpoint()
        raise OSError

    async def body():
        first, second = (crash, functools.partial(deaf, 2))[:: 1 if in_task else -1]
        trioturns.current_turn().start_soon(first)
        await second()

    turn = await node.start_turn(body)
    await anyio.sleep(1)
    turn.stop()
    ending = await turn.wait()
    assert ending.status == "failed"
    with pytest.raises(OSError):
        ending.unwrap()


async def test_a_stop_during_cleanup_changes_nothing(node, autojump_clock):
    async def body():
        trioturns.defer(anyio.sleep, 5)
        return 1

    turn = await begin(node, body, timeout=1)
    assert turn.state == "finalizing"
    assert (await node.stop_turn(turn.id, force=True)).status == "completed"
    assert anyio.current_time() == 5


async def test_a_stop_never_hits_a_later_turn_on_the_key(node, autojump_clock):
    signals = []

    async def body():
        signals.append(trioturns.current_signal())
        await anyio.sleep(5)

    first = await begin(node, body, keys=["k"])
    await node.stop_turn(first.id)
    second = await begin(node, body, keys=["k"])
    first.stop(force=True)
    assert (await node.stop_turn(first.id)).status == "stopped"
    assert (await second.wait()).status == "completed"
    assert [signal.stopped for signal in signals] == [True, False]


@pytest.mark.parametrize("error", [ValueError, BaseException, StopAsyncIteration, GeneratorExit])
async def test_a_crash_touches_no_sibling(node, error, autojump_clock):
    async def crash():
        await anyio.sleep(1)
        raise error

    sibling = await node.start_turn(anyio.sleep, 2)
    assert (await (await node.start_turn(crash)).wait()).status == "failed"
    assert (await sibling.wait()).status == "completed"


async def test_a_slow_on_end_delays_no_other_turn_and_is_bounded(autojump_clock):
    hook_times = []

    async def on_end(ending):
        hook_times.append(anyio.current_time())
        trioturns.check_stop()  # It runs outside the turn.
        await forever()

    async with trioturns.open_node(on_end=on_end) as node:
        first = await node.start_turn(forever, timeout=1, keys=["k"])
        await node.start_turn(forever, timeout=2)
        await anyio.sleep(20)
        with pytest.raises(trioturns.Busy):
            await node.start_turn(nothing, keys=["k"])
        await first.wait()
        assert (hook_times, anyio.current_time()) == ([1, 2], 31)


async def test_keys_are_released_although_on_end_raises(caplog, autojump_clock):
    async with trioturns.open_node(on_end=lambda ending: 1 / 0) as node:
        await node.run_turn(nothing, keys=["k"])
        await node.run_turn(nothing, keys=["k"])
    assert caplog.text.count("raised ZeroDivisionError") == 2


async def test_a_cancelled_run_turn_stops_its_turn_and_waits(node, autojump_clock):
    cleaned = []

    async def body():
        trioturns.defer(lambda: cleaned.append(trioturns.current_signal().reason))
        trioturns.defer(anyio.sleep, 4)
        await forever()

    with anyio.move_on_after(1) as scope:
        await node.run_turn(body)
    assert (scope.cancelled_caught, cleaned, anyio.current_time()) == (True, ["stopped"], 5)


async def test_receipts(node, autojump_clock):
    turn = await begin(node, deaf, 1)
    assert (await node.stop_turn(turn.id, wait=False)).state == "stopping"
    assert (await node.stop_turn(f" {turn.id.upper()}\n")).state == "ended"
    await anyio.sleep(60)
    assert await node.stop_turn(turn.id) == trioturns.Receipt(turn.id, "ended", "stopped")
    await anyio.sleep(1)
    for turn_id in (turn.id, "made up", "0123456789abcdef-1"):
        assert (await node.stop_turn(turn_id)).state == "unknown"


@pytest.mark.trio_only
async def test_every_async_call_is_a_checkpoint(node, autojump_clock):
    with trio.testing.assert_checkpoints():
        turn = await node.start_turn(nothing)
    await turn.wait()
    calls = [
        turn.wait,
        node.turns,
        node.usage,
        functools.partial(node.run_turn, nothing),
        functools.partial(node.stop_turn, turn.id),
        functools.partial(node.stop_key, "k"),
        functools.partial(node.send, turn.id, 1),
    ]
    for call in calls:
        with trio.testing.assert_checkpoints():
            await call()


@pytest.mark.parametrize("place", ["body", "finalizer", "on_end"])
@pytest.mark.trio_only
async def test_a_cancel_scope_that_is_left_open_harms_no_sibling(autojump_clock, place):
    async def misnest(here):
        if here == place:
            trio.CancelScope().__enter__()

    async def body():
        trioturns.defer(misnest, "finalizer")
        await misnest("body")

    async with trioturns.open_node(on_end=lambda ending: misnest("on_end")) as node:
        sibling = await node.start_turn(anyio.sleep, 2)
        ending = await (await node.start_turn(body)).wait()
        assert (await sibling.wait()).status == "completed"
    assert (ending.status == "failed", bool(ending.finalizer_failures)) == (
        place == "body",
        place == "finalizer",
    )


async def test_an_exception_that_invents_attributes_is_described_safely(node, autojump_clock):
    class Chatty(Exception):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return "content"

    async def crash():
        raise Chatty

    assert "content" not in (await (await node.start_turn(crash)).wait()).crash


async def test_the_keys_are_free_when_a_failed_preparation_raises(autojump_clock):
    async with trioturns.open_node(on_end=lambda ending: anyio.sleep(1)) as node:
        for _ in range(2):
            with pytest.raises(OSError):
                async with node.prepare_turn(nothing, keys=["k"]):
                    raise OSError


async def test_refusals_and_endings_can_cross_to_another_process(node, autojump_clock):
    ending = await (await node.start_turn(forever, timeout=1, tags={"a": 1})).wait()
    refusals = (
        trioturns.Busy("k", "t"),
        trioturns.NodeClosing(),
        trioturns.OverBudget("x"),
        trioturns.LaneFull("l"),
    )
    for error in (*refusals, ending.outcome.error):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy).keys()) == (
            type(error),
            str(error),
            vars(error).keys(),
        )
