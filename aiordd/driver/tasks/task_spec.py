"""What one task of a planned stage reads, and what it needs from the scheduler."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any, TypeAlias

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import NarrowDependency, ShuffleDependency
from aiordd.core.lineage import dependencies_at
from aiordd.core.node import Node
from aiordd.driver.stages import StageRegistry
from aiordd.planner.plan import PhysicalPlan, PhysicalStage
from aiordd.planner.rules.cut_stages import is_kept, links_in
from aiordd.scheduler.graph import Stage, Task, TaskRequirements

# A node's id, and the index of one of its partitions.
PartitionId: TypeAlias = tuple[int, int]


@dataclass(kw_only=True)
class TaskSpec(TaskRequirements):
    """One task's part of a plan, with the stages and cached partitions that it waits for."""

    stage: PhysicalStage
    fused: frozenset[int]
    indeterminate: bool = False
    # The node whose `concurrency` leaves some of its partitions waiting, if there is one.
    bounded_by: Node[Any] | None = None
    nodes: dict[int, Node[Any]] = field(default_factory=dict)
    reads: dict[PartitionId, list[PartitionId]] = field(default_factory=dict)
    # For each partition, by dependency id: the shuffle's map stage, and its segments.
    shuffles: dict[PartitionId, dict[int, tuple[Stage, range]]] = field(default_factory=dict)
    cached: dict[PartitionId, Task] = field(default_factory=dict)

    @cached_property
    def parents_first(self) -> list[PartitionId]:
        return list(TopologicalSorter(self.reads).static_order())

    def preferred_hosts(self) -> Sequence[str]:
        # A store goes by one of its workers' host names.
        return [*self.hosts, *(task.output.block.store for task in self.cached.values() if task.output)]


def task_spec(
    plan: PhysicalPlan, stage: PhysicalStage, index: int, registry: StageRegistry, workers: int
) -> TaskSpec:
    spec = TaskSpec(stage=stage, fused=plan.fused)
    hosts: list[str] = []
    needs: dict[Task, None] = {}
    max_width = sys.maxsize
    pending = [(stage.root, index)]
    while pending:
        node, index = pending.pop()
        state = node.node_state
        if (partition := (state.id, index)) in spec.reads:
            continue
        spec.nodes[state.id] = node
        reads = spec.reads[partition] = []
        if state.id == stage.id:
            spec.pinned = state.pinned
        elif is_kept(plan, node, stage.unplaced):
            spec.cached[partition] = block = registry.cached(node, index)
            needs[block] = None
            continue
        hosts += state.locations[index] if state.locations else ()
        spec.width = max(spec.width, node.width)
        if 0 < (most := traits(node).max_width) < min(max_width, len(state.partitions or ())):
            max_width, spec.bounded_by = most, node
        spec.indeterminate |= node.indeterminate
        spec.endless |= not node.dependencies and 0 < len(state.partitions or ()) <= node.width
        spec.replayable &= node.replayable
        for link in links_in(stage.unplaced, node) or dependencies_at(node, index):
            if isinstance(link, ShuffleDependency):
                shuffle = plan.shuffles[link.id]
                maps = registry.stage(shuffle.writer.node_state.id, "shuffle", shuffle.writer)
                spec.shuffles.setdefault(partition, {})[link.id] = maps, shuffle.segments(index)
                needs[maps.barrier] = None
            else:
                assert isinstance(link, NarrowDependency)
                parents = [(link.parent, parent_index) for parent_index in link.get_parents(index)]
                reads += [(parent.node_state.id, parent_index) for parent, parent_index in parents]
                pending += reversed(parents)
    if spec.bounded_by is not None:
        spec.endless, spec.width = False, max_width
    elif spec.width:
        spec.width = max(spec.width, workers)
    spec.may_wait = spec.replayable and not (spec.indeterminate or spec.width) and stage.root.on == "workers"
    spec.needs, spec.hosts = list(needs), hosts
    return spec
