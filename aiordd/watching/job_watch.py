"""Turns what the scheduler says about one job into its JobInfo, events, log lines and spans."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from time import time
from typing import TYPE_CHECKING

from aiordd.core.builtin_node import traits
from aiordd.core.errors import (
    BlockLostError,
    DataLostError,
    GivenBackError,
    JobCancelledError,
    OrderMattersError,
    WorkerLostError,
    log,
)
from aiordd.planner.plan import PhysicalStage
from aiordd.watching.describing import stage_info
from aiordd.watching.failures import failure_of, task_failure
from aiordd.watching.info import (
    Failure,
    FeedInfo,
    JobInfo,
    LiveTask,
    StageInfo,
    State,
    TaskInfo,
    line_of,
    total,
)
from aiordd.watching.monitor import Monitor

if TYPE_CHECKING:
    from aiordd.watching.tracing import JobTrace

_STEPS_KEPT = 41
_SUM_EVERY = 16
_KEEP_BLOCKS = ("shuffle", "cache")
_STOPS = (asyncio.CancelledError, JobCancelledError, GivenBackError, OrderMattersError)


def _state_after(error: BaseException | None) -> State:
    if error is None:
        return "succeeded"
    return "cancelled" if isinstance(error, _STOPS) else "failed"


class TaskWatch:
    __slots__ = ("_job", "_live", "stage", "task")

    def __init__(self, job: JobWatch, stage: StageInfo, task: TaskInfo, live: LiveTask) -> None:
        self._job, self.stage, self.task, self._live = job, stage, task, live

    def ended(self, error: BaseException | None, *, bystander: bool) -> Failure | None:
        """`error` is a CancelledError if the task was stopped. Another task killed a `bystander`'s worker."""
        stage, task, live, state = self.stage, self.task, self._live, _state_after(error)
        if task.started is None:
            if state == "cancelled" or bystander:  # Its turn never came, so it is not shown.
                self._job.leave_line(self, error)
                return None
            self._job.begin(stage, task)
        task.ended, task.state = time(), state
        if (seconds := 0 if isinstance(error, GivenBackError) else live.seconds_in_worker()) is not None:
            task.started = task.ended - seconds
        metrics = task._metrics = live.all_metrics()
        task._live = None
        metrics.calls_in_flight = metrics.calls_paused = 0
        del stage._running[task]
        if bystander:
            task.failure = Failure(WorkerLostError.__name__, partition=task.partition, stage_id=stage.id)
        elif error is not None and state == "failed":
            task.failure = task_failure(error, self._job.info, stage, task.partition, live.only_file())
        if task.failure and isinstance(error, WorkerLostError | BlockLostError):
            task.state = "lost"
        else:
            stage._counted.append(metrics)
            if len(stage._counted) > _SUM_EVERY:
                stage._counted = [total(stage._counted)]
        seconds = task.seconds
        if state == "succeeded":
            stage._times.append(seconds)
        if stage.slowest is None or seconds > stage.slowest.seconds:
            stage.slowest = task
        self._job.task_ended(stage, task)
        if live.takes_turns:
            self._job.leave_line(self, error)
        return task.failure


