"""The reduce side of a shuffle."""

from contextlib import aclosing
from functools import partial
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
    workspace, aggregator = Workspace.of(task), dependency.aggregator
    for segment in workspace.segments[dependency.id, index]:
        if not workspace.inputs[dependency.id, segment]:
            continue
        batches: Any = read_pairs(
            dependency, segment, task, COMBINERS if dependency.map_side_combine else VALUES
        )
        if aggregator is not None:
            batches = aggregate(task.own(batches), partial(CombineTable, aggregator, task, index), task)
        if dependency.key_ordering is not None:
            batches = sort(task.own(batches), dependency.key_ordering, task)
        async with aclosing(batches):
            async for batch in batches:
                yield batch
