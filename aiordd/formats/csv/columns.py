"""Parses rows with Arrow, where that is sure to give what Python's `csv` module gives."""

import codecs
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from aiordd.core.batches.columns import Columns, arrow
from aiordd.formats.csv.dialect import Dialect


@cache
def _white_space() -> str:
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


def columns_in(data: bytes, names: Sequence[str], dialect: Dialect, codec: tuple[str, str]) -> Columns | None:
    """None if a row is bad or blank. Arrow is lax about quotes, so they must be known to be in order."""
    pa, csv = arrow(), import_module("pyarrow.csv")
    try:
        if not data.isascii():
            data = data.decode(*codec).encode()
        # Arrow drops a leading byte-order mark, and its vector scan stops at a zero byte.
        if data.startswith(codecs.BOM_UTF8) or b"\0" in data:
            return None
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except (ValueError, OverflowError, pa.ArrowException):
        return None
    return None if _has_blank_row(table) else Columns(table)


def _has_blank_row(table: Any) -> bool:
    compute = arrow().compute
    for name in table.schema.names:
        has_content = compute.binary_length(compute.utf8_ltrim(table[name], _white_space())).cast("bool")
        if compute.all(has_content, min_count=0).as_py():
            return False
        table = table.filter(compute.invert(has_content))
    return True
