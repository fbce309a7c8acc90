"""Pairs as the frames of a shuffle's blocks."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any

from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import Serializer, ShuffleDependency
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.storage.codec import decode
from aiordd.storage.workspace import Workspace

# Tiny frames, from many map tasks, are handled together; but not so many that a slice is overrun.
_SMALLEST_BATCH = 16 * 1024
_FRAME_COST = 128


def encoder(serializer: Serializer | None) -> Callable[[Any], bytes]:
    if serializer is None:
        return dumps
    return lambda rows: serializer.dumps(list(zip(rows[::2], rows[1::2], strict=True)))


def decoded(frames: Sequence[bytes], serializer: Serializer | None) -> Iterator[Pairs | Vector]:
    flat: list[Any] = []
    size = 0
    for frame in frames:
        items = decode(frame) if serializer is None else chain.from_iterable(serializer.loads(frame))
        if not isinstance(items, Vector):
            flat += items
            size += len(frame)
            continue
        if flat:
            yield Pairs.of_flat(flat, size)
        flat, size = [], 0
        yield items
    if flat:
        yield Pairs.of_flat(flat, size)


async def read_pairs(
    dependency: ShuffleDependency, segment: int, task: TaskContext
) -> AsyncGenerator[Pairs | Vector, None]:
    """One segment of a shuffle, in map order."""
    async with aclosing(Workspace.of(task).read(dependency.id, segment, segmented=True)) as frames:
        held: list[bytes] = []
        size = 0
        while True:
            if (frame := await anext(frames, None)) is not None:
                held.append(frame)
                size += len(frame) + _FRAME_COST
            if size >= _SMALLEST_BATCH or (frame is None and held):
                for pairs in decoded(held, dependency.serializer):
                    task.metrics.records_read += len(pairs)
                    yield pairs
                held, size = [], 0
                await task.pause()
            if frame is None:
                return
