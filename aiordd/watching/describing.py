"""A plan's stages and operators as `StageInfo` and `StepInfo`, which hold no node and are safe to show."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

from aiordd.core.builtin_node import traits
from aiordd.core.errors import CallSite
from aiordd.core.node import Node
from aiordd.nodes.narrow.steps import Step
from aiordd.planner.plan import Operator, PhysicalStage
from aiordd.watching.info import StageInfo, StepInfo


def stage_info(stage: PhysicalStage, most_steps: int | None = None) -> StageInfo:
    return StageInfo(
        id=stage.id,
        kind=stage.kind,
        state="reused" if stage.reused else "waiting",
        partitions=stage.partitions,
        steps=shortened(_steps(stage.operators), most_steps),
        parents=stage.parents,
        _finished=stage.finished,
    )


def step_of(
    node: Node[Any],
    on: str | None = None,
    fused: bool = False,
    on_columns: bool = False,
    note: str | None = None,
) -> StepInfo:
    state = node.node_state
    place = traits(node).place or on or node.on
    return StepInfo(state.origin, place, _function_of(node), state.name, fused, on_columns, note)


def _function_of(node: Node[Any]) -> str | None:
    """Only the name: a repr could show what a partial or a bound method holds."""
    function = traits(node).function
    if function is None or str(getattr(function, "__module__", "")).startswith("aiordd."):
        return None
    if isinstance(node, Step) and node.kind in ("keys", "values"):
        return None
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _steps(operators: Sequence[Operator]) -> list[StepInfo]:
    """One call may make several nodes, of which at most one holds the user's function."""
    steps: list[StepInfo] = []
    for step in starmap(step_of, reversed(operators)):
        if steps and steps[-1].origin == step.origin:
            if step.function is None:
                if step.note and not steps[-1].note:
                    steps[-1] = steps[-1]._replace(note=step.note)
                continue
            if steps[-1].function is None:
                step = step._replace(name=steps.pop().name or step.name)
        steps.append(step)
    return steps[::-1]


def shortened(steps: Sequence[StepInfo], most: int | None) -> Sequence[StepInfo]:
    if most is None or len(steps) <= most:
        return steps
    kept = (most - 1) // 2
    gap = StepInfo(CallSite("… more steps", "", 0), "")
    return [*steps[:kept], gap, *steps[-kept:]]
