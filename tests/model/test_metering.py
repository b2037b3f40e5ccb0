"""The metered clients over real sockets, with the real SDKs."""

import contextlib
import gc
import gzip
import itertools
import json
import logging
import math
import random
import urllib.request
import zlib

import anthropic
import anyio
import httpx
import openai
import pytest
import trio
import trio.testing

import trioturns
from tests.helpers import eventually, open_descriptors
from tests.model.conftest import ASK, chunk, read_stream, replaying, row
from tests.postgres import free_port
from tests.work import in_process
from trioturns import http
from trioturns.http._proxies import proxy_for
from trioturns.model import Model, ModelError
from trioturns.testing import Answer, ScriptedModel


async def chat(url, client, stream):
    sdk = openai.AsyncOpenAI(base_url=url, api_key="key\n", http_client=client)
    options = {"stream_options": {"include_usage": True}} if stream else {}
    return await sdk.chat.completions.create(
        model="scripted", messages=ASK, stream=stream, **options
    )


async def responses(url, client, stream):
    sdk = openai.AsyncOpenAI(base_url=url, api_key="key", http_client=client)
    return await sdk.responses.create(model="scripted", input="Hello", stream=stream)


async def messages(url, client, stream):
    sdk = anthropic.AsyncAnthropic(
        base_url=url.removesuffix("/v1"), api_key="key\n", http_client=client
    )
    return await sdk.messages.create(model="scripted", messages=ASK, max_tokens=99, stream=stream)


APIS = [chat, responses, messages]


async def call(api, url, client, stream):
    answer = await api(url, client, stream)
    if stream:
        async for _ in answer:
            trioturns.emit("event")


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_the_sdks_get_exact_rows_also_for_their_hidden_retries(node, api, stream, loop):
    answer = Answer("one two three", input_tokens=40, cached_tokens=30, reasoning_tokens=5)
    script = ScriptedModel(Answer(status=429, headers={"retry-after-ms": "1"}), answer)
    runner = (trioturns.run_in_asyncio,) * (loop == "asyncio")
    async with script.serve() as url, http.sdk_client() as client:
        ending = await (await node.start_turn(*runner, call, api, url, client, stream)).wait()
    ending.unwrap()
    assert [row(call) for call in ending.calls] == [("exact", 0, 0), ("exact", 40, 8)]
    assert (ending.calls[1].cached_tokens, ending.calls[1].reasoning_tokens) == (30, 5)


@pytest.mark.parametrize("finish_on_stop", [False, True])
@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("api", APIS)
async def test_an_sdk_stream_that_is_stopped(node, api, loop, finish_on_stop):
    answer = Answer(
        "one two three four five", linger=0.5 if finish_on_stop else math.inf, input_tokens=1234
    )
    script, runner = ScriptedModel(answer), (trioturns.run_in_asyncio,) * (loop == "asyncio")
    async with script.serve() as url, http.sdk_client(finish_on_stop=finish_on_stop) as client:
        turn = await node.start_turn(*runner, call, api, url, client, True)
        async with node.watch(turn.id) as events:
            for _ in range({chat: 6, responses: 8, messages: 8}[api]):  # All before the stall.
                await anext(events)
        await node.stop_turn(turn.id)
        await script.requests[0].over.wait()
    ending = await turn.wait()
    [(accuracy, tokens_in, tokens_out)] = map(row, ending.calls)
    assert (accuracy, tokens_out, ending.crash) == (
        "exact" if finish_on_stop else "estimated",
        5,
        None,
    )
    assert (tokens_in == 1234) == (finish_on_stop or api is messages)
    assert (len(script.requests), script.requests[0].finished) == (1, finish_on_stop)


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
async def test_the_turn_closes_a_response_that_it_left_open(node, loop):
    script, kept = ScriptedModel(Answer("one two", linger=math.inf)), []

    async def forgetful():
        kept.append(await chat(url, client, True))

    async with script.serve() as url, http.sdk_client() as client:
        runner = (trioturns.run_in_asyncio,) * (loop == "asyncio")
        ending = await (await node.start_turn(*runner, forgetful)).wait()
        await script.requests[0].over.wait()
    assert (len(ending.calls), ending.finalizer_failures) == (1, ())


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected:ResourceWarning")
@pytest.mark.parametrize("closed_by", ["the turn", "a finalizer", "the collector"])
async def test_finish_on_stop_finishes_a_stream_whoever_closes_it(node, loop, closed_by):
    async def close_when_dropped(stream):
        try:
            yield
        finally:
            await stream.close()

    async def body():
        stream = await chat(url, client, True)
        if closed_by == "the collector":
            await anext(dropped := close_when_dropped(stream))
        try:
            trioturns.emit("reading")
            await anyio.sleep_forever()
        finally:
            if closed_by == "the collector":
                del dropped
            elif closed_by == "a finalizer":
                with trioturns.finalizer():
                    await stream.close()

    script = ScriptedModel(Answer("one two", linger=0.1))
    async with script.serve() as url, http.sdk_client(finish_on_stop=True) as client:
        turn = await node.start_turn(*(trioturns.run_in_asyncio,) * (loop == "asyncio"), body)
        async with node.watch(turn.id) as events:
            await anext(events)
        turn.stop()
        ending = await turn.wait()
    assert ([call.accuracy for call in ending.calls], ending.finalizer_failures) == (["exact"], ())


