"""What a Parquet footer tells about the values in a row group's chunks, one for each column."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aiordd.core.batches.arrays import pa
from aiordd.core.batches.vector import BATCH_BYTES, MOST_ROWS
from aiordd.core.scan import Bounds

# Text that takes less than this a row is stored as numbers into a short dictionary.
_BYTES_OF_A_CODE = 3


def bounds_of(chunks: Sequence[Any], schema: Any) -> dict[str, Bounds]:
    """Of the columns whose statistics pyarrow gives as their own values."""
    found = {}
    simple = pa.float64(), pa.string(), pa.large_string(), pa.date32(), pa.timestamp("us"), pa.timestamp("ms")
    for name, chunk in _by_name(chunks, schema).items():
        kind, known = schema.field(name).type, chunk.statistics
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        is_simple = (pa.types.is_signed_integer(kind) or kind in simple) and chunk.physical_type != "INT96"
        if is_simple and known and known.has_min_max:
            with suppress(ValueError, OverflowError):
                low, high, has_none = known.min, known.max, known.null_count != 0
                is_exact = low == high and not has_none and type(low) in (int, str)
                found[name] = Bounds(low, high, has_none, is_exact)
    return found


def repetitive_text(chunks: Sequence[Any], schema: Any) -> list[str]:
    return [
        name
        for name, chunk in _by_name(chunks, schema).items()
        if schema.field(name).type in (pa.string(), pa.large_string())
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size < _BYTES_OF_A_CODE * chunk.num_values
    ]


def batch_rows(chunks: Sequence[Any], coded: Sequence[str], rows: int) -> int:
    """How many rows to decode at a time. Text may take far more room than it does in the file."""
    stored = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    has_text = any("BYTE_ARRAY" in it.physical_type and it.path_in_schema not in coded for it in chunks)
    return min(max(BATCH_BYTES * rows // max(stored, 1), 1), MOST_ROWS // (8 if has_text else 1))


def _by_name(chunks: Sequence[Any], schema: Any) -> dict[str, Any]:
    """Without nested columns, whose paths may look like another column's name."""
    paths = Counter(chunk.path_in_schema for chunk in chunks)
    return {
        it.path_in_schema: it
        for it in chunks
        if paths[it.path_in_schema] == 1 and it.path_in_schema in schema.names
    }
