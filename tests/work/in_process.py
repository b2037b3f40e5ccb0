"""Functions for workers to import."""

import contextlib
import ctypes
import multiprocessing
import os
import pathlib
import signal
import subprocess
import threading
import time

import trio

import trioturns
from trioturns import git, lowlevel


def note(path, word):
    with pathlib.Path(path).open("a") as log:
        log.write(f"{word} ")


def note_pid(path):
    note(path, os.getpid())


def sleep_sync(log):
    try:
        trioturns.emit("asleep")
        time.sleep(40)
    finally:
        time.sleep(0.03)
        note(log, trioturns.current_signal().reason)


async def sleep_async(log):
    try:
        trioturns.emit("asleep")
        await trio.sleep(40)
    finally:
        with trioturns.finalizer():
            await trioturns.run_command(["true"])
            note(log, trioturns.current_signal().reason)


def hold_the_gil(log, sleep):
    trioturns.defer(note_pid, log)
    subprocess.run(f"setsid {sleep} &", shell=True, check=True)
    trioturns.emit(os.getpid())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(40)


def write_sync(log, gate):
    with trioturns.must_finish():
        trioturns.emit("writing")
        note(log, pathlib.Path(gate).read_text())
        trioturns.check_stop()
    time.sleep(40)


async def write_async(log, gate):
    with trioturns.must_finish():
        trioturns.emit("writing")
        note(log, (await trioturns.run_command(["cat", gate])).stdout.decode())
    await trio.sleep(40)


def overrun(log):
    with trioturns.finalizer(timeout=0.05):
        time.sleep(40)
    return "went on"


async def use_everything_and_die(repo, sleep, log):
    trioturns.defer(note_pid, log)
    tree = await git.worktree(repo, "HEAD")
    trioturns.emit([await git.run("log", "-1", "--format=%s", cwd=tree), trioturns.inbox()])
    async with lowlevel.metered_call("m", max_input_tokens=5, max_output_tokens=5) as meter:
        meter.report(input_tokens=1, output_tokens=1)
    async with (
        lowlevel.metered_call("m", max_input_tokens=5, max_output_tokens=5),
        trioturns.open_command(sleep.split()),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(trioturns.run_command, sleep.split())
        await trio.sleep(0.2)
        with trioturns.must_finish():
            os.kill(os.getpid(), signal.SIGKILL)


async def post_to_a_model(url):
    from trioturns import http  # Only this function pays for importing httpx.

    async with http.client(trust_env=False) as client:
        await client.post(f"{url}/chat/completions", json={"model": "m", "messages": []})


async def time_out_a_command(sleep):
    with trio.move_on_after(0.2) as scope:
        await trioturns.run_command(sleep.split())
    with contextlib.suppress(subprocess.CalledProcessError):
        await trioturns.run_command(["false"])
    return scope.cancelled_caught, await trioturns.run_in_thread(abs, -1)


async def commit():
    async with trioturns.commit():
        pass


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def fail(kind):
    raise kind("one", "two")


def leave_behind(sleep):
    if sleep:
        subprocess.run(f"setsid {sleep} &", shell=True, check=True)
    else:
        threading.Thread(target=time.sleep, args=(40,)).start()
    return os.getpid()


def surroundings():
    return os.getcwd(), os.environ.get("SOME_VARIABLE"), trioturns.current_turn().id


def poll_and_clean_up(log):
    trioturns.emit("polling")
    while not trioturns.current_signal().stopped:
        pass
    time.sleep(0.1)
    note(log, trioturns.current_signal().reason)


def run_own_loop(log):
    async def main():
        try:
            trioturns.emit("asleep")
            await trio.sleep(40)
        finally:
            note(log, trioturns.current_signal().reason)

    trio.run(main)


def use_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, (40,))
        time.sleep(0.1)
    return "terminated"


def report_keeper_and_sleep():
    trioturns.emit([os.getppid(), os.getpid()])
    time.sleep(40)


async def die_in_a_shared_write(path):
    with trioturns.must_finish():
        await trioturns.run_command(
            ["sh", "-c", f"kill -9 {os.getpid()}; sleep 0.2; echo whole > {path}"]
        )


def check_in_a_step(log, gate, step):
    try:
        with step():
            trioturns.emit("writing")
            pathlib.Path(gate).read_text()
            trioturns.inbox()  # Its answer comes after the news of the stop.
            trioturns.check_stop()
            note(log, "written")
        time.sleep(40)
    except trioturns.Stopped:
        note(log, "interrupted")


def sleep_if_worth_it_sync(log, worth_it):
    try:
        with lowlevel.finish_if_stopped(lambda: worth_it):
            trioturns.emit("asleep")
            time.sleep(5)
            note(log, "finished")
    finally:
        note(log, "left")


async def sleep_if_worth_it_async(log, worth_it):
    try:
        with lowlevel.finish_if_stopped(lambda: worth_it):
            trioturns.emit("asleep")
            await trio.sleep(5)
            note(log, "finished")
    finally:
        note(log, "left")


def ignore_the_stop_in_a_waived_step(log):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with lowlevel.finish_if_stopped(lambda: False):
        trioturns.emit("asleep")
        time.sleep(5)
        note(log, "finished")


async def stream_and_stall(url):
    from trioturns.model import Model  # Here, so that other workers start without httpx.

    async with (
        Model("scripted", base_url=url, finish_on_stop=True) as model,
        model.stream([{"role": "user", "content": "Hello"}]) as stream,
    ):
        async for piece in stream:
            trioturns.emit(piece)
            await trio.sleep_forever()
