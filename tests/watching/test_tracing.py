"""OpenTelemetry's providers can be set only once, so the traced program has a process of its own."""

import json
import subprocess
import sys

PROGRAM = """
import asyncio, contextlib, json
import aiordd
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter, reader, tracer = InMemorySpanExporter(), InMemoryMetricReader(), trace.get_tracer("app")

async def call(n):
    with tracer.start_as_current_span("call"):
        return n

async def main():
    async with aiordd.Context(workers=1, executor="inline") as ctx:
        await ctx.range(1).count()
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        metrics.set_meter_provider(MeterProvider([reader]))
        with tracer.start_as_current_span("request") as request:
            await ctx.range(1).repartition(1).map(call).count()
            assert trace.get_current_span() is request
        with contextlib.suppress(ValueError):
            await ctx.parallelize(["card 4111"]).map(int).collect()
        provider.id_generator.generate_span_id = lambda: 1 / 0
        assert await ctx.range(1).count() == 1

asyncio.run(main())
spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]
(scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
counters = {m.name: sum(getattr(p, "value", 0) for p in m.data.data_points) for m in scope.metrics}
(duration,) = (m for m in scope.metrics if m.name == "aiordd.job.duration")
counters["buckets"] = duration.data.data_points[0].explicit_bounds
print(json.dumps([spans, counters]))
"""


def run(program):
    return subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_spans_nest_under_the_request_and_counters_add_up():
    output = run(PROGRAM)
    spans, counters = json.loads(output)
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert [(span["name"], names.get(span["parent_id"])) for span in spans] == [
        ("aiordd shuffle stage", "aiordd count"),
        ("call", "aiordd count"),
        ("aiordd result stage", "aiordd count"),
        ("aiordd count", "request"),
        ("request", None),
        ("aiordd result stage", "aiordd collect"),
        ("aiordd collect", None),
    ]
    assert spans[0]["attributes"]["aiordd.records_written"] == 1
    assert (spans[-1]["status"]["status_code"], spans[-1]["attributes"]["error.type"]) == (
        "ERROR",
        "ValueError",
    )
    assert "card 4111" not in output
    assert (counters["aiordd.jobs"], counters["aiordd.records_written"]) == (3, 1)
    assert {0.01, 0.1, 1, 60, 3600} <= set(counters["buckets"])


def test_a_job_imports_no_extra_by_itself():
    program = """
import asyncio, sys, aiordd
async def main():
    async with aiordd.Context(executor="inline", progress=True) as ctx:
        await ctx.range(1).count()
asyncio.run(main())
print([name for name in ("opentelemetry", "tqdm", "fastapi", "jinja2") if name in sys.modules])
"""
    assert run(program) == "[]\n"
