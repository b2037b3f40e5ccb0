"""The journal and budgets, in SQL."""

from __future__ import annotations

import datetime
import time
from collections.abc import Iterable
from decimal import Decimal
from typing import Final

from .._core.calls import Accuracy, Call
from .._core.money import Budget, Totals, Usage
from .database import Database, Row

_DAY: Final = 86400
_LIMITS: Final = ("cost_per_day", "cost_per_month", "tokens_per_day", "turns_per_day")
_CALL: Final = (
    "id, turn, owner, model, input_tokens, output_tokens, cached_tokens, cache_write_tokens, "
    "reasoning_tokens, micros, femtos, accuracy, started_at"
)
_SUMMED: Final = (
    "calls",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "micros",
    "femtos",
    "unpriced",
    "turns",
)

_STORE_CALLS: Final = f"""
    INSERT INTO trioturns_calls ({_CALL}, settled) SELECT * FROM $rows(
        id text, turn text, owner text, model text, input_tokens bigint, output_tokens bigint,
        cached_tokens bigint, cache_write_tokens bigint, reasoning_tokens bigint, micros bigint,
        femtos bigint, accuracy text, started_at float8, settled integer) AS calls"""  # noqa: S608
_ADD_TO_TOTALS: Final = f"""
    INSERT INTO trioturns_spend SELECT * FROM $rows(
        owner text, day_number bigint, accuracy text, {", ".join(f"{n} bigint" for n in _SUMMED)}
    ) AS changes WHERE true
    ON CONFLICT (owner, day_number, accuracy) DO UPDATE SET
        {", ".join(f"{n} = trioturns_spend.{n} + excluded.{n}" for n in _SUMMED)}"""  # noqa: S608


def _split(cost: Decimal | None) -> tuple[int, int] | tuple[None, None]:
    return (None, None) if cost is None else divmod(int(cost.scaleb(15)), 10**9)


def _cost(micros: int, femtos: int) -> Decimal:
    text = f"{Decimal(int(micros) * 10**9 + int(femtos)).scaleb(-15):f}"
    return Decimal(text.rstrip("0").rstrip("."))


def _call_from(row: Row) -> Call:
    return Call(
        id=row[0],
        turn_id=row[1],
        model=row[3],
        input_tokens=row[4],
        output_tokens=row[5],
        cached_tokens=row[6],
        cache_write_tokens=row[7],
        reasoning_tokens=row[8],
        cost=None if row[9] is None else _cost(row[9], row[10]),
        accuracy=Accuracy(row[11]),
        started_at=row[12],
    )


def calls_of(database: Database, turn_ids: list[str]) -> list[Call]:
    statement = f"SELECT {_CALL} FROM trioturns_calls WHERE turn $among ORDER BY started_at"  # noqa: S608
    return list(map(_call_from, database.run(statement, turn_ids)))


