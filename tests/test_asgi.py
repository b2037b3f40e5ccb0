"""`trioturns.asgi`."""

import pytest
import trio

import trioturns
from tests.helpers import forever
from trioturns.asgi import TurnStream


async def get(app, last_event_id=None, leave_after=1000):
    async def receive():
        await trio.sleep(leave_after)
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    sent, headers = [], [] if last_event_id is None else [(b"last-event-id", last_event_id)]
    await app({"type": "http", "headers": headers}, receive, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent).decode()


async def talk():
    trioturns.emit("a\n\nevent: end\r")
    await trio.sleep(20)
    trioturns.emit({"b": 1})


async def test_events_resume_from_the_last_id(node, autojump_clock):
    app = TurnStream(node, (await node.start_turn(talk, owner="ann")).id, by="ann")
    first = 'id: 1\ndata: "a\\n\\nevent: end\\r"\n\n: keep-alive\n\n'
    rest = 'id: 2\ndata: {"b": 1}\n\nid: 3\nevent: end\ndata: {"status": "completed"}\n\n'
    assert await get(app) == (200, f"retry: 500\n\n{first}{rest}")
    assert await get(app, b" 1") == (200, f"retry: 500\n\n{rest}")
    assert await get(app, b"3") == (204, "")


@pytest.mark.parametrize(
    ("by", "last", "status"), [("bob", None, 404), ("ann", b"7", 400), ("ann", b"-1", 400)]
)
async def test_refusals(node, autojump_clock, by, last, status):
    turn = await node.start_turn(forever, owner="ann")
    assert await get(TurnStream(node, turn.id, by=by), last) == (status, "")


async def test_a_disconnect_is_not_a_stop(node, autojump_clock):
    turn = await node.start_turn(talk)
    await get(TurnStream(node, turn.id), leave_after=1)
    assert (trio.current_time(), (await turn.wait()).status) == (1, "completed")
