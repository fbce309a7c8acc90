"""What is known about jobs, stages, tasks and workers.

These objects are live: they change until their work ends. They hold only names, times and counts, never a
node, a record or an exception, so keeping one keeps nothing else alive.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from time import time
from typing import Literal, NamedTuple, Protocol, TypeAlias

from aiordd.core.errors import CallSite, redact
from aiordd.core.task import Metrics, counts_of
from aiordd.planner.plan import StageKind

# Only a stage is "waiting", "reused" or "skipped". Only a task is "lost", with its worker or its input.
State: TypeAlias = Literal[
    "waiting", "running", "succeeded", "failed", "cancelled", "reused", "skipped", "lost"
]

TASKS_KEPT = 1000
_TIMES_KEPT = 100
_LONGEST_NAME = 200
# Only work that has succeeded is at 1.
_NEARLY_DONE = 0.99


def total(parts: Iterable[Metrics]) -> Metrics:
    return Metrics(*map(sum, zip(*map(counts_of, parts), strict=True)))


def presentable(text: str) -> str:
    """A user's text, short, on one line, and without a URL's credentials. A path keeps its end."""
    if len(text := redact(text)) > _LONGEST_NAME:
        text = f"{text[: _LONGEST_NAME // 4]}…{text[-_LONGEST_NAME * 3 // 4 + 1 :]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def line_of(origin: CallSite) -> str:
    return presentable(f"{os.path.basename(origin.file)}:{origin.line}") if origin.file else ""


class Failure(NamedTuple):
    """An exception's class and where it was raised. Not its message, which often quotes a record."""

    type: str
    step: str | None = None
    partition: int | None = None
    input_file: str | None = None
    stage_id: int | None = None
    # The step's function, and the innermost line of the application's own code that was running.
    function: str | None = None
    raised_in: str | None = None

    def __str__(self) -> str:
        facts = {"raised in": self.raised_in, "partition": self.partition, "input file": self.input_file}
        known = "".join(f", {label} {fact}" for label, fact in facts.items() if fact is not None)
        return self.type + (f" in {self.step}" if self.step else "") + known


class StepInfo(NamedTuple):
    """A call that the user wrote, such as `map`."""

    origin: CallSite
    # "workers", "loop" or "threads"; empty where this stands for steps that were left out.
    on: str
    function: str | None = None
    name: str | None = None
    fused: bool = False
    # Whether it is expected to run on columns; and the fields that it reads, or why it stays in Python.
    on_columns: bool = False
    note: str | None = None

    def __str__(self) -> str:
        call = self.origin.name + (f"({self.function})" if self.function else "")
        return presentable(call) + (f' "{presentable(self.name)}"' if self.name else "")


class LiveTask(Protocol):
    """What a task that is running can be asked."""

    # Whether its job runs such tasks one at a time on a worker, and whether it was sent before its turn.
    takes_turns: bool
    early: bool

    def all_metrics(self) -> Metrics: ...

    def progress(self) -> float: ...

    def seconds_in_worker(self) -> float | None: ...

    def only_file(self) -> str | None: ...


@dataclass(slots=True, eq=False, kw_only=True)
class _Work:
    state: State = "running"
    # In seconds since the epoch.
    started: float | None = None
    ended: float | None = None

    @property
    def seconds(self) -> float:
        """How long it ran, or has run so far."""
        return 0.0 if self.started is None else (self.ended or time()) - self.started


@dataclass(slots=True, eq=False, kw_only=True)
class TaskInfo(_Work):
    """One attempt at one partition of a stage."""

    stage_id: int
    partition: int
    attempt: int
    worker: str
    failure: Failure | None = None
    _live: LiveTask | None = field(repr=False)
    _metrics: Metrics = field(init=False, repr=False)
    _progress: float = field(default=0.0, repr=False)

    @property
    def metrics(self) -> Metrics:
        return self._metrics if self._live is None else self._live.all_metrics()

    @property
    def progress(self) -> float:
        """An estimate of how much of its partition is done, from 0 to 1. It never goes back."""
        if self._live is not None:
            self._progress = max(self._progress, min(self._live.progress(), _NEARLY_DONE))
        return 1.0 if self.state == "succeeded" else self._progress


