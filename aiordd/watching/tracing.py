"""OpenTelemetry spans and counters. Imported only once the application has imported OpenTelemetry itself."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, metrics, trace

from aiordd.core.errors import log
from aiordd.watching.info import JobInfo, StageInfo

_tracer = trace.get_tracer("aiordd")
_meter = metrics.get_meter("aiordd")
_jobs = _meter.create_counter("aiordd.jobs", "{job}", "Jobs that have ended")
# The default buckets are meant for milliseconds.
_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 14400]
_duration = _meter.create_histogram(
    "aiordd.job.duration", "s", "How long jobs took", explicit_bucket_boundaries_advisory=_SECONDS
)
_counters = {
    name: _meter.create_counter(f"aiordd.{name}", unit)
    for unit, names in {
        "{record}": ["records_read", "records_processed", "records_written", "skipped"],
        "By": ["bytes_read", "bytes_written", "bytes_spilled"],
        "{call}": ["retries"],
    }.items()
    for name in names
}


@contextmanager
def _harmless() -> Iterator[None]:
    """The app's samplers and exporters run inside the scheduler, which their errors must not reach."""
    try:
        yield
    except Exception:
        log.exception("recording telemetry failed")


class JobTrace:
    _span: trace.Span = trace.INVALID_SPAN

    @_harmless()
    def __init__(self, job: JobInfo) -> None:
        self._job = job
        self._stages: dict[int, trace.Span] = {}
        self._span = span = _tracer.start_span(f"aiordd {job.origin.name}")
        if span.is_recording():
            names = {"aiordd.job.name": job.name, "aiordd.job.group": job.group}
            span.set_attributes({key: name for key, name in names.items() if name})
            _, file, line = job.origin
            span.set_attributes({"aiordd.job.id": job.id, "code.file.path": file, "code.line.number": line})
            # Never detached: this is the job's own task. The spans of async steps then fall under the job's.
            context.attach(trace.set_span_in_context(span))

    @_harmless()
    def stage_started(self, stage: StageInfo) -> None:
        if self._span.is_recording():
            self._stages[stage.id] = _tracer.start_span(
                f"aiordd {stage.kind} stage",
                trace.set_span_in_context(self._span),
                attributes={
                    "aiordd.stage.id": stage.id,
                    "aiordd.stage.partitions": stage.partitions or 0,
                    "aiordd.stage.steps": [str(step) for step in stage.steps],
                },
            )

    def stage_ended(self, stage: StageInfo) -> None:
        if (span := self._stages.pop(stage.id, None)) is not None:
            self._end(span, stage)

    @_harmless()
    def job_ended(self) -> None:
        job = self._job
        labels = {"aiordd.action": job.origin.name, "aiordd.state": job.state}
        _jobs.add(1, labels)
        _duration.record(job.seconds, labels)
        counts = job.metrics
        for name, counter in _counters.items():
            if count := getattr(counts, name):
                counter.add(count)
        if self._span.is_recording():
            self._end(self._span, job)

    @_harmless()
    def _end(self, span: trace.Span, work: JobInfo | StageInfo) -> None:
        counts = dataclasses.asdict(work.metrics)
        span.set_attributes({f"aiordd.{name}": counts[name] for name in _counters})
        span.set_attribute("aiordd.state", work.state)
        if work.state == "failed" and (failure := self._job.failure):
            span.set_attribute("error.type", failure.type)
            span.set_status(trace.StatusCode.ERROR, str(failure))
        span.end()
