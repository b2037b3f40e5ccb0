"""The node's public face. It checks arguments, and leaves the work to its parts."""

from __future__ import annotations

import contextlib
import datetime
import types
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Final, TypeVar, TypeVarTuple, Unpack

import trio
from trio.lowlevel import enable_ki_protection

from .._core.ending import Receipt
from .._core.lifecycle import requested_reason
from .._core.money import Usage
from .._core.options import IfBusy, Options, TurnOptions, count, identifier, seconds
from .._core.region import current_region
from .._core.turn import Turn
from .._store.protocol import Requester, System, TurnInfo
from . import statistics
from .closing import stop_and_wait
from .events import Subscription
from .ids import clean_id
from .intake import Intake
from .lanes import LaneControl
from .requests import Requests, Stop
from .statistics import NodeStatistics
from .watching import Watcher, watch

if TYPE_CHECKING:
    from .cluster import Cluster

T = TypeVar("T")
Row = TypeVar("Row")
Args = TypeVarTuple("Args")

PREPARE_TIMEOUT: Final = 10.0


class RelayControl:
    """The relay of a running node, found in `Node.relay`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @property
    def url(self) -> str | None:
        """The bound address, or `None` if this node does not listen."""
        bound = self._cluster.network.bound
        return None if bound is None else bound.url

    async def wait_connected(self, n: int = 1) -> None:
        """Wait until this node has links to ``n`` other nodes."""
        count("n", n, least=0)
        mesh = self._cluster.mesh
        await mesh.changes.until(lambda: mesh.settled_links() >= n)


class Node:
    """Runs turns, and acts on the turns of other nodes. Get one from `open_node`."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._runner = requests.runner
        self._admission = requests.runner.admission
        self._cluster = requests.cluster
        gates = self._admission.gates
        #: The lanes that `open_node` declared.
        self.lanes: Mapping[str, LaneControl] = types.MappingProxyType(
            {name: LaneControl(gate) for name, gate in gates.items()}
        )

    def __repr__(self) -> str:
        return f"<Node {self.name!r}>"

    @property
    def name(self) -> str:
        """The name that listings and events show for this node."""
        return self._runner.name

    @property
    def relay(self) -> RelayControl:
        """The node's relay. Raises `RuntimeError` if it has none."""
        if self._cluster is None:
            raise RuntimeError("this node has no relay: pass relay=Relay(...) to open_node")
        return RelayControl(self._cluster)

    # Starting

    @enable_ki_protection
    async def start_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> Turn[T]:
        """Register ``fn(*args)`` as a turn, and give it the go-ahead.

        This does not wait in a queue, and returns before the body's first line runs. If it
        raises, whether a `Refused` or `trio.Cancelled`, there is no turn.
        """
        checked = self._admission.check(fn, options)
        await trio.lowlevel.checkpoint()
        return Turn(await self._admission.register(fn, args, checked, go=True))

    @contextlib.asynccontextmanager
    @enable_ki_protection
    async def prepare_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> AsyncIterator[Turn[T]]:
        """`start_turn` in two halves: register on entry, and give the go-ahead on a clean exit.

        In the block the turn has its keys, or its place in their queue, and can be stopped.
        If the block raises, the turn has ended as ``never_started``, and replaced nobody.
        After 10 seconds the block is cancelled, and raises `trio.TooSlowError`.
        """
        checked = self._admission.check(fn, options)
        await trio.lowlevel.checkpoint()
        run = await self._admission.register(fn, args, checked, go=False)
        deadline = trio.current_time() + PREPARE_TIMEOUT
        run.stop_at(deadline)
        try:
            with trio.move_on_at(deadline):
                yield Turn(run)
            if trio.current_time() >= deadline:
                raise trio.TooSlowError(f"a turn must be prepared in {PREPARE_TIMEOUT:g} s")
        except BaseException as cause:
            await stop_and_wait([run], cause)
            raise
        self._admission.go_ahead(run)

    @enable_ki_protection
    async def run_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> T:
        """Start a turn, wait for it, and return `Ending.unwrap`.

        A cancelled caller stops the turn, and waits until it is really over.
        """
        checked = self._admission.check(fn, options)
        await trio.lowlevel.checkpoint_if_cancelled()
        run = await self._admission.register(fn, args, checked, go=True)
        try:
            while run.ending is None:
                await run.changes.next().wait()
        except BaseException as cause:
            await stop_and_wait([run], cause)
            raise
        if run.ending.status != "completed":
            current_region().check()  # The caller's own stop comes before its child's.
        result: T = run.ending.unwrap()
        return result

    def intake(
        self,
        fn: Callable[[Row], Awaitable[T]],
        rows: Iterable[Row] | AsyncIterable[Row],
        *,
        lane: str,
        keys: Callable[[Row], Iterable[str]] | None = None,
        attempts: int = 1,
        **options: Any,
    ) -> AbstractAsyncContextManager[Intake[Row, T]]:
        """Run ``fn(row)`` as a turn for each row, and yield one ``(row, ending)`` for each.

        A row is pulled only when the lane has a free slot, or, while other turns queue for
        the lane, to take one place among them. ``keys`` maps a row to its keys,
        and ``if_busy`` defaults to ``"queue"``. A row that ends as ``failed`` or ``deadline``
        without having committed gets up to ``attempts`` turns, with back-off between them.

        If ``rows`` raises, or a turn is refused for good, that error is raised after the
        rows under way are reported. Leaving the block stops its turns and waits for them.
        """
        count("attempts", attempts, least=1)
        if keys is not None and not callable(keys):
            raise TypeError("keys must be a function from a row to its keys")
        if isinstance(rows, (str, bytes)) or not isinstance(rows, Iterable | AsyncIterable):
            raise TypeError(f"rows must be a sync or async iterable, not {type(rows).__name__}")
        given = {"if_busy": IfBusy.QUEUE, **options, "lane": identifier("lane", lane)}
        checked = self._admission.check(fn, given)
        given["stop_on"] = checked.stop_on

        def options_for(row: Row) -> Options:
            return checked if keys is None else Options(given | {"keys": keys(row)})

        elder = None if checked.detach else self._admission.elder_in(current_region())
        gate = self._admission.gates[lane]
        return Intake(
            self._runner, gate, fn, options_for, attempts, elder, checked.stop_on
        )._feeding(rows)

    # Acting on a turn of any node

    async def stop_turn(
        self,
        turn_id: str,
        *,
        reason: str = "stopped",
        by: Requester = None,
        wait: bool = True,
        force: bool = False,
    ) -> Receipt:
        """Stop a turn on any node, and report what is known of it.

        With ``wait`` this returns when the turn is really over, is abandoned, or is out of
        reach. ``force`` skips the grace. A turn with an owner answers only ``by=`` that
        owner or `SYSTEM`. Cancelling the wait does not take the stop back.
        """
        stop = Stop(clean_id(turn_id), requested_reason(reason), bool(force), _requester(by), wait)
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._requests.stop(stop)

    async def stop_key(
        self,
        key: str,
        *,
        reason: str = "stopped",
        by: Requester = None,
        wait: bool = True,
        force: bool = False,
    ) -> list[Receipt]:
        """`stop_turn` for the key's holder and for all that are queued for it, in that order.

        If a shared store is down, this node's turns are stopped all the same, and then
        `StoreUnavailable` is raised.
        """
        stop = Stop("", requested_reason(reason), bool(force), _requester(by), wait)
        identifier("key", key)
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._requests.stop_key(key, stop)

    def watch(
        self, turn_id: str, *, after: int = 0, by: Requester = None
    ) -> AbstractAsyncContextManager[Watcher]:
        """Read what a turn on any node emits, from the event after ``after``.

        The turn can be replayed until 60 seconds after its end. Entering raises
        `UnknownTurn`, or `EventsMissed` for an ``after`` that it has not reached. A broken
        link is resumed with no gap or repeat, or else raises `Unreachable`. Leaving stops
        nothing.
        """
        checked = clean_id(turn_id), count("after", after, least=0), _requester(by)
        return watch(self._requests, *checked)

    async def send(self, turn_id: str, message: object, *, by: Requester = None) -> bool:
        """Put a JSON value in the `inbox` of a turn on any node, and tell whether it is there.

        It is not if the turn is unknown, out of reach, stopped or over, or its inbox is
        full. If the link breaks before the answer comes, this raises `Unreachable`.
        """
        return await self._requests.send(clean_id(turn_id), message, _requester(by))

    # Looking

    @contextlib.asynccontextmanager
    async def subscribe(self, key: str | None = None) -> AsyncIterator[Subscription]:
        """Read the lifecycle events of every turn, or of a key's, on all nodes in reach."""
        async with contextlib.AsyncExitStack() as stack:
            checked = None if key is None else identifier("key", key)
            events = stack.enter_context(self._runner.bus.subscribe(checked))
            await trio.lowlevel.checkpoint()
            if self._cluster is not None:
                await stack.enter_async_context(self._cluster.following_events())
            yield events

    async def turns(self, *, key: str | None = None, owner: str | None = None) -> list[TurnInfo]:
        """List the live turns, oldest first, of the store's nodes and of those in reach."""
        key = None if key is None else identifier("key", key)
        owner = None if owner is None else identifier("owner", owner)
        await trio.lowlevel.checkpoint()
        store = self._runner.shared
        others = [] if store is None else await store.turns(key, owner)
        if self._cluster is not None:
            listed = {turn.id for turn in others}
            asked = await self._cluster.turns(
                key, owner, but=() if store is None else store.members
            )
            others += [turn for turn in asked if turn.id not in listed]
        return sorted(self._runner.turns(key, owner) + others, key=lambda turn: -turn.age)

    async def usage(
        self, *, owner: str | None = None, since: datetime.datetime | float | None = None
    ) -> Usage:
        """Add up the journal's rows. ``since`` is an aware datetime, or Unix time."""
        owner = None if owner is None else identifier("owner", owner)
        if isinstance(since, datetime.datetime):
            if since.tzinfo is None:
                raise ValueError("since needs a time zone: pass tzinfo=datetime.UTC")
            since = since.timestamp()
        since = None if since is None else seconds("since", since)
        await trio.lowlevel.checkpoint()
        return await self._runner.store.usage(owner, since)

    def statistics(self) -> NodeStatistics:
        """Return this node's counts, lanes and links."""
        if self._cluster is None:
            return statistics.gather(self._runner, ())
        return self._cluster.statistics()

    async def cluster_statistics(self) -> list[NodeStatistics]:
        """Return `statistics` of this node, and then of each node that the relay reaches."""
        await trio.lowlevel.checkpoint()
        others = [] if self._cluster is None else await self._cluster.statistics_of_others()
        return [self.statistics(), *sorted(others, key=lambda found: found.name)]


def _requester(by: Requester) -> Requester:
    if not (by is None or isinstance(by, (str, System))):
        raise TypeError(f"by must be an owner's str or trioturns.SYSTEM, not {type(by).__name__}")
    return by
