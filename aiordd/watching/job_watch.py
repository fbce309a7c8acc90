"""Turns what the scheduler says about one job into its JobInfo, events, log lines and spans."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from time import time
from typing import TYPE_CHECKING

from aiordd.core.errors import (
    _CALL_SITE,
    BlockLostError,
    GivenBackError,
    JobCancelledError,
    WorkerLostError,
    log,
)
from aiordd.core.task import Metrics
from aiordd.planner.plan import PhysicalStage
from aiordd.watching.describing import stage_info
from aiordd.watching.info import Failure, JobInfo, StageInfo, State, TaskInfo, line_of, presentable, total
from aiordd.watching.monitor import Monitor

if TYPE_CHECKING:
    from aiordd.watching.tracing import JobTrace

_STEPS_KEPT = 41
_SUM_EVERY = 16
_KEEP_BLOCKS = ("shuffle", "cache")
_STOPS = (asyncio.CancelledError, JobCancelledError, GivenBackError)


def _state_after(error: BaseException | None) -> State:
    if error is None:
        return "succeeded"
    return "cancelled" if isinstance(error, _STOPS) else "failed"


def _failure_of(error: BaseException) -> Failure:
    kind = presentable((WorkerLostError if isinstance(error, WorkerLostError) else type(error)).__name__)
    if (where := vars(error).get(_CALL_SITE)) is None:
        return Failure(kind)
    origin, partition, path = where
    step = presentable(origin.name) + (f" at {line_of(origin)}" if origin.file else "")
    return Failure(kind, step, partition, path and presentable(path))


class TaskWatch:
    __slots__ = ("_job", "_stage", "_task")

    def __init__(self, job: JobWatch, stage: StageInfo, task: TaskInfo) -> None:
        self._job, self._stage, self._task = job, stage, task

    def ended(self, error: BaseException | None) -> None:
        """`error` is a CancelledError if the task was stopped."""
        stage, task = self._stage, self._task
        task.ended, task.state = time(), _state_after(error)
        metrics = task._metrics = task.metrics
        metrics.calls_in_flight = 0
        del stage._running[task]
        if error is not None and task.state == "failed":
            task.failure = _failure_of(error)
        if task.failure and isinstance(error, WorkerLostError | BlockLostError):
            task.state = "lost"
        else:
            stage._counted.append(metrics)
            if len(stage._counted) > _SUM_EVERY:
                stage._counted = [total(stage._counted)]
        if stage.slowest is None or task.seconds > stage.slowest.seconds:
            stage.slowest = task
        self._job.task_ended(stage, task)


class JobWatch:
    """Keeps one `JobInfo` current. It is told everything, and can change nothing in the job."""

    def __init__(self, monitor: Monitor, job: JobInfo) -> None:
        self._monitor = monitor
        self._job = job
        self._stages: dict[int, StageInfo] = {}
        self._failed_task: TaskInfo | None = None
        self._trace: JobTrace | None = None
        if "opentelemetry.trace" in sys.modules:
            from aiordd.watching import tracing

            self._trace = tracing.JobTrace(job)
        monitor.publish("job_started", job)
        self._log(logging.DEBUG, "started")

    def planned(self, stages: Sequence[PhysicalStage], finished: Callable[[int], int]) -> None:
        """A job may be planned again: `take` asks for more partitions, or a block must be made anew."""
        for physical in stages:
            if (known := self._stages.get(physical.id)) is None:
                self._stages[physical.id] = stage = stage_info(physical, _STEPS_KEPT)
                self._job.stages.append(stage)
                if stage.kind in _KEEP_BLOCKS:
                    stage._finished = finished
            elif physical.parents:
                known.parents = physical.parents

    def task_started(
        self, stage_id: int, partition: int, attempt: int, worker: str, metrics: Callable[[], Metrics]
    ) -> TaskWatch:
        stage, now = self._stages[stage_id], time()
        if stage.state != "running":
            stage.state, stage.started, stage.ended = "running", stage.started or now, None
            self._monitor.publish("stage_started", self._job, stage)
            if self._trace is not None:
                self._trace.stage_started(stage)
        task = TaskInfo(
            started=now,
            stage_id=stage_id,
            partition=partition,
            attempt=attempt,
            worker=worker,
            _metrics=metrics,
        )
        stage._running[task] = None
        if (host := self._monitor.workers.get(worker)) is not None:
            host.running_tasks += 1
        self._monitor.publish("task_started", self._job, stage, task)
        return TaskWatch(self, stage, task)

    def task_ended(self, stage: StageInfo, task: TaskInfo) -> None:
        self._job._ended_tasks.append(task)
        if (host := self._monitor.workers.get(task.worker)) is not None:
            host.running_tasks -= 1
            host.ended_tasks += 1
        self._monitor.publish("task_ended", self._job, stage, task)
        if task.failure is not None:
            self._failed_task = task
            self._log(logging.DEBUG, f"had a task {task.state}: {task.failure}")
        elif task.state == "succeeded" and self._job.ended is None:
            if stage.kind not in _KEEP_BLOCKS:
                stage._finished = min(stage.finished + 1, stage.partitions or 0)
            if not stage._running and stage.finished == stage.partitions:
                self._end_stage(stage, "succeeded")

    def _end_stage(self, stage: StageInfo, state: State) -> None:
        stage.state, stage.ended = state, time()
        self._monitor.publish("stage_ended", self._job, stage)
        if self._trace is not None:
            self._trace.stage_ended(stage)

    def ended(self, error: BaseException | None) -> None:
        """`error` is a CancelledError or a JobCancelledError if the job was stopped."""
        job, culprit = self._job, self._failed_task
        job.state = _state_after(error)
        if error is not None and job.state == "failed":
            job.failure = _failure_of(error)
            if culprit and culprit.failure and culprit.failure.type == job.failure.type:
                job.failure = culprit.failure
        for stage in job.stages:
            stage._finished = stage.finished
            if stage.state == "running":
                innocent = job.state == "failed" and culprit is not None and culprit.stage_id != stage.id
                self._end_stage(stage, "cancelled" if innocent else job.state)
            elif stage.state == "waiting":
                stage.state = "reused" if stage.finished else "skipped" if error is None else "cancelled"
        job.ended = time()
        self._monitor.job_ended(job)
        if log.isEnabledFor(logging.INFO):
            cause = f": {job.failure}" if job.failure else ""
            self._log(logging.INFO, f"{job.state} after {job.seconds:.3f} s{cause}")
        if self._trace is not None:
            self._trace.job_ended()

    def _log(self, level: int, what: str) -> None:
        if log.isEnabledFor(level):
            job = self._job
            log.log(level, "job %d (%s, %s) %s", job.id, job.title, line_of(job.origin), what)
