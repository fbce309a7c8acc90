"""Writes each partition of a dataset to staged files of its own."""

import copy
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from aiordd.core.batches.batch import Batch
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.lifetimes import close_quietly, finish
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node
from aiordd.core.node_state import Partition, numbered
from aiordd.core.task import TaskContext
from aiordd.formats.commit.committer import part_name, unique_name
from aiordd.formats.output import OutputFormat, TableOutputFormat
from aiordd.fs.addresses import Address
from aiordd.fs.compression import codec_named
from aiordd.fs.filesystems import BUFFER_SIZE, MB, Blocks, File, Location, join
from aiordd.nodes.io.folder_buckets import FolderBuckets
from aiordd.nodes.io.tables import TableReader

T = TypeVar("T")

# Ends the name of a staged file that is known to be whole even if its job never heard of it.
FINISHED = ".finished"


class StagedFile(NamedTuple):
    """`name` is where it will go in the output folder. Several files with one name are to become one."""

    name: str
    staged: str
    schema: bytes | None
    # The keys of its folders whose values are text.
    text_keys: Collection[str] = ()


@dataclass(frozen=True)
class PartWriter:
    """Turns batches into a staged file. It travels to each task."""

    staging: Location
    output_format: OutputFormat[Any]
    codec_name: str | None = None
    # Parts that join earlier output get names of their own.
    suffix: str = ""

    @property
    def extension(self) -> str:
        return self.output_format.extension + (
            codec_named(self.codec_name).extensions[0] if self.codec_name else ""
        )

    def name_of(self, index: int) -> str:
        return part_name(index) + self.suffix + self.extension

    async def write(
        self, name: str, batches: Batches[Any], task: TaskContext, **settings: Any
    ) -> list[StagedFile]:
        """`settings` are attributes of a `TableOutputFormat`, which may ask for more than one file."""
        files, unwritten = [], cast(Sequence[Sequence[Any]], ())
        while True:
            writer = self.output_format
            if isinstance(writer, TableOutputFormat):
                writer = copy.copy(writer)
                vars(writer).update(settings)
            source = self._counted(unwritten, batches, task)
            async with aclosing(source), aclosing(self._blocks(writer, source, task)) as blocks:
                if (first := await anext(blocks, b"")) or writer.writes_empty_files:
                    staged = f"{name.rpartition('/')[2].partition('.')[0]}.{unique_name()}{self.extension}"
                    await self.staging.system.write(join(self.staging.name, staged), _after(first, blocks))
                    files.append(
                        StagedFile(
                            name, staged, writer.schema if isinstance(writer, TableOutputFormat) else None
                        )
                    )
            if not (isinstance(writer, TableOutputFormat) and (unwritten := writer.unwritten)):
                return files

    async def _counted(
        self, first: Sequence[Sequence[Any]], batches: Batches[Any], task: TaskContext
    ) -> Batches[Any]:
        """It leaves `batches` open, for the next file."""
        takes_columns = isinstance(self.output_format, TableOutputFormat)
        for batch in first:
            yield batch
        async for batch in batches:
            task.metrics.records_written += len(batch)
            is_ready = not isinstance(batch, Batch) or (takes_columns and isinstance(batch, Columns))
            for records in [batch] if is_ready else cast(Batch[Any], batch).as_lists(task.clock):
                yield records
                await task.pause()

    async def _blocks(self, writer: OutputFormat[Any], batches: Batches[Any], task: TaskContext) -> Blocks:
        """The file's bytes, gathered into blocks that are worth a write."""
        compressor = codec_named(self.codec_name).compressor() if self.codec_name else None
        pending, is_empty = bytearray(), True
        pieces = writer.write(batches)
        try:
            async for piece in pieces:
                is_empty = is_empty and not piece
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
        if compressor and (writer.writes_empty_files or not is_empty):
            pending += compressor.flush()
        task.metrics.bytes_written += len(pending)
        yield bytes(pending)


async def _after(first: bytes, rest: Blocks) -> AsyncIterator[bytes]:
    yield first
    async for block in rest:
        yield block


