"""The paid calls of one turn, or of its ``on_end``, and the limits on them.

A call is reserved at its upper bound before it is sent, and settled at what it really used.
It must fit two kinds of limit. ``max_cost`` is kept here: a turn and its children share a node,
so each bill adds its charges to its ancestors'. The owner's `Budget` spans nodes, so the store
checks it as it stores the row.

A request that sets no output limit is `flexible`. If what is assumed for it does not fit, that is
halved until it does, which leaves some room for calls that run beside it. The refusal is then put
by, and becomes the turn's if the answer runs into the lower limit.

Calls are opened and settled on the node's loop, but for one case. Sync code may block that loop
while it waits for a thread, and if the thread then waited for the loop, neither would go on. So
`open_unstored` and `settle` work from any thread, and the sums have a lock.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from typing import Any, Final, Protocol

import attrs

from .calls import Accuracy, Call
from .crashes import LOGGER
from .instruments import CallEnd
from .money import Budget
from .parts import outlives_turn
from .refusals import OverBudget

#: A request is not squeezed below this to fit a budget.
LEAST_OUTPUT: Final = 64
_SUMS_LOCK: Final = threading.RLock()


class Journal(Protocol):
    """The node's side of paid calls: prices, budgets, the store and the instrument."""

    #: Whether any owner's calls may be limited.
    limits_calls: bool

    async def budget_of(self, owner: str | None) -> Budget | None: ...

    def priced(self, call: Call) -> Call: ...

    async def store(self, row: Call, owner: str | None, budget: Budget | None) -> None:
        """Store a row before its call is sent, or raise `OverBudget`."""

    def settle(self, row: Call, owner: str | None, sent: bool) -> None:
        """Store the final row. Like `observe`, this works from any thread."""

    def observe(self, row: Call) -> Callable[[CallEnd], None]:
        """Tell the instrument of a call, and return what to call at its end."""


@attrs.frozen
class Settlement:
    """How a call ended. ``hit_limit`` says that an output limit cut its answer."""

    call: Call
    sent: bool = True
    error: str | None = None
    hit_limit: bool = False


@attrs.define
class _OpenCall:
    """A call that is reserved, and not yet settled."""

    row: Call
    caller: asyncio.Task[Any] | None
    needs_price: bool
    #: The limit that lowered its output.
    squeezed_by: tuple[Bill, OverBudget] | None
    observed: Callable[[CallEnd], None]
    outlives_turn: bool = False


