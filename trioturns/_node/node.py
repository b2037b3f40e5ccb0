"""The node's public face. It checks arguments, and leaves the work to its parts."""

from __future__ import annotations

import contextlib
import types
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Final, TypeVar, TypeVarTuple, Unpack

import trio
from trio.lowlevel import enable_ki_protection

from .._core.ending import Receipt
from .._core.forwarding import entered_on_trio, is_home, on_trio
from .._core.inspection import Inspection
from .._core.lifecycle import RequestedReason, requested_reason
from .._core.loop import Loop
from .._core.money import Usage
from .._core.options import count, identifier, optional_name
from .._core.region import AppCaller, call_directly, current_region
from .._core.run import NodeContext, Run
from .._core.signal import StopSignal
from .._core.story import TurnRecord
from .._core.turn import Turn
from .._core.turn_options import IfBusy, Options, RowOptions, TurnOptions
from .._core.values import encode
from .._core.waiting import checkpoint, checkpoint_if_cancelled
from .._store.protocol import Requester, System, TurnInfo
from .._store.records import EndingCounts, Group, NodeInfo, UsageField
from .._work.asyncio_call import call_in_asyncio
from .._work.shells import Shell
from .._work.spec import StrOrPath
from . import looking, statistics
from .admission import Admission
from .closing import Closer
from .events import EventBus, Subscription
from .following import follow
from .ids import clean_id
from .intake import Feeder, Intake
from .lanes import LaneControl
from .looking import Finder, Moment
from .requests import Requests, Stop
from .statistics import NodeStatistics
from .supervisor import TurnSupervisor
from .watching import Watcher, watch

if TYPE_CHECKING:  # Only a node with a relay loads it.
    from .cluster import Cluster

T = TypeVar("T")
Row = TypeVar("Row")
Args = TypeVarTuple("Args")

PREPARE_TIMEOUT: Final = 10.0


