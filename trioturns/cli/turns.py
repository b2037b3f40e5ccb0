"""``trioturns ps`` and ``stop``."""

from __future__ import annotations

from typing import Any, Final, Literal, NamedTuple

import click
import trio

import trioturns

from .connecting import EXIT_UNREACHABLE, Cluster, Problem, bad_settings, cluster_command
from .output import json_option, plain, print_json, show, turn_table

EXIT_UNKNOWN: Final = 4


class _Verdict(NamedTuple):
    """What the command makes of one state of a receipt."""

    exit_code: int
    words: str


_RECEIPTS: Final = {
    "ended": _Verdict(0, "ended as {status}"),
    "stopping": _Verdict(0, "is stopping"),
    "unreachable": _Verdict(EXIT_UNREACHABLE, "is out of reach, and the stop was not stored"),
    "unknown": _Verdict(EXIT_UNKNOWN, "is unknown: there is no such turn, or it ended a while ago"),
    "abandoned": _Verdict(5, "is abandoned: it has the stop, but its work goes on"),
    "pending": _Verdict(6, "is pending: the stop is stored for its node to find"),
}


async def whole_id(node: trioturns.Node, text: str) -> str:
    """Complete a unique prefix. Ended turns count too, so that a stale one can't mean another."""
    matches = await node.complete_id(text, limit=3)
    if len(matches) > 1 and text.strip().lower() not in matches:
        raise Problem(f"more than one turn's id starts with {text.strip()}: {', '.join(matches)}")
    return matches[0] if len(matches) == 1 else text


@click.command()
@cluster_command
@click.option("--key", help="Only the turns that hold or wait for this key.")
@click.option("--owner", help="Only this owner's turns.")
@json_option
async def ps(cluster: Cluster, key: str | None, owner: str | None, as_json: bool) -> None:
    """List the live turns, oldest first."""
    async with cluster.joined() as node:
        with bad_settings():
            turns = await node.turns(key=key, owner=owner)
    if as_json:
        print_json(turns)
    elif turns:
        show(turn_table(turns))
    else:
        click.echo("No live turns.")


@click.command()
@cluster_command
@click.argument("turn_ids", nargs=-1, metavar="[TURN_ID]...")
@click.option("--key", help="Stop the holder of this key, and all that wait for it.")
@click.option("--owner", help="Stop this owner's turns. With --key, only those on that key.")
@click.option("--force", is_flag=True, help="Skip the grace.")
@click.option(
    "--reason", type=click.Choice(["stopped", "gone"], case_sensitive=False), default="stopped"
)
@click.option("--wait/--no-wait", default=True, help="Wait until the turns are really over.")
@json_option
async def stop(
    cluster: Cluster,
    turn_ids: tuple[str, ...],
    key: str | None,
    owner: str | None,
    force: bool,
    reason: Literal["stopped", "gone"],
    wait: bool,
    as_json: bool,
) -> int:
    """Stop turns, whoever owns them. A TURN_ID may be a unique prefix.

    Exits with 0 if all have ended (or have the stop, with --no-wait). Otherwise 3 is
    unreachable, 4 unknown, 5 abandoned and 6 pending.
    """
    if bool(turn_ids) == (key is not None or owner is not None):
        raise Problem("give either turn ids, or --key or --owner")
    async with cluster.joined(writes="yes") as node:
        how: dict[str, Any] = {"reason": reason, "wait": wait, "force": force}
        whole_key = owner is None and node.has_shared_store
        with bad_settings():
            if turn_ids:
                ids = [await whole_id(node, text) for text in turn_ids]
                live = await node.turns() if len(ids) > 1 else []
                receipts = await _stop_queued_first(node, ids, live, how)
            elif key is not None and whole_key:
                receipts = await node.stop_key(key, by=trioturns.SYSTEM, **how)
            else:  # With no store each node has its own keys, which a listing finds all the same.
                live = await node.turns(key=key, owner=owner)
                receipts = await _stop_queued_first(node, [turn.id for turn in live], live, how)
    if as_json:
        print_json(receipts)
    elif not receipts:
        click.echo("No live turn matches." if owner else "No turn holds or waits for that key.")
    else:
        for receipt in receipts:
            words = _RECEIPTS[receipt.state].words.format(status=receipt.status)
            if receipt.left:
                words += f", and left {receipt.left} of its tasks or processes running"
            click.echo(f"{plain(receipt.turn_id)} {words}")
    if not receipts:  # An idle key that is gone has still lost its shell and its values.
        return 0 if whole_key and reason == "gone" else EXIT_UNKNOWN
    return max(_RECEIPTS[receipt.state].exit_code for receipt in receipts)


async def _stop_queued_first(
    node: trioturns.Node, ids: list[str], live: list[trioturns.TurnInfo], how: dict[str, Any]
) -> list[trioturns.Receipt]:
    """Or else those that are queued would start as the others end."""
    queued = {turn.id for turn in live if turn.state == "queued"}.intersection(ids)
    await _stop_each(node, list(queued), how | {"wait": False})
    return await _stop_each(node, ids, how)


async def _stop_each(
    node: trioturns.Node, ids: list[str], how: dict[str, Any]
) -> list[trioturns.Receipt]:
    receipts: dict[str, trioturns.Receipt] = {}

    async def stop_one(turn_id: str) -> None:
        receipts[turn_id] = await node.stop_turn(turn_id, by=trioturns.SYSTEM, **how)

    async with trio.open_nursery() as nursery:
        for turn_id in ids:
            nursery.start_soon(stop_one, turn_id)
    return [receipts[turn_id] for turn_id in ids]
