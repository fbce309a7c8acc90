"""Plain narrow steps. A run of them is fused with whatever consumes it."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from aiordd.compiler.effects import may_edit
from aiordd.compiler.fused_loop import FusedLoop, FusedStep, Sink
from aiordd.compiler.python_loop import StepKind
from aiordd.core.batches.columns import Columns, items_of
from aiordd.core.batches.streams import Batches
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary


class Step(Unary[Any]):
    fuses = True
    takes_batches = False

    def __init__(
        self, parent: Node[Any], kind: StepKind, function: Callable[[Any], Any], keeps_keys: bool = False
    ) -> None:
        super().__init__(parent, keeps_keys=keeps_keys or keeps_its_keys(kind))
        self.surely_placed &= keeps_its_keys(kind)
        self.kind = kind
        self.function = function

    def fused(self, optimize: bool) -> FusedStep:
        function = self.function
        if self.takes_batches:
            function = partial(_calling_on_a_batch, function)
        if function is json.loads and optimize:
            from aiordd.formats.json_lines import json_parser

            function = json_parser()
        return FusedStep(self.kind, function, self.node_state.origin, may_edit(self.function))

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        records: list[Any] = []
        async with aclosing(feed(self.parent, split, task, Sink("records", records), self)) as slices:
            async for _ in slices:
                batch = records.copy()
                records.clear()
                yield batch


def _calling_on_a_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    return items_of(function(batch))


def keeps_its_keys(kind: StepKind) -> bool:
    return kind in ("filter", "map_values", "flat_map_values")


async def _for_a_loop(batches: Batches[Any]) -> Batches[Any]:
    """The loop takes every form of batch but columns."""
    async with aclosing(batches):
        async for batch in batches:
            for records in batch.as_lists() if type(batch) is Columns else [batch]:
                yield records
                del records
            del batch


async def feed(
    node: Node[Any], split: Partition, task: TaskContext, sink: Sink, last: Step | None = None
) -> AsyncGenerator[None, None]:
    """Pours a partition of `node` through `last` into `sink`, and yields after each time slice."""
    steps = [] if last is None else [last]
    while isinstance(node, Step) and node.node_state.id in task.fused:
        steps.append(node)
        node = node.parent
    loop = FusedLoop([step.fused(task.optimize) for step in reversed(steps)], sink, task, split.index)
    # A reader that may want only a few records gets them before much more is computed.
    lead = 1 if sink.kind == "records" else 0
    async with aclosing(_for_a_loop(task.open(node, split, any_form=True))) as batches:
        async for batch in batches:
            while batch:
                part, batch = (batch[:lead], batch[lead:]) if 0 < lead < len(batch) else (batch, ())
                lead = lead * 8 if lead < 512 else 0
                for _ in loop.slices(part):
                    yield
                    await task.pause()
                if sink.limit and len(sink.state) >= sink.limit:
                    loop.finish()
                    return
            del part  # So that the next batch is made in the same memory, which is still in the cache.
    loop.finish()
