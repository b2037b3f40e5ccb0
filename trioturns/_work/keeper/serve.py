"""The keeper's loop. It waits on its socket, its signals and the command's pipes."""

import marshal
import math
import os
import select
import signal
import socket
import sys
import time

from . import HEADER_SIZE, MOMENT
from .launch import Capture, LaunchError, spawn
from .trees import PortableTree, Tree, become_subreaper

TYPE_CHECKING = False  # Importing typing would slow the start.
if TYPE_CHECKING:
    from typing import Any

#: The most grace that a tree gets once the application has died.
ORPHAN_GRACE = 0.5


class Keeper:
    def __init__(self, sock: socket.socket, application: int, portable: bool) -> None:
        self._socket = sock
        self._application = application
        self._tree_type = PortableTree if portable or not become_subreaper() else Tree
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._buffer = bytearray()
        self._fds: list[int] = []
        self._requests: list[tuple[Any, ...]] = []
        self._capture: Capture | None = None
        self._leaving = self._orphaned = False
        self._terminated_at = self._kill_at = math.inf
        self._grace = 0.0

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
            try:
                self._pidfd, self._check_every = os.pidfd_open(application), 3600.0
                self._poller.register(self._pidfd, select.POLLIN)
            except (OSError, AttributeError):
                pass

    def serve(self) -> None:
        self._send("ready")
        while not self._leaving:
            if self._requests:
                self._run(*self._requests.pop(0))
            else:
                self._wait(math.inf)

    def _run(
        self,
        argv: list[bytes],
        env: dict[bytes, bytes],
        cwd: bytes,
        stdin: bytes,
        max_output: int,
        grace: float,
    ) -> None:
        fds, self._fds, self._grace = self._fds, [], grace
        capture = self._capture = None if fds else Capture(stdin, max_output, self._poller)
        fds = fds if capture is None else capture.their_ends
        pipes = [os.fstat(fd).st_ino for fd in fds[1:3]]
        try:
            try:
                tree = self._tree_type(spawn(argv, env, cwd, fds))
            finally:
                for fd in fds:
                    os.close(fd)
            self._send("started", tree.leader, pipes)
            self._see_out(tree)
        except LaunchError as error:
            return self._send("failed", *error.args)
        finally:
            self._capture = None
            if capture is not None:
                capture.finish()
        stdout, stderr = (b"", b"") if capture is None else capture.outputs.values()
        truncated = capture is not None and capture.truncated
        self._send(
            "done", tree.returncode, stdout, stderr, truncated, tree.killed, not self._leaving
        )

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
        for fd, _ in self._poller.poll(max(0, min(timeout, self._check_every)) * 1000):
            if fd == self._socket.fileno():
                self._receive()
            elif fd == self._signals:
                self._leaving |= any(signum != signal.SIGCHLD for signum in os.read(fd, 4096))
            elif fd == self._pidfd:
                self._lose_application(fd)
            elif self._capture is not None:
                self._capture.pump(fd)
        if os.getppid() != self._application:
            self._leaving = self._orphaned = True

    def _lose_application(self, fd: int) -> None:
        self._leaving = self._orphaned = True
        self._poller.unregister(fd)

    def _receive(self) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, 1 << 16, 8)
        except ConnectionError:
            data, fds = b"", []
        if not data:
            return self._lose_application(self._socket.fileno())
        for fd in fds:
            os.set_inheritable(fd, False)
        self._fds += fds
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := HEADER_SIZE + int.from_bytes(buffer[:HEADER_SIZE])):
            kind, *fields = marshal.loads(buffer[HEADER_SIZE:end])  # noqa: S302
            del buffer[:end]
            if kind == "run":
                # Any "end" before this one was for a command that is over.
                self._terminated_at = self._kill_at = math.inf
                self._requests.append(tuple(fields))
            else:
                self._end(fields[0])

    def _send(self, *message: "Any") -> None:
        body = marshal.dumps(message)
        unsent = memoryview(len(body).to_bytes(HEADER_SIZE) + body)
        while unsent and not self._orphaned:
            try:
                unsent = unsent[self._socket.send(unsent, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                select.select([], [self._socket], [], 0.5)
                self._wait(0)
            except ConnectionError:
                self._leaving = self._orphaned = True


def main() -> None:
    """The socket is our standard input. Commands never get it: each has its own."""
    sock = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    sock.setblocking(True)
    Keeper(sock, int(sys.argv[2]), sys.argv[3] == "portable").serve()