async def test_finish_on_stop_finishes_a_stream_that_another_task_is_reading(node):
    async def read(response):
        async for _ in response.stream:
            reading.set()

    async def body():
        request = {"model": "m", "messages": ASK, "stream": True}
        request["stream_options"] = {"include_usage": True}
        async with client.stream("POST", f"{url}/chat/completions", json=request) as response:
            trioturns.current_turn().nursery.start_soon(read, response)
            await trio.sleep_forever()

    script, reading = ScriptedModel(Answer("one two", linger=0.3)), trio.Event()
    async with script.serve() as url, http.client(finish_on_stop=True) as client:
        turn = await node.start_turn(body)
        await reading.wait()
        await trio.testing.wait_all_tasks_blocked()
        turn.stop()
        ending = await turn.wait()
    assert ([call.accuracy for call in ending.calls], ending.crash) == (["exact"], None)


async def test_a_stream_begun_in_a_finalizer_after_the_stop_is_an_ordinary_one(node):
    async def body():
        trioturns.current_turn().nursery.start_soon(node.stop_turn, trioturns.current_turn().id)
        with trioturns.finalizer(timeout=10):
            await trioturns.current_signal().wait()
            async with Model("scripted", base_url=url, finish_on_stop=True) as model:
                async with model.stream(ASK) as stream:
                    trioturns.emit(await anext(aiter(stream)))

    async with ScriptedModel(Answer("one", linger=math.inf)).serve() as url:
        ending = await (await node.start_turn(body)).wait()
    assert (ending.partial, ending.finalizer_failures) == (("one",), ())
    assert [call.accuracy for call in ending.calls] == ["estimated"]


async def stream_and_stall_in_asyncio(url):
    async with http.sdk_client(finish_on_stop=True) as client, await chat(url, client, True):
        trioturns.emit("reading")
        await anyio.sleep_forever()


@pytest.mark.parametrize(
    "call",
    [
        (trioturns.run_in_process, in_process.stream_and_stall),
        (trioturns.run_in_asyncio, stream_and_stall_in_asyncio),
    ],
    ids=["process", "asyncio"],
)
async def test_finish_on_stop_does_not_finish_a_stream_whose_guest_is_cancelled(node, call):
    async def body():
        with scope:
            await call[0](call[1], url)

    scope, script = trio.CancelScope(), ScriptedModel(Answer("one two", linger=5))
    async with script.serve() as url:
        turn = await node.start_turn(body)
        async with node.watch(turn.id) as events:
            await anext(events)
        scope.cancel()
        [row] = (await turn.wait()).calls
    assert row.accuracy != "exact"


