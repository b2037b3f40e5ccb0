"""Budgets and ``max_cost``: what they refuse, and how little they change."""

import contextlib
import datetime
import functools
import inspect
import itertools
import json
import math
import pickle
import random
import sys
import threading
import time

import anyio
import attrs
import httpx
import pytest

import trioturns
from tests.helpers import begin, forever, nothing
from tests.model.conftest import ASK, Replay, chunk, event, row
from trioturns import Budget, Price, http, lowlevel, open_node
from trioturns._core.meter import bill_of
from trioturns._core.region import current_region
from trioturns.testing import Answer, ScriptedModel

#: One unit of money for each output token.
PRICES = {name: Price(0, 1_000_000) for name in ("m", "o4-mini", "scripted")}
CHAT = {"model": "m", "messages": ASK}
USAGE = event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 3000})


async def spend(bound, used=None, pause=0, **figures):
    async with lowlevel.metered_call("m", max_input_tokens=0, max_output_tokens=bound) as meter:
        await anyio.sleep(pause)
        meter.report(input_tokens=0, output_tokens=bound if used is None else used, **figures)


async def end_of(node, *args, **options):
    return await (await node.start_turn(*args, **options)).wait()


async def exchange(url, body, answer=lambda request: httpx.Response(404), headers=None, **options):
    """Post in a turn. Return the requests that went out, the response, and the turn's ending."""

    async def post():
        async with http.client(transport=httpx.MockTransport(record)) as client:
            responses.append(
                await client.post(url, content=json.dumps(body, indent=1), headers=headers)
            )

    def record(request):
        sent.append(request)
        return answer(request)

    sent, responses = [], []
    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, post, **options)
    return sent, next(iter(responses), None), ending


async def test_while_there_is_room_a_request_goes_out_byte_for_byte():
    [request], _, _ = await exchange("http://m.invalid/chat/completions", CHAT, max_cost=4096)
    assert request.content == json.dumps(CHAT, indent=1).encode()


@pytest.mark.parametrize(
    ("url", "body", "added"),
    [
        ("https://api.openai.com/v1/chat/completions", CHAT, {"max_completion_tokens": 2048}),
        ("http://m.invalid/chat/completions", CHAT | {"n": 2}, {"max_tokens": 1024}),
        ("http://m.invalid/chat/completions", CHAT | {"model": "o4-mini"}, {"max_completion_tokens": 2048}),
        ("http://m.invalid/responses", {"model": "m"}, {"max_output_tokens": 2048}),
        ("http://m.invalid/model/m/converse", {}, {"inferenceConfig": {"maxTokens": 2048}}),
        (
            "http://m.invalid/models/m:generateContent",
            {"generationConfig": {"topK": 1}},
            {"generationConfig": {"topK": 1, "maxOutputTokens": 2048}},
        ),
        ("http://m.invalid/models/m:generateContent", {"generationConfig": {"maxOutputTokens": 9}}, {}),
    ],
)  # fmt: skip
async def test_with_too_little_room_it_gets_a_limit_in_its_own_apis_words(url, body, added):
    [request], _, _ = await exchange(url, body, max_cost=3000)
    assert json.loads(request.content) == body | added
    assert int(request.headers["content-length"]) == len(request.content)


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": "AWS4-HMAC-SHA256 Credential=x"},
        *({name: "x"} for name in ("content-digest", "x-hub-signature", "X-Sign", "signing-key")),
    ],
)
async def test_a_signed_body_is_sent_as_it_is_or_not_at_all(headers):
    url, body = "http://m.invalid/chat/completions", CHAT | {"stream": True}
    [request], _, _ = await exchange(url, body, headers=headers)
    assert request.content == json.dumps(body, indent=1).encode()
    sent, _, ending = await exchange(url, body, headers=headers, max_cost=3000)
    assert (sent, ending.status) == ([], "over_budget")


