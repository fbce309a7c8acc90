"""Small batch-level steps: regrouping records, and numbering them."""

from itertools import accumulate
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.errors import other_records
from aiordd.core.node import Node, Partition, RunJob
from aiordd.core.task import TaskContext
from aiordd.nodes.cached import Snapshot
from aiordd.nodes.unary import Unary, beside


class Chunks(Unary[list[Any]]):
    """Lists of `size` records, and a shorter one at the end. With no size, one list for the partition."""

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
    def __init__(self, parent: Node[Any]) -> None:
        super().__init__(parent, on=beside(parent))

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[int]:
        total = 0
        async with self.read(split, task) as batches:
            async for batch in batches:
                total += len(batch)
        yield [total]


class Numbered(Unary[tuple[Any, int]]):
    """Pairs each record with its index, or with an id that needs no job."""

    def __init__(self, parent: Node[Any], *, consecutive: bool) -> None:
        # The records that were counted must be the records that are numbered.
        super().__init__(Snapshot(parent, "if_differing") if consecutive else parent)
        self.consecutive = consecutive
        self.starts: list[int] = []
        self.stride = 1

    async def prepare(self, run_job: RunJob) -> None:
        partitions = range(len(await self.parent.get_partitions()))
        if self.consecutive:
            counts = await run_job(Count(self.parent), partitions=partitions[:-1]) if partitions[:-1] else []
            self.starts = [0, *accumulate(size for (size,) in counts)]
        else:
            self.starts, self.stride = list(partitions), len(partitions)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, int]]:
        number = self.starts[split.index]
        counted = self.consecutive and split.index + 1 < len(self.starts)
        end = self.starts[split.index + 1] if counted else None
        async with self.read(split, task) as batches:
            async for batch in batches:
                numbers = range(number, number := number + len(batch) * self.stride, self.stride)
                if end is not None and number > end:
                    break
                yield list(zip(batch, numbers, strict=True))
        if end not in (None, number):
            raise other_records("zip_with_index")
