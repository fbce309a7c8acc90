"""The reduce side on arrays, for an input that does not fit. The result is as if it had.

A sort merges sorted runs. Other operators split their input by hash into buckets that fit, and merge the
buckets' results by each row's position in the input. If the input turns out not to suit that, what has been
spilled goes back to its `Gathered`, and so to the code for rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from typing import TypeAlias

from aiordd.core.batches.arrays import (
    Array,
    as_numpy,
    end_to_end,
    from_numpy,
    np,
    pc,
    require,
    take,
    tuple_of,
)
from aiordd.core.batches.vector import Vector
from aiordd.core.partitioner import HashPartitioner
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.shuffle.columns import reducing
from aiordd.shuffle.columns.gathering import Arrays, Gathered, OnColumns, column_room
from aiordd.shuffle.columns.keys import in_a_slice, row_of_each, sorted_rows
from aiordd.shuffle.columns.placement import split_up
from aiordd.shuffle.join import Join
from aiordd.storage.blocks import Extent
from aiordd.storage.codec import decode
from aiordd.storage.workspace import SpillFile, Workspace

# A prime, since the keys of one segment already agree in their hash modulo the number of segments.
_BUCKETS = 61
_MOST_RUNS = 128
# A bucket's rows are tuples of a key, a value and a position.
_KEY, _POSITION = 0, 2
_POSITIONS_A_SIDE = 2**48

OnBucket: TypeAlias = Callable[[list[Array]], Arrays]


class _Run:
    """Arrays on disk, in frames so small that a merge can hold one of each run."""

    def __init__(self, file: SpillFile, task: TaskContext) -> None:
        self._file, self._task = file, task
        self._extents: list[Extent] = []
        self.size = 0

    async def add(self, rows: Array) -> "_Run":
        self.size += rows.nbytes
        for vector in Vector(rows).in_batches(max(column_room(self._task) // _MOST_RUNS, 4096), 4096):
            self._extents.append(self._file.append(dumps(vector)))
            await self._task.pause()
        return self

    def __iter__(self) -> Iterator[Array]:
        return (decode(self._file.read(extent)).array for extent in self._extents)


async def _merged(runs: Sequence[_Run], member: int, descending: bool = False) -> Arrays:
    """The pairs of runs that are in order of one member. Of equals, earlier runs go first."""
    heads = [(rows, run) for run in map(iter, runs) if (rows := next(run, None))]
    while heads:
        rows, sizes = end_to_end([rows for rows, _ in heads]), [len(rows) for rows, _ in heads]
        order = await in_a_slice(len(rows), sorted_rows, rows.field(member), descending)
        # Nothing unread can come before the frame that ends soonest.
        order = order[: np.isin(order, np.cumsum(sizes) - 1).argmax() + 1].astype("int64")
        yield _pairs(take(rows, order))
        used = np.bincount(np.repeat(np.arange(len(heads)), sizes)[order], minlength=len(heads)).tolist()
        heads = [
            (rest, run)
            for (rows, run), count in zip(heads, used, strict=True)
            if (rest := rows[count:] or next(run, None))
        ]


def _pairs(rows: Array) -> Array:
    return tuple_of(rows.flatten()[:2])


async def sort(side: Gathered, descending: bool, task: TaskContext) -> Arrays:
    runs: list[_Run] = []
    file, side.spilled = Workspace.of(task).spill_file(), _merged(runs, _KEY, descending)
    async with aclosing(side.arrays(column_room(task))) as arrays:
        async for pairs in arrays:
            require(len(runs) < _MOST_RUNS)
            pairs = await in_a_slice(len(pairs), reducing.in_order, pairs, descending)
            runs.append(await _Run(file, task).add(pairs))
    return side.spilled


async def _bucketed(
    side: Gathered, first: int, file: SpillFile, task: TaskContext
) -> tuple[list[_Run], Array]:
    """The buckets of rows, whose positions count from `first`, and an empty array of their type."""
    runs, room, empty = [_Run(file, task) for _ in range(_BUCKETS)], column_room(task), None
    side.spilled = _merged(runs, _POSITION)
    async with aclosing(side.arrays(room // 2)) as arrays:
        async for pairs in arrays:
            require(max(run.size for run in runs) <= room)
            rows = tuple_of([*pairs.flatten(), from_numpy(np.arange(first, first := first + len(pairs)))])
            empty = take(rows, np.arange(0))
            async for bucket, some in task.own(split_up(rows, HashPartitioner(_BUCKETS), task)):
                await runs[bucket].add(some)
    require(empty is not None)
    return runs, empty


async def _by_bucket(sides: list[Gathered], on_bucket: OnBucket, task: TaskContext) -> Arrays:
    file, results, kinds = Workspace.of(task).spill_file(), [], set()
    spilled = [await _bucketed(side, n * _POSITIONS_A_SIDE, file, task) for n, side in enumerate(sides)]
    for bucket in range(_BUCKETS):
        if any(inputs := [end_to_end([empty, *runs[bucket]]) for runs, empty in spilled]):
            results.append(_Run(file, task))
            async for rows in task.own(on_bucket(inputs)):
                kinds.add(rows.type)
                require(len(kinds) == 1)
                await results[-1].add(rows)
    return _merged(results, _POSITION)


def _first_positions(sides: list[Array]) -> tuple[Array, Array]:
    """The position of each key's first row, in the order of those; and for each row, which is its key."""
    codes, distinct = reducing.joint_codes(sides)
    positions = np.concatenate([as_numpy(side.field(_POSITION)) for side in sides])
    return from_numpy(positions[row_of_each(np.concatenate(codes), len(distinct))]), codes[0]


async def by_key(sides: list[Gathered], on_columns: OnColumns, task: TaskContext) -> Arrays:
    """For an `on_columns` that gives a pair for each key, in the order in which the keys first come."""

    async def on_bucket(inputs: list[Array]) -> Arrays:
        result = await on_columns(list(map(_pairs, inputs)))
        positions, _ = await in_a_slice(sum(map(len, inputs)), _first_positions, inputs)
        yield tuple_of([*result.flatten(), positions])

    return await _by_bucket(sides, on_bucket, task)


async def join(left: Gathered, right: Gathered, how: Join, task: TaskContext) -> Arrays:
    """Each value goes through the join with its position. A lone right one has its key's first."""

    def joined(lefts: Array, rights: Array) -> Iterator[Vector]:
        keys, values, positions = rights.flatten()
        if how.keeps_right and len(rights):
            positions = take(*_first_positions([rights]))
        lefts = tuple_of([lefts.field(_KEY), tuple_of(lefts.flatten()[1:])])
        return reducing.joined(lefts, tuple_of([keys, tuple_of([values, positions])]), how)

    async def on_bucket(inputs: list[Array]) -> Arrays:
        for vector in await in_a_slice(sum(map(len, inputs)), joined, *inputs):
            keys, both = vector.array.flatten()
            values, positions = zip(*(side.flatten() for side in both.flatten()), strict=True)
            yield tuple_of([keys, tuple_of(values), pc.coalesce(*positions)])

    return await _by_bucket([left, right], on_bucket, task)