@pytest.mark.parametrize("name", ["X-Design-Id", "x-assignee", "x-sign-up", "x-signin", "x-signal"])
async def test_an_ordinary_word_in_a_header_is_no_signature(name):
    url = "http://m.invalid/chat/completions"
    [request], _, _ = await exchange(url, CHAT, headers={name: "x"}, max_cost=3000)
    assert json.loads(request.content)["max_tokens"] == 2048


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("asked", [False, True])
async def test_a_chat_stream_is_asked_for_usage_and_the_caller_sees_what_it_asked_for(
    asked, newline
):
    def answer(request):
        assert json.loads(request.content)["stream_options"] == {"include_usage": True, "other": 1}
        data = (said + USAGE + "data: [DONE]\n\n").replace("\n", newline).encode()
        cuts = [0, *sorted(random.Random(3).sample(range(len(data)), 200)), len(data)]
        parts = [data[start:end] for start, end in itertools.pairwise(cuts)]
        return httpx.Response(200, headers={"content-length": str(len(data))}, stream=Replay(parts))

    said = chunk('"usage": {') + ": ping\n\n" + event(choices=[{"finish_reason": "stop"}], usage={})
    body = CHAT | {"stream": True, "stream_options": {"include_usage": asked, "other": 1}}
    _, response, ending = await exchange("http://m.invalid/chat/completions", body, answer)
    assert response.text == (said + USAGE * asked + "data: [DONE]\n\n").replace("\n", newline)
    assert ("content-length" in response.headers) == asked
    assert [row(call) for call in ending.calls] == [("exact", 9, 3000)]


@pytest.mark.parametrize(("complaint", "status"), [("unknown: stream_options", 200), ("rude", 422)])
async def test_a_server_that_refuses_to_be_asked_gets_the_request_as_written(complaint, status):
    def answer(request):
        if b"stream_options" in request.content:
            return httpx.Response(422, json={"detail": complaint})
        return httpx.Response(200, text=chunk("Hi"))

    body = CHAT | {"stream": True}
    sent, response, ending = await exchange("http://m.invalid/chat/completions", body, answer)
    assert (response.status_code, len(sent), len(ending.calls)) == (status, 1 + (status == 200), 1)
    assert ("Hi" if status == 200 else complaint) in response.text


@pytest.mark.any_loop
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("max_cost", "finish_reason", "status"),
    [(3000, "length", "over_budget"), (3000, None, "completed"), (5000, "length", "completed")],
)
async def test_an_answer_that_our_limit_cut_is_never_a_completed_turn(
    streamed, max_cost, finish_reason, status
):
    model = ScriptedModel(Answer("", finish_reason=finish_reason, reasoning_tokens=2048)).model()
    async with open_node(prices=PRICES) as node:
        call = model.converse if streamed else model.complete
        ending = await end_of(node, call, list(ASK), max_cost=max_cost)
    assert (ending.status, ending.cost) == (status, 2048)
    if status == "over_budget":
        refusal = ending.over_budget
        assert (refusal.limit, refusal.needed, refusal.left) == ("max_cost", 4096, 3000)


@pytest.mark.parametrize(
    ("finish_reason", "status"), [("length", "over_budget"), ("stop", "completed")]
)
async def test_a_commit_does_not_complete_a_turn_whose_answer_our_limit_cut(finish_reason, status):
    async def body():
        async with trioturns.commit():
            await model.complete(ASK)

    model = ScriptedModel(Answer("half an", finish_reason=finish_reason)).model()
    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, body, max_cost=3000)
    assert (ending.status, ending.committed) == (status, True)


async def test_a_commit_does_not_complete_a_turn_whose_limit_cut_its_childs_answer():
    async def body():
        async with trioturns.commit():
            await (await node.start_turn(model.complete, ASK)).wait()

    model = ScriptedModel(Answer("half an", finish_reason="length")).model()
    async with open_node(prices=PRICES) as node:
        assert (await end_of(node, body, max_cost=3000)).status == "over_budget"


async def test_an_answer_that_our_limit_cuts_too_late_for_the_status_is_logged(caplog):
    async def body():
        trioturns.defer(model.complete, ASK)

    model = ScriptedModel(Answer("half an", finish_reason="length")).model()
    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, body, max_cost=3000)
    assert caplog.messages == [f"max_cost has cut an answer of turn {ending.turn_id}"]


