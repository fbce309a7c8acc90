"""Nodes that read one shuffle."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import cycle, islice
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import Aggregator, KeyOrdering, Serializer, ShuffleDependency
from aiordd.core.node import Node
from aiordd.core.node_state import Partition, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.sampling import generator
from aiordd.nodes.unary import Unary
from aiordd.nodes.wide.map_side import pairs_of, promise_of
from aiordd.shuffle.aggregate import aggregate
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.tables import VALUES, CombineTable


class Shuffled(BuiltinNode[tuple[Any, Any]]):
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
        self.takes_segments = combines or ordering is not None

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        return task.read_shuffle(self.shuffle, split.index)


class CombinedInPlace(Unary[tuple[Any, Any]]):
    """Combines a parent whose keys are already where they belong."""

    fuses = True

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent, keeps_keys=True)
        self.aggregator = aggregator
        self.promise, self.surely_placed = promise_of(parent), True

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        incoming = task.own(pairs_of(self.parent, split, task, VALUES, self.promise))
        return aggregate(incoming, lambda: CombineTable(self.aggregator, task, split.index), task)


class _AsKeyed(Partitioner):
    def get_partitions(self, keys: Sequence[Any]) -> Sequence[int]:
        return keys


class _RoundRobin(Unary[tuple[int, Any]]):
    """Keys records by partition in turn, from a start that depends only on where they come from."""

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent)
        self.count = count

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[int, Any]]:
        targets = islice(cycle(range(self.count)), generator(0, split.index).randrange(self.count), None)
        async with self.read(split, task) as batches:
            async for batch in batches:
                yield list(zip(islice(targets, len(batch)), batch, strict=True))


class Repartitioned(BuiltinNode[Any]):
    def __init__(self, parent: Node[Any], count: int) -> None:
        self.shuffle = ShuffleDependency(_RoundRobin(parent, count), _AsKeyed(count))
        self.dependencies = [self.shuffle]

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(read_pairs(self.shuffle, split.index, task)) as incoming:
            async for pairs in incoming:
                yield pairs.values
