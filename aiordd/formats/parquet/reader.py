"""Reads Parquet through pyarrow. Bytes are fetched first, so that pyarrow never waits on a file system."""

import asyncio
import io
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.task import TaskContext
from aiordd.formats.dicts import as_dicts
from aiordd.formats.input import FileInputFormat, FileSplit, converted
from aiordd.fs.file_errors import malformed
from aiordd.fs.filesystems import KB, MB, File
from aiordd.fs.optional import optional_module
from aiordd.fs.requests import for_each

_MAGIC = b"PAR1"
_TAIL = 64 * KB  # What pyarrow reads first, hoping to find the footer in it.


async def load_pyarrow() -> tuple[Any, Any]:
    parquet = await asyncio.to_thread(optional_module, "pyarrow.parquet", "Parquet", "'aiordd[parquet]'")
    return optional_module("pyarrow", "Parquet"), parquet


class _Fetched(io.RawIOBase):
    """A file of which only `ranges`, as (start, bytes) in order, can be read."""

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
        start, data = self.ranges[bisect_right(self.ranges, self._position, key=lambda r: r[0]) - 1]
        if self._position < start:
            raise OSError("the footer points outside a row group")
        found = data[self._position - start : self._position - start + size]
        self._position += len(found)
        return found


class ParquetInputFormat(FileInputFormat[dict[str, Any]]):
    """A row group belongs to the split that holds its middle, so listing reads no footer."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        if isinstance(columns, str) or not all(isinstance(name, str) for name in columns or ()):
            raise TypeError(f"columns must be a list of names, not {columns!r}")
        self._columns = None if columns is None else list(columns)

    def is_splittable(self, file: File) -> bool:
        return file.seekable  # A name such as `x.parquet.gzip` speaks of the pages inside.

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[dict[str, Any]]:
        arrow, parquet = await load_pyarrow()
        file = split.file
        if not file.seekable:
            content = await file.read()
            file = File(file.path, len(content), file.system, file.name, content=content)
        source = _Fetched(file.size, [await _footer(file)])
        offset = source.ranges[0][0]
        try:
            reader = parquet.ParquetFile(
                source, pre_buffer=False, buffer_size=MB, page_checksum_verification=True
            )
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise malformed(file.path, offset, f"the Parquet footer is damaged ({error})") from None
        names = reader.schema_arrow.names
        for name in self._columns or names:
            if names.count(name) != 1:
                problem = f"{names.count(name)} columns are named {name!r}. Choose columns= from {names}."
                raise malformed(file.path, offset, problem)
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            chunks = list(map(group.column, range(group.num_columns)))
            spans = list(map(_span, chunks))
            offset = min(spans)[0] if spans else 0
            middle = min(max((offset + max(spans)[1]) // 2 if spans else 0, 0), file.size - 1)
            if not group.num_rows or not (split.is_whole_file or split.start <= middle < split.end):
                continue
            wanted = [span for chunk, span in zip(chunks, spans, strict=True) if self._wants(chunk)]
            source.ranges = await _fetch(file, wanted) or source.ranges
            size = min(max(256 * KB * group.num_rows // max(group.total_byte_size, 1), 1), 2048)
            try:
                for batch in reader.iter_batches(size, [index], self._columns, use_threads=False):
                    for rows in converted(partial(_rows, batch), 0, batch.num_rows):
                        yield rows
            except (arrow.ArrowException, OSError, UnicodeError) as error:
                raise malformed(file.path, offset, f"row group {index} is damaged ({error})") from None

    def _wants(self, chunk: Any) -> bool:
        path = chunk.path_in_schema + "."
        return self._columns is None or any(path.startswith(name + ".") for name in self._columns)


def _rows(batch: Any, some: slice) -> list[dict[str, Any]]:
    batch = batch[some]
    if not batch.num_columns:
        return [{} for _ in range(batch.num_rows)]
    columns = [column.to_pylist() for column in batch.columns]
    return as_dicts(batch.schema.names, zip(*columns, strict=True))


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
