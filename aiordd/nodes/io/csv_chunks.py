"""Encodes rows for a download where they are made, so that the loop has only bytes to pass on."""

from contextlib import aclosing
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.formats.csv.chunks import Chunk, CsvEncoder
from aiordd.nodes.unary import Unary, beside

_ROWS_ON_LOOP, _ROWS_IN_WORKER = 256, 2048


class CsvChunks(Unary[Chunk]):
    def __init__(self, parent: Node[Any], encoder: CsvEncoder) -> None:
        super().__init__(parent, on=beside(parent))
        self.encoder = encoder

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Chunk]:
        size = _ROWS_ON_LOOP if self.on == "loop" else _ROWS_IN_WORKER
        async with aclosing(task.open(self.parent, split, any_form=True)) as batches:
            async for batch in batches:
                for start in range(0, len(batch), size):
                    yield [self.encoder.chunk(batch[start : start + size])]
