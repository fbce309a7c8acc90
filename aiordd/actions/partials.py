"""Nodes that boil each partition down to a little, for an action to finish in the driver."""

import copy
import heapq
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from aiordd.compiler.fused_loop import NOTHING, Sink
from aiordd.core.batches.streams import Batches
from aiordd.core.dependency import Aggregator
from aiordd.core.keys import dict_keys
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import ordering_keys, refuse_nan
from aiordd.core.task import TaskContext, current_updates
from aiordd.nodes.narrow.steps import feed
from aiordd.nodes.unary import Unary, beside
from aiordd.nodes.wide.map_side import combined_pairs


class Head(Unary[Any]):
    fuses = True

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent, on=beside(parent))
        self.count = count

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        if (updates := current_updates.get()) is not None:
            updates.stops_early = True
        sink = Sink("take", [], limit=self.count)
        async with aclosing(feed(self.parent, split, task, sink)) as slices:
            async for _ in slices:
                pass
        yield sink.state


class Folded(Unary[Any]):
    """One value for each partition; or with no `zero`, for each that has records."""

    fuses = True

    def __init__(self, parent: Node[Any], function: Callable[[Any, Any], Any], *zero: Any) -> None:
        super().__init__(parent)
        self.function = function
        self.zero = copy.deepcopy(zero)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        total = list(copy.deepcopy(self.zero)) or [NOTHING]
        async with aclosing(feed(self.parent, split, task, Sink("reduce", total, [self.function]))) as slices:
            async for _ in slices:
                pass
        if total[0] is not NOTHING:
            yield total


class Best(Unary[Any]):
    """The `count` largest or smallest records of each partition, best first; of equals, the earliest."""

    def __init__(self, parent: Node[Any], count: int, key: Callable[[Any], Any] | None, largest: bool):
        super().__init__(parent)
        self.count, self.key, self.largest = count, key, largest

    def _best(self, records: list[Any]) -> list[Any]:
        with ordering_keys():
            return (heapq.nlargest if self.largest else heapq.nsmallest)(self.count, records, key=self.key)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        kept: list[Any] = []
        async with self.read(split, task) as batches:
            async for batch in batches:
                refuse_nan(batch if self.key is None else list(map(self.key, batch)))
                kept += batch
                if len(kept) > 8 * self.count:
                    with task.user_code:
                        kept = self._best(kept)
        with task.user_code:
            kept = self._best(kept)
        yield kept


class Combined(Unary[tuple[Any, Any]]):
    """Pairs combined within each partition."""

    fuses = True

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent)
        self.aggregator = aggregator

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        async with aclosing(combined_pairs(self.parent, self.aggregator, split, task)) as incoming:
            async for pairs in incoming:
                dict_keys(pairs.keys)
                yield pairs
