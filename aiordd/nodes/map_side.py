"""A partition's pairs on their way into a shuffle: as they are, or combined."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiordd.core.dependency import Aggregator
from aiordd.core.node import Node, Partition
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.fusion.loop import Sink
from aiordd.nodes.steps import feed
from aiordd.shuffle.dealing import Bypass
from aiordd.shuffle.pieces import Piece
from aiordd.shuffle.tables import columns_of, value_sink
from aiordd.storage.memory import Holding

_ENTRY_BYTES = 160


def promise_of(node: Node[Any]) -> Partitioner | None:
    """The partitioner that `node` claims, if that needs checking."""
    return None if node.surely_placed else node.partitioner


async def pieces_of_pairs(
    node: Node[Any], split: Partition, task: TaskContext, side: int = 0, promise: Partitioner | None = None
) -> AsyncGenerator[Piece, None]:
    rows: list[Any] = []
    async with aclosing(feed(node, split, task, Sink("rows", rows))) as slices:
        async for _ in slices:
            if rows:
                piece = Piece.of_rows(rows, side=side)
                rows.clear()
                if promise is not None and set(promise.get_partitions(piece.keys)) != {split.index}:
                    raise ValueError(
                        "a key is not in the partition that its RDD's partitioner gives it. A step that "
                        "changes keys must not have preserves_partitioning=True, nor a node a partitioner."
                    )
                yield piece


async def combined_pieces(
    node: Node[Any], aggregator: Aggregator, split: Partition, task: TaskContext, bypass: Bypass | None = None
) -> AsyncGenerator[Piece, None]:
    """Combines as much as fits in memory at a time, so a key may come more than once."""
    table: dict[Any, Any] = {}
    sink, entries = value_sink(aggregator, table), 0
    with Holding(task.workspace.budget) as holding:
        async with aclosing(feed(node, split, task, sink)) as slices:
            async for _ in slices:
                if bypass is not None:
                    sink.detour = bypass.detour(table)
                    await bypass.dealer.catch_up()
                grown, entries = len(table) - entries, len(table)
                if table and (sink.detour or holding.must_spill(grown * _ENTRY_BYTES)):
                    for keys, values in columns_of(table):
                        yield Piece(keys, values, 0)
                    table.clear()
                    entries = 0
                    holding.spilled()
        for keys, values in columns_of(table):
            yield Piece(keys, values, 0)


def outgoing_pieces(
    node: Node[Any], aggregator: Aggregator | None, split: Partition, task: TaskContext
) -> AsyncGenerator[Piece, None]:
    if aggregator is None:
        return pieces_of_pairs(node, split, task)
    return combined_pieces(node, aggregator, split, task)
