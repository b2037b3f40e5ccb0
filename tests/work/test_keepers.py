"""Keepers in trouble: broken sockets, odd process groups, old kernels and held pipes."""

import contextlib
import errno
import functools
import marshal
import os
import pathlib
import select
import signal
import socket
import subprocess
import sys

import attrs
import pytest
import trio
import trio.testing

import trioturns
from tests.helpers import alive, eventually, forever, open_descriptors, program, script
from tests.work.conftest import sh, suspended
from trioturns import open_command, run_command
from trioturns._work import keepers
from trioturns._work.keeper import processes
from trioturns._work.keeper.channel import Channel
from trioturns._work.spec import Handling

pytestmark = pytest.mark.usefixtures("impatient")


async def warm_keeper():
    """Return the pid of the keeper that the next command gets."""
    return int((await run_command(sh("echo $PPID"))).stdout)


@pytest.fixture
def gate(tmp_path):
    """A FIFO. A command that reads a line from it waits for the test to write one."""
    os.mkfifo(tmp_path / "gate")
    with open(tmp_path / "gate", "r+b", buffering=0) as fifo:
        yield fifo


async def test_a_socket_that_breaks_in_a_flush_ends_the_tree(tree):
    argv = os.fsencode(tree.sleep).split()
    keeper = await keepers._start_anew()
    try:
        # No poll shows this. The keeper finds out as it reports that the command has started.
        keeper.wire.socket.shutdown(socket.SHUT_RD)
        order = attrs.asdict(Handling(capture=True, pty=True))
        order.update(argv=argv, env=dict(os.environb), cwd=b"/", grace=0.0)
        keeper.wire.post(marshal.dumps(("run", order)))
        await eventually(lambda: not alive(keeper.process.pid))
        exited = os.waitid(os.P_PID, keeper.process.pid, os.WEXITED | os.WNOWAIT)
        assert (exited.si_status, tree.pids()) == (0, [])
    finally:
        keeper.retire()


@pytest.mark.parametrize("first", ["flush", "receive"])
def test_a_channel_breaks_once_whichever_direction_finds_out(first):
    (ours, theirs), poller = socket.socketpair(), select.poll()
    channel = Channel(theirs.detach(), poller)
    with contextlib.closing(channel._socket):
        channel.queue("unread")
        channel.flush()
        ours.close()
        channel.queue("unsent")
        getattr(channel, first)()
        assert channel.broken
        channel.flush()
        assert (channel.receive(), poller.poll(0)) == ([], [])


async def test_a_keeper_that_cannot_start_says_so_and_leaves_no_descriptor(monkeypatch, tmp_path):
    before = open_descriptors()
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(trioturns.KeeperDied, match="could not start under false"):
        await run_command(["true"])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(FileNotFoundError):
        await run_command(["true"])
    assert open_descriptors() <= before


async def test_a_keeper_killed_while_it_is_sent_a_command_never_runs_it(node, tmp_path):
    async def body():
        await run_command(["touch", tmp_path / "ran"], stdin=bytes(8 << 20))

    keeper = await warm_keeper()
    os.kill(keeper, signal.SIGSTOP)
    try:
        turn = await node.start_turn(body)
        await trio.testing.wait_all_tasks_blocked()
    finally:
        os.kill(keeper, signal.SIGKILL)
    with pytest.raises(trioturns.KeeperDied, match="before it began"):
        (await turn.wait()).unwrap()
    assert not (tmp_path / "ran").exists()
    assert await warm_keeper() != keeper


async def test_force_does_not_reach_the_next_command_of_a_keeper(node):
    async def body():
        async with open_command(sh("echo $PPID")) as command:
            keeper = await command.read_line()
            await command.wait()
            used.append(keeper)
            await forever()

    used = []
    turn = await node.start_turn(body)
    await eventually(lambda: used)
    async with open_command(sh("echo $PPID; cat")) as other:
        assert [await other.read_line()] == used
        turn.stop(force=True)
        assert not (await turn.wait()).escalated
        await other.stdin.aclose()
        assert await other.wait() == 0


