"""Applies the rules in order. It starts no job and does no I/O."""

from collections.abc import Callable
from typing import Any, TypeAlias

from aiordd.core.node import Node
from aiordd.core.node_state import new_id
from aiordd.planner.plan import Facts, PhysicalPlan, StageKind
from aiordd.planner.rules.add_writers import add_writers
from aiordd.planner.rules.broadcast_joins import broadcast_joins
from aiordd.planner.rules.choose_segments import choose_segments
from aiordd.planner.rules.cut_stages import cut_stages
from aiordd.planner.rules.fuse import fuse
from aiordd.planner.rules.keep_unrepeatable import keep_unrepeatable
from aiordd.planner.rules.pack_small_maps import pack_small_maps
from aiordd.planner.rules.sample_ranges import sample_ranges
from aiordd.planner.rules.skip_finished import skip_finished
from aiordd.planner.rules.use_columns import use_columns

Rule: TypeAlias = Callable[[PhysicalPlan], PhysicalPlan]

# Each with whether a plan can do without it. One more, `skip_shuffle`, applies as the lineage is built.
RULES: list[tuple[Rule, bool]] = [
    (skip_finished, False),
    (keep_unrepeatable, False),
    (sample_ranges, False),
    (fuse, True),
    (use_columns, True),
    (broadcast_joins, True),
    (choose_segments, True),
    (pack_small_maps, True),
    (add_writers, False),
]


def make_plan(root: Node[Any], facts: Facts, kind: StageKind = "result", stage_id: int = 0) -> PhysicalPlan:
    """The plan for a job on `root`; or, given `kind` and `stage_id`, for making that stage's blocks again."""
    plan = PhysicalPlan(root, facts)
    for rule, is_optional in RULES:
        if facts.optimize or not is_optional:
            plan = rule(plan)
    return cut_stages(plan, kind, stage_id or new_id())
