"""The map side of a shuffle."""

from contextlib import aclosing
from typing import Any

from aiordd.compiler.fused_loop import Sink
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.nodes.narrow.steps import feed
from aiordd.nodes.unary import Unary
from aiordd.nodes.wide.map_side import combined_pairs
from aiordd.nodes.wide.packed import unpacked
from aiordd.shuffle.bucket_writer import BucketWriter
from aiordd.shuffle.columns.partitioning import ColumnPartitioner
from aiordd.shuffle.encoding import encoder
from aiordd.shuffle.partitioning import ShufflePartitioner, SkipAggregationProbe
from aiordd.storage.blocks import MapStatus
from aiordd.storage.workspace import Workspace


class ShuffleWriter(Unary[MapStatus]):
    """Its one record is the block that it wrote. It reads `packed`, if given, for the shuffle's parent."""

    # For its stage, whenever that is planned: all its blocks must come from the same placement.
    unplaced: frozenset[int] = frozenset()

    def __init__(
        self, dependency: ShuffleDependency, segmenter: Partitioner, packed: Node[Any] | None
    ) -> None:
        super().__init__(packed or dependency.parent)
        self.reads_packed = packed is not None
        self.fuses = packed is None
        self.target = segmenter
        self.aggregator = dependency.map_side_aggregator
        self.serializer = dependency.serializer

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[MapStatus]:
        count, workspace = self.target.num_partitions, Workspace.of(task)
        with workspace.create_output(count) as block:

            def write(segment: int, frame: bytes, records: int) -> None:
                block.write(segment, frame)
                task.metrics.records_written += records
                task.metrics.bytes_written += len(frame)

            def write_rows(segment: int, frame: bytes, records: int) -> None:
                """Only these frames are cut by the clock, and so must be remembered."""
                workspace.cuts[segment].append(records)
                write(segment, frame, records)

            buckets = BucketWriter(
                count, 2, write_rows, task, encoder(self.serializer), workspace.earlier_cuts
            )
            rows = ShufflePartitioner(buckets, self.target, task)
            columns = ColumnPartitioner(rows, write, task, takes_arrays=self.serializer is None)
            await self._partition(rows, columns, split, task)
            await columns.flush()
            await buckets.finish()
            output = workspace.finish_output(block)
        yield [output]

    async def _partition(
        self, rows: ShufflePartitioner, columns: ColumnPartitioner, split: Partition, task: TaskContext
    ) -> None:
        if self.reads_packed:
            incoming = unpacked(self.parent, self.serializer, split, task)
        elif (aggregator := self.aggregator) is not None:
            # A lone value can stand for a combined one only if nothing has to be made of it first.
            probe = SkipAggregationProbe(rows, task) if aggregator.create_combiner is None else None
            incoming = combined_pairs(self.parent, aggregator, split, task, probe)
        else:
            async with aclosing(
                feed(self.parent, split, task, Sink("buckets", rows, columns=columns))
            ) as slices:
                async for _ in slices:
                    await rows.catch_up()
            return
        async with aclosing(incoming):
            async for batch in incoming:
                if isinstance(batch, Vector):
                    await columns.take(batch.array)
                else:
                    await columns.flush()
                    await rows.add(batch)
