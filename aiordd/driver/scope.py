"""What the jobs and tasks of one action share."""

import contextvars
import tempfile
from dataclasses import replace
from typing import Any

from aiordd.core.batches.stalls import Stalls
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import CallSite
from aiordd.core.node import Node
from aiordd.core.node_state import NodeState
from aiordd.core.task import Metrics
from aiordd.driver.env import DriverEnv
from aiordd.driver.skips import Skips
from aiordd.driver.surroundings import Surroundings
from aiordd.planner.plan import PhysicalPlan, PhysicalStage, StageKind
from aiordd.planner.planning import make_plan
from aiordd.storage.workspace import SpillFile
from aiordd.watching.job_watch import JobWatch


class ActionScope:
    """One action's plans, counts and caller's state. It holds what its plans keep until `release`."""

    def __init__(self, env: DriverEnv, origin: CallSite, watch: JobWatch | None) -> None:
        self.env = env
        self.origin = origin
        self.watch = watch
        self.facts = env.facts()
        self.context = contextvars.copy_context()
        self.skips = Skips()
        self.surroundings = Surroundings(origin, env.executor.in_process)
        self.stalls = Stalls(lambda: SpillFile(env.settings.scratch_dir or tempfile.gettempdir(), Metrics()))
        self.result_size = 0
        self._stages: dict[int, tuple[PhysicalPlan, PhysicalStage]] = {}
        self._held: dict[int, NodeState] = {}

    def adopt(self, plan: PhysicalPlan) -> None:
        """Makes `plan` the one that runs: its shuffles stay with their nodes, and what it keeps is held."""
        for node in plan.nodes:
            state = node.node_state
            if plan.links[state.id] or not node.dependencies:
                state.gave_columns = state.id in plan.columnar
            if state.id in plan.kept:
                state.pinned |= state.id in plan.pinned
                self.hold(state)
            if ids := [d.id for d in node.dependencies if isinstance(d, ShuffleDependency)]:
                state.shuffles = state.shuffles or {each: plan.shuffles[each] for each in ids}
        self.env.shuffles.update(plan.shuffles)
        self._stages.update((stage.id, (plan, stage)) for stage in plan.stages if not stage.reused)
        if self.watch is not None:
            self.watch.planned(plan.stages, self.env.stages.finished)

    def stage(self, stage_id: int, kind: StageKind, last: Node[Any]) -> tuple[PhysicalPlan, PhysicalStage]:
        """A stage that was to be reused, or lay behind one, is planned only when a block of it is missing."""
        known = self._stages.get(stage_id)
        if known is None or (known[1].unplaced and last.node_state.order_matters):
            finished = self.facts.finished
            facts = replace(self.facts, finished=lambda other: 0 if other == stage_id else finished(other))
            self.adopt(make_plan(last, facts, kind, stage_id))
        return self._stages[stage_id]

    def stages(self) -> list[PhysicalStage]:
        return [stage for _, stage in self._stages.values()]

    def hold(self, state: NodeState) -> None:
        """Keeps the node's partitions as blocks until this action ends."""
        if state.id not in self._held:
            self._held[state.id] = state
            state.holds += 1

    def release(self) -> None:
        for state in self._held.values():
            state.holds -= 1
            self.env.stages.release(state)
        self._held.clear()
        self._stages.clear()
        self.env.stages.evict()
        self.env.advance()
        self.skips.log()
