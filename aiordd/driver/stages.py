"""The shuffle and cache stages that exist, and when their blocks are freed.

Jobs share these stages. So a cached partition is computed once however many jobs want it, and is
recovered like any other block.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node
from aiordd.core.node_state import NodeState
from aiordd.planner.plan import StageKind
from aiordd.scheduler.graph import Job, Stage, State, Task, TaskRequirements
from aiordd.scheduler.state import SchedulerState


class _PlannedJob(Protocol):
    def task_spec(self, stage_id: int, kind: StageKind, last: Node[Any], index: int) -> TaskRequirements: ...


class StageRegistry:
    """Makes a scheduler's `Stage` when a task first needs it. It refers to nodes only weakly."""

    def __init__(self, state: SchedulerState, cache_bytes: int, soon: Callable[..., None]) -> None:
        self._state = state
        self.cache_bytes = cache_bytes
        self._soon = soon
        self.by_id: dict[int, Stage] = {}
        # Weakly, since a node's state holds the user's functions, and they may hold the RDD.
        self.caches = weakref.WeakValueDictionary[int, NodeState]()
        # Cached partitions that may be evicted, least recently used first.
        self._evictable: dict[Task, None] = {}
        self._may_be_over = False

    def finished(self, stage_id: int) -> int:
        stage = self.by_id.get(stage_id)
        return stage.finished if stage else 0

    def stage(self, stage_id: int, kind: StageKind, last: Node[Any]) -> Stage:
        if (stage := self.by_id.get(stage_id)) is None:
            # Weakly, so that the blocks go when the user drops the RDD.
            alive = weakref.ref(last)

            def requirements_of(index: int, job: Job) -> TaskRequirements:
                node = alive()
                assert node is not None
                return cast(_PlannedJob, job).task_spec(stage_id, kind, node, index)

            stage = self.by_id[stage_id] = Stage(stage_id, len(partitions_of(last)), requirements_of)
            weakref.finalize(last, self._soon, self._drop, stage_id).atexit = False
        return stage

    def cached(self, node: Node[Any], index: int) -> Task:
        """The task that keeps one partition of `node`, which now counts as recently used."""
        state = self.caches[node.node_state.id] = node.node_state
        block = self.stage(state.id, "cache", node).task(index)
        self._evictable.pop(block, None)
        if state.level == "memory" and not state.pinned:
            self._evictable[block] = None
            self._may_be_over |= block.state is not State.DONE
        return block

    def _drop(self, stage_id: int) -> None:
        self.empty(stage_id)
        self.caches.pop(stage_id, None)
        self.by_id.pop(stage_id).tasks.clear()

    def empty(self, stage_id: int) -> None:
        for task in self.by_id[stage_id].tasks.values() if stage_id in self.by_id else ():
            self._evictable.pop(task, None)
            self._state.discard(task)

    def release(self, node_state: NodeState) -> None:
        """Called when a node's level or holds have changed."""
        if not node_state.stored:
            self.empty(node_state.id)

    def evict(self) -> None:
        """Brings the cache back within its budget. What running jobs read stays until they end."""
        if not self._may_be_over:
            return
        excess = sum(task.output.size for task in self._evictable if task.output) - self.cache_bytes
        in_use = False
        for task in list(self._evictable):
            if (node_state := self.caches.get(task.stage.id)) is None:
                continue
            in_use |= node_state.holds > 0
            if excess > 0 and task.output and not node_state.holds and node_state.level == "memory":
                excess -= task.output.size
                del self._evictable[task]
                self._state.discard(task)
        self._may_be_over = in_use

    def stored_in(self, store: str) -> Iterator[Task]:
        tasks = (task for stage in self.by_id.values() for task in stage.tasks.values())
        return (task for task in tasks if task.output and task.output.block.store == store)

    def lose_store(self, store: str) -> None:
        for task in list(self.stored_in(store)):
            self._state.lose(task)