async def test_a_pipe_that_a_process_outside_the_tree_holds_hangs_no_turn(node, tree, gate):
    command = sh(f"echo said; {tree.sleep} & read _ < {gate.name}")
    turn = await node.start_turn(run_command, command)
    await tree.grown()
    with open(f"/proc/{tree.pids('sleep')[0]}/fd/1", "wb"):
        gate.write(b"\n")
        with trio.fail_after(20):
            assert (await turn.wait()).unwrap().stdout == b"said\n"


async def test_more_orphans_than_one_round_of_reaping_takes_are_all_collected(node):
    orphans = "i=0; while [ $i -lt 270 ]; do (: &); i=$((i + 1)); done"
    keeper = await warm_keeper()
    done = await run_command(sh(f"kill -STOP $PPID; {orphans}; kill -CONT $PPID; echo done"))
    left = processes.descendants_of_session_leader(keeper)
    assert (done.stdout, left) == (b"done\n", [])


async def test_a_command_that_joins_its_keepers_group_is_killed_without_it(node, tree):
    source = f"""if True:
        import os, signal
        os.setpgid(0, os.getppid())
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.execvp("sleep", {tree.sleep.split()})
    """
    keeper = await warm_keeper()
    turn = await node.start_turn(run_command, [sys.executable, "-S", "-c", source], grace=0)
    await tree.grown()
    turn.stop()
    assert ((await turn.wait()).escalated, tree.pids()) == (True, [])
    assert await warm_keeper() == keeper


async def test_without_a_subreaper_a_deaf_process_is_killed_after_its_group_has_gone(
    node, tree, monkeypatch
):
    monkeypatch.setattr(keepers, "PORTABLE", True)
    command = sh(f"""setsid sh -c "trap '' TERM; exec {tree.sleep}" & wait""")
    turn = await node.start_turn(run_command, command, grace=0)
    await tree.grown()
    turn.stop()
    assert ((await turn.wait()).escalated, tree.pids()) == (True, [])


APP = """
    import os, sys, trio, trioturns
    from trioturns._work import spec

    spec.LINGER = 0

    async def main():
        try:
            async with trioturns.open_command(["sh", "-c", sys.argv[1]]) as command:
                await command.read_line()
            await trio.sleep_forever()
        except* KeyboardInterrupt:
            print("interrupted", command.returncode)

    trio.run(main)
"""


async def test_ctrl_c_while_a_tree_is_ending_comes_out_once_it_is_gone(tmp_path, tree):
    asked = tmp_path / "asked"
    deaf = f"trap ': > {asked}' TERM; echo ready; while :; do {tree.sleep} & wait; done"
    async with program(script(tmp_path, APP), deaf) as app:
        await eventually(asked.exists)
        await app.ctrl_c()
        assert await app.rest() == "interrupted -9\n"
    assert tree.pids() == []


@pytest.fixture
def sleeper(tree):
    with subprocess.Popen(tree.sleep.split()) as process:
        yield process
        process.kill()


def no_pidfd(pid):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_process_is_signalled_where_there_is_no_pidfd(sleeper, monkeypatch, platform):
    with monkeypatch.context() as patch:
        patch.setattr(os, "pidfd_open", no_pidfd, raising=False)
        patch.setattr(sys, "platform", platform)
        processes.send(processes.read_process(sleeper.pid), signal.SIGTERM)
    assert sleeper.wait(20) == -signal.SIGTERM


def test_a_reused_pid_is_not_signalled_where_there_is_no_pidfd(sleeper, monkeypatch):
    monkeypatch.setattr(os, "pidfd_open", no_pidfd, raising=False)
    earlier = processes.read_process(sleeper.pid)
    earlier.identity = earlier.identity[0] - 1, sleeper.pid
    processes.send(earlier, signal.SIGKILL)
    assert alive(sleeper.pid)
    sleeper.terminate()
    assert sleeper.wait(20) == -signal.SIGTERM


