"""Nodes that put partitions end to end: those of several parents, or neighbours in one."""

import functools
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode, scanned, traits
from aiordd.core.dependency import NarrowDependency, RangeDependency
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Dependency, Node
from aiordd.core.node_state import Partition, numbered
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import beside

_SHORT_CHAIN = 16


@dataclass(frozen=True)
class _UnionPartition(Partition):
    dependency: RangeDependency


class Union(BuiltinNode[Any]):
    passes_columns = True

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
            if isinstance(parent, Union) and parent._chain > _SHORT_CHAIN and not parent.node_state.stored:
                pending += reversed(parent._parents)
            else:
                found.append(RangeDependency(parent, 0, 0, 0))
        return found

    def estimated_size(self, parents: Sequence[int]) -> int:
        return sum(parents)

    def dependency_at(self, index: int) -> Dependency:
        partition: _UnionPartition = partitions_of(self)[index]
        return partition.dependency

    async def get_partitions(self) -> Sequence[Partition]:
        partitions: list[Partition] = []
        for link in self.dependencies:
            link.out_start, link.length = len(partitions), len(await link.parent.get_partitions())
            partitions += [_UnionPartition(link.out_start + offset, link) for offset in range(link.length)]
        self.takes_scans = any(traits(link.parent).takes_scans for link in self.dependencies)
        return partitions

    def compute_batches(self, split: _UnionPartition, task: TaskContext) -> Batches[Any]:
        link = split.dependency
        parent = scanned(link.parent, self.scan) if traits(link.parent).takes_scans else link.parent
        return task.open(parent, Partition(split.index - link.out_start), any_form=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"node_state": self.node_state, "takes_scans": self.takes_scans}


class _RunDependency(NarrowDependency):
    overlaps = False

    def __init__(self, parent: Node[Any], count: int) -> None:
        super().__init__(parent)
        self.count = count
        self.total = 0

    def get_parents(self, index: int) -> Sequence[int]:
        return range(index * self.total // self.count, (index + 1) * self.total // self.count)


class _WholeDependency(_RunDependency):
    overlaps = True

    def get_parents(self, index: int) -> Sequence[int]:
        return range(self.total)


class Coalesce(BuiltinNode[Any]):
    """Joins neighbouring partitions, and so keeps the order."""

    passes_columns = True

    def __init__(self, parent: Node[Any], count: int) -> None:
        self.link = _RunDependency(parent, count)
        self.dependencies = [self.link]
        self.on = beside(parent)

    async def get_partitions(self) -> Sequence[Partition]:
        return self.partitions_from(len(await self.link.parent.get_partitions()))

    def partitions_from(self, total: int) -> Sequence[Partition]:
        self.link.total, self.link.count = total, min(self.link.count, total)
        return numbered(self.link.count)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        for index in self.link.get_parents(split.index):
            async with aclosing(task.open(self.link.parent, Partition(index), any_form=True)) as batches:
                async for batch in batches:
                    yield batch


def regrouped(parent: Node[Any], count: int, *, whole: bool) -> Coalesce:
    """Exactly `count` partitions of a listed parent: each a run of its own, or with `whole`, all of them."""
    node = Coalesce(parent, count)
    node.link = (_WholeDependency if whole else _RunDependency)(parent, count)
    node.dependencies, node.link.total, node.on = [node.link], len(partitions_of(parent)), "workers"
    node.node_state.partitions = numbered(count)
    return node
