"""httpx logs whole URLs, and httpcore logs headers. Neither may, for our requests."""

from __future__ import annotations

import contextvars
import logging

OURS = contextvars.ContextVar("trioturns request", default=False)


def _not_ours(_: logging.LogRecord) -> bool:
    return not OURS.get()


def install() -> None:
    """Add the filter. It lets the records of every other client through."""
    for suffix in ("", "2"):
        logging.getLogger(f"httpx{suffix}").addFilter(_not_ours)
        for part in ("connection", "http11", "proxy", "socks"):
            logging.getLogger(f"httpcore{suffix}.{part}").addFilter(_not_ours)
