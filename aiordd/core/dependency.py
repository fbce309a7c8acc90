"""How a dataset's partitions come from its parents'."""

import copy
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from aiordd.core.batches.streams import Batches, unbatched
from aiordd.core.node import Dependency, Node
from aiordd.core.node_state import Partition, new_id
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext


class NarrowDependency(Dependency):
    """Each partition reads a few of the parent's, in the same task. Subclasses say which."""

    # Whether several partitions may read the same partition of the parent.
    overlaps = True

    def get_parents(self, index: int) -> Sequence[int]:
        """The indexes of the parent's partitions that partition `index` reads."""
        raise NotImplementedError(f"{type(self).__name__} must define get_parents")


class OneToOneDependency(NarrowDependency):
    """Each partition reads the parent's partition of the same index."""

    overlaps = False

    def get_parents(self, index: int) -> Sequence[int]:
        return (index,)


class RangeDependency(NarrowDependency):
    """`length` partitions from `out_start` read the parent's from `in_start`, one each."""

    overlaps = False

    def __init__(self, parent: Node[Any], in_start: int, out_start: int, length: int) -> None:
        super().__init__(parent)
        self.in_start = in_start
        self.out_start = out_start
        self.length = length

    def get_parents(self, index: int) -> Sequence[int]:
        offset = index - self.out_start
        return (self.in_start + offset,) if 0 <= offset < self.length else ()


@dataclass(frozen=True)
class Aggregator:
    """How the values of a key become one. Without `create_combiner`, the first value is the start."""

    create_combiner: Callable[[Any], Any] | None
    merge_value: Callable[[Any, Any], Any]
    merge_combiners: Callable[[Any, Any], Any]


class StartingFrom:
    """A `create_combiner` that adds the value to a fresh copy of `zero`."""

    def __init__(self, zero: Any, add: Callable[[Any, Any], Any]) -> None:
        self.zero, self.add = copy.deepcopy(zero), add
        self._is_immutable = self.zero is zero
        self._is_empty = type(zero) in (list, set, dict) and not zero

    def __call__(self, value: Any) -> Any:
        zero = self.zero
        return self.add(
            zero if self._is_immutable else type(zero)() if self._is_empty else copy.deepcopy(zero), value
        )


class Serializer(Protocol):
    """Turns a list of pairs into bytes and back; the `pickle` and `marshal` modules are two."""

    def dumps(self, pairs: Any, /) -> bytes: ...

    def loads(self, data: bytes, /) -> Any: ...


@dataclass(frozen=True)
class KeyOrdering:
    """Sorts each partition of a shuffle by key, or by `key(key)`. The sort is stable."""

    ascending: bool = True
    key: Callable[[Any], Any] | None = None


class ShuffleDependency(Dependency):
    """Each partition gets the parent's pairs whose keys `partitioner` sends to it."""

    def __init__(
        self,
        parent: Node[Any],
        partitioner: Partitioner,
        aggregator: Aggregator | None = None,
        map_side_combine: bool = False,
        key_ordering: KeyOrdering | None = None,
        serializer: Serializer | None = None,
    ) -> None:
        super().__init__(parent)
        if map_side_combine and aggregator is None:
            raise ValueError("map_side_combine needs an aggregator")
        if serializer is not None and not (hasattr(serializer, "dumps") and hasattr(serializer, "loads")):
            raise TypeError("a serializer needs dumps(pairs) and loads(data), as the pickle module has")
        self.id = new_id()
        self.partitioner = partitioner
        self.aggregator = aggregator
        self.map_side_combine = map_side_combine
        self.key_ordering = key_ordering
        self.serializer = serializer

    @property
    def map_side_aggregator(self) -> Aggregator | None:
        return self.aggregator if self.map_side_combine else None

    def batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, Any]]:
        """One partition of the shuffle, combined and ordered as asked, in batches."""

        async def as_lists() -> Batches[tuple[Any, Any]]:
            async with aclosing(task.read_shuffle(self, split.index)) as batches:
                async for batch in batches:
                    yield list(batch)

        return task.own(as_lists())

    def iterator(self, split: Partition, task: TaskContext) -> AsyncGenerator[tuple[Any, Any], None]:
        """As `batches`, pair by pair."""
        return task.own(unbatched(self.batches(split, task)))
