"""Reading the ``store`` argument. No message here quotes it, since it may hold a password."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from .database import Database

_FORMS = "None, a pathlib.Path, 'sqlite:///path', 'postgresql://...' or 'postgres://...'"


def connector(store: object) -> Callable[[], Database]:
    """Check ``store``, and return a blocking function that connects to it."""
    if isinstance(store, os.PathLike):
        return _sqlite(Path(os.fsdecode(store)))
    if not isinstance(store, str):
        raise TypeError(f"store must be {_FORMS}, not {type(store).__name__}")
    scheme, separator, rest = store.strip().partition("://")
    if separator and scheme.lower() in ("postgres", "postgresql"):
        try:
            from .postgres import Postgres
        except ImportError as error:
            raise ImportError(
                "a PostgreSQL store needs psycopg: install trioturns with its postgres extra"
            ) from error
        return lambda: Postgres(f"postgresql://{rest}")
    if scheme.lower() != "sqlite" or not rest.startswith("/"):
        raise ValueError(f"store must be {_FORMS}")
    if rest in ("/", "/:memory:"):
        raise ValueError("a SQLite store needs a file: for a store in memory, pass store=None")
    path = Path(rest[1:])
    if not path.expanduser().parent.is_dir() and Path(rest).parent.is_dir():
        raise ValueError("'sqlite:///path' is relative: an absolute path has four slashes")
    return _sqlite(path)


def _sqlite(path: Path) -> Callable[[], Database]:
    from .sqlite import Sqlite

    path = path.expanduser().absolute()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the store's directory does not exist: create {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"the store must be a file, like {path / 'turns.db'}")
    return lambda: Sqlite(path)
