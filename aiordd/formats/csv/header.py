"""Works out a CSV file's delimiter and columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

_DELIMITERS = (",", ";", "\t")
_SAMPLE_ROWS = 20
_NO_CONTENT = re.compile(r'[\s,;"]*')
# Spreadsheets write this above the header to name the delimiter.
_DECLARATION = re.compile(r'"?sep=([\t !#-~])"?[,;]*\r?\n?', re.IGNORECASE)

TITLE_HINT = "If there is a title above the header, pass skip_rows=."


class Layout(NamedTuple):
    delimiter: str
    # None without a header.
    columns: list[str] | None
    # How many lines come before the first row of data.
    lines: int
    # Whether a space follows each delimiter, and is no part of the field.
    spaced: bool


@contextmanager
def fields_up_to(length: int) -> Iterator[None]:
    """The `csv` module's limit belongs to the whole process, so it is raised only for a moment."""
    if length <= (usual := csv.field_size_limit()):
        yield
        return
    csv.field_size_limit(length)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def has_content(row: Sequence[str]) -> bool:
    return bool("".join(row).strip())


def first_content(lines: Sequence[str], skip_rows: int, delimiter: str | None) -> tuple[int, str | None]:
    """The index of the first row, and the delimiter if it was given or is declared above that row."""
    for index in range(skip_rows, len(lines)):
        if declared := _DECLARATION.fullmatch(lines[index]):
            delimiter = delimiter or declared[1]
        elif not _is_blank(lines[index], delimiter):
            return index, delimiter
    return len(lines), delimiter


def layout_of(lines: Sequence[str], first: int, delimiter: str | None, header: bool) -> Layout:
    """Raises ValueError for what is wrong with the `first` row."""
    try:
        with fields_up_to(sum(map(len, lines))):
            delimiter = delimiter or _delimiter_of(lines[first:])
            if not header:
                return Layout(delimiter, None, first, False)
            later_cells = next(csv.reader(lines[first:], delimiter=delimiter))[1:]
            spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
            reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
            return Layout(delimiter, _columns(next(reader)), first + reader.line_num, spaced)
    except csv.Error as error:
        raise ValueError(f"the header is malformed ({error}). {TITLE_HINT}") from None


def _is_blank(line: str, delimiter: str | None) -> bool:
    if not _NO_CONTENT.fullmatch(line.replace(delimiter or ",", ",")) or line.count('"') % 2:
        return False
    return any(not has_content(next(csv.reader([line], delimiter=d), ())) for d in delimiter or _DELIMITERS)


def _widths(lines: Sequence[str], delimiter: str) -> list[int]:
    return [
        len(row) for row in islice(filter(has_content, csv.reader(lines, delimiter=delimiter)), _SAMPLE_ROWS)
    ]


def _delimiter_of(lines: Sequence[str]) -> str:
    widths = {delimiter: _widths(lines, delimiter) or [1] for delimiter in (*_DELIMITERS, "|")}
    # Of those in the header: the one that most rows agree with, and then the one that gives most columns.
    scores = {d: (widths[d].count(widths[d][0]), widths[d][0]) for d in _DELIMITERS if widths[d][0] > 1}
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise ValueError(f"the delimiter could be {best[0]!r} or {best[1]!r}. Pass delimiter=.")
    if widths["|"][0] > 1 and not best:
        raise ValueError("the header has no comma, semicolon or tab. Pass delimiter=, such as '|'.")
    chosen = best[0] if best else ","
    for delimiter, (first, *rest) in widths.items():
        table_below = first == 1 and sum(width > 1 for width in rest) > len(rest) / 2
        if table_below and (not best or max(widths[chosen][1:], default=2) == 1):
            raise ValueError(
                f"the rows are divided by {delimiter!r}, but the first line is not. {TITLE_HINT} "
                "Otherwise pass delimiter=."
            )
    return chosen


def _columns(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:  # Spreadsheets pad rows to the width of the widest.
        names.pop()
    for name, count in Counter(names).items():
        if count > 1:
            problem = f"{count} columns are named {name!r}" if name else f"{count} columns have no name"
            raise ValueError(f"{problem}. Pass header=False to get each row as a list. {TITLE_HINT}")
    return names
