"""Reads Parquet through pyarrow. Bytes are fetched first, or else pyarrow waits for them in a thread."""

import asyncio
import importlib
import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aiordd.core.batches.arrays import load_arrow, pa, row_bytes, widened
from aiordd.core.batches.columns import Columns, counted_index, with_index, without_columns
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import BATCH_BYTES, MOST_ROWS
from aiordd.core.lifetimes import finish
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext
from aiordd.formats.input import FileInputFormat, FileSplit, converted
from aiordd.formats.parquet.int96 import exact_times
from aiordd.formats.parquet.statistics import batch_rows, bounds_of, repetitive_text
from aiordd.fs.file_errors import FileChangedError, malformed
from aiordd.fs.filesystems import KB, MB, File
from aiordd.fs.requests import for_each

_MAGIC = b"PAR1"
_TAIL = 64 * KB  # What pyarrow reads first, hoping to find the footer in it.
_READING = {"pre_buffer": False, "buffer_size": MB, "page_checksum_verification": True}


async def load_parquet() -> Any:
    await load_arrow()
    return importlib.import_module("pyarrow.parquet")


class _Fetched(io.RawIOBase):
    """A file of which only `ranges`, as (start, bytes) in order, can be read, unless `fetch` is set."""

    # Reads from a start to an end. It blocks, so only a thread may call it.
    fetch: Callable[[int, int], bytes] | None = None

    def __init__(self, size: int, ranges: Sequence[tuple[int, bytes]]) -> None:
        self._size = size
        self.ranges = ranges
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self.fetch is not None:
            self.ranges = [(self._position, self.fetch(self._position, self._position + size))]
        start, data = self.ranges[bisect_right(self.ranges, self._position, key=lambda r: r[0]) - 1]
        if self._position < start:
            raise OSError("the footer points outside a row group")
        found = data[self._position - start : self._position - start + size]
        self._position += len(found)
        return found


