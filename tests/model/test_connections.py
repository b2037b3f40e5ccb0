"""What a metered client does with its connections, over real sockets."""

import math

import httpx
import pytest
import trio
import trio.testing

from tests.model.conftest import ASK
from trioturns import http
from trioturns.http import _leases
from trioturns.testing import Answer, ScriptedModel

CHAT = {"model": "scripted", "messages": ASK}


@pytest.mark.parametrize(("max_idle", "connections"), [(1, 1), (0, 2)])
async def test_idle_connections_are_bounded_and_the_callers_trace_is_told(
    monkeypatch, max_idle, connections
):
    async def trace(event, info):
        events.append(event)

    events = []
    monkeypatch.setattr(_leases, "MAX_IDLE", max_idle)
    async with ScriptedModel().serve() as url, http.client() as client:
        for _ in range(2):
            await client.post(f"{url}/chat/completions", json=CHAT, extensions={"trace": trace})
    assert events.count("connection.connect_tcp.complete") == connections


async def test_an_upload_is_streamed_as_it_is():
    async def pieces():
        yield b'{"a": '
        yield b"1}"

    script = ScriptedModel()
    async with script.serve() as url, http.client() as client:
        await client.put(f"{url}/files", content=pieces())
    [seen] = script.requests
    assert (seen.body, seen.headers["transfer-encoding"]) == ({"a": 1}, "chunked")


async def test_closing_a_response_under_its_reader_hangs_up():
    async def read():
        with pytest.raises(httpx.ReadError):
            await response.aread()

    script = ScriptedModel(Answer("never", interval=math.inf))
    async with script.serve() as url, http.client() as client:
        request = client.build_request("POST", f"{url}/chat/completions", json=CHAT)
        response = await client.send(request, stream=True)
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read)
                await trio.testing.wait_all_tasks_blocked()
                await response.aclose()
            await script.requests[0].over.wait()
