"""The keeper's loop. It waits on its socket, its signals and the command's pipes."""

import math
import os
import select
import sys
import time

from . import MOMENT
from .channel import Channel
from .launch import Capture, LaunchError, spawn
from .lean import ignoring, signal
from .trees import PortableTree, Tree, become_subreaper

TYPE_CHECKING = False  # Importing typing would slow the start.
if TYPE_CHECKING:
    from typing import Any

#: The most grace that a tree gets once the application has died.
ORPHAN_GRACE = 0.5


class Keeper:
    def __init__(self, fd: int, application: int, portable: bool) -> None:
        self._application = application
        self._tree_type = PortableTree if portable or not become_subreaper() else Tree
        self._poller = select.poll()
        self._channel = Channel(fd, self._poller)
        self._requests: list[tuple[Any, ...]] = []
        self._capture: Capture | None = None
        #: The next command's pipes. The application knows them in advance, in case we die.
        self._spare = Capture(self._poller, self._channel)
        self._leaving = self._orphaned = False
        self._terminated_at = self._kill_at = math.inf
        self._grace = self._quiet_until = 0.0

        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for signum in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._poller.register(self._signals, select.POLLIN)

        # A fork of the application can keep its end of the socket open after it has died.
        self._pidfd, self._check_every = -1, 0.5
        if sys.platform == "linux" and not portable:
            with ignoring(OSError, AttributeError):
                self._pidfd, self._check_every = os.pidfd_open(application), 3600.0
                self._poller.register(self._pidfd, select.POLLIN)

    def serve(self) -> None:
        self._channel.queue("ready", self._spare.inodes)
        while not self._leaving or (self._channel.unsent and not self._orphaned):
            if self._requests and not self._leaving:
                self._run(*self._requests.pop(0))
            else:
                self._channel.flush()
                self._wait(0 if self._leaving and not self._channel.unsent else math.inf)

    def _run(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        cwd: bytes,
        stdin: bytes,
        max_output: int,
        grace: float,
    ) -> None:
        channel, self._grace = self._channel, grace
        fds, channel.fds = channel.fds, []
        capture = None
        if not fds:
            capture = self._spare
            capture.begin(stdin, max_output)
        self._capture, fds = capture, fds if capture is None else capture.their_ends
        try:
            try:
                tree = self._tree_type(spawn(argv, env, cwd, fds))
            finally:
                for fd in fds:
                    os.close(fd)
                if capture is not None:
                    self._spare = Capture(self._poller, channel)
            channel.queue("started", tree.leader)
            # For most commands the application then needs to wake up only once.
            self._quiet_until = 0.0 if capture is None else time.monotonic() + 0.002
            self._see_out(tree)
        except LaunchError as error:
            return channel.queue("failed", self._spare.inodes, *error.args)
        finally:
            self._capture, self._quiet_until = None, 0.0
            if capture is not None:
                capture.finish()
        truncated = capture is not None and capture.truncated
        facts = tree.returncode, truncated, tree.killed, not self._leaving
        channel.queue("done", self._spare.inodes, *facts)

    def _see_out(self, tree: Tree) -> None:
        """Return when no process of the tree is left."""
        look_at, pause = 0.0, 0.001
        while not tree.reap():
            if tree.returncode is not None or self._leaving:
                self._end(min(self._grace, ORPHAN_GRACE) if self._orphaned else self._grace)
            now = time.monotonic()
            if self._kill_at == math.inf:
                self._wait(math.inf)
                continue
            self._terminated_at = min(self._terminated_at, now)
            kill_at = max(self._kill_at, self._terminated_at + MOMENT)
            if now >= kill_at and not tree.killed:
                look_at, pause = 0.0, 0.0002
            if now >= look_at:
                tree.kill() if now >= kill_at else tree.terminate()
                look_at, pause = time.monotonic() + pause, min(pause * 1.5, 0.1)
            self._wait(min(look_at, math.inf if tree.killed else kill_at) - time.monotonic())

    def _end(self, grace: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _wait(self, timeout: float) -> None:
        channel = self._channel
        if (quiet := self._quiet_until - time.monotonic()) > 0:
            timeout = min(timeout, quiet)
        elif channel.unsent:
            channel.flush()
        if channel.broken and not self._orphaned:
            timeout = 0
        for fd, _ in self._poller.poll(max(0, min(timeout, self._check_every)) * 1000):
            if fd == channel.fd:
                self._obey(channel.receive())
            elif fd == self._signals:
                self._leaving |= any(signum != signal.SIGCHLD for signum in os.read(fd, 4096))
            elif fd == self._pidfd:
                self._orphaned = True
                self._poller.unregister(fd)
            elif self._capture is not None:
                self._capture.pump(fd)
        self._orphaned |= channel.broken or os.getppid() != self._application
        self._leaving |= self._orphaned

    def _obey(self, messages: "list[Any]") -> None:
        for kind, *fields in messages:
            if kind == "run":
                # Any "end" before this one was for a command that is over.
                self._terminated_at = self._kill_at = math.inf
                self._requests.append(tuple(fields))
            else:
                self._end(fields[0])


def main() -> None:
    """The socket is our standard input. Commands never get it: each has its own."""
    fd = os.dup(0)
    os.dup2(1, 0)
    Keeper(fd, int(sys.argv[2]), sys.argv[3] == "portable").serve()
