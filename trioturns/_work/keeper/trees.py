"""The processes of one command, and how to end them on each kind of system."""

import os

from . import processes
from .lean import ignoring, signal
from .processes import Process

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> bool:
    """Have orphaned descendants become our children, so that none can slip away."""
    try:
        import ctypes

        one, zero = ctypes.c_ulong(1), ctypes.c_ulong(0)
        return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, one, zero, zero, zero) == 0)
    except (ImportError, AttributeError, OSError):
        return False


class Tree:
    """Under a subreaper: the tree is gone exactly when this process has no children."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.returncode: int | None = None
        self.killed = False
        self._terminated: set[tuple[int, int]] | None = None

    def reap(self) -> bool:
        """Collect the children that have exited, and tell whether the tree is gone."""
        try:
            for _ in range(256):  # A tree that keeps forking must not keep us here.
                if self.killed:
                    self._kill_group_of_next_zombie()
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    break
                if pid == self.leader and self.returncode is None:
                    self.returncode = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return self._nobody_else()
        return False

    def terminate(self) -> None:
        """Send SIGTERM, once to each process.

        Later calls reach only new orphans. A process whose parent lives may be its cleanup.
        """
        first = self._terminated is None
        terminated = self._terminated = self._terminated or set()
        for process in self._members():
            if process.identity not in terminated and (first or self._is_orphan(process)):
                terminated.add(process.identity)
                self._send(process, signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        self.killed = True
        if self.returncode is None:  # Unreaped, so its number still names its group.
            _kill_group(self.leader)
        for process in self._members():
            self._send(process, signal.SIGKILL)

    def _members(self) -> list[Process]:
        """Oldest first, so that a shell can't answer a child's death with a new child."""
        found = processes.descendants_of_session_leader(os.getpid())
        return sorted(found, key=lambda process: process.identity)

    def _send(self, process: Process, *signals: int) -> None:
        processes.send(process, *signals)

    def _is_orphan(self, process: Process) -> bool:
        return process.parent == os.getpid()

    def _nobody_else(self) -> bool:
        return True

    def _kill_group_of_next_zombie(self) -> None:
        # A process that forks and exits in a loop outruns any listing, but not this: a
        # signal to a group is atomic with fork, and the zombie keeps the group's number.
        zombie = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if zombie is not None:
            _kill_group(os.getpgid(zombie.si_pid))


class PortableTree(Tree):
    """With no subreaper: the command's group, and what a walk through parents finds."""

    def __init__(self, leader: int) -> None:
        super().__init__(leader)
        self._known: set[tuple[int, int]] = set()
        self._group_alive = True

    def _members(self) -> list[Process]:
        everyone = [process for process in processes.list_with_ps() if not process.zombie]
        # An empty group never comes back, but its number can.
        self._group_alive &= any(process.group == self.leader for process in everyone)
        roots = [
            process
            for process in everyone
            if process.identity in self._known
            or (self._group_alive and process.group == self.leader)
        ]
        found = processes.with_offspring(roots, everyone)
        self._known = {process.identity for process in found}
        return sorted(found, key=lambda process: process.identity)

    def _send(self, process: Process, *signals: int) -> None:
        processes.send_by_pid(process, *signals)

    def _is_orphan(self, process: Process) -> bool:
        return all(process.parent != pid for _, pid in self._known)

    def _nobody_else(self) -> bool:
        if not self._known:
            try:
                os.killpg(self.leader, 0)
            except (ProcessLookupError, PermissionError):
                return True
        return not self._members()

    def kill(self) -> None:
        members = self._members()  # Before their parents die, and the trail with them.
        self.killed = True
        if self._group_alive:
            _kill_group(self.leader)
        for process in members:
            self._send(process, signal.SIGKILL)

    def _kill_group_of_next_zombie(self) -> None:
        pass


def _kill_group(group: int) -> None:
    if group != os.getpid():
        with ignoring(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
