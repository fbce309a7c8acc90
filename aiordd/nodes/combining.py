"""Narrow nodes whose partitions are put together from several: union, zip, cartesian and coalesce."""

import functools
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from aiordd.core.batches import BATCH_RECORDS, Batches
from aiordd.core.dependency import Dependency, NarrowDependency, OneToOneDependency, RangeDependency
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node, Partition, numbered
from aiordd.core.sharing import SharedRows, any_mutable
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import beside
from aiordd.storage.codec import Framer, decode

_SHORT_CHAIN = 16


@dataclass(frozen=True)
class _UnionPartition(Partition):
    dependency: RangeDependency


class Union(Node[Any]):
    def __init__(self, parents: Sequence[Node[Any]]) -> None:
        self._parents = parents
        self._chain: int = 1 + max((p._chain for p in parents if isinstance(p, Union)), default=0)
        self.on = beside(*parents)

    @functools.cached_property
    def dependencies(self) -> Sequence[RangeDependency]:  # type: ignore[override]
        # A long chain of unions becomes one, or each link would list all the partitions before it.
        found, pending = [], list(reversed(self._parents))
        while pending:
            parent = pending.pop()
            if isinstance(parent, Union) and parent._chain > _SHORT_CHAIN and not parent.ledger.stored:
                pending += reversed(parent._parents)
            else:
                found.append(RangeDependency(parent, 0, 0, 0))
        return found

    def size_hint(self, parents: Sequence[int]) -> int:
        return sum(parents)

    def dependencies_at(self, index: int) -> Sequence[Dependency]:
        return [partitions_of(self)[index].dependency]

    async def get_partitions(self) -> Sequence[Partition]:
        partitions: list[Partition] = []
        for link in self.dependencies:
            link.out_start, link.length = len(partitions), len(await link.parent.get_partitions())
            partitions += [_UnionPartition(link.out_start + offset, link) for offset in range(link.length)]
        return partitions

    def compute_batches(self, split: _UnionPartition, task: TaskContext) -> Batches[Any]:
        link = split.dependency
        return link.parent.batches(Partition(split.index - link.out_start), task)

    def __getstate__(self) -> dict[str, Any]:
        return {"ledger": self.ledger}


class Zip(Node[tuple[Any, Any]]):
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


class Cartesian(Node[tuple[Any, Any]]):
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
                    if (size := size + len(frame)) < task.workspace.budget.size // 32:
                        held += decode(frame)
                    else:
                        file = file or task.workspace.spill_file()
                        extents.append(file.append(frame))
        async with aclosing(self.left.batches(Partition(row), task)) as batches:
            async for batch in batches:
                mark: Any = SharedRows if right_is_mutable or any_mutable(batch) else list
                for lefts in [batch] if file is None else zip(batch):
                    pairs = product(lefts, held)
                    while some := mark(islice(pairs, BATCH_RECORDS)):
                        yield some
                    for extent in extents:
                        assert file is not None
                        yield mark(product(lefts, decode(file.read(extent))))


class _RunDependency(NarrowDependency):
    overlaps = False

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent)
        self.count = count
        self.total = 0

    def get_parents(self, index: int) -> Sequence[int]:
        return range(index * self.total // self.count, (index + 1) * self.total // self.count)


class Coalesce(Node[Any]):
    """Joins neighbouring partitions, and so keeps the order."""

    def __init__(self, parent: Node[Any], count: int) -> None:
        self.link = _RunDependency(parent, count)
        self.dependencies = [self.link]
        self.on = beside(parent)

    async def get_partitions(self) -> Sequence[Partition]:
        link = self.link
        link.total = len(await link.parent.get_partitions())
        link.count = min(link.count, link.total)
        return numbered(link.count)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        for index in self.link.get_parents(split.index):
            async with aclosing(self.link.parent.batches(Partition(index), task)) as batches:
                async for batch in batches:
                    yield batch
