"""Leaves out what lies behind a finished shuffle or a whole cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Dependency, Node
from aiordd.planner.plan import PhysicalPlan, ShuffleLayout, ShufflePlan, partition_count


def skip_finished(plan: PhysicalPlan) -> PhysicalPlan:
    links: dict[int, Sequence[Dependency]] = {}
    layouts: dict[int, ShuffleLayout] = {}
    shuffles: dict[int, ShufflePlan] = {}

    def is_whole(node: Node[Any]) -> bool:
        return 0 < plan.facts.finished(node.node_state.id) == partition_count(node)

    def must_run(link: Dependency) -> bool:
        if not isinstance(link, ShuffleDependency):
            return True
        if (known := plan.facts.shuffles.get(link.id)) is None:
            layouts[link.id] = ShuffleLayout(link)
            return True
        shuffles[link.id] = known
        return not is_whole(known.writer)

    def parents(node: Node[Any]) -> list[Node[Any]]:
        state = node.node_state
        is_cached = state.stored and is_whole(node)
        links[state.id] = (
            [] if is_cached else [*filter(must_run, dependencies_of(node)), *traits(node).unshuffled]
        )
        return [link.parent for link in links[state.id]]

    nodes = tuple(parents_first(plan.root, parents))
    kept = frozenset(node.node_state.id for node in nodes if node.node_state.stored)
    return replace(plan, nodes=nodes, links=links, kept=kept, layouts=layouts, shuffles=shuffles)
