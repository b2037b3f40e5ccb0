"""Keepers as copies of a template. None of their guarantees may come to rest on it."""

import os
import pathlib
import resource
import signal

import pytest
import trio
import trio.testing

import trioturns
from tests.helpers import alive, eventually, open_descriptors, program, script
from tests.work.conftest import children, sh
from trioturns import open_command, run_command
from trioturns._work import keepers, pools
from trioturns._work.keeper import processes


async def keeper_of(command):
    return int(await command.read_line())


def held():
    return open_command(sh("echo $PPID; exec cat"))


def kind_of(pid):
    return pathlib.Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[-2].decode()


def template():
    return pools.pool_of(keepers.KeeperPool)._template._process.pid


async def unclaimed_copy():
    """Order a copy for a caller that is cancelled, and return its pid once it is ready."""
    pool, had = pools.pool_of(keepers.KeeperPool), children()
    with trio.CancelScope() as scope:
        scope.cancel()
        await pool.take()
    [wire] = pool._template._unclaimed
    await eventually(wire.peek)
    [copy] = children() - had
    return copy


async def test_a_copy_is_the_applications_own_child_and_leads_a_session():
    async with held() as first, held() as second:
        for pid in await keeper_of(first), await keeper_of(second):
            keeper = processes.read_process(pid)
            assert (kind_of(pid), keeper.parent, keeper.session) == ("template", os.getpid(), pid)
            assert pid != template()


async def test_a_killed_template_harms_no_command_and_is_replaced(tree):
    async def survive():
        async with open_command(sh(f"echo $PPID; setsid {tree.sleep} & wait")) as running:
            keeper, killed = await keeper_of(running), template()
            os.kill(killed, signal.SIGKILL)
            await eventually(lambda: not alive(killed))
            async with held() as later:
                assert kind_of(await keeper_of(later)) == "template"
            assert killed not in children()
            await tree.grown()
            os.kill(keeper, signal.SIGKILL)

    with pytest.raises(trioturns.KeeperDied):
        await survive()
    assert tree.pids() == []


async def test_a_suspended_template_is_woken():
    async with held():
        os.kill(template(), signal.SIGSTOP)
        with trio.fail_after(20):
            await run_command(["true"])


OBSTACLES = {
    "an unknown call": "t._CLONE = {}",
    "a refused call": "t._CLONE = {os.uname().machine: 100000}",
    "an ignored flag": "t._CLONE_PARENT = 0",
    "a cached pid": "os.confstr = lambda name: 'glibc 2.17'",
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
async def test_where_no_copy_can_be_made_each_keeper_starts_anew(monkeypatch, obstacle):
    change = f"import os, keeper.template as t; {OBSTACLES[obstacle]}; ".replace("{", "{{")
    boot = keepers._BOOT.replace("import keeper.", change.replace("}", "}}") + "import keeper.")
    monkeypatch.setattr(keepers, "_BOOT", boot)
    before = children()
    async with held() as first, held() as second:
        pids = {await keeper_of(first), await keeper_of(second)}
        assert ({kind_of(pid) for pid in pids}, children() - before) == ({"subreaper"}, pids)


@pytest.mark.parametrize("used_later", [False, True])
async def test_a_copy_whose_caller_is_cancelled_is_not_lost(used_later):
    before = children(), open_descriptors()
    async with trioturns.open_node(), held():
        copy = await unclaimed_copy()
        if used_later:
            assert int((await run_command(sh("echo $PPID"))).stdout) == copy
    assert (children(), open_descriptors()) == before


async def test_a_copy_has_the_applications_present_umask():
    async with held():
        before = os.umask(0o027)
        try:
            assert (await run_command(sh("umask"))).stdout == b"0027\n"
        finally:
            os.umask(before)


FORKED = """
    import os, sys, trio, trioturns
    from trioturns._work import keepers, pools

    async def main():
        await trioturns.run_command(["true"])
        if os.fork() == 0:  # It has a copy of the template's socket.
            sys.stdin.read()
            os._exit(0)
        print(pools.pool_of(keepers.KeeperPool)._template._process.pid)
        await trio.sleep_forever()

    trio.run(main)
"""


async def test_the_template_ends_when_the_application_is_killed(tmp_path):
    async with program("-W", "ignore", script(tmp_path, FORKED)) as app:
        pid = int(await app.line())
        await app.kill()
        await eventually(lambda: not alive(pid))


async def test_a_copy_has_the_applications_present_resource_limits():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with held():
        resource.setrlimit(resource.RLIMIT_NOFILE, (before[0] - 1, before[1]))
        try:
            assert int((await run_command(sh("ulimit -n"))).stdout) == before[0] - 1
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)


CONFINING = """
    import ctypes, os, subprocess, trio, trioturns

    SHOW = ["grep", "-E", "^(CapBnd|NoNewPrivs|Cpus_allowed):", "/proc/self/status"]
    PR_CAPBSET_DROP, CAP_NET_RAW, PR_SET_NO_NEW_PRIVS = 24, 13, 38

    async def compare():
        async with trioturns.open_command(SHOW) as warm:
            fresh = await trioturns.run_command(SHOW)
            print(fresh.stdout == await warm.stdout.receive_some() == subprocess.check_output(SHOW))

    async def main():
        await trioturns.run_command(["true"])
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        await compare()
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        await compare()
        prctl(PR_CAPBSET_DROP, CAP_NET_RAW, 0, 0, 0)  # Only root can.
        await compare()

    trio.run(main)
"""


async def test_an_application_that_confines_itself_confines_its_later_commands(tmp_path):
    async with program(script(tmp_path, CONFINING)) as app:
        assert [await app.line() for _ in range(3)] == ["True"] * 3


async def test_a_burst_on_a_machine_with_many_cores_does_not_overfill_the_templates_socket(
    monkeypatch,
):
    monkeypatch.setattr(os, "cpu_count", lambda: 512)
    async with held():
        os.kill(template(), signal.SIGSTOP)
        with monkeypatch.context() as slow_template:
            slow_template.setattr(keepers.Child, "signal", lambda *_: None)
            async with trio.open_nursery() as nursery:
                for _ in range(400):
                    nursery.start_soon(pools.pool_of(keepers.KeeperPool).take)
                await trio.testing.wait_all_tasks_blocked()
                assert len(nursery.child_tasks) == 400
                nursery.cancel_scope.cancel()


async def test_a_copy_that_was_killed_while_nobody_had_claimed_it_gets_no_command():
    async with held():
        copy = await unclaimed_copy()
        os.kill(copy, signal.SIGKILL)
        await eventually(lambda: not alive(copy))
        assert (await run_command(["echo", "ran"])).stdout == b"ran\n"
        assert copy not in children()
