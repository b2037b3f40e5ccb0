"""Journal rows: what each paid call used and cost."""

from __future__ import annotations

from collections.abc import Iterable
from decimal import Decimal

import attrs

from .lifecycle import Choice


class Accuracy(Choice):
    """Where a row's figures come from."""

    EXACT = "exact"  #: The provider reported them.
    ESTIMATED = "estimated"  #: What it reported, plus an estimate of the rest.
    UNKNOWN = "unknown"  #: Nothing came back: they are an upper bound.


@attrs.frozen(kw_only=True)
class Call:
    """One journal row: one request that may have been billed.

    ``input_tokens`` includes ``cached_tokens`` (read from the provider's cache) and
    ``cache_write_tokens``. ``output_tokens`` includes ``reasoning_tokens``. ``cost`` is
    `None` when the node has no price for the model. ``started_at`` is Unix time.
    """

    id: str
    turn_id: str | None
    model: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Decimal | None = None
    accuracy: Accuracy
    started_at: float


def total_cost(calls: Iterable[Call]) -> Decimal | None:
    """Add up the rows' costs. With a row that has no price there is no true total."""
    total = Decimal(0)
    for call in calls:
        if call.cost is None:
            return None
        total += call.cost
    return total
