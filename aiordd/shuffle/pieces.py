"""Pairs as columns: the form in which they cross a shuffle."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from itertools import chain
from operator import countOf
from typing import Any, NamedTuple

from aiordd.core.dependency import Serializer, ShuffleDependency
from aiordd.core.keys import dict_keys
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.storage.codec import decode
from aiordd.storage.memory import RECORD_OVERHEAD

# Tiny frames, from many map tasks, are handled together; but not so many that a slice is overrun.
_SMALLEST_PIECE = 16 * 1024
_FRAME_COST = 128
_FEWEST_JOINED = 16
_SHORT_KEY = 40


class Piece(NamedTuple):
    keys: Sequence[Any]
    values: Sequence[Any]
    # Roughly what they take in memory.
    size: int
    # Which input of a cogroup they come from.
    side: int = 0
    # Each pair's place in the input, once a spill has parted it from its neighbours.
    order: Sequence[int] = ()
    # Whether the keys are known to be strings, which need no check.
    textual: bool = False

    @classmethod
    def of_rows(cls, rows: list[Any], frame_size: int = 0, side: int = 0) -> "Piece":
        return cls(rows[::2], rows[1::2], frame_size + len(rows) // 2 * RECORD_OVERHEAD, side)

    def dict_keys(self) -> Sequence[Any]:
        return self.keys if self.textual else dict_keys(self.keys)

    def rows(self) -> list[Any]:
        rows = [None] * (2 * len(self.keys))
        rows[::2], rows[1::2] = self.keys, self.values
        return rows


def _are_short_strings(keys: list[Any]) -> bool:
    # A long key may be one object in many pairs, which pickle writes once.
    return countOf(map(type, keys), str) == len(keys) and sum(map(len, keys)) <= _SHORT_KEY * len(keys)


def _encode(rows: list[Any]) -> bytes:
    """Short strings go as one text, which is made and taken apart in half the time."""
    if len(rows) >= 2 * _FEWEST_JOINED and type(rows[0]) is str and _are_short_strings(keys := rows[::2]):
        text = "\0".join(keys)
        if text.count("\0") == len(keys) - 1:
            return dumps((text, rows[1::2]))
    return dumps(rows)


def encoder(serializer: Serializer | None) -> Callable[[Any], bytes]:
    if serializer is None:
        return _encode
    return lambda rows: serializer.dumps(list(zip(rows[::2], rows[1::2], strict=True)))


def decoded(frames: Sequence[bytes], serializer: Serializer | None, side: int = 0) -> Piece:
    keys: list[Any] = []
    values: list[Any] = []
    textual = True
    for frame in frames:
        rows = decode(frame) if serializer is None else list(chain.from_iterable(serializer.loads(frame)))
        if type(rows) is tuple:
            keys += rows[0].split("\0")
            values += rows[1]
        else:
            keys += rows[::2]
            values += rows[1::2]
            textual = False
    return Piece(keys, values, sum(map(len, frames)) + len(keys) * RECORD_OVERHEAD, side, (), textual)


async def read_pieces(
    dependency: ShuffleDependency, segment: int, task: TaskContext, side: int = 0
) -> AsyncGenerator[Piece, None]:
    """One segment of a shuffle, in map order."""
    async with aclosing(task.workspace.read(dependency.id, segment, segmented=True)) as frames:
        held: list[bytes] = []
        size = 0
        while True:
            if (frame := await anext(frames, None)) is not None:
                held.append(frame)
                size += len(frame) + _FRAME_COST
            if size >= _SMALLEST_PIECE or (frame is None and held):
                piece, held, size = decoded(held, dependency.serializer, side), [], 0
                task.metrics.records_read += len(piece.keys)
                yield piece
                await task.pause()
            if frame is None:
                return
