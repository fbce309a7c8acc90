"""Writes Parquet through pyarrow, a row group at a time."""

import asyncio
import io
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from aiordd.core.batches.arrays import pa
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.dictionaries import bytes_used, trimmed
from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import finish
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.conversion import table_of
from aiordd.formats.arrow.schemas import (
    beside,
    checked_schema,
    concatenated,
    conformed,
    known_types,
    packed,
    unpacked,
    widest,
)
from aiordd.formats.input import FileSplit
from aiordd.formats.key_value_folders import with_written_types, written_types
from aiordd.formats.output import TableOutputFormat
from aiordd.formats.parquet.reader import ParquetInputFormat, load_parquet
from aiordd.fs.filesystems import KB, MB, File

_ROW_GROUP_SIZE = 16 * MB
# With pyarrow's 1 MB, building dictionaries for columns of unique values takes half of a write's time.
_DICTIONARY_SIZE = 128 * KB
# Encoding less than this takes a millisecond or two, and needs no thread.
_QUICK_SIZE = 256 * KB
_COMPRESSIONS = ("none", "snappy", "gzip", "brotli", "lz4", "zstd")


class _Outbox(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: deque[bytearray] = deque()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if not self._pieces or len(self._pieces[-1]) >= MB:
            self._pieces.append(bytearray())
        self._pieces[-1] += data
        return len(data)

    def take(self) -> Iterator[bytes]:
        """A piece at a time, so that no second copy of a row group is made."""
        while self._pieces:
            yield bytes(self._pieces.popleft())


class ParquetOutputFormat(TableOutputFormat):
    """Its `schema` is a packed Arrow schema, with the columns of the file's folders."""

    extension = ".parquet"
    compressible = False
    is_columnar = True

    def __init__(self, schema: Any = None, compression: str | None = "snappy") -> None:
        self._given = checked_schema(schema)
        self._compression = str(compression).lower()
        if self._compression not in _COMPRESSIONS:
            raise ValueError(f"compression must be one of {', '.join(_COMPRESSIONS)}, not {compression!r}")

    def _without_folders(self, schema: Any) -> Any:
        return pa.schema([field for field in schema if field.name not in self.folder_keys], schema.metadata)

    def _of_folders(self, schema: Any) -> list[Any]:
        if missing := [key for key in self.folder_keys if key not in schema.names]:
            raise ValueError(f"partition_by has the column {missing[0]!r}, which schema= lacks")
        return [schema.field(key) for key in self.folder_keys]

    def _schema_for(self, table: Any, known: Any) -> Any:
        """A file's schema, given its first rows."""
        given = None if self._given is None else pa.schema(self._of_folders(self._given))
        folders = widest([table_of(row, given, known).schema for row in self.folder_rows] or [()])
        # A folder's name has no dictionary.
        plain = [field.with_type(getattr(field.type, "value_type", field.type)) for field in folders]
        return pa.schema([*table.schema, *plain])

    async def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        parquet, known = await load_parquet(), known_types(*self.source_schemas)
        outbox, writer, is_fixed = _Outbox(), None, self.schema is not None

        def open_file(schema: Any) -> Any:
            self.schema = packed(schema)
            stored = self._without_folders(schema).with_metadata(getattr(self._given, "metadata", None) or {})
            try:
                return parquet.ParquetWriter(
                    outbox,
                    with_written_types(stored, [it for it in schema if it.name in self.folder_keys]),
                    compression=self._compression,
                    write_page_checksum=True,
                    dictionary_pagesize_limit=_DICTIONARY_SIZE,
                )
            except pa.ArrowException as error:
                raise TypeError(
                    f"Parquet cannot hold these columns ({error}). Convert them in a map."
                ) from None

        try:
            if self.schema is not None:
                writer = open_file(unpacked(self.schema))
            async with aclosing(self._row_groups(batches, known, is_fixed)) as row_groups:
                async for table in row_groups:
                    writer = writer or open_file(self._schema_for(table, known))
                    if not is_fixed and widest([writer.schema, table.schema]) != writer.schema:
                        self.unwritten = [Columns(table)]
                        break
                    write = partial(writer.write_table, conformed(table, writer.schema), table.num_rows)
                    write() if table.get_total_buffer_size() < _QUICK_SIZE else await finish(
                        asyncio.to_thread(write)
                    )
                    del table, write
                    for piece in outbox.take():
                        yield piece
        finally:
            if writer:
                writer.close()
        for piece in outbox.take():
            yield piece

    async def _row_groups(
        self, batches: AsyncIterator[Sequence[Any]], known: Any, is_fixed: bool
    ) -> AsyncGenerator[Any, None]:
        given = None if self._given is None or is_fixed else self._without_folders(self._given)
        most = min(_ROW_GROUP_SIZE, (TaskContext.get() or TaskContext).memory // 16)

        def joined(tables: list[Any]) -> Any:
            return concatenated(tables) if given is None else conformed(concatenated(tables), given)

        tables, size = [], 0
        async for batch in batches:
            tables.append(trimmed(table_of(batch, given, known)))
            if (size := size + bytes_used(tables[-1]) + len(batch)) >= most:
                tables, size = [joined(tables)], 0
                yield tables.pop()
        if tables:
            yield joined(tables)

    def widest(self, schemas: Sequence[bytes], existing: bytes | None) -> bytes:
        if existing is None:
            return packed(widest(list(map(unpacked, schemas))))
        earlier = unpacked(existing)
        kept, fields = {field.name: field.type for field in earlier}, []
        for field in widest([earlier, *map(unpacked, schemas)]):
            if field.name not in self.folder_keys:
                fields.append(field.with_type(beside(kept.get(field.name, field.type), field.type)))
            elif field.name in kept:  # Or else the table's folders have no types, and new ones must not.
                fields.append(field)
        return packed(pa.schema(fields))

    def schema_of_nothing(self) -> bytes | None:
        if self._given is None and not self.source_schemas:
            return None
        return packed(known_types(*self.source_schemas) if self._given is None else self._given)

    async def schema_in(self, file: File) -> bytes | None:
        schema = await ParquetInputFormat(None).schema_of(file)
        return packed(pa.schema([*schema, *written_types(schema)]))

    def read_back(self, file: File, task: TaskContext) -> Batches[Any]:
        return ParquetInputFormat(None).read_batches(FileSplit(file, 0, file.size), task)
