"""Reading the ``store`` argument. No message here quotes it, since it may hold a password."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import attrs

from .database import Database
from .sqlite import Sqlite
from .thread import StoreThread

_FORMS = "None, a pathlib.Path, 'sqlite:///path', 'postgresql://...' or 'postgres://...'"


@attrs.frozen(repr=False)
class Location:
    """Where a store is."""

    #: Connects. It blocks, and is called in the thread that it is given.
    connect: Callable[[StoreThread], Database]
    #: It is across a network, where a connection can fall silent for good.
    remote: bool


def locate(store: object, *, read_only: bool) -> Location:
    """Check the ``store`` of `open_node`."""
    if isinstance(store, os.PathLike):
        return _sqlite(Path(os.fsdecode(store)), read_only)
    if not isinstance(store, str):
        raise TypeError(f"store must be {_FORMS}, not {type(store).__name__}")
    scheme, separator, rest = store.strip().partition("://")
    scheme, _, driver = scheme.lower().partition("+")  # As in SQLAlchemy's URLs.
    if separator and scheme in ("postgres", "postgresql"):
        try:
            from .postgres import Postgres, without_driver_options
        except ImportError as error:
            raise ImportError(
                "a PostgreSQL store needs psycopg: install trioturns with its postgres extra"
            ) from error
        address, mark, query = (without_driver_options(rest) if driver else rest).partition("?")
        url = f"postgresql://{address.rstrip('/')}{mark}{query}"
        return Location(lambda _: Postgres(url), remote=True)
    if scheme != "sqlite" or not rest.startswith("/"):
        raise ValueError(f"store must be {_FORMS}")
    if rest in ("/", "/:memory:"):
        raise ValueError("a SQLite store needs a file: for a store in memory, pass store=None")
    if "?" in rest:  # It would become part of the file's name.
        raise ValueError("a SQLite store takes no options: leave out the '?' and what follows it")
    path = Path(rest[1:])
    if not path.expanduser().parent.is_dir() and Path(rest).parent.is_dir():
        raise ValueError("'sqlite:///path' is relative: an absolute path has four slashes")
    return _sqlite(path, read_only)


def _sqlite(path: Path, read_only: bool) -> Location:
    path = path.expanduser().absolute()
    if read_only and not path.exists():
        raise FileNotFoundError(f"there is no store at {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the store's directory does not exist: create {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"the store must be a file, like {path / 'turns.db'}")
    return Location(lambda thread: Sqlite(path, thread, read_only=read_only), remote=False)
