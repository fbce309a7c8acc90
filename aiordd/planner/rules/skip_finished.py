"""Leaves out what lies behind a finished shuffle or a whole cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Dependency, Node
from aiordd.core.node_state import NodeState
from aiordd.planner.plan import PhysicalPlan, ShuffleLayout, ShufflePlan, partition_count


def skip_finished(plan: PhysicalPlan) -> PhysicalPlan:
    links: dict[int, Sequence[Dependency]] = {}
    layouts: dict[int, ShuffleLayout] = {}
    shuffles: dict[int, ShufflePlan] = {}

    def is_whole(stage_id: int, node: Node[Any]) -> bool:
        return 0 < plan.facts.finished(stage_id) == partition_count(node)

    def must_run(link: Dependency, state: NodeState) -> bool:
        if not isinstance(link, ShuffleDependency):
            return True
        if link.id not in state.shuffles:
            layouts[link.id] = ShuffleLayout(link)
            return True
        shuffles[link.id] = state.shuffles[link.id]
        return not is_whole(link.id, shuffles[link.id].writer)

    def parents(node: Node[Any]) -> list[Node[Any]]:
        state = node.node_state
        is_cached = state.stored and is_whole(state.id, node)
        links[state.id] = [] if is_cached else [d for d in dependencies_of(node) if must_run(d, state)]
        return [link.parent for link in links[state.id]]

    nodes = tuple(parents_first(plan.root, parents))
    kept = frozenset(node.node_state.id for node in nodes if node.node_state.stored)
    return replace(plan, nodes=nodes, links=links, kept=kept, layouts=layouts, shuffles=shuffles)
