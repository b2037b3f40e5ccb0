"""What a turn owns on an asyncio node, and what stays the application's."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import socket
import sys
import threading
import weakref

import anyio
import pytest

import trioturns
from tests.helpers import begin, deaf, eventually, forever, nothing, reaches
from tests.work.conftest import Tree
from trioturns import lowlevel

pytestmark = pytest.mark.asyncio_only


@pytest.fixture
async def spawn():
    """`asyncio.create_task`, for tasks that are cancelled after the test."""

    def spawn(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    tasks = []
    yield spawn
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_the_applications_functions_all_run_on_its_loop(autojump_clock):
    async def note(what):
        seen[what] = asyncio.get_running_loop(), asyncio.current_task() is not None

    async def body():
        trioturns.defer(note, "deferred")
        trioturns.current_turn().start_soon(note, "task")
        await note("body")
        await asyncio.sleep(1)
        assert trioturns.current_turn().deadline == asyncio.get_running_loop().time() + 299

    seen = {}
    async with trioturns.open_node(on_end=lambda ending: note("on_end")) as node:
        await node.run_turn(body)
    here = asyncio.get_running_loop(), True
    assert seen == dict.fromkeys(["body", "task", "deferred", "on_end"], here)


@pytest.mark.any_loop
@pytest.mark.parametrize("how", ["completed", "stopped", "failed"])
async def test_a_task_that_outlives_a_cut_is_left_alone_and_counted(
    node, nursery, autojump_clock, caplog, how
):
    async def pool_worker():
        await anyio.sleep(100)
        log.append("worked on")

    async def body():
        nursery.start_soon(pool_worker)
        nursery.start_soon(anyio.sleep, 1.1)  # This one ends in time.
        with trioturns.detached():
            nursery.start_soon(forever)
        await anyio.sleep(1)
        if how == "stopped":
            turn.stop()
            await forever()
        assert how == "completed"

    log, turn = [], await node.start_turn(body)
    ending, cut = await turn.wait(), how != "completed"
    assert (ending.status, ending.left, anyio.current_time()) == (how, cut, 1 + 0.25 * cut)
    assert (await node.stop_turn(turn.id)).left == cut
    assert ("left tasks or processes running: 1 from" in caplog.text) == cut
    await anyio.sleep(100)
    assert log == ["worked on"]


async def test_the_warning_names_the_place_of_what_is_left(node, spawn, autojump_clock, caplog):
    async def keep_alive():
        await forever()

    async def body():
        spawn(keep_alive())
        await forever()

    await node.stop_turn((await begin(node, body)).id)
    line = keep_alive.__code__.co_firstlineno
    assert f"1 from test_tasks.py:{line} in keep_alive" in caplog.text


async def test_a_bare_task_cannot_act_for_a_turn_that_was_cut(node, spawn):
    async def commit():
        async with trioturns.commit():
            pass

    async def emit():
        trioturns.emit("late")

    async def call_a_model():
        async with lowlevel.metered_call("m", max_input_tokens=1, max_output_tokens=1):
            pass

    async def bare():
        with contextlib.suppress(trioturns.Stopped):
            await trioturns.run_command(tree.sleep.split())
            done.append("command under way")
        await turn.wait()
        for act in (commit, emit, call_a_model, lambda: trioturns.run_command(["true"])):
            with contextlib.suppress(trioturns.Stopped, RuntimeError):
                await act()
                done.append(act)

    async def body():
        tasks.append(spawn(bare()))
        trioturns.defer(lambda: done.extend(tree.pids()))
        await forever()

    tree, tasks, done = Tree(), [], []
    turn = await node.start_turn(body)
    await tree.grown()
    assert (await node.stop_turn(turn.id)).status == "stopped"
    await tasks[0]
    assert (done, tree.pids(), (await node.usage()).calls) == ([], [], 0)


async def test_a_completed_turn_changes_nothing_for_its_bare_tasks_but_bills_them(node, spawn):
    async def bare():
        async with lowlevel.metered_call("m", max_input_tokens=9, max_output_tokens=9) as meter:
            begun.set()
            said = await trioturns.run_command(["sh", "-c", "sleep 0.1; printf on"])
            meter.report(input_tokens=2, output_tokens=3)
        with trioturns.must_finish():
            async with lowlevel.metered_call("m", max_input_tokens=9, max_output_tokens=9) as meter:
                meter.report(input_tokens=2, output_tokens=3)
        return said.stdout, await node.run_turn(nothing)

    async def body():
        task = spawn(bare())
        await begun.wait()
        return task

    begun = asyncio.Event()
    task = await node.run_turn(body, owner="ann")
    assert not task.done()
    assert await task == (b"on", None)
    usage = await node.usage(owner="ann")
    assert (usage.exact.calls, usage.output_tokens) == (2, 6)


@pytest.mark.parametrize("make", [asyncio.create_task, asyncio.Task, asyncio.shield])
@pytest.mark.parametrize("awaited", [False, True])
async def test_a_turn_waits_for_a_protected_step_in_any_task(node, autojump_clock, make, awaited):
    async def transfer():
        with trioturns.must_finish():
            await asyncio.sleep(10)
            log.append("written")

    async def body():
        trioturns.defer(log.append, "deferred")
        tasks.append(make(transfer()))
        await (tasks[0] if awaited else forever())

    log, tasks = [], []
    receipt = await node.stop_turn((await begin(node, body)).id, force=True)
    assert (receipt.status, log, anyio.current_time()) == ("stopped", ["written", "deferred"], 10)


async def test_protected_steps_work_with_no_node(autojump_clock):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            with trioturns.must_finish():
                await asyncio.sleep(2)
            with trioturns.finalizer(timeout=5):
                await forever()
            await forever()
    assert anyio.current_time() == 7


@pytest.mark.parametrize("how", ["to_thread", "default", "own"])
async def test_an_executor_thread_is_the_turns(node, how):
    def block():
        trioturns.emit("begun")
        release.wait(40)
        log.append(trioturns.current_signal().reason)

    async def body():
        trioturns.defer(log.append, "deferred")
        if how == "to_thread":
            await asyncio.to_thread(block)
        await asyncio.get_running_loop().run_in_executor(pool if how == "own" else None, block)

    log, release = [], threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        turn = await node.start_turn(body, grace=0)
        async with node.watch(turn.id) as events:
            await anext(events)
        receipt = await node.stop_turn(turn.id)
        release.set()
        assert (receipt.state, (await turn.wait()).status) == ("abandoned", "stopped")
    assert log == ["stopped", "deferred"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it is new in Python 3.14")
async def test_a_pool_of_interpreters_works_in_a_turn(node):
    async def body():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -1)

    with concurrent.futures.InterpreterPoolExecutor(1) as pool:
        assert await node.run_turn(body) == 1


async def test_a_thread_that_never_began_or_is_a_bare_tasks_is_not_waited_for(node, spawn):
    async def body():
        loop = asyncio.get_running_loop()
        spawn(in_pool(release.wait, 40))
        await asyncio.sleep(0)
        await loop.run_in_executor(pool, log.append, "ran")

    async def in_pool(*call):
        await asyncio.get_running_loop().run_in_executor(pool, *call)

    log, release = [], threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        receipt = await node.stop_turn((await begin(node, body)).id)
        release.set()
    assert (receipt.state, receipt.left, log) == ("ended", 1, [])


async def test_cleanup_that_awaits_gets_the_grace_and_then_a_second_cancel(node, autojump_clock):
    async def body():
        try:
            await forever()
        finally:
            await asyncio.sleep(1)
            log.append("cleaned")
            await forever()

    log, turn = [], await begin(node, body, grace=5)
    assert (await node.stop_turn(turn.id)).state == "ended"
    assert (log, anyio.current_time()) == (["cleaned"], 5)


@pytest.mark.parametrize("mode", ["cancel", "ask"])
@pytest.mark.parametrize(("grace", "force"), [(0, False), (60, True)])
async def test_cleanup_gets_a_second_cancel_though_the_grace_was_over_at_the_first(
    node, autojump_clock, mode, grace, force
):
    async def body():
        try:
            await forever()
        finally:
            await asyncio.sleep(100)

    turn = await begin(node, body, stop_mode=mode, grace=grace)
    assert (await node.stop_turn(turn.id, force=force)).state == "ended"
    assert anyio.current_time() == pytest.approx(0.05)


async def test_a_body_that_others_cancel_is_stopped_and_not_failed(node, autojump_clock):
    async def body():
        asyncio.get_running_loop().call_later(1, asyncio.current_task().cancel)
        await forever()

    ending = await (await node.start_turn(body)).wait()
    assert (ending.status, ending.crash) == ("stopped", None)


@pytest.mark.parametrize("begun", [False, True])
async def test_cleanup_outlasts_a_cancel_of_all_tasks(autojump_clock, begun):
    def cancel_others(*_):
        for task in asyncio.all_tasks() - {main}:
            task.cancel()

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        if len(made) == 2 and not begun:
            cancel_others()
        return made[-1]

    async def clean(name):
        asyncio.get_running_loop().call_soon(cancel_others, context=contextvars.Context())
        await asyncio.sleep(1)
        log.append(name)

    async def body():
        trioturns.defer(clean, "deferred")

    log, made, main = [], [], asyncio.current_task()
    asyncio.get_running_loop().set_task_factory(factory)
    async with trioturns.open_node(on_end=lambda ending: clean("on_end")) as node:
        await node.run_turn(body)
    assert log == ["deferred", "on_end"]


@pytest.mark.any_loop
async def test_a_task_from_start_soon_ends_with_the_turn_and_its_crash_is_the_turns(
    node, autojump_clock
):
    async def crash():
        await anyio.sleep(1)
        raise KeyError

    async def body():
        with trioturns.must_finish():
            trioturns.current_turn().start_soon(crash)
            trioturns.current_turn().start_soon(deaf, 2)
        await forever()

    ending = await (await node.start_turn(body)).wait()
    assert (ending.status, ending.crash[:8], anyio.current_time()) == ("failed", "KeyError", 2)


async def test_a_stop_harms_no_turn_that_shares_a_pool(node, postgres):
    import asyncpg
    import psycopg_pool

    async def query(pool_name, seconds):
        if pool_name not in pools:  # The first turn to need it opens it, with its worker tasks.
            if pool_name == "asyncpg":
                pools[pool_name] = await asyncpg.create_pool(url, min_size=1, max_size=2)
            else:
                pools[pool_name] = psycopg_pool.AsyncConnectionPool(
                    url, min_size=1, max_size=2, open=False
                )
                await pools[pool_name].open()
        trioturns.emit("asking")
        if pool_name == "asyncpg":
            return await pools[pool_name].fetchval(f"SELECT 7 FROM pg_sleep({seconds})")
        async with pools[pool_name].connection() as connection:
            cursor = await connection.execute(f"SELECT 7 FROM pg_sleep({seconds})")
            return (await cursor.fetchone())[0]

    url, pools = postgres.new_database(), {}
    for name in ("asyncpg", "psycopg"):
        opener = await node.start_turn(query, name, 60)
        async with node.watch(opener.id) as events:
            await anext(events)
        sharer = await node.start_turn(query, name, 0.1)
        assert (await node.stop_turn(opener.id)).status == "stopped"
        assert ((await sharer.wait()).unwrap(), await node.run_turn(query, name, 0)) == (7, 7)
        await pools[name].close()


async def test_a_stop_harms_no_turn_that_shares_aiohttps_resolver(node):
    import aiohttp.abc
    import aiohttp.web

    class Slow(aiohttp.ThreadedResolver):
        async def resolve(self, host, port=0, family=0):
            lookups.append(host)
            await answer.wait()
            return await super().resolve("127.0.0.1", port, family)

    async def hello(request):
        return aiohttp.web.Response(text="hello")

    async def fetch():
        async with session.get(f"http://localhost:{runner.addresses[0][1]}/") as response:
            return await response.text()

    lookups, answer, runner = (
        [],
        asyncio.Event(),
        aiohttp.web.ServerRunner(aiohttp.web.Server(hello)),
    )
    await runner.setup()
    await aiohttp.web.TCPSite(runner, "127.0.0.1", 0).start()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(resolver=Slow())) as session:
        first = await node.start_turn(fetch)
        await eventually(lambda: lookups)
        second = await reaches(await node.start_turn(fetch))
        assert (await node.stop_turn(first.id)).status == "stopped"  # Both wait for its lookup.
        answer.set()
        assert ((await second.wait()).unwrap(), lookups) == ("hello", ["localhost"])
    await runner.cleanup()


@pytest.mark.parametrize("place", ["body", "task", "finalizer", "on_end"])
async def test_sys_exit_costs_one_turn_and_not_the_servers_node(autojump_clock, place):
    async def leave(here):
        if here == place:
            sys.exit(2)

    async def body():
        trioturns.defer(leave, "finalizer")
        trioturns.current_turn().start_soon(leave, "task")
        await asyncio.sleep(1)
        await leave("body")

    async with trioturns.open_node(on_end=lambda ending: leave("on_end")) as node:
        endings = [await (await node.start_turn(body)).wait() for _ in range(2)]
    assert {ending.status for ending in endings} == {
        "failed" if place in ("body", "task") else "completed"
    }


@pytest.mark.parametrize("in_task", [False, True])
async def test_awaiting_what_was_cancelled_is_a_crash_and_no_stop(node, autojump_clock, in_task):
    async def wait():
        await shared

    async def body():
        if in_task:
            trioturns.current_turn().start_soon(wait)
        await (forever() if in_task else wait())

    shared = asyncio.get_running_loop().create_future()
    first, second = await begin(node, wait), await begin(node, body)
    assert (await node.stop_turn(first.id)).status == "stopped"
    ending = await second.wait()
    assert (ending.status, ending.notice) == ("failed", "interrupted")
    assert ending.crash.startswith("RuntimeError at test_tasks.py")


async def test_keys_are_held_through_a_bare_tasks_steps(node, spawn, autojump_clock):
    async def write():
        with trioturns.must_finish():
            await asyncio.sleep(2)
        async with trioturns.commit():
            await asyncio.sleep(2)
            log.append("committed")

    async def body():
        spawn(write())
        await node.start_turn(asyncio.sleep, 3)
        await asyncio.sleep(1)

    async def successor():
        log.append("next")

    log, turn = [], await node.start_turn(body, keys=["k"])
    await node.run_turn(successor, keys=["k"], if_busy="queue")
    assert (log, (await turn.wait()).committed) == (["committed", "next"], True)


async def test_a_bare_task_that_writes_on_and_on_does_not_hold_its_turn(
    node, spawn, autojump_clock
):
    async def write():
        for _ in range(200):
            with trioturns.must_finish():
                await asyncio.sleep(1)

    async def body():
        task = spawn(write())
        await asyncio.sleep(0.5)
        return task

    task = await node.run_turn(body)
    assert anyio.current_time() < 70 and not task.done()


async def test_a_step_that_outlives_the_step_around_it_gets_its_own_limit(
    node, spawn, autojump_clock
):
    async def write():
        with contextlib.suppress(trioturns.Stopped), trioturns.must_finish(timeout=5):
            await forever()

    async def body():
        with trioturns.must_finish():
            spawn(write())
            await asyncio.sleep(1)
        await forever()

    turn = await node.start_turn(body)
    await asyncio.sleep(100)
    assert (await node.stop_turn(turn.id)).state == "ended"
    assert anyio.current_time() == pytest.approx(105, abs=0.01)


async def test_a_cancel_method_that_was_kept_from_before_the_step_waits_too(node, autojump_clock):
    async def write():
        await asyncio.sleep(1)
        with trioturns.must_finish():
            await asyncio.sleep(2)
            log.append("written")
        await forever()

    async def body():
        task = asyncio.create_task(write())
        asyncio.get_running_loop().call_later(2, task.cancel)
        await asyncio.wait([task])

    log = []
    await node.run_turn(body)
    assert (log, anyio.current_time()) == (["written"], 3)


async def test_a_bare_task_cannot_emit_after_the_cut_or_commit_after_the_close(
    spawn, autojump_clock
):
    async def bare():
        await asyncio.sleep(1.1)
        with pytest.raises(trioturns.Stopped):
            trioturns.emit("late")
        await asyncio.sleep(10)
        with pytest.raises(trioturns.Stopped):
            async with trioturns.commit():
                pass

    async def body():
        tasks.append(spawn(bare()))
        await forever()

    tasks = []
    async with trioturns.open_node() as node:
        assert (await (await node.start_turn(body, timeout=1)).wait()).partial == ()
    await tasks[0]


async def test_a_cancel_is_not_lost_while_a_block_exits_with_an_error(autojump_clock):
    async with trioturns.open_node(on_end=lambda ending: asyncio.sleep(2)) as node:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                with contextlib.suppress(KeyError):
                    async with node.prepare_turn(nothing):
                        raise KeyError
                await asyncio.sleep(100)
    assert anyio.current_time() == 2


async def test_a_cancelled_run_turn_leaves_anyios_shields_whole(node, autojump_clock):
    with anyio.move_on_after(1):
        try:
            await node.run_turn(forever)
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(2)
    assert anyio.current_time() == 3


@pytest.mark.any_loop
async def test_context_variables_last_as_they_do_on_trio(autojump_clock):
    async def rows():
        token = variable.set("in the source")
        yield 1
        yield 2
        variable.reset(token)

    async def body(row):
        variable.set(row)
        trioturns.defer(lambda: seen.append(variable.get()))

    variable, seen = contextvars.ContextVar("variable"), []
    async with (
        trioturns.open_node(lanes={"l": 1}, on_end=lambda _: seen.append(variable.get())) as node,
        node.intake(body, rows(), lane="l") as results,
    ):
        assert [ending.status async for _, ending in results] == ["completed"] * 2
    assert seen == [1, 1, 2, 2]


async def test_a_tasks_repr_shows_no_content_and_a_broken_factory_fails_one_turn(node):
    async def body(secret):
        tasks.append(asyncio.current_task())
        await asyncio.sleep(0)
        shown.append(repr(tasks[0]))
        return secret

    tasks, shown, loop = [], [], asyncio.get_running_loop()
    await node.run_turn(body, "pri" + "vate")
    assert "private" not in shown[0] + repr(tasks[0])
    loop.set_task_factory(lambda *_, **__: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            await node.run_turn(nothing)
    finally:
        loop.set_task_factory(None)


@pytest.mark.parametrize("opened_in_turn", [False, True])
async def test_a_turn_that_resumes_reading_does_not_take_the_connection_over(node, opened_in_turn):
    """uvicorn resumes for whoever reads a long request, and starts the next in `data_received`."""

    class Server(asyncio.Protocol):
        def data_received(self, data):
            request.set_result(asyncio.create_task(whose()))

    async def whose():
        with contextlib.suppress(RuntimeError):
            return trioturns.current_turn().id

    async def connect():
        transport, _ = await loop.connect_accepted_socket(Server, ours)
        transport.pause_reading()
        return transport

    async def body(transport):
        with contextlib.closing(transport or await connect()) as transport:
            transport.resume_reading()
            theirs.send(b"the next request")
            return await (await request)

    loop = asyncio.get_running_loop()
    request, (ours, theirs) = loop.create_future(), socket.socketpair()
    with theirs:
        turn = await node.start_turn(body, None if opened_in_turn else await connect())
        assert (await turn.wait()).unwrap() == (turn.id if opened_in_turn else None)


async def test_a_connection_that_outlives_its_turn_does_not_keep_it_alive(node, loop_name):
    if loop_name == "uvloop":
        pytest.skip("its transports keep the context in which they were opened")

    class Result:
        pass

    async def body():
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
            asyncio.Protocol, ours
        )
        transport.pause_reading()  # As anyio does between reads.
        pool.enter_context(contextlib.closing(transport))
        results.add(result := Result())
        return result

    results, (ours, theirs) = weakref.WeakSet(), socket.socketpair()
    with theirs, contextlib.ExitStack() as pool:
        await node.run_turn(body)
        await node.run_turn(nothing)
        gc.collect()
        assert not results


async def test_the_loops_reader_gets_the_options_of_a_later_python(loop_name):
    """Later transports pass their `context` (CPython's issue 140947)."""
    if loop_name == "uvloop":
        pytest.skip("its transports do not read by way of this method")

    def add_reader(*args, **options):
        return options.get("context") or real(*args)

    loop = asyncio.get_running_loop()
    real, loop._add_reader = loop._add_reader, add_reader
    async with trioturns.open_node():
        assert loop._add_reader is not add_reader
        assert loop._add_reader(0, print, context="given") == "given"
