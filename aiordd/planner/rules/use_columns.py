"""Works out which operators will get Arrow arrays, with the analysis that their tasks will make.

A task still sends a batch to the Python loop if its values call for that.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import parents_first, parents_of
from aiordd.core.node import Node
from aiordd.core.scan import Scan
from aiordd.nodes.narrow.reshaping import Count
from aiordd.nodes.narrow.steps import Step, column_steps
from aiordd.nodes.narrow.union import Union
from aiordd.planner.plan import PhysicalPlan


def use_columns(plan: PhysicalPlan) -> PhysicalPlan:
    if not any(node.node_state.may_have_columns for node in plan.nodes):
        return plan
    readers: defaultdict[int, list[Node[Any]]] = defaultdict(list)
    for node in plan.nodes:
        for link in plan.links[node.node_state.id]:
            readers[link.parent.node_state.id].append(node)
    columnar: set[int] = set()
    notes: dict[int, str] = {}
    scans: defaultdict[int, list[Scan]] = defaultdict(list)

    def gives_columns(node: Node[Any]) -> bool:
        """What lies behind a finished shuffle or cache was planned by an earlier action."""
        state = node.node_state
        return state.id in columnar or (
            state.gave_columns and (state.id not in plan.links or not plan.links[state.id])
        )

    def decide(node: Node[Any], scan: Scan) -> bool:
        verdict = traits(node).on_columns(scan, list(map(gives_columns, parents_of(node))))
        if verdict is True:
            columnar.add(node.node_state.id)
        elif verdict:
            notes[node.node_state.id] = verdict
        return gives_columns(node)

    def scanned_parents(node: Node[Any]) -> list[Node[Any]]:
        parents = (link.parent for link in plan.links.get(node.node_state.id, ()))
        return [it for it in parents if traits(it).takes_scans and it.node_state.id not in plan.kept]

    def give(source: Node[Any], scan: Scan) -> bool:
        """A union hands the scan on."""
        for node in parents_first(source, scanned_parents):
            if traits(node).has_fields:
                scans[node.node_state.id].append(scan)
            decide(node, scan)
        return gives_columns(source)

    def follow(last: Node[Any], reader: Node[Any] | None) -> None:
        """The run of steps that ends at `last`, and the node that feeds it."""
        steps: list[Step] = []
        while isinstance(last, Step) and (not steps or last.node_state.id in plan.fused):
            steps.insert(0, last)
            last = last.parent
        if not (traits(last).takes_scans or gives_columns(last)):
            return
        kernels = column_steps(steps, isinstance(reader, Count))
        is_fed = gives_columns(last)
        if traits(last).takes_scans and last.node_state.id not in plan.kept:
            is_fed = give(last, kernels.scan(reader is not None and _takes_pairs_or_totals(reader)))
        for position, (step, own) in enumerate(zip(steps, kernels.steps, strict=True)):
            if is_fed and position < kernels.compiled:
                columnar.add(step.node_state.id)
            if own.obstacle or own.kind == "json":
                notes[step.node_state.id] = (
                    f"Python: {own.obstacle}" if own.obstacle else _reading(own.fields)
                )

    for node in plan.nodes:
        node_id = node.node_state.id
        if not isinstance(node, Step):
            decide(node, Scan())
        for reader in readers[node_id] or (None,):
            if isinstance(reader, Union) and not isinstance(node, Step):
                continue
            if not (isinstance(reader, Step) and (node_id in plan.fused or not isinstance(node, Step))):
                follow(node, reader)
    for node_id, some in scans.items():
        if any(scan.fields is not None for scan in some):
            notes[node_id] = ", and elsewhere ".join(dict.fromkeys(_reading(scan.fields) for scan in some))
    return replace(plan, columnar=frozenset(columnar), notes=notes)


def _takes_pairs_or_totals(reader: Node[Any]) -> bool:
    return traits(reader).totals is not None or any(
        isinstance(it, ShuffleDependency) for it in reader.dependencies
    )


def _reading(fields: frozenset[str] | None) -> str:
    if fields is None:
        return "reads all fields"
    return "reads " + (", ".join(map(repr, sorted(fields))) or "no field")
