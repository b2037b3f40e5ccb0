"""PostgreSQL, through psycopg.

Connecting, schema changes and reports block, in a thread. Transactions don't: the event loop
drives libpq itself, since psycopg's async API does not run on trio, and a thread would starve
beside a busy loop.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import re
import socket
from collections.abc import Iterator, Mapping
from typing import ClassVar, Final

import psycopg
import psycopg.conninfo
import psycopg.errors
import psycopg.rows
import trio
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from . import procedure
from .database import (
    Answers,
    Database,
    Failed,
    Locked,
    OutOfStep,
    Pipe,
    Rejected,
    Row,
    StoreFault,
    Transaction,
)

#: How many transactions may be on their way to a server at once.
DEPTH: Final = 8

_DEFAULTS: Final = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
}
#: The options in SQLAlchemy's URLs that only tune a driver.
_DRIVER_OPTIONS: Final = re.compile(
    "(prepared_)?statement_cache_size|prepare_threshold|async_fallback|command_timeout"
    "|max_cached_statement_lifetime|max_cacheable_statement_size"
)
_BEGIN_SCHEMA_CHANGE: Final = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = 2000; SET LOCAL statement_timeout = 0;
    SET LOCAL idle_in_transaction_session_timeout = 5000;
    SELECT pg_advisory_xact_lock({int.from_bytes(b"trioturn")})"""

#: libpq quotes parts of the URL in its messages, so only these phrases are passed on.
_SAFE_PHRASES: Final = re.compile(
    "password authentication failed|no password supplied|(role |database )?does not exist"
    "|connection refused|does not support SSL"
    "|timeout expired|permission denied|too many (clients|connections)|no space left"
    "|(resolve|translate) host|no pg_hba.conf entry|is (starting up|shutting down)|read-only"
    "|closed the connection|terminating connection|certificate|must be owner",
    re.IGNORECASE,
)


def without_driver_options(address: str) -> str:
    """Turn the part of a SQLAlchemy URL after its ``://`` into what libpq reads."""
    address, _, query = address.partition("?")
    options = []
    for name, _, value in (option.partition("=") for option in query.split("&") if option):
        if not _DRIVER_OPTIONS.fullmatch(name):
            options.append(f"{'sslmode' if name == 'ssl' else name}={value}")  # asyncpg's name.
    return f"{address}?{'&'.join(options)}" if options else address


def _fault(code: str | None, name: str, message: str, *, our_value: bool = True) -> StoreFault:
    """Sort an error by its SQLSTATE. ``name`` is that of psycopg's class for it."""
    if code == procedure.OUT_OF_STEP:
        return OutOfStep("it has lost this node's last write")
    if code in ("55P03", "40P01"):  # A lock's timeout, and a deadlock.
        return Locked(name)
    # Text that the encoding lacks, or that is too long for an index. Our numbers are all checked,
    # so any other error about data is from an application's trigger, which can be mended.
    if our_value and code in ("22P05", "22021", "54000"):
        return Rejected(name)
    if code == "08P01":  # PgBouncer gives its own errors the code of a ProtocolViolation.
        name = "the connection was ended, perhaps by a pooler that can't reach the server"
    phrase = _SAFE_PHRASES.search(re.sub(r' "[^"]*"', "", message))
    # A broken link, a cancel and a lack of memory can also come after the procedure's commit.
    # So can a fatal error of any class, but `_Pipeline` sees that as a connection that broke.
    in_doubt = not code or code.startswith(("08", "57", "53200"))
    return (StoreFault if in_doubt else Failed)(f"{name} ({phrase[0].lower()})" if phrase else name)


@contextlib.contextmanager
def _as_faults() -> Iterator[None]:
    try:
        yield
        return
    except psycopg.Error as error:
        fault = _fault(error.sqlstate, type(error).__name__, str(error))
    raise fault  # With no context: that quotes the URL.


