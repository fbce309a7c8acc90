"""Keeps a shuffle's input as frames, where it cannot be dealt to its segments straight away."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from aiordd.core.batches import Batches
from aiordd.core.dependency import Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.map_side import outgoing_pieces
from aiordd.nodes.sampling import generator
from aiordd.nodes.unary import Unary
from aiordd.shuffle.pieces import Piece, decoded, encoder
from aiordd.storage.codec import Framer
from aiordd.storage.workspace import PACKED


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

    def add(self, piece: Piece) -> None:
        while self._position < self.seen + len(piece.keys):
            self.keys.append(piece.keys[self._position - self.seen])
            if len(self.keys) >= 2 * self._size:
                self.keys, self._stride = self.keys[::2], 2 * self._stride
            self._position += self._gap(1, 2 * self._stride)
        self.seen += len(piece.keys)


class Packed(Unary[Any]):
    """Its records are frames of pairs. With `samples`, the last is a `Sample`."""

    def __init__(self, shuffle: ShuffleDependency, samples: int = 0) -> None:
        super().__init__(shuffle.parent)
        self.aggregator = shuffle.map_side_aggregator
        self.serializer = shuffle.serializer
        self.samples = samples
        self.ledger.level = "disk"

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        framer = Framer(encoder(self.serializer), cuts=task.workspace.earlier_cuts.get(PACKED, ()))
        sampler = _Sampler(self.samples, split.index) if self.samples else None

        async def rows() -> Batches[Any]:
            async with aclosing(outgoing_pieces(self.parent, self.aggregator, split, task)) as pieces:
                async for piece in pieces:
                    if sampler:
                        sampler.add(piece)
                    yield piece.rows()

        async with aclosing(framer.all_frames(rows(), 2)) as frames:
            async for frame, count in frames:
                task.workspace.cuts[PACKED].append(count)
                yield [frame]
        if sampler and sampler.keys:
            yield [Sample(sampler.keys, sampler.seen / len(sampler.keys))]


async def unpacked(
    node: Node[Any], serializer: Serializer | None, split: Partition, task: TaskContext
) -> AsyncGenerator[Piece, None]:
    """The pairs in `node`, which gives the records of a `Packed`."""
    async with aclosing(node.batches(split, task)) as batches:
        async for batch in batches:
            for frame in batch:
                if not isinstance(frame, Sample):
                    yield decoded([frame], serializer)
