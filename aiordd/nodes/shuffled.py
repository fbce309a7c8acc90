"""Nodes that read one shuffle."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import cycle, islice
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import Aggregator, KeyOrdering, Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition, RunJob, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.map_side import pieces_of_pairs, promise_of
from aiordd.nodes.sampling import generator
from aiordd.nodes.segments import choose_segments
from aiordd.nodes.unary import Unary
from aiordd.shuffle.aggregating import aggregate
from aiordd.shuffle.pieces import read_pieces
from aiordd.shuffle.tables import VALUES, CombineTable


class Shuffled(Node[tuple[Any, Any]]):
    prepares_partitions = False
    surely_placed = True

    def __init__(
        self,
        parent: Node[Any],
        partitioner: Partitioner,
        aggregator: Aggregator | None = None,
        ordering: KeyOrdering | None = None,
        serializer: Serializer | None = None,
    ) -> None:
        combines = aggregator is not None
        self.shuffle = ShuffleDependency(parent, partitioner, aggregator, combines, ordering, serializer)
        self.dependencies = [self.shuffle]
        self.partitioner = partitioner

    async def prepare(self, run_job: RunJob) -> None:
        await choose_segments([self.shuffle], run_job)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        return task.read_shuffle(self.shuffle, split.index)


class CombinedInPlace(Unary[tuple[Any, Any]]):
    """Combines a parent whose keys are already where they belong."""

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent, keeps_keys=True)
        self.aggregator = aggregator
        self.promise, self.surely_placed = promise_of(parent), True

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        pieces = task.own(pieces_of_pairs(self.parent, split, task, VALUES, self.promise))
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
