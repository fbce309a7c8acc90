"""Pairs as columns: the form in which they cross a shuffle."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from itertools import chain
from typing import Any, NamedTuple

from aiordd.core.dependency import Serializer, ShuffleDependency
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.storage.codec import decode
from aiordd.storage.memory import RECORD_OVERHEAD

# Tiny frames, from many map tasks, are handled together; but not so many that a slice is overrun.
_SMALLEST_PIECE = 16 * 1024
_FRAME_COST = 128


class Piece(NamedTuple):
    keys: Sequence[Any]
    values: Sequence[Any]
    # Roughly what they take in memory.
    size: int
    # Which input of a cogroup they come from.
    side: int = 0
    # Each pair's place in the input, once a spill has parted it from its neighbours.
    order: Sequence[int] = ()

    @classmethod
    def of_rows(cls, rows: list[Any], frame_size: int = 0, side: int = 0) -> "Piece":
        return cls(rows[::2], rows[1::2], frame_size + len(rows) // 2 * RECORD_OVERHEAD, side)


def encoder(serializer: Serializer | None) -> Callable[[Any], bytes]:
    if serializer is None:
        return dumps
    return lambda rows: serializer.dumps(list(zip(rows[::2], rows[1::2], strict=True)))


async def read_pieces(
    dependency: ShuffleDependency, segment: int, task: TaskContext, side: int = 0
) -> AsyncGenerator[Piece, None]:
    """One segment of a shuffle, in map order."""
    serializer = dependency.serializer
    async with aclosing(task.workspace.read(dependency.id, segment, segment)) as frames:
        rows: list[Any] = []
        size = 0
        while True:
            if (frame := await anext(frames, None)) is not None:
                rows += decode(frame) if serializer is None else chain.from_iterable(serializer.loads(frame))
                size += len(frame) + _FRAME_COST
            if size >= _SMALLEST_PIECE or (frame is None and rows):
                task.metrics.records_read += len(rows) // 2
                yield Piece.of_rows(rows, size, side)
                rows, size = [], 0
                await task.pause()
            if frame is None:
                return
