"""Spans and metrics, through the real SDK."""

import types

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

import trioturns
from tests.helpers import begin, nothing
from trioturns.otel import OpenTelemetry
from trioturns.testing import Answer, ScriptedModel


def recorder():
    spans, metrics, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    instrument = OpenTelemetry(tracer_provider=tracing, meter_provider=MeterProvider([metrics]))
    return types.SimpleNamespace(
        spans=spans, metrics=metrics, tracer=tracing.get_tracer("test"), instrument=instrument
    )


async def test_turns_commands_and_calls_nest_under_the_callers_span():
    async def child():
        await trioturns.run_command(["sh", "-c", "exit 3"], check=False)

    async def body():
        await node.run_turn(child)
        await ScriptedModel(Answer("a b", input_tokens=7, cached_tokens=2)).model().complete([])
        raise KeyError

    seen, prices = recorder(), {"scripted": trioturns.Price(1_000_000, 0)}
    async with trioturns.open_node(instrument=seen.instrument, prices=prices) as node:
        with seen.tracer.start_as_current_span("request"):
            turn = await node.start_turn(body)
        await turn.wait()
        await node.stop_turn((await begin(node)).id)
    request, command, inner, call, outer, stopped = seen.spans.get_finished_spans()
    assert [span.name for span in (command, inner, call, outer)] == [
        "command",
        "turn",
        "chat scripted",
        "turn",
    ]
    for span, parent in ((command, inner), (inner, outer), (call, outer), (outer, request)):
        assert span.parent.span_id == parent.context.span_id
    assert command.attributes["process.exit.code"] == 3
    assert (outer.attributes["trioturns.turn.id"], outer.attributes["error.type"]) == (
        turn.id,
        "KeyError",
    )
    assert (outer.status.is_ok, stopped.status.is_ok, stopped.parent) == (False, True, None)
    assert [
        call.attributes[f"gen_ai.usage.{name}_tokens"]
        for name in ("input", "output", "cache_read.input")
    ] == [7, 2, 2]
    conventional = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert {name for name in call.attributes if name.startswith("gen_ai")} <= conventional

    [scope] = seen.metrics.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    assert {p.attributes["trioturns.turn.status"] for p in points["trioturns.turn.duration"]} == {
        "completed",
        "failed",
        "stopped",
    }
    assert {
        p.attributes["gen_ai.token.type"]: p.sum for p in points["gen_ai.client.token.usage"]
    } == {"input": 7, "output": 2}
    assert (points["trioturns.turn.active"][0].value, points["trioturns.call.cost"][0].value) == (
        0,
        7,
    )


@pytest.mark.parametrize("hook", [lambda start: 1 / 0, lambda start: lambda ending: 1 / 0])
async def test_a_broken_instrument_harms_no_turn(hook, caplog):
    async with trioturns.open_node(instrument=types.SimpleNamespace(turn=hook)) as node:
        await node.run_turn(nothing)
    assert caplog.text.count("an instrument raised ZeroDivisionError") == 1
