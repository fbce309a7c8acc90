"""Groups one or more parents by key. Joins and set operations are steps over this."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import OneToOneDependency, Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition, RunJob, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.bounds import find_bounds, sampled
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
        for link in self.dependencies:
            if isinstance(link, ShuffleDependency):
                await find_bounds(link, run_job)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    async def _pieces(self, split: Partition, task: TaskContext) -> AsyncGenerator[Piece, None]:
        for side, link in enumerate(self.dependencies):
            async with aclosing(
                read_pieces(link, split.index, task, side)
                if isinstance(link, ShuffleDependency)
                else pieces_of_pairs(link.parent, split, task, side)
            ) as pieces:
                async for piece in pieces:
                    yield piece

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        return aggregate(
            task.own(self._pieces(split, task)), lambda: GroupTable(len(self.dependencies)), task
        )
