"""Putting a node together, and taking it apart in the right order."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, Final

import trio
from trio.lowlevel import enable_ki_protection

from .._core.crashes import without
from .._core.ending import Ending
from .._core.instruments import Instrument
from .._core.money import Budget, Prices, pricer
from .._core.options import check_callable, identifier, seconds
from .._core.services import open_services
from .._core.task import INTERRUPTS
from .._relay.config import Relay
from .._store.memory import MemoryStore
from .._work.pools import keeping_warm
from .closing import Closer
from .ids import TurnIds
from .lanes import Lane, lane_settings, open_gate
from .node import Node
from .requests import Requests
from .runner import Runner

MIN_LEASE: Final = 0.1


@contextlib.asynccontextmanager
@enable_ki_protection
async def open_node(
    *,
    name: str | None = None,
    store: str | os.PathLike[str] | None = None,
    lanes: Mapping[str, int | Lane] | None = None,
    relay: Relay | None = None,
    budget: Budget | None = None,
    prices: Prices | None = None,
    on_end: Callable[[Ending[Any]], object] | None = None,
    lease: float = 30,
    drain: float = 0,
    recover: bool = True,
    instrument: Instrument | None = None,
) -> AsyncIterator[Node]:
    """Open a node, which runs turns until the block ends.

    ``store`` is `None` (memory), a path, ``"sqlite:///path"`` or ``"postgresql://..."``.
    Nodes on one store share keys, shared lanes, budgets and the journal. If one fails to
    renew its ``lease``, another ends its turns as ``lost``, unless that one has ``recover``
    off, as a tool that only looks should.

    ``on_end(ending)``, sync or async, is called for each turn while it still holds its keys.

    However the block ends, the node refuses new top-level turns, gives the others ``drain``
    seconds, stops them as ``shutdown``, and waits until they are really over. No
    cancellation cuts that short. An exception from the block comes out as it is.
    """
    name = f"{socket.gethostname()}-{os.getpid()}" if name is None else identifier("name", name)
    settings = lane_settings(lanes)
    if not isinstance(relay, Relay | None):
        raise TypeError("relay must be a trioturns.Relay(secret=...)")
    if on_end is not None:
        check_callable(on_end)
    if not isinstance(budget, Budget | None):
        raise TypeError("budget must be a trioturns.Budget(...)")
    if budget is not None and store is None:
        raise ValueError("a budget needs a named store, or a restart would reset it: pass store=")
    if isinstance(instrument, type) or not (instrument is None or hasattr(instrument, "turn")):
        raise TypeError("instrument must be an instance, like trioturns.otel.OpenTelemetry()")
    if seconds("lease", lease) < MIN_LEASE:
        raise ValueError(f"lease must be at least {MIN_LEASE} seconds")
    ids = TurnIds(None if relay is None else relay._secret)
    runner = Runner(name, ids, on_end, pricer(prices), budget, instrument)
    closer = Closer(runner, seconds("drain", drain))
    runner.interrupt = closer.interrupt
    sql = None
    if store is not None:
        from .._store.sql import Member, SqlStore

        member = Member(ids.node, name, float(lease), budget)
        sql = runner.shared = SqlStore(store, member, runner, runner.loop, recover=recover)
    runner.store = MemoryStore(runner) if sql is None else sql
    for lane, setting in settings.items():
        runner.admission.gates[lane] = open_gate(
            lane, setting, runner.loop, runner.admission.admit, sql
        )

    await trio.lowlevel.checkpoint()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(runner.bus.close)
        await stack.enter_async_context(keeping_warm())
        services = await stack.enter_async_context(open_services())
        services.start_soon(runner.loop.serve, name="trioturns timers")
        runner.tasks = await stack.enter_async_context(open_services())
        cluster = None
        if relay is not None:
            from .cluster import Cluster  # It loads trio-websocket.

            cluster = Cluster(relay, runner, services)
            stack.push_async_callback(cluster.network.close)
            await cluster.network.start()
        if sql is not None:
            if cluster is not None:
                sql.share_address(cluster.network.advertised, cluster.network.discovered)
            await stack.enter_async_context(sql.joined())
        with _raising_interruptions(closer):
            cause = None
            try:
                with closer.block:
                    yield Node(Requests(runner, cluster, services))
            except BaseException as error:
                cause = error
                raise
            finally:
                await closer.close(cause)
                del cause


@contextlib.contextmanager
def _raising_interruptions(closer: Closer) -> Iterator[None]:
    """Raise a turn's `KeyboardInterrupt` or `SystemExit`, unless the block has its own."""
    try:
        yield
    except BaseException as error:
        if closer.interruption is None or without(error, INTERRUPTS) is not error:
            raise
        raise closer.interruption  # noqa: B904 (the block's exception stays as the context)
    if closer.interruption is not None:
        raise closer.interruption
