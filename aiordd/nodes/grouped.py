"""Brings one or more parents together by key: as groups, which set operations build on, or joined."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import OneToOneDependency, Serializer, ShuffleDependency
from aiordd.core.node import Node, Partition, RunJob, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.map_side import pieces_of_pairs, promise_of
from aiordd.nodes.segments import choose_segments
from aiordd.shuffle.aggregating import aggregate
from aiordd.shuffle.joining import Join
from aiordd.shuffle.pieces import Piece, read_pieces
from aiordd.shuffle.tables import GroupTable

Pieces = AsyncGenerator[Piece, None]


class Grouped(Node[tuple[Any, Any]]):
    """A key's values as a list, or with several parents a tuple of lists."""

    prepares_partitions = False
    surely_placed = True

    def __init__(
        self, parents: Sequence[Node[Any]], partitioner: Partitioner, serializer: Serializer | None = None
    ) -> None:
        self.partitioner = partitioner
        self.count = partitioner.num_partitions
        self.promises = list(map(promise_of, parents))
        self.dependencies = [
            OneToOneDependency(parent)
            if parent.partitioner == partitioner
            else ShuffleDependency(parent, partitioner, serializer=serializer)
            for parent in parents
        ]

    async def prepare(self, run_job: RunJob) -> None:
        await choose_segments(self.dependencies, run_job, groups=True)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    def _side(self, side: int, split: Partition, segment: int, task: TaskContext) -> Pieces:
        link = self.dependencies[side]
        if isinstance(link, ShuffleDependency):
            return read_pieces(link, segment, task)
        return pieces_of_pairs(link.parent, split, task, promise=self.promises[side])

    async def _segment(self, split: Partition, segment: int, task: TaskContext) -> Batches[tuple[Any, Any]]:
        sides = len(self.dependencies)

        async def in_turn() -> Pieces:
            for side in range(sides):
                async with aclosing(self._side(side, split, segment, task)) as pieces:
                    async for piece in pieces:
                        yield piece._replace(side=side)

        async with (
            aclosing(in_turn()) as pieces,
            aclosing(aggregate(pieces, lambda: GroupTable(sides), task)) as batches,
        ):
            async for batch in batches:
                yield batch

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        link = self.dependencies[0]
        for segment in link.segments(split.index) if isinstance(link, ShuffleDependency) else [split.index]:
            async with aclosing(self._segment(split, segment, task)) as batches:
                async for batch in batches:
                    yield batch


class Joined(Grouped):
    """A row for each left and right value of a key, without grouping the left ones."""

    def __init__(
        self,
        parents: Sequence[Node[Any]],
        partitioner: Partitioner,
        serializer: Serializer | None,
        join: Join,
    ) -> None:
        super().__init__(parents, partitioner, serializer)
        self.join = join

    async def _segment(self, split: Partition, segment: int, task: TaskContext) -> Batches[tuple[Any, Any]]:
        async with (
            aclosing(self._side(0, split, segment, task)) as left,
            aclosing(self._side(1, split, segment, task)) as right,
            aclosing(self.join.rows(left, right, task)) as batches,
        ):
            async for batch in batches:
                yield batch