async def _on_node_loop(loop: Loop, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await trio code of a node's, for a caller on either library."""
    is_home(loop)
    return await on_trio(loop, fn, *args)


class RelayControl:
    """The relay of a running node, found in `Node.relay`."""

    def __init__(self, cluster: Cluster, loop: Loop) -> None:
        self._cluster = cluster
        self._loop = loop

    @property
    def url(self) -> str | None:
        """The bound address, or `None` if this node does not listen."""
        bound = self._cluster.network.bound
        return None if bound is None else bound.url

    async def wait_connected(self, n: int = 1) -> None:
        """Wait until this node has links to ``n`` other nodes."""
        count("n", n, least=0)
        mesh = self._cluster.mesh
        await _on_node_loop(self._loop, mesh.changes.until, lambda: mesh.settled_links() >= n)


class Node:
    """Runs turns, and acts on the turns of other nodes. Get one from `open_node`."""

    def __init__(
        self,
        context: NodeContext,
        admission: Admission,
        supervisor: TurnSupervisor,
        requests: Requests,
        bus: EventBus,
        closer: Closer,
        finder: Finder,
    ) -> None:
        self._loop, self._call_app = context.loop, context.call_app
        self._admission, self._supervisor, self._requests = admission, supervisor, requests
        self._bus, self._closer = bus, closer
        self._finder, self._records = finder, requests.store.records
        self._roster, self._cluster = requests.roster, requests.cluster
        #: The lanes that `open_node` declared.
        self.lanes: Mapping[str, LaneControl] = types.MappingProxyType(
            {name: LaneControl(gate, self._loop) for name, gate in supervisor.gates.items()}
        )

    def __repr__(self) -> str:
        return f"<Node {self.name!r}>"

    @property
    def name(self) -> str:
        """The name that listings and events show for this node."""
        return self._roster.name

    @property
    def has_shared_store(self) -> bool:
        """Whether it has a SQLite or PostgreSQL store. If not, its history is only its own."""
        return self._requests.shared is not None

    @property
    def relay(self) -> RelayControl:
        """The node's relay. Raises `RuntimeError` if it has none."""
        if self._cluster is None:
            raise RuntimeError("this node has no relay: pass relay=Relay(...) to open_node")
        return RelayControl(self._cluster, self._loop)

    @property
    def shutdown_signal(self) -> StopSignal:
        """On asyncio, fires when the process gets a SIGTERM or SIGINT that Python code handles."""
        return StopSignal(self._closer.shutdown_signal())

    def start_drain(self) -> None:
        """Count ``drain`` from now, for a server that shuts down but can't yet close the node.

        When that time is up, the node refuses new turns and stops the rest as ``shutdown``.
        """
        self._loop.post(self._closer.start_drain)

    # Starting

    @enable_ki_protection
    async def start_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> Turn[T]:
        """Register ``fn(*args)`` as a turn, and give it the go-ahead.

        This does not wait in a queue, and returns before the body's first line runs. If it
        raises, whether a `Refused` or a cancellation, there is no turn.
        """
        checked = self._admission.check(fn, options)
        await checkpoint()
        return Turn(await self._register(fn, args, checked))

    def _register(
        self, fn: Callable[..., Awaitable[Any]], args: tuple[Any, ...], options: Options
    ) -> Awaitable[Run]:
        if is_home(self._loop):
            return self._admission.register(fn, args, options, go=True)
        return on_trio(self._loop, self._admission.register, fn, args, options, True)

    def prepare_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn[T]]:
        """`start_turn` in two halves: register on entry, and give the go-ahead on a clean exit.

        In the block the turn has its keys, or its place in their queue, and can be stopped.
        If the block raises, the turn has ended as ``never_started``, and replaced nobody.
        After 10 seconds the block is cancelled, and raises `trio.TooSlowError`, or on asyncio
        `TimeoutError`.
        """
        is_home(self._loop)
        return entered_on_trio(self._prepared(fn, args, options), self._loop)

    @contextlib.asynccontextmanager
    @enable_ki_protection
    async def _prepared(
        self, fn: Callable[..., Awaitable[T]], args: tuple[Any, ...], options: TurnOptions
    ) -> AsyncIterator[Turn[T]]:
        checked, ctrl_cs = self._admission.check(fn, options), self._closer.ctrl_cs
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
            await self._closer.stop_and_wait([run], cause, ctrl_cs)
            raise
        self._supervisor.go_ahead(run)

    @enable_ki_protection
    async def run_turn(
        self, fn: Callable[[*Args], Awaitable[T]], *args: *Args, **options: Unpack[TurnOptions]
    ) -> T:
        """Start a turn, wait for it, and return `Ending.unwrap`.

        A cancelled caller stops the turn, and waits until it is really over.
        """
        if not is_home(self._loop):
            return await on_trio(self._loop, lambda: self.run_turn(fn, *args, **options))
        checked, ctrl_cs = self._admission.check(fn, options), self._closer.ctrl_cs
        await checkpoint_if_cancelled()
        run = await self._admission.register(fn, args, checked, go=True)
        parent = run.parent_turn
        try:
            while run.ending is None:
                await run.changes.wait()
        except BaseException as cause:
            await self._closer.stop_and_wait([run], cause, ctrl_cs)
            raise
        finally:
            if parent is not None:
                await parent.back_to_work()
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
        **options: Unpack[RowOptions],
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
        given |= {"stop_on": checked.stop_on, "owner": checked.owner}

        def options_for(row: Row) -> Options:
            return checked if keys is None else Options(given | {"keys": keys(row)})

        call_app: AppCaller
        if trio.lowlevel.in_trio_task():
            call_app = call_directly
        elif is_home(self._loop):
            call_app = self._call_app
        else:
            call_app = call_in_asyncio
        gate = self._supervisor.gates[lane]
        feeder = Feeder(
            self._loop, self._roster, self._admission, gate, fn, checked, options_for, attempts
        )

        @contextlib.asynccontextmanager
        async def feeding() -> AsyncIterator[Intake[Row, T]]:
            async with feeder.feeding(rows, call_app, self._closer):
                yield Intake(self._loop, feeder)

        return entered_on_trio(feeding(), self._loop)

    def shell(
        self,
        key: str,
        *,
        cwd: StrOrPath | None = None,
        env: Mapping[str, str] | None = None,
        idle_timeout: float | None = 1800,
    ) -> Shell:
        """Return the `Shell` of a conversation: the same one for a key, on this node.

        A new one starts with ``cwd`` and ``env``, which are as for `run_command`. It ends, with
        all its processes, at `Shell.aclose`, after ``idle_timeout`` seconds without use, when the
        node closes, or at ``stop_key(key, reason="gone")`` from any node of its store. If a turn
        with an owner makes it, that last needs ``by=`` the owner or `SYSTEM`.
        """
        owner = current_region().root.owner
        return self._loop.call(self._roster.shells.get, key, cwd, env, idle_timeout, owner)

    # Acting on a turn of any node

    async def stop_turn(
        self,
        turn_id: str,
        *,
        reason: RequestedReason = "stopped",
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
        await checkpoint_if_cancelled()
        if is_home(self._loop) and stop.turn_id in self._roster.live:
            return await self._requests.stop(stop)  # At once, which needs no trio task.
        return await on_trio(self._loop, self._requests.stop, stop)

    async def stop_key(
        self,
        key: str,
        *,
        reason: RequestedReason = "stopped",
        by: Requester = None,
        wait: bool = True,
        force: bool = False,
    ) -> list[Receipt]:
        """`stop_turn` for the key's holder and for all that are queued for it, in that order.

        With ``reason="gone"`` the key's `shell` ends too, and its ended turns can't be replayed any
        more. That holds on every node of the store.

        If a shared store is down, this node's turns are stopped all the same, and then
        `StoreUnavailable` is raised.
        """
        stop = Stop("", requested_reason(reason), bool(force), _requester(by), wait)
        identifier("key", key)
        await checkpoint_if_cancelled()
        return await _on_node_loop(self._loop, self._requests.stop_key, key, stop)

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
        if (store := self._requests.shared) and self._requests.may_have_moved(checked[0]):
            return follow(self._loop, self._requests, store, *checked)
        return watch(self._loop, self._requests, *checked)

    async def send(self, turn_id: str, message: object, *, by: Requester = None) -> bool:
        """Put a JSON value in the `inbox` of a turn on any node, and tell whether it is there.

        It is not if the turn is unknown, out of reach, stopped or over, or its inbox is
        full. If the link breaks before the answer comes, this raises `Unreachable`.
        """
        checked = clean_id(turn_id), encode(message), _requester(by)
        return await _on_node_loop(self._loop, self._requests.send, *checked)

    async def answer(
        self, turn_id: str, question: str, value: object, *, by: Requester = None
    ) -> bool:
        """Answer an open question of `ask_user`'s, on any node, with a JSON value.

        Tell whether this is the one answer that counts. It is not if the turn or the question is
        unknown, the question is closed, or ``by`` is not the turn's owner or `SYSTEM`. If this
        raises `StoreUnavailable` or `Unreachable`, the answer may have counted or not.
        """
        checked = clean_id(turn_id), identifier("question", question), encode(value)
        return await _on_node_loop(self._loop, self._requests.answer, *checked, _requester(by))

    # Looking

    def subscribe(self, key: str | None = None) -> AbstractAsyncContextManager[Subscription]:
        """Read the lifecycle events of every turn, or of a key's, on all nodes in reach."""
        is_home(self._loop)
        return entered_on_trio(self._subscribed(key), self._loop)

    @contextlib.asynccontextmanager
    async def _subscribed(self, key: str | None) -> AsyncIterator[Subscription]:
        async with contextlib.AsyncExitStack() as stack:
            checked = optional_name("key", key)
            events = stack.enter_context(self._bus.subscribe(checked))
            await trio.lowlevel.checkpoint()
            if self._cluster is not None:
                await stack.enter_async_context(self._cluster.following_events())
            yield events

    async def turns(self, *, key: str | None = None, owner: str | None = None) -> list[TurnInfo]:
        """List the live turns, oldest first, of the store's nodes and of those in reach."""
        checked = optional_name("key", key), optional_name("owner", owner)
        return await self._look(self._finder.turns, *checked)

    async def inspect(self, turn_id: str, *, by: Requester = None) -> Inspection:
        """Look into a turn on any node: what it waits on, and where in its code it is.

        It also works on a turn in the history. A turn with an owner answers only ``by=`` that
        owner or `SYSTEM`. Raises `UnknownTurn`, or `Unreachable` if only its node could tell.
        """
        return await self._look(self._finder.inspect, clean_id(turn_id), _requester(by))

    async def history(
        self,
        *,
        status: str | Iterable[str] | None = None,
        owner: str | None = None,
        key: str | None = None,
        parent: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int = 100,
    ) -> list[TurnRecord]:
        """List the store's ended turns, the last to end first.

        ``since`` and ``until`` are aware datetimes, UTC dates or Unix time, and bound ``ended_at``.
        ``until`` is left out, so the next page is ``until=page[-1].ended_at``.
        """
        search = looking.search(status, owner, key, parent, looking.period(since, until), limit)
        return await self._look(self._records.history, search)

    async def count_endings(
        self, *, since: Moment | None = None, until: Moment | None = None, step: int = 3600
    ) -> EndingCounts:
        """Count the history's turns by status, for each ``step`` seconds in which any ended.

        A step is whole minutes. Each is counted whole, and is named by its start in Unix time.
        """
        period = looking.whole_steps(looking.period(since, until), step)
        return await self._look(self._records.count_endings, period, step)

    async def complete_id(self, prefix: str, *, limit: int = 10) -> list[str]:
        """List some ids of turns, live or ended, that start with ``prefix``."""
        checked = clean_id(prefix), count("limit", limit, least=1)
        return await self._look(self._finder.ids_from, *checked)

    async def usage(
        self, *, owner: str | None = None, since: Moment | None = None, until: Moment | None = None
    ) -> Usage:
        """Add up the journal's rows. The times are as for `history`, and bound a call's start."""
        groups = await self.usage_by(owner=owner, since=since, until=until)
        return groups.get(()) or Usage.from_parts({})

    async def usage_by(
        self,
        *fields: UsageField,
        owner: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> dict[Group, Usage]:
        """`usage` for each group of calls, named by a tuple with a value for each field.

        A ``"day"`` is a `datetime.date` in UTC, and the ``"owner"`` of some calls is `None`.
        """
        checked = looking.usage_fields(fields), optional_name("owner", owner)
        return await self._look(self._records.usage_by, *checked, looking.period(since, until))

    async def nodes(self) -> list[NodeInfo]:
        """List the nodes that are on the store, by name. This needs no relay."""
        return await self._look(self._records.nodes)

    async def _look(self, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        await checkpoint()
        return await _on_node_loop(self._loop, fn, *args)

    def statistics(self) -> NodeStatistics:
        """Return this node's counts, lanes and links."""
        if self._cluster is None:
            return self._loop.call(statistics.gather, self._roster, self._supervisor.gates, ())
        return self._loop.call(self._cluster.statistics)

    async def cluster_statistics(self) -> list[NodeStatistics]:
        """Return `statistics` of this node, and then of each node that the relay reaches."""
        await checkpoint()
        others = []
        if self._cluster is not None:
            others = await _on_node_loop(self._loop, self._cluster.statistics_of_others)
        return [self.statistics(), *sorted(others, key=lambda found: found.name)]


def _requester(by: Requester) -> Requester:
    if not (by is None or isinstance(by, (str, System))):
        raise TypeError(f"by must be an owner's str or trioturns.SYSTEM, not {type(by).__name__}")
    return by
