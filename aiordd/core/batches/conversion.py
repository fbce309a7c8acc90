"""From Arrow arrays to Python values and back, with no value or type altered."""

import functools
import struct
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import chain, pairwise
from types import NoneType
from typing import Any

from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    dict_of,
    from_numpy,
    is_tuple,
    lists_of,
    may_be_absent,
    np,
    offsets_of,
    pa,
    pc,
    require,
    split_text,
    spread,
    tuple_of,
)
from aiordd.core.batches.dicts import as_dicts
from aiordd.core.batches.times import times_from_python, times_to_python


def to_python(array: Array, name: str = "") -> list[Any]:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return to_python(array.dictionary_decode(), name)
    if pa.types.is_struct(kind) and kind.num_fields:
        names = [name if is_tuple(kind) else field.name for field in kind]
        rows = zip(*map(to_python, array.flatten(), names), strict=True)
        values: list[Any] = list(rows) if is_tuple(kind) else as_dicts(names, rows)
        for key in (field.name for field in kind if may_be_absent(field)):
            for row in values:
                if row[key] is None:
                    del row[key]
    elif pa.types.is_list(kind):
        offsets = offsets_of(array)
        items = to_python(array.values[offsets[0] : offsets[-1]], name)
        values = [items[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
    else:
        return values_of(name, array)
    return _with_nulls(values, array)


def _with_nulls(values: list[Any], column: Any) -> list[Any]:
    for position in pc.indices_nonzero(column.is_null()).to_pylist() if column.null_count else ():
        values[position] = None
    return values


def values_of(name: str, column: Any) -> list[Any]:
    """A column as Python values. One that Python cannot hold is an error, and is never cut to fit."""
    with suppress(NeedsRowsError, ValueError):
        return _with_nulls(times_to_python(column), column)
    try:
        if getattr(column.type, "unit", None) == "ns":
            if pa.types.is_time(column.type):
                column = column.cast(pa.time64("us"))
            elif pa.types.is_timestamp(column.type) and not _has_pandas():
                from aiordd.core.nanoseconds import exact_datetimes

                return exact_datetimes(pa, column)
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"a value of the column {name!r} ({column.type}) has no Python form: {error}. Leave the column "
            'out, or convert it in map_batches(f, size, format="arrow").'
        ) from None
    return values


@functools.cache
def _has_pandas() -> bool:
    from importlib.util import find_spec

    return find_spec("pandas") is not None


def from_python(values: Sequence[Any], seen: set[int] | None = None) -> Array:
    """An array that gives back exactly `values`. Given `seen`, no dict or list may come twice."""
    try:
        return _from_python(values, seen)
    except (OverflowError, UnicodeError, RecursionError, struct.error, pa.ArrowException):
        raise NeedsRowsError from None


def _from_python(values: Sequence[Any], seen: set[int] | None) -> Array:
    kinds = set(map(type, values))
    if kinds <= {NoneType}:
        return pa.nulls(len(values))
    if NoneType in kinds:
        present = np.array([value is not None for value in values])
        return spread(_from_python([value for value in values if value is not None], seen), present)
    kind = kinds.pop()
    require(not kinds)
    if kind in (int, float, bool):
        code = {int: "q", float: "d", bool: "?"}[kind]  # Twice as fast as NumPy's own conversion.
        return from_numpy(np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code))
    if kind is str:
        strings = split_text("\0".join(values).encode(), b"\0")
        return strings if len(strings) == len(values) else pa.array(values, pa.string())
    if kind in (date, datetime, timedelta):
        return times_from_python(kind, values)
    if kind is bytes:
        return pa.array(values)
    if kind is tuple:
        require(values[0] and len(set(map(len, values))) == 1)
        return tuple_of([_from_python(members, seen) for members in zip(*values, strict=True)])
    require(kind in (list, dict))
    if seen is not None:
        expected = len(seen) + len(values)
        seen.update(map(id, values))
        require(len(seen) == expected)
    if kind is list:
        items = _from_python(list(chain.from_iterable(values)), seen)
        return lists_of(np.fromiter(map(len, values), "int32"), items)
    require(len(set(map(tuple, values))) == 1)
    columns = zip(values[0], zip(*map(dict.values, values), strict=True), strict=True)
    return dict_of({name: _from_python(column, seen) for name, column in columns})
