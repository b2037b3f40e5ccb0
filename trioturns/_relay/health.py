"""The state of a link, as `Node.statistics` shows it."""

from __future__ import annotations

import attrs


@attrs.frozen(kw_only=True)
class LinkStatistics:
    """A link that is up, or a peer that this node is trying to reach.

    ``name`` is the peer's, once known. ``url`` is `None` if the peer dialled us. ``error``
    says why the last attempt failed. ``round_trip`` is that of the last ping.
    """

    name: str | None
    url: str | None
    connected: bool
    error: str | None = None
    round_trip: float | None = None
    queued_bytes: int = 0
