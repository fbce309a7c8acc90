"""The reduce side of a shuffle."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.pairs import Pairs
from aiordd.core.task import TaskContext
from aiordd.shuffle.aggregating import aggregate
from aiordd.shuffle.pieces import Piece, read_pieces
from aiordd.shuffle.sorting import sort
from aiordd.shuffle.tables import COMBINERS, VALUES, CombineTable


async def _as_pieces(batches: Batches[tuple[Any, Any]]) -> AsyncIterator[Piece]:
    async for pairs in batches:
        yield Piece.of_rows([item for pair in pairs for item in pair])


async def read_shuffle(dependency: ShuffleDependency, index: int, task: TaskContext) -> Batches[Any]:
    for segment in dependency.segments(index):
        if task.workspace.inputs[dependency.id, segment]:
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

        pieces = await closing(read_pieces(dependency, segment, task, side))
        batches = None
        if aggregator is not None:
            batches = await closing(aggregate(pieces, lambda: CombineTable(aggregator, task, index), task))
        if ordering is not None:
            unsorted = pieces if batches is None else await closing(_as_pieces(batches))
            batches = await closing(sort(unsorted, ordering, task))
        if batches is None:
            async for piece in pieces:
                yield Pairs(piece.keys, piece.values)
        else:
            async for batch in batches:
                yield batch
