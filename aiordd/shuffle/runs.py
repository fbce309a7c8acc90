"""Sorted runs, in memory or spilled, and their stable merge."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from aiordd.core.partitioner import ordering_keys
from aiordd.core.task import TaskContext
from aiordd.storage.blocks import Extent
from aiordd.storage.codec import Framer, decode
from aiordd.storage.workspace import SpillFile, Workspace

# A row is a tuple that starts with what it is sorted by.
Rows = list[tuple[Any, ...]]

first = itemgetter(0)

_CHUNK_ROWS = 2048
_RUN_FRAME_BYTES = 64 * 1024
_MAX_FAN_IN = 128


def in_chunks(rows: Rows) -> Iterator[Rows]:
    return (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))


class SpilledRun:
    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._extents: list[Extent] = []
        self._framer = Framer(size=_RUN_FRAME_BYTES)
        self.largest_frame = 0

    async def write(self, chunks: Iterator[Rows], task: TaskContext) -> "SpilledRun":
        for rows in chunks:
            for frame, _ in self._framer.frames(rows):
                self._extents.append(self._file.append(frame))
                self.largest_frame = max(self.largest_frame, len(frame))
                await task.pause()
        return self

    def __iter__(self) -> Iterator[Rows]:
        return (decode(self._file.read(extent)) for extent in self._extents)


def _cut(rows: Rows, bound: Any, with_equals: bool, descending: bool) -> int:
    if not descending:
        return (bisect_right if with_equals else bisect_left)(rows, bound, key=first)
    if with_equals:
        return bisect_left(rows, True, key=lambda row: bool(row[0] < bound))
    return bisect_left(rows, True, key=lambda row: not bound < row[0])


def merge(runs: Sequence[Iterator[Rows]], descending: bool = False) -> Iterator[Rows]:
    """Merges a chunk at a time, with the comparing left to `list.sort`. Of equals, earlier runs go first."""
    heads = [(rows, run) for run in runs if (rows := next(run, []))]
    while len(heads) > 1:
        with ordering_keys():
            ends = [rows[-1][0] for rows, _ in heads]
            # Nothing unread can come before the chunk that ends soonest.
            soonest = (max if descending else min)(range(len(ends)), key=ends.__getitem__)
            merged: Rows = []
            for position, (rows, _) in enumerate(heads):
                end = len(rows)
                if position != soonest:
                    end = _cut(rows, ends[soonest], position < soonest, descending)
                merged += rows[:end]
                del rows[:end]
            merged.sort(key=first, reverse=descending)
        yield merged
        heads = [(rest, run) for rows, run in heads if (rest := rows or next(run, []))]
    for rows, run in heads:
        yield rows
        yield from run


async def few_enough(runs: list[SpilledRun], task: TaskContext, descending: bool = False) -> list[SpilledRun]:
    """Merges neighbouring runs until a frame of each fits in memory at once."""
    room = max(Workspace.of(task).memory_pool.size // 6, 32 * _RUN_FRAME_BYTES)
    while True:
        groups: list[list[SpilledRun]] = [[]]
        for run in runs:
            size = run.largest_frame + sum(other.largest_frame for other in groups[-1])
            if len(groups[-1]) >= (2 if size > room else _MAX_FAN_IN):
                groups.append([])
            groups[-1].append(run)
        if len(groups) == 1:
            return runs
        file = Workspace.of(task).spill_file()
        runs = [await SpilledRun(file).write(merge([*map(iter, g)], descending), task) for g in groups]
