"""A cancel that meets another event on asyncio is neither lost nor made up, and hides nothing."""

import asyncio
import contextlib
import gc
import itertools
import time

import anyio
import pytest
import trio

import trioturns
from tests.helpers import begin, forever, nothing
from trioturns import lowlevel

pytestmark = pytest.mark.asyncio_only


async def fail():
    raise KeyError


async def fail_when_cancelled():
    try:
        await forever()
    finally:
        raise KeyError


@pytest.mark.any_loop
async def test_a_thread_that_crashes_after_the_stop_is_on_record(node):
    def crash_at_the_stop():
        trioturns.emit("begun")
        while not trioturns.current_signal().stopped:
            time.sleep(0.001)
        time.sleep(0.02)
        raise KeyError

    turn = await node.start_turn(trioturns.run_in_thread, crash_at_the_stop, grace=30)
    async with node.watch(turn.id) as events:
        await anext(events)
    turn.stop()
    assert (await turn.wait()).crash.startswith("KeyError")


async def test_an_error_of_cancelled_trio_code_comes_out_and_then_the_cancel(autojump_clock):
    async def two_tasks():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_when_cancelled)
            await forever()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            with pytest.RaisesGroup(KeyError):
                await lowlevel.run_on_node(two_tasks)
            await asyncio.sleep(100)
    assert anyio.current_time() == 1


async def test_a_block_times_out_in_cleanup_as_it_does_elsewhere(node, autojump_clock):
    async def body():
        try:
            await forever()
        finally:
            with trioturns.detached(), pytest.raises(TimeoutError):
                async with node.prepare_turn(nothing):
                    await forever()
            log.append("timed out")

    log = []
    await node.stop_turn((await begin(node, body, grace=3600)).id)
    assert log == ["timed out"]


@pytest.mark.parametrize("limit", ["timeout", "step"])
async def test_a_task_group_that_fails_as_it_is_cut_leaves_no_cancel_behind(
    node, autojump_clock, limit
):
    """From Python 3.13 such a group takes its task's cancel back, and sends it again."""

    async def body():
        with contextlib.suppress(ExceptionGroup), trioturns.finalizer(timeout=2):
            async with (
                asyncio.timeout(1 if limit == "timeout" else 9),
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(fail_when_cancelled())
        await asyncio.sleep(1)

    assert (await (await node.start_turn(body)).wait()).status == "completed"


async def test_a_stop_that_meets_the_cancel_of_an_anyio_scope_is_not_swallowed(
    node, autojump_clock
):
    async def body():
        with anyio.move_on_after(1):
            with trioturns.must_finish():
                await asyncio.sleep(2)
            await forever()
        await forever()

    await node.stop_turn((await begin(node, body, grace=60)).id)
    assert anyio.current_time() == 2


async def test_a_stray_uncancel_in_a_step_does_not_take_the_stop_back(node, autojump_clock):
    async def body():
        with trioturns.must_finish():
            await asyncio.sleep(2)
            asyncio.current_task().uncancel()
        await forever()

    await node.stop_turn((await begin(node, body, grace=60)).id)
    assert anyio.current_time() == 2


async def leave_at_once(manager):
    async with manager:
        pass


async def read_all(manager):
    async with manager as items:
        async for _ in items:
            pass


async def commit_in_a_turn(node):
    await node.run_turn(leave_at_once, trioturns.commit())


CALLS = {
    "run_turn": lambda node: node.run_turn(nothing),
    "run_turn that fails": lambda node: node.run_turn(fail),
    "run_turn that commits": commit_in_a_turn,
    "start_turn that is refused": lambda node: node.start_turn(nothing, keys=["held"]),
    "prepare_turn": lambda node: leave_at_once(node.prepare_turn(nothing)),
    "prepare_turn that is refused": lambda node: leave_at_once(
        node.prepare_turn(nothing, keys=["held"])
    ),
    "stop_key": lambda node: node.stop_key("free"),
    "watch that is refused": lambda node: read_all(node.watch("unknown")),
    "intake": lambda node: read_all(node.intake(asyncio.sleep, [0, 0], lane="l")),
    "open_node": lambda node: leave_at_once(trioturns.open_node(adopt=False)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("sender", ["asyncio", "anyio"])
async def test_a_cancel_at_any_round_of_a_call_lands_just_once(autojump_clock, call, sender):
    async def caller():
        try:
            with scope:
                with contextlib.suppress(KeyError, trioturns.Refused, trioturns.UnknownTurn):
                    await call(node)
                over.append(True)
                await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            cleaned.append(asyncio.current_task().cancelling())

    async with trioturns.open_node(lanes={"l": 1}) as node:
        await node.start_turn(forever, keys=["held"], timeout=1e6)
        for rounds in itertools.count(1):
            scope, over, cleaned, began = anyio.CancelScope(), [], [], anyio.current_time()
            task = asyncio.create_task(caller())
            for _ in range(rounds):
                await asyncio.sleep(0)
            too_late = bool(over)
            (task if sender == "asyncio" else scope).cancel()
            await asyncio.wait([task])
            assert (cleaned, anyio.current_time() - began) == ([sender == "asyncio"], 1), rounds
            assert task.cancelled() if sender == "asyncio" else task.result() is None
            if too_late:
                break


@pytest.mark.parametrize("wait", [asyncio.ensure_future, asyncio.gather])
async def test_a_write_that_fails_behind_a_stop_is_logged_though_its_waiter_is_cancelled(
    node, autojump_clock, caplog, wait
):
    async def write():
        with trioturns.must_finish():
            await asyncio.sleep(1)
            raise KeyError("secret")

    async def body():
        await wait(write())

    turn = await begin(node, body)
    turn.stop()
    assert (await turn.wait()).status == "stopped"
    assert "KeyError at test_cancels.py" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize("how", ["await", "timer", "group", "waiter"])
async def test_a_write_that_fails_behind_a_cancel_is_reported_just_once(
    node, autojump_clock, caplog, how
):
    async def write():
        with trioturns.must_finish():
            await asyncio.sleep(2)
            raise KeyError

    async def wait(task):
        await task

    async def fail():
        await asyncio.sleep(1)
        raise ValueError

    async def body():
        try:
            if how == "group":
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(write())
                    tasks.create_task(fail())
            task = asyncio.create_task(
                wait(asyncio.create_task(write())) if how == "waiter" else write()
            )
            await asyncio.sleep(1)
            if how == "timer":
                asyncio.get_running_loop().call_later(0.5, task.cancel)
            else:
                task.cancel()
            await task
        except* KeyError:
            caught.append(True)
        except* (ValueError, asyncio.CancelledError):
            pass

    caught = []
    await node.run_turn(body)
    assert (len(caught), caplog.text.count("KeyError")) == ((0, 1) if how == "waiter" else (1, 0))


async def test_a_write_that_fails_behind_a_cancel_and_has_no_waiter_is_reported_by_asyncio(
    node, autojump_clock
):
    async def write():
        with trioturns.must_finish():
            await asyncio.sleep(2)
            raise KeyError

    async def body():
        _, [slow] = await asyncio.wait([asyncio.create_task(write())], timeout=1)
        slow.cancel()

    reports = []
    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
    await node.run_turn(body)
    await asyncio.sleep(1)
    gc.collect()
    assert [type(report["exception"]) for report in reports] == [KeyError]
