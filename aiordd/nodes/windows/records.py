"""The records of one closed window, read from the blocks that its feed wrote."""

import math
import os
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgpack

from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.errors import BlockLostError, DataLostError
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.storage.blocks import Block
from aiordd.storage.codec import FRAME_BYTES, decode
from aiordd.storage.workspace import Workspace

_LARGEST_PARTITION = 32 << 20


@dataclass(eq=False)
class PaneBlock:
    """A block that holds a msgpack list of frames. It is removed when the last window drops this."""

    block: Block
    size: int


@dataclass(frozen=True)
class _WindowPartition(Partition):
    blocks: list[Block]


class WindowRecords(BuiltinNode[Any]):
    def __init__(self, blocks: list[PaneBlock], source: Node[Any], feed_id: int, parallelism: int) -> None:
        self._blocks = blocks
        self._parallelism = parallelism
        self.size = sum(block.size for block in blocks)
        self.feed_id = feed_id
        self.node_state.typed_like = (source,)
        # No lineage gives these records again, so no checkpoint of other records may stand in for them.
        self.node_state.arguments = (os.urandom(16),)

    def estimated_size(self, parents: Sequence[int]) -> int:
        return self.size

    async def get_partitions(self) -> Sequence[Partition]:
        blocks = [each.block for each in self._blocks]
        wanted = max(min(self.size // FRAME_BYTES, self._parallelism), self.size // _LARGEST_PARTITION, 1)
        share = math.ceil(len(blocks) / wanted)
        starts = range(0, len(blocks), share)
        return [_WindowPartition(index, blocks[start : start + share]) for index, start in enumerate(starts)]

    async def compute_batches(self, split: _WindowPartition, task: TaskContext) -> Batches[Any]:
        for block in split.blocks:
            try:
                async with aclosing(Workspace.of(task).store.read_all([(block, 0)])) as parts:
                    data = b"".join([part async for part in parts if part is not None])
            except BlockLostError:
                raise DataLostError(
                    "a block of this window is missing or damaged, and its source cannot be read again"
                ) from None
            task.metrics.bytes_read += len(data)
            frames, batch = msgpack.unpackb(data), []
            for number, frame in enumerate(frames, 1):
                batch += decode(frame)  # A slow source's frames hold a record each.
                if len(batch) >= BATCH_RECORDS // 4 or number == len(frames):
                    task.metrics.records_read += len(batch)
                    yield batch
                    batch = []

    def __getstate__(self) -> dict[str, Any]:
        return {"node_state": self.node_state}
