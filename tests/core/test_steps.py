"""Protected steps and finalizers, with guarantee 10."""

import math

import anyio
import pytest

import trioturns
import trioturns.lowlevel
from tests.helpers import begin, deaf, forever, nothing
from trioturns import commit, defer, finalizer, must_finish
from trioturns.testing import Answer, ScriptedModel

pytestmark = pytest.mark.any_loop


@pytest.mark.parametrize("force", [False, True])
async def test_a_shared_write_finishes_whatever_the_grace(node, force, autojump_clock):
    log = []

    async def body():
        with must_finish():
            await anyio.sleep(10)
            trioturns.check_stop()
            trioturns.current_signal().check()
            log.append("written")
        log.append("after")
        await anyio.sleep(1)
        log.append("never")

    turn = await begin(node, body)
    receipt = await node.stop_turn(turn.id, force=force)
    assert (receipt.status, log, anyio.current_time()) == ("stopped", ["written", "after"], 10)
    assert not (await turn.wait()).abandoned


async def test_a_shared_write_cannot_begin_after_a_stop(node, autojump_clock):
    log = []

    async def body():
        await anyio.sleep(2)
        with must_finish():
            log.append("begun")

    turn = await begin(node, body, stop_mode="ask")
    assert ((await node.stop_turn(turn.id)).status, log) == ("stopped", [])


async def test_the_limit_counts_from_the_stop_and_is_shared_with_nested_steps(node, autojump_clock):
    log = []

    async def body():
        with pytest.raises(trioturns.Stopped) as caught, must_finish(timeout=5):
            await anyio.sleep(101)
            with must_finish(timeout=1000):
                await forever()
        log.append((anyio.current_time(), caught.value.reason))

    turn = await node.start_turn(body)
    await anyio.sleep(100)
    await node.stop_turn(turn.id, reason="gone")
    assert log == [(105, "gone")]


async def test_a_shared_write_defers_an_ordinary_timeout_too(node, autojump_clock):
    async def body():
        with anyio.move_on_after(1) as scope:
            with must_finish():
                await anyio.sleep(5)
            await forever()
        return scope.cancelled_caught, anyio.current_time()

    assert await node.run_turn(body) == (True, 5)


@pytest.mark.parametrize(("mode", "ends_at"), [("cancel", 13.25), ("ask", 13)])
async def test_the_grace_restarts_after_the_last_step(node, mode, ends_at, autojump_clock):
    async def body():
        with must_finish():
            await anyio.sleep(10)
        await (deaf(50) if mode == "cancel" else forever())

    turn = await begin(node, body, stop_mode=mode)
    await node.stop_turn(turn.id)
    assert anyio.current_time() == ends_at


async def test_a_step_that_ignores_its_limit_is_abandoned(node, autojump_clock):
    async def body():
        with must_finish(timeout=5):
            await deaf(100)

    turn = await begin(node, body)
    assert (await node.stop_turn(turn.id)).state == "abandoned"
    assert anyio.current_time() == 8.25


async def test_protection_follows_the_nursery_and_not_the_spawner(node, autojump_clock):
    log = {}

    async def task(name):
        await deaf(2)
        try:
            trioturns.check_stop()
            log[name] = "protected"
        except trioturns.Stopped:
            log[name] = "stopped"

    async def body():
        with must_finish():
            trioturns.current_turn().start_soon(task, "outer")
            async with anyio.create_task_group() as inner:
                inner.start_soon(task, "inner")
                await anyio.sleep(3)

    await node.stop_turn((await begin(node, body)).id)
    assert log == {"outer": "stopped", "inner": "protected"}


async def test_a_body_that_returns_after_a_commit_is_completed(node, autojump_clock):
    async def body():
        async with commit():
            await anyio.sleep(5)
        return "saved"

    turn = await begin(node, body)
    assert (await node.stop_turn(turn.id)).status == "completed"
    ending = await turn.wait()
    assert (ending.committed, ending.unwrap()) == (True, "saved")


async def test_a_turn_cut_after_its_commit_gets_no_notice(node, autojump_clock):
    async def body():
        async with commit():
            pass
        await forever()

    ending = await (await node.start_turn(body, timeout=1)).wait()
    assert (ending.status, ending.committed, ending.notice) == ("deadline", True, None)


async def test_a_commit_that_raises_is_no_commit(node, autojump_clock):
    async def body():
        async with commit():
            raise OSError

    ending = await (await node.start_turn(body)).wait()
    assert (ending.status, ending.committed) == ("failed", False)


async def test_fences_rise(node, autojump_clock):
    async def body():
        async with commit() as fence:
            return fence

    fences = [await node.run_turn(body, keys=[key]) for key in "aba"]
    assert fences == sorted(set(fences))


