"""Brings one or more parents together by key: as groups, which set operations build on, or joined."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.node import Dependency
from aiordd.core.node_state import Partition, numbered
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.wide.map_side import pairs_of, promise_of
from aiordd.shuffle.aggregate import aggregate
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.join import Join
from aiordd.shuffle.tables import GroupTable
from aiordd.storage.workspace import Workspace

PairBatches = AsyncGenerator[Pairs, None]


class Grouped(BuiltinNode[tuple[Any, Any]]):
    """A key's values as a list, or with several parents a tuple of lists."""

    surely_placed = takes_segments = fuses = True

    def __init__(self, links: Sequence[Dependency], partitioner: Partitioner) -> None:
        self.partitioner = partitioner
        self.count = partitioner.num_partitions
        self.dependencies = links
        self.promises = [promise_of(link.parent) for link in links]

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    def _side(self, side: int, split: Partition, segment: int, task: TaskContext) -> PairBatches:
        link = self.dependencies[side]
        if isinstance(link, ShuffleDependency):
            return read_pairs(link, segment, task)
        return pairs_of(link.parent, split, task, promise=self.promises[side])

    def _segment(self, sides: list[PairBatches], task: TaskContext) -> Batches[tuple[Any, Any]]:
        async def in_turn() -> PairBatches:
            for side, incoming in enumerate(sides):
                async for pairs in incoming:
                    yield replace(pairs, side=side)

        return aggregate(task.own(in_turn()), partial(GroupTable, len(sides)), task)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        link = self.dependencies[0]
        segments = Workspace.of(task).segments
        for segment in (
            segments[link.id, split.index] if isinstance(link, ShuffleDependency) else [split.index]
        ):
            sides = [
                task.own(self._side(side, split, segment, task)) for side in range(len(self.dependencies))
            ]
            async with aclosing(self._segment(sides, task)) as batches:
                async for batch in batches:
                    yield batch


class Joined(Grouped):
    """A row for each left and right value of a key, without grouping the left ones."""

    def __init__(self, links: Sequence[Dependency], partitioner: Partitioner, join: Join) -> None:
        super().__init__(links, partitioner)
        self.join = join

    def _segment(self, sides: list[PairBatches], task: TaskContext) -> Batches[tuple[Any, Any]]:
        return self.join.rows(sides[0], sides[1], task)
