"""`Node.shell`: what lasts between calls, what a stop ends, and what can't break it."""

import gc
import os
import subprocess
import tracemalloc

import anyio
import pytest
import trio

import trioturns
from tests.helpers import SECRET, eventually, open_descriptors, program, script
from tests.work.conftest import on_every_host
from trioturns._work import shells


@pytest.fixture
def shell(node, tmp_path):
    return node.shell("chat", cwd=tmp_path)


async def printed(shell, text, **options):
    return (await shell.run(text, **options)).stdout.decode()


@on_every_host
async def test_directory_variables_and_background_last_from_turn_to_turn(host, tree, tmp_path):
    async def say(text):
        return await printed(host.node.shell("chat", cwd=tmp_path), text)

    await host.run(say, f"mkdir 'é b'; cd 'é b'; export A=$'x\\ny=' B; C=1; {tree.sleep} &")
    assert await host.run(say, 'pwd; echo "$A$C"; unset A') == f"{tmp_path}/é b\nx\ny=\n"
    assert await say("echo ${A-gone} $SHLVL; cd -") == f"gone 1\n{tmp_path}\n"
    assert await printed(host.node.shell("other", cwd="/"), "pwd") == "/\n"
    await tree.grown()
    assert host.node.shell("chat") is host.node.shell("chat") and len(tree.pids("sleep")) == 1
    await host.run(host.node.shell("chat").aclose)
    assert tree.pids() == []


@on_every_host
async def test_a_stop_kills_only_the_call_under_way(host, tree, tmp_path):
    shell = host.node.shell("chat", cwd=tmp_path)
    await host.run(shell.run, f"{tree.sleep} &")
    await tree.grown()
    [server] = tree.pids("sleep")
    turn = await host.start(
        shell.run, f"cd /; echo old; setsid {tree.sleep} & {tree.sleep}; echo on"
    )
    await eventually(lambda: len(tree.pids("sleep")) == 3)
    turn.stop()
    assert ((await turn.wait()).status, tree.pids("sleep")) == ("stopped", [server])
    assert await host.run(printed, shell, "pwd") == f"{tmp_path}\n"


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("exit 3", 3),
        ("if then (", 2),
        ("echo 'unclosed", 2),
        ("set -euo pipefail; false; cd /", 1),
        ("set -a; IFS=x; PATH=/nowhere; unset PWD", 0),
        ("trap 'echo bye' EXIT; false", 1),
        ("exec >/dev/null 2>&1 3>&1", 0),
        ("printf() { :; }; pwd() { :; }; env() { :; }", 0),
        ("echo ${MISSING?}", 127),
        ("cat", 0),
    ],
)
async def test_a_script_keeps_its_status_and_its_state_however_it_ends(
    shell, tmp_path, text, status
):
    done = await shell.run(f"mkdir sub; cd sub; export KEPT=yes\n{text}", check=False)
    assert done.returncode == status or (status == 127 and done.returncode == 1)
    assert await printed(shell, "echo $PWD $KEPT ${!__trioturns_s*}") == (
        f"{tmp_path}/sub yes __trioturns_script\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        "exec true",
        "kill -9 $$",
        "exec 57>&-",
        "ulimit -f 0",
        "export A=$(head -c 200000 /dev/zero | tr '\\0' x)",
    ],
)
async def test_a_script_that_saves_no_state_leaves_the_last(shell, tmp_path, text):
    await shell.run("export A=before")
    assert (await shell.run(text, check=False)).returncode == (-9 if "kill" in text else 0)
    assert await printed(shell, "echo $PWD $A") == f"{tmp_path} before\n"


async def test_errors_and_traces_show_only_the_script(shell):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        await shell.run("set -x\nnope")
    assert caught.value.stderr == b"++ nope\nbash: line 2: nope: command not found\n"
    assert caught.value.cmd == ["bash", "-c", "set -x\nnope"]


async def test_a_long_script_and_exported_functions_work(shell):
    await shell.run(
        f"cat > big <<'END'\n{'é$x' * 200_000}\nEND\nsize() {{ wc -c; }}; export -f size"
    )
    assert await printed(shell, "size < big") == "800001\n"


async def test_in_a_deleted_directory_scripts_run_but_touch_no_other(shell, tmp_path):
    (tmp_path / "precious").touch()
    await shell.run("mkdir build; cd build; rmdir ../build")
    for _ in range(2):
        done = await shell.run("rm -rf ./*; touch new; echo ran")
        assert (done.stdout, b"has been deleted" in done.stderr) == (b"ran\n", True)
    await shell.run("cd ..")
    assert await printed(shell, "pwd; ls -A") == f"{tmp_path}\nprecious\n"


