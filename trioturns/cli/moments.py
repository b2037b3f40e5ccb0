"""``--since`` and ``--until``, as people type them. Without a zone they are UTC, like budgets."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from typing import Any, Final, TypeVar

import click

from .connecting import Problem

F = TypeVar("F", bound=Callable[..., Any])

_EPOCH: Final = datetime.datetime.fromtimestamp(0, datetime.UTC)
_DAY: Final = 86400
_UNITS: Final = {
    name: seconds
    for seconds, names in {
        1: "s sec second",
        60: "m min minute",
        3600: "h hr hour",
        _DAY: "d day",
        7 * _DAY: "w wk week",
        30 * _DAY: "mo month",
        365 * _DAY: "y yr year",
    }.items()
    for name in names.split()
}
_AMOUNT: Final = re.compile(r"(?:(\d+(?:\.\d+)?) ?|(?:an?|last) )([a-z]+) ?")


def period_options(command: F) -> F:
    since = "From this time: 'yesterday', an age like '7 days', or a date. UTC by default."
    until = "Up to this time. A day stands for its start."
    for flag, text in (("--until", until), ("--since", since)):
        command = click.option(flag, metavar="WHEN", help=text)(command)
    return command


def period(since: str | None, until: str | None) -> dict[str, Any]:
    """Return the two as keyword arguments for the node."""
    now = datetime.datetime.now(datetime.UTC)
    start = None if since is None else moment("--since", since, now)
    end = None if until is None else moment("--until", until, now)
    if start is not None and end is not None and start >= end:
        raise Problem("--until must be later than --since. A day stands for its start")
    return {"since": start, "until": end}


def moment(flag: str, text: str, now: datetime.datetime) -> datetime.datetime:
    try:
        return max(_parse(" ".join(text.lower().split()), now), _EPOCH)
    except (ValueError, KeyError, OverflowError):
        raise Problem(
            f"{flag} must be 'today', 'yesterday', an age like 24h or '7 days', or a date like "
            "2027-01-31 or '2027-01-31 22:00'"
        ) from None


def _parse(text: str, now: datetime.datetime) -> datetime.datetime:
    if text == "now":
        return now
    age = text.removesuffix(" ago")
    if age and not _AMOUNT.sub("", age):
        seconds = sum(
            float(number or 1) * (_UNITS.get(unit) or _UNITS[_singular(unit)])
            for number, unit in _AMOUNT.findall(age)
        )
        return now - datetime.timedelta(seconds=seconds)
    if re.match(r"\d\d?:\d\d", text):  # The last time that the clock showed it.
        today = _parse(f"today {text}", now)
        return today + datetime.timedelta(days=(now - today).days)
    text = text.replace("today", str(now.date()))
    text = text.replace("yesterday", str(now.date() - datetime.timedelta(days=1)))
    text = text.removesuffix(" utc").replace("/", "-")
    text = re.sub(r"(?<![\d.])(\d)(?=[-: ]|$)", r"0\1", text)  # ISO has no lone digits.
    found = datetime.datetime.fromisoformat(text.upper())
    return found if found.tzinfo else found.replace(tzinfo=datetime.UTC)


def _singular(unit: str) -> str:
    """``ms`` is no plural of ``m``."""
    return unit.removesuffix("s") if len(unit) > 2 else unit
