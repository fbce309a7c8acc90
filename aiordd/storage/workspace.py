"""What a task in a worker works with: its input blocks, its output, spill files and a budget."""

import os
import tempfile
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from aiordd.core.task import Metrics
from aiordd.storage.blocks import Block, BlockStore, BlockWriter, Extent, FrameFile, writing_scratch
from aiordd.storage.memory import Budget


class SpillFile(FrameFile):
    """Has no name, so it goes with its last reader, or with the process."""

    def __init__(self, folder: str, metrics: Metrics) -> None:
        with writing_scratch(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=1 << 16)  # noqa: SIM115
        super().__init__(file, folder)
        self._metrics = metrics
        weakref.finalize(self, FrameFile(file, folder).close)

    def append(self, frame: bytes) -> Extent:
        self._metrics.bytes_spilled += len(frame)
        return super().append(frame)


@dataclass
class Workspace:
    store: BlockStore
    budget: Budget
    metrics: Metrics
    output_name: str
    # The blocks with records for this task, in map order, by shuffle or cached node and partition.
    inputs: Mapping[tuple[int, int], Sequence[Sequence[Any]]]

    def create_output(self, segments: int) -> BlockWriter:
        return self.store.create(self.output_name, segments)

    def spill_file(self) -> SpillFile:
        return SpillFile(self.store.folder, self.metrics)

    async def read(self, source_id: int, index: int, segment: int) -> AsyncGenerator[bytes, None]:
        blocks = map(Block._make, self.inputs[source_id, index])
        async with aclosing(self.store.read_all(blocks, segment)) as frames:
            async for frame in frames:
                self.metrics.bytes_read += len(frame)
                yield frame
