"""Writing a partition to a block, and reading it back. A cache holds pickles, so edits cannot reach it."""

from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.lineage import narrow_parents_of, parents_first
from aiordd.core.node import Node, Partition, Pinning
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary
from aiordd.shipping.parcel import pack_node
from aiordd.storage.blocks import Output
from aiordd.storage.codec import Framer, decode


def may_differ(node: Node[Any]) -> bool:
    """Whether `node` is known to give other records if it runs again: it makes calls, or draws at random."""
    if node.indeterminate:
        return True
    return isinstance(node, Unary) and hasattr(node, "function") and pack_node(node).draws


def calls_out(node: Node[Any]) -> bool:
    """Whether reading `node` twice would run such a step twice."""
    return any(map(may_differ, parents_first(node, narrow_parents_of)))


class Snapshot(Unary[Any]):
    """The parent's records, for readers that must all get the same. `pins` says when they are kept."""

    def __init__(self, parent: Node[Any], pins: Pinning) -> None:
        super().__init__(parent, keeps_keys=True)
        self.pins = pins

    def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        return self.parent.batches(split, task)


class CacheWriter(Unary[Output]):
    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Output]:
        workspace = task.workspace
        framer = Framer(cuts=workspace.earlier_cuts.get(0, ()))
        with workspace.create_output(1) as block:
            async with aclosing(framer.all_frames(self.parent.batches(split, task))) as frames:
                async for frame, count in frames:
                    block.write(0, frame)
                    workspace.cuts[0].append(count)
                    task.metrics.records_written += count
                    task.metrics.bytes_written += len(frame)
                    await task.pause()
            output = workspace.finish_output(block)
        yield [output]


class CachedBlocks(Node[Any]):
    """Takes a cached node's place in a task."""

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(task.workspace.read(self.ledger.id, split.index, segmented=False)) as frames:
            async for frame in frames:
                batch = decode(frame)
                task.metrics.records_read += len(batch)
                yield batch
