"""The values that a turn emits, and the messages sent to it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Final

MAX_VALUE_SIZE: Final = 1 << 20  # Characters of one value, as JSON.
MAX_NESTING: Final = 64
MAX_EMITTED_SIZE: Final = 256 << 20  # Of one turn, at 64 more for each value.
MAX_UNREAD: Final = 1000
MAX_UNREAD_SIZE: Final = 16 << 20

_encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode


def snapshot(value: object) -> tuple[Any, int]:
    """Return a copy of a JSON value, as it would arrive on another node, and its size."""
    text = value if type(value) is str else _to_json(value)
    if len(text) > MAX_VALUE_SIZE:
        raise ValueError(f"a value can have at most {MAX_VALUE_SIZE} characters: split it")
    if text is value:
        return value, len(text)
    copy = json.loads(text)
    if text.count("[") + text.count("{") > MAX_NESTING and nests_deeper(copy, MAX_NESTING):
        raise ValueError(f"a value can nest at most {MAX_NESTING} levels deep")
    return copy, len(text)


def _to_json(value: object) -> str:
    try:
        return _encode(value)
    except RecursionError:
        raise ValueError(f"a value can nest at most {MAX_NESTING} levels deep") from None


def nests_deeper(value: object, levels: int) -> bool:
    layer = [value]
    for _ in range(levels + 1):
        boxes = [item for item in layer if isinstance(item, (list, dict))]
        if not boxes:
            return False
        layer = [item for box in boxes for item in (box.values() if isinstance(box, dict) else box)]
    return True


class Mailbox:
    __slots__ = ("_emitted_size", "_unread_size", "emitted", "listeners", "unread")

    def __init__(self) -> None:
        self.emitted: list[Any] = []
        self.unread: list[Any] = []
        #: Called after each emit, and when the turn ends.
        self.listeners: set[Callable[[], None]] = set()
        self._emitted_size = self._unread_size = 0

    def emit(self, value: object, size: int) -> None:
        if self._emitted_size + size > MAX_EMITTED_SIZE:
            raise ValueError(f"a turn can emit at most {MAX_EMITTED_SIZE >> 20} MiB")
        self._emitted_size += size + 64
        self.emitted.append(value)
        self.notify()

    def notify(self) -> None:
        for listener in self.listeners:
            listener()

    def deliver(self, message: object, size: int) -> bool:
        if len(self.unread) >= MAX_UNREAD or self._unread_size + size > MAX_UNREAD_SIZE:
            return False
        self._unread_size += size
        self.unread.append(message)
        return True

    def take(self) -> list[Any]:
        messages, self.unread, self._unread_size = self.unread, [], 0
        return messages
