"""What is known about jobs, stages, tasks and workers.

These objects are live: they change until their work ends. They hold only names, times and counts, never a
node, a record or an exception, so keeping one keeps nothing else alive.
"""

from __future__ import annotations

import dataclasses
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from time import time
from typing import Literal, NamedTuple, TypeAlias

from aiordd.core.errors import CallSite, redact
from aiordd.core.task import Metrics
from aiordd.planner.plan import StageKind

# Only a stage is "waiting", "reused" or "skipped". Only a task is "lost", with its worker or its input.
State: TypeAlias = Literal[
    "waiting", "running", "succeeded", "failed", "cancelled", "reused", "skipped", "lost"
]

TASKS_KEPT = 1000
_LONGEST_NAME = 200
_counts = attrgetter(*(counter.name for counter in dataclasses.fields(Metrics)))


def total(parts: Iterable[Metrics]) -> Metrics:
    return Metrics(*map(sum, zip(*map(_counts, parts), strict=True)))


def presentable(text: str) -> str:
    """A user's text, short, on one line, and without a URL's credentials."""
    text = redact(text)[:_LONGEST_NAME]
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def line_of(origin: CallSite) -> str:
    return presentable(f"{os.path.basename(origin.file)}:{origin.line}") if origin.file else ""


class Failure(NamedTuple):
    """An exception's class and where it was raised. Not its message, which often quotes a record."""

    type: str
    step: str | None = None
    partition: int | None = None
    input_file: str | None = None

    def __str__(self) -> str:
        where = f" in {self.step}, partition {self.partition}" if self.step else ""
        return self.type + where + (f", input file {self.input_file}" if self.input_file else "")


class StepInfo(NamedTuple):
    """A call that the user wrote, such as `map`."""

    origin: CallSite
    # "workers", "loop" or "threads"; empty where this stands for steps that were left out.
    on: str
    function: str | None = None
    name: str | None = None
    fused: bool = False

    def __str__(self) -> str:
        call = self.origin.name + (f"({self.function})" if self.function else "")
        return presentable(call) + (f' "{presentable(self.name)}"' if self.name else "")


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
    _metrics: Metrics | Callable[[], Metrics] = field(repr=False)

    @property
    def metrics(self) -> Metrics:
        return self._metrics if isinstance(self._metrics, Metrics) else self._metrics()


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

    @property
    def finished(self) -> int:
        """How many of its partitions are done, by this job or another."""
        return self._finished if isinstance(self._finished, int) else self._finished(self.id)

    @property
    def metrics(self) -> Metrics:
        """The sum over its tasks, except lost ones, whose work is done again."""
        return total([*self._counted, *(task.metrics for task in self._running)])


@dataclass(slots=True, eq=False, kw_only=True)
class JobInfo(_Work):
    """One awaited action. `name` is its RDD's, and `origin` is the call and its line."""

    id: int
    origin: CallSite
    name: str | None
    group: str | None
    failure: Failure | None = None
    stages: list[StageInfo] = field(default_factory=list, repr=False)
    _ended_tasks: deque[TaskInfo] = field(default_factory=lambda: deque(maxlen=TASKS_KEPT), repr=False)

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
    def progress(self) -> tuple[int, int]:
        """Partitions done and partitions in all, over the stages that it had to run."""
        stages = [stage for stage in self.stages if stage.state not in ("reused", "skipped")]
        return sum(stage.finished for stage in stages), sum(stage.partitions or 0 for stage in stages)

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
