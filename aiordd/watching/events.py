"""Events for listeners. Each listener has a bounded queue, so a slow one loses events and slows nothing."""

import asyncio
import weakref
from collections import deque
from time import time
from typing import Literal, NamedTuple, Self, TypeAlias

from aiordd.watching.info import JobInfo, StageInfo, TaskInfo, WorkerInfo

Kind: TypeAlias = Literal[
    "job_started",
    "job_ended",
    "stage_started",
    "stage_ended",
    "task_started",
    "task_ended",
    "worker_joined",
    "worker_left",
    "events_dropped",
]


class Event(NamedTuple):
    """What happened, and to what. The objects are live, so they may have moved on since `time`."""

    kind: Kind
    time: float
    job: JobInfo | None = None
    stage: StageInfo | None = None
    task: TaskInfo | None = None
    worker: WorkerInfo | None = None
    dropped: int = 0


class Backlog:
    def __init__(self, size: int, closed: bool) -> None:
        self.events: deque[Event] = deque(maxlen=size)
        self.dropped = 0
        self.closed = closed
        self.changed = asyncio.Event()

    def add(self, event: Event) -> None:
        self.dropped += len(self.events) == self.events.maxlen
        self.events.append(event)
        self.changed.set()

    def close(self) -> None:
        self.closed = True
        self.changed.set()


class EventStream:
    """An async iterator of the events since it was made. It ends when it, or its context, is closed."""

    def __init__(self, backlogs: set[Backlog], size: int, closed: bool) -> None:
        self._backlog = Backlog(size, closed)
        backlogs.add(self._backlog)
        self._leave = weakref.finalize(self, backlogs.discard, self._backlog)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        backlog = self._backlog
        while not backlog.events:
            if backlog.closed:
                raise StopAsyncIteration
            backlog.changed.clear()
            await backlog.changed.wait()
        if dropped := backlog.dropped:
            backlog.dropped = 0
            return Event("events_dropped", time(), dropped=dropped)
        return backlog.events.popleft()

    def close(self) -> None:
        """Stops listening. The events so far can still be read."""
        self._leave()
        self._backlog.close()
