"""Nodes that pair the records of two parents: by position, or each with each."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import islice, product
from typing import Any

from aiordd.core.batches.sharing import SharedRows, any_mutable
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import NarrowDependency, OneToOneDependency
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node
from aiordd.core.node_state import Partition, numbered
from aiordd.core.task import TaskContext
from aiordd.storage.codec import Framer, decode
from aiordd.storage.workspace import Workspace


class Zip(BuiltinNode[tuple[Any, Any]]):
    def __init__(self, left: Node[Any], right: Node[Any]) -> None:
        self.left, self.right = left, right
        self.dependencies = [OneToOneDependency(left), OneToOneDependency(right)]

    async def get_partitions(self) -> Sequence[Partition]:
        left, right = len(await self.left.get_partitions()), len(await self.right.get_partitions())
        if left != right:
            raise ValueError(f"zip needs the same number of partitions on both sides, not {left} and {right}")
        return numbered(left)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        left: Sequence[Any] = ()
        right: Sequence[Any] = ()
        async with (
            aclosing(self.left.batches(split, task)) as lefts,
            aclosing(self.right.batches(split, task)) as rights,
        ):
            while True:
                left, right = left or await anext(lefts, []), right or await anext(rights, [])
                if not (left and right):
                    break
                pairs = list(zip(left, right, strict=False))
                left, right = left[len(pairs) :], right[len(pairs) :]
                yield pairs
        if left or right:
            raise ValueError(
                "zip needs the same number of records in each partition, but the "
                f"{'left' if left else 'right'} side has more. "
                "To pair by position, join the results of zip_with_index."
            )


class _GridDependency(NarrowDependency):
    def __init__(self, parent: Node[Any], columns: Node[Any], axis: int) -> None:
        super().__init__(parent)
        self._columns = columns
        self._axis = axis

    def get_parents(self, index: int) -> Sequence[int]:
        return (divmod(index, len(partitions_of(self._columns)))[self._axis],)


class Cartesian(BuiltinNode[tuple[Any, Any]]):
    def __init__(self, left: Node[Any], right: Node[Any]) -> None:
        self.left, self.right = left, right
        self.dependencies = [_GridDependency(left, right, 0), _GridDependency(right, right, 1)]
        self.columns = 0

    async def get_partitions(self) -> Sequence[Partition]:
        self.columns = len(await self.right.get_partitions())
        return numbered(len(await self.left.get_partitions()) * self.columns)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        row, column = divmod(split.index, self.columns)
        # The right side is read once for each record on the left, from disk if it is large.
        framer, file, extents = Framer(), None, []
        held: list[Any] = []
        size, right_is_mutable = 0, False
        async with aclosing(self.right.batches(Partition(column), task)) as batches:
            async for batch in batches:
                right_is_mutable = right_is_mutable or any_mutable(batch)
                for frame, _ in framer.frames(batch):
                    if (size := size + len(frame)) < Workspace.of(task).memory_pool.size // 32:
                        held += decode(frame)
                    else:
                        file = file or Workspace.of(task).spill_file()
                        extents.append(file.append(frame))
        async with aclosing(self.left.batches(Partition(row), task)) as batches:
            async for batch in batches:
                form: Any = SharedRows if right_is_mutable or any_mutable(batch) else list
                for lefts in [batch] if file is None else zip(batch):
                    pairs = product(lefts, held)
                    while some := list(islice(pairs, BATCH_RECORDS)):
                        yield form(some)
                    for extent in extents:
                        assert file is not None
                        yield form(list(product(lefts, decode(file.read(extent)))))
