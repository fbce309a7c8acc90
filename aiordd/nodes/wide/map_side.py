"""A partition's pairs on their way into a shuffle: as they are, or combined."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiordd.compiler.fused_loop import Sink
from aiordd.core.batches.arrays import NeedsRowsError
from aiordd.core.batches.conversion import from_python
from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import traits
from aiordd.core.dependency import Aggregator
from aiordd.core.errors import OrderMattersError
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.steps import Passing, feed, records_of
from aiordd.shuffle.columns.combining import Combiner
from aiordd.shuffle.columns.gathering import column_room
from aiordd.shuffle.columns.keys import pairs_in
from aiordd.shuffle.partitioning import SkipAggregationProbe
from aiordd.shuffle.tables import columns_of, value_sink
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

_ENTRY_BYTES = 160
# Enough that a column is seldom all None, which would make it another type.
_ROWS_AT_ONCE = 4096


def promise_of(node: Node[Any]) -> Partitioner | None:
    """The partitioner that `node` claims, if that needs checking."""
    return None if traits(node).surely_placed else node.partitioner


async def pairs_of(
    node: Node[Any], split: Partition, task: TaskContext, promise: Partitioner | None = None
) -> AsyncGenerator[Pairs | Vector, None]:
    rows: list[Any] = []
    vectors = Passing(pairs_in)
    sink = Sink("flat_pairs", rows, columns=vectors if promise is None else None)
    async with aclosing(feed(node, split, task, sink)) as slices:
        async for _ in slices:
            if vectors:
                yield vectors.pop()
            if rows:
                pairs = Pairs.of_flat(rows)
                rows.clear()
                if promise is not None and set(promise.get_partitions(pairs.keys)) != {split.index}:
                    raise ValueError(
                        "a key is not in the partition that its RDD's partitioner gives it. A step that "
                        "changes keys must not have preserves_partitioning=True, nor a node a partitioner."
                    )
                yield pairs


def feed_totals(
    node: Node[Any], split: Partition, task: TaskContext, sink: Sink
) -> AsyncGenerator[None, None]:
    """`feed`, for a sink whose `columns` are a `Combiner`."""
    assert isinstance(sink.columns, Combiner)
    return (
        _feed_in_any_order(node, split, task, sink.columns)
        if task.unplaced
        else feed(node, split, task, sink)
    )


async def _feed_in_any_order(
    node: Node[Any], split: Partition, task: TaskContext, combiner: Combiner
) -> AsyncGenerator[None, None]:
    """Arrays have one type each, which shows that no order of the rows gives another total."""
    combiner.in_any_order = True
    rows: list[Any] = []
    try:
        async with aclosing(records_of(node, split, task)) as batches:
            async for batch in batches:
                if isinstance(batch, Vector):
                    await combiner.take(batch.array)
                else:
                    rows += batch
                if len(rows) >= _ROWS_AT_ONCE:
                    await combiner.take(from_python(rows))
                    rows.clear()
                yield
        if rows:
            await combiner.take(from_python(rows))
    except NeedsRowsError:
        raise OrderMattersError from None


async def combined_pairs(
    node: Node[Any],
    aggregator: Aggregator,
    split: Partition,
    task: TaskContext,
    probe: SkipAggregationProbe | None = None,
) -> AsyncGenerator[Pairs | Vector, None]:
    """Combines as much as fits in memory at a time, so a key may come more than once."""
    table: dict[Any, Any] = {}
    sink, entries = value_sink(aggregator, table), 0
    may_skip = probe is not None and probe.may_skip
    sink.columns = combiner = Combiner(aggregator, task, column_room(task), table.update, may_skip)
    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        async with aclosing(feed_totals(node, split, task, sink)) as slices:
            async for _ in slices:
                for vector in combiner.results():
                    probe = None  # Or later pairs could overtake these.
                    yield vector
                if probe is not None:
                    sink.detour = probe.detour(table)
                    await probe.partitioner.catch_up()
                grown, entries = len(table) - entries, len(table)
                if table and (sink.detour or reservation.must_spill(grown * _ENTRY_BYTES)):
                    for keys, values in columns_of(table):
                        yield Pairs(keys, values, 0)
                    table.clear()
                    entries = 0
                    reservation.spilled()
        await combiner.finish()
        for vector in combiner.results():
            yield vector
        for keys, values in columns_of(table):
            yield Pairs(keys, values, 0)


def outgoing_pairs(
    node: Node[Any], aggregator: Aggregator | None, split: Partition, task: TaskContext
) -> AsyncGenerator[Pairs | Vector, None]:
    if aggregator is None:
        return pairs_of(node, split, task)
    return combined_pairs(node, aggregator, split, task)
