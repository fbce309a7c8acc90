"""Cuts lineage into stages, plans each task, and frees a stage's blocks when they are no longer wanted.

A stage ends at a shuffle or at a stored node. So a cached partition is computed once however many
jobs want it, and is recovered like any other block.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiordd.core.dependency import Dependency, NarrowDependency, ShuffleDependency
from aiordd.core.lineage import dependencies_at, dependencies_of, partitions_of
from aiordd.core.node import Ledger, Node, new_id
from aiordd.nodes.cached import CacheWriter
from aiordd.scheduler.graph import Job, Plan, Stage, State, Task
from aiordd.scheduler.machine import Machine

Piece = tuple[int, int]


@dataclass
class Recipe(Plan):
    """A plan, with all that the task reads: by node id, and by node id and partition index."""

    root: Any = None
    indeterminate: bool = False
    nodes: dict[int, Node[Any]] = field(default_factory=dict)
    reads: dict[Piece, list[Piece]] = field(default_factory=dict)
    shuffles: dict[Piece, list[tuple[Stage, range]]] = field(default_factory=dict)
    cached: dict[Piece, Task] = field(default_factory=dict)

    def preferred_hosts(self) -> Sequence[str]:
        # A store goes by one of its workers' host names.
        return [*self.hosts, *(task.output.block.store for task in self.cached.values() if task.output)]


class Stages:
    def __init__(self, machine: Machine, cache_bytes: int, soon: Callable[..., None]) -> None:
        self._machine = machine
        self.cache_bytes = cache_bytes
        self._soon = soon
        self.by_id: dict[int, Stage] = {}
        # Weakly, since a ledger holds the user's functions, and they may hold the RDD.
        self.caches = weakref.WeakValueDictionary[int, Ledger]()
        # Cached partitions that may be evicted, least recently used first.
        self._evictable: dict[Task, None] = {}
        self._may_be_over = False

    def finished(self, stage_id: int) -> int:
        stage = self.by_id.get(stage_id)
        return stage.finished if stage else 0

    def unfinished_links(self, node: Node[Any]) -> list[Dependency]:
        """The dependencies that a job on `node` will follow, unless a block turns out to be lost."""

        def is_whole(stage_id: int) -> bool:
            stage = self.by_id.get(stage_id)
            return stage is not None and stage.finished == stage.size

        if node.ledger.stored and is_whole(node.ledger.id):
            return []
        return [d for d in dependencies_of(node) if not (isinstance(d, ShuffleDependency) and is_whole(d.id))]

    def _stage(self, stage_id: int, node: Node[Any], *, caches: bool) -> Stage:
        if (stage := self.by_id.get(stage_id)) is None:
            # Weakly, so that the blocks go when the user drops the RDD.
            alive = weakref.ref(node)
            # So that the writer, which must not outlive a task, is pickled only once.
            writers_ledger = Ledger(new_id(), node.ledger.origin)

            def plan(index: int, job: Job) -> Plan:
                source = alive()
                assert source is not None
                if not caches:
                    return self.plan(source, index, job)
                writer = CacheWriter(source)
                writer.ledger = writers_ledger
                return self.plan(writer, index, job, filling=source)

            size = len(partitions_of(node if caches else node.dependencies[0].parent))
            stage = self.by_id[stage_id] = Stage(stage_id, size, plan)
            weakref.finalize(node, self._soon, self._drop, stage_id).atexit = False
            if caches:
                self.caches[stage_id] = node.ledger
        return stage

    def plan(self, root: Node[Any], index: int, job: Any, filling: Node[Any] | None = None) -> Recipe:
        recipe = Recipe(root=root, pinned=filling is not None and filling.ledger.pinned)
        hosts: list[str] = []
        needs: dict[Task, None] = {}
        max_width = 0
        pending = [(root, index)]
        while pending:
            node, index = pending.pop()
            ledger = node.ledger
            if (piece := (ledger.id, index)) in recipe.reads:
                continue
            recipe.nodes[ledger.id] = node
            reads = recipe.reads[piece] = []
            if ledger.stored and node is not filling:
                job.hold(ledger)
                block = recipe.cached[piece] = self._stage(ledger.id, node, caches=True).task(index)
                needs[block] = None
                self._touch(block)
                continue
            hosts += ledger.locations[index] if ledger.locations else ()
            recipe.width = max(recipe.width, node.width)
            max_width = min(max_width or node.max_width, node.max_width or max_width)
            recipe.indeterminate |= node.indeterminate
            recipe.endless |= not node.dependencies and 0 < len(ledger.partitions or ()) <= node.width
            recipe.replayable &= node.replayable
            for link in dependencies_at(node, index):
                if isinstance(link, ShuffleDependency):
                    assert link.writer is not None
                    stage = self._stage(link.id, link.writer, caches=False)
                    recipe.shuffles.setdefault(piece, []).append((stage, link.segments(index)))
                    needs[stage.whole] = None
                else:
                    assert isinstance(link, NarrowDependency)
                    parents = [(link.parent, parent_index) for parent_index in link.get_parents(index)]
                    reads += [(parent.ledger.id, parent_index) for parent, parent_index in parents]
                    pending += reversed(parents)
        if recipe.width:
            recipe.endless &= not max_width
            recipe.width = max_width or max(recipe.width, len(self._machine.cluster.workers))
        is_plain = recipe.replayable and not (recipe.indeterminate or recipe.width)
        recipe.may_wait = is_plain and root.on == "workers"
        recipe.needs, recipe.hosts = list(needs), hosts
        return recipe

    def _touch(self, block: Task) -> None:
        self._evictable.pop(block, None)
        if (ledger := self.caches[block.stage.id]).level == "memory" and not ledger.pinned:
            self._evictable[block] = None
            self._may_be_over |= block.state is not State.DONE

    def _drop(self, stage_id: int) -> None:
        self.empty(stage_id)
        self.caches.pop(stage_id, None)
        self.by_id.pop(stage_id).tasks.clear()

    def empty(self, stage_id: int) -> None:
        for task in self.by_id[stage_id].tasks.values() if stage_id in self.by_id else ():
            self._evictable.pop(task, None)
            self._machine.discard(task)

    def let_go(self, ledger: Ledger) -> None:
        """Called when a node's level or holds have changed."""
        if not ledger.stored:
            self.empty(ledger.id)

    def evict(self) -> None:
        """Brings the cache back within its budget. What running jobs read stays until they end."""
        if not self._may_be_over:
            return
        excess = sum(task.output.size for task in self._evictable if task.output) - self.cache_bytes
        in_use = False
        for task in list(self._evictable):
            if (ledger := self.caches.get(task.stage.id)) is None:
                continue
            in_use |= ledger.holds > 0
            if excess > 0 and task.output and not ledger.holds and ledger.level == "memory":
                excess -= task.output.size
                del self._evictable[task]
                self._machine.discard(task)
        self._may_be_over = in_use

    def lose_store(self, store: str) -> None:
        for stage in self.by_id.values():
            for task in list(stage.tasks.values()):
                if task.output and task.output.block.store == store:
                    self._machine.lose(task)
