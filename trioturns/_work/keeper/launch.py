"""Starting a command as `subprocess` would, and carrying its input and output."""

import errno
import os
import select

from .channel import Channel
from .lean import signal

_RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGQUIT)  # What we may have as ignored.
#: Output is passed on in pieces of this size, so a chatty command seldom wakes the application.
_PIECE = 128 << 10


class LaunchError(Exception):
    """Its arguments are an errno, and whether ``cwd`` or the program is at fault."""


def spawn(argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, fds: list[int]) -> int:
    """Start the command in a new group of our session, which has no terminal."""
    try:
        os.chdir(cwd)
    except OSError as error:
        raise LaunchError(error.errno, "cwd") from None
    try:
        return _spawn_from_path(argv, env, fds)
    finally:
        os.chdir("/")  # An idle keeper holds on to no directory.


def _spawn_from_path(argv: list[bytes], env: dict[bytes, bytes], fds: list[int]) -> int:
    candidates = [argv[0]]
    if b"/" not in argv[0]:
        folders = env.get(b"PATH", os.defpath.encode()).split(b":")
        candidates = [folder + b"/" + argv[0] if folder else argv[0] for folder in folders]
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(fds)]
    failure = errno.ENOENT
    for path in candidates:
        if len(candidates) == 1 or os.access(path, os.F_OK):
            try:
                return os.posix_spawn(
                    path, argv, env, file_actions=actions, setpgroup=0, setsigdef=_RESET
                )
            except OSError as error:
                failure = (error.errno or failure) if failure == errno.ENOENT else failure
    raise LaunchError(failure, "program")


class Capture:
    """Feeds a command its input and passes on the start of its output. It never blocks."""

    def __init__(self, poller: select.poll, channel: Channel) -> None:
        self._poller = poller
        self._channel = channel
        (their_in, self._in), (out, their_out), (err, their_err) = os.pipe(), os.pipe(), os.pipe()
        self.their_ends = [their_in, their_out, their_err]
        self.inodes = [os.fstat(out).st_ino, os.fstat(err).st_ino]
        self.truncated = False
        self._stdout = out
        self._room = {out: 0, err: 0}
        self._gathered = {out: bytearray(), err: bytearray()}
        self._open = {self._in, out, err}
        for fd in self._open:
            os.set_blocking(fd, False)
            poller.register(fd, 0 if fd == self._in else select.POLLIN)

    def begin(self, stdin: bytes, limit: int) -> None:
        self._stdin, self._room = memoryview(stdin), dict.fromkeys(self._room, limit)
        self._poller.modify(self._in, select.POLLOUT)
        self.pump(self._in)

    def pump(self, fd: int) -> bool:
        """Move what is ready on ``fd``, and tell whether there may be more."""
        if fd not in self._open:
            return False
        try:
            more = self._feed() if fd == self._in else self._gather(fd)
        except BlockingIOError:
            return False
        except BrokenPipeError:
            more = False
        if not more:
            self._close(fd)
        return more

    def _feed(self) -> bool:
        if self._stdin:
            self._stdin = self._stdin[os.write(self._in, self._stdin) :]
        return bool(self._stdin)

    def _gather(self, fd: int) -> bool:
        data, room = os.read(fd, 1 << 16), self._room[fd]
        self.truncated |= len(data) > room
        if kept := data[:room]:
            self._room[fd] -= len(kept)
            self._gathered[fd] += kept
            if len(self._gathered[fd]) >= _PIECE:
                self._pass_on(fd)
        return bool(data)

    def _pass_on(self, fd: int) -> None:
        if data := self._gathered[fd]:
            self._gathered[fd] = bytearray()
            self._channel.queue_output(fd == self._stdout, data)

    def finish(self) -> None:
        """Take what the pipes hold. A process outside the tree may still have them open."""
        for fd in self._room:
            for _ in range(64):
                if not self.pump(fd):
                    break
            self._pass_on(fd)
        for fd in list(self._open):
            self._close(fd)

    def _close(self, fd: int) -> None:
        self._open.remove(fd)
        self._poller.unregister(fd)
        os.close(fd)
