"""Providers' published prices, from the data inside the genai-prices package."""

from __future__ import annotations

import datetime
from decimal import Decimal

import trioturns

try:
    import genai_prices
except ImportError:
    raise ImportError(
        "trioturns.prices needs genai-prices: install trioturns with its prices extra"
    ) from None

__all__ = ["published"]


def published(call: trioturns.Call, provider: str | None = None) -> Decimal | None:
    """Return a call's cost in US dollars, or `None` for a model with no known price.

    Pass it as ``open_node(prices=published)``. It never uses the network, so upgrade
    genai-prices to get new prices. A name like ``"openai/gpt-4o"`` picks the provider, or
    you can, with ``functools.partial(published, provider="openrouter")``.
    """
    usage = genai_prices.Usage(
        input_tokens=max(call.input_tokens, call.cached_tokens + call.cache_write_tokens),
        output_tokens=call.output_tokens,
        cache_read_tokens=call.cached_tokens,
        cache_write_tokens=call.cache_write_tokens,
    )
    when = datetime.datetime.fromtimestamp(call.started_at, datetime.UTC)
    model = call.model
    if provider is None:
        provider, _, model = model.rpartition("/")
        provider = provider or ("openai" if model.startswith("text-embedding-") else "")
    try:
        price = genai_prices.calc_price(
            usage, model, provider_id=provider or None, genai_request_timestamp=when
        )
    except LookupError:
        return None
    return price.total_price
