"""``trioturns top``."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

import click
import trio
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

import trioturns

from .connecting import NODE_NAME, Cluster, cluster_command
from .output import cells, console, json_option, plain, print_json, show, table, turn_table

_ATTENTION = {"abandoned": 0, "stopping": 1, "waiting": 2, "finalizing": 3, "running": 4}


@click.command()
@cluster_command
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1,
    show_default=True,
    help="Seconds between updates.",
)
@click.option("--once", is_flag=True, help="Print once and exit, as when output is no terminal.")
@json_option
async def top(cluster: Cluster, interval: float, once: bool, as_json: bool) -> None:
    """Show nodes, lanes, links and live turns, with held work first. q leaves."""
    screen = console()
    async with cluster.joined() as node:
        if once or as_json or not screen.is_terminal:
            nodes, turns = await _look(node)
            if as_json:
                return print_json({"nodes": nodes, "turns": turns})
            return show(*_picture(node, nodes, turns, None))
        with Live(console=screen, screen=True, auto_refresh=False) as live, _keyboard() as key:
            while True:
                try:
                    picture = Group(*_picture(node, *await _look(node), screen.height))
                except trioturns.StoreUnavailable as error:
                    picture = Group(Text(plain(error), "red"))
                live.update(picture, refresh=True)
                with trio.move_on_after(interval):
                    while await key() not in (b"q", b"Q", b""):
                        pass
                    return


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[], Awaitable[bytes]]]:
    """Give a function that waits for a key. With no terminal to read, it waits for ever."""
    if sys.stdin is None or not sys.stdin.isatty():
        yield trio.sleep_forever
        return
    import termios
    import tty

    async def read() -> bytes:
        await trio.lowlevel.wait_readable(fd)
        return os.read(fd, 1)

    settings = termios.tcgetattr(fd := sys.stdin.fileno())
    tty.setcbreak(fd)
    try:
        yield read
    finally:
        termios.tcsetattr(fd, termios.TCSAFLUSH, settings)


async def _look(
    node: trioturns.Node,
) -> tuple[list[trioturns.NodeStatistics], list[trioturns.TurnInfo]]:
    nodes = [found for found in await node.cluster_statistics() if found.name != NODE_NAME]
    return nodes, sorted(await node.turns(), key=lambda turn: _ATTENTION.get(turn.state, 9))


def _picture(
    me: trioturns.Node,
    nodes: list[trioturns.NodeStatistics],
    turns: list[trioturns.TurnInfo],
    height: int | None,
) -> list[Table | Text | str]:
    held = sum(turn.state == "abandoned" for turn in turns)
    title = Text.assemble(
        ("trioturns top", "bold"),
        f"  {time.strftime('%H:%M:%S')}  nodes in reach: {len(nodes)}  turns: {len(turns)}  ",
        (f"held: {held}", "bold red" if held else ""),
    )
    room = None if height is None else max(2, height // 6)
    tables = (
        _nodes(nodes[:room]),
        _lanes(nodes, room),
        _broken_links([me.statistics(), *nodes], room),
    )
    parts: list[Table | Text | str] = [title]
    used = 5
    for shown in tables:
        if shown.row_count:
            parts += ["", shown]
            used += shown.row_count + 3
    listed = turns if height is None else turns[: max(1, height - used)]
    name = "Turns" if len(listed) == len(turns) else f"Turns ({len(listed)} of {len(turns)})"
    parts += ["", turn_table(listed, name, brief=height is not None) if turns else "No live turns."]
    return parts


def _nodes(nodes: list[trioturns.NodeStatistics]) -> Table:
    columns = "RUNNING", "WAITING", "QUEUED", "HELD", "ENDED", "FAILED", "KILLED", "LINKS", "PING"
    shown = table("NAME", *(f">{column}" for column in columns), title="Nodes")
    for node in nodes:
        links = [link for link in node.links if link.name != NODE_NAME]
        pings = [link.round_trip for link in links if link.round_trip is not None]
        held = Text(str(node.held), "bold red" if node.held else "")
        now = node.running, node.waiting, node.queued, held
        ended = sum(count for status, count in node.endings.items() if status != "handed_over")
        ever = ended, node.endings[trioturns.Status.FAILED], node.escalated
        up = f"{sum(link.connected for link in links)}/{len(links)}"
        shown.add_row(
            *cells(node.name, *now, *ever, up, f"{max(pings) * 1000:.1f}ms" if pings else None)
        )
    return shown


def _lanes(nodes: list[trioturns.NodeStatistics], room: int | None) -> Table:
    shown = table("LANE", "NODE", ">IN USE", ">LIMIT", ">WAITING", "NOTE", title="Lanes")
    lanes = [(name, node.name, lane) for node in nodes for name, lane in node.lanes.items()]
    for name, node, lane in sorted(lanes, key=lambda row: (-row[2].waiting, row[:2]))[:room]:
        notes = {"shared": lane.shared, "backing off": lane.backing_off}
        note = ", ".join(words for words, holds in notes.items() if holds)
        shown.add_row(*cells(name, node, lane.in_use, lane.limit, lane.waiting, note))
    return shown


def _broken_links(nodes: list[trioturns.NodeStatistics], room: int | None) -> Table:
    shown = table("FROM", "TO", "WHY", title="Links that are down")
    down = [(node.name, link) for node in nodes for link in node.links if not link.connected]
    for name, link in down[:room]:
        shown.add_row(*cells(name, link.url, link.error or "connecting"), style="red")
    return shown