async def test_a_flood_in_the_background_reaches_no_call_and_takes_no_memory(shell, tree):
    def resident():
        with open(f"/proc/{keeper}/statm") as sizes:
            return int(sizes.read().split()[1])

    def written():
        with open(f"/proc/{tree.pids('yes')[0]}/io") as counts:
            return int(counts.read().split()[3])

    done = await shell.run(f"echo $PPID >&2; yes {tree.mark} &", max_output=1000)
    keeper = int(done.stderr)
    before, so_far = resident(), written()
    await eventually(lambda: written() > so_far + (100 << 20))
    assert await printed(shell, "echo next") == "next\n"
    assert resident() < before + 500


@pytest.mark.parametrize("background", [False, True])
async def test_a_shell_keeps_no_output(shell, tree, background):
    tracemalloc.start()
    try:
        text = f"head -c 8000000 /dev/zero; {f'{tree.sleep} >/dev/null 2>&1 &' * background}"
        assert len((await shell.run(text, stdin=bytes(4 << 20))).stdout) == 8_000_000
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2 << 20
    finally:
        tracemalloc.stop()


async def test_the_last_line_of_a_tee_is_in_the_result(shell):
    assert await printed(shell, "exec > >(sleep 0.02; tee log); echo last") == "last\n"


async def test_options_hold_for_one_call(shell, tree, tmp_path):
    heard = []
    await shell.run("mkdir sub; export A=shell")
    options = {"cwd": "sub", "env": {"A": "call", "B": "call"}, "on_output": heard.append}
    await shell.run("echo $PWD $A $B $(cat); export C=set", stdin=b"in", **options)
    assert "".join(heard) == f"{tmp_path}/sub call call in\n"
    assert await printed(shell, f"tty -s && echo $TERM; {tree.sleep} &", pty=True) == "xterm\n"
    with pytest.raises(subprocess.TimeoutExpired):
        await shell.run(f"cd /; {tree.sleep}", timeout=0.1)
    await shell.run(f"{tree.sleep} >/dev/null 2>&1 &", timeout=0.5, cleanup=["touch", "clean"])
    await trio.sleep(0.6)
    assert await printed(shell, "echo $PWD $A $B $C $PAGER; ls") == f"{tmp_path} shell set\nsub\n"
    await tree.grown(2)
    assert len(tree.pids("sleep")) == 2
    await shell.aclose()
    assert (tmp_path / "clean").exists()


async def test_calls_run_one_at_a_time(shell):
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(shell.run, "sleep 0.01; export N=$((N + 1))")
    assert await printed(shell, "echo $N") == "5\n"


async def test_closing_ends_the_call_under_way_and_refuses_the_rest(node, shell, tree):
    running = await node.start_turn(shell.run, tree.sleep)
    await tree.grown()
    waiting = await node.start_turn(shell.run, "touch ran")
    await eventually(lambda: node.statistics().shells[0].calls == 2)
    await shell.aclose()
    assert (tree.pids(), node.statistics().shells, repr(shell)) == ([], (), "<Shell ended>")
    with pytest.raises(subprocess.CalledProcessError, match="signal 15"):
        (await running.wait()).unwrap()
    with pytest.raises(RuntimeError, match=r"call node\.shell\(key\) for a new one"):
        (await waiting.wait()).unwrap()
    assert await printed(node.shell("chat"), "echo new") == "new\n"


async def test_a_shell_ends_when_it_has_been_idle_but_never_in_a_call(mock_clock, node, tree):
    mock_clock.rate, shell = 1, node.shell("chat")
    await shell.run(f"{tree.sleep} &")
    await shell.run("echo", on_output=lambda text: mock_clock.jump(5000))
    mock_clock.jump(1700)
    await trio.sleep(0.02)
    [listed] = node.statistics().shells
    assert (listed.key, listed.calls, listed.background) == ("chat", 0, 1)
    assert 1700 < listed.idle < 1800 and "chat" not in repr(listed)
    mock_clock.jump(100)
    await eventually(lambda: not tree.pids())
    assert node.statistics().shells == ()


async def test_a_shell_ends_with_its_node(tree):
    before = open_descriptors()
    async with trioturns.open_node() as node:
        await node.shell("a").run(f"setsid {tree.sleep} &")
        await node.shell("b").run(f"(trap 'sleep 0.1; exit' TERM; {tree.sleep} & wait) &")
    assert (tree.pids(), open_descriptors()) == ([], before)
    with pytest.raises(RuntimeError, match="has closed"):
        node.shell("a")


