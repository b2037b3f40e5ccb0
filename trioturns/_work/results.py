"""What a command gives back, or raises. Its line and output are never in a text or a repr."""

from __future__ import annotations

import contextlib
import contextvars
import subprocess
from collections.abc import Iterator

from .._core.blocks import block_only
from .jobs import Result
from .spec import StrOrPath


class CompletedCommand(subprocess.CompletedProcess[bytes]):
    """A `subprocess.CompletedProcess`, with two more attributes."""

    def __init__(self, args: list[StrOrPath], result: Result) -> None:
        super().__init__(args, result.returncode, result.stdout, result.stderr)
        #: Whether the middle of stdout or stderr was left out, to keep within ``max_output``.
        self.truncated = result.truncated
        #: How many processes the command left behind that had to be ended.
        self.killed = result.leftovers

    def __repr__(self) -> str:
        return f"<CompletedCommand returncode={self.returncode} truncated={self.truncated}>"

    def check_returncode(self) -> None:
        """Raise `subprocess.CalledProcessError` unless the command exited with 0."""
        if self.returncode:
            raise CommandFailed(self.returncode, self.args, self.stdout, self.stderr)


class CommandFailed(subprocess.CalledProcessError):
    """The command line and output are in the attributes, and not in the text."""

    def __str__(self) -> str:
        if self.returncode < 0:
            return f"the command died of signal {-self.returncode}"
        return f"the command exited with status {self.returncode}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(returncode={self.returncode})"


class CommandTimedOut(subprocess.TimeoutExpired):
    """The command line and the output so far are in the attributes, and not in the text."""

    def __str__(self) -> str:
        return f"the command timed out after {self.timeout:g} s"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(timeout={self.timeout:g})"


class LimitExceeded(subprocess.SubprocessError):
    """A command's tree passed ``max_memory`` or ``max_processes``, and was killed."""

    def __init__(
        self, limit: str, value: int, cmd: list[StrOrPath], stdout: bytes, stderr: bytes
    ) -> None:
        super().__init__(limit, value)
        #: ``"max_memory"`` or ``"max_processes"``.
        self.limit = limit
        #: What that limit was set to.
        self.value = value
        self.cmd = cmd
        #: The output so far. For `open_command` it is in the streams instead.
        self.stdout = stdout
        self.stderr = stderr

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.limit, self.value, self.cmd, self.stdout, self.stderr)

    def __str__(self) -> str:
        return f"the command was killed for passing {self.limit}={self.value}"


#: The list of the innermost `cut_commands` block.
CUT: contextvars.ContextVar[list[CompletedCommand] | None] = contextvars.ContextVar(
    "trioturns cut commands", default=None
)


@block_only
@contextlib.contextmanager
def cut_commands() -> Iterator[list[CompletedCommand]]:
    """Collect what commands had printed when a stop or a cancellation cut them.

    Each `run_command` or `Shell.run` that is cut in this block, or in a task or thread that is
    started from it, is added to the list before its exception comes out.
    """
    cut: list[CompletedCommand] = []
    token = CUT.set(cut)
    try:
        yield cut
    finally:
        CUT.reset(token)
