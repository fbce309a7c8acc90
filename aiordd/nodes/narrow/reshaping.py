"""Small batch-level steps: regrouping records, and numbering them."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from aiordd.core.batches.arrays import from_numpy, np, tuple_of
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import FirstPass
from aiordd.core.errors import other_records
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.io.cache import Snapshot
from aiordd.nodes.narrow.steps import records_of
from aiordd.nodes.unary import Unary, beside


class Chunks(Unary[list[Any]]):
    """Lists of `size` records, and a shorter one at the end. With no size, one list for the partition."""

    mixes_files = True

    def __init__(self, parent: Node[Any], size: int | None) -> None:
        super().__init__(parent, on=beside(parent))
        self.size = size
        if parent.on == "anywhere":
            self.on = "anywhere"

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[list[Any]]:
        size = self.size
        pending: list[Any] = []
        async with self.read(split, task) as batches:
            async for batch in batches:
                pending.extend(batch)
                if size and (whole := len(pending) - len(pending) % size):
                    yield [pending[start : start + size] for start in range(0, whole, size)]
                    del pending[:whole]
        if pending or size is None:
            yield [pending]


class Count(Unary[int]):
    fuses = True

    def __init__(self, parent: Node[Any], *, by_partition: bool = True) -> None:
        super().__init__(parent, on=beside(parent))
        # False if only the sum of the counts is wanted.
        self.by_partition = by_partition

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[int]:
        total = 0
        async with aclosing(records_of(self.parent, split, task, counts=True)) as batches:
            async for batch in batches:
                total += len(batch)
        yield [total]


class Numbered(Unary[tuple[Any, int]]):
    """Pairs each record with its index, or with an id that needs no job."""

    passes_columns = True

    def __init__(self, parent: Node[Any], *, consecutive: bool) -> None:
        # The records that were counted must be the records that are numbered.
        super().__init__(Snapshot(parent, "if_differing") if consecutive else parent)
        self.consecutive = consecutive
        # Each partition's first number. If that takes counting, a stage of the plan fills it in.
        self.starts: list[int] | None = None
        self.stride = 1

    async def get_partitions(self) -> Sequence[Partition]:
        partitions = await self.parent.get_partitions()
        if not self.consecutive or len(partitions) <= 1:
            self.starts, self.stride = list(range(len(partitions))), len(partitions)
        return partitions

    def first_passes(self) -> Sequence[FirstPass]:
        if self.starts is not None:
            return ()
        count, partitions = Count(self.parent), self.node_state.partitions
        count.node_state.partitions = partitions and partitions[:-1]  # No number depends on the last.
        return [FirstPass(self.node_state.id, "count", count, self._start_from)]

    def _start_from(self, counts: list[list[int]]) -> None:
        self.starts = self.starts or [0, *accumulate(size for (size,) in counts)]

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, int]]:
        assert self.starts is not None
        number = self.starts[split.index]
        counted = self.consecutive and split.index + 1 < len(self.starts)
        end = self.starts[split.index + 1] if counted else None
        async with self.read_with_vectors(split, task) as batches:
            async for batch in batches:
                numbers = range(number, number := number + len(batch) * self.stride, self.stride)
                if end is not None and number > end:
                    break
                if isinstance(batch, Vector):
                    yield Vector(
                        tuple_of([batch.array, from_numpy(np.arange(numbers.start, number, self.stride))])
                    )
                else:
                    yield list(zip(batch, numbers, strict=True))
        if end not in (None, number):
            raise other_records("zip_with_index")
