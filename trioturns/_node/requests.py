"""Getting a stop, a message or an answer to a turn on any node, and reporting what is known."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from typing import TYPE_CHECKING, Any, Final

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .._core.attempts import is_resumable
from .._core.ending import Receipt, ReceiptState
from .._core.forwarding import on_trio
from .._core.hook import waits_for_caller
from .._core.lifecycle import Reason, State, Status
from .._core.loop import Loop
from .._core.refusals import StoreUnavailable
from .._core.run import Run
from .._core.values import decode
from .._core.waiting import checkpoint
from .._store.protocol import SYSTEM, Requester, SharedStore, Store, Whereabouts, may_act
from . import own_turns
from .desk import Desk
from .ids import TurnIds, node_of
from .roster import Roster

if TYPE_CHECKING:  # Only a node with a relay loads it.
    from .cluster import Cluster

#: How long another node gets to come into reach and confirm a request.
PATIENCE: Final = 1.5
#: How long the relay gets before a stop is also put in the store.
HEAD_START: Final = 0.2
#: How long a message that is on its way waits for its answer.
ANSWER_TIMEOUT: Final = 10.0


class Unreachable(ConnectionError):
    """The turn's node can't be reached, so the outcome is not known."""


@attrs.frozen
class Stop:
    """The arguments of `Node.stop_turn`, checked."""

    turn_id: str
    reason: Reason
    force: bool
    by: Requester
    wait: bool

    def receipt(self, state: ReceiptState) -> Receipt:
        return Receipt(self.turn_id, state)

    def ended(self, found: Whereabouts) -> Receipt:
        return Receipt(self.turn_id, ReceiptState.ENDED, found.status, found.left)

    def request(self) -> dict[str, Any]:
        how = {"reason": self.reason, "force": self.force, "wait": self.wait}
        return {"type": "stop", "turn": self.turn_id, **how}

    def settled_by(self, receipt: Receipt) -> bool:
        return receipt.state is not ReceiptState.STOPPING or not self.wait


@attrs.frozen
class Requests:
    """A stop tries the quickest way first: this node, then the relay, then the store.

    The relay alone is fast but forgets. So if it has not settled a stop within `HEAD_START`, the
    stop is also stored, where the turn's node finds it even if every link is down.
    """

    roster: Roster
    ids: TurnIds
    store: Store
    #: The same store, if other nodes can see it.
    shared: SharedStore | None
    cluster: Cluster | None
    _tasks: trio.Nursery
    _desk: Desk
    _loop: Loop

    async def last_word_on(self, turn_id: str) -> Receipt | None:
        """Ask a node that is thought dead whether its turn has in fact ended, and how."""
        if (node := self.other_node(turn_id)) is None:
            return self.roster.late_receipt(turn_id, SYSTEM)
        request = {"type": "status", "turn": turn_id}
        if self.cluster is None or (exchange := self.cluster.exchanges.ask(node, request)) is None:
            return None
        with exchange:
            reply = await exchange.reply("receipt", within=HEAD_START)
        return None if reply is None else _receipt_from(turn_id, reply)

    def on_another_store(self, node: str) -> bool:
        """Tell whether only the relay knows this node, so our store's silence means nothing."""
        store = self.shared
        met = self.cluster is not None and node in self.cluster.mesh.met
        return met and store is not None and node not in store.members

    def other_node(self, turn_id: str) -> str | None:
        node = node_of(turn_id)
        return None if node == self.ids.node else node

    def may_have_moved(self, turn_id: str) -> bool:
        return is_resumable(turn_id) and node_of(turn_id) is not None

    def relay_for(self, turn_id: str, by: Requester) -> Cluster | None:
        """Return the relay, if there is one and ``by`` may use it on this turn."""
        vouched = self.cluster is not None and self.ids.vouches_for(turn_id, by)
        return self.cluster if vouched else None

    @enable_ki_protection
    async def stop(self, stop: Stop) -> Receipt:
        if self.shared is not None and self.may_have_moved(stop.turn_id):
            return await self._stop_resumable(stop, self.shared)
        if (run := self.roster.find(stop.turn_id, stop.by)) is not None:
            run.stop(stop.reason, force=stop.force)
            return await _report(run, stop.wait)
        if (node := self.other_node(stop.turn_id)) is None:
            return await self._stop_late(stop)
        cluster, store = self.relay_for(stop.turn_id, stop.by), self.shared
        if store is not None:
            return await self._stop_with_store(stop, node, cluster, store)
        if cluster is not None and is_resumable(stop.turn_id):
            # If no node in reach has it, it may be on offer, which only its store knows.
            return await _stop_on_any_node(stop, cluster) or stop.receipt(ReceiptState.UNREACHABLE)
        if cluster is not None:
            return await _stop_with_relay(stop, node, cluster, delivered=False)
        await trio.lowlevel.checkpoint()
        return stop.receipt(ReceiptState.UNKNOWN)

    async def _stop_late(self, stop: Stop) -> Receipt:
        """Answer for a turn that could only be here, and is not. The store remembers longer."""
        await checkpoint()
        receipt = own_turns.stop_late(self.roster, stop.turn_id, stop.reason, stop.by)
        if _landed(receipt) or self.shared is None or node_of(stop.turn_id) is None:
            return receipt
        with contextlib.suppress(StoreUnavailable):
            found = await on_trio(self._loop, self.shared.find, stop.turn_id, stop.by)
            if found is not None and found.state is State.ENDED:
                return stop.ended(found)
        return receipt

    async def _stop_resumable(self, stop: Stop, store: SharedStore) -> Receipt:
        """Only a stop that is stored is sure to keep the turn from running again."""
        if self.roster.recent.find(stop.turn_id, stop.by) is not None:
            return await self._stop_late(stop)
        if (run := self.roster.find(stop.turn_id, stop.by)) is not None:
            run.request_stop(stop.reason, stop.force)
            if waits_for_caller(run):
                return await _report(run, wait=False)
        return await on_trio(self._loop, self._stop_wherever, stop, store, run)

    async def _stop_wherever(self, stop: Stop, store: SharedStore, run: Run | None) -> Receipt:
        """Most turns never move, so the first node is told without waiting for the store."""
        cluster = self.relay_for(stop.turn_id, stop.by) if run is None else None
        first = self.other_node(stop.turn_id)
        if cluster and first and (exchange := cluster.exchanges.ask(first, stop.request())):
            exchange.close()
        try:
            found = await store.stop(stop.turn_id, stop.reason, stop.force, stop.by)
        except StoreUnavailable:
            receipt = None if run is None else own_turns.receipt_now(run)
            if cluster is not None:
                receipt = await _stop_on_any_node(attrs.evolve(stop, wait=False), cluster)
            if receipt is None or not _landed(receipt):
                return stop.receipt(ReceiptState.UNREACHABLE)
            if run is None:  # Its node keeps the stop too, but may not outlast the outage.
                store.resumables.stop(stop.turn_id, stop.reason)
            return receipt
        receipt = None
        if found is not None and run is not None and found.node == self.ids.node:
            receipt = await _report(run, stop.wait)
        elif found is not None and found.node_alive and self.cluster is not None:
            receipt = await _relay_once(stop, found.node, self.cluster, HEAD_START)
        if receipt is not None and _landed(receipt) and stop.settled_by(receipt):
            return receipt
        return await _follow_in_store(stop, store, found, delivered=False)

    async def _stop_with_store(
        self, stop: Stop, node: str, cluster: Cluster | None, store: SharedStore
    ) -> Receipt:
        receipt = None
        if cluster is not None:
            try:
                receipt = await _relay_once(stop, node, cluster, HEAD_START)
            except BaseException:
                # The frame may sit in a dead link, and the stop must outlive its caller.
                contextvars.Context().run(self._tasks.start_soon, _store_quietly, stop, store)
                raise
            if receipt is not None and _landed(receipt) and stop.settled_by(receipt):
                return receipt
        delivered = receipt is not None and _landed(receipt)
        for _ in range(1 if cluster else 2):  # A commit whose answer was lost can be repeated.
            with contextlib.suppress(StoreUnavailable):
                found = await store.stop(stop.turn_id, stop.reason, stop.force, stop.by)
                if found is not None or cluster is None or not self.on_another_store(node):
                    return await _follow_in_store(stop, store, found, delivered)
        if cluster is None:
            return stop.receipt(ReceiptState.UNREACHABLE)
        return await _stop_with_relay(stop, node, cluster, delivered)

    @enable_ki_protection
    async def stop_key(self, key: str, stop: Stop) -> list[Receipt]:
        """Stop the holder of ``key`` and its queue. ``stop`` is a template without an id."""
        store = self.shared
        found = (self.roster.find(turn_id, stop.by) for turn_id in self.store.local_turns(key))
        runs = {run.id: run for run in found if run is not None}
        for run in runs.values():
            run.request_stop(stop.reason, stop.force)
        shell_ended = self.forget_key(key, stop.by) if stop.reason is Reason.GONE else None
        # The store hears of this before it hears of any release that the stops cause.
        stored = (
            [] if store is None else await store.stop_key(key, stop.reason, stop.force, stop.by)
        )
        receipts: dict[str, Receipt] = {}

        async def follow(turn_id: str) -> None:
            receipts[turn_id] = await self.stop(attrs.evolve(stop, turn_id=turn_id))

        async with trio.open_nursery() as nursery:
            for turn_id in stored:
                if turn_id not in runs:
                    nursery.start_soon(follow, turn_id)
            for run in runs.values():
                receipts[run.id] = await _report(run, stop.wait)
                if not _landed(receipts[run.id]):  # It has been handed over.
                    nursery.start_soon(follow, run.id)
        if shell_ended is not None and stop.wait and not any(map(waits_for_caller, runs.values())):
            await shell_ended.wait()
        return [receipts[turn_id] for turn_id in dict.fromkeys([*stored, *runs])]

    def forget_key(self, key: str, by: Requester) -> trio.Event | None:
        """Drop what this node keeps for a key that is gone: its ended turns' values, and its shell.

        The event is set when the shell has ended. That waits for the key's turns here, whose
        protected steps and cleanup may still use it.
        """
        self.roster.recent.drop_values_of_key(key, by)
        found = (self.roster.find(turn_id, by) for turn_id in self.store.local_turns(key))
        runs = [run for run in found if run is not None]
        if self.roster.closed or not (runs or key in self.roster.shells):
            return None
        ended = trio.Event()

        async def end() -> None:
            try:
                for run in runs:
                    await own_turns.final_receipt(run)
                await self.roster.shells.end(key, functools.partial(may_act, by))
            finally:
                ended.set()

        contextvars.Context().run(self._tasks.start_soon, end)  # It is not the caller's turn's.
        return ended

    async def send(self, turn_id: str, encoded: bytes, by: Requester) -> bool:
        await trio.lowlevel.checkpoint()
        node = self.other_node(turn_id)
        if self.shared is not None and self.may_have_moved(turn_id):
            node = await self._host_of(turn_id, by, self.shared)
        if node is None:
            return own_turns.deliver(self.roster, turn_id, encoded, by)
        request = {"type": "send", "turn": turn_id, "message": decode(encoded)}
        return await self._deliver(node, request, by)

    async def _host_of(self, turn_id: str, by: Requester, store: SharedStore) -> str | None:
        """Return the other node that has a resumable turn, if one does or very soon will."""
        until = trio.current_time() + PATIENCE
        while turn_id not in self.roster.live and trio.current_time() < until:
            if (found := await store.find(turn_id, by)) is None or found.status is not None:
                break
            if found.node_alive and found.node != self.ids.node:
                return found.node
            await trio.sleep(0.02)
        return None

    async def answer(self, turn_id: str, question: str, encoded: bytes, by: Requester) -> bool:
        node = self.other_node(turn_id)
        if node is None or (
            self.shared is not None and (is_resumable(turn_id) or not self.on_another_store(node))
        ):
            return node_of(turn_id) is not None and await self._desk.answer(
                turn_id, question, encoded, by
            )
        request = {"turn": turn_id, "question": question, "value": decode(encoded)}
        return await self._deliver(node, request | {"type": "respond"}, by)

    async def _deliver(self, node: str, request: dict[str, Any], by: Requester) -> bool:
        if (cluster := self.relay_for(request["turn"], by)) is None:
            return False
        until = trio.current_time() + PATIENCE
        if (exchange := await cluster.exchanges.ask_when_possible(node, request, until)) is None:
            return False
        with exchange:
            answer = await exchange.reply("answer", within=ANSWER_TIMEOUT)
        if answer is None:
            raise Unreachable("the turn's node did not answer: what was sent may have arrived")
        return bool(answer["ok"])


