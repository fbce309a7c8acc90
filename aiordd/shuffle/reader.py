"""The reduce side of a shuffle. Each operator runs on arrays if its input suits them, and else on rows."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from typing import Any

from aiordd.core.batches.arrays import Array, NeedsRowsError, require
from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import Aggregator, KeyOrdering, ShuffleDependency
from aiordd.core.task import TaskContext
from aiordd.shuffle.aggregate import aggregate
from aiordd.shuffle.columns import reducing, spilling
from aiordd.shuffle.columns.combining import Combiner
from aiordd.shuffle.columns.gathering import AnyPairs, Arrays, Gathered, OnColumns, column_room
from aiordd.shuffle.columns.keys import in_a_slice
from aiordd.shuffle.encoding import read_pairs
from aiordd.shuffle.join import Join
from aiordd.shuffle.sort import sort
from aiordd.shuffle.tables import COMBINERS, VALUES, CombineTable, GroupTable
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

_SMALLEST_PART = 2 * 2**20


async def read_shuffle(dependency: ShuffleDependency, index: int, task: TaskContext) -> Batches[Any]:
    workspace, aggregator = Workspace.of(task), dependency.aggregator
    side = COMBINERS if dependency.map_side_combine else VALUES
    for segment in workspace.segments[dependency.id, index]:
        if not workspace.inputs[dependency.id, segment]:
            continue
        batches: Any = read_pairs(dependency, segment, task)
        if aggregator is not None:
            batches = combine(task.own(batches), aggregator, side, index, task)
        if dependency.key_ordering is not None:
            batches = order(task.own(batches), dependency.key_ordering, task)
        async with aclosing(batches):
            async for batch in batches:
                yield batch


async def _either(
    inputs: Sequence[tuple[AnyPairs, int]],
    on_columns: OnColumns | None,
    on_disk: Callable[[list[Gathered]], Awaitable[Arrays]],
    on_rows: Callable[[AsyncIterator[Pairs]], Batches[Any]],
    task: TaskContext,
) -> Batches[Any]:
    """Each input comes with its side."""
    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        sides = [Gathered(incoming, reservation, side) for incoming, side in inputs]
        result = None
        if on_columns is not None and await sides[0].has_columns():
            with suppress(NeedsRowsError):
                if all([await side.fill(column_room(task) // len(sides)) for side in sides]):
                    result = _only(await on_columns([side.array() for side in sides]))
                else:
                    result = await on_disk(sides)
        if result is not None:
            del sides
            async for pairs in task.own(result):
                for vector in Vector(pairs).in_batches():
                    yield vector
            return

    async def in_turn() -> AsyncIterator[Pairs]:
        for side in sides:
            async for pairs in task.own(side.rows()):
                yield pairs

    async with aclosing(on_rows(task.own(in_turn()))) as batches:
        async for batch in batches:
            yield batch


async def _only(pairs: Array) -> Arrays:
    yield pairs


def combine(
    incoming: AnyPairs, aggregator: Aggregator, side: int, index: int, task: TaskContext
) -> Batches[Any]:
    merges = Aggregator(None, aggregator.merge_combiners, aggregator.merge_combiners)

    async def on_columns(sides: list[Array]) -> Array:
        combiner = Combiner(merges if side == COMBINERS else aggregator, task, sys.maxsize)
        await combiner.take(sides[0])
        await combiner.finish()
        return combiner.ready[0]

    async def on_disk(sides: list[Gathered]) -> Arrays:
        await on_columns([sides[0].array()[:1]])  # So as not to spill for a function that needs rows.
        return await spilling.by_key(sides, on_columns, task)

    new_table = partial(CombineTable, aggregator, task, index)
    return _either(
        [(incoming, side)], on_columns, on_disk, lambda rows: aggregate(rows, new_table, task), task
    )


def order(incoming: AnyPairs, ordering: KeyOrdering, task: TaskContext) -> Batches[Any]:
    async def on_columns(sides: list[Array]) -> Array:
        return await in_a_slice(len(sides[0]), reducing.in_order, sides[0], not ordering.ascending)

    return _either(
        [(incoming, 0)],
        on_columns if ordering.key is None else None,
        lambda sides: spilling.sort(sides[0], not ordering.ascending, task),
        lambda rows: sort(rows, ordering, task),
        task,
    )


def group(inputs: Sequence[AnyPairs], task: TaskContext) -> Batches[Any]:
    async def on_columns(sides: list[Array]) -> Array:
        return await in_a_slice(sum(map(len, sides)), reducing.grouped, sides)

    return _either(
        list(zip(inputs, count())),
        on_columns,
        lambda sides: spilling.by_key(sides, on_columns, task),
        lambda rows: aggregate(rows, partial(GroupTable, len(inputs)), task),
        task,
    )


async def join(left: AnyPairs, right: AnyPairs, how: Join, task: TaskContext) -> Batches[Any]:
    """The left side comes in parts, unless the right side's unmatched pairs are wanted."""
    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        lefts, rights, room = Gathered(left, reservation), Gathered(right, reservation), column_room(task)
        with suppress(NeedsRowsError):
            fits = await rights.fill(room)
            require(await lefts.has_columns())
            table = rights.array()
            if not fits or (how.keeps_right and not await lefts.fill(room)):
                del table
                async for pairs in task.own(await spilling.join(lefts, rights, how, task)):
                    yield Vector(pairs)
                return
            while await lefts.has_columns():
                await lefts.fill(min(max(4 * table.nbytes, _SMALLEST_PART), room))
                some = lefts.array()
                for vector in await in_a_slice(len(some) + len(table), reducing.joined, some, table, how):
                    yield vector
                lefts.clear()
                reservation.release()
                reservation.must_spill(table.nbytes)
            if lefts.is_whole:
                return
    async with aclosing(how.rows(task.own(lefts.rows()), task.own(rights.rows()), task)) as batches:
        async for batch in batches:
            yield batch