def test_a_parent_that_is_younger_than_its_child_puts_nobody_in_the_tree(sleeper):
    parent = processes.read_process(sleeper.pid)
    ours = {parent.session: True}
    older = processes.Process(-1, parent.pid, -1, -1, parent.identity[0] - 1, zombie=False)
    assert (processes._in_tree(older, ours), ours) == (False, {parent.session: True})


def can_unshare(*flags):
    return subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode == 0


HIDDEN_DAEMON = """
    import ctypes, os, sys, trio, trioturns
    from trioturns._work import spec

    DAEMON = '''if True:
        import ctypes, os, signal, sys, time
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # Not dumpable, like ssh-agent.
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"terminated"))
        if os.fork() == 0:
            os.setsid()
            time.sleep(20)
            os.write(1, b"survived")
    '''

    async def main():
        spec.LINGER = 0.2
        async with trioturns.open_node() as node:
            argv = [sys.executable, "-S", "-c", DAEMON]
            done = await node.run_turn(trioturns.run_command, argv, grace=0.3)
            print(done.stdout.decode(), done.killed)

    trio.run(main)
"""


async def test_a_daemon_that_proc_hides_goes_down_the_ladder(tmp_path):
    if os.geteuid() != 0 or not can_unshare("--mount"):
        pytest.skip("this needs the right to mount a /proc")
    # Without its capabilities, and outside the group that is let in, root can't see it either.
    mount = "mount -t proc -o hidepid=2,gid=54321 proc /proc"
    powerless = "setpriv --bounding-set=-all --inh-caps=-all"
    argv = ["unshare", "--mount", *sh(f'{mount} && exec {powerless} "$@"'), "sh", sys.executable]
    done = await trio.run_process([*argv, script(tmp_path, HIDDEN_DAEMON)], capture_stdout=True)
    assert done.stdout == b"terminated 1\n"


def test_hidden_children_are_looked_for_when_the_tree_has_used_up_the_processes(
    sleeper, monkeypatch
):
    def fork():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.setattr(processes, "read_process", lambda pid: None)
    monkeypatch.setattr(processes, "has_live_child", lambda kind, pid: pid == sleeper.pid)
    assert processes.hidden_children(sleeper.pid, everywhere=False) == []
    [found] = processes.hidden_children(sleeper.pid, everywhere=True)
    assert found.pid == sleeper.pid


def test_a_child_is_found_by_its_pid_alone_even_after_pids_wrap(sleeper, monkeypatch):
    monkeypatch.setattr(processes, "read_process", lambda pid: None)
    pid_max = int(pathlib.Path("/proc/sys/kernel/pid_max").read_text())
    for oldest in (sleeper.pid, pid_max - 1):
        found = processes.hidden_children(oldest, everywhere=False)
        assert sleeper.pid in [process.pid for process in found]


INHERITS_ORPHANS = """
    import os, trio, trioturns
    from trioturns._work.keeper.system import become_subreaper

    async def main():
        become_subreaper()  # Orphans now come to us, as they do to a container's first process.
        text = "sleep 20 & (setsid sleep 20 &); sleep 0.1; kill -9 $PPID"
        try:
            async with trioturns.open_node():
                await trioturns.run_command(["sh", "-c", text])
        except trioturns.KeeperDied:
            try:
                print(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError:
                print("no child is left")

    trio.run(main)
"""


async def test_a_killed_keeper_leaves_no_zombies_to_a_first_process(tmp_path):
    async with program(script(tmp_path, INHERITS_ORPHANS)) as app:
        assert await app.rest() == "no child is left\n"


async def test_a_plain_command_takes_no_task_and_keeps_its_keeper_under_a_deadline():
    class Spawns(trio.abc.Instrument):
        def task_spawned(self, task):
            spawned.append(task.name)

    async def keeper():
        return (await trioturns.run_command(["sh", "-c", "echo $PPID"])).stdout

    first, spawned = await keeper(), []
    trio.lowlevel.add_instrument(Spawns())
    with trio.fail_after(60):
        assert (await keeper(), spawned) == (first, [])