async def _report(run: Run, wait: bool) -> Receipt:
    if wait and not waits_for_caller(run):
        return await own_turns.final_receipt(run)
    receipt = own_turns.receipt_now(run)
    # A turn that has stopped itself is cancelled by now, and should still get its receipt.
    if trio.lowlevel.in_trio_task():
        await trio.lowlevel.cancel_shielded_checkpoint()
    return receipt


async def _relay_once(stop: Stop, node: str, cluster: Cluster, within: float) -> Receipt | None:
    """Send the stop if there is a route, and return the last receipt that came back."""
    if (exchange := cluster.exchanges.ask(node, stop.request())) is None:
        return None
    receipt = None
    with exchange:
        while reply := await exchange.reply("receipt", within=within):
            receipt = _receipt_from(stop.turn_id, reply)
            if stop.settled_by(receipt):
                break
            within = float("inf")  # The link's pings bound this.
    return receipt


def _receipt_from(turn_id: str, reply: dict[str, Any]) -> Receipt:
    status = reply["status"] and Status(reply["status"])
    return Receipt(turn_id, ReceiptState(reply["state"]), status, reply["left"] or 0)


def _landed(receipt: Receipt) -> bool:
    """Tell whether a receipt is from a node that has the turn, or has ended it."""
    return receipt.state not in (ReceiptState.PENDING, ReceiptState.UNKNOWN)


