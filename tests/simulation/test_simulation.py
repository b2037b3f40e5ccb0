"""Whole clusters under seeded faults. ``python -m tests.simulation SEED`` shows a history."""

import pytest

import trioturns

from . import scenario
from .checker import check
from .scenario import simulate


@pytest.mark.parametrize("seed", range(200))
def test_the_history_is_sound(seed):
    assert check(simulate(seed)) > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_seed_replays_exactly(seed):
    assert simulate(seed) == simulate(seed)


def forget_keys(monkeypatch):
    real = trioturns.Node.start_turn

    async def start_turn(*args, keys, if_busy, **options):
        return await real(*args, **options)

    monkeypatch.setattr(trioturns.Node, "start_turn", start_turn)


def say_ended_too_soon(monkeypatch):
    real = trioturns.Node.stop_turn

    async def stop_turn(node, turn_id, **options):
        receipt = await real(node, turn_id, **options)
        early = trioturns.Receipt(turn_id, trioturns.ReceiptState.ENDED, trioturns.Status.STOPPED)
        return early if receipt.state == "abandoned" else receipt

    monkeypatch.setattr(trioturns.Node, "stop_turn", stop_turn)


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        (forget_keys, "beside|without its key"),
        (say_ended_too_soon, "still running"),
        (lambda patch: patch.setattr(scenario, "LIMITS", {"own": 9, "all": 9}), "overfilled"),
        (lambda patch: patch.setattr(scenario, "BUDGET", 9000), "spent"),
    ],
    ids=["keys", "receipts", "lanes", "budgets"],
)
def test_the_checker_notices(monkeypatch, sabotage, complaint):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        all(check(simulate(seed)) for seed in range(30))
