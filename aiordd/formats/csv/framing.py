"""Where CSV rows end, given that a quoted field may hold line breaks.

A split cannot see whether it starts inside quotes, so it looks back. An odd run of quotes that
follows ordinary text either closes a field or is plain text: after it, no field is open. A long
stretch with no quotes at all is taken to be outside them. The previous split checks that guess,
since it fails if its own last row is left open, so a wrong guess is an error and never a wrong row.
"""

import re

from aiordd.formats.csv.dialect import Dialect
from aiordd.formats.framing import framed
from aiordd.fs.filesystems import BUFFER_SIZE, MB, File

LONGEST_GUESS = 4 * MB


class Rows:
    """The Framing of rows, with quotes as Python's `csv` module reads them."""

    def __init__(self, dialect: Dialect) -> None:
        self._quote, self._escape = (dialect.quote or "").encode(), (dialect.escape or "").encode()
        delimiter, escape = re.escape(dialect.delimiter or ","), re.escape(dialect.bare_escape or "")
        quote, quoted = re.escape(dialect.quote) if dialect.quote else "(?!)", dialect.quoted_field()
        ordinary, spaces = rf"[^\r\n{delimiter}{escape}]", " *+" if dialect.spaced else ""
        text = f"{ordinary}*+" + (escape and f"(?:{escape}(?s:.){ordinary}*+)*+")
        field = f"(?:{spaces}{quoted}|(?!{spaces}{quote})){text}"
        row = f"{field}(?:{delimiter}{field})*+"
        self._row = re.compile(rf"{row}(?:\r\n?|\n)".encode())
        self._last_row = re.compile(row.encode())
        self._rows = re.compile(rb"(?:%b)*+" % self._row.pattern)
        unquoted = f"[^{quote}]*+" if dialect.quote else ""
        self._regular = re.compile(
            f"{unquoted}(?:(?<!{ordinary}){quoted}(?!{ordinary}){unquoted})*+".encode()
        )
        # For reversed data.
        self._closing = re.compile(f"{quote}(?<!{quote * 2})(?:{quote * 2})*+(?!{quote}){ordinary}".encode())
        self._next_try = 0

    def is_regular(self, data: bytes | bytearray, end: int) -> bool:
        """Whether, up to `end`, nothing is escaped and all quotes enclose whole fields. It is a fast scan."""
        if self._escape and self._escape in data:
            return False
        return not (self._quote and self._quote in data) or bool(self._regular.fullmatch(data, 0, end))

    def _end_of_rows(self, data: bytes | bytearray, limit: int) -> int:
        end = data.rfind(b"\n", 0, limit) + 1
        if self.is_regular(data, end := max(end, data.rfind(b"\r", end, limit) + 1)):
            return end
        found = self._rows.match(data, 0, limit)
        assert found is not None
        return found.end()

    def last_end(self, data: bytes | bytearray, seen: int) -> int:
        # A long row is scanned again only once it has grown by a quarter.
        if seen and len(data) < self._next_try:
            return 0
        end = self._end_of_rows(data, len(data) - data.endswith(b"\r"))
        self._next_try = 0 if end else len(data) * 5 // 4
        return end

    def next_end(self, data: bytes, position: int) -> int | None:
        found = self._row.match(data, self._end_of_rows(data, position))
        return found.end() if found else None

    def split(self, data: bytes) -> list[bytes]:
        rows, start = [], 0
        while found := self._row.match(data, start):
            rows.append(found[0])
            start = found.end()
        return [*rows, data[start:]] if start < len(data) else rows

    def is_open(self, row: bytes) -> bool:
        """Whether `row` ends inside quotes."""
        return not (self._row.fullmatch(row) or self._last_row.fullmatch(row))

    async def boundary(self, file: File, body: int, position: int, limit: int) -> int:
        """The end of the row that holds `position`; rows begin at `body`. Not with spaces or escapes."""
        if position <= body or position >= file.size:
            return max(position, body)
        anchor = await self._unquoted_point(file, body, position) if self._quote else position
        self._next_try = 0
        frames = framed(file.blocks(anchor, likely_end=position), anchor, self, file.path, limit)
        try:
            async for offset, frame in frames:
                if offset + len(frame) > position:
                    return offset + (self.next_end(frame, position - offset) or len(frame))
        finally:
            await frames.aclose()
            self._next_try = 0
        return file.size

    async def _unquoted_point(self, file: File, body: int, position: int) -> int:
        end = last_quote = position
        size = BUFFER_SIZE
        while end > body:
            start = max(body, end - size)
            window = await file.read(start, end)
            if self._quote in window:
                # A run of quotes at the window's end may go on past it.
                whole_runs = window.rstrip(self._quote)
                if found := self._closing.search(whole_runs[::-1]):
                    return start + len(whole_runs) - found.start()
                last_quote = start + window.index(self._quote)
            elif last_quote - start >= LONGEST_GUESS and start > body:
                return last_quote - 1
            end, size = start, min(4 * size, MB)
        return body
