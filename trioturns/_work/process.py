"""Code that must be killable, in a worker process. This is the parent's side.

The parent owns all of the turn's state. The worker asks for each change over one socket,
so whatever it has asked for survives its death. `worker.py` is the other side.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar, TypeVarTuple, overload

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from .._core.guest import Guest
from .._core.loop import Changes, from_any_thread
from .._core.options import check_callable
from .._core.region import Region, current_region
from .._core.signal import Stopped
from .._core.steps import Step
from . import pickling
from .jobs import Job
from .keeper import MOMENT
from .keepers import KeeperDied, KeeperPool, traits
from .pools import ColdStarts, place_in, pool_of
from .spec import make_spec, require_posix
from .wire import Wire

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_WORKERS: Final = 64
MAX_IDLE_WORKERS: Final = 4
#: The least time between a worker's being cancelled and its tree's SIGTERM.
HEARING: Final = 0.05

_BOOT: Final = (
    "import sys; sys.path[:] = sys.argv[1:]; from trioturns._work.worker import main; main()"
)
#: The methods of the turn that a worker may call.
_FORWARDED: Final = frozenset(
    {"emit", "take_inbox", "back_off", "settle_call", "note_finalizer_failure", "note_escalation"}
)


class ProcessDied(Exception):
    """The worker of `run_in_process` exited or was killed, with this `returncode`."""

    def __init__(self, returncode: int) -> None:
        super().__init__(returncode)
        self.returncode = returncode

    def __str__(self) -> str:
        if self.returncode < 0:
            return f"the worker process died of signal {-self.returncode}"
        return f"the worker process exited with status {self.returncode}"


class _Worker:
    def __init__(self, job: Job, wire: Wire) -> None:
        self.job = job
        self.wire = wire
        self._traits = traits()

    def usable(self) -> bool:
        return self.wire.peek() is None and self.job.kept and self._traits == traits()

    async def dismiss(self, grace: float) -> None:
        self.wire.close()
        await self.job.finish(grace)


class _Workers:
    def __init__(self) -> None:
        pool_of(KeeperPool)  # So that it is cleared after this pool, which gives it keepers.
        self._idle: list[_Worker] = []
        self._starts = ColdStarts()
        self.room = trio.CapacityLimiter(MAX_WORKERS)

    @enable_ki_protection
    async def take(self, grace: float) -> _Worker:
        return await self._starts.take(self._take_idle, functools.partial(self._start, grace))

    async def _take_idle(self) -> _Worker | None:
        while self._idle:
            if (worker := self._idle.pop()).usable():
                return worker
            await worker.dismiss(0)
        return None

    async def _start(self, grace: float) -> _Worker:
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        spec = make_spec(
            [sys.executable, "-c", _BOOT, *map(str, sys.path), package_root], None, os.environ
        )
        ours, theirs = socket.socketpair()
        try:
            with theirs, open(os.devnull, "rb") as nothing:  # noqa: ASYNC230
                fds = nothing.fileno(), 1, 2, theirs.fileno()
                inherit = functools.partial(contextlib.nullcontext, fds)
                job = await Job.start(
                    spec, grace, lambda: None, descriptors=inherit, own_output=False
                )
        except BaseException:
            ours.close()
            raise
        worker = _Worker(job, Wire(ours))
        try:
            with contextlib.suppress(ConnectionError):  # The call reports how it died.
                await worker.wire.receive()
        except BaseException:
            await worker.dismiss(0)
            raise
        return worker

    async def give_back(self, worker: _Worker) -> None:
        self._idle.append(worker)
        self._starts.one_came_free()
        while len(self._idle) > MAX_IDLE_WORKERS + self._starts.waiting:
            await self._idle.pop(0).dismiss(0)

    async def clear(self) -> None:
        while self._idle:
            await self._idle.pop().dismiss(0)


class _ProcessGuest(Guest):
    """One call in one worker."""

    def __init__(self, parent: Region, worker: _Worker) -> None:
        super().__init__(parent)
        self._worker = worker
        self._steps: dict[int, Step] = {}
        self._requests: dict[int, tuple[trio.CancelScope, Region]] = {}
        self._answered = Changes()
        self._helpers: trio.Nursery | None = None
        self._flushing = False
        self._cancelled_at: float | None = None
        self._sheltered_until: float | None = None

    async def run(self, call: bytes) -> pickling.Packed:
        result, reusable = None, False
        try:
            async with trio.open_nursery() as helpers:
                self._helpers = helpers
                helpers.start_soon(self._mind_keeper)
                self._tell("call", call, self._setting())
                if self.cancelled:
                    self.interrupt()
                tell_stop = from_any_thread(self._tell_stop)
                with self.signal.on_stop(tell_stop), contextlib.suppress(ConnectionError):
                    result, reusable = await self._converse()
                self._helpers = None
                helpers.cancel_scope.cancel()
        finally:
            await self._part(reusable and not self.signal.stopped)
        if result is not None:
            return result
        if self.cancelled:
            raise Stopped(self.signal.reason or "stopped")
        raise ProcessDied((await self._worker.job.wait()).returncode)

    async def _mind_keeper(self) -> None:
        """If the keeper is killed, this sweeps, which ends the worker and so the call."""
        with contextlib.suppress(KeeperDied, OSError):  # `run` raises it.
            await self._worker.job.wait()

    def _setting(self) -> dict[str, Any]:
        root, left = self.root, self.root.deadline - trio.current_time()
        return {
            "turn_id": root.turn_id,
            "grace": root.grace,
            "time_left": left,
            "protected": self.protected,
            "finalizing": self.finalizing,
            "cwd": os.getcwd(),
            "environ": dict(os.environ),
            "path": list(map(str, sys.path)),
            "argv": sys.argv,
            "main": pickling.describe_main(),
        }

    async def _part(self, keep: bool) -> None:
        worker = self._worker
        for scope, region in self._requests.values():
            if region is self or region.closed:
                scope.cancel()
            else:  # A shared write goes on without the worker, within its step's limit.
                region.overdue._listen(from_any_thread(scope.cancel))
        if keep and not self._steps:
            return await pool_of(_Workers).give_back(worker)
        with self.overdue.on_stop(from_any_thread(lambda: worker.job.end(0))):
            await worker.dismiss(self.root.grace)
        await self._answered.until(lambda: not self._requests)
        while self._steps:
            self.root.close_step(self._steps.popitem()[1])
        if worker.job.result is not None and worker.job.result.killed:
            self.root.note_escalation()

    # Telling the worker

    def _tell(self, *message: Any) -> None:
        if self._helpers is not None:
            with contextlib.suppress(ConnectionError):  # `_converse` sees that too.
                if not self._worker.wire.post(marshal.dumps(message)) and not self._flushing:
                    self._flushing = True
                    self._helpers.start_soon(self._flush)

    async def _flush(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._worker.wire.flush()
        self._flushing = False

    def _tell_stop(self) -> None:
        if (reason := self.root.turn_signal.reason) is not None:
            self._tell("turn_stop", str(reason))
        self._tell("stop", str(self.signal.reason))

    def interrupt(self) -> None:
        if self._helpers is None:
            return
        if self._cancelled_at is None:
            self._cancelled_at = trio.current_time()
            self._tell("cancel")
            self._helpers.start_soon(self._kill_in_time, self._cancelled_at)
        else:
            self._sheltered_until = trio.current_time()

    async def _kill_in_time(self, cancelled_at: float) -> None:
        """SIGKILL lands as the grace ends, or as it ends again after a protected step."""
        while True:
            since = cancelled_at if self._sheltered_until is None else self._sheltered_until
            used_up = self.overdue.stopped and (self._sheltered_until is None or self.protected)
            left = (
                since
                + max(HEARING, 0 if used_up else self.root.grace - MOMENT)
                - trio.current_time()
            )
            if left <= 0 and not self.steps_under_way:
                return self._worker.job.end(0)
            await trio.sleep(min(left, 0.02) if left > 0 else 0.02)

    # Answering it

    async def _converse(self) -> tuple[pickling.Packed, bool]:
        while True:
            kind, *fields = marshal.loads(await self._worker.wire.receive())  # noqa: S302
            if kind == "result":
                return fields[0], fields[1]
            if kind == "abort":
                if fields[0] in self._requests:
                    self._requests[fields[0]][0].cancel()
                continue
            if kind == "waive":
                if fields[0] in self._steps:
                    self._steps[fields[0]].waive()
                continue
            number, inside, request = fields
            region = self._steps.get(inside) or self
            result = outcome.capture(self._act, kind, number, region, request)
            if kind != "await" or isinstance(result, outcome.Error):
                self._answer(number, result)

    def _act(self, kind: str, number: int, region: Region, request: bytes) -> object:
        args = pickling.loads(request)
        if kind == "await":
            scope = trio.CancelScope()
            self._requests[number] = scope, region
            self.serve(region, scope, args, functools.partial(self._answer, number))
        elif kind == "open_step":
            step = Step(region, args[0], cleanup=args[1])
            step.only_if = (lambda: True) if args[2] else None
            step.nested &= args[3]  # The worker may yet waive the step around it.
            self.root.open_step(step)
            self._steps[number] = step
            step.overdue._listen(from_any_thread(lambda: self._tell("overdue", number)))
        elif kind == "close_step":
            self.root.close_step(self._steps.pop(args[0]))
        elif kind == "defer":
            self.root.defer(*args)
        else:
            assert kind in _FORWARDED
            return getattr(self.root, kind)(*args)
        return None

    def _answer(self, number: int, result: outcome.Outcome[Any] | None) -> None:
        self._requests.pop(number, None)
        self._answered.notify()
        self._tell("answer", number, None if result is None else pickling.pack(result))


@overload
async def run_in_process(fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T: ...
@overload
async def run_in_process(fn: Callable[[*Args], T], *args: *Args) -> T: ...
async def run_in_process(fn: Callable[[*Args], Any], *args: *Args) -> Any:
    """Call ``fn(*args)``, sync or async, in a worker process that a stop can kill.

    The function, its arguments and its result are pickled. A cancellation is first heard in
    the worker, as `Stopped` or `trio.Cancelled`, so that its ``finally`` blocks run. At the
    end of the grace its whole tree is killed.

    The signal, protected steps, `emit`, `inbox`, commands, git and metered clients work in
    the worker. What it passes to `defer` runs in this process. `commit` does not work
    there: return the value, and commit it here. Raises `ProcessDied` if the worker exits.
    """
    require_posix()
    check_callable(fn)
    if pickling.importing_main:
        raise RuntimeError(
            "the main script calls run_in_process when it is imported: put that code "
            "under  if __name__ == '__main__':"
        )
    call = pickling.dumps((fn, args), "the function or one of its arguments")
    return pickling.unpack(await current_region().on_node(_run, call))


@enable_ki_protection
async def _run(call: bytes) -> pickling.Packed:
    region = current_region()
    region.check()
    await trio.lowlevel.checkpoint_if_cancelled()
    workers = pool_of(_Workers)
    async with place_in(workers.room):
        worker = await workers.take(region.root.grace)
        try:
            region.check()
        except Stopped:
            await workers.give_back(worker)
            raise
        guest = _ProcessGuest(region, worker)
        return await guest.attend(functools.partial(guest.run, call))
