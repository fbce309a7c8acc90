"""Turns a batch of dicts into an Arrow table, without altering any value."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta
from itertools import chain, repeat
from numbers import Real
from typing import Any

from aiordd.core.batches.arrays import is_dict, pa, widened
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.conversion import to_python, values_of
from aiordd.core.batches.dictionaries import unordered
from aiordd.core.batches.vector import Vector

_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1, "ns": 1}
# The least number that rounds to infinity, by a float's width in bits.
_OVERFLOW = {16: 65520.0, 32: 2.0**128 - 2.0**103}
# Of an inferred decimal: room for the larger values of other parts and of later appends.
_LEAST_DIGITS = 18


def table_of(batch: Sequence[Any], schema: Any = None, known: Any = None) -> Any:
    """The table has exactly `schema`, if given. Otherwise a column has its type in `known`, if it fits."""
    if isinstance(batch, Columns):
        if schema is None:
            return batch.table
        names = batch.table.schema.names
    else:
        batch = batch if type(batch) is list else list(batch)
        if not all(issubclass(kind, dict) for kind in set(map(type, batch))):
            raise TypeError("a table holds dicts from column names to values; map the records to dicts first")
        names = list(dict.fromkeys(chain.from_iterable(batch)))
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"a table's column names must be strings, not {names}")
    if schema is None:
        if not names:
            raise ValueError("a table needs a column, but these records are empty dicts")
        types = {field.name: field.type for field in known or ()}
        return pa.table({name: _inferred(name, _values(batch, name), types.get(name)) for name in names})
    if unknown := [name for name in names if name not in schema.names]:
        raise ValueError(f"a record has the field {unknown[0]!r}, which schema= lacks")
    return pa.table([_as_field(batch, field) for field in schema], schema=schema)


def as_table_rows(batch: Sequence[Any], known: Any, becomes_text: Callable[[str], bool]) -> Sequence[Any]:
    """Dicts that kernels have made, as `Columns` of the types that `table_of` would give those dicts.

    A column that `becomes_text` gets no type in which its values would read otherwise, as 7 does as a float.
    """
    if type(batch) is not Vector or not is_dict(kind := batch.array.type) or batch.array.null_count:
        return batch
    types = {field.name: field.type for field in known}
    for field in kind:
        if field.name in types and becomes_text(field.name):
            own, known_one = (widened(pa.nulls(0, it)).type for it in (field.type, types[field.name]))
            if own != known_one:
                del types[field.name]
    try:
        columns = [
            _retyped(name, column, types.get(name))
            for name, column in zip(kind.names, batch.array.flatten(), strict=True)
        ]
    except (TypeError, ValueError):  # A schema= may yet say what they are.
        return batch
    return Columns(pa.Table.from_arrays(columns, kind.names)) if columns else batch


def _retyped(name: str, column: Any, known: Any) -> Any:
    if column.type == known:
        return column
    if known is None and column.null_count == len(column):
        return pa.nulls(len(column))
    wide = widened(column)
    with suppress(pa.ArrowException):
        if pa.types.is_timestamp(wide.type) and known is None and wide.type.tz in (None, "UTC"):
            return wide.cast(pa.timestamp("us", wide.type.tz))
        if wide.type in (pa.int64(), pa.float64(), pa.string(), pa.bool_(), pa.date32(), pa.binary()):
            if known is None:
                return wide
            if widened(narrow := wide.cast(unordered(known))).equals(wide):
                return narrow
    return _inferred(name, to_python(column, name), known)


def _values(batch: Sequence[Any], name: str) -> list[Any]:
    if not isinstance(batch, Columns):
        return list(map(dict.get, batch, repeat(name)))
    return values_of(name, batch.table[name]) if name in batch.table.schema.names else [None] * len(batch)


def _as_field(batch: Sequence[Any], field: Any) -> Any:
    column = (
        batch.table[field.name]
        if isinstance(batch, Columns) and field.name in batch.table.schema.names
        else None
    )
    if column is None or column.type != field.type:
        column = _array(field.name, _values(batch, field.name), field.type)
        if unordered(field.type) != field.type and column.null_count < len(column):
            raise TypeError(
                f"schema= makes {field.name!r} an ordered dictionary, but the rows do not say in what order. "
                "Give it ordered=False, or leave schema= out."
            )
    if column.null_count and not field.nullable:
        raise unfit(field.name, "one is missing, and the column is not nullable")
    return column


def _inferred(name: str, values: list[Any], known: Any) -> Any:
    if known is not None:
        with suppress(TypeError):  # A step has changed them after all.
            return _array(name, values, unordered(known), exact=True)
    from decimal import Decimal  # Late, for a quick start.

    if Decimal not in set(map(type, values)):
        return _array(name, values, None)
    column = _array(name, [Decimal(value) if type(value) is int else value for value in values], None)
    if column.type.precision < _LEAST_DIGITS:
        column = column.cast(pa.decimal128(_LEAST_DIGITS, column.type.scale))
    return column


def _array(name: str, values: list[Any], kind: Any, exact: bool = False) -> Any:
    """With `exact`, not even a float may be rounded to fit."""
    try:
        if kind is not None and pa.types.is_dictionary(kind):  # pyarrow builds only some kinds itself.
            column = _array(name, values, kind.value_type, exact).dictionary_encode()
            with suppress(pa.ArrowInvalid):  # Too many values for its index.
                column = column.cast(kind)
            return column
        column = pa.array(values, kind)
        if getattr(column.type, "unit", None) and (finer := _with_nanoseconds(values, column, kind is None)):
            return finer
        rounds = exact and pa.types.is_floating(kind) and kind.bit_width < 64
        if _would_alter(pa.types, values, column.type) or (
            rounds and any(a != b and a == a for a, b in zip(values, column.to_pylist(), strict=True))
        ):
            raise ValueError(f"they would be altered by becoming {column.type}")
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise unfit(name, error) from None
    return column


def _nanoseconds(value: Any) -> int:
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def _with_nanoseconds(values: list[Any], column: Any, may_choose: bool) -> Any:
    """pyarrow takes times for microseconds, and cuts off the rest. None if there is no rest."""
    if set(map(type, values)) <= {datetime, timedelta, time, type(None)} or not any(
        map(_nanoseconds, values)
    ):
        return None
    coarse, fine = (
        pa.timestamp(unit, column.type.tz) if pa.types.is_timestamp(column.type) else pa.duration(unit)
        for unit in ("us", "ns")
    )
    if not (may_choose or column.type == fine):
        return None
    counts = pa.array(values, coarse).cast(pa.int64()).to_pylist()
    return pa.array(
        [n if n is None else 1000 * n + _nanoseconds(v) for n, v in zip(counts, values, strict=True)], fine
    )


def _would_alter(types: Any, values: Sequence[Any], target: Any) -> bool:
    """pyarrow cuts 1.5 to fit an integer, takes 5 for a date, and drops unknown fields."""
    kinds = set(map(type, values))
    if types.is_struct(target):
        dicts = [value for value in values if isinstance(value, dict)]
        return not set(chain.from_iterable(dicts)) <= {field.name for field in target} or any(
            _would_alter(types, list(map(dict.get, dicts, repeat(field.name))), field.type)
            for field in target
        )
    if types.is_list(target) or types.is_large_list(target) or types.is_fixed_size_list(target):
        members = list(chain.from_iterable(value for value in values if value is not None))
        return not kinds.isdisjoint({str, bytes, set, frozenset, dict}) or _would_alter(
            types, members, target.value_type
        )
    if types.is_map(target):
        entries = [
            entry for value in values for entry in (value.items() if isinstance(value, dict) else value or ())
        ]
        return any(
            _would_alter(types, [entry[n] for entry in entries], kind)
            for n, kind in enumerate((target.key_type, target.item_type))
        )
    if types.is_dictionary(target):
        return _would_alter(types, values, target.value_type)
    if (
        types.is_floating(target)
        and (limit := _OVERFLOW.get(target.bit_width))
        and any(v is not None and limit <= abs(float(v)) < math.inf for v in values)
    ):
        return True
    if types.is_integer(target):
        return not kinds <= {int, type(None)} and any(value is not None and value % 1 for value in values)
    if types.is_temporal(target) and any(issubclass(kind, Real) for kind in kinds):
        return True
    if (unit := getattr(target, "unit", None)) and (
        _MICROSECONDS[unit] > 1 or kinds - {datetime, type(None)}
    ):
        parts = (getattr(v, "microsecond", 0) or getattr(v, "microseconds", 0) for v in values)
        if any(part % _MICROSECONDS[unit] for part in parts) or (
            unit != "ns" and any(map(_nanoseconds, values))
        ):
            return True
    if types.is_time(target):
        return any(isinstance(value, time) and value.tzinfo is not None for value in values)
    if types.is_timestamp(target):
        return any(isinstance(v, datetime) and (v.tzinfo is None) != (target.tz is None) for v in values)
    mismatches = (
        (types.is_floating, bool),
        (types.is_binary, str),
        (types.is_string, bytes),
        (types.is_large_binary, str),
        (types.is_large_string, bytes),
        (types.is_date, datetime),
    )
    return any(is_type(target) and issubclass(kind, base) for is_type, base in mismatches for kind in kinds)


def unfit(name: str, reason: object) -> TypeError:
    return TypeError(
        f"the values of {name!r} do not fit one column type ({reason}). "
        "Convert them in a map, or pass a schema= that holds them."
    )
