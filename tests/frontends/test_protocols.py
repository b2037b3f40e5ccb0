"""What `TurnStream` sends in each protocol, where no client is needed to judge it."""

import functools
import json

import anyio
import pydantic
import pytest

import trioturns
from tests.helpers import SECRET, begin, forever
from tests.test_asgi import get
from trioturns.asgi import AgentError, TurnStream, emit_events
from trioturns.asgi._translator import PROBLEMS

pytestmark = pytest.mark.any_loop


async def events_of(stream, **options):
    status, body = await get(stream, **options)
    assert status == 200
    lines = [line.removeprefix("data: ") for line in body.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


async def emitting(*values, then=None):
    for value in values:
        trioturns.emit(value)
    if then is not None:
        await then()


async def test_strings_become_one_text_and_other_values_data(node):
    turn = await node.start_turn(emitting, "a", "", {"type": ["odd"]}, "b\n\n")
    block = {"id": f"{turn.id}-1"}
    expected = [
        {"type": "start", "messageId": turn.id},
        {"type": "text-start", **block},
        {"type": "text-delta", **block, "delta": "a"},
        {"type": "data-value", "data": {"type": ["odd"]}},
        {"type": "text-delta", **block, "delta": "b\n\n"},
        {"type": "text-end", **block},
        {"type": "finish"},
        "[DONE]",
    ]
    stream = TurnStream(node, turn.id, protocol=" Vercel\n")
    assert await events_of(stream) == await events_of(stream, last_event_id=b"2") == expected
    assert stream.headers["x-vercel-ai-ui-message-stream"] == "v1"


async def test_an_unknown_protocol_is_an_error(node):
    with pytest.raises(ValueError, match="'vercel', 'ag-ui' or None"):
        TurnStream(node, "id", protocol="agui")


@pytest.mark.parametrize("make", [TurnStream, TurnStream.for_key])
async def test_a_users_number_in_place_of_an_owner_is_an_error(node, make):
    with pytest.raises(TypeError, match="by must be an owner's str"):
        make(node, "chat", by=7)


async def test_a_turn_in_place_of_its_id_is_an_error_in_the_endpoint(node):
    with pytest.raises(TypeError, match=r"pass turn\.id"):
        TurnStream(node, await node.start_turn(forever))


@pytest.mark.parametrize("key", ["", "x" * 600, "chat\0"], ids=["empty", "long", "NUL"])
async def test_a_key_that_no_turn_can_have_is_idle(node, key):
    assert await get(TurnStream.for_key(node, key)) == (204, "")


@pytest.mark.parametrize("status", ["completed", "stopped", "replaced", "gone", "deadline"])
async def test_an_emitted_ending_waits_for_the_real_one(node, autojump_clock, status):
    ids = {"threadId": "t", "runId": "r"}
    start, finish = {"type": "RUN_STARTED", **ids}, {"type": "RUN_FINISHED", **ids, "result": 1}

    async def body():
        await emitting(start, finish)
        await anyio.sleep(20 if status == "deadline" else 5)
        if status == "replaced":
            await node.start_turn(emitting, keys=["k"], if_busy="replace", detach=True)
        elif status != "completed":
            await node.stop_key("k", reason=status, wait=False)
        await anyio.sleep(1)

    turn = await node.start_turn(body, keys=["k"], timeout=10)
    ending = {
        "completed": finish | {"outcome": {"type": "success"}},
        "deadline": {"type": "RUN_ERROR", "code": "deadline", "message": PROBLEMS["deadline"]},
    }.get(status, {"type": "RUN_FINISHED", **ids, "outcome": {"type": "cancelled"}})
    assert await events_of(TurnStream(node, turn.id, protocol="ag-ui")) == [start, ending]


def test_every_status_is_a_success_a_request_or_a_problem():
    asked_for = {"completed", "stopped", "replaced", "gone", "handed_over"}
    assert set(trioturns.Status) - asked_for == PROBLEMS.keys()


async def test_a_second_run_in_the_turn_takes_back_the_error_of_the_first(node):
    start, error = {"type": "start"}, {"type": "error", "errorText": "Oh"}
    for values, last in ([start, error], error), ([start, error, start], {"type": "finish"}):
        turn = await node.start_turn(emitting, *values)
        assert await events_of(TurnStream(node, turn.id, protocol="vercel")) == [
            start,
            last,
            "[DONE]",
        ]


async def test_a_cut_closes_what_is_open_and_answers_each_tool_call(node):
    call = {"type": "tool_call", "id": "c", "name": "look", "arguments": "{"}
    values = {"type": "round", "number": 1}, call, {"type": "reasoning", "text": "Hm"}
    turn = await begin(node, functools.partial(emitting, *values, then=forever))
    await node.stop_turn(turn.id)
    vercel = await events_of(TurnStream(node, turn.id, protocol="vercel"))
    assert [event["type"] for event in vercel[1:-1]] == [
        *("start-step", "tool-input-available", "reasoning-start", "reasoning-delta"),
        *("reasoning-end", "finish-step", "tool-output-error"),
        *("start-step", "data-cut", "finish-step", "abort"),
    ]
    ag_ui = await events_of(TurnStream(node, turn.id, protocol="ag-ui"))
    assert [event["type"] for event in ag_ui[4:]] == [
        *("REASONING_START", "REASONING_MESSAGE_START", "REASONING_MESSAGE_CONTENT"),
        *("REASONING_MESSAGE_END", "REASONING_END", "TOOL_CALL_RESULT", "RUN_FINISHED"),
    ]


@pytest.mark.parametrize("arguments", ['{"n": 1e999}', "[NaN]"])
async def test_arguments_with_no_json_value_are_sent_as_text(node, arguments):
    call = {"type": "tool_call", "id": "c", "name": "look", "arguments": arguments}
    turn = await node.start_turn(emitting, call)
    assert (await events_of(TurnStream(node, turn.id, protocol="vercel")))[1]["input"] == arguments


async def test_a_question_is_sent_as_open_only_while_it_is(node, autojump_clock):
    request = {"type": "tool-approval-request", "approvalId": "b", "toolCallId": "c"}

    async def body():
        await trioturns.ask_user("Sure?", id="a")
        await trioturns.ask_user(request, id="b")

    turn = await begin(node, body)
    question = {"id": "a", "value": "Sure?", "open": True}
    plain = f"retry: 500\n\nid: 1\nevent: question\ndata: {json.dumps(question)}\n\n"
    assert await get(TurnStream(node, turn.id), leave_after=1) == (200, plain)
    await node.answer(turn.id, "a", True)
    events = await events_of(TurnStream(node, turn.id, protocol="vercel"), leave_after=1)
    closed = question | {"turn": turn.id, "open": False}
    assert events[1:] == [{"type": "data-question", "id": "a", "data": closed}, request]
    await node.stop_turn(turn.id)


async def test_a_node_out_of_reach_is_an_error_with_words(autojump_clock):
    async with trioturns.open_node(relay=trioturns.Relay(secret=SECRET)) as node:
        stream = TurnStream(node, "0123456789abcdef-1", protocol="ag-ui")
        assert await get(stream, accept=b"text/event-stream") == (503, "Service Unavailable")


@pytest.mark.parametrize("protocol", [None, "vercel", "ag-ui"])
async def test_a_key_with_no_turn_of_the_users_is_idle(node, autojump_clock, protocol):
    stream = TurnStream.for_key(node, "chat", by="bob", protocol=protocol)
    assert await get(stream) == (204, "")
    async with node.prepare_turn(forever, keys=["chat"], owner="bob") as turn:
        assert await get(stream) == (204, "")
    await node.stop_turn(turn.id, by="bob")
    await begin(node, keys=["chat"], owner="ann")
    assert await get(stream) == (204, "")


async def test_a_key_serves_its_running_turn_and_then_the_one_that_replaces_it(
    node, autojump_clock
):
    async def slow_to_stop():
        trioturns.emit("old")
        trioturns.defer(anyio.sleep, 5)
        await forever()

    stream = TurnStream.for_key(node, "chat")
    old = await begin(node, slow_to_stop, keys=["chat"])
    await begin(node, emitting, "queued", keys=["chat"], if_busy="queue")
    assert await get(stream, leave_after=1) == (
        200,
        f'retry: 500\n\nid: {old.id}/1\ndata: "old"\n\n',
    )
    assert await get(stream, f"{old.id}/1".encode(), leave_after=1) == (200, "retry: 500\n\n")
    await begin(node, emitting, "new", keys=["chat"], if_busy="replace")
    assert await events_of(stream) == ["new", {"status": "completed"}]
    await begin(node, keys=["chat"])
    assert await get(stream, f"{old.id}/1".encode()) == (204, "")


class Result(pydantic.BaseModel):
    type: str = "tool-output-available"
    tool_call_id: str = pydantic.Field(alias="toolCallId")
    output: object
    preliminary: bool | None = None


async def test_an_adapters_error_fails_the_turn_after_its_last_event(node):
    async def adapter():
        yield (error := {"type": "error", "errorText": "Oh"})
        yield Result(toolCallId="c", output=None)
        errors.append(error)

    errors = []
    ending = await (await node.start_turn(emit_events, adapter())).wait()
    result = {"type": "tool-output-available", "toolCallId": "c", "output": None}
    assert (ending.status, ending.partial) == ("failed", (*errors, result))
    with pytest.raises(AgentError) as raised:
        ending.unwrap()
    assert [raised.value.event] == errors and "Oh" not in str(raised.value)


async def test_an_adapter_is_closed_if_its_event_is_refused(node):
    async def adapter():
        try:
            yield object()
        finally:
            closed.append(trioturns.current_turn().id)

    closed = []
    turn = await node.start_turn(emit_events, adapter())
    assert ((await turn.wait()).status, closed) == ("failed", [turn.id])
