"""Works out a CSV file's delimiter and columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from aiordd.formats.csv.dialect import QUOTE_HINT, USUAL_DELIMITERS, Dialect

# A bar is too common in text to be chosen unasked.
_DELIMITERS = USUAL_DELIMITERS.replace("|", "")
_SAMPLE_ROWS = 20
# Spreadsheets write this above the header to name the delimiter.
_DECLARATION = re.compile(r'"?sep=([\t !#-~])"?[,;]*\r?\n?', re.IGNORECASE)

TITLE_HINT = "If there is a title above the header, pass skip_rows=."


class Layout(NamedTuple):
    dialect: Dialect
    # None without a header.
    columns: list[str] | None
    # How many lines come before the first row of data.
    lines: int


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


def first_content(
    lines: Sequence[str], skip_rows: int, dialect: Dialect, header: bool
) -> tuple[int, Dialect]:
    """The index of the first row, and `dialect` with any delimiter that is declared above that row."""
    for index in range(skip_rows, len(lines)):
        if declared := _DECLARATION.fullmatch(lines[index]):
            dialect = dialect._replace(delimiter=dialect.delimiter or declared[1])
        # Empty cells in quotes are data, but name no columns.
        elif not _is_blank(lines[index], dialect if header else dialect._replace(quote=None)):
            return index, dialect
    return len(lines), dialect


def layout_of(lines: Sequence[str], first: int, dialect: Dialect, header: bool) -> Layout:
    """Raises ValueError for what is wrong with the `first` row."""
    text = "".join(lines[first:])
    try:
        with fields_up_to(len(text)):
            if dialect.delimiter is None:
                dialect = dialect._replace(delimiter=_delimiter_of(text, dialect, header))
            if not header:
                return Layout(dialect, None, first)
            later_cells = next(dialect.reader(text, strict=False))[1:]
            spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
            reader = (dialect := dialect._replace(spaced=spaced)).reader(text)
            return Layout(dialect, _columns(next(reader)), first + reader.line_num)
    except csv.Error as error:
        raise ValueError(f"the header is malformed ({error}). {TITLE_HINT} {QUOTE_HINT}") from None


def _is_blank(line: str, dialect: Dialect) -> bool:
    delimiters, quote = dialect.delimiter or _DELIMITERS, dialect.quote or ""
    if set("".join(line.split())) - set(delimiters + quote) or (quote and line.count(quote) % 2):
        return False
    return any(not _widths(line, dialect, delimiter) for delimiter in delimiters)


def _widths(text: str, dialect: Dialect, delimiter: str) -> list[int]:
    rows = dialect._replace(delimiter=delimiter).reader(text, strict=False)
    return [len(row) for row in islice(filter(has_content, rows), _SAMPLE_ROWS)]


def _delimiter_of(text: str, dialect: Dialect, header: bool) -> str:
    # What one delimiter's quotes enclose is no sign of another.
    inside = rf"[^\r\n{USUAL_DELIMITERS}]"
    text = re.sub(f"(?<!{inside}){dialect.quoted_field()}(?!{inside})", "x", text)
    widths = {
        d: (d not in (dialect.quote, dialect.escape) and _widths(text, dialect, d)) or [1]
        for d in USUAL_DELIMITERS
    }
    # Of those in the first row: the one that most rows agree with, and then the one that gives most names.
    # Without names, `1,a;b;c` is as likely to have two fields as three.
    scores = {
        d: (widths[d].count(widths[d][0]), header and widths[d][0]) for d in _DELIMITERS if widths[d][0] > 1
    }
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
