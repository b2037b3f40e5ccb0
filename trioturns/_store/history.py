# ruff: noqa: S608 (Only constants are formatted into these statements.)
"""Writing the history of a shared store, which is done in each turn's own release.

An ended turn keeps its row until its ``kept_until``. That is set by the node that ends it, so a
tool that opens the store with the default ``history`` can't cut a longer one short.

A child's row stays for as long as a turn above it is live. If that turn's node goes, the row is
all that says whose calls count towards its cost.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Final

from .._core.story import Story
from .database import Operation, Transaction
from .journal import cost_columns

#: A row is not pruned until this long after its time, so that a late stop still learns its status.
KEEP_ENDED: Final = 120.0
PRUNED_AT_ONCE: Final = 500
#: A count of tokens is cut to this, so that it fits its column.
_MOST_TOKENS: Final = 2**62
#: How many characters of an owner are kept beside each key.
OWNER_PREFIX: Final = 100

#: The story of a dead node's turn has no times but its end, so the row's own are kept.
END_TURNS: Final = Operation(
    """id text, status text, reason text, crash text, timeline text, registered_at float8,
    started_at float8, ended_at float8, keep_for float8, micros numeric, femtos bigint,
    input_tokens bigint, output_tokens bigint, accuracy text, left_alive integer""",
    """INSERT INTO trioturns_endings
    SELECT width, minute * 60 / width * width, status, $me, sum(turns), $now + width + max(keep_for)
    FROM (SELECT $floor(ended_at / 60) AS minute, status, keep_for, count(*) AS turns
        FROM $rows AS ending
        WHERE (SELECT node FROM trioturns_turns WHERE id = ending.id AND state <> 'ended') = $me
        GROUP BY 1, 2, 3) AS minutes
    CROSS JOIN (SELECT 60 AS width UNION ALL SELECT 3600) AS widths WHERE true GROUP BY 1, 2, 3
    ON CONFLICT (width, start, status, node)
    DO UPDATE SET turns = trioturns_endings.turns + excluded.turns""",
    """UPDATE trioturns_turns SET state = 'ended', status = ending.status, reason = ending.reason,
        crash = ending.crash, left_alive = ending.left_alive,
        attempt = CASE WHEN begun = 0 AND attempt > 1 THEN attempt - 1 ELSE attempt END,
        timeline = coalesce(nullif(ending.timeline, '[]'), trioturns_turns.timeline),
        registered_at = CASE WHEN ending.registered_at < trioturns_turns.registered_at
            THEN ending.registered_at ELSE trioturns_turns.registered_at END,
        started_at = CASE WHEN ending.status <> 'never_started' THEN coalesce(
            ending.started_at, trioturns_turns.started_at,
            CASE begun WHEN 1 THEN trioturns_turns.registered_at END) END,
        ended_at = ending.ended_at, kept_until = (SELECT $now) + keep_for,
        micros = ending.micros, femtos = ending.femtos, input_tokens = ending.input_tokens,
        output_tokens = ending.output_tokens, accuracy = ending.accuracy
    FROM $rows AS ending
    WHERE trioturns_turns.id $is(ending.id) AND node = $me AND state <> 'ended'""",
)
KEEP_KEYS: Final = Operation(
    "turn text",
    f"""INSERT INTO trioturns_past_keys
    SELECT claim.name, status, ended_at, id, substr(owner, 1, {OWNER_PREFIX}), kept_until
    FROM trioturns_claims AS claim CROSS JOIN trioturns_turns AS turn
    WHERE claim.turn $among(turn) AND turn.id $is(claim.turn) AND node || '' = $me
    AND state = 'ended'""",
)


def _prune(table: str, change: str = "DELETE FROM {}", only: str = "true") -> Operation:
    return Operation(
        "age float8, most integer",
        f"""{change.format(table)} WHERE $row_id $in[SELECT $row_id FROM {table}
            WHERE kept_until < (SELECT $now - $given(age)) LIMIT $given(most) $skip_locked]
        AND {only} RETURNING 1 AS pruned""",
    )


#: Whether a turn's parent is live, or may have an ancestor that is.
_UNDER_A_LIVE_TURN: Final = """EXISTS (SELECT 1 FROM trioturns_turns AS above
    WHERE above.id $is(trioturns_turns.parent)
    AND (above.state <> 'ended' OR above.parent || '' IS NOT NULL))"""
#: Such a row stays out of the history, and goes to the back of those that are due.
SPARE_CHILDREN: Final = _prune(
    "trioturns_turns", "UPDATE {} SET kept_until = (SELECT $now)", _UNDER_A_LIVE_TURN
)
PRUNE_TURNS: Final = _prune("trioturns_turns", only=f"NOT {_UNDER_A_LIVE_TURN}")
PRUNE_KEYS: Final = _prune("trioturns_past_keys")
PRUNE_ENDINGS: Final = _prune("trioturns_endings")


def plan_endings(transaction: Transaction, stories: Collection[Story], keep_for: float) -> None:
    """This must come before the turns leave their queues, which is where it finds their keys."""
    transaction.add(END_TURNS, [_row(story, keep_for) for story in stories])
    transaction.add(KEEP_KEYS, [(story.id,) for story in stories if story.keys])


def _row(story: Story, keep_for: float) -> tuple[object, ...]:
    micros, femtos = cost_columns(story.cost)
    return (
        story.id, story.status, story.reason, story.crash, story.marks,
        story.registered_at, story.started_at, story.ended_at, keep_for, micros, femtos,
        min(story.input_tokens, _MOST_TOKENS), min(story.output_tokens, _MOST_TOKENS),
        story.accuracy, story.left,
    )  # fmt: skip


def plan_pruning(transaction: Transaction, go_on: Callable[[], None]) -> None:
    """Prune a few rows. On commit, ``go_on`` is called if there may be more."""
    spared, turns, keys, endings = (
        transaction.add(operation, [(KEEP_ENDED, PRUNED_AT_ONCE)])
        for operation in (SPARE_CHILDREN, PRUNE_TURNS, PRUNE_KEYS, PRUNE_ENDINGS)
    )

    def conclude() -> None:
        if max(len(spared) + len(turns), len(keys), len(endings)) >= PRUNED_AT_ONCE:
            go_on()

    transaction.on_commit(conclude)
