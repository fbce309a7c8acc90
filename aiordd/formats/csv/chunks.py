"""CSV as one stream, whose chunks are encoded apart and then brought under one header."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from aiordd.formats.csv.cells import Formulas
from aiordd.formats.csv.header import fields_up_to
from aiordd.formats.csv.writer import MIXED, CsvOutputFormat, by_name


class Chunk(NamedTuple):
    # Of its columns, or none for tuples and lists; and how many of them its first record has.
    names: list[str]
    width: int
    lines: bytes
    # Empty dicts, which have no line until the header is known.
    empty_rows: int = 0


class CsvEncoder(CsvOutputFormat):
    def __init__(self, columns: Sequence[str] | None, delimiter: str, formulas: Formulas) -> None:
        if formulas not in ("escape", "keep"):
            raise ValueError(f'formulas must be "escape" or "keep", not {formulas!r}')
        super().__init__(columns, delimiter, formulas)
        if formulas == "escape":  # A person will open this, whereas programs read most saved files.
            self._formulas = "escape_all"

    def chunk(self, rows: Sequence[Any], names: Sequence[str] = ()) -> Chunk:
        # All as bare rows, since a spreadsheet may split at another delimiter than the header's.
        if (found := by_name(rows, names := names or self._columns or ())) is None:
            runs = (dict(enumerate(zip(*run, strict=True))) for _, run in groupby(rows, len))
            return Chunk([], 0, b"".join(self._lines(run, is_bare=True) for run in runs))
        columns = dict.fromkeys(names, [None] * len(rows)) | found
        if not columns:
            return Chunk([], 0, b"", len(rows))
        return Chunk(list(columns), len(names or rows[0]), self._lines(columns, is_bare=True))

    def names_from(self, first: Chunk | None) -> list[str]:
        return self._columns or (first.names[: first.width] if first else [])

    def header(self, names: Sequence[str]) -> bytes:
        return self._header(names) if names else b""

    def under(self, names: list[str], chunk: Chunk) -> bytes:
        """The chunk's lines, with their cells in the order of `names`."""
        if chunk.empty_rows:
            return self._lines(dict.fromkeys(names, [None] * chunk.empty_rows), is_bare=True)
        if chunk.names == names:
            return chunk.lines
        if not (names and chunk.names):
            raise TypeError(MIXED)
        if new := [name for name in chunk.names if name not in names]:
            raise ValueError(f"a record has the key {new[0]!r}, and the first has not. Pass columns=.")
        with fields_up_to(len(chunk.lines)):
            cells = list(self._dialect.reader(chunk.lines.decode()))
        return self.chunk([dict(zip(chunk.names, row, strict=True)) for row in cells], names).lines
