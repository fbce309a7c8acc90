"""Writes each partition of a dataset to a staged file of its own."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.dependency import OneToOneDependency
from aiordd.core.lifetimes import close_quietly, finish
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.formats.commit.committer import part_name, unique_name
from aiordd.formats.output import OutputFormat
from aiordd.fs.addresses import Address
from aiordd.fs.compression import Codec, codec_named
from aiordd.fs.filesystems import BUFFER_SIZE, MB, Blocks, Location, join

# Ends the name of a staged file that is known to be whole even if its job never heard of it.
FINISHED = ".finished"


class SaveNode(BuiltinNode[tuple[str, str]]):
    """Each partition gives the final name of its file and the staged one, or nothing if it has no file."""

    def __init__(
        self,
        parent: Node[Any],
        address: Address,
        staging: Location,
        output_format: OutputFormat[Any],
        codec: Codec | None = None,
        marks_finished: bool = False,
    ) -> None:
        self.dependencies = [OneToOneDependency(parent)]
        self.local_paths = [str(address)] if address.is_local else []
        if address.in_process:
            self.on = "loop"
        self._staging = staging
        self._format = output_format
        self._codec_name = codec and codec.name
        self._extension = output_format.extension + (codec.extensions[0] if codec else "")
        self._marks_finished = marks_finished

    @property
    def indeterminate(self) -> bool:
        return False

    async def get_partitions(self) -> Sequence[Partition]:
        return await self.dependencies[0].parent.get_partitions()

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[str, str]]:
        system, folder = self._staging
        name = part_name(split.index) + self._extension
        staged = f"{name}.{unique_name()}"
        async with aclosing(self._blocks(split, task)) as blocks:
            first = await anext(blocks, b"")
            if not first and not self._format.writes_empty_files:
                return
            await system.write(join(folder, staged), _after(first, blocks))
        if self._marks_finished:
            await finish(system.move(join(folder, staged), join(folder, staged + FINISHED)))
            staged += FINISHED
        yield [(name, staged)]

    async def _blocks(self, split: Partition, task: TaskContext) -> Blocks:
        """The file's bytes, gathered into blocks that are worth a write."""
        compressor = codec_named(self._codec_name).compressor() if self._codec_name else None
        pending = bytearray()
        async with aclosing(self._counted(split, task)) as batches:
            pieces = self._format.write(batches)
            try:
                async for piece in pieces:
                    if compressor is None:
                        pending += piece
                    else:
                        for start in range(0, len(piece), BUFFER_SIZE):
                            pending += compressor.compress(piece[start : start + BUFFER_SIZE])
                            await task.pause()
                    if len(pending) >= MB:
                        task.metrics.bytes_written += len(pending)
                        yield bytes(pending)
                        pending.clear()
            finally:
                await close_quietly(pieces)
        pending += compressor.flush() if compressor else b""
        task.metrics.bytes_written += len(pending)
        yield bytes(pending)

    async def _counted(self, split: Partition, task: TaskContext) -> Batches[Any]:
        async with aclosing(self.dependencies[0].parent.batches(split, task)) as batches:
            async for batch in batches:
                task.metrics.records_written += len(batch)
                yield batch


async def _after(first: bytes, rest: Blocks) -> AsyncIterator[bytes]:
    yield first
    async for block in rest:
        yield block
