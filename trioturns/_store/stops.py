# ruff: noqa: S608 (Only constants are formatted into these statements.)
"""Stopping and finding any node's turns through a shared store."""

from __future__ import annotations

import contextlib
import functools
import json
from typing import Final

import attrs

from .._core.attempts import is_resumable
from .._core.lifecycle import Reason, State, Status
from .._core.options import identifier
from .database import Operation, Row, Transaction, to_json
from .fragments import TELL
from .news import KeyGone, StopRequested
from .outbox import Kind, Outbox, Stage, StoreRequest, key_lock, turn_lock
from .protocol import SYSTEM, Requester, Whereabouts, may_act

FIND_TURNS: Final = Operation(
    "id text",
    """SELECT id, owner, state, status, node, attempt, left_alive,
        (SELECT expires > $now FROM trioturns_nodes WHERE id = turn.node) AS node_alive
    FROM trioturns_turns AS turn WHERE id $among(id)""",
)
READ_QUEUE: Final = Operation(
    "name text",
    """SELECT turn, (SELECT owner FROM trioturns_turns WHERE id = claim.turn) AS owner
    FROM trioturns_claims AS claim WHERE name = $given(name) ORDER BY seq""",
)
_STOP_COLUMNS: Final = "target text, kind text, reason text, asker text, any_owner integer"
#: The node of a turn that has ended must hear of ``gone`` too, since it may still have its values.
_MAY_STOP: Final = """(turn.status IS NULL OR stop.reason = 'gone')
    AND (turn.owner IS NULL OR stop.any_owner = 1 OR turn.owner = stop.asker)"""
_KEEP_STOP: Final = """INSERT INTO trioturns_stops SELECT turn.id, $me, {reason} FROM {source}
    AND (SELECT 1 FROM trioturns_resumables WHERE turn = turn.id) = 1 ON CONFLICT DO NOTHING"""
STOP_TURNS: Final = Operation(
    _STOP_COLUMNS,
    f"""{TELL} SELECT turn.node, stop.kind, turn.id, stop.reason
    FROM $rows AS stop CROSS JOIN trioturns_turns AS turn
    WHERE turn.id $is(stop.target) AND {_MAY_STOP} ORDER BY stop.place RETURNING node""",
    _KEEP_STOP.format(
        reason="stop.reason",
        source=f"""$rows AS stop CROSS JOIN trioturns_turns AS turn
        WHERE turn.id $is(stop.target) AND {_MAY_STOP}""",
    ),
    tells=True,
)
STOP_QUEUE: Final = Operation(
    _STOP_COLUMNS,
    f"""{TELL} SELECT turn.node, stop.kind, turn.id, stop.reason
    FROM $rows AS stop CROSS JOIN trioturns_turns AS turn
    WHERE turn.id $in[SELECT turn FROM trioturns_claims WHERE name = $given(target)]
    AND {_MAY_STOP} RETURNING node""",
    _KEEP_STOP.format(
        reason="stop.reason",
        source=f"""$rows AS stop CROSS JOIN trioturns_turns AS turn
        WHERE turn.id $in[SELECT turn FROM trioturns_claims WHERE name = $given(target)]
        AND {_MAY_STOP}""",
    ),
    tells=True,
)
TELL_OF_GONE_KEYS: Final = Operation(
    "detail text",
    f"""{TELL} SELECT id, 'gone', NULL, detail FROM trioturns_nodes CROSS JOIN $rows AS gone
    WHERE id <> $me AND expires > 0 RETURNING node""",
    tells=True,
)


@attrs.frozen
class Order:
    """Who asks about a turn or a key, and for what stop, if any."""

    target: str
    by: Requester
    reason: Reason | None = None
    force: bool = False

    def asker(self) -> tuple[str | None, int]:
        """Return the owner who asks, if it is one, and whether the request is for any owner."""
        if isinstance(self.by, str):
            with contextlib.suppress(ValueError):  # What no store can hold, no turn has as owner.
                return identifier("by", self.by), 0
        return None, int(self.by is SYSTEM)

    def row(self) -> tuple[object, ...]:
        return self.target, "force" if self.force else "stop", self.reason, *self.asker()


def news_from(row: Row) -> StopRequested | KeyGone | None:
    """Read the news that a stop has left, or return `None` if its row is damaged."""
    try:
        if row["kind"] != "gone":
            return StopRequested(row["turn"], Reason(row["detail"]), row["kind"] == "force")
        key, asker, any_owner = json.loads(row["detail"])
        return KeyGone(str(key), SYSTEM if any_owner else asker)
    except (TypeError, ValueError):
        return None


def _plan_finds(
    transaction: Transaction, requests: list[StoreRequest[Order, Whereabouts | None]]
) -> None:
    rows = transaction.add(FIND_TURNS, [[request.item.target] for request in requests])

    def conclude() -> None:
        found = {row["id"]: row for row in rows}
        for request in requests:
            request.answer = None
            if (row := found.get(request.item.target)) and may_act(request.item.by, row["owner"]):
                status = row["status"] and Status(row["status"])
                request.answer = Whereabouts(
                    State(row["state"]),
                    status,
                    bool(row["node_alive"]),
                    row["node"],
                    row["attempt"],
                    row["left_alive"],
                )

    transaction.on_commit(conclude)


def _plan_stops(
    transaction: Transaction, requests: list[StoreRequest[Order, Whereabouts | None]]
) -> None:
    _plan_finds(transaction, requests)
    transaction.add(STOP_TURNS, [request.item.row() for request in requests])


def _plan_key_stops(
    transaction: Transaction, requests: list[StoreRequest[Order, list[str]]]
) -> None:
    def conclude(request: StoreRequest[Order, list[str]], queue: list[Row]) -> None:
        request.answer = [row["turn"] for row in queue if may_act(request.item.by, row["owner"])]

    for request in requests:
        queue = transaction.add(READ_QUEUE, [[request.item.target]])
        transaction.add(STOP_QUEUE, [request.item.row()])
        transaction.on_commit(functools.partial(conclude, request, queue))
    gone = [request.item for request in requests if request.item.reason is Reason.GONE]
    transaction.add(TELL_OF_GONE_KEYS, [[to_json([o.target, *o.asker()])] for o in gone])


_FIND: Final = Kind(Stage.READ, _plan_finds, writes=False)
_STOP: Final = Kind(Stage.STOP, _plan_stops, outlives_caller=True, owed=True, repeated_if_lost=True)
_STOP_KEY: Final = Kind(Stage.STOP, _plan_key_stops, outlives_caller=True)


async def find(outbox: Outbox, order: Order) -> Whereabouts | None:
    return await outbox.ask(StoreRequest(_FIND, order, (), kept=False))


async def stop(outbox: Outbox, order: Order) -> Whereabouts | None:
    return await outbox.ask(StoreRequest(_STOP, order, _locks(order), kept=False))


def stop_later(outbox: Outbox, order: Order) -> None:
    outbox.tell(_STOP, order, _locks(order), subject=order.target)


def _locks(order: Order) -> list[str]:
    return [turn_lock(order.target)] if is_resumable(order.target) else []


async def stop_key(outbox: Outbox, order: Order) -> list[str]:
    return await outbox.ask(StoreRequest(_STOP_KEY, order, [key_lock(order.target)], kept=False))
