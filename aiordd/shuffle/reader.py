"""The reduce side of a shuffle."""

from contextlib import AsyncExitStack, aclosing
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.task import TaskContext
from aiordd.shuffle.aggregate import aggregate
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.sort import sort
from aiordd.shuffle.tables import COMBINERS, VALUES, CombineTable
from aiordd.storage.workspace import Workspace


async def read_shuffle(dependency: ShuffleDependency, index: int, task: TaskContext) -> Batches[Any]:
    for segment in Workspace.of(task).segments[dependency.id, index]:
        if Workspace.of(task).inputs[dependency.id, segment]:
            async with aclosing(_read_segment(dependency, index, segment, task)) as batches:
                async for batch in batches:
                    yield batch


async def _read_segment(
    dependency: ShuffleDependency, index: int, segment: int, task: TaskContext
) -> Batches[Any]:
    aggregator, ordering = dependency.aggregator, dependency.key_ordering
    side = COMBINERS if dependency.map_side_combine else VALUES
    async with AsyncExitStack() as stack:

        async def closing(generator: Any) -> Any:
            return await stack.enter_async_context(aclosing(generator))

        batches = await closing(read_pairs(dependency, segment, task, side))
        if aggregator is not None:
            batches = await closing(aggregate(batches, lambda: CombineTable(aggregator, task, index), task))
        if ordering is not None:
            batches = await closing(sort(batches, ordering, task))
        async for batch in batches:
            yield batch