async def test_commit_in_a_finalizer_is_an_error(node, autojump_clock):
    async def late():
        with must_finish():
            async with commit():
                pass

    async def body():
        defer(late)

    ending = await (await node.start_turn(body)).wait()
    assert not ending.committed
    assert ending.finalizer_failures[0].startswith("RuntimeError")


async def test_finalizers_run_newest_first_whatever_the_others_do(autojump_clock):
    log = []

    async def slow_write():
        await anyio.sleep(20)
        trioturns.check_stop()
        log.append(("write", anyio.current_time()))

    async def body():
        defer(log.append, "oldest")
        defer(slow_write)
        defer(forever)
        defer(lambda: 1 / 0)
        defer(lambda: defer(log.append, "from a finalizer"))
        await forever()

    async with trioturns.open_node(on_end=lambda ending: log.append("on_end")) as node:
        turn = await begin(node, body)
        turn.stop()
        await anyio.sleep(35)
        turn.stop(force=True)
    ending = await turn.wait()
    assert log == ["from a finalizer", ("write", 50), "oldest", "on_end"]
    assert (ending.status, ending.abandoned) == ("stopped", False)
    assert [failure.split()[0] for failure in ending.finalizer_failures] == [
        "ZeroDivisionError",
        "TooSlowError",
    ]


async def test_the_receipt_comes_after_the_finalizer(node, autojump_clock):
    async def body():
        defer(anyio.sleep, 0.3)
        await forever()

    await node.stop_turn((await begin(node, body)).id)
    assert anyio.current_time() == 0.3


async def test_finalizers_wait_for_abandoned_work(node, autojump_clock):
    ran_at = []

    async def body():
        defer(lambda: ran_at.append(anyio.current_time()))
        await deaf(50)

    turn = await begin(node, body)
    turn.stop()
    await turn.wait()
    assert ran_at == [50]


async def test_a_deaf_finalizer_is_reported_and_the_next_still_runs(node, autojump_clock):
    states = []

    async def body():
        defer(lambda: states.append(turn.state))
        defer(deaf, 100)
        await forever()

    turn = await begin(node, body)
    assert (await node.stop_turn(turn.id)).state == "abandoned"
    assert anyio.current_time() == 30.25
    ending = await turn.wait()
    assert (states, ending.abandoned, len(ending.finalizer_failures)) == (["finalizing"], True, 1)


async def test_an_inline_finalizer_delays_the_end_only_by_its_bound(node, autojump_clock):
    notices = []

    async def body():
        try:
            await forever()
        finally:
            with finalizer(timeout=8):
                with must_finish():
                    notices.append("cancel")
                    await forever()
            notices.append("went on")

    turn = await begin(node, body)
    await node.stop_turn(turn.id)
    ending = await turn.wait()
    assert (notices, anyio.current_time(), ending.abandoned) == (["cancel", "went on"], 8, False)
    assert ending.finalizer_failures == ("TooSlowError after 8 s",)


@pytest.mark.trio_only
async def test_a_deferred_notice_that_is_never_answered_is_sent_once(node, autojump_clock):
    server = ScriptedModel(Answer(delay=math.inf))

    async def body():
        defer(server.model().complete, [{"role": "user", "content": "Cancel."}])
        await forever()

    turn = await begin(node, body)
    turn.stop()
    await anyio.sleep(1)
    await node.stop_turn(turn.id, force=True)
    ending = await turn.wait()
    assert (anyio.current_time(), len(server.requests), ending.abandoned) == (30, 1, False)
    assert server.requests[0].over.is_set()
    assert (ending.status, ending.finalizer_failures) == ("stopped", ("TooSlowError after 30 s",))


async def test_an_inline_finalizers_exception_propagates(node, autojump_clock):
    async def body():
        with finalizer():
            raise OSError

    ending = await (await node.start_turn(body)).wait()
    assert (ending.status, len(ending.finalizer_failures)) == ("failed", 1)


async def test_a_step_leaves_no_listener_behind(node, autojump_clock):
    async def body():
        for _ in range(100):
            with must_finish():
                await nothing()
        return len(trioturns.current_signal()._latch._listeners)

    assert await node.run_turn(body) == 0


async def test_a_tasks_shared_write_is_bounded_once_the_body_is_over(node, autojump_clock):
    async def write():
        with must_finish(timeout=5):
            await forever()

    async def body():
        trioturns.current_turn().start_soon(write)
        await anyio.sleep(1)
        raise OSError

    assert (
        (await (await node.start_turn(body, timeout=None)).wait()).status,
        anyio.current_time(),
    ) == ("failed", 6)


