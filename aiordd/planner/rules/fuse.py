"""Lets each plain step join the loop of whatever reads it, so that no batch is made between them."""

from dataclasses import replace

from aiordd.nodes.narrow.steps import Step
from aiordd.planner.plan import PhysicalPlan

# Python allows 20 nested blocks.
_MOST_NESTED = 12
_MOST_STEPS = 64


def fuse(plan: PhysicalPlan) -> PhysicalPlan:
    # For each fused step, the steps and the nested loops in its run so far.
    runs: dict[int, tuple[int, int]] = {}
    for node in plan.nodes:
        if isinstance(node, Step) and node.node_state.id not in plan.kept:
            steps, nested = runs.get(node.parent.node_state.id, (0, 0))
            run = steps + 1, nested + node.kind.startswith("flat_map")
            if run[0] < _MOST_STEPS and run[1] < _MOST_NESTED:
                runs[node.node_state.id] = run
    return replace(plan, fused=frozenset(runs))
