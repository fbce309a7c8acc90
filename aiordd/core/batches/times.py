"""Dates, times and durations, from arrays and to them, ten times as fast as Arrow's and NumPy's own ways."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import repeat
from operator import floordiv, sub
from typing import Any

from aiordd.core.batches.arrays import Array, as_numpy, from_numpy, np, pa, require

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
# The days that Python's dates can hold, counted from 1970.
FIRST_DAY, LAST_DAY = ((day - _EPOCH.date()).days for day in (date.min, date.max))
UNITS_A_DAY = {"D": 1, "s": 86_400, "ms": 86_400_000, "us": 86_400_000_000}


def times_to_python(column: Any) -> list[Any]:
    """Of an array or a chunked one. A null gives any time."""
    kind = column.type
    is_duration = pa.types.is_duration(kind)
    require(is_duration or pa.types.is_timestamp(kind) or pa.types.is_date32(kind))
    require((unit := getattr(kind, "unit", "D")) in UNITS_A_DAY and column.null_count < len(column))
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    counts = as_numpy(array) * as_numpy(array.is_valid()) if array.null_count else as_numpy(array)
    each = UNITS_A_DAY[unit]
    # With a day to spare for a zone.
    require(int(counts.min()) // each > FIRST_DAY and int(counts.max()) // each < LAST_DAY)
    zone = getattr(kind, "tz", None) and array.drop_null()[0].as_py().tzinfo
    values: list[Any] = counts.astype(f"{'m' if is_duration or zone else 'M'}8[{unit}]").tolist()
    if zone:
        return list(map(datetime.astimezone, map(_EPOCH.replace(tzinfo=UTC).__add__, values), repeat(zone)))
    return values


def times_from_python(kind: type, values: Sequence[Any]) -> Array:
    if kind is date:
        days = np.fromiter(map(date.toordinal, values), "int32", len(values))
        return from_numpy(days - _EPOCH.toordinal()).view(pa.date32())
    require(kind is timedelta or not any(value.tzinfo or value.fold for value in values))
    spans = values if kind is timedelta else map(sub, values, repeat(_EPOCH))
    counts = np.fromiter(map(floordiv, spans, repeat(_MICROSECOND)), "int64", len(values))
    return from_numpy(counts).view(pa.duration("us") if kind is timedelta else pa.timestamp("us"))