@pytest.mark.parametrize("path", ["/responses", "/messages", "/models/m:generateContent"])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_api_says_when_a_limit_cut_it(path, stream):
    async def post():
        await client.post(url + path.replace(":g", ":streamG" if stream else ":g"), json=body)

    body = CHAT | {"stream": stream} | ({"max_tokens": 9} if path == "/messages" else {})
    async with ScriptedModel(Answer("a", finish_reason="length")).serve() as url:
        async with open_node(prices=PRICES) as node, http.client() as client:
            ending = await end_of(node, post, max_cost=3000)
    # Anthropic's requests always have a limit of their own, which is no matter for the budget.
    assert ending.status == ("completed" if path == "/messages" else "over_budget")


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({"prompt": ["a"] * 20}, 2000),
        ({"prompt": [[1, 2], [3]], "n": 2, "best_of": 3}, 600),
        ({"prompt": [1, 2, 3]}, 100),
    ],
)
async def test_a_limit_counts_once_for_each_answer_that_is_written(fields, bound):
    body = {"model": "m", "max_tokens": 100, **fields}
    sent, _, ending = await exchange("http://m.invalid/completions", body, max_cost=99)
    assert (sent, ending.over_budget.needed) == ([], bound)


@pytest.mark.any_loop
async def test_max_cost_bounds_a_turn_with_its_children(autojump_clock):
    async def parent():
        await spend(9, 2)
        await node.run_turn(spend, 4)
        await node.run_turn(spend, 50, detach=True)
        others.append(await node.start_turn(spend, 3, 3, math.inf, max_cost=100))
        await anyio.sleep(1)
        others.append(await node.start_turn(spend, 2))
        await forever()

    others = []
    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, parent, max_cost="10")
        endings = [ending, *[await other.wait() for other in others]]
    assert [(each.status, each.over_budget) for each in endings] == [
        ("over_budget", ending.over_budget)
    ] * 3
    assert (ending.cost, str(ending.over_budget)) == (9, "max_cost has 1 left, and this needs 2")


async def test_a_childs_own_max_cost_stops_only_the_child():
    async def parent():
        return (await end_of(node, spend, 2, max_cost=1)).status

    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, parent, max_cost=10)
        assert (ending.unwrap(), ending.over_budget) == ("over_budget", None)
        with pytest.raises(ValueError, match="no amount"):
            await node.start_turn(nothing, max_cost="fifty cents")


async def test_a_limit_on_cost_allows_nothing_that_has_no_price():
    async with open_node() as node:
        refusal = (await end_of(node, spend, 1, max_cost=10)).over_budget
    assert (refusal.limit, refusal.unpriced, "prices=" in str(refusal)) == ("max_cost", True, True)
    async with open_node(prices=PRICES) as node:
        search = functools.partial(spend, 7, 1, units={"web_searches": 1})
        [free], [limited] = [(await end_of(node, search, max_cost=n)).calls for n in (None, 10)]
    assert (free.accuracy, free.cost) == ("exact", None)
    assert (limited.accuracy, limited.cost) == ("estimated", 7)


@pytest.mark.any_loop
@pytest.mark.parametrize("is_async", [False, True])
async def test_each_owner_can_have_a_budget_of_their_own(tmp_path, is_async):
    async def look_up(owner):
        await anyio.sleep(0)
        return plans[owner]

    plans = {
        "free": Budget(cost_per_day=5),
        "pro": Budget(cost_per_day=50),
        "staff": None,
        "odd": 5,
    }
    budget = look_up if is_async else plans.__getitem__
    async with open_node(store=tmp_path / "db", budget=budget, prices=PRICES) as node:
        found = [
            (await end_of(node, spend, amount, owner=owner)).status
            for owner, amount in (("free", 6), ("pro", 6), ("staff", 600), ("free", 5))
        ]
        assert found == ["over_budget", "completed", "completed", "completed"]
        for owner, error in (
            ("free", trioturns.OverBudget),
            (None, trioturns.OverBudget),
            ("odd", TypeError),
            ("new", KeyError),
        ):
            with pytest.raises(error):
                await node.start_turn(nothing, owner=owner)
        plans["free"] = plans["pro"]
        await node.run_turn(spend, 6, owner="free")
        assert await node.turns() == []


