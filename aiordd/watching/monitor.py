"""Hears from the scheduler what every job and worker does, and remembers a bounded part of it."""

import os
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from operator import attrgetter
from time import time

from aiordd.core.errors import CallSite
from aiordd.watching.events import Backlog, Event, EventStream, Kind
from aiordd.watching.info import JobInfo, StageInfo, TaskInfo, WorkerInfo, presentable
from aiordd.watching.progress import Bars, wants_bars

_JOBS_KEPT = 100
_STAGES_KEPT = 10_000
# Apart from the rest, or a busy service would forget a failure before anyone looked.
_FAILURES_KEPT = 20
# Likewise, or a feed would push out every other job.
_WINDOW_JOBS_KEPT = 10
_DEPARTURES_KEPT = 20

# Inside a submission, its latest jobs.
submitted_jobs: ContextVar[deque[JobInfo] | None] = ContextVar("aiordd_submitted_jobs", default=None)


class Monitor:
    """A context's jobs, workers and listeners. It holds no node, record or exception."""

    def __init__(self, progress: bool | None) -> None:
        self.workers: dict[str, WorkerInfo] = {}
        self.departed: deque[WorkerInfo] = deque(maxlen=_DEPARTURES_KEPT)
        # Job ids start at 1 in every context, and this tells them apart.
        self.process = os.urandom(4).hex()
        self.last_job_id = 0
        self._running: dict[int, JobInfo] = {}
        self._ended: deque[JobInfo] = deque(maxlen=_JOBS_KEPT)
        self._failed: deque[JobInfo] = deque(maxlen=_FAILURES_KEPT)
        self._of_windows: deque[JobInfo] = deque(maxlen=_WINDOW_JOBS_KEPT)
        self._backlogs: set[Backlog] = set()
        self._bars = Bars(self._running) if wants_bars(progress) else None
        self._closed = False

    @property
    def jobs(self) -> list[JobInfo]:
        return sorted(
            {*self._running.values(), *self._ended, *self._failed, *self._of_windows}, key=attrgetter("id")
        )

    def events(self, size: int) -> EventStream:
        return EventStream(self._backlogs, size, self._closed)

    def publish(
        self,
        kind: Kind,
        job: JobInfo | None = None,
        stage: StageInfo | None = None,
        task: TaskInfo | None = None,
        worker: WorkerInfo | None = None,
    ) -> None:
        if self._backlogs:
            event = Event(kind, time(), job, stage, task, worker)
            for backlog in self._backlogs.copy():  # The garbage collector may remove one.
                backlog.add(event)

    def job_started(
        self, origin: CallSite, groups: Sequence[str], name: str | None, *, streamed: bool
    ) -> JobInfo:
        """Called in the awaiter's contextvars. `name` is that of the RDD."""
        self.last_job_id += 1
        name, groups = name and presentable(name), tuple(map(presentable, dict.fromkeys(groups)))
        job = JobInfo(
            id=self.last_job_id, started=time(), origin=origin, name=name, groups=groups, _streamed=streamed
        )
        self._running[job.id] = job
        if (submitted := submitted_jobs.get()) is not None:
            submitted.append(job)
        if self._bars is not None:
            self._bars.wake()
        return job

    def job_ended(self, job: JobInfo) -> None:
        del self._running[job.id]
        (self._ended if job.window_of is None else self._of_windows).append(job)
        if job.state == "failed":
            self._failed.append(job)
        if len(job.stages) > _STAGES_KEPT // _JOBS_KEPT:
            for kept in (self._ended, self._failed):
                while len(kept) > 1 and sum(len(old.stages) for old in kept) > _STAGES_KEPT:
                    kept.popleft()
        if self._bars is not None:
            self._bars.remove(job)
        self.publish("job_ended", job)

    def worker_joined(self, worker: str, hosts: Sequence[str], pid: int | None) -> None:
        self.workers[worker] = WorkerInfo(worker, tuple(hosts), pid)
        self.publish("worker_joined", worker=self.workers[worker])

    def worker_left(self, worker: str, reason: str) -> None:
        gone = self.workers.pop(worker)
        gone.left, gone.running_tasks = presentable(reason), 0
        self.departed.append(gone)
        self.publish("worker_left", worker=gone)

    def close(self) -> None:
        self._closed = True
        if self._bars is not None:
            self._bars.close()
        for backlog in self._backlogs.copy():
            backlog.close()
