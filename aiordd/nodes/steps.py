"""Plain narrow steps. A run of them is fused with whatever consumes it."""

import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.node import Node, Partition
from aiordd.core.sharing import SharedRows
from aiordd.core.task import TaskContext
from aiordd.fusion.codegen import StepKind
from aiordd.fusion.effects import may_edit
from aiordd.fusion.loop import FusedLoop, Operation, Sink
from aiordd.nodes.unary import Unary

# Python allows 20 nested blocks.
_MAX_NESTED = 12
_MAX_FUSED = 64


class Step(Unary[Any]):
    def __init__(
        self, parent: Node[Any], kind: StepKind, function: Callable[[Any], Any], keeps_keys: bool = False
    ) -> None:
        super().__init__(parent, keeps_keys=keeps_keys or keeps_its_keys(kind))
        self.surely_placed &= keeps_its_keys(kind)
        self.kind = kind
        self.function = function

    def operation(self) -> Operation:
        function = self.function
        if function is json.loads:
            from aiordd.formats.json_lines import json_parser

            function = json_parser()
        return Operation(self.kind, function, self.ledger.origin, may_edit(self.function))

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        records: list[Any] = []
        async with aclosing(feed(self, split, task, Sink("records", records))) as slices:
            async for _ in slices:
                batch = records.copy()
                records.clear()
                yield batch


def keeps_its_keys(kind: StepKind) -> bool:
    return kind in ("filter", "map_values", "flat_map_values")


async def feed(
    node: Node[Any], split: Partition, task: TaskContext, sink: Sink
) -> AsyncGenerator[None, None]:
    """Pours a partition of `node` into `sink`, and yields after each time slice."""
    operations: list[Operation] = []
    nested = 0
    # In the service, a Step stands for work that a worker does.
    while task.in_worker and isinstance(node, Step) and len(operations) < _MAX_FUSED and nested < _MAX_NESTED:
        operations.insert(0, node.operation())
        nested += node.kind.startswith("flat_map")
        node = node.parent
    loop = FusedLoop(operations, sink, task, split.index)
    # A reader that may want only a few records gets them before much more is computed.
    lead = 1 if sink.kind == "records" else 0
    async with aclosing(task.open(node, split, takes_columns=True)) as batches:
        async for batch in batches:
            while batch:
                part, batch = _cut(batch, lead) if 0 < lead < len(batch) else (batch, ())
                lead = lead * 8 if lead < 512 else 0
                for _ in loop.slices(part):
                    yield
                    await task.pause()
                if sink.limit and len(sink.state) >= sink.limit:
                    loop.finish()
                    return
            del part  # So that the next batch is made in the same memory, which is still in the cache.
    loop.finish()


def _cut(batch: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    if type(batch) is SharedRows:
        return SharedRows(batch[:count]), SharedRows(batch[count:])
    return batch[:count], batch[count:]
