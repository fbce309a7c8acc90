"""Nodes that boil each partition down to a little, for an action to finish in the driver."""

import copy
import heapq
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from aiordd.compiler.fused_loop import NOTHING, Sink
from aiordd.core.batches.arrays import NeedsRowsError, pa, take
from aiordd.core.batches.batch import Batch
from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import Aggregator, StartingFrom
from aiordd.core.keys import dict_keys
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import ordering_keys, refuse_nan
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext, current_updates
from aiordd.nodes.narrow.steps import feed
from aiordd.nodes.unary import Unary, beside
from aiordd.nodes.wide.map_side import combined_pairs, feed_totals
from aiordd.shuffle.columns.combining import Folder, merges_columns
from aiordd.shuffle.columns.keys import best_rows, uniform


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
        self.totals: Aggregator = Aggregator(
            StartingFrom(zero[0], function) if zero else None, function, function
        )

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool | str:
        return any(inputs) and merges_columns(self.totals)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        total = list(copy.deepcopy(self.zero)) or [NOTHING]

        def carry_on(pairs: list[tuple[None, Any]]) -> None:
            total[0] = pairs[0][1]

        folder = Folder(self.totals, task, sys.maxsize, carry_on)
        async with aclosing(
            feed_totals(self.parent, split, task, Sink("reduce", total, [self.function], columns=folder))
        ) as slices:
            async for _ in slices:
                pass
        await folder.flush()
        if total[0] is not NOTHING:
            yield total


class Best(Unary[Any]):
    """The `count` largest or smallest records of each partition, best first; of equals, the earliest.

    `key`, if given, takes the first of a pair.
    """

    def __init__(self, parent: Node[Any], count: int, key: Callable[[Any], Any] | None, largest: bool):
        super().__init__(parent)
        self.count, self.key, self.largest = count, key, largest

    def _candidates(self, batch: Sequence[Any], task: TaskContext) -> Iterable[Sequence[Any]]:
        if isinstance(batch, Vector) and task.optimize:
            with suppress(NeedsRowsError, pa.ArrowException):
                rows = uniform(batch.array)
                keys = rows if self.key is None else rows.field(0)
                batch = Vector(take(rows, best_rows(keys, self.count, self.largest)))
        return batch.as_lists(task.clock) if isinstance(batch, Batch) else [batch]

    def _best(self, records: list[Any]) -> list[Any]:
        with ordering_keys():
            return (heapq.nlargest if self.largest else heapq.nsmallest)(self.count, records, key=self.key)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        kept: list[Any] = []
        async with aclosing(task.open(self.parent, split, any_form=True)) as batches:
            async for found in batches:
                for batch in self._candidates(found, task):
                    refuse_nan(batch if self.key is None else list(map(self.key, batch)))
                    kept += batch
                    if len(kept) > 8 * self.count:
                        with task.user_code:
                            kept = self._best(kept)
                    await task.pause()
        with task.user_code:
            kept = self._best(kept)
        yield kept


class Combined(Unary[tuple[Any, Any]]):
    """Pairs combined within each partition."""

    fuses = True

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent)
        self.totals: Aggregator = aggregator

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool | str:
        return any(inputs) and merges_columns(self.totals)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        async with aclosing(combined_pairs(self.parent, self.totals, split, task)) as incoming:
            async for pairs in incoming:
                if isinstance(pairs, Pairs):
                    dict_keys(pairs.keys)
                yield pairs
