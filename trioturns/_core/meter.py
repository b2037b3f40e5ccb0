"""`Meter`: what the code that makes a paid call has learnt of it. `metering.py` opens one."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Mapping
from typing import Any, Final

import attrs

from .bill import Bill, Settlement
from .calls import Accuracy, Call
from .channel import ask
from .crashes import leaves
from .hook import Hook
from .lifecycle import Reason
from .money import Amount, optional_money
from .options import count, identifier, optional_name
from .region import Region
from .run import Run

_TOKENS: Final = (
    *("input_tokens", "output_tokens"),
    *("cached_tokens", "cache_write_tokens", "reasoning_tokens"),
)


#: If the node's loop does not answer a thread in this time, it may be waiting for that thread.
LOOP_PATIENCE: Final = 0.5


def bill_of(region: Region) -> Bill | None:
    """There is no journal outside a turn, after its node has closed, or in a forked child."""
    root, loop = region.root, region.root.loop
    if isinstance(root, Run | Hook) and loop and not loop.closed and loop.pid == os.getpid():
        return root.bill
    return None


def loop_answers(region: Region, patience: float) -> bool:
    """Wait until the node's loop has done what this thread has posted. Tell whether it has."""
    loop, done = region.root.loop, threading.Event()
    if loop is None or loop.thread == threading.get_ident():
        return True
    loop.post(done.set)
    return done.wait(patience)


def stop_refused_turns(region: Region) -> None:
    """Stop the region's turn, and any ancestor, if a limit has refused or cut its call."""
    for run in list(region.root.lineage()) if isinstance(region.root, Run) else ():
        if run.bill.refusal is not None:
            run.loop.post(run.stop, Reason.OVER_BUDGET)


@attrs.frozen
class SettleCall:
    """Write the final row of a paid call."""

    settlement: Settlement

    def apply(self, region: Region) -> Call:
        if (bill := bill_of(region)) is None:
            return self.settlement.call
        row = bill.settle(self.settlement)
        stop_refused_turns(region)
        return row


def checked_units(units: Mapping[str, float] | None) -> dict[str, float]:
    for name, amount in (units or {}).items():
        identifier("a unit's name", name)
        if type(amount) not in (int, float) or not 0 <= amount < math.inf:
            raise ValueError(f"the count of {name} must be a number, and at least 0")
    return dict(units or {})


class Meter:
    """Collects what is known of one call. See `metered_call`."""

    def __init__(self, region: Region, call: Call, limited: bool) -> None:
        #: If set, the budget has room for just this much output: the request must say so.
        self.output_limit = call.output_tokens if limited else None
        self._region = region
        self._call = call
        self._sent = True
        self._error: str | None = None
        self._hit_limit = False
        self._settling = threading.Lock()

    @property
    def call(self) -> Call:
        """The journal row as it stands. Its cost is up to date once the call is settled."""
        return self._call

    @property
    def settled(self) -> bool:
        """Whether `settle` has been called."""
        return self._settling.locked()

    def report(
        self,
        *,
        input_tokens: int,
        output_tokens: int,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        reasoning_tokens: int = 0,
        units: Mapping[str, float] | None = None,
        response_model: str | None = None,
        tier: str | None = None,
        inference_geo: str | None = None,
        cost: Amount | None = None,
        exact: bool = True,
    ) -> None:
        """Replace the figures. Pass ``exact=False`` if any of them is an estimate.

        They are those of `trioturns.Call`. ``cost`` is what the provider says that it charged.
        """
        given = input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens
        self._change(
            **{name: count(name, n, least=0) for name, n in zip(_TOKENS, given, strict=True)},
            units=checked_units(units),
            response_model=optional_name("response_model", response_model),
            tier=optional_name("tier", tier) or (None if exact else self._call.tier),
            inference_geo=optional_name("inference_geo", inference_geo) or self._call.inference_geo,
            reported_cost=optional_money(cost),
            parts=(),
            accuracy=Accuracy.EXACT if exact else Accuracy.ESTIMATED,
        )

    def add_part(
        self, model: str | None, *, units: Mapping[str, float] | None = None, **tokens: int
    ) -> None:
        """After `report`, add work that is priced apart: by ``model``, or by the call's own."""
        whole = self._call
        counts: dict[str, Any] = dict.fromkeys(_TOKENS, 0)
        counts |= {name: count(name, n, least=0) for name, n in tokens.items()}
        part = attrs.evolve(whole, **counts, units=checked_units(units), parts=())
        if model is not None:
            part = attrs.evolve(part, model=identifier("model", model), response_model=None)
        self._change(
            **{name: getattr(whole, name) + counts[name] for name in _TOKENS},
            units={
                name: whole.units.get(name, 0) + part.units.get(name, 0)
                for name in (*whole.units, *part.units)
            },
            parts=(*(whole.parts or [whole]), part),
        )

    def _change(self, **fields: Any) -> None:
        if self.settled:
            raise RuntimeError("this call is already settled")
        self._call = attrs.evolve(self._call, **fields)

    def hit_limit(self) -> None:
        """Declare that an output limit cut the answer.

        If that was `output_limit`, settling the call stops the turn as ``over_budget``.
        """
        self._hit_limit = True

    def fail(self, error: int | Exception) -> None:
        """Tell the node's instrument that the call failed, with an HTTP status or an exception.

        Only the first failure is kept, and of an exception only its class. The row is unchanged.
        """
        if self._error is None and isinstance(error, Exception):
            self._error = type(next(leaves(error))).__qualname__
        elif self._error is None:
            self._error = f"{error:d}"

    def never_sent(self) -> None:
        """Declare that no byte of the request left this process. Its row is removed."""
        self.report(input_tokens=0, output_tokens=0)
        self._sent = False

    def outlive_turn(self) -> None:
        """Keep the turn's end from settling the call. It stays reserved until you settle it."""
        if (bill := bill_of(self._region)) is not None:
            bill.let_outlive(self._call.id)

    def settle(self) -> Call:
        """Write the final row, from any thread. Only the first call does anything."""
        if not self._settling.acquire(blocking=False):  # It is never released.
            return self._call
        region = self._region
        request = SettleCall(Settlement(self._call, self._sent, self._error, self._hit_limit))
        if region.root.other_process is not None:
            self._call = ask(request, region)
        else:
            self._call = request.apply(region)
            if self._hit_limit and bill_of(region) is not None:  # The stop must come first.
                loop_answers(region, LOOP_PATIENCE)
        return self._call
