"""The two ends of a shuffle."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import cycle, islice
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import Aggregator, KeyOrdering, Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition, RunJob, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.fusion.loop import Sink
from aiordd.nodes.bounds import sampled
from aiordd.nodes.sampling import generator
from aiordd.nodes.segments import choose_segments
from aiordd.nodes.steps import feed
from aiordd.nodes.unary import Unary
from aiordd.shuffle.aggregating import aggregate
from aiordd.shuffle.pieces import Piece, encoder, read_pieces
from aiordd.shuffle.scatter import Scatter
from aiordd.shuffle.tables import VALUES, CombineTable, columns_of, value_sink
from aiordd.storage.blocks import Output
from aiordd.storage.memory import Holding

_ENTRY_BYTES = 160


async def pieces_of_pairs(
    node: Node[Any], split: Partition, task: TaskContext, side: int = 0
) -> AsyncGenerator[Piece, None]:
    rows: list[Any] = []
    async with aclosing(feed(node, split, task, Sink("rows", rows))) as slices:
        async for _ in slices:
            if rows:
                piece = Piece.of_rows(rows, side=side)
                rows.clear()
                yield piece


async def combined_pieces(
    node: Node[Any], aggregator: Aggregator, split: Partition, task: TaskContext
) -> AsyncGenerator[Piece, None]:
    """Combines as much as fits in memory at a time, so a key may come more than once."""
    table: dict[Any, Any] = {}
    entries = 0
    with Holding(task.workspace.budget) as holding:
        async with aclosing(feed(node, split, task, value_sink(aggregator, table))) as slices:
            async for _ in slices:
                grown, entries = len(table) - entries, len(table)
                if holding.must_spill(grown * _ENTRY_BYTES):
                    for keys, values in columns_of(table):
                        yield Piece(keys, values, 0)
                    table.clear()
                    entries = 0
                    holding.spilled()
        for keys, values in columns_of(table):
            yield Piece(keys, values, 0)


class ShuffleWriter(Unary[Output]):
    """The map side. Its one record is the block that it wrote."""

    def __init__(self, dependency: ShuffleDependency) -> None:
        super().__init__(dependency.parent)
        self.target = dependency.segmenter
        self.aggregator = dependency.aggregator if dependency.map_side_combine else None
        self.serializer = dependency.serializer

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Output]:
        count = self.target.num_partitions
        with task.workspace.create_output(count) as block:

            def write(segment: int, frame: bytes, records: int) -> None:
                block.write(segment, frame)
                task.metrics.records_written += records
                task.metrics.bytes_written += len(frame)

            scatter = Scatter(count, 2, write, task, encoder(self.serializer))
            async with aclosing(
                pieces_of_pairs(self.parent, split, task)
                if self.aggregator is None
                else combined_pieces(self.parent, self.aggregator, split, task)
            ) as pieces:
                async for piece in pieces:
                    with task.user_code:
                        targets = self.target.get_partitions(piece.keys)
                    await scatter.add(targets, piece.keys, piece.values)
                    await task.pause()
            await scatter.flush()
            output = block.finish()
        yield [output]


class Shuffled(Node[tuple[Any, Any]]):
    prepares_partitions = False

    def __init__(
        self,
        parent: Node[Any],
        partitioner: Partitioner,
        aggregator: Aggregator | None = None,
        ordering: KeyOrdering | None = None,
        serializer: Serializer | None = None,
    ) -> None:
        combines = aggregator is not None
        source = sampled(parent, partitioner)
        self.shuffle = ShuffleDependency(source, partitioner, aggregator, combines, ordering, serializer)
        self.dependencies = [self.shuffle]
        self.partitioner = partitioner

    async def prepare(self, run_job: RunJob) -> None:
        await choose_segments([self.shuffle], run_job)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        return self.shuffle.batches(split, task)


class CombinedInPlace(Unary[tuple[Any, Any]]):
    """Combines a parent whose keys are already where they belong."""

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent, keeps_keys=True)
        self.aggregator = aggregator

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        pieces = task.own(pieces_of_pairs(self.parent, split, task, VALUES))
        return aggregate(pieces, lambda: CombineTable(self.aggregator, task, split.index), task)


class _AsKeyed(Partitioner):
    def get_partitions(self, keys: Sequence[Any]) -> Sequence[int]:
        return keys


class _Dealt(Unary[tuple[int, Any]]):
    """Keys records by partition in turn, from a start that depends only on where they come from."""

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent)
        self.count = count

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[int, Any]]:
        targets = islice(cycle(range(self.count)), generator(0, split.index).randrange(self.count), None)
        async with self.read(split, task) as batches:
            async for batch in batches:
                yield list(zip(islice(targets, len(batch)), batch, strict=True))


class Repartitioned(Node[Any]):
    def __init__(self, parent: Node[Any], count: int) -> None:
        self.shuffle = ShuffleDependency(_Dealt(parent, count), _AsKeyed(count))
        self.dependencies = [self.shuffle]

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(read_pieces(self.shuffle, split.index, task)) as pieces:
            async for piece in pieces:
                yield piece.values
