"""Kernels for dates, times and durations, all counted in microseconds. A time is naive or in UTC."""

import operator
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from typing import Any, Literal, TypeAlias

from aiordd.compiler.columns.kernels.numbers import EXACT_IN_FLOAT, magnitude
from aiordd.compiler.columns.kernels.operands import (
    Kernels,
    Operand,
    array_of,
    comparisons,
    pattern_of,
)
from aiordd.compiler.expressions import Constant, constant
from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    Numbers,
    as_numpy,
    from_numpy,
    np,
    pa,
    pc,
    repeated,
    require,
)
from aiordd.core.batches.conversion import from_python, to_python
from aiordd.core.batches.times import FIRST_DAY, LAST_DAY, UNITS_A_DAY

_Kind: TypeAlias = Literal["date", "naive", "utc", "duration"]

_DAY, _SECOND = UNITS_A_DAY["us"], 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def _kind_of(kind: Any) -> _Kind:
    if pa.types.is_timestamp(kind) and kind.tz in (None, "UTC"):
        return "utc" if kind.tz else "naive"
    require(kind == pa.date32() or pa.types.is_duration(kind))
    return "date" if kind == pa.date32() else "duration"


def _require_in_range(kind: _Kind, counts: Numbers, each_day: int = _DAY) -> None:
    """Python can hold these, and no sum of two passes 64 bits."""
    first, last = (-LAST_DAY, LAST_DAY) if kind == "duration" else (FIRST_DAY, LAST_DAY)
    require(int(counts.min()) // each_day >= first and int(counts.max()) // each_day <= last)


def _checked(array: Array, *, nulls: bool = False) -> _Kind:
    """Not nanoseconds, with which arithmetic gives pandas' classes."""
    kind = _kind_of(array.type)
    require(_unit_of(array) in UNITS_A_DAY and (nulls or not array.null_count))
    _require_in_range(kind, as_numpy(array), UNITS_A_DAY[_unit_of(array)])
    return kind


def _unit_of(array: Array) -> str:
    return getattr(array.type, "unit", "D")


def _counted(operand: Operand, *, nulls: bool = False) -> tuple[_Kind, Numbers]:
    if isinstance(operand, Constant) and operand.kind is datetime and type(operand.value.tzinfo) is timezone:
        return "utc", np.array([(operand.value - _EPOCH) // timedelta(microseconds=1)])
    kind = _checked(array := array_of(operand), nulls=nulls)
    scale = _DAY // UNITS_A_DAY[_unit_of(array)]
    return kind, as_numpy(array) if scale == 1 else as_numpy(array).astype("int64") * scale


def _without_nanoseconds(operand: Operand) -> Operand:
    """The cast fails if it would cut a time."""
    is_time = not isinstance(operand, Constant) and pa.types.is_timestamp(operand.type)
    has_them = is_time and operand.type.unit == "ns"
    return operand.cast(pa.timestamp("us", operand.type.tz)) if has_them else operand


def _array_from(kind: _Kind, counts: Numbers) -> Array:
    _require_in_range(kind, counts)
    if kind == "date":
        return from_numpy((counts // _DAY).astype("int32")).view(pa.date32())
    zone = "UTC" if kind == "utc" else None
    return from_numpy(counts).view(pa.duration("us") if kind == "duration" else pa.timestamp("us", zone))


def _compare(name: str, *operands: Operand) -> Numbers:
    with suppress(NeedsRowsError):  # These need no converting, which takes longer than comparing.
        left, right = map(array_of, operands)
        require(left.type == right.type and left.type in (pa.date32(), pa.timestamp("us")))
        return getattr(operator, name)(as_numpy(left), as_numpy(right))
    (kind, left), (other_kind, right) = (_counted(_without_nanoseconds(it), nulls=True) for it in operands)
    require(kind == other_kind)
    return getattr(operator, name)(left, right)


def _shifted(function: Any, time: Operand, duration: Operand) -> Array:
    (kind, counts), shift = _counted(time), _microseconds(duration)
    require(kind != "date" or not (shift % _DAY).any())  # A date ignores the rest of a day.
    require(kind != "utc" or not isinstance(time, Constant))  # It would keep its own zone.
    return _array_from(kind, function(counts, shift))


def _add(left: Operand, right: Operand) -> Array:
    return _shifted(operator.add, *((right, left) if _counted(left)[0] == "duration" else (left, right)))


def _subtract(*operands: Operand) -> Array:
    (kind, left), (other_kind, right) = map(_counted, operands)
    return _array_from("duration", left - right) if kind == other_kind else _shifted(operator.sub, *operands)


def _microseconds(operand: Operand) -> Numbers:
    kind, counts = _counted(operand)
    require(kind == "duration")
    return counts


def _divided(function: Any, *operands: Operand) -> Array:
    left, right = map(_microseconds, operands)
    require(right.all() and max(magnitude(left), magnitude(right)) <= EXACT_IN_FLOAT)
    return from_numpy(function(left, right))


def _part(kernel: str, operand: Array, *, of_dates: bool = False) -> Array:
    kind = _checked(times := _without_nanoseconds(operand))
    require(kind != "duration" and (kind != "date" or of_dates))
    return getattr(pc, kernel)(times.view(pa.timestamp(times.type.unit)) if kind == "utc" else times)


def _on_the_clock(operand: Operand) -> Numbers:
    kind, counts = _counted(_without_nanoseconds(operand))
    require(kind in ("naive", "utc"))
    return counts


def _strftime(operand: Operand, pattern: Operand) -> Array:
    """Python formats each distinct day, hour or minute, where the pattern shows no more than that."""
    text, counts = pattern_of(pattern), _on_the_clock(operand)
    codes = set(re.findall("%(.?)", text, re.DOTALL)) - set("%aAbBdFGjmuUVwWyY")
    require(codes <= set("HIpM"))
    each = 60 * _SECOND if "M" in codes else 3600 * _SECOND if codes else _DAY
    encoded = from_numpy(counts // each).dictionary_encode()
    starts = to_python(from_numpy(as_numpy(encoded.dictionary) * each).view(pa.timestamp("us")))
    return repeated(from_python([start.strftime(text) for start in starts]), as_numpy(encoded.indices))


KERNELS: Kernels = {
    "add": _add,
    "sub": _subtract,
    **{name: partial(_divided, getattr(operator, name)) for name in ("truediv", "floordiv")},
    **comparisons(_compare),
    **{f".{name}": partial(_part, name, of_dates=True) for name in ("year", "month", "day")},
    ".weekday": partial(_part, "day_of_week", of_dates=True),
    **{f".{name}": partial(_part, name) for name in ("hour", "minute", "second")},
    ".date": lambda operand: _array_from("date", _on_the_clock(operand)),
    ".strftime": _strftime,
    ".days": lambda operand: from_numpy(_microseconds(operand) // _DAY),
    ".seconds": lambda operand: from_numpy(_microseconds(operand) % _DAY // _SECOND),
    ".total_seconds": lambda operand: _divided(operator.truediv, operand, constant(timedelta(seconds=1))),
}
