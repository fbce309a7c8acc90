"""What a task in a worker works with: its input blocks, its output, spill files and memory."""

import os
import weakref
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

import msgpack

from aiordd.core.lifetimes import close_quietly
from aiordd.core.task import Metrics
from aiordd.shipping.pickling import dumps
from aiordd.storage.blocks import (
    Block,
    BlockStore,
    BlockWriter,
    Extent,
    FrameFile,
    MapStatus,
    Segment,
    writing_scratch,
)
from aiordd.storage.codec import decode
from aiordd.storage.memory import MemoryPool

# In `Workspace.cuts`, beside the block's segments: the frames inside a packed block, and a streamed result's.
PACKED, STREAMED = -1, -2


def pack_cuts(cuts: Mapping[int, Sequence[int]]) -> bytes:
    return msgpack.packb(list(cuts.items()))  # type: ignore[no-any-return]


def unpack_cuts(data: bytes) -> dict[int, list[int]]:
    return dict(msgpack.unpackb(data)) if data else {}


class SpillFile(FrameFile):
    """Has no name, so it goes with its last reader, or with the process."""

    def __init__(self, folder: str, metrics: Metrics) -> None:
        import tempfile  # Late, for a quick start.

        with writing_scratch(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=1 << 16)  # noqa: SIM115
        super().__init__(file, folder)
        self._metrics = metrics
        weakref.finalize(self, FrameFile(file, folder).close)

    def put(self, records: list[Any]) -> Callable[[], list[Any]]:
        extent = self.append(dumps(records))
        return lambda: decode(self.read(extent))

    def append(self, frame: bytes) -> Extent:
        self._metrics.bytes_spilled += len(frame)
        return super().append(frame)


@dataclass
class Workspace:
    """One task's share of its worker: the blocks that it reads and writes, spill files and memory."""

    store: BlockStore
    memory_pool: MemoryPool
    metrics: Metrics
    output_name: str
    # The blocks with records for this task, in map order, by shuffle or cached node and partition.
    inputs: Mapping[tuple[int, int], Sequence[Sequence[Any]]]
    # The segments that make up each partition of each shuffle.
    segments: Mapping[tuple[int, int], Sequence[int]]
    # The records in each frame, by segment: in the run that this one repeats, and in this one.
    earlier_cuts: Mapping[int, Sequence[int]]
    cuts: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    # For each source, which of the filled inputs its store will give next, and the frames.
    _reading: dict[int, tuple[int, AsyncGenerator[bytes | None, None]]] = field(default_factory=dict)
    # For each of the filled inputs that has been opened, the share of it that has been read.
    _shares: dict[tuple[int, int], float] = field(default_factory=dict)

    @staticmethod
    def of(task: Any) -> "Workspace":
        """Only a task in a worker has one."""
        workspace: Workspace = task.workspace
        return workspace

    def create_output(self, segments: int) -> BlockWriter:
        return self.store.create(self.output_name, segments)

    def finish_output(self, block: BlockWriter) -> MapStatus:
        return block.finish(pack_cuts(self.cuts))

    def spill_file(self) -> SpillFile:
        return SpillFile(self.store.folder, self.metrics)

    @cached_property
    def _filled(self) -> list[tuple[int, int]]:
        return sorted(key for key, blocks in self.inputs.items() if blocks)

    def _segments_from(self, position: int, segmented: bool) -> Iterator[Segment]:
        source_id = self._filled[position][0]
        for key in takewhile(lambda key: key[0] == source_id, islice(self._filled, position, None)):
            for block in self.inputs[key]:
                yield Block._make(block), key[1] if segmented else 0

    async def read(self, source_id: int, index: int, *, segmented: bool) -> AsyncGenerator[bytes, None]:
        """One segment of a shuffle, or one cached partition.

        The store is asked for the source's later ones too, so that a cluster can fetch many at once.
        """
        if not (blocks := self.inputs[source_id, index]):
            return
        position = bisect_left(self._filled, (source_id, index))
        expected, frames = self._reading.pop(source_id, (None, None))
        try:
            if frames is None or expected != position:
                await close_quietly(frames)
                frames = self.store.read_all(self._segments_from(position, segmented))
            for done, (_, _, size) in enumerate(blocks):
                read = 0
                while (frame := await anext(frames)) is not None:
                    read += len(frame)
                    self.metrics.bytes_read += len(frame)
                    self._shares[source_id, index] = (done + read / size) / len(blocks)
                    yield frame
            self._shares[source_id, index] = 1
            if source_id not in self._reading:
                self._reading[source_id], frames = (position + 1, frames), None
        finally:
            await close_quietly(frames)

    def blocks_read(self) -> tuple[float, float]:
        """Two shares of the inputs: those before the one that each source is at, and all that is read."""
        count, sources = len(self._filled) or 1, {source_id for source_id, _ in self._shares}
        return (len(self._shares) - len(sources)) / count, sum(self._shares.values()) / count

    async def close(self) -> None:
        while self._reading:
            await close_quietly(self._reading.popitem()[1][1])