async def model_in_a_worker(url):
    async with Model("scripted", base_url=url) as model:
        await model.complete(ASK)
        async with model.stream(ASK) as stream:
            async for piece in stream:
                trioturns.emit(piece)


async def test_metering_works_in_a_worker_process(node):
    script = ScriptedModel("whole", Answer("cut short", linger=math.inf))
    async with script.serve() as url:
        turn = await node.start_turn(trioturns.run_in_process, model_in_a_worker, url)
        async with node.watch(turn.id) as events:
            await anext(events)
        turn.stop()
        assert [call.accuracy for call in (await turn.wait()).calls] == ["exact", "estimated"]


USAGE = {
    "prompt_tokens": 11,
    "completion_tokens": 2,
    "prompt_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 4},
}


async def post(transport, path="/v1/chat/completions", **body):
    async with http.client(transport=transport) as client:
        return await client.post(
            f"http://model.invalid{path}", json={"model": "m", "messages": ASK, **body}
        )


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("", bytes)]
)
@pytest.mark.parametrize("stream", [False, True])
async def test_usage_is_read_however_the_body_is_encoded_and_split(name, compress, stream):
    usage = json.dumps({"choices": [], "usage": USAGE})
    text = (
        chunk('fake "usage": {"prompt_tokens": 9}') * 400 + f"data: {usage}\n\n"
        if stream
        else usage
    )
    data, rng = compress(text.encode()), random.Random(1)
    cuts = [0, *sorted(rng.sample(range(len(data)), 40)), len(data)]
    parts = [data[start:end] for start, end in itertools.pairwise(cuts)]
    kind = "text/event-stream" if stream else "application/json"
    response = await post(replaying(parts, kind, **({"content-encoding": name} if name else {})))
    call = response.extensions[http.METER].call
    assert (response.text, row(call), call.cached_tokens, call.cache_write_tokens) == (
        text,
        ("exact", 11, 2),
        3,
        4,
    )


async def test_usage_so_far_is_not_taken_for_the_total():
    running = chunk("a")[:-3] + f', "usage": {json.dumps(USAGE)}}}\n\n'
    response = await post(replaying([running, chunk("b")]))
    assert row(response.extensions[http.METER].call) == ("estimated", 11, 3)


@pytest.mark.parametrize(
    "body", ["", "not JSON", '{"usage": {"prompt_tokens": "many"}}', '{"usage": null}']
)
async def test_an_answer_with_no_usage_is_never_a_silent_zero(body):
    call = (await post(replaying([body], "application/json"))).extensions[http.METER].call
    assert call.accuracy == "unknown" and call.input_tokens > 0


async def test_an_image_does_not_reserve_a_token_for_each_byte():
    image = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "A" * 3_000_000}}],
    }
    call = (await post(replaying([""]), messages=[image])).extensions[http.METER].call
    assert 50_000 < call.input_tokens < 51_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_only_anthropics_own_debug_log_shows_content(node, caplog, api, stream):
    caplog.set_level(logging.DEBUG)
    script = ScriptedModel(Answer("Hello", headers={"x-note": "Hello"}))  # The prompts say it too.
    async with script.serve() as url, http.sdk_client(params={"key": "Hello"}) as client:
        await node.run_turn(call, api, url, client, stream)
    telling = {
        (record.name.partition(".")[0], record.levelname)
        for record in caplog.records
        if "Hello" in record.getMessage()
    }
    assert telling == ({("anthropic", "DEBUG")} if api is messages else set())


async def test_other_requests_pass_through_with_no_row(node):
    async def browse():
        async with http.client(
            transport=replaying(["page"], "text/html"), base_url="http://site.invalid"
        ) as client:
            assert (await client.get("/v1/chat/completions")).text == "page"
            await client.post("/v1/files", json={"model": "m"})
            await client.post("/channels/7/messages", json={"content": "hello"})
            await client.post("/survey/responses", content=b"not JSON")

    assert (await (await node.start_turn(browse)).wait()).calls == ()