ENDS_WITH_A_COMMAND_OPEN = """
    import os, signal, trio, trioturns

    async def main():
        opening = trioturns.open_command(["sh", "-c", "echo $PPID; cat"], cleanup=["true"])
        command = await opening.__aenter__()
        os.kill(int(await command.read_line()), signal.SIGKILL)

    trio.run(main)
    try:
        print(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        print("no child is left")
"""


async def test_a_cleanup_as_the_run_ends_leaves_no_keeper(tmp_path):
    async with program(script(tmp_path, ENDS_WITH_A_COMMAND_OPEN)) as app:
        assert await app.rest() == "no child is left\n"


@pytest.mark.parametrize("reused", [False, True])
async def test_a_terminals_session_is_swept_unless_its_number_is_anothers_now(node, tree, reused):
    """No test can wait for pids to wrap, so the job is told that a later process was its own."""
    shell = node.shell("chat")
    keeper = int((await shell.run(f"echo $PPID; {tree.sleep} &", pty=True)).stdout)
    [job] = shell._session.live_jobs()
    await tree.grown()
    [background] = tree.pids("sleep")
    await trio.sleep(0.03)  # Start times are in ticks of 10 ms.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        if reused:
            job.pid = stranger.pid
        os.kill(keeper, signal.SIGKILL)
        await job.wait_gone()
        if survived := alive(background):
            os.kill(background, signal.SIGKILL)
        assert (alive(stranger.pid), survived) == (True, reused)


async def suspend_idle_keeper():
    keeper = int((await run_command(sh("echo $PPID"))).stdout)
    os.kill(keeper, signal.SIGSTOP)
    await eventually(lambda: suspended(keeper))
    return keeper


def most_that_one_send_takes():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        return ours.send(bytes(8 << 20), socket.MSG_DONTWAIT)


async def test_an_order_to_end_is_not_lost_behind_an_input_that_fills_the_socket():
    await suspend_idle_keeper()
    stdin = bytes(most_that_one_send_takes() - 2000)
    with pytest.raises(subprocess.TimeoutExpired):
        await run_command(["sleep", "5"], stdin=stdin, env={"PATH": os.defpath}, timeout=0.01)


async def test_an_order_to_end_that_came_too_late_does_not_trouble_the_next_command():
    await suspend_idle_keeper()
    stdin = bytes(most_that_one_send_takes() - 2000)
    with pytest.raises(FileNotFoundError):
        await run_command(["/no/such/program"], stdin=stdin, env={}, timeout=0.01)
    async with open_command(["echo", "next"]) as command:
        assert await command.read_line() == b"next\n"


async def test_a_call_whose_input_is_on_its_way_when_its_shell_closes_never_begins(node, tmp_path):
    shell, keeper = node.shell("chat", cwd=tmp_path), await suspend_idle_keeper()
    turn = await node.start_turn(functools.partial(shell.run, ": > ran", stdin=bytes(4 << 20)))
    await trio.testing.wait_all_tasks_blocked()
    await shell.aclose()
    os.kill(keeper, signal.SIGCONT)
    with pytest.raises(RuntimeError, match="this shell has ended"):
        (await turn.wait()).unwrap()
    assert not (tmp_path / "ran").exists()


WAITING = """
    import sys, trio, trioturns

    trio.run(trioturns.run_command, sys.argv[1:])
"""


async def test_a_suspended_keeper_ends_its_tree_when_the_application_is_killed(tmp_path, tree):
    async with program(script(tmp_path, WAITING), "sleep", tree.mark) as app:
        await tree.grown()
        keeper = processes.read_process(processes.read_process(tree.pids("sleep")[0]).parent)
        os.kill(keeper.pid, signal.SIGSTOP)
        try:
            await eventually(lambda: suspended(keeper.pid))
            await app.kill()
            await eventually(lambda: not tree.pids(), within=10)
        finally:
            processes.send(keeper, signal.SIGCONT)
