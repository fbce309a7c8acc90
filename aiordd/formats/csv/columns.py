"""Parses rows with Arrow, where that is sure to give what Python's `csv` module gives."""

import codecs
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from aiordd.compiler.columns.evaluation import evaluate
from aiordd.compiler.columns.kernels.text import white_space
from aiordd.compiler.columns.lowering import lower, obstacle
from aiordd.compiler.expressions import Expression, Variable
from aiordd.core.batches.arrays import NeedsRowsError, pa, pc, require
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.vector import in_one_piece
from aiordd.formats.csv.dialect import Dialect

_CELL = Variable("argument", "cell")


def columns_in(
    data: bytes, names: Sequence[str], dialect: Dialect, codec: tuple[str, str], wanted: Sequence[str]
) -> Columns | None:
    """None if a row is bad or blank. Arrow is lax about quotes, so they must be known to be in order."""
    csv = import_module("pyarrow.csv")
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
            # The first column nearly always shows that a row is not blank.
            csv.ConvertOptions(
                include_columns=list(dict.fromkeys([names[0], *wanted])),
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
            ),
        )
    except (ValueError, OverflowError, pa.ArrowException):
        return None
    return None if _has_blank_row(table) else Columns(table.select(wanted))


def compiled(converters: Mapping[str, Any]) -> dict[str, Expression] | None:
    trees = {name: lower(convert, _CELL) for name, convert in converters.items()}
    return None if any(map(obstacle, trees.values())) else trees


def converted_columns(rows: Columns, converters: Mapping[str, Expression]) -> Columns | None:
    """None if a converter fails, or gives values of several types."""
    table = rows.table
    for position, name in enumerate(table.schema.names):
        if name in converters:
            try:
                column = evaluate(converters[name], _CELL, in_one_piece(table[name]))
                require(not pa.types.is_nested(column.type))
            except NeedsRowsError:
                return None
            table = table.set_column(position, name, column)
    return Columns(table)


def _has_blank_row(table: Any) -> bool:

    for name in table.schema.names:
        has_content = pc.binary_length(pc.utf8_ltrim(table[name], white_space())).cast("bool")
        if pc.all(has_content, min_count=0).as_py():
            return False
        table = table.filter(pc.invert(has_content))
    return True
