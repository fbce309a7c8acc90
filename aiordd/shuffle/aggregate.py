"""Aggregation of any size.

Pairs go into a table. If it outgrows the budget, the table and the rest of the input are split by hash
into buckets on disk, and each bucket is aggregated in the same way. A key with very many values gets a
bucket of its own, which stays on disk. Results come in the order in which their keys first appeared,
whether or not they spilled, so that what runs beside a task cannot change its output.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import replace
from itertools import repeat
from operator import add, mod
from typing import Any

from aiordd.core.batches.pairs import RECORD_OVERHEAD, Pairs
from aiordd.core.keys import dict_keys, original_keys
from aiordd.core.task import TaskContext
from aiordd.shuffle.bucket_writer import BucketWriter, exhaust
from aiordd.shuffle.runs import Rows, SpilledRun, few_enough, first, in_chunks, merge
from aiordd.shuffle.spilled_values import SpilledValues
from aiordd.shuffle.tables import MAX_HOT_KEYS, CombineTable, GroupTable
from aiordd.storage.blocks import Extent
from aiordd.storage.codec import decode
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

Table = CombineTable | GroupTable

_BUCKETS = 64
# Only keys whose hashes are all the same get this deep, and no further split would part them.
_MAX_DEPTH = 5


class _Buckets:
    """One level of spill: rows of order, key and value, by bucket and side."""

    def __init__(self, table: Table, depth: int, task: TaskContext) -> None:
        self._depth = depth
        self._sides = table.sides
        self._task = task
        self.hot = {key: _BUCKETS + n for n, key in enumerate(table.hot_keys()[:MAX_HOT_KEYS])}
        self._stride = _BUCKETS + len(self.hot)
        self._file = Workspace.of(task).spill_file()
        self._frames: list[list[tuple[Extent, int]]] = [[] for _ in range(self._stride * self._sides)]
        self._count = 0

    async def fill(self, incoming: AsyncIterator[Pairs]) -> None:
        def write(bucket: int, frame: bytes, count: int) -> None:
            self._frames[bucket].append((self._file.append(frame), count))

        writer = BucketWriter(len(self._frames), 3, write, self._task)
        async for pairs in incoming:
            keys = dict_keys(pairs.keys)
            targets: Iterator[int] = map(mod, map(hash, zip(repeat(self._depth), keys)), repeat(_BUCKETS))
            if self.hot:
                targets = map(self.hot.get, keys, targets)
            if pairs.side:
                targets = map(add, targets, repeat(pairs.side * self._stride))
            order = pairs.order or range(self._count, self._count + len(keys))
            self._count += len(keys)
            await writer.add(targets, order, keys, pairs.values)
            await self._task.pause()
        await writer.flush()

    async def read(self, bucket: int) -> AsyncGenerator[Pairs, None]:
        for side, frames in enumerate(self._frames[bucket :: self._stride]):
            for extent, count in frames:
                rows = decode(self._file.read(extent))
                yield Pairs(rows[1::3], rows[2::3], extent[1] + count * RECORD_OVERHEAD, side, rows[::3])
                await self._task.pause()

    def hot_rows(self, table: GroupTable) -> Rows:
        rows: Rows = []
        for key, bucket in self.hot.items():
            sides = self._frames[bucket :: self._stride]
            order = decode(self._file.read(next(frames for frames in sides if frames)[0][0]))[0]
            groups = [SpilledValues(self._file, frames) if frames else [] for frames in sides]
            rows.append((order, key, table.shape(groups)))
        return rows


class _Aggregation:
    def __init__(
        self, new_table: Callable[[], Table], task: TaskContext, reservation: MemoryReservation
    ) -> None:
        self._new_table = new_table
        self._task = task
        self._reservation = reservation
        self.runs: list[SpilledRun] = []
        self.hot_rows: Rows = []
        self.saw_nan = False

    async def load(self, incoming: AsyncIterator[Pairs], depth: int, orders: dict[Any, int]) -> Table | None:
        """Returns the table if everything fitted. Otherwise the results are added to the runs."""
        table = self._new_table()
        async for pairs in incoming:
            if (keys := dict_keys(pairs.keys)) is not pairs.keys:
                pairs, self.saw_nan = replace(pairs, keys=keys), True
            grown = await table.add(pairs)
            if pairs.order:
                exhaust(map(orders.setdefault, pairs.keys, pairs.order))
            if self._reservation.must_spill(grown) and table.can_spill() and depth < _MAX_DEPTH:
                break
        else:
            return table

        async def everything() -> AsyncIterator[Pairs]:
            for held in table.contents():
                yield replace(held, order=[orders[key] for key in held.keys] if orders else ())
            table.clear()
            orders.clear()
            self._reservation.spilled()
            async for pairs in incoming:
                yield pairs

        buckets = _Buckets(table, depth, self._task)
        await buckets.fill(everything())
        if isinstance(table, GroupTable):
            self.hot_rows += buckets.hot_rows(table)
        file = Workspace.of(self._task).spill_file()
        for bucket in range(_BUCKETS):
            if (part := await self.load(buckets.read(bucket), depth + 1, orders)) is not None:
                rows: Iterator[Rows] = (
                    list(zip(map(orders.__getitem__, keys), keys, values, strict=True))
                    for keys, values in part.results()
                )
                self.runs.append(await SpilledRun(file).write(rows, self._task))
                part.clear()
                orders.clear()
                self._reservation.release()
        return None


async def aggregate(
    incoming: AsyncIterator[Pairs], new_table: Callable[[], Table], task: TaskContext
) -> AsyncGenerator[Pairs, None]:
    with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
        aggregation = _Aggregation(new_table, task, reservation)
        if (table := await aggregation.load(incoming, 0, {})) is not None:
            for keys, values in table.results():
                yield Pairs(original_keys(keys) if aggregation.saw_nan else keys, values)
            return
        runs = await few_enough(aggregation.runs, task)
        for rows in merge([*map(iter, runs), in_chunks(sorted(aggregation.hot_rows, key=first))]):
            yield Pairs(original_keys(row[1] for row in rows), [row[2] for row in rows])
