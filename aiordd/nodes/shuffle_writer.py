"""The map side of a shuffle."""

from contextlib import aclosing
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import Origin
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node, Partition
from aiordd.core.task import TaskContext
from aiordd.fusion.loop import Sink
from aiordd.nodes.combining import Coalesce
from aiordd.nodes.map_side import combined_pieces
from aiordd.nodes.packed import Packed, unpacked
from aiordd.nodes.steps import feed
from aiordd.nodes.unary import Unary
from aiordd.shipping.parcel import pack_node
from aiordd.shuffle.dealing import Bypass, Dealer
from aiordd.shuffle.pieces import encoder
from aiordd.shuffle.scatter import Scatter
from aiordd.storage.blocks import Output

# Fewer pieces than this cost too little to risk a second pass over an input that is larger than it looks.
_MANY_PIECES = 50_000
_BYTES_WORTH_A_PIECE = 4096
# Planning a task with more inputs would hold the loop for several slices.
_MOST_MAPS_A_DEALER = 256


class ShuffleWriter(Unary[Output]):
    """Its one record is the block that it wrote. It reads `packed`, if given, for the shuffle's parent."""

    def __init__(self, dependency: ShuffleDependency, packed: Node[Any] | None) -> None:
        super().__init__(packed or dependency.parent)
        self.reads_packed = packed is not None
        self.target = dependency.segmenter
        self.aggregator = dependency.map_side_aggregator
        self.serializer = dependency.serializer

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Output]:
        count = self.target.num_partitions
        with task.workspace.create_output(count) as block:

            def write(segment: int, frame: bytes, records: int) -> None:
                block.write(segment, frame)
                task.workspace.cuts[segment].append(records)
                task.metrics.records_written += records
                task.metrics.bytes_written += len(frame)

            scatter = Scatter(count, 2, write, task, encoder(self.serializer), task.workspace.earlier_cuts)
            await self._deal(Dealer(scatter, self.target, task), split, task)
            await scatter.finish()
            output = task.workspace.finish_output(block)
        yield [output]

    async def _deal(self, dealer: Dealer, split: Partition, task: TaskContext) -> None:
        if self.reads_packed:
            pieces = unpacked(self.parent, self.serializer, split, task)
        elif (aggregator := self.aggregator) is not None:
            # A lone value can stand for a combined one only if nothing has to be made of it first.
            bypass = Bypass(dealer, task) if aggregator.create_combiner is None else None
            pieces = combined_pieces(self.parent, aggregator, split, task, bypass)
        else:
            async with aclosing(feed(self.parent, split, task, Sink("dealt", dealer))) as slices:
                async for _ in slices:
                    await dealer.catch_up()
            return
        async with aclosing(pieces):
            async for piece in pieces:
                await dealer.add(piece)


async def writer_for(shuffle: ShuffleDependency, origin: Origin, parallelism: int) -> ShuffleWriter:
    """Each map task writes a piece for each segment, and each piece costs as much as dozens of records.

    So where both are many and the input is small, tasks only pack their pairs, and a few others deal them.
    """
    maps, segments = len(partitions_of(shuffle.parent)), shuffle.segmenter.num_partitions
    by_size = shuffle.parent.ledger.size_hint // (segments * _BYTES_WORTH_A_PIECE)
    dealers = max(parallelism, by_size, -(-maps // _MOST_MAPS_A_DEALER))
    source = shuffle.packed
    if maps * segments >= _MANY_PIECES and dealers <= maps // 4:
        packed = source or Packed(shuffle)
        source = Coalesce(packed, dealers)
        packed.ledger.origin = source.ledger.origin = origin
        pack_node(packed)
        await source.get_partitions()
    writer = ShuffleWriter(shuffle, source)
    writer.ledger.origin = origin
    return writer
