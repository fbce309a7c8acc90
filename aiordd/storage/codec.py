"""Cuts records into frames: pickles small enough to make or read within a time slice."""

import pickle
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from time import perf_counter
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.pacing import SLICE
from aiordd.core.task import current_task
from aiordd.shipping.pickling import dumps
from aiordd.storage.shared_objects import SharedObjects

FRAME_BYTES = 256 * 1024
FRAME_RECORDS = 8192


def decode(frame: bytes) -> Any:
    records, task = pickle.loads(frame), current_task.get()
    if task is None or not task.may_edit or type(records) is not list:
        return records
    task.shared_objects = task.shared_objects or SharedObjects()
    return task.shared_objects.part(records)


class Framer:
    """Learns from each frame how many records the next should hold.

    That depends on timing. So a task that runs again is given the first run's `cuts`, the count of records
    in each frame. If its records are the same, so are its frames and their checksums.
    """

    def __init__(
        self,
        encode: Callable[[Any], bytes] = dumps,
        seconds: float = 2 * SLICE,
        size: int = FRAME_BYTES,
        cuts: Sequence[int] = (),
    ) -> None:
        self._cuts = deque(cuts)
        self._uncut: Sequence[Any] = ()
        self._size = size
        self._encode = encode
        self._seconds = seconds
        self._count = 32
        self.record_bytes = 0.0

    def frames(self, items: Sequence[Any], width: int = 1) -> Iterator[tuple[bytes, int]]:
        """Yields each frame with its count of records, where a record is `width` items in a row."""
        start = 0
        if self._uncut:
            items, self._uncut = [*self._uncut, *items], ()
        while self._cuts:
            if (end := start + self._cuts[0] * width) > len(items):
                self._uncut = items[start:]
                return
            yield self._encode(items[start:end]), self._cuts.popleft()
            start = end
        while start < len(items):
            piece = items[start : start + self._count * width]
            began = perf_counter()
            frame = self._encode(piece)
            count = len(piece) // width
            self.record_bytes = len(frame) / count
            fitting = self._size / self.record_bytes
            if count > 256:  # Below that, the time is not the records'.
                fitting = min(fitting, max(count * self._seconds / (perf_counter() - began), 256))
            self._count = max(1, int(min(fitting, FRAME_RECORDS, max(16 * count, self._count))))
            if count == 1 or len(frame) <= 8 * self._size:  # Or else it is cut again, smaller.
                start += len(piece)
                yield frame, count

    def rest(self, width: int = 1) -> Iterator[tuple[bytes, int]]:
        """What is left at the end, if there were fewer records than the cuts foretold."""
        self._cuts.clear()
        return self.frames((), width)

    async def all_frames(
        self, batches: Batches[Any], width: int = 1, note_cut: Callable[[int], object] = bool
    ) -> AsyncGenerator[tuple[bytes, int], None]:
        """Arrow data is cut by size alone, so later steps get the same batches on any run."""
        async with aclosing(batches):
            async for batch in batches:
                if not isinstance(batch, Vector):
                    for frame in self.frames(batch, width):
                        note_cut(frame[1])
                        yield frame
                    continue
                for frame in self.rest(width) if self._uncut else ():
                    note_cut(frame[1])
                    yield frame
                for some in batch.in_batches():
                    yield dumps(some), len(some)
        for frame in self.rest(width):
            note_cut(frame[1])
            yield frame
