"""What to run, checked and resolved where the call is made."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Final, TypeAlias

import attrs

StrOrPath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_PASSED_ON: Final = frozenset({b"PATH", b"HOME", b"USER", b"LANG", b"TZ", b"TMPDIR"})


def default_environment() -> dict[str, str]:
    """Return what a command gets with ``env=None``: no secret of the application's.

    That is PATH, HOME, USER, LANG, LC_*, TZ and TMPDIR.
    """
    return {os.fsdecode(name): os.fsdecode(value) for name, value in _default_bytes().items()}


def _default_bytes() -> dict[bytes, bytes]:
    require_posix()
    environ = os.environb
    return {name: environ[name] for name in environ if name in _PASSED_ON or name[:3] == b"LC_"}


def require_posix() -> None:
    if sys.platform == "win32":
        raise NotImplementedError(
            "trioturns can't contain a process tree on Windows: run it under WSL or in a "
            "Linux container"
        )


@attrs.frozen(repr=False)
class Spec:
    args: list[StrOrPath]
    argv: list[bytes]
    env: dict[bytes, bytes]
    cwd: bytes
    given_cwd: StrOrPath | None


def make_spec(
    argv: Sequence[StrOrPath], cwd: StrOrPath | None, env: Mapping[str, str] | None
) -> Spec:
    require_posix()
    if isinstance(argv, (str, bytes, os.PathLike)):
        raise TypeError(
            "argv must be a list, as in ['ls', '-l']. No shell is used unless you name one: "
            "['sh', '-c', script]"
        )
    args = list(argv)
    encoded = [os.fsencode(arg) for arg in args]
    if not encoded or not encoded[0]:
        raise ValueError("argv must begin with the program to run")
    if env is None:
        variables = _default_bytes()
    else:
        variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        if any(not name or b"=" in name for name in variables):
            raise ValueError("an environment variable's name must not be empty or hold '='")
    folder = os.getcwdb() if cwd is None else os.fsencode(cwd)
    if not os.path.isabs(folder):
        folder = os.path.join(os.getcwdb(), folder)
    if b"\0" in b"".join((*encoded, *variables, *variables.values(), folder)):
        raise ValueError("argv, env and cwd must not hold a NUL character")
    return Spec(args, encoded, variables, folder, cwd)
