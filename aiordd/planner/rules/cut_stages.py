"""Cuts the plan into stages: at each shuffle, each kept node, and each step that needs a job first."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import dependencies_of, narrow_parents_of, parents_first
from aiordd.core.node import Dependency, Node
from aiordd.core.partitioner import RangePartitioner
from aiordd.nodes.io.cache import CacheWriter
from aiordd.nodes.wide.bounds import set_bounds
from aiordd.nodes.wide.packed import Packed
from aiordd.nodes.wide.shuffle_writer import ShuffleWriter
from aiordd.planner.plan import Operator, PhysicalPlan, PhysicalStage, ShufflePlan, StageKind, partition_count
from aiordd.planner.rules.add_writers import added


class _End(NamedTuple):
    """Where a stage ends."""

    kind: StageKind
    node: Node[Any]
    # Stages that must have run first, though it reads none of their blocks.
    after: tuple[tuple[int, "_End"], ...] = ()
    then: Callable[[list[list[Any]]], None] | None = None


def cut_stages(plan: PhysicalPlan, kind: StageKind, stage_id: int) -> PhysicalPlan:
    stages, seen = [], set()
    stack = [_stage(plan, stage_id, _End(kind, plan.root))]
    while stack:
        for parent_id, end in stack[-1][1]:
            if parent_id not in seen:
                seen.add(parent_id)
                stack.append(_stage(plan, parent_id, end))
                break
        else:
            stages.append(stack.pop()[0])
    return replace(plan, stages=tuple(stages))


def links_in(unplaced: Container[int], node: Node[Any]) -> Sequence[Dependency]:
    """What `node` reads in place of its dependencies, if anything."""
    return traits(node).unshuffled if node.node_state.id in unplaced else ()


def is_kept(plan: PhysicalPlan, node: Node[Any], unplaced: Container[int] = ()) -> bool:
    """Whether tasks read `node` from its blocks. A packed shuffle input is not among `plan.nodes`."""
    return (node.node_state.id in plan.kept and node.node_state.id not in unplaced) or isinstance(
        node, Packed
    )


def _stage(plan: PhysicalPlan, stage_id: int, end: _End) -> tuple[PhysicalStage, Iterator[tuple[int, _End]]]:
    last, inputs = end.node, dict(end.after)
    partitions = partition_count(last)
    finished = plan.facts.finished(stage_id) if end.kind in ("shuffle", "cache") else 0
    is_reused = 0 < finished == partitions
    unplaced: frozenset[int] = frozenset()
    if end.kind in ("shuffle", "result") and not last.node_state.order_matters:
        unplaced = last.unplaced if isinstance(last, ShuffleWriter) else plan.unplaced

    def parents(node: Node[Any]) -> list[Node[Any]]:
        inside = []
        for first in () if is_reused else traits(node).first_passes():
            first.node.node_state.origin = node.node_state.origin
            # Below 0, where no other stage's id is, and the same in every plan.
            inputs[-first.owner] = _End(first.kind, first.node, then=first.then)
        for link in links_in(unplaced, node) or dependencies_of(node):
            if isinstance(link, ShuffleDependency):
                if not is_reused:
                    inputs[plan.shuffles[link.id].writer.node_state.id] = _end_of(plan.shuffles[link.id])
            elif is_kept(plan, link.parent, unplaced) or (is_reused and link.parent.node_state.stored):
                inputs[link.parent.node_state.id] = _End("cache", link.parent)
            else:
                inside.append(link.parent)
        return inside

    nodes = []
    if end.kind != "cache" and is_kept(plan, last):
        inputs[last.node_state.id] = _End("cache", last)
    else:
        nodes = parents_first(last, parents)
    if is_reused:
        inputs.clear()
    root = added(CacheWriter(last), last.node_state.origin) if end.kind == "cache" else last
    operators = _operators(plan, nodes, unplaced, "workers" if end.kind in ("shuffle", "cache") else "loop")
    stage = PhysicalStage(
        stage_id, end.kind, root, partitions, finished, operators, tuple(inputs), end.then, unplaced
    )
    return stage, iter(inputs.items())


def _end_of(shuffle: ShufflePlan) -> _End:
    segmenter, partitioner = shuffle.segmenter, shuffle.layout.dependency.partitioner
    if shuffle.sample is None or not isinstance(segmenter, RangePartitioner) or segmenter.bounds is not None:
        return _End("shuffle", shuffle.writer)
    assert isinstance(partitioner, RangePartitioner)
    sample = _End("sample", shuffle.sample, then=partial(set_bounds, partitioner, segmenter))
    return _End("shuffle", shuffle.writer, ((shuffle.sample.node_state.id, sample),))


def _operators(
    plan: PhysicalPlan, nodes: list[Node[Any]], unplaced: Container[int], reader_on: str
) -> tuple[Operator, ...]:
    """Works back from the stage's end, since a cheap source runs wherever its reader does."""
    operators = []
    in_a_loop: set[int] = set()
    for node in reversed(nodes):
        reader_on = reader_on if node.on == "anywhere" else node.on
        parents = narrow_parents_of(node) if traits(node).fuses and reader_on == "workers" else []
        joining = plan.fused.intersection(parent.node_state.id for parent in parents)
        node_id = node.node_state.id
        note = "reads the small side whole" if links_in(unplaced, node) else plan.notes.get(node_id)
        is_fused = bool(joining) or node_id in in_a_loop
        operators.append(Operator(node, reader_on, is_fused, node_id in plan.columnar, note))
        in_a_loop |= joining
    return tuple(reversed(operators))
