"""Rows of comma-, semicolon- or tab-separated text."""

import csv
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, TypeAlias

from aiordd.core.arguments import whole_number
from aiordd.core.batches.arrays import load_arrow
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.dicts import as_dicts
from aiordd.core.batches.streams import Batches
from aiordd.core.scan import WORTH_A_CALL, WORTH_COLUMNS, Scan
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext
from aiordd.formats.csv import Converters
from aiordd.formats.csv.dialect import QUOTE_HINT, Dialect
from aiordd.formats.csv.framing import LONGEST_GUESS, Rows
from aiordd.formats.csv.header import TITLE_HINT, Layout, fields_up_to, first_content, has_content, layout_of
from aiordd.formats.encoded import SKIP_HINT, EncodedInputFormat
from aiordd.formats.framing import Lines, framed, gathered
from aiordd.formats.input import MAX_RECORD_SIZE, FileSplit
from aiordd.fs.file_errors import FileFormatError, malformed
from aiordd.fs.filesystems import KB, MB, Blocks, File

_Parser: TypeAlias = Callable[[bytes], Columns | None]

_SAMPLE_LINES = 16
_BOTH_HINTS = f"{QUOTE_HINT} {SKIP_HINT}"
# Python's records are best used while they are in the CPU's cache; Arrow gains from fewer calls.
_PYTHON_FRAME, _ARROW_FRAME = 32 * KB, MB
# The least that repays importing Arrow, in a job that wants whole dicts.
_WORTH_AN_IMPORT = 24 * MB


