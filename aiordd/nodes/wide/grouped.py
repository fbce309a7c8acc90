"""Brings one or more parents together by key: as groups, which set operations build on, or joined."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import OneToOneDependency, ShuffleDependency
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Dependency
from aiordd.core.node_state import Partition, numbered
from aiordd.core.partitioner import HashPartitioner, Partitioner
from aiordd.core.scan import WORTH_COLUMNS, Scan
from aiordd.core.task import TaskContext
from aiordd.nodes.io.cache import Snapshot
from aiordd.nodes.narrow.union import regrouped
from aiordd.nodes.wide.map_side import pairs_of, promise_of
from aiordd.shuffle import reader
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.join import Join
from aiordd.storage.workspace import Workspace

PairBatches = AsyncGenerator[Pairs | Vector, None]

# In bytes of input.
_SMALL_SIDE, _LEAST_RATIO = 4 * 2**20, 8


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

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool:
        return any(inputs[:1])

    def _side(self, side: int, split: Partition, segment: int, task: TaskContext) -> PairBatches:
        link = self.dependencies[side]
        if isinstance(link, ShuffleDependency):
            return read_pairs(link, segment, task)
        return pairs_of(link.parent, split, task, promise=self.promises[side])

    def _segment(self, sides: list[PairBatches], task: TaskContext) -> Batches[tuple[Any, Any]]:
        return reader.group(sides, task)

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

    async def get_partitions(self) -> Sequence[Partition]:
        link, other = self.dependencies
        large, small = link.parent.node_state.size, other.parent.node_state.size
        is_plain = (
            isinstance(link, ShuffleDependency)
            and link.serializer is None
            and link.partitioner == HashPartitioner(self.count)
        )
        # Each partition reads all of the small side.
        pays = (
            0 < small <= _SMALL_SIDE
            and large >= WORTH_COLUMNS
            and small * max(self.count, _LEAST_RATIO) <= large
        )
        if is_plain and pays and not self.join.keeps_right:
            kept = Snapshot(other.parent)
            kept.node_state.level, kept.node_state.partitions = "disk", partitions_of(other.parent)
            sides = regrouped(link.parent, self.count, whole=False), regrouped(kept, self.count, whole=True)
            for node in (kept, *sides):
                node.node_state.origin = self.node_state.origin
            self.unshuffled = list(map(OneToOneDependency, sides))
        return numbered(self.count)

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        link = self.dependencies[0]
        if isinstance(link, ShuffleDependency) and (link.id, split.index) not in Workspace.of(task).segments:
            return self._segment([task.own(pairs_of(it.parent, split, task)) for it in self.unshuffled], task)
        return super().compute_batches(split, task)

    def _segment(self, sides: list[PairBatches], task: TaskContext) -> Batches[tuple[Any, Any]]:
        return reader.join(sides[0], sides[1], self.join, task)