APP = """
    import sys, trio, trioturns

    async def main():
        async with trioturns.open_node() as node:
            await node.shell("chat").run(sys.argv[1])
            print("ran")
            await trio.sleep_forever()

    trio.run(main)
"""


async def test_a_shell_ends_when_the_application_is_killed(tree, tmp_path):
    async with program(script(tmp_path, APP), f"trap '' TERM; setsid {tree.sleep} &") as app:
        assert await app.line() == "ran"
        await tree.grown()
        assert len(tree.pids("sleep")) == 1
        await app.kill()
        await eventually(lambda: not tree.pids())


async def test_shells_and_their_backgrounds_are_bounded(node, shell, tree, monkeypatch, impatient):
    monkeypatch.setattr(shells, "MAX_SHELLS", 2)
    monkeypatch.setattr(shells, "MAX_BACKGROUND", 1)
    monkeypatch.setattr(shells, "MAX_BACKGROUND_OF_NODE", 2)
    other, quiet = node.shell("other"), f"{tree.sleep} >/dev/null 2>&1 &"
    with pytest.raises(RuntimeError, match="already has 2 shells"):
        node.shell("third")
    killed = [(await each.run(quiet)).killed for each in (shell, shell, other)]
    await tree.grown(2)  # A call can return before its background process has reached its exec.
    assert (killed, len(tree.pids("sleep"))) == ([0, 1, 0], 2)


async def test_misuse(node, shell, tmp_path):
    with pytest.raises(TypeError, match="bash text"):
        await shell.run(["ls"])
    with pytest.raises(ValueError, match="NUL"):
        await shell.run("\0")
    with pytest.raises(FileNotFoundError, match="absent"):
        await shell.run("true", cwd="absent")
    with pytest.raises(FileNotFoundError, match="must be a directory"):
        node.shell("new", cwd=tmp_path / "absent")
    with pytest.raises(TypeError, match="a key must be a str"):
        node.shell(17)
    with pytest.raises(ValueError, match="idle_timeout"):
        node.shell("new", idle_timeout=-1)
    assert await printed(shell, "echo fine") == "fine\n"


@pytest.mark.any_loop
async def test_a_gone_key_ends_its_shell_on_every_node(store, tree):
    async def start_a_server():
        await theirs.shell("chat").run(f"{tree.sleep} >/dev/null 2>&1 &")

    async with trioturns.open_node(store=store) as ours, trioturns.open_node(store=store) as theirs:
        await theirs.run_turn(start_a_server, keys=["chat"], owner="ann")
        bystander = theirs.shell("bystander")
        await ours.stop_key("chat", by="ann")
        await ours.stop_key("chat", reason="gone", by="bob")
        await ours.stop_key("bystander", reason="gone")
        await eventually(lambda: repr(bystander) == "<Shell ended>")  # So all three were heard.
        assert [shell.key for shell in theirs.statistics().shells] == ["chat"]
        await ours.stop_key("chat", reason="gone", by="ann")
        await eventually(lambda: not tree.pids() and not theirs.statistics().shells)


@pytest.mark.any_loop
async def test_a_gone_keys_shell_outlasts_the_protected_steps_of_its_turn(node, tree):
    async def body():
        await node.shell("chat").run(f"{tree.sleep} >/dev/null 2>&1 &")
        with trioturns.must_finish():
            said.append("began")
            await node.shell("chat").run("sleep 0.1; export A=whole")
            said.append(await printed(node.shell("chat"), "echo $A"))
        await anyio.sleep_forever()

    said = []
    await node.start_turn(body, keys=["chat"])
    await eventually(lambda: said)
    [receipt] = await node.stop_key("chat", reason="gone")
    assert (receipt.status, said) == ("gone", ["began", "whole\n"])
    assert (tree.pids(), node.statistics().shells) == ([], ())


@pytest.mark.any_loop
async def test_a_turn_can_declare_its_own_key_gone(node, tree):
    async def body():
        await node.shell("chat").run(f"{tree.sleep} >/dev/null 2>&1 &")
        await node.stop_key("chat", reason="gone")

    assert (await (await node.start_turn(body, keys=["chat"])).wait()).status == "gone"
    await eventually(lambda: not tree.pids())


