"""Describes lineage as stages of steps, cut where the scheduler cuts it. Nothing here recurses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import Origin
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Node
from aiordd.nodes.calls import Calls
from aiordd.nodes.partitions import MapPartitions
from aiordd.nodes.steps import Step
from aiordd.watching.info import StageInfo, StepInfo

# What a stage reads, by that stage's id: the node that ends it, and for a shuffle, the call that made it.
_Inputs = dict[int, tuple[Node[Any], Origin | None]]


def outline(
    root: Node[Any], result_id: int, finished: Callable[[int], int], most_steps: int | None = None
) -> list[StageInfo]:
    """The stages that computing `root` takes, parents first. It looks no further back than a reused one."""

    def describe(stage_id: int, last: Node[Any], shuffle: Origin | None) -> tuple[StageInfo, Iterator[Any]]:
        is_result = stage_id == result_id
        nodes, inputs = _nodes_and_inputs(last, filling=not (is_result or shuffle))
        partitions = None if last.ledger.partitions is None else len(last.ledger.partitions)
        done = 0 if is_result else finished(stage_id)
        reused = 0 < done == partitions
        stage = StageInfo(
            id=stage_id,
            kind="result" if is_result else "shuffle" if shuffle else "cache",
            state="reused" if reused else "waiting",
            partitions=partitions,
            steps=shortened(_steps(nodes, shuffle, "loop" if is_result else "workers"), most_steps),
            parents=() if reused else tuple(inputs),
            _finished=done,
        )
        return stage, iter(() if reused else inputs.items())

    stages, seen = [], set()
    stack = [describe(result_id, root, None)]
    while stack:
        for stage_id, ending in stack[-1][1]:
            if stage_id not in seen:
                seen.add(stage_id)
                stack.append(describe(stage_id, *ending))
                break
        else:
            stages.append(stack.pop()[0])
    return stages


def _nodes_and_inputs(last: Node[Any], *, filling: bool) -> tuple[list[Node[Any]], _Inputs]:
    if last.ledger.stored and not filling:
        return [], {last.ledger.id: (last, None)}
    inputs: _Inputs = {}

    def parents(node: Node[Any]) -> list[Node[Any]]:
        inside = []
        for link in dependencies_of(node):
            if isinstance(link, ShuffleDependency):
                inputs[link.id] = (
                    (link.writer.dependencies[0] if link.writer else link).parent,
                    node.ledger.origin,
                )
            elif link.parent.ledger.stored:
                inputs[link.parent.ledger.id] = link.parent, None
            else:
                inside.append(link.parent)
        return inside

    return parents_first(last, parents), inputs


def step_of(node: Node[Any]) -> StepInfo:
    return StepInfo(node.ledger.origin, _place_of(node, node.on), _function_of(node), node.ledger.name)


def _place_of(node: Node[Any], default: str) -> str:
    if isinstance(node, Calls):
        return node.plan.place
    return node.place if isinstance(node, MapPartitions) else default


def _function_of(node: Node[Any]) -> str | None:
    """Only the name: a repr could show what a partial or a bound method holds."""
    function = getattr(node, "function", None)
    if not callable(function) or str(getattr(function, "__module__", "")).startswith("aiordd."):
        return None
    if isinstance(node, Step) and node.kind in ("keys", "values"):
        return None
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _steps(nodes: list[Node[Any]], shuffle: Origin | None, reader_on: str) -> list[StepInfo]:
    """Works back from the stage's end, since a cheap source runs wherever its reader does."""
    steps = (
        [StepInfo(shuffle, "workers", fused=bool(nodes) and isinstance(nodes[-1], Step))] if shuffle else []
    )
    feeds_a_loop = shuffle is not None
    for node in reversed(nodes):
        fused = isinstance(node, Step) and (
            feeds_a_loop or (isinstance(node.parent, Step) and not node.parent.ledger.stored)
        )
        feeds_a_loop = isinstance(node, Step)
        origin, name, function = node.ledger.origin, node.ledger.name, _function_of(node)
        reader_on = reader_on if node.on == "anywhere" else node.on
        # One call may make several nodes, of which at most one holds the user's function.
        if steps and steps[-1].origin == origin:
            if function is None:
                continue
            if steps[-1].function is None:
                name = steps.pop().name or name
        steps.append(StepInfo(origin, _place_of(node, reader_on), function, name, fused))
    return steps[::-1]


def shortened(steps: Sequence[StepInfo], most: int | None) -> list[StepInfo]:
    if most is None or len(steps) <= most:
        return list(steps)
    kept = (most - 1) // 2
    gap = StepInfo(Origin("… more steps", "", 0), "")
    return [*steps[:kept], gap, *steps[-kept:]]
