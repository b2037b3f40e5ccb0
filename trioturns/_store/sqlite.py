"""SQLite, for the processes of one machine."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from pathlib import Path

from .database import LOCK_TIMEOUT, Database, Locked, Row, StoreFault

# Closing any descriptor of a file drops all of the process's locks on it, so no thread
# may connect while another is still creating the file.
_creating = threading.Lock()


class Sqlite(Database):
    NOW = "((julianday('now') - 2440587.5) * 86400.0)"
    AMONG = "IN (SELECT value FROM json_each(?))"
    IS = "= {}"
    DROP_CLAIMS = """DELETE FROM trioturns_claims WHERE (name, seq) IN
        (SELECT name, seq FROM $rows(name text, seq bigint) AS gone)"""

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise StoreFault(f"SQLite {sqlite3.sqlite_version} is too old: 3.35 is needed")
        self._flushing: bool | None = None
        try:
            with _creating, contextlib.suppress(FileExistsError):
                # SQLite gives its -wal and -shm files the same mode.
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._connection = sqlite3.connect(
                path, timeout=LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise StoreFault(f"can't open {path}: {getattr(error, 'strerror', error)}") from None
        try:
            self.run("PRAGMA journal_mode = WAL")
        except BaseException:
            self.close()
            raise

    @classmethod
    def _rows(cls, columns: list[list[str]]) -> str:
        # Without its type, a column would not be matched against all of an index.
        fields = (
            f"CAST(json_extract(value, '$[{n}]') AS {kind}) AS {name}"
            for n, (name, kind) in enumerate(columns)
        )
        return f"(SELECT {', '.join(fields)} FROM json_each(?))"  # noqa: S608

    def _execute(self, statement: str, parameters: list[object]) -> list[Row]:
        try:
            return self._connection.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            raise (Locked if busy else StoreFault)(str(error)) from None

    def begin(self, *, flush: bool) -> None:
        # A loss of power ends every node of this store, so claims need not survive it.
        if flush is not self._flushing:
            self.run(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            self._flushing = flush
        self.run("BEGIN IMMEDIATE")

    def begin_schema_change(self) -> None:
        self.begin(flush=True)

    def rollback(self) -> None:
        self._connection.rollback()

    def has_table(self, name: str) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def interrupt(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()
