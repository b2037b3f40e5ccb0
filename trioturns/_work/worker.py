"""The worker's side of `run_in_process`.

The main thread runs the function. A second thread reads the socket, and so hears the stop.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import marshal
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import outcome
import trio

from .._core.calls import Call
from .._core.lifecycle import Reason
from .._core.loop import from_any_thread
from .._core.options import is_async
from .._core.region import OUTSIDE, Region, Root, current_region
from .._core.signal import REGION, Stopped, StopSignal
from .._core.steps import Step
from . import pickling
from .keeper import HEADER_SIZE
from .keeper.trees import become_subreaper
from .wire import framed

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _Parent:
    """The socket to the application."""

    def __init__(self, sock: socket.socket) -> None:
        self.calls: queue.SimpleQueue[tuple[bytes, _RemoteTurn]] = queue.SimpleQueue()
        self.answers: dict[int, Callable[[pickling.Packed | None], object]] = {}
        self.numbers = itertools.count(1)
        self._socket = sock
        self._sending = threading.Lock()

    def tell(self, *message: Any) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._socket.sendall(framed(marshal.dumps(message)))

    def listen(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(ConnectionError, EOFError), self._socket.makefile("rb") as stream:
            while True:
                size = int.from_bytes(stream.read(HEADER_SIZE))
                kind, *fields = marshal.loads(stream.read(size))  # noqa: S302
                if kind == "call":
                    turn = _RemoteTurn(self, fields[1])
                    self.calls.put((fields[0], turn))
                elif kind == "answer":
                    self.answers.pop(fields[0])(fields[1])
                else:
                    turn.hear(kind, *fields)
        os._exit(0)


class _Signal(StopSignal):
    """Notes that the function has seen the stop, and so may be cleaning up."""

    seen = False

    @property
    def reason(self) -> Reason | None:
        reason = super().reason
        self.seen |= reason is not None and threading.current_thread() is threading.main_thread()
        return reason


class _RemoteTurn(Root):
    """The turn as the worker sees it. Every change is a request to the parent."""

    signal: _Signal

    def __init__(self, parent: _Parent, setting: dict[str, Any]) -> None:
        self.setting = setting
        self.task = self.thread = None
        self.signal = _Signal()
        self._turn_signal = StopSignal()
        deadline = time.monotonic() + setting["time_left"]
        self.signal._expire_at(deadline, time.monotonic)
        self._turn_signal._expire_at(deadline, time.monotonic)
        self.cancellation = StopSignal()
        #: Whether a sync function is running, which only a signal handler can interrupt.
        self.interruptible = False
        self._parent = parent
        self._steps: dict[Region, int] = {}
        self._interrupting = False
        self._interrupted: set[Region] = set()

    def hear(self, kind: str, detail: Any = None) -> None:
        """Act on a message, in the reading thread."""
        if kind == "turn_stop":
            return self._turn_signal._fire(Reason(detail))
        if kind == "stop":
            return self.signal._fire(Reason(detail))
        if kind == "cancel":
            self.cancellation._fire(Reason.STOPPED)
        for step, number in list(self._steps.items()):
            if number == detail:
                step.overdue._fire(Reason.DEADLINE)
        if not self._interrupting:
            self._interrupting = True
            threading.Thread(target=self._keep_interrupting, daemon=True).start()

    @property
    def unharmed(self) -> bool:
        return not self._interrupting

    def _keep_interrupting(self) -> NoReturn:
        # The handler declines in a protected step and in our own code, so it is tried again.
        while True:
            time.sleep(0.01)
            if self.interruptible:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def interrupt(self, _signum: int, frame: types.FrameType | None) -> None:
        """Raise `Stopped` in the application's sync code: once, and once in each late step."""
        if not self.interruptible or _in_our_code(frame):
            return
        region = REGION.get(self)
        shielded = any(step.protected for step in list(self._steps))
        cancelled = self.cancellation.stopped and not (shielded or self.signal.seen)
        if region in self._interrupted or not (cancelled or region.overdue.stopped):
            return
        self._interrupted.add(region)
        ctrl_c = signal.getsignal(signal.SIGINT)
        if callable(ctrl_c) and ctrl_c is not signal.default_int_handler:
            # The function runs an event loop, which has a safe way in for Ctrl-C only.
            if cancelled:
                ctrl_c(signal.SIGINT, frame)
        else:
            region.check()

    @property
    def loop(self) -> None:
        return None

    @property
    def protected(self) -> bool:
        return bool(self.setting["protected"])

    @property
    def finalizing(self) -> bool:
        return bool(self.setting["finalizing"])

    @property
    def turn_signal(self) -> StopSignal:
        return self._turn_signal

    @property
    def grace(self) -> float:
        return float(self.setting["grace"])

    @property
    def turn_id(self) -> str | None:
        return self.setting["turn_id"] or None

    @property
    def deadline(self) -> float:
        now = trio.current_time() if trio.lowlevel.in_trio_run() else time.monotonic()
        return now + self.signal._deadline - time.monotonic()

    def check(self) -> None:
        if self.cancellation.stopped or (not self.protected and self.signal.stopped):
            raise Stopped(self.signal.reason or Reason.STOPPED)

    # Requests

    def _request(
        self, kind: str, args: object, region: Region, answer: Callable[[Any], object]
    ) -> int:
        request = pickling.dumps(args, f"what was passed to {kind}")
        while region is not self and region not in self._steps:
            region = region.parent
        number = next(self._parent.numbers)
        self._parent.answers[number] = answer
        self._parent.tell(kind, number, self._steps.get(region, 0), request)
        return number

    def _ask(self, kind: str, *args: object) -> Any:
        answers: queue.SimpleQueue[pickling.Packed] = queue.SimpleQueue()
        self._request(kind, args, self, answers.put)
        return pickling.unpack(answers.get())

    async def on_node(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        answers: list[pickling.Packed | None] = []
        answered = trio.Event()
        wake = from_any_thread(answered.set)
        await trio.lowlevel.checkpoint_if_cancelled()

        def answer(packed: pickling.Packed | None) -> None:
            answers.append(packed)
            wake()

        number = self._request("await", (fn, args), current_region(), answer)
        try:
            await answered.wait()
        except trio.Cancelled:
            self._parent.tell("abort", number)
            with trio.CancelScope(shield=True):  # Our death at the grace bounds this.
                await answered.wait()
            if answers[0] is None or answers[0][1] is not None:
                raise
        if answers[0] is None:
            raise Stopped(self.signal.reason or Reason.STOPPED)
        result: T = pickling.unpack(answers[0])
        return result

    def open_step(self, step: Step) -> None:
        if not step.cleanup:
            step.parent.check()
        answers: queue.SimpleQueue[pickling.Packed] = queue.SimpleQueue()
        registered = threading.Event()

        def answer(packed: pickling.Packed) -> None:
            registered.wait()  # The next message may be about this step.
            answers.put(packed)

        if step.only_if is not None:
            step.only_if = functools.partial(self._worth_finishing, step, step.only_if)
        try:
            args = step.timeout, step.cleanup, step.only_if is not None, step.nested
            self._steps[step] = self._request("open_step", args, step.parent, answer)
        finally:
            registered.set()
        try:
            pickling.unpack(answers.get())
        except BaseException:
            del self._steps[step]
            raise
        step.mirror()

    def _worth_finishing(self, step: Step, only_if: Callable[[], bool]) -> bool:
        """The parent can't wait for this at the stop, so it assumes so until told otherwise."""
        if not (worth_it := only_if()):
            self._parent.tell("waive", self._steps.get(step))
        return worth_it

    def close_step(self, step: Step) -> None:
        step.close()
        self._ask("close_step", self._steps.pop(step))

    def defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._ask("defer", fn, args)

    def note_finalizer_failure(self, failure: str) -> None:
        self._ask("note_finalizer_failure", failure)

    def note_escalation(self) -> None:
        self._ask("note_escalation")

    def emit(self, value: object, size: int) -> None:
        self._ask("emit", value, size)

    def take_inbox(self) -> list[Any]:
        return list(self._ask("take_inbox"))

    def back_off(self, seconds: float) -> None:
        self._ask("back_off", seconds)

    def settle_call(self, call: Call, sent: bool, error: str | None) -> Call:
        row: Call = self._ask("settle_call", call, sent, error)
        return row

    def check_commit(self) -> None:
        raise RuntimeError(
            "commit() does not work in run_in_process: return the value, and commit it "
            "in the turn's own process"
        )


def _in_our_code(frame: types.FrameType | None) -> bool:
    """Tell whether the application has called into trioturns, and has yet to get back."""
    while frame is not None and frame.f_code is not _call_sync.__code__:
        if str(frame.f_globals.get("__name__")).startswith("trioturns._"):
            return True
        frame = frame.f_back
    return frame is None


def _call_sync(turn: _RemoteTurn, fn: Callable[..., object], args: tuple[Any, ...]) -> object:
    turn.interruptible = True
    try:
        return fn(*args)
    finally:
        turn.interruptible = False


async def _call_async(turn: _RemoteTurn, start: Callable[[], Awaitable[object]]) -> object:
    with trio.CancelScope() as scope, turn.cancellation.on_stop(from_any_thread(scope.cancel)):
        return await start()
    raise Stopped(turn.signal.reason or Reason.STOPPED)


def _call(call: bytes, turn: _RemoteTurn) -> object:
    setting = turn.setting
    os.chdir(setting["cwd"])
    if dict(os.environ) != setting["environ"]:
        os.environ.clear()
        os.environ.update(setting["environ"])
    sys.path[:], sys.argv[:] = setting["path"], setting["argv"]
    pickling.import_main = functools.partial(pickling.load_main, *setting["main"])
    fn, args = pickling.loads(call)
    REGION.set(turn)
    signal.signal(signal.SIGTERM, turn.interrupt)
    turn.check()
    if is_async(fn):
        return trio.run(_call_async, turn, functools.partial(fn, *args))
    result = _call_sync(turn, fn, args)
    if inspect.iscoroutine(result):
        return trio.run(_call_async, turn, lambda: result)
    return result


def _left_nothing() -> bool:
    """Tell whether the function has left no thread or process behind."""
    # trio keeps its idle threads for ten seconds, and names them by number.
    others = [t for t in threading.enumerate() if not re.fullmatch(r"Trio thread \d+", t.name)]
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return len(others) == 2
    return False


def _leave_the_turn() -> None:
    """A fork has no thread to hear the parent with, and must obey SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    REGION.set(OUTSIDE)


def main() -> NoReturn:
    sock = socket.socket(fileno=3)
    sock.set_inheritable(False)
    sock.setblocking(True)
    os.register_at_fork(after_in_child=_leave_the_turn)
    become_subreaper()  # So that `_left_nothing` sees daemons too.
    parent, pid = _Parent(sock), os.getpid()
    threading.Thread(target=parent.listen, daemon=True).start()
    parent.tell("ready")
    while True:
        call, turn = parent.calls.get()
        result = outcome.capture(contextvars.Context().run, _call, call, turn)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        error = result.error if isinstance(result, outcome.Error) else None
        if isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else error.code is not None)
        if isinstance(error, KeyboardInterrupt):
            os._exit(130)
        if os.getpid() != pid:  # The function has forked, and this is the fork.
            os._exit(0)
        parent.tell(
            "result", pickling.pack(result), error is None and turn.unharmed and _left_nothing()
        )
        del call, result, error
