"""Budgets, across nodes."""

import contextlib
import time
from decimal import Decimal

import pytest
import trio

import trioturns
from tests.helpers import forever, nothing
from trioturns import Budget, lowlevel, open_node

PRICES = {"m": trioturns.Price(0, 1_000_000)}  # One unit of money for each output token.


async def spend(bound, used, model="m", pause=0):
    async with lowlevel.metered_call(model, max_input_tokens=0, max_output_tokens=bound) as meter:
        await trio.sleep(pause)
        meter.report(input_tokens=0, output_tokens=used)


async def status(node, *args, owner="ann"):
    return (await (await node.start_turn(*args, owner=owner)).wait()).status


@pytest.mark.parametrize("limit", ["cost_per_day", "cost_per_month", "tokens_per_day"])
async def test_a_budget_ends_the_turn_and_then_refuses_starts(store, limit):
    async with open_node(store=store, budget=Budget(**{limit: 10}), prices=PRICES) as node:
        assert await status(node, spend, 10, 4) == "completed"
        ending = await (await node.start_turn(spend, 7, 1, owner="ann")).wait()
        assert (ending.status, ending.notice, ending.calls) == ("over_budget", "over_budget", ())
        assert await status(node, spend, 6, 6) == "completed"
    async with open_node(store=store, budget=Budget(**{limit: 10}), prices=PRICES) as node:
        with pytest.raises(trioturns.OverBudget) as caught:
            await node.start_turn(nothing, owner="ann", keys=["k"])
        assert caught.value.limit == limit
        await node.run_turn(spend, 10, 10, owner="bob", keys=["k"])


async def test_parallel_calls_on_two_nodes_cannot_overrun_it(store):
    settings = {"store": store, "budget": Budget(cost_per_day="10.5"), "prices": PRICES}

    async def one(node):
        with contextlib.suppress(trioturns.OverBudget):
            await status(node, spend, 3, 3, "m", 0.05)

    async with open_node(**settings) as a, open_node(**settings) as b:
        async with trio.open_nursery() as nursery:
            for node in [a, b] * 10:
                nursery.start_soon(one, node)
        assert (await a.usage(owner="ann")).cost == Decimal(9)


async def test_aborted_calls_count_at_their_upper_bound(store):
    async def hang():
        async with lowlevel.metered_call("m", max_input_tokens=0, max_output_tokens=8):
            sent.set()
            await forever()

    sent = trio.Event()
    async with open_node(store=store, budget=Budget(cost_per_day=10), prices=PRICES) as node:
        turn = await node.start_turn(hang, owner="ann")
        await sent.wait()  # A stored row is not enough: a call that is never sent is free.
        await node.stop_turn(turn.id, by="ann")
        assert await status(node, spend, 3, 1) == "over_budget"


async def test_turns_per_day_counts_neither_children_nor_refusals(store):
    async with open_node(store=store, budget=Budget(turns_per_day=2)) as node:
        await node.start_turn(forever, owner="ann", keys=["k"])
        with pytest.raises(trioturns.Busy):
            await node.start_turn(nothing, owner="ann", keys=["k"])
        assert await status(node, node.run_turn, spend, 1, 1, "unpriced") == "completed"
        with pytest.raises(trioturns.OverBudget, match="turns_per_day"):
            await node.start_turn(nothing, owner="ann")


async def test_it_fails_closed_on_a_missing_owner_or_price(store, caplog):
    async with open_node(store=store, budget=Budget(cost_per_day=10), prices=PRICES) as node:
        with pytest.raises(trioturns.OverBudget, match="owner="):
            await node.start_turn(nothing)
        assert await status(node, spend, 1, 1, "unpriced") == "over_budget"
    assert "has no price" in caplog.text


async def test_days_and_months_are_utc(store, monkeypatch):
    budget, end_of_january = Budget(cost_per_day=5, cost_per_month=8), 1801439999.0
    async with open_node(store=store, budget=budget, prices=PRICES) as node:
        found = []
        for now, amount in ((-86400, 5), (-86400, 1), (0, 4), (0, 3), (1, 5)):
            monkeypatch.setattr(time, "time", lambda now=now: end_of_january + now)
            try:
                found.append(await status(node, spend, amount, amount))
            except trioturns.OverBudget as refusal:
                found.append(refusal.limit)
    assert found == ["completed", "cost_per_day", "over_budget", "completed", "completed"]


async def test_a_call_from_on_end_is_the_owners(tmp_path):
    async with open_node(
        store=tmp_path / "db", on_end=lambda ending: spend(5, 3), prices=PRICES
    ) as node:
        await node.run_turn(nothing, owner="ann")
        assert (await node.usage(owner="ann")).cost == 3


async def test_on_end_cannot_spend_past_the_budget(tmp_path):
    async def on_end(ending):
        await spend(4, 4)
        try:
            await spend(4, 4)
        except trioturns.OverBudget:
            refused.append(ending.status)

    refused, budget = [], Budget(cost_per_day=10)
    async with open_node(
        store=tmp_path / "db", budget=budget, prices=PRICES, on_end=on_end
    ) as node:
        await node.run_turn(spend, 4, 4, owner="ann")
        assert (refused, (await node.usage(owner="ann")).cost) == (["completed"], 8)


async def test_costs_that_add_up_to_more_than_a_bigint_of_millionths_are_stored(store):
    async def body():
        for _ in range(10):
            await spend(1, 950_000_000_000)

    async with open_node(store=store, prices=PRICES) as node:
        await node.run_turn(body, keys=["k"])
        costs = [record.cost for record in await node.history(key="k")]
        assert costs == [(await node.usage()).cost] == [9_500_000_000_000]
