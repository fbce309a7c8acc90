"""Writing a partition to a block, and reading it back. A cache holds pickles, so edits cannot reach it."""

from contextlib import aclosing
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode, Pinning
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary
from aiordd.storage.blocks import MapStatus
from aiordd.storage.codec import Framer, decode
from aiordd.storage.workspace import Workspace


class Snapshot(Unary[Any]):
    """The parent's records, for readers that must all get the same. `pins` says when they are kept."""

    passes_columns = True

    def __init__(self, parent: Node[Any], pins: Pinning | None = None) -> None:
        super().__init__(parent, keeps_keys=True)
        self.pins = pins

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        return task.open(self.parent, split, any_form=True)


class CacheWriter(Unary[MapStatus]):
    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[MapStatus]:
        workspace = Workspace.of(task)
        framer = Framer(cuts=workspace.earlier_cuts.get(0, ()))
        with workspace.create_output(1) as block:
            async with aclosing(
                framer.all_frames(task.open(self.parent, split, any_form=True), 1, workspace.cuts[0].append)
            ) as frames:
                async for frame, count in frames:
                    block.write(0, frame)
                    task.metrics.records_written += count
                    task.metrics.bytes_written += len(frame)
                    await task.pause()
            output = workspace.finish_output(block)
        yield [output]


class CachedBlocks(BuiltinNode[Any]):
    """Takes a cached node's place in a task."""

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(
            Workspace.of(task).read(self.node_state.id, split.index, segmented=False)
        ) as frames:
            async for frame in frames:
                batch = decode(frame)
                task.metrics.records_read += len(batch)
                yield batch