class ParquetInputFormat(FileInputFormat[dict[str, Any]]):
    """A row group belongs to the split that holds its middle, so listing reads no footer."""

    reads_folder_columns = True
    scans_from = 0

    def __init__(self, columns: Sequence[str] | None) -> None:
        if isinstance(columns, str) or not all(isinstance(name, str) for name in columns or ()):
            raise TypeError(f"columns must be a list of names, not {columns!r}")
        self.columns = None if columns is None else list(dict.fromkeys(columns))

    def gives_columns(self, scan: Scan) -> bool:
        return True

    def is_splittable(self, file: File) -> bool:
        return file.seekable  # A name such as `x.parquet.gzip` speaks of the pages inside.

    async def _open(self, file: File) -> tuple[File, _Fetched, Any]:
        parquet = await load_parquet()
        if not file.seekable:
            content = await file.read()
            file = File(file.path, len(content), file.system, file.name, content=content)
        source = _Fetched(file.size, [await _footer(file)])
        try:
            # As nanoseconds, INT96 times before 1677 and after 2262 would wrap.
            reader = parquet.ParquetFile(source, coerce_int96_timestamp_unit="us", **_READING)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise malformed(
                file.path, source.ranges[0][0], f"the Parquet footer is damaged ({error})"
            ) from None
        names = reader.schema_arrow.names
        for name in names if self.columns is None else self.columns:
            if names.count(name) > 1:
                problem = f"{names.count(name)} columns are named {name!r}. Choose columns= from {names}."
                raise malformed(file.path, source.ranges[0][0], problem)
        return file, source, reader

    async def schema_of(self, file: File) -> Any:
        _, _, reader = await self._open(file)
        schema = reader.schema_arrow
        for name in counted_index(schema, reader.metadata.num_rows):
            schema = schema.append(pa.field(name, pa.int64()))
        return schema

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[dict[str, Any]]:
        file, source, reader = await self._open(split.file)
        schema = reader.schema_arrow
        names = [
            name
            for name in (schema.names if self.columns is None else self.columns)
            if name in schema.names and self.scan.wants(name)
        ]
        prefixes, excludes = tuple(name + "." for name in names), self.scan.excludes
        counted, end_row = counted_index(schema, reader.metadata.num_rows), 0
        folders = self.folder_columns.bounds(file, [*schema.names, *counted], schema) if excludes else {}
        folders = {name: it for name, it in folders.items() if self.columns is None or name in self.columns}
        parquet = await load_parquet()
        # Not `reader.schema`, whose reference cycle would keep each file's footer until a collection.
        stored = parquet.ParquetSchema(reader.metadata)
        paths = [it.path + "." for it in stored if it.physical_type == "INT96"]
        legacy = [name for name in names if any(path.startswith(name + ".") for path in paths)]
        reopened = partial(parquet.ParquetFile, source, metadata=reader.metadata, **_READING)
        wrapping = reopened() if legacy else None
        # Kernels work on a dictionary's few values. Rows that may reach a table writer must keep their types.
        keeps_codes = self.scan.as_columns and self.scan.fields is not None and not legacy
        coded: list[str] = []
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            first_row, end_row = end_row, end_row + group.num_rows
            chunks = list(map(group.column, range(group.num_columns)))
            spans = list(map(_span, chunks))
            offset = min(spans)[0] if spans else 0
            middle = min(max((offset + max(spans)[1]) // 2 if spans else 0, 0), file.size - 1)
            if not group.num_rows or not (split.is_whole_file or split.start <= middle < split.end):
                continue
            chunks = [it for it in chunks if (it.path_in_schema + ".").startswith(prefixes)]
            if excludes and excludes(folders | bounds_of(chunks, schema)):
                continue
            if not names:
                for start in range(0, group.num_rows, MOST_ROWS):
                    bare = without_columns(min(group.num_rows - start, MOST_ROWS), schema.metadata)
                    yield Columns(with_index(bare.table, counted, first_row + start))
                continue
            if keeps_codes:
                coded, keeps_codes = repetitive_text(chunks, schema), False
                reader = reopened(read_dictionary=coded)
            wanted = list(map(_span, chunks))
            source.ranges = [(0, b"")]
            if sum(end - start for start, end in wanted) > task.memory // 8:
                source.fetch = partial(_fetch_from_thread, file, asyncio.get_running_loop())
            else:
                source.fetch, source.ranges = None, await _fetch(file, wanted) or source.ranges
            size, rows_read = batch_rows(chunks, coded, group.num_rows), 0
            try:
                tables = _tables(reader, wrapping, index, size, names, legacy)
                while table := await finish(_next_in_thread(tables)) if source.fetch else next(tables, None):
                    table = with_index(table, counted, first_row + rows_read)
                    rows_read += table.num_rows
                    file.reached(offset + (max(spans)[1] - offset) * rows_read // group.num_rows)
                    for some in _narrow_enough(Columns(table), coded):
                        for rows in converted(partial(_validated, some), 0, len(some)):
                            yield rows
            except FileChangedError:
                raise
            except (pa.ArrowException, OSError, UnicodeError) as error:
                raise malformed(file.path, offset, f"row group {index} is damaged ({error})") from None


def _tables(
    reader: Any, wrapping: Any, group: int, size: int, names: list[str], legacy: list[str]
) -> Iterator[Any]:
    fine = wrapping.iter_batches(size, [group], legacy, use_threads=False) if legacy else None
    metadata, by_arrow = reader.schema_arrow.metadata, "parquet-cpp" in reader.metadata.created_by
    for batch in reader.iter_batches(size, [group], names, use_threads=False):
        for name, times in zip(legacy, next(fine).columns, strict=True) if fine else ():
            position = batch.schema.get_field_index(name)
            times = exact_times(batch[position], times, by_arrow)
            batch = batch.set_column(position, batch.field(position).with_type(times.type), times)
        if batch.num_rows:
            yield pa.Table.from_batches([batch.replace_schema_metadata(metadata)])


async def _next_in_thread(tables: Iterator[Any]) -> Any:
    # Not the loop's own threads, which the reads that this one waits for may need.
    with ThreadPoolExecutor(1) as thread:
        return await asyncio.wrap_future(thread.submit(next, tables, None))


def _fetch_from_thread(file: File, loop: asyncio.AbstractEventLoop, start: int, end: int) -> bytes:
    return asyncio.run_coroutine_threadsafe(file.read(start, end), loop).result()


def _narrow_enough(rows: Columns, coded: Sequence[str]) -> Iterator[Columns]:
    """A step may turn a dictionary's numbers into text."""
    dictionaries = (rows.table[name].chunk(0).dictionary for name in coded)
    width = sum(int(row_bytes(widened(it)).max(initial=0)) for it in dictionaries)
    size = max(8 * BATCH_BYTES // max(width, 1), 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _validated(rows: Columns, some: slice) -> Any:
    """Nothing else would notice text that is not UTF-8, before it reached a function or another file."""
    part = rows[some]
    part.table.validate(full=True)
    return part


async def _footer(file: File) -> tuple[int, bytes]:
    start = max(file.size - _TAIL, 0)
    tail = await file.read(start)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length > file.size:
        raise malformed(
            file.path, file.size, "there is no Parquet footer; the file is truncated, or is not Parquet"
        )
    return (start, tail) if length <= len(tail) else (file.size - length, await file.read(file.size - length))


def _span(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


async def _fetch(file: File, spans: Sequence[tuple[int, int]]) -> list[tuple[int, bytes]]:
    """Neighbouring columns come in one request."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        end += 128  # pyarrow reads past a chunk of an old writer, which understated sizes.
        if merged and start <= merged[-1][1] + _TAIL:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((max(start, 0), end))
    contents = await for_each(lambda span: file.read(*span), merged)
    return [(start, data) for (start, _), data in zip(merged, contents, strict=True)]
