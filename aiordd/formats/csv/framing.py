"""Where CSV rows end, given that a quoted field may hold line breaks.

A split cannot see whether it starts inside quotes, so it looks back. An odd run of quotes that
follows ordinary text either closes a field or is plain text: after it, no field is open. A long
stretch with no quotes at all is taken to be outside them. The previous split checks that guess,
since it fails if its own last row is left open, so a wrong guess is an error and never a wrong row.
"""

import re

from aiordd.formats.framing import framed
from aiordd.fs.filesystems import BUFFER_SIZE, MB, File

LONGEST_GUESS = 4 * MB


class Rows:
    """The Framing of rows, with quotes as Python's `csv` module reads them."""

    def __init__(self, delimiter: bytes, spaced: bool) -> None:
        ordinary = rb"[^\r\n" + re.escape(delimiter) + rb"]"
        opening = rb' *+"' if spaced else rb'"'
        field = rb'(?:%b[^"]*+(?:""[^"]*+)*+"|(?!%b))%b*+' % (opening, opening, ordinary)
        row = rb"%b(?:%b%b)*+" % (field, re.escape(delimiter), field)
        self._row = re.compile(row + rb"(?:\r\n?|\n)")
        self._last_row = re.compile(row)
        self._rows = re.compile(rb"(?:%b)*+" % self._row.pattern)
        # For reversed data.
        self._closing = re.compile(rb'"(?<!"")(?:"")*+(?!")' + ordinary)
        self._next_try = 0

    def _end_of_rows(self, data: bytes | bytearray, limit: int) -> int:
        if data.find(b'"', 0, limit) < 0:
            return max(data.rfind(b"\n", 0, limit), data.rfind(b"\r", 0, limit)) + 1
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
        """The end of the row that holds `position`, where rows begin at `body`. Not for spaced rows."""
        if position <= body or position >= file.size:
            return max(position, body)
        anchor = await self._unquoted_point(file, body, position)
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
            if b'"' in window:
                # A run of quotes at the window's end may go on past it.
                whole_runs = window.rstrip(b'"')
                if found := self._closing.search(whole_runs[::-1]):
                    return start + len(whole_runs) - found.start()
                last_quote = start + window.index(b'"')
            elif last_quote - start >= LONGEST_GUESS and start > body:
                return last_quote - 1
            end, size = start, min(4 * size, MB)
        return body
