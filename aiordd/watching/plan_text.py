"""Plans and lineage as text."""

from collections.abc import Sequence
from typing import Any

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Node
from aiordd.watching.describing import step_of
from aiordd.watching.info import StageInfo, line_of, presentable

PURPOSES = {
    "shuffle": "writes a shuffle",
    "cache": "fills a cache",
    "sample": "samples keys for a sort",
    "count": "counts records to number them",
    "schema": "reads the files' schemas",
    "result": "gives the result",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def plan_text(stages: Sequence[StageInfo]) -> str:
    numbers = {stage.id: number for number, stage in enumerate(stages, 1)}
    steps = [step for stage in stages for step in stage.steps]
    call_width = max(len(str(step)) for step in steps)
    line_width = max(len(line_of(step.origin)) for step in steps)
    lines = []
    for stage in stages:
        facts = [counted(stage.partitions or 0, "partition")]
        if stage.parents:
            facts.append("reads " + " and ".join(f"stage {numbers[parent]}" for parent in stage.parents))
        if stage.state == "reused":
            facts.append(f"does not run: its {stage.kind} is reused")
        else:
            facts.append(PURPOSES[stage.kind] + (f" ({stage.finished:,} reused)" if stage.finished else ""))
        lines.append(f"Stage {numbers[stage.id]}: {', '.join(facts)}")
        for step in stage.steps:
            marks = step.on, "fused" * step.fused, "columns" * step.on_columns, presentable(step.note or "")
            where = ", ".join(filter(None, marks))
            lines.append(f"  {step!s:{call_width}}  {line_of(step.origin):{line_width}}  {where}")
    return "\n".join(lines)


def lineage_text(root: Node[Any]) -> str:
    """Nodes refer to each other by number. Indenting would make the text grow with depth squared."""
    nodes = parents_first(root)[::-1]
    numbers = {node.node_state.id: number for number, node in enumerate(nodes, 1)}
    lines = []
    for node in nodes:
        node_state = node.node_state
        facts = [f"[{numbers[node_state.id]}] {step_of(node)} {line_of(node_state.origin)}".rstrip()]
        if node_state.partitions is not None:
            facts.append(counted(len(node_state.partitions), "partition"))
        if node_state.level:
            facts.append(f"persisted ({node_state.level})")
        if sources := [
            "shuffle of " * isinstance(link, ShuffleDependency) + f"[{numbers[link.parent.node_state.id]}]"
            for link in dependencies_of(node)
        ]:
            facts.append("from " + " and ".join(sources))
        lines.append(", ".join(facts))
    return "\n".join(lines)
