"""Rows of comma-, semicolon- or tab-separated text."""

import csv
import io
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.arguments import whole_number
from aiordd.core.batches.dicts import as_dicts
from aiordd.core.batches.streams import Batches
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext
from aiordd.formats.csv.framing import LONGEST_GUESS, Rows
from aiordd.formats.csv.header import TITLE_HINT, Layout, fields_up_to, first_content, has_content, layout_of
from aiordd.formats.encoded import SKIP_HINT, EncodedInputFormat
from aiordd.formats.framing import Lines, framed
from aiordd.formats.input import FileSplit
from aiordd.fs.file_errors import FileFormatError, malformed
from aiordd.fs.filesystems import KB, MB, Blocks, File

_SAMPLE_LINES = 16


class CsvInputFormat(EncodedInputFormat[Any]):
    """Every split reads its file's header for itself, and then the rows between its two boundaries."""

    buffer_size = 32 * KB
    reads_folder_columns = True

    def __init__(
        self,
        policy: ErrorPolicy,
        *,
        header: bool,
        delimiter: str | None,
        skip_rows: int,
        splittable: bool,
        encoding: str,
        errors: str,
        max_record_size: int | str,
    ) -> None:
        super().__init__(encoding, errors, max_record_size)
        usable = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
        if delimiter is not None and (not usable or delimiter in '"\r\n'):
            raise ValueError(
                f"delimiter must be one ASCII character, not a quote or line break: {delimiter!r}"
            )
        if not isinstance(header, bool):
            raise TypeError(f"header must be True or False, not {header!r}; skip_rows= skips lines above it")
        self._policy = policy
        self._header = header
        self._delimiter = delimiter
        self._skip_rows = whole_number("skip_rows", skip_rows, minimum=0)
        self.splittable = splittable

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        file, limit = split.file, self.max_record_size
        whole = FileSplit(file, 0, file.size)
        layout, body = await self._read_header(file)
        if layout is None:
            return
        rows = Rows(layout.delimiter.encode(), layout.spaced)
        if split.is_whole_file or layout.spaced:
            if split.start > 0:  # The first split reads all of a file that turns out not to be splittable.
                return
            start, blocks = body, _without_first(body, self.blocks(whole))
        else:
            start = await rows.boundary(file, body, split.start, limit)
            try:
                end = await rows.boundary(file, body, split.end, limit)
            except FileFormatError:  # A row is too large. Reading stops there, after the rows before it.
                end = file.size
            if start > end:
                raise _open_quote(file.path, split.start)
            blocks = file.blocks(start, end, size=self.buffer_size)
        number = layout.lines + 1 if start == body else None
        async with aclosing(framed(blocks, start, rows, file.path, limit)) as frames:
            async for offset, frame in frames:
                try:
                    records, lines = self._parse(layout, frame)
                    number = number and number + lines
                except (csv.Error, ValueError):  # Row by row, to find those at fault.
                    records = []
                    for row in rows.split(frame):
                        if rows.is_open(row):  # Never skipped: it may have swallowed any number of rows.
                            yield records
                            raise _open_quote(file.path, offset, number) from None
                        try:
                            records += self._parse_row(layout, row, file.path, offset, number)
                        except FileFormatError as error:
                            yield records  # The reader may want no more.
                            records = []
                            await task.skip(self._policy, self._shown(row), error)
                        offset += len(row)
                        number = number and number + len(row.splitlines())
                yield records

    async def _read_header(self, file: File) -> tuple[Layout | None, int]:
        """The layout, and the offset of the first row of data."""
        lines: list[bytes] = []
        start, wanted = 0, self._skip_rows + _SAMPLE_LINES
        # An empty split reads little ahead.
        blocks = framed(self.blocks(FileSplit(file, 0, 0)), 0, Lines(), file.path, self.max_record_size)
        failure: FileFormatError | None = None
        try:
            async with aclosing(blocks) as frames:
                async for offset, frame in frames:
                    if offset == 0:
                        start, frame = self.opening(file.path, frame)
                    lines += frame.splitlines(keepends=True)
                    if len(lines) >= wanted:
                        # Enough to see a header and rows under it, unless most of them were blank.
                        first = first_content(self._texts(lines), self._skip_rows, self._delimiter)[0]
                        if len(lines) - first >= _SAMPLE_LINES:
                            break
                        wanted = 2 * len(lines)
        except FileFormatError as error:  # If it lies below the header, reading the rows meets it again.
            failure = error
        texts = self._texts(lines)
        first, delimiter = first_content(texts, self._skip_rows, self._delimiter)
        if first == len(lines):
            if failure:
                raise failure
            return None, 0
        try:
            layout = layout_of(texts, first, delimiter, self._header)
        except ValueError as error:
            offset = start + sum(map(len, lines[:first]))
            self.decode(file.path, offset, lines[first])
            raise failure or malformed(file.path, offset, str(error), first + 1) from None
        skipped = start + sum(map(len, lines[: self._skip_rows]))
        header = b"".join(lines[self._skip_rows : layout.lines])
        self.decode(file.path, skipped, header)
        return layout, skipped + len(header)

    def _texts(self, lines: Sequence[bytes]) -> list[str]:
        # Rows that cannot be decoded are reported when they are read, where on_error applies.
        encoding, errors = self.codec
        return [line.decode(encoding, "replace" if errors == "strict" else errors) for line in lines]

    def _parse(self, layout: Layout, data: bytes) -> tuple[list[Any], int]:
        """The records of whole rows, and the number of their lines."""
        lines = io.StringIO(data.decode(*self.codec), newline="")
        reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)
        with fields_up_to(len(data)):
            rows = list(reader)
        if not all(map(str.strip, map("".join, rows))):
            rows = list(filter(has_content, rows))
        if (columns := layout.columns) is None:
            return rows, reader.line_num
        if set(map(len, rows)) != {len(columns)}:
            rows = [_without_padding(row, len(columns)) for row in rows]
        return as_dicts(columns, rows), reader.line_num

    def _parse_row(self, layout: Layout, row: bytes, path: str, offset: int, number: int | None) -> list[Any]:
        self.decode(path, offset, row)
        try:
            return self._parse(layout, row)[0]
        except (csv.Error, ValueError) as cause:
            raise malformed(path, offset, f"this row is malformed: {cause}. {SKIP_HINT}", number) from None


def _without_padding(row: list[str], width: int) -> list[str]:
    if len(row) < width or has_content(row[width:]):
        raise ValueError(
            f"it has {len(row)} fields, and the header names {width}. {TITLE_HINT} For rows of any "
            "length, pass header=False"
        )
    return row[:width]


def _open_quote(path: str, offset: int, line: int | None = None) -> FileFormatError:
    problem = (
        "a quoted field here is never closed, or the file is truncated. If the field is in fact longer "
        f"than {LONGEST_GUESS // MB} MB, pass splittable=False."
    )
    return malformed(path, offset, problem, line)


async def _without_first(count: int, blocks: Blocks) -> Blocks:
    async with aclosing(blocks):
        async for block in blocks:
            yield block[count:]
            count = max(count - len(block), 0)
