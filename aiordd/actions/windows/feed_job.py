"""The job that reads a feed's partitions, and knows which of them are waiting, and for what."""

from collections.abc import Iterator, Sequence
from typing import Any

from aiordd.actions.windows.starvation import (
    BEHIND_A_CALL,
    BEHIND_A_PARTITION,
    Wait,
    may_subscribe,
    refuse_reading_in_turn,
)
from aiordd.core.errors import DataLostError
from aiordd.core.node import Node
from aiordd.driver.active_jobs import Accept, Outlet, StreamJob
from aiordd.driver.scope import ActionScope
from aiordd.driver.tasks.task_attempt import AttemptContext
from aiordd.driver.tasks.task_spec import TaskSpec
from aiordd.nodes.io.files import SplitsNode
from aiordd.planner.plan import PhysicalStage, StageKind
from aiordd.scheduler.graph import TaskRequirements


class FeedJob(StreamJob):
    """Any partition may be endless, so all run at once. Only those that read stored data take turns."""

    def __init__(self, scope: ActionScope, stage: PhysicalStage, outlet: Outlet) -> None:
        super().__init__(scope, stage, range(stage.partitions or 0), outlet, ordered=False)
        self._stored: set[int] = set()
        self._offering: set[int] = set()
        self._attempts: dict[int, tuple[AttemptContext, dict[int, Node[Any]]]] = {}

    def waits(self) -> Iterator[Wait]:
        if (node := self._bounded_by) is not None and self._requested < len(self.partitions):
            yield Wait(node, None, len(self._complete), BEHIND_A_PARTITION)
        for attempt, nodes in self._attempts.values():
            for (node_id, index), position in attempt.positions():
                if position.queued_after is not None:
                    yield Wait(nodes[node_id], index, position.queued_after, BEHIND_A_CALL)

    def may_be_quiet(self, partition: int) -> bool:
        return partition not in self._stored and partition not in self._offering

    def receiver(self, attempt: AttemptContext) -> Accept:
        accept, partition = super().receiver(attempt), attempt.partition_id
        self._attempts[partition] = attempt, attempt.spec.nodes

        async def offer(batch: Sequence[Any]) -> None:
            self._offering.add(partition)
            await accept(batch)
            self._offering.discard(partition)

        return offer

    def task_spec(self, stage_id: int, kind: StageKind, last: Node[Any], index: int) -> TaskRequirements:
        spec = super().task_spec(stage_id, kind, last, index)
        if kind == "result":
            assert isinstance(spec, TaskSpec)
            nodes = spec.nodes.values()
            subscribes = spec.endless or any(map(may_subscribe, nodes))
            refuse_reading_in_turn(spec)
            is_stored = spec.cached or spec.shuffles or any(isinstance(node, SplitsNode) for node in nodes)
            if is_stored and not subscribes:
                self._stored.add(index)
            else:
                spec.endless = spec.bounded_by is None
        return spec

    def deliver(self, partition: int) -> None:
        self._attempts.pop(partition, None)
        super().deliver(partition)

    def close(self) -> None:
        super().close()
        self._attempts.clear()

    def retract(self, partition: int) -> None:
        if partition in self._passed:
            self.abort(DataLostError(f"a fault undid partition {partition} of the feed; start it again"))
