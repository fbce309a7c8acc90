"""How an RDD shows its plan and lineage."""

from aiordd.planner.planning import make_plan
from aiordd.rdd.base import Base, T_co
from aiordd.watching.describing import stage_info, step_of
from aiordd.watching.info import StageInfo, line_of
from aiordd.watching.plan_text import counted, lineage_text, plan_text


class Describing(Base[T_co]):
    def _stages(self) -> list[StageInfo]:
        return list(map(stage_info, make_plan(self.node, self._driver.env.facts(for_running=False)).stages))

    async def explain(self) -> str:
        """The stages that an action would run now: their steps, where each runs, and what is reused.

        This lists files if it must, but computes no records.

        >>> plan = await ctx.range(9, num_slices=3).map(str).explain()
        >>> plan.splitlines()[0]
        'Stage 1: 3 partitions, gives the result'
        """
        await self.get_partitions()
        return plan_text(self._stages())

    async def to_debug_string(self) -> str:
        """The whole lineage, a line for each node, from this one back to the sources.

        >>> print(await ctx.range(9, num_slices=3).map(str).to_debug_string())
        [1] map(str) <example>:1, 3 partitions, from [2]
        [2] range <example>:1, 3 partitions
        """
        await self.get_partitions()
        return lineage_text(self.node)

    def __repr__(self) -> str:
        node_state = self.node.node_state
        facts = [
            str(step_of(self.node)) + (f" at {line_of(node_state.origin)}" if node_state.origin.file else "")
        ]
        if node_state.partitions is not None:
            facts.append(counted(len(node_state.partitions), "partition"))
        if self.partitioner is not None:
            facts.append(type(self.partitioner).__name__)
        if node_state.level:
            facts.append(f"persisted ({node_state.level})")
        return f"<RDD {', '.join(facts)}>"

    def _repr_html_(self) -> str:
        from html import escape

        from aiordd.watching.drawing import stage_graph

        graph = stage_graph(self._stages(), of_job=False)
        return f'<p><code>{escape(repr(self))}</code></p><div style="overflow-x: auto">{graph}</div>'
