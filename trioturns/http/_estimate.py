"""Guessing token counts without a tokenizer. docs/benchmarks.md has the error."""

from __future__ import annotations

import math
import re
from typing import Final


def _pieces(letters: int) -> re.Pattern[str]:
    """Match the pieces of text that byte-pair tokenizers tend to keep whole."""
    word = rf" ?[A-Z]?[a-z]{{1,{letters}}}"
    return re.compile(word + r"| ?[A-Z]{1,4}|\d{1,2}|\s{1,16}| ?[!-/:-@\[-`{-~]{1,3}", re.ASCII)


# Vocabularies are mostly English, so the words of other languages break up sooner.
_ENGLISH: Final = _pieces(9)
_OTHER: Final = _pieces(4)
_ACCENTED: Final = re.compile("[\xc0-\u024f]")
_ALPHABETIC: Final = re.compile("[\x80-\u07ff]")  # Accents, Greek, Cyrillic, Hebrew, Arabic.


def estimate_tokens(text: str) -> int:
    if text.isascii():
        return _ENGLISH.subn("", text)[1]
    foreign = len(_ACCENTED.findall(text)) * 250 > len(text)
    rest, count = (_OTHER if foreign else _ENGLISH).subn("", text)
    letters = len(_ALPHABETIC.findall(rest))
    return count + math.ceil(letters * 0.4 + (len(rest) - letters) * 1.3)
