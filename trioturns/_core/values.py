"""The values that a turn emits, and the messages sent to it.

Both are kept as JSON in UTF-8, and decoded for each reader. So memory follows the encoded size,
however many small objects a value has, and no reader can change what another sees.
"""

from __future__ import annotations

import array
import bisect
import json
from collections.abc import Callable, Iterator
from typing import Any, Final

import attrs

from .waiting import Changes

MAX_VALUE_SIZE: Final = 1 << 20  # Characters of one string, or of another value as JSON.
MAX_NESTING: Final = 64
MAX_EMITTED_SIZE: Final = 256 << 20  # Bytes of one turn, at 9 more for each value.
MAX_UNREAD: Final = 1000
MAX_UNREAD_SIZE: Final = 16 << 20

_to_json = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode
_TOO_DEEP: Final = f"a value can nest at most {MAX_NESTING} levels deep"


def encode(value: object) -> bytes:
    """Check a JSON value against the limits, and return it encoded."""
    try:
        text = _to_json(value)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(value if isinstance(value, str) else text) > MAX_VALUE_SIZE:
        raise ValueError(f"a value can have at most {MAX_VALUE_SIZE} characters: split it")
    might_be_deep = not isinstance(value, str) and text.count("[") + text.count("{") > MAX_NESTING
    if might_be_deep and nests_deeper(value, MAX_NESTING):
        raise ValueError(_TOO_DEEP)
    return text.encode(errors="surrogatepass")


def decode(data: bytes | bytearray) -> Any:
    return _from_json(data.decode(errors="surrogatepass"))[0]


def nests_deeper(value: object, levels: int) -> bool:
    layer = [value]
    for _ in range(levels + 1):
        boxes = [item for item in layer if isinstance(item, (list, tuple, dict))]
        if not boxes:
            return False
        layer = [item for box in boxes for item in (box.values() if isinstance(box, dict) else box)]
    return True


@attrs.define(kw_only=True, eq=False)
class Question:
    """What `ask_user` was given, checked."""

    id: str
    #: The caller chose its id.
    named: bool
    encoded: bytes = attrs.field(repr=False)
    timeout: float
    open: bool = True


class Output:
    """What a turn has emitted: the values one after another, each followed by a comma."""

    __slots__ = ("_data", "_ends", "_questions", "listeners")

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array.array("Q")
        #: Each question, after the count of the values before it.
        self._questions: tuple[()] | list[tuple[int, Question]] = ()
        #: Called after each emit, and when the turn ends.
        self.listeners: dict[Callable[[], None], None] = {}

    def __len__(self) -> int:
        return len(self._ends)

    def __iter__(self) -> Iterator[Any]:
        values: list[Any] = decode(self.read(0, MAX_EMITTED_SIZE)[0])
        return iter(values)

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, (tuple(self),)

    @property
    def size(self) -> int:
        return len(self._data) + self._ends.itemsize * len(self._ends)

    def add(self, encoded: bytes) -> None:
        if self.size + len(encoded) > MAX_EMITTED_SIZE:
            raise ValueError(f"a turn can emit at most {MAX_EMITTED_SIZE >> 20} MiB")
        self._data += encoded + b","
        self._ends.append(len(self._data))
        self.notify()

    def add_question(self, question: Question) -> None:
        self._questions = self._questions or []
        self._questions.append((len(self), question))
        try:
            self.add(question.encoded)
        except ValueError:
            self._questions.pop()
            raise

    def questions(self, after: int, count: int) -> list[tuple[int, Question]]:
        """Return the questions among ``count`` values, each with its place among those."""
        if not (questions := self._questions):
            return []
        start, end = (
            bisect.bisect_left(questions, place, key=lambda entry: entry[0])
            for place in (after, after + count)
        )
        return [(place - after, question) for place, question in questions[start:end]]

    def notify(self) -> None:
        for listener in list(self.listeners):
            listener()

    def read(self, after: int, size: int) -> tuple[bytes, int]:
        """Return about ``size`` bytes of the values past the first ``after``, and their count.

        They come as a JSON list.
        """
        if after >= len(self._ends):
            return b"[]", 0
        start = self._ends[after - 1] if after else 0
        last = bisect.bisect_left(self._ends, start + size, after, len(self._ends) - 1)
        return b"[" + self._data[start : self._ends[last] - 1] + b"]", last + 1 - after


class Inbox(list[bytes]):
    """The messages that a turn has yet to read."""

    __slots__ = ("_size", "arrivals")
    __repr__ = object.__repr__  # A list's would show them.

    def __init__(self) -> None:
        self._size = 0
        #: Notified for each message, and when the turn has ended.
        self.arrivals = Changes()

    def deliver(self, encoded: bytes) -> bool:
        if len(self) >= MAX_UNREAD or self._size + len(encoded) > MAX_UNREAD_SIZE:
            return False
        self._size += len(encoded)
        self.append(encoded)
        self.arrivals.notify()
        return True

    def take_one(self) -> bytes | None:
        if not self:
            return None
        self._size -= len(self[0])
        return self.pop(0)

    def take(self) -> list[Any]:
        messages, self._size = list(map(decode, self)), 0
        self.clear()
        return messages
