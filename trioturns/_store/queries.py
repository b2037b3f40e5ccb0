"""Reading turns. None of this needs the store's lock."""

from __future__ import annotations

import json
import types
from typing import Any

from .._core.calls import Call
from .._core.ending import Ending
from .._core.lifecycle import NOTICES, Reason, State, Status
from . import journal
from .batch import News
from .database import Database
from .protocol import Requester, TurnInfo, Whereabouts, may_act


def find(database: Database, wanted: list[tuple[str, Requester]]) -> list[Whereabouts | None]:
    rows = database.run(
        """SELECT turn.id, owner, state, status, expires > $now FROM trioturns_turns AS turn
           LEFT JOIN trioturns_nodes AS node ON node.id = turn.node WHERE turn.id $among""",
        [turn_id for turn_id, _ in wanted],
    )
    found = {
        turn_id: (owner, Whereabouts(State(state), status and Status(status), bool(alive)))
        for turn_id, owner, state, status, alive in rows
    }
    return [
        found[turn_id][1] if turn_id in found and may_act(by, found[turn_id][0]) else None
        for turn_id, by in wanted
    ]


def turns_of_others(
    database: Database, node: str, key: str | None, owner: str | None
) -> list[TurnInfo]:
    which, keys = "ended_at IS NULL", []
    if key is not None:
        queue = database.run("SELECT turn FROM trioturns_claims WHERE name = ?", key)
        which, keys = "turn.id $among", [[turn_id for (turn_id,) in queue]]
    whose, owners = ("", ()) if owner is None else ("AND owner = ?", (owner,))
    rows = database.run(
        f"""SELECT turn.id, node.name, state, $now - registered_at, keys, owner, lane, tags
            FROM trioturns_turns AS turn CROSS JOIN trioturns_nodes AS node
            WHERE {which} {whose} AND node.id = turn.node AND node.id <> ? ORDER BY seq""",  # noqa: S608
        *(*keys, *owners, node),
    )
    return [
        TurnInfo(
            id=row[0],
            node=row[1],
            state=State(row[2]),
            age=max(0.0, row[3]),
            keys=tuple(json.loads(row[4])),
            owner=row[5],
            lane=row[6],
            tags=json.loads(row[7]),
        )
        for row in rows
    ]


def read_news(database: Database, node: str, after: int, news: News) -> None:
    """Read what others have done to this node's turns. Reading it twice does no harm."""
    adopted = []
    for turn_id, status, stop, forced, has_keys, has_slot in database.run(
        "SELECT id, status, stop, forced, has_keys, has_slot FROM trioturns_turns "
        "WHERE node = ? AND changed > ? ORDER BY changed, slot_seq, seq",
        *(node, after),
    ):
        if status is not None:
            adopted.append(turn_id)
        elif stop is not None:
            news.stops.append((turn_id, Reason(stop), bool(forced)))
        else:
            news.have_keys += [turn_id] * has_keys
            news.have_slots += [turn_id] * has_slot
    if adopted:
        news.adopted = _endings(database, adopted)


def _endings(database: Database, turn_ids: list[str]) -> list[Ending[Any]]:
    calls: dict[str | None, list[Call]] = {}
    for call in journal.calls_of(database, turn_ids):
        calls.setdefault(call.turn_id, []).append(call)
    rows = database.run(
        "SELECT id, status, committed, keys, owner, tags FROM trioturns_turns "
        "WHERE id $among ORDER BY seq",
        turn_ids,
    )
    return [
        Ending(
            turn_id,
            Status(status),
            NOTICES.get((status, bool(committed))),
            tuple(json.loads(keys)),
            owner,
            types.MappingProxyType(json.loads(tags)),
            reason=Reason.LOST if status in (Status.LOST, Status.NEVER_STARTED) else None,
            committed=bool(committed),
            calls=tuple(calls.get(turn_id, ())),
        )
        for turn_id, status, committed, keys, owner, tags in rows
    ]