class CsvInputFormat(EncodedInputFormat[Any]):
    """Every split reads its file's header for itself, and then the rows between its two boundaries."""

    buffer_size = _PYTHON_FRAME
    reads_folder_columns = True
    scans_from = WORTH_COLUMNS

    def __init__(
        self,
        policy: ErrorPolicy,
        dialect: Dialect,
        *,
        header: bool = True,
        converters: Converters | None = None,
        skip_rows: int = 0,
        splittable: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(encoding, errors, max_record_size)
        if not isinstance(header, bool):
            raise TypeError(f"header must be True or False, not {header!r}; skip_rows= skips lines above it")
        self._policy = policy
        self._header = header
        self._dialect = dialect.checked()
        self._converters = _checked(converters, header)
        self._skip_rows = whole_number("skip_rows", skip_rows, minimum=0)
        # Where a quote may be escaped, looking back from a split cannot tell whether one is open.
        self.splittable = splittable and dialect.escape is None

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        file, limit = split.file, self.max_record_size
        layout, body = await self.read_header(file)
        if layout is None:
            return
        if unknown := [key for key in self._converters if layout.columns and key not in layout.columns]:
            problem = f"converters has the column {unknown[0]!r}, but the header has {layout.columns}"
            raise malformed(file.path, 0, problem)
        excludes = self.scan.excludes if self._header else None  # Lists get no columns from folders.
        if excludes and excludes(self.folder_columns.bounds(file, layout.columns or ())):
            return
        rows, parser = Rows(layout.dialect), await self._column_parser(layout, split, task)
        if split.is_whole_file or layout.dialect.spaced:
            if split.start > 0:  # The first split reads all of a file that turns out not to be splittable.
                return
            start, blocks = body, _without_first(body, self.blocks(FileSplit(file, 0, file.size)))
        else:
            start = await rows.boundary(file, body, split.start, limit)
            try:
                end = await rows.boundary(file, body, split.end, limit)
            except FileFormatError:  # A row is too large. Reading stops there, after the rows before it.
                end = file.size
            if start > end:
                raise _open_quote(file.path, split.start)
            blocks = file.blocks(start, end, size=_ARROW_FRAME if parser else _PYTHON_FRAME)
        number = layout.lines + 1 if start == body else None
        async with aclosing(self._frames(blocks, start, layout, file.path, parser)) as frames:
            async for offset, frame, columns in frames:
                try:
                    with task.user_code:
                        records = self._parse(layout, rows, frame) if columns is None else columns
                except (csv.Error, ValueError):  # Row by row, to find those at fault.
                    good: list[Any] = []
                    for row in rows.split(frame):
                        if rows.is_open(row):  # Never skipped: it may have swallowed any number of rows.
                            yield good
                            raise _open_quote(file.path, offset, number) from None
                        try:
                            with task.user_code:
                                good += self._parse_row(layout, rows, row, file.path, offset, number)
                        except FileFormatError as error:
                            yield good  # The reader may want no more.
                            good = []
                            await task.skip(self._policy, self._shown(row), error)
                        offset += len(row)
                        number = number and number + _lines_in(row)
                    yield good
                else:
                    number = number and number + _lines_in(frame)
                    yield records

    def gives_columns(self, scan: Scan) -> bool:
        """Leaving fields unread pays even if the rest become dicts."""
        return self._header and (scan.fields is not None if scan.as_columns is None else scan.as_columns)

    async def _column_parser(self, layout: Layout, split: FileSplit, task: TaskContext) -> _Parser | None:
        scan, names = self.scan, layout.columns
        pays = self.gives_columns(scan) or (scan.as_columns is None and split.length >= _WORTH_AN_IMPORT)
        if not (task.optimize and names and pays and split.length >= WORTH_A_CALL):
            return None
        from aiordd.formats.csv import columns  # Late, for a quick start.

        with task.user_code:
            converters = columns.compiled(self._converters)
        if layout.dialect.spaced or converters is None:
            return None
        # Where bad rows are skipped, a converter that fails changes the result.
        wanted = [
            name for name in names if scan.wants(name) or (name in converters and not self._policy.raises)
        ]
        await load_arrow()

        def parse(frame: bytes) -> Columns | None:
            rows = columns.columns_in(frame, names, layout.dialect, self.codec, wanted)
            with task.user_code:
                return rows and columns.converted_columns(rows, converters)

        return parse

    async def _frames(
        self, blocks: Blocks, start: int, layout: Layout, path: str, parser: _Parser | None
    ) -> AsyncGenerator[tuple[int, bytes, Columns | None], None]:
        """Whole rows with their offset, and their columns if Arrow has parsed them."""
        rows = Rows(layout.dialect)
        blocks = gathered(blocks, _ARROW_FRAME) if parser else blocks
        async with aclosing(framed(blocks, start, rows, path, self.max_record_size)) as frames:
            async for offset, frame in frames:
                if parser is None:
                    yield offset, frame, None
                elif rows.is_regular(frame, len(frame)) and (columns := parser(frame)):
                    yield offset, frame, columns
                else:
                    async with aclosing(self._frames(_cut(frame), offset, layout, path, None)) as smaller:
                        async for found in smaller:
                            yield found

    async def read_header(self, file: File) -> tuple[Layout | None, int]:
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
                        texts = self._texts(lines)
                        first = first_content(texts, self._skip_rows, self._dialect, self._header)[0]
                        if len(lines) - first >= _SAMPLE_LINES:
                            break
                        wanted = 2 * len(lines)
        except FileFormatError as error:  # If it lies below the header, reading the rows meets it again.
            failure = error
        texts = self._texts(lines)
        first, dialect = first_content(texts, self._skip_rows, self._dialect, self._header)
        if first == len(lines):
            if failure:
                raise failure
            return None, 0
        try:
            layout = layout_of(texts, first, dialect, self._header)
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

    def _parse(self, layout: Layout, framing: Rows, data: bytes) -> list[Any]:
        """The records of whole rows."""
        layout.dialect.refuse_bare_escapes(text := data.decode(*self.codec))
        with fields_up_to(len(data)):
            records = list(layout.dialect.reader(text))
        if not all(map(str.strip, map("".join, records))):
            records = _without_blanks(records, layout, framing, data)
        if (columns := layout.columns) is not None:
            if set(map(len, records)) != {len(columns)}:
                records = [_without_padding(row, len(columns)) for row in records]
            records = as_dicts(columns, records)
        for key, convert in self._converters.items():
            for record in records if columns else (row for row in records if key < len(row)):
                try:
                    record[key] = convert(record[key])
                except Exception as error:
                    raise ValueError(f"the converter of the column {key!r} raised {error!r}") from error
        return records

    def _parse_row(
        self, layout: Layout, framing: Rows, row: bytes, path: str, offset: int, number: int | None
    ) -> list[Any]:
        self.decode(path, offset, row)
        try:
            return self._parse(layout, framing, row)
        except (csv.Error, ValueError) as error:
            hint = SKIP_HINT if error.__cause__ or framing.is_regular(row, len(row)) else _BOTH_HINTS
            problem = f"this row is malformed: {error}. {hint}"
            raise malformed(path, offset, problem, number) from error.__cause__


def _checked(converters: Converters | None, header: bool) -> Converters:
    if not isinstance(converters, Mapping | None):
        raise TypeError(f'converters must be a dict, such as {{"id": int}}, not {converters!r}')
    for key, convert in (converters or {}).items():
        if not (isinstance(key, str) if header else type(key) is int and key >= 0):
            raise TypeError(f"converters takes column names, or positions with header=False, not {key!r}")
        if not callable(convert) or inspect.iscoroutinefunction(convert):
            raise TypeError(f"the converter of the column {key!r} must be a plain function, not {convert!r}")
    return dict(converters or {})


def _lines_in(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _without_blanks(records: list[list[str]], layout: Layout, framing: Rows, data: bytes) -> list[list[str]]:
    """Quotes are how a writer says that a row of empty cells is meant."""
    quote, width = (layout.dialect.quote or "").encode(), len(layout.columns or ())
    if not (quote and quote in data):
        return list(filter(has_content, records))
    pairs = zip(records, framing.split(data), strict=True)
    return [row for row, text in pairs if has_content(row) or (quote in text and len(row) >= width)]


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
        f"than {LONGEST_GUESS // MB} MB, pass splittable=False. {QUOTE_HINT}"
    )
    return malformed(path, offset, problem, line)


async def _cut(data: bytes) -> Blocks:
    for start in range(0, len(data), _PYTHON_FRAME):
        yield data[start : start + _PYTHON_FRAME]


async def _without_first(count: int, blocks: Blocks) -> Blocks:
    async with aclosing(blocks):
        async for block in blocks:
            yield block[count:]
            count = max(count - len(block), 0)