async def test_a_request_that_never_connects_costs_nothing(node):
    async with Model("scripted", base_url=f"http://127.0.0.1:{free_port()}", retries=0) as model:
        ending = await (await node.start_turn(model.complete, ASK)).wait()
    with pytest.raises(ModelError, match="ConnectError"):
        ending.unwrap()
    assert (ending.calls, (await node.usage()).calls) == ((), 0)


async def test_1000_cancels_over_tls_leak_no_slot_or_socket_and_miss_no_row(node, tls):
    script, rng, rows = ScriptedModel(Answer("a b c d e f")), random.Random(22), []
    gc.collect()
    before = open_descriptors()
    async with script.serve(tls=tls.server) as url:
        async with Model("scripted", base_url=url, verify=tls.client, max_connections=4) as model:

            async def stop_some():
                for _ in range(125):
                    turn = await node.start_turn(
                        *rng.choice([(read_stream, model), (model.complete, ASK)])
                    )
                    for _ in range(rng.randrange(rng.choice([30, 100, 300]))):
                        await trio.lowlevel.checkpoint()
                    turn.stop()
                    ending = await turn.wait()
                    assert (ending.crash, ending.finalizer_failures) == (None, ())
                    rows.extend(ending.calls)

            async with trio.open_nursery() as nursery:
                for _ in range(8):
                    nursery.start_soon(stop_some)
            assert len(rows) >= len(script.requests)
            assert {call.accuracy for call in rows} == {"exact", "estimated", "unknown"}

            # All four slots are free, and no socket is left but those kept for reuse.
            async with contextlib.AsyncExitStack() as stack:
                for _ in range(4):
                    await stack.enter_async_context(model.stream(ASK))
            await eventually(lambda: open_descriptors() <= before + 1 + 2 * 4)
    assert open_descriptors() == before


async def test_connections_are_reused(tls):
    async with (
        ScriptedModel("ok").serve(tls=tls.server) as url,
        http.client(verify=tls.client) as client,
    ):
        ports = set()
        for _ in range(3):
            response = await client.post(
                f"{url}/chat/completions", json={"model": "m", "messages": ASK}
            )
            ports.add(response.extensions["network_stream"].get_extra_info("client_addr"))
    assert len(ports) == 1


@pytest.mark.parametrize("how", ["argument", "variable", "bypassed"])
async def test_proxies_and_authorities_work_as_in_httpx(node, nursery, tls, monkeypatch, how):
    tunnels = []

    async def copy(source, sink):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                await sink.send_all(data)
        await sink.aclose()

    async def tunnel(client):
        tunnels.append((await client.receive_some()).split()[:2])
        async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(url).port) as server:
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as copiers:
                copiers.start_soon(copy, client, server)
                copiers.start_soon(copy, server, client)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, tunnel, listeners)
    proxy = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    if how != "argument":
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1" if how == "bypassed" else "other.invalid")
    script = ScriptedModel("ok", Answer(delay=math.inf))
    async with script.serve(tls=tls.server) as url:
        async with Model("scripted", base_url=url, retries=0) as wary:
            with pytest.raises(ModelError, match="ConnectError"):
                await wary.complete(ASK)
        with tls.authority.cert_pem.tempfile() as path:
            monkeypatch.setenv("SSL_CERT_FILE", path)
            async with Model(
                "scripted", base_url=url, proxy=proxy if how == "argument" else None
            ) as model:
                assert (await node.run_turn(model.complete, ASK)).text == "ok"
                turn = await node.start_turn(model.complete, ASK)
                seen = await script.wait_for_request(2)
                turn.stop()
                await seen.over.wait()
    assert bool(tunnels) == (how != "bypassed") and all(verb == b"CONNECT" for verb, _ in tunnels)
    assert [call.accuracy for call in (await turn.wait()).calls] == ["unknown"]


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


