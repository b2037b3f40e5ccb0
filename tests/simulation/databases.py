"""The way from a simulated node to a real database, on the virtual clock.

Each connection has a server task, which is on no machine. So it goes on while its node is paused,
and still runs what was sent before the connection broke.

On SQLite it runs each transaction in one go. On PostgreSQL it stands in for the store's
procedure: it takes the real locks and runs the real statements, but sleeps between them. So the
transactions of different nodes interleave as the seed decides, and a lock that is missing shows.
"""

import collections
import contextlib
import contextvars
import logging
import math
import re
import sqlite3
from unittest import mock

import trio

from trioturns._store import procedure
from trioturns._store.database import (
    Locked,
    OutOfStep,
    RolledBack,
    StoreFault,
    returns_rows,
    to_json,
)
from trioturns._store.postgres import DEPTH, Postgres
from trioturns._store.sqlite import Sqlite
from trioturns._store.thread import StoreThread

from .world import MACHINE, SLOW, unix_time


class Macros(dict):
    def __getitem__(self, name):
        return f"{unix_time()!r}::float8" if name == "now" else super().__getitem__(name)


class StoreCall:
    """A blocking call, which is made at once. Only its result takes time."""

    def __init__(self, fn):
        self._result = None
        try:
            self._result = fn()
        except StoreFault as fault:
            self._result = fault

    async def result(self):
        await trio.sleep(MACHINE.get().store_delay)
        if isinstance(self._result, StoreFault):
            raise self._result
        return self._result


class Pipe:
    listens, max_locks = False, 6

    def __init__(self, databases, database):
        self.depth = DEPTH if databases.pipelined else 1
        self._random, self._database, self._machine = databases.random, database, MACHINE.get()
        self._requests, incoming = trio.open_memory_channel(math.inf)
        self._answers, self._answered = collections.deque(), trio.Event()
        self._closed = False
        close, database.close, database.interrupt = database.close, self._close, lambda: None
        databases.cleanup.callback(close)
        contextvars.Context().run(databases.nursery.start_soon, self._serve, incoming, close)

    def _close(self):
        self._closed = True
        self._requests.close()

    def _arrival(self):
        if self._machine.store_delay > SLOW:
            self._machine.felt.add("a slow statement")
        return trio.current_time() + self._random.uniform(0, self._machine.store_delay)

    def send(self, transaction):
        refuse_if_down()
        self._requests.send_nowait((self._arrival(), transaction))

    async def receive(self):
        while not self._answers:
            self._answered = trio.Event()
            await self._answered.wait()
        await trio.sleep_until(self._answers[0][0])
        if isinstance(answer := self._answers.popleft()[1], StoreFault):
            raise answer
        return answer

    async def _serve(self, incoming, close):
        async for arrival, transaction in incoming:
            await trio.sleep_until(arrival)
            if self._closed and transaction.writes:
                self._machine.felt.add("a write that came late")
            try:
                answer = await self._answer(transaction)
            except StoreFault as fault:
                answer = fault
            self._answers.append((self._arrival(), answer))
            self._answered.set()
        close()

    async def _answer(self, transaction):
        machine = self._machine
        if transaction.writes and self._random.random() < machine.lock_timeouts:
            machine.felt.add("a lock's timeout")
            raise Locked("it is locked")
        try:
            if isinstance(self._database, Sqlite):
                transaction.durable = False
                answers = self._database.transact(transaction)
            else:
                answers = await self._interleave(transaction)
        except OutOfStep:
            machine.felt.add("a write that was out of step")
            raise
        except StoreFault as fault:
            if not isinstance(fault, Locked):
                logging.getLogger("trioturns").error("a statement failed: %s", fault)
            raise
        if transaction.writes and self._random.random() < machine.lost_answers:
            machine.felt.add("a lost answer")
            raise StoreFault("the connection broke")
        return answers

    async def _interleave(self, transaction):
        run = self._database.run
        run("BEGIN")
        run("SET LOCAL lock_timeout = 1")
        try:
            for number in sorted(map(procedure.lock_number, transaction.locks)):
                lock = f"SELECT pg_try_advisory_xact_lock({procedure.LOCK_SPACE}, {number}) AS got"
                while transaction.writes and not run(lock)[0]["got"]:
                    await trio.sleep(0.005)
            answers = [
                await self._take(*operation, transaction) for operation in transaction.operations
            ]
        except RolledBack:
            run("ROLLBACK")
            raise
        run("COMMIT")
        return answers

    async def _take(self, operation, rows, transaction):
        answer = []
        for number, statement in enumerate(operation.on_postgres):
            if transaction.writes:
                await trio.sleep(self._random.uniform(0, 0.01))
            found = self._run(statement, operation.columns, rows, transaction.node)
            answer = found if returns_rows(statement) else answer
            if number == 0 and not found:
                if operation.required:
                    raise OutOfStep("it is out of step")
                if operation.guarded:
                    break
        return answer

    def _run(self, statement, columns, rows, node):
        """Run a statement as the procedure does, and return its rows, or one for each change."""
        text = Postgres.translate(statement, columns)
        text = re.sub(r"\b_(rows|me)\b", r"(SELECT \1_ FROM arguments)", text)
        text += "" if returns_rows(statement) else " RETURNING 1"
        try:
            [found] = self._database.run(
                f"WITH arguments AS (SELECT ?::jsonb AS rows_, ?::text AS me_), answer AS ({text}) "
                "SELECT jsonb_agg(answer) AS rows FROM answer",
                *(to_json(rows), node),
            )
        except Locked:
            if "trioturns_nodes" not in statement:  # The one table that has no lock of ours.
                logging.getLogger("trioturns").error("no lock covers a row of: %s", statement)
            raise
        return found["rows"] or []


