"""Nodes that read one shuffle."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import repeat
from operator import mod
from typing import Any

from aiordd.core.batches.arrays import from_numpy, np, tuple_of
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import Aggregator, KeyOrdering, Serializer, ShuffleDependency
from aiordd.core.node import Node
from aiordd.core.node_state import Partition, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.sampling import generator
from aiordd.nodes.unary import Unary
from aiordd.nodes.wide.map_side import pairs_of, promise_of
from aiordd.shuffle.columns.combining import merges_columns
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.reader import combine
from aiordd.shuffle.tables import VALUES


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

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool | str:
        shuffle = self.shuffle
        if any(inputs) and (shuffle.serializer or (shuffle.key_ordering and shuffle.key_ordering.key)):
            return "Python: it has a serializer or a keyfunc"
        return any(inputs) and (shuffle.aggregator is None or merges_columns(shuffle.aggregator))

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        return task.read_shuffle(self.shuffle, split.index)


class CombinedInPlace(Unary[tuple[Any, Any]]):
    """Combines a parent whose keys are already where they belong."""

    fuses = True

    def __init__(self, parent: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(parent, keeps_keys=True)
        self.aggregator = aggregator
        self.promise, self.surely_placed = promise_of(parent), True

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool | str:
        return any(inputs) and merges_columns(self.aggregator)

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        incoming = task.own(pairs_of(self.parent, split, task, self.promise))
        return combine(incoming, self.aggregator, VALUES, split.index, task)


class _AsKeyed(Partitioner):
    def get_partitions(self, keys: Sequence[Any]) -> Sequence[int]:
        return keys


class _RoundRobin(Unary[tuple[int, Any]]):
    """Keys records by partition in turn, from a start that depends only on where they come from."""

    passes_columns = True

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent)
        self.count = count

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[int, Any]]:
        turn = generator(0, split.index).randrange(self.count)
        async with self.read_with_vectors(split, task) as batches:
            async for batch in batches:
                start, turn = turn, turn + len(batch)
                if isinstance(batch, Vector):
                    yield Vector(tuple_of([from_numpy(np.arange(start, turn) % self.count), batch.array]))
                else:
                    yield list(zip(map(mod, range(start, turn), repeat(self.count)), batch, strict=True))


class Repartitioned(BuiltinNode[Any]):
    passes_columns = True

    def __init__(self, parent: Node[Any], count: int) -> None:
        self.shuffle = ShuffleDependency(_RoundRobin(parent, count), _AsKeyed(count))
        self.dependencies = [self.shuffle]

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.shuffle.partitioner.num_partitions)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(read_pairs(self.shuffle, split.index, task)) as incoming:
            async for batch in incoming:
                yield Vector(batch.array.field(1)) if isinstance(batch, Vector) else batch.values