@pytest.mark.parametrize("stop_mode", ["cancel", "ask"])
async def test_a_step_that_is_not_worth_finishing_is_cut_as_usual(node, stop_mode, autojump_clock):
    async def body():
        with trioturns.lowlevel.finish_if_stopped(lambda: False):
            try:
                await forever()
            finally:
                with pytest.raises(trioturns.Stopped), must_finish():
                    pass

    turn = await begin(node, body, stop_mode=stop_mode, grace=2)
    stopped_at = anyio.current_time()
    turn.stop()
    ending = await turn.wait()
    assert (ending.status, ending.crash) == ("stopped", None)
    assert anyio.current_time() - stopped_at == (2 if stop_mode == "ask" else 0)


@pytest.mark.parametrize(("body_takes", "writes"), [(0, 0), (2.5, 3)])
async def test_a_task_that_the_body_leaves_behind_begins_no_new_write(
    node, autojump_clock, body_takes, writes
):
    log = []

    async def keep_writing():
        try:
            while True:
                with must_finish():
                    await anyio.sleep(1)
                    with must_finish():
                        log.append("written")
        finally:
            with finalizer(), must_finish():
                log.append("cleaned up")

    async def body():
        trioturns.current_turn().start_soon(keep_writing)
        child = await node.start_turn(anyio.sleep, 10) if body_takes else None
        if body_takes:
            await anyio.sleep(body_takes)
        return child

    child = await node.run_turn(body)
    assert log == ["written"] * writes + ["cleaned up"]
    assert child is None or (await child.wait()).status == "completed"


async def test_a_shared_write_in_on_end_shares_its_limit(autojump_clock, caplog):
    async def on_end(ending):
        await anyio.sleep(20)
        with must_finish(timeout=1):
            await anyio.sleep(5)
        with pytest.raises(trioturns.Stopped), must_finish():
            log.append("second")
            await forever()
        with must_finish():
            log.append("third")

    log = []
    async with trioturns.open_node(on_end=on_end) as node:
        await node.run_turn(nothing)
    assert (log, anyio.current_time()) == (["second"], 30)
    assert [message.endswith("ran out of time") for message in caplog.messages] == [True]


async def test_a_stop_does_not_restart_the_limit_of_a_write_that_outlives_the_body(
    node, autojump_clock
):
    async def write():
        with must_finish(timeout=10):
            await forever()

    async def body():
        trioturns.current_turn().start_soon(write)
        await anyio.sleep(1)

    turn = await node.start_turn(body)
    await anyio.sleep(6)
    turn.stop()
    await turn.wait()
    assert anyio.current_time() == 11


async def test_a_late_finalizers_own_error_comes_out_without_its_stop(node, autojump_clock):
    async def late(fn):
        await deaf(2)
        fn()

    async def body():
        with finalizer(timeout=1):
            async with anyio.create_task_group() as nursery:
                nursery.start_soon(late, trioturns.check_stop)
                nursery.start_soon(late, lambda: 1 / 0)

    ending = await (await node.start_turn(body)).wait()
    assert [type(error) for error in ending.outcome.error.exceptions] == [ZeroDivisionError]
    [failure] = ending.finalizer_failures
    assert ending.status == "failed" and "ZeroDivisionError" in failure


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("worth_it", [False, True])
@pytest.mark.parametrize(("takes", "ends_at"), [(10, 10), (1000, 21)])
async def test_a_shared_write_has_its_own_limit_in_a_step_that_may_not_be_worth_finishing(
    node, autojump_clock, force, worth_it, takes, ends_at
):
    async def body():
        with trioturns.lowlevel.finish_if_stopped(lambda: worth_it), must_finish(timeout=20):
            await anyio.sleep(takes)

    turn = await node.start_turn(body)
    await anyio.sleep(1)
    assert (await node.stop_turn(turn.id, force=force)).state == "ended"
    assert anyio.current_time() == ends_at


async def test_a_worth_it_that_raises_counts_as_false(node, autojump_clock, caplog):
    async def body():
        with trioturns.lowlevel.finish_if_stopped(lambda: {}["absent"]):
            await node.run_turn(forever)

    turn = await begin(node, body)
    assert (await node.stop_turn(turn.id)).status == "stopped"
    assert anyio.current_time() == 0
    assert [message.count("raised KeyError") for message in caplog.messages] == [1]


@pytest.mark.parametrize(
    "block",
    [
        must_finish,
        finalizer,
        trioturns.detached,
        trioturns.lowlevel.finish_if_stopped,
        trioturns.lowlevel.cut_commands,
    ],
)
async def test_a_block_is_refused_as_a_decorator_since_it_would_not_cover_the_awaits(block):
    with pytest.raises(TypeError, match=rf"put `with {block.__name__}\(\):` in the function"):
        block()(nothing)
