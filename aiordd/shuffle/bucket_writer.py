"""Sorts rows into buckets, and writes each bucket as frames."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from time import perf_counter
from typing import Any

from aiordd.core.batches.pairs import RECORD_OVERHEAD
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.storage.codec import Framer
from aiordd.storage.memory import WATCH_SECONDS, resident_at_most
from aiordd.storage.workspace import Workspace

_BYTES_PER_BUCKET = 64 * 1024
# Enough to pay for a frame. With more, rows leave the CPU's cache before they are pickled.
_ROWS_PER_BUCKET = 192


def exhaust(iterable: Iterable[object]) -> None:
    """Runs a `map` for its effects, with no Python code for each item."""
    deque(iterable, maxlen=0)


class BucketWriter:
    """Holds rows until a frame is worth writing.

    A bucket is one flat list with `width` items to a row, which pickles far faster than tuples.
    """

    def __init__(
        self,
        buckets: int,
        width: int,
        write: Callable[[int, bytes, int], None],
        task: TaskContext,
        encode: Callable[[Any], bytes] = dumps,
        cuts: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self.buckets: list[list[Any]] = [[] for _ in range(buckets)]
        self._width = width
        self._write = write
        self._task = task
        self._framer = Framer(encode)
        self._repeaters = {n: Framer(encode, cuts=some) for n, some in (cuts or {}).items() if n >= 0}
        self._room = min(Workspace.of(task).memory_pool.size // 8, max(buckets, 16) * _BYTES_PER_BUCKET)
        self._held = 0
        # It starts low, since nothing is known yet about the size of a record.
        self._limit = 16
        self._next_look = perf_counter() + WATCH_SECONDS
        self._resident = 0

    async def add(self, targets: Iterable[int], *columns: Sequence[Any]) -> None:
        exhaust(map(list.extend, map(self.buckets.__getitem__, targets), zip(*columns, strict=True)))
        await self._holds(self._held + len(columns[0]))

    async def recount(self) -> None:
        """For a caller that has put rows in the buckets itself."""
        await self._holds(sum(map(len, self.buckets)) // self._width)

    async def _holds(self, rows: int) -> None:
        self._held = rows
        if self._held >= self._limit or self._is_swelling():
            await self.flush()

    def _is_swelling(self) -> bool:
        """Whether memory grows much faster than the last records' size foretold."""
        if perf_counter() < self._next_look:
            return False
        self._next_look = perf_counter() + WATCH_SECONDS
        self._resident = self._resident or resident_at_most()
        return resident_at_most() > self._resident + 2 * self._room

    async def flush(self) -> None:
        size = 0
        for index, bucket in compress(enumerate(self.buckets), self.buckets):
            for frame, count in self._repeaters.get(index, self._framer).frames(bucket, self._width):
                self._write(index, frame, count)
                size += len(frame)
                if self._task.clock.due:
                    self._task.clock.due = False
                    await self._task.pause()
            bucket.clear()
        if self._held:
            fitting = int(self._room / (size / self._held + RECORD_OVERHEAD))
            self._limit = min(fitting, 64 * self._held, max(len(self.buckets), 64) * _ROWS_PER_BUCKET)
        self._held = self._resident = 0

    async def finish(self) -> None:
        await self.flush()
        for index, framer in self._repeaters.items():
            for frame, count in framer.rest(self._width):
                self._write(index, frame, count)
