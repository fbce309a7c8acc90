"""Writing a partition to a block, and reading it back. A cache holds pickles, so edits cannot reach it."""

from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.lineage import narrow_parents_of, parents_first
from aiordd.core.node import Node, Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary
from aiordd.storage.blocks import Output
from aiordd.storage.codec import Framer, decode


def calls_out(node: Node[Any]) -> bool:
    """Whether reading `node` twice would make async or loop steps run twice."""
    return any(ancestor.indeterminate for ancestor in parents_first(node, narrow_parents_of))


class Snapshot(Unary[Any]):
    """Keeps the parent's records for a node that reads them in two jobs."""

    def __init__(self, parent: Node[Any]) -> None:
        super().__init__(parent, keeps_keys=True)
        self.ledger.level = "disk"

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        return self.parent.batches(split, task)


class CacheWriter(Unary[Output]):
    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Output]:
        framer = Framer()
        with task.workspace.create_output(1) as block:
            async with self.read(split, task) as batches:
                async for batch in batches:
                    task.metrics.records_written += len(batch)
                    for frame, _ in framer.frames(batch):
                        block.write(0, frame)
                        task.metrics.bytes_written += len(frame)
                        await task.pause()
            output = block.finish()
        yield [output]


class CachedBlocks(Node[Any]):
    """Takes a cached node's place in a task."""

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(task.workspace.read(self.ledger.id, split.index, segmented=False)) as frames:
            async for frame in frames:
                batch = decode(frame)
                task.metrics.records_read += len(batch)
                yield batch
