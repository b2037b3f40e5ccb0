"""Printing. Keys, tags and names come from other people, and must stay text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import attrs
import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

import trioturns

STATE_STYLES = {"running": "green", "stopping": "yellow", "abandoned": "bold red"}

json_option = click.option(
    "--json", "as_json", is_flag=True, envvar="TRIOTURNS_JSON", help="Print JSON instead."
)


def plain(value: object) -> str:
    """Spell out every character that a terminal might act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def console() -> Console:
    made = Console(highlight=False, markup=False, emoji=False)
    if not made.is_terminal:
        made.width = 100_000  # One row to a line, for grep.
    return made


def table(*columns: str, title: str | None = None) -> Table:
    """A column whose name starts with ``>`` holds numbers. With ``=`` it is never cut."""
    made = Table(box=None, pad_edge=False, header_style="bold", title_justify="left")
    made.title = None if title is None else Text(title, "bold cyan")
    for name in columns:
        made.add_column(
            name.lstrip(">="),
            justify="right" if name.startswith(">") else "left",
            no_wrap=name[0] in ">=",
            overflow="fold",
        )
    return made


def cells(*values: object) -> list[Text]:
    return [
        v if isinstance(v, Text) else Text("-" if v in (None, "") else plain(v)) for v in values
    ]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes = int(seconds // 60)
    return (
        f"{minutes}m{int(seconds % 60):02}s"
        if minutes < 60
        else f"{minutes // 60}h{minutes % 60:02}m"
    )


def turn_table(
    turns: Iterable[trioturns.TurnInfo], title: str | None = None, *, brief: bool = False
) -> Table:
    """With ``brief`` each turn takes one line, whose end is cut off."""
    made = table("=ID", "=STATE", ">AGE", "NODE", "DETAILS", title=title)
    for turn in turns:
        named = {"keys": ",".join(turn.keys), "lane": turn.lane, "owner": turn.owner}
        pairs = [*((name, value) for name, value in named.items() if value), *turn.tags.items()]
        details = Text(" ").join(
            Text.assemble((f"{plain(name)}=", "dim"), plain(value)) for name, value in pairs
        )
        node = Text(plain(turn.node))
        for text in (node, details) if brief else ():
            text.no_wrap, text.overflow = True, "ellipsis"
        state = Text(turn.state, STATE_STYLES.get(turn.state, "dim"))
        made.add_row(*cells(turn.id, state, duration(turn.age), node, details))
    return made


def _jsonable(value: Any) -> object:
    if isinstance(value, Decimal):
        return f"{value:f}"
    return dict(value) if isinstance(value, Mapping) else attrs.asdict(value, recurse=False)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=_jsonable))
