"""Looking at processes from outside, so that the demo need not take the library's word."""

from __future__ import annotations

import contextlib
import pathlib
import subprocess
import sys


def _parents(pids: set[int] | None = None) -> dict[int, int]:
    """Map each live process, or each of these, to its parent."""
    rows = []
    if sys.platform == "linux":
        proc = pathlib.Path("/proc")
        for folder in proc.glob("[0-9]*") if pids is None else (proc / str(pid) for pid in pids):
            with contextlib.suppress(OSError):
                state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                rows.append([folder.name.encode(), parent, state])
    else:
        listing = subprocess.check_output(
            ["/bin/ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="]
        )
        rows = [line.split() for line in listing.splitlines()]
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith(b"Z")}


def command_processes(node: int) -> set[int]:
    """Return the descendants of a node's process, apart from its children, the keepers."""
    parents = _parents()
    layer = {pid for pid, parent in parents.items() if parent == node}
    found: set[int] = set()
    while layer := {pid for pid, parent in parents.items() if parent in layer}:
        found |= layer
    return found


def survivors(pids: set[int]) -> set[int]:
    return pids & _parents(pids).keys()
