"""Cuts the partitions of a large shuffle into segments, which a reducer takes one at a time.

A table or a sort that fits in the CPU's cache is up to three times as fast as one that does not, and
one segment seldom needs to spill. Equal keys share a segment, and sorted segments are in order.
"""

from dataclasses import replace

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import KeyOrdering, ShuffleDependency
from aiordd.core.partitioner import HashPartitioner, RangePartitioner
from aiordd.planner.plan import PhysicalPlan, ShuffleLayout, partition_count

_INPUT_BYTES_PER_SEGMENT = 256 * 1024
# Arrays are denser than Python's objects, and each segment costs a few dozen calls of kernels.
# Map tasks that combine mostly pass on far fewer pairs, too.
_DENSER_IN_COLUMNS, _DENSER_COMBINED = 4, 16
# Each map task writes a frame to each segment.
_INPUT_BYTES_PER_FRAME = 2048
_MOST_SEGMENTS = 256


def choose_segments(plan: PhysicalPlan) -> PhysicalPlan:
    changed: dict[int, ShuffleLayout] = {}
    for node in plan.nodes:
        links = node.dependencies if traits(node).takes_segments else ()
        # A node's shuffles share a partitioner, and a parent that is already in place has no segments.
        layouts = [
            plan.layouts.get(link.id) if isinstance(link, ShuffleDependency) else None for link in links
        ]
        if layouts and layouts[0] is not None and None not in layouts and _can_be_cut(layouts[0]):
            size = sum(link.parent.node_state.size for link in links)
            if node.node_state.id in plan.columnar:
                size //= _DENSER_COMBINED if layouts[0].dependency.map_side_combine else _DENSER_IN_COLUMNS
            maps = sum(partition_count(link.parent) or 0 for link in links)
            worthwhile = min(
                size // max(_INPUT_BYTES_PER_SEGMENT, maps * _INPUT_BYTES_PER_FRAME), _MOST_SEGMENTS
            )
            if (each := worthwhile // layouts[0].dependency.partitioner.num_partitions) > 1:
                changed |= {it.dependency.id: it._replace(segments_each=each) for it in layouts if it}
    return replace(plan, layouts={**plan.layouts, **changed}) if changed else plan


def _can_be_cut(layout: ShuffleLayout) -> bool:
    partitioner, ordering = layout.dependency.partitioner, layout.dependency.key_ordering
    if type(partitioner) is RangePartitioner:
        return layout.samples and ordering == KeyOrdering(partitioner.ascending, partitioner.key)
    return ordering is None and partitioner == HashPartitioner(partitioner.num_partitions)
