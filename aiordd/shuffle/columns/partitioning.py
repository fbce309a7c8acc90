"""Sends a map task's arrays of pairs to their segments."""

from collections.abc import Callable

from aiordd.core.batches.arrays import Array, end_to_end
from aiordd.core.batches.pairs import as_pairs
from aiordd.core.batches.vector import Vector
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.shuffle.columns.gathering import column_room
from aiordd.shuffle.columns.keys import pairs_in
from aiordd.shuffle.columns.placement import split_up
from aiordd.shuffle.partitioning import ShufflePartitioner

_MOST_HELD = 8 * 2**20
# A frame of Arrow data costs as much as this many pickled pairs.
_PAIRS_WORTH_A_FRAME = 32
_WIDE_PAIR = 512


def _is_wide(pairs: Array) -> bool:
    """Such pairs cost little but copying, of which arrays do more."""
    return bool(pairs.nbytes > _WIDE_PAIR * len(pairs))


class ColumnPartitioner:
    """A `ColumnSink`. It takes turns with `rows`, so that each segment's pairs stay in order."""

    def __init__(
        self,
        rows: ShufflePartitioner,
        write: Callable[[int, bytes, int], None],
        task: TaskContext,
        takes_arrays: bool,
    ) -> None:
        self._rows, self._write, self._task, self._takes_arrays = rows, write, task, takes_arrays
        self._count = rows.partitioner.num_partitions
        self._held: list[Array] = []
        self._bytes = 0

    async def take(self, rows: Array) -> None:
        pairs = pairs_in(rows)
        if self._held and self._held[0].type != pairs.type:
            await self.flush()
        self._held.append(pairs)
        self._bytes += pairs.nbytes
        if _is_wide(pairs) or self._bytes >= min(_MOST_HELD, column_room(self._task) // 2):
            await self.flush()

    async def flush(self) -> None:
        if not self._held:
            return
        pairs, self._held, self._bytes = end_to_end(self._held), [], 0
        await self._rows.catch_up()
        if not self._takes_arrays or _is_wide(pairs) or len(pairs) < _PAIRS_WORTH_A_FRAME * self._count:
            for some in as_pairs(Vector(pairs)):
                await self._rows.add(some)
            return
        await self._rows.writer.flush()
        async for segment, own in self._task.own(split_up(pairs, self._rows.partitioner, self._task)):
            for vector in Vector(own).in_batches():
                self._write(segment, dumps(vector), len(vector))
                await self._task.pause()
