"""Guessing token counts without a tokenizer. docs/benchmarks.md has the error."""

from __future__ import annotations

import math
import re
from typing import Final

#: Pieces of text that byte-pair tokenizers tend to keep whole, or nearly.
_PIECES: Final = re.compile(
    r" ?[A-Z]?[a-z]{1,9}| ?[A-Z]{1,4}|\d{1,2}|\s{1,16}| ?[!-/:-@\[-`{-~]{1,3}", re.ASCII
)
_NARROW: Final = re.compile("[\x80-\u07ff]")  # Accents, Greek, Cyrillic, Hebrew, Arabic.


def estimate_tokens(text: str) -> int:
    pieces = _PIECES.subn("", text)
    rest, count = pieces
    narrow = len(_NARROW.findall(rest)) if rest else 0
    return count + math.ceil(narrow * 0.5 + len(rest) - narrow)
