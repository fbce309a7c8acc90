"""Groups one or more parents by key. Joins and set operations are steps over this."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import OneToOneDependency, Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition, RunJob, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.bounds import sampled
from aiordd.nodes.segments import choose_segments
from aiordd.nodes.shuffled import pieces_of_pairs
from aiordd.shuffle.aggregating import aggregate
from aiordd.shuffle.pieces import Piece, read_pieces
from aiordd.shuffle.tables import GroupTable


class Grouped(Node[tuple[Any, Any]]):
    """A key's values as a list, or with several parents a tuple of lists."""

    prepares_partitions = False

    def __init__(
        self, parents: Sequence[Node[Any]], partitioner: Partitioner, serializer: Serializer | None = None
    ) -> None:
        self.partitioner = partitioner
        self.count = partitioner.num_partitions
        self.dependencies = [
            OneToOneDependency(parent)
            if parent.partitioner == partitioner
            else ShuffleDependency(sampled(parent, partitioner), partitioner, serializer=serializer)
            for parent in parents
        ]

    async def prepare(self, run_job: RunJob) -> None:
        await choose_segments(self.dependencies, run_job, groups=True)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    async def _pieces(self, split: Partition, segment: int, task: TaskContext) -> AsyncGenerator[Piece, None]:
        for side, link in enumerate(self.dependencies):
            async with aclosing(
                read_pieces(link, segment, task, side)
                if isinstance(link, ShuffleDependency)
                else pieces_of_pairs(link.parent, split, task, side)
            ) as pieces:
                async for piece in pieces:
                    yield piece

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        link, sides = self.dependencies[0], len(self.dependencies)
        for segment in link.segments(split.index) if isinstance(link, ShuffleDependency) else [split.index]:
            async with (
                aclosing(self._pieces(split, segment, task)) as pieces,
                aclosing(aggregate(pieces, lambda: GroupTable(sides), task)) as batches,
            ):
                async for batch in batches:
                    yield batch
