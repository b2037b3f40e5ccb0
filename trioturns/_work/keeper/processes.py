"""Finding processes, and signalling just the ones that were found."""

import os
import sys
import time

from .light_imports import ignoring, signal

#: The start time of a process that /proc hides.
HIDDEN = -1


class Process:
    """A process. Its ``identity`` differs from that of a later one with the same pid."""

    __slots__ = ("group", "identity", "parent", "pid", "session", "zombie")

    def __init__(
        self, pid: int, parent: int, group: int, session: int, started: int, zombie: bool
    ) -> None:
        self.pid = pid
        self.parent = parent
        self.group = group
        self.session = session
        self.identity = started, pid
        self.zombie = zombie


def read_process(pid: int) -> Process | None:
    """Read ``/proc/PID/stat``, as proc_pid_stat(5) lays it out."""
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(fd, 1024).rpartition(b")")[2].split(None, 20)
        finally:
            os.close(fd)
        parent, group, session = map(int, fields[1:4])
        # A zombie with other threads is a process whose main thread has exited.
        zombie = fields[0] == b"Z" and fields[17] == b"1"
        return Process(pid, parent, group, session, int(fields[19]), zombie)
    except (OSError, ValueError):
        return None


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants_of_session_leader(leader: int) -> list[Process]:
    """List what descends from ``leader``, which is a subreaper and leads a session.

    A session is only ever inherited or new, so each is wholly inside the tree or wholly
    outside. That makes one ``getsid`` enough for most processes of the machine.
    """
    ours = {0: False, leader: True}
    found = []
    for pid in all_pids():
        try:
            session = os.getsid(pid)
        except OSError:
            continue
        if pid == leader or ours.get(session) is False:
            continue
        process = read_process(pid)
        if process is not None and _in_tree(process, ours):
            found.append(process)
    return found


def _in_tree(process: Process, ours: dict[int, bool]) -> bool:
    """Walk up to a session that ``ours`` has judged, and judge those on the way the same."""
    sessions = set()
    ancestor: Process | None = process
    while ancestor is not None and ancestor.session not in ours:
        sessions.add(ancestor.session)
        if ancestor.parent <= 1 and ancestor.parent not in ours:
            ours.update(dict.fromkeys(sessions, False))
            return False
        parent = read_process(ancestor.parent)
        # A parent that has exited, or is younger than its child, says nothing: look later.
        ancestor = parent if parent and parent.identity[0] <= ancestor.identity[0] else None
    if ancestor is None:
        return False
    ours.update(dict.fromkeys(sessions, ours[ancestor.session]))
    return ours[ancestor.session]


def proc_hides_processes() -> bool:
    """Tell whether /proc is mounted with ``hidepid``, as by systemd's ``ProtectProc``."""
    with ignoring(OSError), open("/proc/self/mounts", "rb") as mounts:
        return b"hidepid=" in mounts.read()
    return False


def hidden_children(oldest: int, everywhere: bool) -> list[Process]:
    """List our children that /proc hides: those that are not dumpable, as ssh-agent is not.

    Only ``waitid`` still tells of them, for one pid at a time. So this asks about each pid
    that has been given out since ``oldest``, or with ``everywhere`` about every one.
    """
    end = 1 << 22  # The most that Linux allows.
    with ignoring(OSError), open("/proc/sys/kernel/pid_max", "rb") as setting:
        end = int(setting.read())
    if everywhere:
        spans = [range(1, end)]
    elif (newest := _new_pid()) is None:  # A later look has room, or else is everywhere.
        spans = []
    elif oldest < newest:
        spans = [range(oldest, newest)]
    else:
        spans = [range(oldest, end), range(1, newest)]
    return [
        Process(pid, os.getpid(), 0, 0, HIDDEN, zombie=False)
        for span in spans
        for pid in span
        if has_live_child(os.P_PID, pid) and read_process(pid) is None
    ]


def _new_pid() -> int | None:
    """Have the system give out a pid. It can't while the tree uses up the limit on processes."""
    try:
        if (pid := os.fork()) == 0:
            os._exit(0)
    except OSError:
        return None
    os.waitpid(pid, 0)
    return pid


def has_live_child(kind: int, pid: int) -> bool:
    """Tell whether such a child exists, and none has exited. This reaps nothing."""
    try:
        return os.waitid(kind, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def send(process: Process, *signals: int) -> None:
    """Signal ``process``, and never another that has taken over its pid."""
    # A hidden one is our child, and keeps its pid until we reap it.
    if sys.platform != "linux" or process.identity[0] == HIDDEN:
        return send_by_pid(process, *signals)
    try:
        fd = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return
    except (OSError, AttributeError):  # Before Linux 5.3, or under a strict seccomp filter.
        if _still_there(process):
            send_by_pid(process, *signals)
        return
    try:
        # The descriptor pins one process. This shows that it is the one we found.
        if _still_there(process):
            with ignoring(ProcessLookupError, PermissionError):
                for signum in signals:
                    signal.pidfd_send_signal(fd, signum)
    finally:
        os.close(fd)


def _still_there(process: Process) -> bool:
    now = read_process(process.pid)
    return now is not None and now.identity == process.identity


def send_by_pid(process: Process, *signals: int) -> None:
    with ignoring(ProcessLookupError, PermissionError):
        for signum in signals:
            os.kill(process.pid, signum)


def ps(*names: str) -> list[str]:
    """Return a line with these columns for each process."""
    import subprocess

    columns = [part for name in names for part in ("-o", f"{name}=")]
    listing = subprocess.run(  # noqa: S603
        ["ps", "-A", *columns],  # noqa: S607
        env={"PATH": "/bin:/usr/bin", "LC_ALL": "C"},
        capture_output=True,
        text=True,
        check=True,
    )
    return listing.stdout.splitlines()


def list_with_ps() -> list[Process]:
    """List every process where there is no ``/proc``. Sessions are not known."""
    found = []
    for line in ps("pid", "ppid", "pgid", "stat", "lstart"):
        pid, parent, group, state, started = line.split(None, 4)
        at = int(time.mktime(time.strptime(started.strip())))
        found.append(Process(int(pid), int(parent), int(group), 0, at, state.startswith("Z")))
    return found


def with_offspring(roots: list[Process], everyone: list[Process]) -> list[Process]:
    """Return ``roots``, and all that descend from them."""
    children: dict[int, list[Process]] = {}
    for process in everyone:
        children.setdefault(process.parent, []).append(process)
    found = {process.pid: process for process in roots}
    unvisited = list(found)
    while unvisited:
        for child in children.pop(unvisited.pop(), ()):
            found[child.pid] = child
            unvisited.append(child.pid)
    return list(found.values())