COMPACTED = {
    "input_tokens": 5,
    "output_tokens": 1,
    "iterations": [
        {"type": "compaction", "input_tokens": 100, "output_tokens": 10},
        {"type": "message", "input_tokens": 5, "output_tokens": 1},
    ],
}
SAID = [{"message": {"content": "two words"}}]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/messages", {"usage": COMPACTED}, ("exact", 11)),
        ("/model/claude/invoke", {"usage": {"input_tokens": 5, "output_tokens": 2}}, ("exact", 2)),
        (
            "/models/claude:rawPredict",
            {"usage": {"input_tokens": 5, "output_tokens": 2}},
            ("exact", 2),
        ),
        ("/v1/embeddings", {"usage": {"prompt_tokens": 5, "total_tokens": 5}}, ("exact", 0)),
        ("/v1/images/generations", {"data": []}, ("unknown", 4096)),
        (
            "/v1/chat/completions",
            {"usage": {"prompt_tokens": 9, "completion_tokens": 4, "total_tokens": 913}},
            ("exact", 904),
        ),
        (
            "/v1/chat/completions",
            {"choices": SAID, "usage": {"prompt_tokens": 0, "completion_tokens": 0}},
            ("estimated", 2),
        ),
        (
            "/v1/chat/completions",
            {"choices": SAID, "usage": {"prompt_tokens": 9, "completion_tokens": None}},
            ("estimated", 2),
        ),
        (
            "/v1/responses",
            event(
                type="response.created", response={"usage": {"input_tokens": 3, "output_tokens": 0}}
            ),
            ("estimated", 0),
        ),
        (
            "/v1/chat/completions",
            event(choices=[]) + event(choices=[{}], usage=USAGE),
            ("estimated", 2),
        ),
        (
            "/v1/chat/completions",
            chunk(reasoning="hm", reasoning_content="hm", reasoning_details=[{"text": "hm"}]),
            ("estimated", 1),
        ),
    ],
)
async def test_a_row_is_exact_only_if_the_figures_are_final_and_whole(path, body, expected):
    transport = (
        replaying([body])
        if isinstance(body, str)
        else replaying([json.dumps(body)], "application/json")
    )
    call = (await post(transport, path)).extensions[http.METER].call
    assert (row(call)[::2], call.input_tokens > 0) == (expected, True)


async def test_text_with_no_spaces_is_no_attachment():
    prompt = [{"role": "user", "content": json.dumps(list(range(30_000)), separators=(",", ":"))}]
    assert (await post(replaying([chunk("a")]), messages=prompt)).extensions[
        http.METER
    ].call.input_tokens > 60_000


async def test_a_request_waits_for_a_connection_only_so_long():
    async with (
        ScriptedModel(Answer(linger=math.inf)).serve() as url,
        http.client(max_connections=1) as client,
    ):
        async with client.stream(
            "POST", f"{url}/chat/completions", json={"messages": ASK, "stream": True}
        ):
            with pytest.raises(httpx.PoolTimeout):
                await client.get(url, timeout=0.05)


@pytest.mark.parametrize(
    "exception",
    [
        "llm.test",
        ".llm.test",
        "LLM.test:8000",
        "http://llm.test",
        "https://llm.test",
        "x, *",
        "localhost",
        "127.0.0.1",
        "::1",
        "lm.test",
    ],
)
async def test_no_proxy_means_what_it_does_to_httpx(monkeypatch, exception):
    monkeypatch.setenv("ALL_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", exception)
    hosts = (
        "llm.test",
        "llm.test:8000",
        "a.llm.test",
        "localhost:1",
        "a.localhost",
        "127.0.0.1:1",
        "[::1]:1",
    )
    async with httpx.AsyncClient(verify=False) as reference:  # It is only asked, and sends nothing.
        for url in (httpx.URL(f"http://{host}") for host in hosts):
            theirs = reference._transport_for_url(url) is not reference._transport
            assert (
                bool(proxy_for((url.scheme, url.host, url.port), urllib.request.getproxies()))
                == theirs
            ), url