def refuse_if_down():
    if (machine := MACHINE.get()) is not None and machine.store_down:
        machine.felt.add("a refused statement")
        raise StoreFault("the database is down")


class Databases:
    #: Where the server tasks run.
    nursery = None

    def __init__(self, random, pipelined):
        self.random, self.pipelined = random, pipelined
        self.cleanup = contextlib.ExitStack()
        self._one_standby = trio.Lock()

    @contextlib.asynccontextmanager
    async def lagging_standby(self, path):
        """Take back all that is written to a SQLite file in the block. No connection breaks.

        Fences and the ids of news go on rising, as they do on a new PostgreSQL server.
        """
        async with self._one_standby:
            await trio.sleep(0.1)  # So that the first node has made the tables.
            with (
                contextlib.closing(sqlite3.connect(path)) as primary,
                contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as standby,
            ):
                primary.backup(standby)
                yield
                for table, column in (("trioturns_meta", "counter"), ("sqlite_sequence", "seq")):
                    last = primary.execute(f"SELECT max({column}) FROM {table}").fetchone()
                    standby.execute(f"UPDATE {table} SET {column} = ?", last)
                standby.backup(primary)

    @contextlib.contextmanager
    def installed(self):
        def connect(*args, **options):
            connection = real_connect(*args, **options)
            connection.create_function("julianday", 1, lambda _: unix_time() / 86400 + 2440587.5)
            return connection

        def unless_down(run):
            return lambda *args: refuse_if_down() or run(*args)

        def open_pipe(database, listen_as):
            refuse_if_down()
            return Pipe(self, database)

        real_connect = sqlite3.connect
        replacements = [
            (sqlite3, "connect", connect),
            (Postgres, "MACROS", Macros(Postgres.MACROS)),
            (StoreThread, "submit", lambda _, fn: StoreCall(fn)),
            *((kind, "run", unless_down(kind.run)) for kind in (Sqlite, Postgres)),
            *((kind, "open_pipe", open_pipe) for kind in (Sqlite, Postgres)),
        ]
        with self.cleanup:
            for replacement in replacements:
                self.cleanup.enter_context(mock.patch.object(*replacement))
            yield
