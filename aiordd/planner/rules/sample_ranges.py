"""Has a shuffle sample its keys first, if its RangePartitioner has no bounds yet."""

from dataclasses import replace

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.partitioner import RangePartitioner
from aiordd.planner.plan import PhysicalPlan


def sample_ranges(plan: PhysicalPlan) -> PhysicalPlan:
    layouts, sampled = dict(plan.layouts), set()
    for node in plan.nodes:
        for link in plan.links[node.node_state.id]:
            if not isinstance(link, ShuffleDependency) or link.id not in layouts:
                continue
            ranges, reader = link.partitioner, node.node_state.id
            # The sides of a join share their partitioner, and the first finds its bounds.
            if (
                isinstance(ranges, RangePartitioner)
                and ranges.bounds is None
                and (reader, id(ranges)) not in sampled
            ):
                sampled.add((reader, id(ranges)))
                layouts[link.id] = layouts[link.id]._replace(samples=True)
    return replace(plan, layouts=layouts) if sampled else plan