async def test_another_nodes_shells_are_not_listed():
    async with (
        trioturns.open_node(relay=trioturns.Relay(secret=SECRET, listen="127.0.0.1:0")) as hub,
        trioturns.open_node(relay=trioturns.Relay(secret=SECRET, peers=[hub.relay.url])) as other,
    ):
        await hub.relay.wait_connected()
        hub.shell("ours"), other.shell("theirs")
        listed = [[shell.key for shell in each.shells] for each in await hub.cluster_statistics()]
    assert listed == [["ours"], []]


async def test_a_shell_refuses_another_event_loop(shell):
    with pytest.raises(RuntimeError, match="belongs to another event loop"):
        await trio.to_thread.run_sync(trio.run, shell.run, "true")


async def test_a_script_is_never_an_option(shell):
    done = await shell.run("--help", check=False)
    assert (done.returncode, done.stderr) == (127, b"bash: line 1: --help: command not found\n")


@pytest.mark.parametrize("name", ["read", "eval", "trap", "[", "exec", "command", ":", "exit"])
async def test_no_exported_function_breaks_the_shell(shell, name):
    await shell.run(f"function {name} {{ return 1; }}; export -f {name}")
    await shell.run("export A=kept; builtin exit")
    assert await printed(shell, "echo $A") == "kept\n"


async def test_a_function_named_builtin_hides_no_failure_and_is_not_imported(node, shell):
    done = await shell.run("builtin() { :; }; export -f builtin; (exit 3)", check=False)
    assert (done.returncode, await printed(shell, "echo ran")) == (3, "ran\n")
    given = node.shell("given", env={"BASH_FUNC_builtin%%": "() { :; }"})
    assert await printed(given, "echo ran") == "ran\n"


@pytest.mark.parametrize("option", ["xtrace", "errexit", "onecmd", "allexport"])
async def test_exported_options_do_not_last(shell, option):
    await shell.run(f"export SHELLOPTS BASHOPTS; shopt -s extglob; set -o {option}; exit")
    done = await shell.run(f"false; [[ -o {option} ]] || shopt -q extglob || echo off")
    assert (done.stdout, done.stderr) == (b"off\n", b"")


@pytest.mark.parametrize("writable", [True, False])
async def test_the_parents_of_a_deleted_directory_stay_deleted(
    shell, tmp_path, monkeypatch, writable
):
    def mkdir(path, *args, real=os.mkdir):
        if not writable and os.path.dirname(path) == bytes(tmp_path):
            raise PermissionError
        real(path, *args)

    monkeypatch.setattr(os, "mkdir", mkdir)
    (tmp_path / "precious").touch()
    await shell.run("mkdir -p build/out; cd build/out; rm -r ../../build")
    assert await printed(shell, "echo $# ../*; cd ..; echo *") == "0 ../*\n*\n"
    assert await printed(shell, "echo *; cd ..") == "*\n"
    assert await printed(shell, "pwd; ls -A") == f"{tmp_path}\nprecious\n"


async def test_only_backgrounds_count_toward_their_bound_and_all_do(
    node, tree, monkeypatch, impatient
):
    monkeypatch.setattr(shells, "MAX_BACKGROUND_OF_NODE", 2)
    async with trio.open_nursery() as nursery:
        for key in "abcd":
            nursery.start_soon(node.shell(key).run, f"{tree.sleep} >/dev/null 2>&1 &")
    await tree.grown(2)
    assert len(tree.pids("sleep")) == 2
    async with trio.open_nursery() as nursery:
        for key in "abcd":
            await node.shell(key).aclose()
            nursery.start_soon(node.shell(key).run, tree.sleep)
        await tree.grown(4)
        assert (await node.shell("e").run(f"{tree.sleep} >/dev/null 2>&1 &")).killed == 0
        nursery.cancel_scope.cancel()


@on_every_host
async def test_a_listener_that_would_wait_for_its_own_shell_is_refused(host):
    async def body():
        with pytest.raises(RuntimeError, match="on_output can't wait"):
            await shell.run("echo a", on_output=lambda _: shell.run("true"))
        return await printed(shell, "echo b")

    shell = host.node.shell("chat")
    assert await host.run(body) == "b\n"


async def test_an_environment_from_an_ssh_login_does_not_have_bash_read_bashrc(node, tmp_path):
    (tmp_path / ".bashrc").write_text("echo welcome; export A=reset\n")
    login = {"HOME": str(tmp_path), "SSH_CLIENT": "127.0.0.1 50000 22", "SHLVL": "1"}
    shell = node.shell("chat", env=login)
    await shell.run("export A=kept")
    assert await printed(shell, "echo $A") == "kept\n"
