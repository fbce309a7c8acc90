"""Datasets made from what the driver already has: ranges, collections and async generators."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from aiordd.core.batches.arrays import from_numpy, load_arrow, np
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.refill import all_records
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.batches.vector import MOST_ROWS, Vector
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import OneToOneDependency
from aiordd.core.node_state import Partition, numbered
from aiordd.core.pacing import SLICE
from aiordd.core.scan import WORTH_COLUMNS, Scan
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.storage.codec import FRAME_BYTES, FRAME_RECORDS, Framer, decode

T = TypeVar("T")

# A collection this small travels with its tasks, which saves a round trip.
_SMALL_RECORDS = 4096
_SMALL_BYTES = 64 * 1024
_RECORD_BYTES = 16


def _share(size: int, index: int, count: int) -> slice:
    return slice(index * size // count, (index + 1) * size // count)


class Empty(BuiltinNode[Any]):
    on = "anywhere"

    async def get_partitions(self) -> Sequence[Partition]:
        return []


class Range(BuiltinNode[int]):
    on = "anywhere"

    def __init__(self, numbers: range, count: int) -> None:
        self.numbers = numbers
        self.count = count
        # A Python loop takes about as long for a number as for a byte of text.
        self.takes_scans = (
            max(abs(numbers.start), abs(numbers.stop), abs(numbers.step)) < 2**62
            and len(numbers) >= WORTH_COLUMNS
        )

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool:
        return bool(self.takes_scans and scan.as_columns)

    def estimated_size(self, parents: Sequence[int]) -> int:
        return len(self.numbers) * _RECORD_BYTES

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[int]:
        numbers = self.numbers[_share(len(self.numbers), split.index, self.count)]
        size = 4 * BATCH_RECORDS
        if in_columns := self.on_columns(self.scan, ()):
            size *= 4
            await load_arrow()
        for start in range(0, len(numbers), size):
            batch = numbers[start : start + size]
            task.metrics.records_read += len(batch)
            task.reading(self, split).made = (start + len(batch)) / len(numbers)
            yield (
                Vector(from_numpy(batch.start + batch.step * np.arange(len(batch)))) if in_columns else batch
            )


class _Frames(BuiltinNode[bytes]):
    """Pickles a collection as it is first read. Jobs only ever see copies of the caller's records."""

    on = "loop"
    indeterminate = False

    def __init__(self, records: Sequence[Any], count: int) -> None:
        self.records = records
        self.count = count
        self._frames: list[list[bytes]] = [[] for _ in range(count)]
        # For each partition: 0, and how many of its records lie before the end of each frame.
        self._ends = [[0] for _ in range(count)]
        self._framer = Framer(seconds=SLICE / 2)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(self.count)

    def estimated_size(self, parents: Sequence[int]) -> int:
        return self.records.size if isinstance(self.records, Columns) else len(self.records) * _RECORD_BYTES

    def frame(self, index: int, position: int) -> bytes | None:
        frames, ends = self._frames[index], self._ends[index]
        if position == len(frames):
            share = _share(len(self.records), index, self.count)
            start = share.start + ends[-1]
            if start == share.stop:
                return None
            if isinstance(self.records, Columns):
                some = next(self.records[start : min(share.stop, start + MOST_ROWS)].in_frames(FRAME_BYTES))
                frame, count = dumps(some), len(some)
            else:
                some = self.records[start : min(share.stop, start + FRAME_RECORDS)]
                frame, count = next(self._framer.frames(some))
            frames.append(frame)
            ends.append(ends[-1] + count)
        return frames[position]

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[bytes]:
        position, share = 0, _share(len(self.records), split.index, self.count)
        while (frame := self.frame(split.index, position)) is not None:
            position += 1
            task.reading(self, split).made = self._ends[split.index][position] / (share.stop - share.start)
            yield [frame]


@dataclass(frozen=True)
class _SmallPartition(Partition):
    frames: list[bytes]


class Collection(BuiltinNode[T]):
    on = "anywhere"

    def __init__(self, records: Iterable[T], count: int) -> None:
        if not isinstance(records, Columns):
            records = all_records(records) if isinstance(records, Iterator) else list(records)
        self.source = _Frames(records, count)
        self.dependencies = [OneToOneDependency(self.source)]

    async def get_partitions(self) -> Sequence[Partition]:
        source, size = self.source, 0
        if len(source.records) > _SMALL_RECORDS:
            return numbered(source.count)
        partitions = [_SmallPartition(index, []) for index in range(source.count)]
        for partition in partitions:
            while (frame := source.frame(partition.index, len(partition.frames))) is not None:
                partition.frames.append(frame)
                if (size := size + len(frame)) > _SMALL_BYTES:
                    return numbered(source.count)
        return partitions

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[T]:
        def records(frame: bytes) -> Sequence[T]:
            batch: list[T] = decode(frame)
            task.metrics.records_read += len(batch)
            return batch

        if isinstance(split, _SmallPartition):
            for position, frame in enumerate(split.frames, 1):
                task.reading(self, split).made = position / len(split.frames)
                yield records(frame)
            return
        async with aclosing(self.source.batches(split, task)) as batches:
            async for frames in batches:
                for frame in frames:
                    yield records(frame)

    def __getstate__(self) -> dict[str, Any]:
        return {"node_state": self.node_state, "source": self.source}


class Generators(BuiltinNode[T]):
    on = "loop"
    may_subscribe = True

    def __init__(self, functions: Sequence[Callable[[], AsyncIterator[T]]], replayable: bool) -> None:
        self.functions = functions
        self.replayable = replayable
        # Any of them may be endless, so none can wait for another to finish.
        self.width = len(functions)

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(len(self.functions))

    def compute(self, split: Partition, task: TaskContext) -> AsyncIterator[T]:
        records = self.functions[split.index]()
        if not hasattr(records, "__aiter__"):
            if inspect.iscoroutine(records):
                records.close()
            raise TypeError(
                f"a function given to from_generators returned {type(records).__name__!r}; "
                "it must return an async generator, as an `async def` with `yield` does"
            )
        return records

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[T]:
        async with aclosing(super().compute_batches(split, task)) as batches:
            async for batch in batches:
                task.metrics.records_read += len(batch)
                yield batch
