"""One awaited action: it lists the lineage, has it planned, and asks for results."""

import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any

from aiordd.core.errors import action_origin
from aiordd.core.lineage import parents_of, partitions_of
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.driver.active_jobs import CollectJob, Outlet, StreamJob
from aiordd.driver.groups import active_groups
from aiordd.driver.listing import hosts_behind, list_lineage
from aiordd.driver.scope import ActionScope
from aiordd.nodes.calls.map_partitions import MapPartitions
from aiordd.planner.plan import PhysicalStage
from aiordd.planner.planning import make_plan
from aiordd.planner.rules.keep_unrepeatable import may_differ
from aiordd.shipping.resource import Resource
from aiordd.shipping.serialized_node import serialize_node


def per_partition(node: Node[Any], function: Callable[[Iterator[Any]], Any]) -> Node[Any]:
    return MapPartitions(node, lambda records: (function(records),))


class Action:
    """What the functions in `actions/` run jobs through. `submit` starts another action."""

    def __init__(self, scope: ActionScope, submit: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self.scope = scope
        self.env = scope.env
        self._submit = submit

    def expect(self, **facts: Any) -> None:
        """Tells the planner how this action will read; see `Facts`."""
        self.scope.facts = replace(self.scope.facts, **facts)

    async def partitions(self, root: Node[Any]) -> Sequence[Partition]:
        await list_lineage(root, self._prepare, self.env.pacer)
        return partitions_of(root)

    async def locations(self, node: Node[Any], index: int) -> list[str]:
        await self.partitions(node)
        return hosts_behind(node, index)

    async def _prepare(self, node: Node[Any]) -> None:
        # Other actions may come to share this work, so no one action's group may cancel it.
        active_groups.set(())
        action_origin.set(node.node_state.origin)

        async def run_job(
            source: Node[Any],
            function: Callable[[Iterator[Any]], Any] | None = None,
            partitions: Sequence[int] | None = None,
        ) -> list[Any]:
            if any(source is parent for parent in parents_of(node)) and may_differ(source, self.scope.facts):
                source.node_state.pinned = True  # The node will read these records again.
            source = source if function is None else per_partition(source, function)
            parts: list[Any] = await self._submit(lambda action: action.gather(source, partitions))
            return parts if function is None else [value for (value,) in parts]

        await node.prepare(run_job)

    async def plan(self, root: Node[Any], partitions: int | None = None) -> PhysicalStage:
        """Readies all that the last stage needs, which it returns: samples and counts have then run."""
        await self.partitions(root)
        plan = make_plan(root, self.scope.facts)
        if partitions is not None:
            plan = replace(plan, stages=(*plan.stages[:-1], replace(plan.stages[-1], partitions=partitions)))
        self.scope.adopt(plan)
        for stage in plan.stages:
            # Stage by stage, since a node must hold what the samples and counts before it have found.
            for operator in () if stage.reused else stage.operators:
                await self._serialize(operator.node)
            if stage.operators:
                self.scope.surroundings.extend(stage.operators[-1].node.node_state.reach or frozenset())
            if stage.then is not None:
                stage.then(await self._gather(await self._collect(stage, range(stage.partitions or 0))))
        return plan.stages[-1]

    async def _serialize(self, node: Node[Any]) -> None:
        if node.node_state.reach is None:
            own = frozenset() if node.on == "loop" else serialize_node(node).reach
            node.node_state.reach = own.union(*(p.node_state.reach or () for p in parents_of(node)))
            for resource in (reached for reached in own if isinstance(reached, Resource)):
                self.env.resources.release_when_dropped(resource)
            await self.env.pacer.pause()

    async def batches(
        self, node: Node[Any], partitions: Sequence[int] | None = None, enough: int = sys.maxsize
    ) -> list[list[Sequence[Any]]]:
        """The batches of each of the given partitions, or of the first few that hold `enough` records."""
        count = len(await self.partitions(node))
        wanted = range(count) if partitions is None else list(partitions)
        if strays := [index for index in wanted if not 0 <= index < count]:
            raise IndexError(f"there is no partition {strays[0]}: the RDD has {count}")
        return await self._collect(
            await self.plan(node, None if partitions is None else len(set(wanted))), wanted, enough
        )

    async def _collect(
        self, stage: PhysicalStage, wanted: Sequence[int], enough: int = sys.maxsize
    ) -> list[list[Sequence[Any]]]:
        job = CollectJob(self.scope, stage, list(dict.fromkeys(wanted)), enough)
        try:
            await job.run()
            if len(set(wanted)) < len(wanted):  # Copies, since `flatten` empties what it is given.
                return [[list(batch) for batch in job.batches[index]] for index in wanted]
            return [job.batches[index] for index in job.partitions]
        finally:
            job.close()

    async def flatten(self, parts: Sequence[Sequence[Sequence[Any]]]) -> list[Any]:
        records: list[Any] = []
        for batch in (batch for batches in parts for batch in batches):
            records += batch
            if isinstance(batch, list):
                batch.clear()  # Or all would be freed in one long stall.
            await self.env.pacer.pause()
        return records

    async def _gather(self, parts: list[list[Sequence[Any]]]) -> list[list[Any]]:
        return [await self.flatten([batches]) for batches in parts]

    async def gather(self, node: Node[Any], partitions: Sequence[int] | None = None) -> list[list[Any]]:
        """The records of each of the given partitions."""
        return await self._gather(await self.batches(node, partitions))

    async def stream(self, node: Node[Any], outlet: Outlet, ordered: bool) -> None:
        self.expect(may_stop_early=True)
        stage = await self.plan(node)
        self.scope.stalls.is_wanted = lambda: outlet.is_asked
        job = StreamJob(self.scope, stage, range(stage.partitions or 0), outlet, ordered)
        try:
            await job.run()
        finally:
            job.close()
