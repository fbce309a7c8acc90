"""The scheduler's picture of the work: stages, their tasks, and the jobs that want them."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet


@dataclass(eq=False)
class WorkerState:
    id: str
    hosts: Sequence[str] = ()
    load: int = 0
    # Whether it has had a task since this was last cleared.
    used: bool = True


class State(enum.Enum):
    UNWANTED = enum.auto()
    TO_PLAN = enum.auto()
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()


@dataclass
class TaskRequirements:
    """What one task needs, and how it behaves."""

    needs: list[Task] = field(default_factory=list)
    hosts: Sequence[str] = ()
    # If not 0, this many of the stage's tasks run at once, in place of one for each worker.
    width: int = 0
    # Whether it may never end, so that it must start at once and count against no width.
    endless: bool = False
    replayable: bool = True
    # Whether a lost block may be replaced only by an equal one.
    pinned: bool = False
    # Whether it may be sent to a worker early, to wait there for the job's slot.
    may_wait: bool = False

    def preferred_hosts(self) -> Sequence[str]:
        return self.hosts


class Stage:
    """Tasks that each make one block or, in a job's last stage, one partition of its result."""

    def __init__(
        self, stage_id: int, size: int, requirements_of: Callable[[int, Job], TaskRequirements]
    ) -> None:
        self.id = stage_id
        self.size = size
        self.requirements_of = requirements_of
        self.tasks: dict[int, Task] = {}
        # Done when all the others are. Reducers wait for it, so edges number M + R and not M x R.
        self.barrier = Task(self, -1)
        self.finished = 0
        # How many of its runs in a row have been quick.
        self.streak = 0
        self.job: Job | None = None

    def task(self, index: int) -> Task:
        return self.tasks.get(index) or self.tasks.setdefault(index, Task(self, index))


class Task:
    """One partition of a stage. It outlives its attempts, and only `SchedulerState` changes it."""

    def __init__(self, stage: Stage, index: int) -> None:
        self.stage = stage
        self.index = index
        self.state = State.UNWANTED
        # Dicts serve as ordered sets, so that the same events give the same commands.
        self.waiters: dict[Task | Job, None] = {}
        self.missing: dict[Task, None] = {}
        self.readers: WeakSet[Task] | None = None
        self.owner: Job | None = None
        self.requirements: TaskRequirements | None = None
        self.attempt: TaskAttempt | None = None
        self.output: Any = None
        self.attempts = 0
        self.crashes = 0
        self.checksum: object = None
        # The output that it had, from when that is lost until it has been made again.
        self.lost: Any = None
        self.replayable = True

    def __repr__(self) -> str:
        return f"<Task {self.stage.id}.{self.index} {self.state.name}>"


class Job:
    """One request for results. It pays, in slots, for the tasks that it was first to want."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        stage.job = self
        self.agenda: deque[Task] = deque()
        self.owned: dict[Task, None] = {}
        self.losses: dict[Task, int] = {}


@dataclass(eq=False)
class TaskAttempt:
    """One attempt at a task."""

    task: Task
    requirements: TaskRequirements
    job: Job
    worker: WorkerState
    number: int
    # Whether it was sent before the job's slot on that worker was free.
    early: bool = False