class JobWatch:
    """Keeps one `JobInfo` current. It is told everything, and can change nothing in the job."""

    def __init__(self, monitor: Monitor, job: JobInfo) -> None:
        self._monitor = monitor
        self.info = job
        self._stages: dict[int, StageInfo] = {}
        # For each worker, the task that has the job's turn there, and those that wait behind it.
        self._lines: dict[str, list[TaskWatch]] = {}
        # The failure of the task, of this job or another, that has made this job fail.
        self.cause: Failure | None = None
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
                self.info.stages.append(stage)
                if stage.kind in _KEEP_BLOCKS:
                    stage._finished = finished
                for operator in physical.operators:
                    self.info.window_of = traits(operator.node).feed_id or self.info.window_of
            elif physical.parents and physical.parents != known.parents:
                known.parents, known.steps = physical.parents, stage_info(physical, _STEPS_KEPT).steps

    def feed_started(self, feed: FeedInfo) -> int:
        """Returns the job's id."""
        self.info.feed = feed
        return self.info.id

    def task_sent(
        self, stage_id: int, partition: int, attempt: int, worker: str, live: LiveTask
    ) -> TaskWatch:
        task = TaskInfo(stage_id=stage_id, partition=partition, attempt=attempt, worker=worker, _live=live)
        watch = TaskWatch(self, self._stages[stage_id], task, live)
        if live.takes_turns:
            self._lines.setdefault(worker, []).append(watch)
        if not live.early:
            self.begin(watch.stage, task)
        return watch

    def leave_line(self, watch: TaskWatch, error: BaseException | None) -> None:
        """Tasks run in their line's order, but the news of their ends may come in another."""
        line = self._lines[watch.task.worker]
        line.remove(watch)
        if line and line[0].task.started is None and (error is None or isinstance(error, GivenBackError)):
            self.begin(line[0].stage, line[0].task)

    def begin(self, stage: StageInfo, task: TaskInfo) -> None:
        task.started = time()
        for parent in map(self._stages.get, stage.parents):  # Another job may have run its last task.
            if parent is not None:
                self._end_if_finished(parent)
        # A task may outlast its job, if another job waits for it.
        if stage.state != "running" and self.info.ended is None:
            stage.state, stage.started, stage.ended = "running", stage.started or task.started, None
            self._monitor.publish("stage_started", self.info, stage)
            if self._trace is not None:
                self._trace.stage_started(stage)
        stage._running[task] = None
        if (host := self._monitor.workers.get(task.worker)) is not None:
            host.running_tasks += 1
        self._monitor.publish("task_started", self.info, stage, task)

    def task_ended(self, stage: StageInfo, task: TaskInfo) -> None:
        self.info._ended_tasks.append(task)
        if (host := self._monitor.workers.get(task.worker)) is not None:
            host.running_tasks -= 1
            host.ended_tasks += 1
        self._monitor.publish("task_ended", self.info, stage, task)
        if task.failure is not None:
            self._log(logging.DEBUG, f"had a task {task.state}: {task.failure}")
        elif task.state == "succeeded" and self.info.ended is None:
            if stage.kind not in _KEEP_BLOCKS:
                stage._finished = min(stage.finished + 1, stage.partitions or 0)
            self._end_if_finished(stage)

    def _end_if_finished(self, stage: StageInfo) -> None:
        if stage.state == "running" and not stage._running and stage.finished == stage.partitions:
            self._end_stage(stage, "succeeded")

    def _end_stage(self, stage: StageInfo, state: State) -> None:
        stage.state, stage.ended = state, time()
        self._monitor.publish("stage_ended", self.info, stage)
        if self._trace is not None:
            self._trace.stage_ended(stage)

    def ended(self, error: BaseException | None) -> None:
        """`error` is a CancelledError or a JobCancelledError if the job was stopped."""
        job = self.info
        job.state = _state_after(error)
        if error is not None and job.state == "failed":
            job.failure = failure_of(error, job)
            # A lost task fails its job with a DataLostError if it cannot run again.
            if self.cause and (self.cause.type == job.failure.type or isinstance(error, DataLostError)):
                job.failure = self.cause._replace(type=job.failure.type)
        culprit = job.failure and job.failure.stage_id
        for stage in job.stages:
            stage._finished = stage.finished
            if stage.id == culprit:
                self._end_stage(stage, "failed")
            elif stage.state == "running" and error is None:  # `take` has enough without the rest.
                stage.partitions = stage.finished
                self._end_stage(stage, "succeeded" if stage.finished else "skipped")
            elif stage.state == "running":
                self._end_stage(stage, "cancelled" if culprit else job.state)
            elif stage.state == "waiting" and error is None:
                stage.state = "reused" if stage.finished else "skipped"
            elif stage.state == "waiting":
                stage.state = "reused" if 0 < stage.finished == stage.partitions else "cancelled"
        job.ended = time()
        self._monitor.job_ended(job)
        if log.isEnabledFor(logging.INFO):
            cause = f": {job.failure}" if job.failure else ""
            self._log(logging.INFO, f"{job.state} after {job.seconds:.3f} s{cause}")
        if self._trace is not None:
            self._trace.job_ended()

    def _log(self, level: int, what: str) -> None:
        if log.isEnabledFor(level):
            job = self.info
            log.log(level, "job %d (%s, %s) %s", job.id, job.title, line_of(job.origin), what)