@dataclass(slots=True, eq=False, kw_only=True)
class StageInfo(_Work):
    """Steps that one task runs together. `parents` are the ids of the stages that it needs."""

    id: int
    kind: StageKind
    # None until the input has been listed.
    partitions: int | None
    steps: Sequence[StepInfo] = field(repr=False)
    parents: Sequence[int]
    slowest: TaskInfo | None = field(default=None, repr=False)
    _finished: int | Callable[[int], int] = field(default=0, repr=False)
    _running: dict[TaskInfo, None] = field(default_factory=dict, repr=False)
    # Of its ended tasks. They are added up only now and then.
    _counted: list[Metrics] = field(default_factory=list, repr=False)
    # The seconds of its latest tasks that succeeded. A later stage may push the tasks out of the job's list.
    _times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES_KEPT), repr=False)

    @property
    def finished(self) -> int:
        """How many of its partitions are done, by this job or another."""
        return self._finished if isinstance(self._finished, int) else self._finished(self.id)

    @property
    def progress(self) -> float:
        """From 0 to 1: its finished partitions, and the part of each running one that is done."""
        if self.state in ("succeeded", "reused"):
            return 1.0
        done = self.finished + sum(task.progress for task in self._running)
        return min(done / (self.partitions or 1), 1.0)

    @property
    def metrics(self) -> Metrics:
        """The sum over its tasks, except lost ones, whose work is done again."""
        return total([*self._counted, *(task.metrics for task in self._running)])


@dataclass(slots=True, eq=False)
class FeedInfo:
    """The state of a `windows` job. `size` and `every` are in seconds."""

    size: float
    every: float
    # The records read, those of them that were late, and the windows closed.
    records: int = 0
    late: int = 0
    windows: int = 0
    # The time that the feed has reached, in seconds since the epoch.
    watermark: float | None = None
    _waiting: Callable[[], int] = field(default=int, repr=False)

    @property
    def waiting(self) -> int:
        """How many closed windows the reader has yet to take."""
        return self._waiting()


@dataclass(slots=True, eq=False, kw_only=True)
class JobInfo(_Work):
    """One awaited action. `name` is its RDD's, and `origin` is the call and its line.

    `groups` names the job groups that it was started in, outermost first.
    """

    id: int
    origin: CallSite
    name: str | None
    groups: Sequence[str]
    failure: Failure | None = None
    # A `windows` job has a `feed`. A job that reads one of its windows has that job's id in `window_of`.
    feed: FeedInfo | None = None
    window_of: int | None = None
    stages: list[StageInfo] = field(default_factory=list, repr=False)
    _ended_tasks: deque[TaskInfo] = field(default_factory=lambda: deque(maxlen=TASKS_KEPT), repr=False)
    _streamed: bool = field(default=False, repr=False)

    @property
    def group(self) -> str | None:
        """The innermost of its groups."""
        return self.groups[-1] if self.groups else None

    @property
    def title(self) -> str:
        return self.name or self.origin.name

    @property
    def tasks(self) -> list[TaskInfo]:
        """The running tasks, the last 1,000 that ended, and each stage's slowest, in order of start."""
        slowest = (stage.slowest for stage in self.stages if stage.slowest)
        running = (task for stage in self.stages for task in stage._running)
        return sorted(dict.fromkeys([*self._ended_tasks, *slowest, *running]), key=attrgetter("started"))

    @property
    def _needed(self) -> list[StageInfo]:
        return [stage for stage in self.stages if stage.state not in ("reused", "skipped")]

    @property
    def partitions(self) -> int:
        """How many partitions it has to compute, over all its stages."""
        return sum(stage.partitions or 0 for stage in self._needed)

    @property
    def finished(self) -> int:
        """How many of those are done."""
        return sum(stage.finished for stage in self._needed)

    @property
    def progress(self) -> float:
        """From 0 to 1, with each partition an equal share. It moves within a partition too."""
        if self.state == "succeeded":
            return 1.0
        done = sum(stage.progress * (stage.partitions or 0) for stage in self._needed)
        return min(done / (self.partitions or 1), _NEARLY_DONE)

    @property
    def metrics(self) -> Metrics:
        """The sum over its stages."""
        return total(stage.metrics for stage in self.stages)


@dataclass(slots=True, eq=False)
class WorkerInfo:
    """A worker. `left` says what became of it, or is None while it is there."""

    id: str
    hosts: Sequence[str]
    pid: int | None
    running_tasks: int = 0
    ended_tasks: int = 0
    left: str | None = None
