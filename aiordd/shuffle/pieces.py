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
        async for frame in frames:
            rows = decode(frame) if serializer is None else [*chain.from_iterable(serializer.loads(frame))]
            task.metrics.records_read += len(rows) // 2
            yield Piece.of_rows(rows, len(frame), side)
            await task.pause()
