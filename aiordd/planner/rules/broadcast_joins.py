"""Joins a small side to a large one where the large one is, if only a count or a total is wanted of the rows.

Such a join has the same rows in other partitions and another order. So one stage makes the choice for all its
tasks. Whether a total depends on that order shows only in the values: if it may, the stage starts over.
"""

from dataclasses import replace
from typing import Any

from aiordd.compiler.columns.reducers import picks_by_order, reduction_of
from aiordd.core.builtin_node import traits
from aiordd.core.dependency import Aggregator, ShuffleDependency
from aiordd.core.node import Node
from aiordd.nodes.narrow.reshaping import Count
from aiordd.nodes.narrow.steps import Step, column_steps
from aiordd.planner.plan import PhysicalPlan
from aiordd.planner.rules.keep_unrepeatable import may_differ
from aiordd.shuffle.columns.combining import reduction_for


def broadcast_joins(plan: PhysicalPlan) -> PhysicalPlan:
    if not any(traits(node).unshuffled for node in plan.nodes):
        return plan
    layouts = {
        key: layout._replace(unplaced=_unplaced(layout.dependency.parent, plan))
        for key, layout in plan.layouts.items()
        if _is_a_total(layout.dependency.map_side_aggregator)
    }
    root = plan.root
    is_count = isinstance(root, Count) and not root.by_partition
    is_total = is_count or _is_a_total(traits(root).totals, plan.facts.merge)
    unplaced = _unplaced(root.dependencies[0].parent, plan) if is_total else frozenset()
    return replace(plan, layouts={**plan.layouts, **layouts}, unplaced=unplaced)


def _is_a_total(aggregator: Aggregator | None, merge: Any = None) -> bool:
    """Partitions' totals must merge as values do, or the result would show where the partitions end."""
    if aggregator is None or (reduction := reduction_for(aggregator)) is None:
        return False
    across = reduction_of(merge or aggregator.merge_combiners)
    return across is not None and across.merge == reduction.merge and not picks_by_order(reduction.merge)


def _unplaced(node: Node[Any], plan: PhysicalPlan) -> frozenset[int]:
    """The ids of the joins that lead to `node`, and of the steps between.

    A step with kernels depends only on its record. Another might count, draw or write by partition.
    """
    found: list[int] = []
    steps: list[int] = []
    while node.node_state.id not in plan.kept:
        steps.append(node.node_state.id)
        if isinstance(node, Step) and column_steps([node], False).compiled:
            node = node.parent
            continue
        links = node.dependencies
        # A shuffle that has run costs nothing more, and keeps a step that may differ from running again.
        has_run = any(
            isinstance(it, ShuffleDependency) and it not in plan.links.get(steps[-1], ()) for it in links[:1]
        )
        if not traits(node).unshuffled or has_run or any(may_differ(it.parent, plan.facts) for it in links):
            break
        found, node = steps.copy(), links[0].parent
    return frozenset(found)
