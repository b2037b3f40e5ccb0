"""`ScriptedModel` refuses and answers as the providers do."""

import anthropic
import pytest

from tests.model.conftest import ASK
from trioturns import http
from trioturns.testing import Answer, ScriptedModel

UNASKED = {"role": "tool", "tool_call_id": "call_0", "content": "result"}


@pytest.mark.parametrize(
    ("body", "words"),
    [([], "must be a JSON object"), ({"messages": [*ASK, UNASKED]}, "must answer a tool call")],
)
async def test_a_bad_request_is_refused(body, words):
    async with ScriptedModel().serve() as url, http.client() as client:
        response = await client.post(f"{url}/chat/completions", json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


async def test_anthropics_sdk_reads_a_streamed_tool_call():
    script = ScriptedModel(Answer("Waving.", tool_calls=[("wave", {"hand": "left"})]))
    async with script.serve() as url, http.sdk_client() as client:
        sdk = anthropic.AsyncAnthropic(
            base_url=url.removesuffix("/v1"), api_key="key", http_client=client
        )
        async with sdk.messages.stream(model="scripted", messages=ASK, max_tokens=9) as stream:
            text, use = (await stream.get_final_message()).content
    assert (text.text, use.name, use.input) == ("Waving.", "wave", {"hand": "left"})


async def test_a_failure_in_the_block_comes_out_in_no_group():
    with pytest.raises(KeyError):
        async with ScriptedModel().serve():
            raise KeyError
