"""A partition's pairs on their way into a shuffle: as they are, or combined."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiordd.compiler.fused_loop import Sink
from aiordd.core.batches.pairs import Pairs
from aiordd.core.builtin_node import traits
from aiordd.core.dependency import Aggregator
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.steps import feed
from aiordd.shuffle.partitioning import SkipAggregationProbe
from aiordd.shuffle.tables import columns_of, value_sink
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

_ENTRY_BYTES = 160


def promise_of(node: Node[Any]) -> Partitioner | None:
    """The partitioner that `node` claims, if that needs checking."""
    return None if traits(node).surely_placed else node.partitioner


async def pairs_of(
    node: Node[Any], split: Partition, task: TaskContext, side: int = 0, promise: Partitioner | None = None
) -> AsyncGenerator[Pairs, None]:
    rows: list[Any] = []
    async with aclosing(feed(node, split, task, Sink("flat_pairs", rows))) as slices:
        async for _ in slices:
            if rows:
                pairs = Pairs.of_flat(rows, side=side)
                rows.clear()
                if promise is not None and set(promise.get_partitions(pairs.keys)) != {split.index}:
                    raise ValueError(
                        "a key is not in the partition that its RDD's partitioner gives it. A step that "
                        "changes keys must not have preserves_partitioning=True, nor a node a partitioner."
                    )
                yield pairs


async def combined_pairs(
    node: Node[Any],
    aggregator: Aggregator,
    split: Partition,
    task: TaskContext,
    probe: SkipAggregationProbe | None = None,
) -> AsyncGenerator[Pairs, None]:
    """Combines as much as fits in memory at a time, so a key may come more than once."""
    table: dict[Any, Any] = {}
    sink, entries = value_sink(aggregator, table), 0
    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        async with aclosing(feed(node, split, task, sink)) as slices:
            async for _ in slices:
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
        for keys, values in columns_of(table):
            yield Pairs(keys, values, 0)


def outgoing_pairs(
    node: Node[Any], aggregator: Aggregator | None, split: Partition, task: TaskContext
) -> AsyncGenerator[Pairs, None]:
    if aggregator is None:
        return pairs_of(node, split, task)
    return combined_pairs(node, aggregator, split, task)
