"""Where many small map tasks feed many segments, they only pack their pairs, and a few tasks partition them.

Each map task would write a frame to each segment, and a frame costs as much as dozens of records.
"""

from dataclasses import replace

from aiordd.planner.plan import PhysicalPlan, partition_count

# Fewer frames than this cost too little to risk a second pass over an input that is larger than it looks.
_MANY_FRAMES = 50_000
_BYTES_WORTH_A_FRAME = 4096
# Describing a task with more inputs would hold the loop for several slices.
_MOST_MAPS_A_TASK = 256


def pack_small_maps(plan: PhysicalPlan) -> PhysicalPlan:
    changed = {}
    for shuffle_id, layout in plan.layouts.items():
        parent = layout.dependency.parent
        maps = partition_count(parent) or 0
        segments = layout.dependency.partitioner.num_partitions * layout.segments_each
        by_size = parent.node_state.size // (segments * _BYTES_WORTH_A_FRAME)
        tasks = max(plan.facts.parallelism, by_size, -(-maps // _MOST_MAPS_A_TASK))
        if maps * segments >= _MANY_FRAMES and tasks <= maps // 4:
            changed[shuffle_id] = layout._replace(partitioning_tasks=tasks)
    return replace(plan, layouts={**plan.layouts, **changed}) if changed else plan
