"""Running a script in bash so that the next script can go on where it left off.

bash gets one more descriptor, a file with no name. It reads the script from there, so that no
limit on arguments applies, and as it exits it appends its directory and its environment.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Final, NamedTuple

from .files import open_nameless
from .keeper import EXTRA_DESCRIPTOR

#: Our own variables begin with this.
_OURS: Final = b"__trioturns"
#: bash sets these anew each time.
_PER_PROCESS: Final = frozenset({b"_", b"SHLVL", b"PWD"})
#: These would change how bash runs our own part: its options, and a function named ``builtin``.
NEVER_PASSED: Final = frozenset({b"SHELLOPTS", b"BASHOPTS", b"BASH_FUNC_builtin%%"})
_MAX_SAVED: Final = 16 << 20

# This is one line, so that bash's messages count lines as the script does. The state is saved
# by a trap, for ``exit`` and ``set -e``, and after the script, which may have replaced the trap.
# Only builtins and the system's own PATH are used, since a script may have exported a function
# of any name. One that is named ``builtin`` saves nothing, but the status is still the script's.
# ``set -x`` shows none of it.
_RUN: Final = (
    b"LC_ALL=C IFS= builtin read -r -d '' __trioturns_script <&FILE; "
    b"__trioturns_save() { builtin trap '' XFSZ; "
    b'[[ -z "${__trioturns_saved-}" ]] && __trioturns_saved=1 && builtin pwd && '
    b"builtin printf '\\0' && builtin command -p env -0 && builtin printf '\\0'; "
    b"} >&FILE; "
    b"builtin trap '{ __trioturns_save || builtin :; } 2>/dev/null' EXIT; "
    b'builtin eval -- "$__trioturns_script"; '
    b"{ __trioturns_status=$?; builtin set +x; __trioturns_save || builtin :; } 2>/dev/null; "
    b'builtin exit "$__trioturns_status"; exit "$__trioturns_status"'
).replace(b"FILE", b"%d" % EXTRA_DESCRIPTOR)
_DELETE_DIRECTORIES: Final = (
    b'builtin command -p rmdir "$@"; builtin set --; '
    b"builtin echo 'bash: the current directory has been deleted: cd to another' >&2; "
)


class Saved(NamedTuple):
    """What a script has left for the next. `None` is what it could not save, as after ``exec``."""

    cwd: bytes | None
    env: dict[bytes, bytes] | None


def find_bash() -> bytes:
    if (found := shutil.which("bash") or shutil.which("bash", path=os.defpath)) is None:
        raise FileNotFoundError(errno.ENOENT, "a shell needs bash on the PATH", "bash")
    return os.fsencode(os.path.abspath(found))


def make_argv(bash: bytes, stand_in: StandIn | None) -> list[bytes]:
    # Some builds read ~/.bashrc even for -c, if they find SSH_CLIENT and no SHLVL.
    start = [bash, b"--norc", b"-c"]
    if stand_in is None:
        return [*start, _RUN, b"bash"]
    return [*start, _DELETE_DIRECTORIES + _RUN, b"bash", *stand_in.folders]


@contextlib.contextmanager
def script_file(script: bytes) -> Iterator[IO[bytes]]:
    """Give the file for bash's extra descriptor."""
    with open_nameless() as file:
        file.write(script + b"\0")
        file.seek(0)
        yield file


def read_saved(file: IO[bytes], script: bytes) -> Saved:
    size = min(os.fstat(file.fileno()).st_size, _MAX_SAVED)
    cwd, whole, rest = os.pread(file.fileno(), size, len(script) + 1).partition(b"\n\0")
    if not whole or not cwd.startswith(b"/"):
        return Saved(None, None)
    if not rest.endswith(b"\0\0"):  # As when the environment is too large to run anything with.
        return Saved(cwd, None)
    pairs = (entry.partition(b"=") for entry in rest[:-2].split(b"\0"))
    env = {name: value for name, _, value in pairs if name not in _PER_PROCESS}
    return Saved(cwd, {name: value for name, value in env.items() if _OURS not in name})


class StandIn:
    """Empty directories in place of a deleted one and its deleted parents.

    bash deletes them before it runs the script, which then finds itself where a real shell would.
    In or below any other directory, its ``rm -rf * ../*`` would hit files that it never meant.
    """

    def __init__(self, deleted: bytes) -> None:
        deleted = top = os.path.normpath(deleted)
        while not os.path.isdir(parent := os.path.dirname(top)):
            top = parent
        try:
            made = tempfile.mkdtemp(b"", b".deleted-", parent)
        except OSError:  # Elsewhere, all the parents need one.
            made, top = tempfile.mkdtemp(b"", b".deleted-"), b"/"
        self._made, self._top = made, top
        #: The innermost is first.
        self.folders = [made]
        for name in filter(None, deleted.removeprefix(top).split(b"/")):
            self.folders.insert(0, os.path.join(self.folders[0], name))
        os.makedirs(self.folders[0], exist_ok=True)

    def real(self, path: bytes) -> bytes:
        """Return what ``path`` stands for, if it leads through here."""
        if not path.startswith(self._made):
            return path
        return os.path.normpath(os.path.join(self._top, b"." + path.removeprefix(self._made)))

    def remove(self) -> None:
        for folder in self.folders:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