def placed_at(node: BuiltinNode[T], address: Address) -> BuiltinNode[T]:
    """Has `node` run where it can reach `address`."""
    node.local_paths = [str(address)] if address.is_local else []
    node.on = "loop" if address.in_process else "workers"
    return node


class SaveNode(TableReader[StagedFile]):
    """Each partition gives the files that it wrote: one, or one for each of its `keys`' folders, or none."""

    def __init__(
        self, parent: Node[Any], writer: PartWriter, keys: Sequence[str] = (), marks_finished: bool = False
    ) -> None:
        super().__init__(parent, needs_types=isinstance(writer.output_format, TableOutputFormat))
        self._writer = writer
        self._keys = keys
        self._marks_finished = marks_finished

    @property
    def indeterminate(self) -> bool:
        return False

    def becomes_text(self, column: str) -> bool:
        return column in self._keys or not getattr(self._writer.output_format, "is_columnar", False)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[StagedFile]:
        name, write = (
            self._writer.name_of(split.index),
            partial(self._writer.write, task=task, source_schemas=self.source_schemas),
        )
        output = self._writer.output_format
        if isinstance(output, TableOutputFormat):
            incoming = self.rows(split, task, output.is_columnar)
        else:
            incoming = task.open(self.parent, split, any_form=True)
        async with aclosing(incoming) as batches:
            if not self._keys:
                yield [await self._marked(file) for file in await write(name, batches)]
                return
            buckets = FolderBuckets(self._keys, task, keeps_misread=not isinstance(output, TableOutputFormat))
            await buckets.fill(batches)
        for folder, by_types in buckets.folder_rows.items():
            async with aclosing(buckets.rows_of(folder)) as rows:
                files = await write(f"{folder}/{name}", rows, folder_rows=list(by_types.values()))
            yield [file._replace(text_keys=buckets.text_keys) for file in files]

    async def _marked(self, file: StagedFile) -> StagedFile:
        if not self._marks_finished:
            return file
        system, folder = self._writer.staging
        await finish(system.move(join(folder, file.staged), join(folder, file.staged + FINISHED)))
        return file._replace(staged=file.staged + FINISHED)


@dataclass(frozen=True)
class _Parts(Partition):
    # For each final name, the staged files that hold its rows.
    files: Sequence[tuple[str, Sequence[File]]]


class RewriteNode(BuiltinNode[StagedFile]):
    """Writes staged parts again, each as one file of the given schema."""

    def __init__(
        self, writer: PartWriter, parts: Mapping[str, Sequence[File]], schema: bytes, tasks: int
    ) -> None:
        self._writer, self._schema = writer, schema
        items = list(parts.items())
        count = min(tasks, len(items))
        self.node_state.partitions = [_Parts(index, items[index::count]) for index in range(count)]

    async def get_partitions(self) -> Sequence[Partition]:
        return partitions_of(self)

    async def compute_batches(self, split: _Parts, task: TaskContext) -> Batches[StagedFile]:
        async def rows_of(files: Sequence[File]) -> Batches[Any]:
            for file in files:
                async with aclosing(
                    cast(TableOutputFormat, self._writer.output_format).read_back(file, task)
                ) as batches:
                    async for batch in batches:
                        if batch:
                            yield batch

        for name, files in split.files:
            async with aclosing(rows_of(files)) as rows:
                yield await self._writer.write(name, rows, task, schema=self._schema)


class SchemaNode(BuiltinNode[bytes | None]):
    """Its one record is the schema that all of a save's parts must have. The driver need import nothing."""

    def __init__(
        self, output_format: TableOutputFormat, schemas: Sequence[bytes], existing: File | None
    ) -> None:
        self._format, self._schemas, self._existing = output_format, schemas, existing

    async def get_partitions(self) -> Sequence[Partition]:
        return numbered(1)

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[bytes | None]:
        if not self._schemas:
            yield [self._format.schema_of_nothing()]
            return
        existing = self._existing and await self._format.schema_in(self._existing)
        yield [self._format.widest(self._schemas, existing)]