class Journal:
    """The journal's part of one transaction. Use its methods in order, and then `write`."""

    def __init__(self, database: Database, budget: Budget | None) -> None:
        self._database = database
        self._budget = budget
        self._rows: list[Row] = []
        self._changes: dict[tuple[str, int, str], list[int]] = {}
        self._spent: dict[str, dict[str, Decimal]] = {}
        now = time.time()
        self._today = int(now // _DAY)
        self._month = self._today - datetime.datetime.fromtimestamp(now, datetime.UTC).day + 1

    def settle(self, settled: list[tuple[Call, str | None, bool]]) -> None:
        """Replace open rows. One that is already settled stays, so a retry does no harm."""
        statement = f"DELETE FROM trioturns_calls WHERE id $among AND settled = 0 RETURNING {_CALL}"  # noqa: S608
        old = {
            row[0]: row for row in self._database.run(statement, [call.id for call, *_ in settled])
        }
        for call, owner, sent in settled:
            if (row := old.pop(call.id, None)) is not None:
                self._count(_call_from(row), owner, -1)
                if sent:
                    self._add(call, owner, settled=True)

    def load_spending(self, owners: Iterable[str | None]) -> None:
        if self._budget is None or not (wanted := list(set(filter(None, owners)))):
            return
        self.write()
        self._spent = {owner: dict.fromkeys(_LIMITS, Decimal(0)) for owner in wanted}
        for owner, day, tokens, micros, femtos, turns in self._database.run(
            "SELECT owner, day_number, input_tokens + output_tokens, micros, femtos, turns "
            "FROM trioturns_spend WHERE owner $among AND day_number >= ?",
            wanted,
            self._month,
        ):
            self._spend(owner, _cost(micros, femtos), tokens, turns, today=day >= self._today)

    def limit_on_turn(self, owner: str | None, *, counted: bool) -> str | None:
        """Name the limit that the owner has reached, if there is one."""
        if self._budget is not None and owner is not None:
            for name in _LIMITS if counted else _LIMITS[:-1]:
                limit = getattr(self._budget, name)
                if limit is not None and self._spent[owner][name] >= limit:
                    return name
        return None

    def count_turn(self, owner: str | None) -> None:
        if self._budget is not None and owner is not None:
            self._spend(owner, Decimal(0), 0, 1)
            self._totals(owner, self._today, Accuracy.EXACT)[-1] += 1

    def open(self, call: Call, owner: str | None) -> bool:
        """Add a row whose figures are upper bounds, if the budget has room for all of it."""
        if self._budget is not None and owner is not None:
            cost, tokens = call.cost or Decimal(0), call.input_tokens + call.output_tokens
            for name, amount in zip(_LIMITS, (cost, cost, Decimal(tokens)), strict=False):
                limit = getattr(self._budget, name)
                if limit is not None and self._spent[owner][name] + amount > limit:
                    return False
            self._spend(owner, cost, tokens, 0)
        self._add(call, owner, settled=False)
        return True

    def write(self) -> None:
        if self._rows:
            self._database.run(_STORE_CALLS, self._rows)
        if self._changes:
            self._database.run(
                _ADD_TO_TOTALS, [(*key, *sums) for key, sums in self._changes.items()]
            )
        self._rows, self._changes = [], {}

    def _spend(
        self, owner: str, cost: Decimal, tokens: int, turns: int, *, today: bool = True
    ) -> None:
        for name, amount in zip(
            _LIMITS, (cost, cost, Decimal(tokens), Decimal(turns)), strict=True
        ):
            if today or name == "cost_per_month":
                self._spent[owner][name] += amount

    def _add(self, call: Call, owner: str | None, *, settled: bool) -> None:
        tokens = call.input_tokens, call.output_tokens, call.cached_tokens
        details = call.cache_write_tokens, call.reasoning_tokens, *_split(call.cost)
        head = call.id, call.turn_id, owner or "", call.model
        self._rows.append((*head, *tokens, *details, call.accuracy, call.started_at, int(settled)))
        self._count(call, owner, 1)

    def _count(self, call: Call, owner: str | None, times: int) -> None:
        sums = self._totals(owner or "", int(call.started_at // _DAY), call.accuracy)
        tokens = call.input_tokens, call.output_tokens, call.cached_tokens
        for n, amount in enumerate((1, *tokens, *_split(call.cost), call.cost is None)):
            sums[n] += times * (amount or 0)

    def _totals(self, owner: str, day: int, accuracy: Accuracy) -> list[int]:
        return self._changes.setdefault((owner, day, accuracy), [0] * len(_SUMMED))


def usage(database: Database, owner: str | None, since: float | None) -> Usage:
    """Whole days come from their totals, so only part of one day's rows is ever read."""
    first_day = 0 if since is None else -int(-since // _DAY)
    whose, owners = ("", ()) if owner is None else ("AND owner = ?", (owner,))
    sums = "sum(input_tokens), sum(output_tokens), sum(cached_tokens), sum(micros), sum(femtos)"
    rows = database.run(
        f"""SELECT accuracy, sum(calls), sum(unpriced), {sums} FROM trioturns_spend
            WHERE day_number >= ? {whose} GROUP BY accuracy
            UNION ALL
            SELECT accuracy, count(*), count(*) - count(micros), {sums} FROM trioturns_calls
            WHERE started_at >= ? AND started_at < ? {whose} GROUP BY accuracy""",  # noqa: S608
        *(first_day, *owners, since or 0.0, float(first_day * _DAY), *owners),
    )
    parts: dict[Accuracy, Totals] = {}
    for accuracy, *numbers in rows:
        calls, unpriced, tokens_in, tokens_out, cached, micros, femtos = (
            int(n or 0) for n in numbers
        )
        totals = Totals(
            calls=calls,
            input_tokens=tokens_in,
            output_tokens=tokens_out,
            cached_tokens=cached,
            cost=_cost(micros, femtos),
            unpriced=unpriced,
        )
        parts[Accuracy(accuracy)] = totals.plus(parts.get(accuracy, Totals()))
    return Usage.from_parts(parts)
