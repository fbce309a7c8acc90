"""Builds the nodes that write each new shuffle, as its layout says."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import CallSite
from aiordd.core.node import Node
from aiordd.core.partitioner import RangePartitioner
from aiordd.nodes.narrow.union import Coalesce
from aiordd.nodes.wide.bounds import KeySample, sample_size
from aiordd.nodes.wide.packed import Packed
from aiordd.nodes.wide.shuffle_writer import ShuffleWriter
from aiordd.planner.plan import PhysicalPlan, ShuffleLayout, ShufflePlan, partition_count

N = TypeVar("N", bound=Node[Any])


def add_writers(plan: PhysicalPlan) -> PhysicalPlan:
    shuffles = dict(plan.shuffles)
    for node in plan.nodes if plan.layouts else ():
        for link in plan.links[node.node_state.id]:
            if isinstance(link, ShuffleDependency) and link.id not in shuffles:
                shuffles[link.id] = _writers(plan.layouts[link.id], node.node_state.origin)
    return replace(plan, shuffles=shuffles)


def added(node: N, origin: CallSite) -> N:
    """Lists a node that the planner makes. It has its parent's partitions, and shows as the user's call."""
    partitions = node.dependencies[0].parent.node_state.partitions
    if partitions is not None and isinstance(node, Coalesce):
        partitions = node.partitions_from(len(partitions))
    node.node_state.origin, node.node_state.partitions = origin, partitions
    return node


def _writers(layout: ShuffleLayout, origin: CallSite) -> ShufflePlan:
    shuffle = layout.dependency
    segmenter, count = shuffle.partitioner, shuffle.partitioner.num_partitions * layout.segments_each
    if layout.segments_each > 1:
        segmenter = copy.copy(segmenter)
        segmenter.num_partitions = count
    source: Node[Any] | None = None
    sample = None
    if layout.samples:
        assert isinstance(segmenter, RangePartitioner)
        # The input is packed as it is sampled, so that it is computed only once.
        source = added(Packed(shuffle, sample_size(count, partition_count(shuffle.parent) or 0)), origin)
        sample = added(KeySample(source, segmenter.key), origin)
    if layout.partitioning_tasks:
        source = added(Coalesce(source or added(Packed(shuffle), origin), layout.partitioning_tasks), origin)
    writer = added(ShuffleWriter(shuffle, segmenter, source), origin)
    writer.unplaced = layout.unplaced if source is None else frozenset()
    return ShufflePlan(layout, writer, segmenter, sample)