class Postgres(Database):
    """A connection to a server, or to a pooler. It sets nothing that outlasts a transaction."""

    NAME = "postgres"
    MACROS: ClassVar[Mapping[str, str]] = {
        "now": "date_part('epoch', clock_timestamp())",
        "floor": "floor({})::bigint",
        # A plain equality lets the planner read a whole index for each row, if its statistics
        # were taken while the table was empty.
        "is": "= ANY (ARRAY[{}])",
        "in": "= ANY (ARRAY({}))",
        "row_id": "ctid",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
        "me": "_me",
        "rows": "(SELECT {}, ordinality AS place FROM jsonb_array_elements(_rows) WITH ORDINALITY)",
        "field": "(value->>{})::{}",
        "given": "(_rows->0->>{})::{}",
    }

    def __init__(self, url: str) -> None:
        try:
            settings = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            raise StoreFault(
                "the URL is malformed, or has an unknown option: percent-encode special characters"
            ) from None
        with _as_faults():
            conninfo = psycopg.conninfo.make_conninfo("", **settings | {"client_encoding": "UTF8"})
            self._connection = psycopg.connect(conninfo, autocommit=True, prepare_threshold=None)
        # libpq closes its own descriptor when it likes, which nobody may do to one in use.
        self._socket = socket.socket(fileno=socket.dup(self._connection.fileno()))
        self._cursor = psycopg.RawCursor(self._connection, row_factory=psycopg.rows.dict_row)

    def run(self, statement: str, *parameters: object) -> list[Row]:
        numbers = itertools.count(1)
        text = re.sub(r"\?", lambda _: f"${next(numbers)}", self.translate(statement))
        with _as_faults():  # In text, `extra_float_digits` may round the time that a page ends at.
            cursor = self._cursor.execute(text.encode(), parameters or None, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

    def run_script(self, script: str) -> None:
        with _as_faults():
            self._cursor.execute(self.translate(script).encode())

    def has_table(self, name: str) -> bool:
        # Unlike to_regclass, this sees a table that was made while we waited for a lock.
        tables = """SELECT 1 FROM pg_tables
            WHERE tablename = ? AND schemaname = ANY (current_schemas(false))"""
        return bool(self.run(tables, name))

    def begin_schema_change(self) -> None:
        self.run_script(_BEGIN_SCHEMA_CHANGE)

    def exclude_writers(self) -> None:
        self.run("LOCK TABLE trioturns_meta")  # Every write of every format begins with it.

    def open_pipe(self, listen_as: str | None) -> Pipe:
        name = _procedure().name
        [found] = self.run("SELECT pg_backend_pid() AS pid, to_regproc(?) AS procedure", name)
        if found["procedure"] is None:
            self.run_script(f"{_BEGIN_SCHEMA_CHANGE}; {_procedure().definition}; COMMIT")
        # A pooler makes up the process id that it gives its clients. Through one, LISTEN would
        # stay on a shared connection, and old ones can give that away in mid-pipeline.
        direct = found["pid"] == self._connection.info.backend_pid
        listens = direct and listen_as is not None
        if direct:  # A pooler would pass even the name on to its other clients.
            self.run_script(
                "SELECT set_config('application_name', 'trioturns', false) "
                "WHERE current_setting('application_name') = '';"
                + (f"LISTEN trioturns_{listen_as}" if listens else "")
            )
        pipe = _Pipeline(self._connection.pgconn, self._socket, DEPTH if direct else 1, listens)
        self._connection.add_notice_handler(pipe.hear_notice)
        return pipe

    def interrupt(self) -> None:
        # A server that hangs would not hear a cancel. Our goodbye can still be written.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


@functools.cache
def _procedure() -> procedure.Procedure:
    return procedure.Procedure(Postgres)


class _Pipeline:
    """Sends each transaction as one call of the procedure, in libpq's pipeline mode."""

    # The server's table of locks is shared with the application. By default it has room for 64
    # for each connection, of which a node has two.
    max_locks: float = 128

    def __init__(self, libpq: PGconn, sock: socket.socket, depth: int, listens: bool) -> None:
        self.depth = depth
        self.listens = listens
        self._libpq = libpq
        self._socket = sock
        self._call = f"CALL {_procedure().name}($1)".encode()
        #: The result of the oldest call. It counts once the server says that the call is over.
        self._result: PGresult | None = None
        self._unanswered = 0
        self._unreplicated = False
        with _as_faults():
            libpq.nonblocking = 1
            libpq.enter_pipeline_mode()

    def hear_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        """Note a commit that has stopped waiting for its synchronous standby.

        A ``statement_timeout`` does that to a commit in a procedure. The call then succeeds, with
        a warning that has no code of its own, although a failover would undo it.
        """
        self._unreplicated |= notice.source_function == "SyncRepWaitForLSN"

    def send(self, transaction: Transaction) -> None:
        # The server rejects a lone surrogate, and so it fails as any other bad value does.
        argument = _procedure().argument(transaction).encode(errors="surrogatepass")
        with _as_faults():
            self._libpq.send_query_params(self._call, [argument])
            self._libpq.pipeline_sync()
        self._unanswered += 1

    async def receive(self) -> Answers | None:
        while True:
            with _as_faults():
                unsent = self._libpq.flush()
                self._libpq.consume_input()
                result = self._next_result()
            if self._unreplicated:
                raise StoreFault("its synchronous standby does not answer")
            if result is not None:
                return _answers(result)
            # Through a pooler come the notifications of its other clients.
            if list(iter(self._libpq.notifies, None)) and self.listens:
                return None
            if unsent:
                with trio.move_on_after(0.01):  # The server may be waiting for us to read.
                    await trio.lowlevel.wait_writable(self._socket)
            elif self._unanswered and self._libpq.ssl_in_use:
                with trio.move_on_after(0.05):  # OpenSSL may hold the end of a large answer.
                    await trio.lowlevel.wait_readable(self._socket)
            else:
                await trio.lowlevel.wait_readable(self._socket)

    def _next_result(self) -> PGresult | None:
        """For each call libpq gives its result, `None`, and then the mark of its end."""
        while self._unanswered and not self._libpq.is_busy():
            if (result := self._libpq.get_result()) is None:
                if self._libpq.status != psycopg.pq.ConnStatus.OK:
                    raise StoreFault("the connection broke")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                self._unanswered -= 1
                result, self._result = self._result, None
                return result
            else:
                self._result = result
        return None


def _answers(result: PGresult) -> Answers:
    if result.status == ExecStatus.TUPLES_OK:
        answers: Answers = json.loads(result.get_value(0, 0) or b"")
        return answers
    code = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    try:
        name = psycopg.errors.lookup(code).__name__
    except KeyError:
        name = "DatabaseError"
    # A trigger can raise the same codes as a bad value of ours. But ours fails before the
    # procedure begins, or else in an index of one of our tables.
    stack = result.error_field(DiagnosticField.CONTEXT) or b""
    table = result.error_field(DiagnosticField.TABLE_NAME) or b""
    our_value = _procedure().name.encode() not in stack or table in _procedure().tables
    raise _fault(code, name, result.get_error_message(), our_value=our_value)
