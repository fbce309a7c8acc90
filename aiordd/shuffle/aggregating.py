"""Aggregation of any size.

Pairs go into a table. If it outgrows the budget, the table and the rest of the input are dealt by hash
into buckets on disk, and each bucket is aggregated in the same way. A key with very many values gets a
bucket of its own, which stays on disk. Results come in the order in which their keys first appeared,
whether or not they spilled, so that what runs beside a task cannot change its output.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from itertools import repeat
from operator import add, mod
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.keys import original_keys
from aiordd.core.pairs import Pairs
from aiordd.core.task import TaskContext
from aiordd.shuffle.pieces import Piece
from aiordd.shuffle.runs import Rows, SpilledRun, few_enough, first, merge, pieces_of
from aiordd.shuffle.scatter import Scatter, exhaust
from aiordd.shuffle.spilled_values import SpilledValues
from aiordd.shuffle.tables import MAX_HOT_KEYS, CombineTable, GroupTable
from aiordd.storage.blocks import Extent
from aiordd.storage.codec import decode
from aiordd.storage.memory import RECORD_OVERHEAD, Holding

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
        self._file = task.workspace.spill_file()
        self._frames: list[list[tuple[Extent, int]]] = [[] for _ in range(self._stride * self._sides)]
        self._count = 0

    async def fill(self, pieces: AsyncIterator[Piece]) -> None:
        def write(bucket: int, frame: bytes, count: int) -> None:
            self._frames[bucket].append((self._file.append(frame), count))

        scatter = Scatter(len(self._frames), 3, write, self._task)
        async for piece in pieces:
            keys = piece.dict_keys()
            targets: Iterator[int] = map(mod, map(hash, zip(repeat(self._depth), keys)), repeat(_BUCKETS))
            if self.hot:
                targets = map(self.hot.get, keys, targets)
            if piece.side:
                targets = map(add, targets, repeat(piece.side * self._stride))
            order = piece.order or range(self._count, self._count + len(keys))
            self._count += len(keys)
            await scatter.add(targets, order, keys, piece.values)
            await self._task.pause()
        await scatter.flush()

    async def read(self, bucket: int) -> AsyncGenerator[Piece, None]:
        for side, frames in enumerate(self._frames[bucket :: self._stride]):
            for extent, count in frames:
                rows = decode(self._file.read(extent))
                yield Piece(rows[1::3], rows[2::3], extent[1] + count * RECORD_OVERHEAD, side, rows[::3])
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
    def __init__(self, new_table: Callable[[], Table], task: TaskContext, holding: Holding) -> None:
        self._new_table = new_table
        self._task = task
        self._holding = holding
        self.runs: list[SpilledRun] = []
        self.hot_rows: Rows = []
        self.saw_nan = False

    async def load(self, pieces: AsyncIterator[Piece], depth: int, orders: dict[Any, int]) -> Table | None:
        """Returns the table if everything fitted. Otherwise the results are added to the runs."""
        table = self._new_table()
        async for piece in pieces:
            if (keys := piece.dict_keys()) is not piece.keys:
                piece, self.saw_nan = piece._replace(keys=keys), True
            grown = await table.add(piece)
            if piece.order:
                exhaust(map(orders.setdefault, piece.keys, piece.order))
            if self._holding.must_spill(grown) and table.can_spill() and depth < _MAX_DEPTH:
                break
        else:
            return table

        async def everything() -> AsyncIterator[Piece]:
            for held in table.contents():
                yield held._replace(order=[orders[key] for key in held.keys] if orders else ())
            table.clear()
            orders.clear()
            self._holding.spilled()
            async for piece in pieces:
                yield piece

        buckets = _Buckets(table, depth, self._task)
        await buckets.fill(everything())
        if isinstance(table, GroupTable):
            self.hot_rows += buckets.hot_rows(table)
        file = self._task.workspace.spill_file()
        for bucket in range(_BUCKETS):
            if (part := await self.load(buckets.read(bucket), depth + 1, orders)) is not None:
                rows: Iterator[Rows] = (
                    list(zip(map(orders.__getitem__, keys), keys, values, strict=True))
                    for keys, values in part.results()
                )
                self.runs.append(await SpilledRun(file).write(rows, self._task))
                part.clear()
                orders.clear()
                self._holding.release()
        return None


async def aggregate(
    pieces: AsyncIterator[Piece], new_table: Callable[[], Table], task: TaskContext
) -> Batches[tuple[Any, Any]]:
    with Holding(task.workspace.budget) as holding:
        aggregation = _Aggregation(new_table, task, holding)
        if (table := await aggregation.load(pieces, 0, {})) is not None:
            for keys, values in table.results():
                yield Pairs(original_keys(keys) if aggregation.saw_nan else keys, values)
            return
        runs = await few_enough(aggregation.runs, task)
        for rows in merge([*map(iter, runs), pieces_of(sorted(aggregation.hot_rows, key=first))]):
            yield Pairs(original_keys(row[1] for row in rows), [row[2] for row in rows])
