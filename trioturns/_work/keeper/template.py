"""The template: a process that has loaded the keeper's code, and makes keepers by copying itself.

A copy is ready ten times sooner than a new interpreter, and shares most of its memory.

A plain fork would make it the template's child. If the template were then killed, the system would
reap the keeper, and the application could no longer trust its pid or its session's number. So the
copy is made with ``CLONE_PARENT`` (see clone(2)), which makes it the application's own child, like
a keeper that was started anew. Nothing depends on the template once the copy exists.

Python has no name for that call, so it goes through ``syscall``. What this skips, the fork
handlers of C and of Python, is for programs with threads, and a template has none. Where the call
is unknown, unsafe or refused the template exits, and the application starts each keeper anew. So it
does where the call succeeds and the flag is ignored, as under gVisor.

An order is one byte, with the new keeper's socket attached. It is the copy that answers, there.
"""

import gc
import os
import select
import sys

from .channel import descriptors_in
from .light_imports import ignoring, signal, socket
from .system import Application, libc

_CLONE_PARENT = 0x8000
#: The number of the system call, for a 64-bit program.
_CLONE = {"x86_64": 56, "aarch64": 220}


def _caches_pid() -> bool:
    """Before 2.25 glibc did (see getpid(2)), so a copy would take the template's for its own."""
    with ignoring(ValueError, OSError):  # It is another C library.
        version = os.confstr("CS_GNU_LIBC_VERSION") or ""
        major, minor = version.removeprefix("glibc ").split(".")[:2]
        return (int(major), int(minor)) < (2, 25)
    return False


def _reap_if_ours(copy: int) -> bool:
    """Wait for a copy that has become our own child, and tell whether it had."""
    with ignoring(ChildProcessError):
        os.waitpid(copy, 0)
        return True
    return False


def make_copies(fd: int, application_pid: int) -> None:
    """Obey the orders on ``fd``. This returns only in a copy, where ``fd`` is its own socket."""
    number = _CLONE.get(os.uname().machine)
    if libc is None or number is None or sys.maxsize < 1 << 32 or _caches_pid():
        sys.exit()
    orders = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    application = Application(application_pid, poller)
    gc.freeze()  # Or a copy's first collection would write to every page that it shares.
    while True:
        ready = poller.poll(1000 * application.check_every)
        if application.has_died():
            sys.exit()
        if not ready:
            continue
        if not (attached := descriptors_in(orders.recvmsg(1, socket.CMSG_SPACE(4))[1])):
            sys.exit()
        pid = libc.syscall(number, _CLONE_PARENT | signal.SIGCHLD, None, None, None, None)
        if pid == 0:
            if os.getppid() != application_pid:
                os._exit(0)
            os.dup2(attached[0], orders.detach(), inheritable=False)
            os.close(attached[0])
            application.close()
            os.setsid()
            return
        if pid < 0 or _reap_if_ours(pid):
            sys.exit()
        os.close(attached[0])
