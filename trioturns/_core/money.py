"""Prices, budgets and totals. Money is `Decimal`, in whatever currency the prices use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias

import attrs

from .calls import Accuracy, Call
from .options import count

Amount: TypeAlias = Decimal | int | float | str
Pricer: TypeAlias = Callable[[Call], Decimal | None]


def _money(value: Amount) -> Decimal:
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        raise ValueError(f"{value!r} is no amount: write a plain number, like '2.50'") from None
    if not amount.is_finite() or not 0 <= amount < 10**12:
        raise ValueError(f"an amount must be from 0 to a trillion, unlike {value!r}")
    return amount


def optional_money(value: Amount | None) -> Decimal | None:
    return None if value is None else _money(value)


def _optional_count(_: object, field: attrs.Attribute[int | None], value: int | None) -> None:
    if value is not None:
        count(field.name, value, least=0)


@attrs.frozen
class Price:
    """What a million tokens cost. The two cache prices default to ``input``."""

    input: Decimal = attrs.field(converter=_money)
    output: Decimal = attrs.field(converter=_money)
    cached_input: Decimal | None = attrs.field(default=None, converter=optional_money)
    cache_write: Decimal | None = attrs.field(default=None, converter=optional_money)

    def of(self, call: Call) -> Decimal:
        """Return the cost of ``call``."""
        read = self.input if self.cached_input is None else self.cached_input
        write = self.input if self.cache_write is None else self.cache_write
        fresh = max(0, call.input_tokens - call.cached_tokens - call.cache_write_tokens)
        return (
            fresh * self.input
            + call.cached_tokens * read
            + call.cache_write_tokens * write
            + call.output_tokens * self.output
        ) / 1_000_000


Prices: TypeAlias = Mapping[str, Price | Mapping[str, Any]] | Pricer


def pricer(prices: Prices | None) -> Pricer:
    """Check the ``prices`` of `open_node`, and turn them into one function."""
    if callable(prices):
        return prices
    if not isinstance(prices, Mapping | None):
        raise TypeError("prices must map model names to Price objects, or be a function")
    table = {}
    for model, price in (prices or {}).items():
        if not isinstance(price, Price | Mapping):
            raise TypeError(f"the price of {model!r} must be a Price(input, output)")
        table[model.strip().lower()] = price if isinstance(price, Price) else Price(**price)

    def look_up(call: Call) -> Decimal | None:
        price = table.get(call.model.strip().lower())
        return None if price is None else price.of(call)

    return look_up


@attrs.frozen(kw_only=True)
class Budget:
    """What each owner may use. Days and months are UTC."""

    cost_per_day: Decimal | None = attrs.field(default=None, converter=optional_money)
    cost_per_month: Decimal | None = attrs.field(default=None, converter=optional_money)
    tokens_per_day: int | None = attrs.field(default=None, validator=_optional_count)
    turns_per_day: int | None = attrs.field(default=None, validator=_optional_count)

    @property
    def limits_cost(self) -> bool:
        """Whether every model that is called needs a price."""
        return self.cost_per_day is not None or self.cost_per_month is not None


@attrs.frozen(kw_only=True)
class Totals:
    """A sum of journal rows. ``cost`` leaves out the ``unpriced`` ones."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: Decimal = Decimal(0)
    unpriced: int = 0

    @staticmethod
    def of(call: Call) -> Totals:
        return Totals(
            calls=1,
            input_tokens=call.input_tokens,
            output_tokens=call.output_tokens,
            cached_tokens=call.cached_tokens,
            cost=call.cost or Decimal(0),
            unpriced=int(call.cost is None),
        )

    def plus(self, other: Totals, times: int = 1) -> Totals:
        return Totals(
            calls=self.calls + times * other.calls,
            input_tokens=self.input_tokens + times * other.input_tokens,
            output_tokens=self.output_tokens + times * other.output_tokens,
            cached_tokens=self.cached_tokens + times * other.cached_tokens,
            cost=self.cost + times * other.cost,
            unpriced=self.unpriced + times * other.unpriced,
        )


@attrs.frozen(kw_only=True)
class Usage(Totals):
    """The journal's totals: of all rows, and of the rows of each accuracy."""

    exact: Totals
    estimated: Totals
    unknown: Totals

    @staticmethod
    def from_parts(parts: Mapping[Accuracy, Totals]) -> Usage:
        exact, estimated, unknown = (parts.get(accuracy, Totals()) for accuracy in Accuracy)
        overall = attrs.asdict(exact.plus(estimated).plus(unknown))
        return Usage(**overall, exact=exact, estimated=estimated, unknown=unknown)
