"""Hears from the scheduler what every job and task does."""

from collections.abc import Callable, Sequence
from typing import Any

from aiordd.core.errors import Origin
from aiordd.core.node import Node
from aiordd.core.task import Metrics


class TaskWatch:
    def ended(self, error: BaseException | None) -> None:
        """`error` is a CancelledError if the task was stopped."""


class JobWatch:
    def planned(self, node: Node[Any], stage_id: int, partitions: int, finished: Callable[[int], int]) -> None:
        """The job asks for `partitions` of `node`, as result stage `stage_id`. `take` does so repeatedly.

        A shuffle's stage has its dependency's id, and a cache's stage has its node's. `finished` gives how
        many of a stage's partitions exist.
        """

    def task_started(
        self, stage_id: int, partition: int, attempt: int, worker: str, metrics: Callable[[], Metrics]
    ) -> TaskWatch:
        return TaskWatch()

    def ended(self, error: BaseException | None) -> None:
        """`error` is a CancelledError or a JobCancelledError if the job was stopped."""


class Monitor:
    def __init__(self, progress: bool | None) -> None:
        self.progress = progress

    def job_started(self, origin: Origin, group: str | None, name: str | None) -> JobWatch:
        """Called in the awaiter's contextvars. `name` is that of the RDD."""
        return JobWatch()

    def worker_joined(self, worker: str, hosts: Sequence[str], pid: int | None) -> None:
        pass

    def worker_left(self, worker: str, reason: str) -> None:
        pass

    def close(self) -> None:
        pass
