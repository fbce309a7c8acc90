"""Keeps a shuffle's input as frames, where it cannot be sent to its segments straight away."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from aiordd.core.batches.arrays import np, take
from aiordd.core.batches.pairs import Pairs, as_pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import Serializer, ShuffleDependency
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.sampling import generator
from aiordd.nodes.unary import Unary
from aiordd.nodes.wide.map_side import outgoing_pairs
from aiordd.shuffle.encoding import decoded, encoder
from aiordd.storage.codec import Framer
from aiordd.storage.workspace import PACKED, Workspace


class Sample(NamedTuple):
    keys: list[Any]
    # How many records each key stands for.
    weight: float


class _Sampler:
    """Keeps between `size` and twice as many keys, spread over all that it has seen."""

    def __init__(self, size: int, index: int) -> None:
        # Random gaps, since the data may repeat with the period of any fixed one.
        self._gap = generator(0, index).randrange
        self._size = size
        self._position, self._stride = 0, 1
        self.keys: list[Any] = []
        self.seen = 0

    def add(self, pairs: Pairs | Vector) -> None:
        rows: list[int] = []
        while self._position < self.seen + len(pairs):
            rows.append(self._position - self.seen)
            if len(self.keys) + len(rows) >= 2 * self._size:
                self.keys, rows, self._stride = (
                    self.keys[::2],
                    rows[len(self.keys) % 2 :: 2],
                    2 * self._stride,
                )
            self._position += self._gap(1, 2 * self._stride)
        if isinstance(pairs, Pairs):
            self.keys += map(pairs.keys.__getitem__, rows)
        elif rows:
            self.keys += Vector(take(pairs.array.field(0), np.array(rows)))
        self.seen += len(pairs)


class Packed(Unary[Any]):
    """Its records are frames of pairs. With `samples`, the last is a `Sample`."""

    fuses = True

    def __init__(self, shuffle: ShuffleDependency, samples: int = 0) -> None:
        super().__init__(shuffle.parent)
        self.aggregator = shuffle.map_side_aggregator
        self.serializer = shuffle.serializer
        self.samples = samples
        self.node_state.level = "disk"

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        framer = Framer(encoder(self.serializer), cuts=Workspace.of(task).earlier_cuts.get(PACKED, ()))
        cuts = Workspace.of(task).cuts[PACKED]
        sampler = _Sampler(self.samples, split.index) if self.samples else None

        async def rows() -> Batches[Any]:
            async with aclosing(outgoing_pairs(self.parent, self.aggregator, split, task)) as incoming:
                async for pairs in incoming:
                    if sampler:
                        sampler.add(pairs)
                    if isinstance(pairs, Vector) and self.serializer is None:
                        yield pairs
                    else:
                        for some in as_pairs(pairs):
                            yield some.flat()

        async with aclosing(framer.all_frames(rows(), 2, cuts.append)) as frames:
            async for frame, pairs_in_it in frames:
                task.metrics.records_written += pairs_in_it - 1  # The block's writer counts the frame.
                yield [frame]
        if sampler and sampler.keys:
            task.metrics.records_written -= 1
            yield [Sample(sampler.keys, sampler.seen / len(sampler.keys))]


async def unpacked(
    node: Node[Any], serializer: Serializer | None, split: Partition, task: TaskContext
) -> AsyncGenerator[Pairs | Vector, None]:
    """The pairs in `node`, which gives the records of a `Packed`."""
    async with aclosing(node.batches(split, task)) as batches:
        async for batch in batches:
            task.metrics.records_read -= len(batch)  # The block's reader has counted the frames.
            for frame in batch:
                if not isinstance(frame, Sample):
                    for pairs in decoded([frame], serializer):
                        task.metrics.records_read += len(pairs)
                        yield pairs
