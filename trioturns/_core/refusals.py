"""Why a turn could not start. Messages hold no key, owner or lane: attributes do."""

from __future__ import annotations


class Refused(Exception):
    """The turn was not started, and nothing was changed."""

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (type(self), *self.args), vars(self)


class Busy(Refused):
    """`key` is held by the turn `turn_id`."""

    def __init__(self, key: str, turn_id: str) -> None:
        super().__init__(f"a key is held by turn {turn_id}")
        self.key = key
        self.turn_id = turn_id


class LaneFull(Refused):
    """`lane` has no room for another turn."""

    def __init__(self, lane: str, *, child: bool = False) -> None:
        super().__init__(
            "a child turn never waits, and its lane has no free slot"
            if child
            else "too many turns wait in the lane"
        )
        self.lane = lane


class OverBudget(Refused):
    """The owner has reached `limit`, a field of `Budget`. With no owner, that is `None`."""

    def __init__(self, limit: str | None) -> None:
        super().__init__(
            "this node has a budget, so every turn needs an owner: pass owner="
            if limit is None
            else f"the owner has reached the budget's {limit}"
        )
        self.limit = limit


class NodeClosing(Refused):
    """The node is closing, or closed."""

    def __init__(self) -> None:
        super().__init__("the node is closing and takes no new turns")


class StoreUnavailable(Refused):
    """The store did not answer, or could not be written."""


def _rebuild(kind: type[Refused], *args: object) -> Refused:
    return kind.__new__(kind, *args)