async def _stop_on_any_node(stop: Stop, cluster: Cluster) -> Receipt | None:
    """Without the store, nothing says which node has a resumable turn."""
    landed: list[Receipt] = []

    async def ask(node: str) -> None:
        receipt = await _relay_once(stop, node, cluster, PATIENCE)
        if receipt is not None and _landed(receipt):
            landed.append(receipt)

    async with trio.open_nursery() as nursery:
        for node in sorted(cluster.mesh.reachable()):
            nursery.start_soon(ask, node)
    return landed[0] if landed else None


async def _stop_with_relay(stop: Stop, node: str, cluster: Cluster, delivered: bool) -> Receipt:
    until = trio.current_time() + PATIENCE
    while (left := until - trio.current_time()) > 0:
        if (receipt := await _relay_once(stop, node, cluster, left)) is not None:
            if stop.settled_by(receipt):
                return receipt
            delivered, until = True, trio.current_time() + PATIENCE
        with trio.move_on_at(until):
            await cluster.mesh.changes.until(lambda: cluster.mesh.route(node))
    return stop.receipt(ReceiptState.STOPPING if delivered else ReceiptState.UNREACHABLE)


async def _store_quietly(stop: Stop, store: SharedStore) -> None:
    with contextlib.suppress(StoreUnavailable):
        await store.stop(stop.turn_id, stop.reason, stop.force, stop.by)


async def _follow_in_store(
    stop: Stop, store: SharedStore, found: Whereabouts | None, delivered: bool
) -> Receipt:
    until, pause = trio.current_time() + PATIENCE, 0.002
    while found is not None:
        if found.state is State.ENDED:
            return stop.ended(found)
        if found.state is State.ABANDONED and found.node_alive:
            return stop.receipt(ReceiptState.ABANDONED)
        delivered |= found.state in (State.STOPPING, State.FINALIZING)
        so_far = stop.receipt(ReceiptState.STOPPING if delivered else ReceiptState.PENDING)
        hopeful = (delivered and found.node_alive) or trio.current_time() < until
        if not (stop.wait and hopeful):
            return so_far
        await trio.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        try:
            found = await store.find(stop.turn_id, stop.by)
        except StoreUnavailable:
            return so_far
    return stop.receipt(ReceiptState.UNKNOWN)
