"""What differs between SQLite and PostgreSQL. All of this blocks, and runs in a thread."""

from __future__ import annotations

import abc
import functools
import json
import re
from collections.abc import Iterable
from typing import Any, ClassVar, Final

#: How long one attempt waits for another node's transaction.
LOCK_TIMEOUT: Final = 0.25

Row = tuple[Any, ...]

to_json: Final = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class StoreFault(Exception):
    """The database failed. The text is safe to show: it has no address and no password."""


class Locked(StoreFault):
    """Another transaction held the lock. Nothing was written."""


class Database(abc.ABC):
    """One connection. Statements are written once, with ``?`` and four macros.

    ``$now`` is the database's clock, in Unix time. ``$among`` tests a text column against a
    list. ``$rows(name type, ...)`` is a table made from a list of tuples. Each list is one
    parameter, so a whole batch costs one statement, prepared once. ``$is(value)`` is the
    equality of a join, in which the column before it must be looked up in its index.
    """

    NOW: ClassVar[str]
    AMONG: ClassVar[str]
    IS: ClassVar[str]
    #: Deletes claims, given a list of names and sequence numbers.
    DROP_CLAIMS: ClassVar[str]
    #: Set when another node has asked this one to look at the store.
    poked = False

    def run(self, statement: str, *parameters: object) -> list[Row]:
        values = [to_json(value) if type(value) is list else value for value in parameters]
        return self._execute(self._translate(statement), values)

    @classmethod
    @functools.cache
    def _translate(cls, statement: str) -> str:
        def rows(match: re.Match[str]) -> str:
            return cls._rows([column.split(None, 1) for column in match[1].split(",")])

        statement = re.sub(r"\$rows\(([^)]*)\)", rows, statement)
        statement = re.sub(r"\$is\(([^)]*)\)", lambda match: cls.IS.format(match[1]), statement)
        return cls._finish(statement.replace("$now", cls.NOW).replace("$among", cls.AMONG))

    @classmethod
    def _finish(cls, statement: str) -> str:
        return statement

    @classmethod
    @abc.abstractmethod
    def _rows(cls, columns: list[list[str]]) -> str: ...

    @abc.abstractmethod
    def _execute(self, statement: str, parameters: list[object]) -> list[Row]: ...

    @abc.abstractmethod
    def begin(self, *, flush: bool) -> None:
        """Begin a write. With ``flush``, its commit must survive a loss of power."""

    @abc.abstractmethod
    def begin_schema_change(self) -> None:
        """Begin a write that excludes others although no table exists yet."""

    @abc.abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def commit(self) -> None:
        self.run("COMMIT")

    def rollback(self) -> None:
        self.run("ROLLBACK")

    def listen(self, node: str) -> int | None:
        """Return a descriptor that turns readable when `poke` names ``node``, if that works."""
        return None

    def poke(self, nodes: Iterable[str]) -> None:  # noqa: B027
        """When this transaction commits, have these nodes look at the store."""

    def interrupt(self) -> None:  # noqa: B027
        """From another thread, make the statement under way fail."""
