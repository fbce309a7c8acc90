"""Keeps the records of a step that must not run twice, because it pays for calls or may then differ."""

import inspect
from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Any

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import NarrowDependency
from aiordd.core.lineage import narrow_parents_of, parents_first
from aiordd.core.node import Node
from aiordd.nodes.io.sources import Range
from aiordd.planner.plan import Facts, PhysicalPlan

# A range this long stands in for an endless source.
_ENDLESS = 10**8


def step_may_differ(node: Node[Any], facts: Facts) -> bool:
    return node.indeterminate or (traits(node).function is not None and facts.draws(node))


def may_differ(node: Node[Any], facts: Facts) -> bool:
    """Whether reading `node` again would run such a step again."""
    return any(step_may_differ(step, facts) for step in parents_first(node, narrow_parents_of))


def keep_unrepeatable(plan: PhysicalPlan) -> PhysicalPlan:
    facts = plan.facts
    pinned = frozenset(node.node_state.id for node in plan.nodes if _must_pin(node, facts))
    kept = set(plan.kept | pinned)
    reads = Counter([plan.root.node_state.id, *facts.read_again])
    for link in chain.from_iterable(plan.links.values()):
        reads[link.parent.node_state.id] += 2 if isinstance(link, NarrowDependency) and link.overlaps else 1
    differing: set[int] = set()
    for node in plan.nodes if max(reads.values()) > 1 else ():
        if (node_id := node.node_state.id) in kept:
            continue
        narrow = (link.parent for link in plan.links[node_id] if isinstance(link, NarrowDependency))
        if any(parent.node_state.id in differing for parent in narrow) or step_may_differ(node, facts):
            (kept if reads[node_id] > 1 else differing).add(node_id)
    return replace(plan, kept=frozenset(kept), pinned=pinned)


def _must_pin(node: Node[Any], facts: Facts) -> bool:
    if (pins := traits(node).pins) in (None, "always"):
        return pins is not None
    if pins == "if_differing_and_finite" and facts.may_stop_early:
        return may_differ(node, facts) and not any(
            map(_may_be_endless, parents_first(node, narrow_parents_of))
        )
    return may_differ(node, facts)


def _may_be_endless(node: Node[Any]) -> bool:
    if isinstance(node, Range):
        return len(node.numbers) > _ENDLESS
    is_live_source = node.indeterminate and not node.dependencies
    return is_live_source or inspect.isasyncgenfunction(traits(node).function)