@pytest.mark.parametrize(
    ("limit", "resets_at"),
    [
        ("cost_per_day", "2026-12-16"),
        ("tokens_per_day", "2026-12-16"),
        ("cost_per_month", "2027-01-01"),
    ],
)
async def test_a_refusal_says_what_was_needed_and_left_and_when_it_resets(
    tmp_path, monkeypatch, limit, resets_at
):
    monkeypatch.setattr(
        time, "time", datetime.datetime(2026, 12, 15, 9, tzinfo=datetime.UTC).timestamp
    )
    async with open_node(
        store=tmp_path / "db", budget=Budget(**{limit: 10}), prices=PRICES
    ) as node:
        await node.run_turn(spend, 4, owner="ann")
        refusal = pickle.loads(
            pickle.dumps((await end_of(node, spend, 7, owner="ann")).over_budget)
        )
    assert (refusal.limit, refusal.needed, refusal.left) == (limit, 7, 6)
    assert refusal.resets_at.isoformat() == f"{resets_at}T00:00:00+00:00"
    assert (
        str(refusal) == f"{limit} has 6 left, and this needs 7; it resets at {resets_at} 00:00 UTC"
    )


async def test_calls_side_by_side_share_what_a_budget_has_left(tmp_path):
    script = ScriptedModel(Answer(delay=math.inf))
    async with open_node(store=tmp_path / "db", budget=Budget(tokens_per_day=10_000)) as node:
        for _ in range(4):
            await node.start_turn(script.model().complete, [], owner="ann")
        await script.wait_for_request(4)
        reserved = (await node.usage()).reserved
    limits = sorted(seen.body.get("max_tokens", math.inf) for seen in script.requests)
    assert limits[2:] == [math.inf] * 2 and sum(limits[:2]) + 2 * 4096 == reserved.output_tokens
    assert reserved.input_tokens + reserved.output_tokens <= 10_000


async def test_usage_keeps_figures_apart_from_reservations_and_upper_bounds(autojump_clock):
    async with open_node(prices=PRICES) as node:
        await node.run_turn(spend, 9, 1)
        await end_of(node, spend, 20, 0, math.inf, timeout=1)
        await begin(node, spend, 300, 0, math.inf)
        usage = await node.usage()
    assert (usage.calls, usage.cost, usage.output_tokens) == (3, 1, 1)
    assert (usage.unknown.cost, usage.reserved.cost, usage.at_most.cost) == (20, 300, 321)


async def test_no_thread_can_reserve_what_a_call_is_about_to_be_charged():
    def rival():
        with contextlib.suppress(trioturns.OverBudget):
            let_in.append(bill.open_unstored(attrs.evolve(meter.call, id="rival"), False, None))

    def race(frame, event, _):
        """Give another thread a chance after each step of the settling."""
        if event == "return" and frame.f_code.co_filename == inspect.getfile(type(bill)):
            rivals.append(threading.Thread(target=rival))
            rivals[-1].start()
            rivals[-1].join(0.02)

    async def body():
        nonlocal bill, meter
        bill = bill_of(current_region())
        meter = await lowlevel.open_meter("m", max_input_tokens=0, max_output_tokens=10)
        meter.report(input_tokens=0, output_tokens=10)
        sys.setprofile(race)
        try:
            meter.settle()
        finally:
            sys.setprofile(None)
        for thread in rivals:
            thread.join()

    bill = meter = None
    rivals, let_in = [], []
    async with open_node(prices=PRICES) as node:
        ending = await end_of(node, body, max_cost=10)
    assert rivals and (let_in, ending.cost) == ([], 10)