class Bill:
    """The journal rows that go in a turn's ending. A child's are added as it ends."""

    __slots__ = (
        "_journal",
        "_max_cost",
        "_open",
        "_over",
        "_owner",
        "_spent",
        "_turn_id",
        "cut_an_answer",
        "parent",
        "refusal",
        "rows",
    )

    def __init__(
        self, journal: Journal, turn_id: str, owner: str | None, max_cost: Decimal | None = None
    ) -> None:
        self.rows: dict[str, Call] = {}
        self.parent: Bill | None = None
        #: The first limit that refused or cut a call of this turn, or this turn's own
        #: ``max_cost`` if that refused or cut a descendant's.
        self.refusal: OverBudget | None = None
        #: An output limit of ours has cut one of this turn's answers, or this turn's own
        #: ``max_cost`` has cut a descendant's.
        self.cut_an_answer = False
        self._journal = journal
        self._turn_id = turn_id
        self._owner = owner
        self._max_cost = max_cost
        self._spent: Decimal | int = 0
        self._open: dict[str, _OpenCall] = {}
        #: The turn has its ending. A task that outlives it may make calls for ever, so no more
        #: rows are kept here.
        self._over = False

    def lineage(self) -> Iterator[Bill]:
        bill: Bill | None = self
        while bill is not None:
            yield bill
            bill = bill.parent

    def nearest_refusal(self) -> OverBudget | None:
        """Say why the turn is over budget, which may be because an ancestor is."""
        return next((bill.refusal for bill in self.lineage() if bill.refusal is not None), None)

    @property
    def needs_store(self) -> bool:
        """Whether a call can be allowed only by asking the store."""
        return self._journal.limits_calls

    @property
    def cost_left(self) -> Decimal | None:
        """What is left of this turn's own ``max_cost``."""
        return None if self._max_cost is None else self._max_cost - self._spent

    def charge(self, cost: Decimal | None, times: int = 1) -> None:
        """Count ``cost`` against the ``max_cost`` of this turn and its ancestors."""
        if cost:
            with _SUMS_LOCK:
                self._spent += times * cost
                if self.parent is not None:
                    self.parent.charge(cost, times)

    @property
    def under_way(self) -> Collection[str]:
        """The ids of the calls that are not settled."""
        return self._open.keys()

    async def open(self, call: Call, flexible: bool, caller: asyncio.Task[Any] | None) -> Call:
        """Reserve ``call`` and return its row, whose output may be lower. Raises `OverBudget`."""
        budget = await self._journal.budget_of(self._owner)
        row, squeezed_by = self._reserve_locally(call, flexible, budget)
        while True:
            try:
                await self._journal.store(row, self._owner, budget)
            except BaseException as error:
                self.charge(row.cost, -1)
                if not isinstance(error, OverBudget):
                    raise
                row, squeezed_by = self._squeeze(row, flexible, self, error), (self, error)
                self.charge(row.cost)
            else:
                return self._opened(row, caller, budget, squeezed_by)

    def open_unstored(self, call: Call, flexible: bool, caller: asyncio.Task[Any] | None) -> Call:
        """`open` for when the node's loop is blocked. The row is stored as it is settled."""
        if self.needs_store:
            problem = (
                "sync code blocks the event loop, so a model call's budget can't be checked: use "
                "the async client, or call the sync code with trioturns.run_in_thread"
            )
            LOGGER.error("%s", problem)  # An SDK hides the exception behind one of its own.
            raise RuntimeError(problem)
        row, squeezed_by = self._reserve_locally(call, flexible, None)
        return self._opened(row, caller, None, squeezed_by)

    def _reserve_locally(
        self, call: Call, flexible: bool, budget: Budget | None
    ) -> tuple[Call, tuple[Bill, OverBudget] | None]:
        row, squeezed_by = self._journal.priced(attrs.evolve(call, turn_id=self._turn_id)), None
        if row.cost is None and (limit := self._limit_on_cost(budget)) is not None:
            LOGGER.error("model %r has no price, so %s can't allow it", row.model, limit)
            raise self._refuse(self, OverBudget(limit, unpriced=True))
        with _SUMS_LOCK:
            for bill in self.lineage():
                if (left := bill.cost_left) is not None and row.cost and row.cost > left:
                    refusal = OverBudget("max_cost", needed=row.cost, left=max(left, Decimal(0)))
                    row, squeezed_by = self._squeeze(row, flexible, bill, refusal), (bill, refusal)
            self.charge(row.cost)
        return row, squeezed_by

    def _limit_on_cost(self, budget: Budget | None) -> str | None:
        if any(bill.cost_left is not None for bill in self.lineage()):
            return "max_cost"
        if budget is None or not budget.limits_cost:
            return None
        return "cost_per_month" if budget.cost_per_day is None else "cost_per_day"

    def _squeeze(self, row: Call, flexible: bool, whose: Bill, refusal: OverBudget) -> Call:
        """Return ``row`` with an output that the refusal has room for, or raise that."""
        while flexible and row.output_tokens > LEAST_OUTPUT:
            row = self._journal.priced(attrs.evolve(row, output_tokens=row.output_tokens // 2))
            in_tokens = refusal.limit == "tokens_per_day"
            needed = row.input_tokens + row.output_tokens if in_tokens else row.cost
            if needed is not None and needed <= (refusal.left or 0):
                return row
        raise self._refuse(whose, refusal)

    def _refuse(self, whose: Bill, refusal: OverBudget) -> OverBudget:
        for bill in self, whose:
            bill.refusal = bill.refusal or refusal
        return refusal

    def _opened(
        self,
        row: Call,
        caller: asyncio.Task[Any] | None,
        budget: Budget | None,
        squeezed_by: tuple[Bill, OverBudget] | None,
    ) -> Call:
        needs_price = self._limit_on_cost(budget) is not None
        observed = self._journal.observe(row)
        self._open[row.id] = _OpenCall(row, caller, needs_price, squeezed_by, observed)
        if not self._over:
            self.rows[row.id] = row
        return row

    def settle(self, settlement: Settlement) -> Call:
        """Write the final row, and return it. This may set `refusal`."""
        call = settlement.call
        if (opened := self._open.pop(call.id, None)) is None:
            return self.rows.get(call.id, call)  # The turn's end has settled it.
        row = self._journal.priced(call)
        if row.cost is None and opened.needs_price:
            # Part of it has no price. No limit could hold if it counted as free.
            exact = row.accuracy is Accuracy.EXACT
            accuracy = Accuracy.ESTIMATED if exact else row.accuracy
            row = attrs.evolve(row, cost=opened.row.cost, accuracy=accuracy)
        with _SUMS_LOCK:  # Between the two, another thread would find room that is not there.
            self.charge(opened.row.cost, -1)
            self.charge(row.cost if settlement.sent else None)
        if not settlement.sent:
            self.rows.pop(row.id, None)
        if row.id in self.rows:
            self.rows[row.id] = row
        self._journal.settle(row, self._owner, settlement.sent)
        opened.observed(CallEnd(row, settlement.error))
        if settlement.hit_limit and opened.squeezed_by is not None:
            whose, refusal = opened.squeezed_by
            self.cut_an_answer = whose.cut_an_answer = True
            limit = self._refuse(whose, refusal).limit
            LOGGER.warning("%s has cut an answer of turn %s", limit, self._turn_id)
        return row

    def let_outlive(self, call_id: str) -> None:
        if (opened := self._open.get(call_id)) is not None:
            opened.outlives_turn = True

    def settle_the_rest(self) -> None:
        """Settle what nobody else will, such as the call of a worker that was killed."""
        for opened in list(self._open.values()):
            if not (opened.outlives_turn or outlives_turn(opened.caller)):
                self.settle(Settlement(opened.row))
        self._over = True
