"""The table from operation to kernel. A kernel's guards raise `NeedsRowsError` where it might differ from
Python; the operation's own function is then called on each value, so a kernel is only ever a short cut.

Arrays come widened, and at least one operand is an array.
"""

import functools
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from aiordd.compiler.expressions import Constant, constant
from aiordd.core.batches.arrays import (
    Array,
    Numbers,
    as_numpy,
    bytes_of,
    from_numpy,
    is_dict,
    is_tuple,
    lists_of,
    may_be_absent,
    np,
    offsets_of,
    pa,
    pc,
    repeated,
    require,
    take,
    widened,
)
from aiordd.core.batches.conversion import from_python, to_python
from aiordd.core.batches.times import FIRST_DAY, LAST_DAY, UNITS_A_DAY

# An array or a `Constant`.
Operand: TypeAlias = Any

_EXACT_IN_FLOAT, _INT64 = 2**53, 2**63
_MICROSECONDS_A_DAY = UNITS_A_DAY["us"]


def _array(operand: Operand) -> Array:
    """A constant is one row, which NumPy repeats as needed."""
    return from_python([operand.value]) if isinstance(operand, Constant) else operand


def _constant(operand: Operand, kind: type) -> Any:
    require(isinstance(operand, Constant) and operand.kind is kind)
    return operand.value


def _column(operand: Operand, *kinds: Any) -> Array:
    require(not isinstance(operand, Constant) and not operand.null_count and operand.type in kinds)
    return operand


def _numbers(operand: Operand, nulls: bool = False) -> Numbers:
    array = _array(operand)
    require((nulls or not array.null_count) and array.type in (pa.int64(), pa.float64(), pa.bool_()))
    return as_numpy(array).astype("int64") if array.type == pa.bool_() else as_numpy(array)


def magnitude(numbers: Numbers) -> int:
    """The largest size of any integer; 0 for floats."""
    return max(int(numbers.max()), -int(numbers.min())) if numbers.dtype.kind == "i" and len(numbers) else 0


def _arithmetic(
    function: Any, is_safe: Callable[[int, int], bool], divides: bool, *operands: Operand
) -> Array:
    left, right = map(_numbers, operands)
    require((not divides or right.all()) and is_safe(magnitude(left), magnitude(right)))
    with np.errstate(all="ignore"):
        return from_numpy(function(left, right))


def _add(left: Operand, right: Operand) -> Array:
    if _array(left).type == pa.string():
        return pc.binary_join_element_wise(_text(left), _text(right), _array(constant(""))[0])
    return _arithmetic(operator.add, lambda a, b: a + b < _INT64, False, left, right)


def _bitwise(function: Any, *operands: Operand) -> Array:
    left, right = map(_array, operands)
    require(left.type == right.type and left.type in (pa.int64(), pa.bool_()))
    require(not left.null_count and not right.null_count)
    return from_numpy(function(as_numpy(left), as_numpy(right)))


def _signed(function: Any, operand: Operand) -> Array:
    require(magnitude(numbers := _numbers(operand)) < _INT64)
    return from_numpy(function(numbers))


def _whole(rounding: str, operand: Operand) -> Array:
    numbers = _numbers(operand)
    require(numbers.dtype.kind == "i" or (abs(numbers) < _INT64).all())
    return from_numpy(
        numbers if numbers.dtype.kind == "i" else getattr(np, rounding)(numbers).astype("int64")
    )


def _compare(function: Any, on_text: str, *operands: Operand) -> Array:
    left, right = map(_array, operands)
    with_nulls = [array for array in (left, right) if array.null_count]
    require(len(with_nulls) <= (function is operator.eq))
    if left.type == right.type == pa.string():
        texts = (_array(it)[0] if isinstance(it, Constant) else it for it in operands)
        result = as_numpy(getattr(pc, on_text)(*texts))
    elif left.type == right.type and left.type in (pa.date32(), pa.timestamp("us")):
        result = function(as_numpy(left), as_numpy(right))
    else:
        first, second = _numbers(left, True), _numbers(right, True)
        require(first.dtype == second.dtype or magnitude(first) + magnitude(second) <= _EXACT_IN_FLOAT)
        result = function(first, second)
    return from_numpy(result & as_numpy(with_nulls[0].is_valid()) if with_nulls else result)


def truth(operand: Array) -> Array:
    kind = operand.type
    if kind == pa.bool_() or kind == pa.null():
        result = as_numpy(operand.cast(pa.bool_()))
    elif kind == pa.string() or pa.types.is_list(kind):
        result = np.diff(offsets_of(operand)) > 0
    else:
        result = _numbers(operand, True) != 0
    return from_numpy(result & as_numpy(operand.is_valid()) if operand.null_count else result)


def _is(operand: Operand, other: Operand) -> Array:
    _constant(other, type(None))
    return operand.is_null()


def _text(operand: Operand) -> Any:
    return (
        _array(constant(_constant(operand, str)))[0]
        if isinstance(operand, Constant)
        else _column(operand, pa.string())
    )


def _pattern(operand: Operand) -> str:
    pattern: str = _constant(operand, str)
    require(pattern and not any("\ud800" <= character <= "\udfff" for character in pattern))
    return pattern


def _is_ascii(strings: Array) -> bool:
    return bool(bytes_of(strings).max(initial=0) < 0x80)


def _on_ascii(kernel: str, operand: Operand) -> Array:
    require(_is_ascii(strings := _column(operand, pa.string())))
    # A copy, since `ascii_lower` and `ascii_upper` misread an array whose first offset is not 0.
    return getattr(pc, kernel)(pa.concat_arrays([strings]))


def _with_patterns(kernel: str, count: int, operand: Operand, *patterns: Operand) -> Array:
    require(len(patterns) == count)
    return getattr(pc, kernel)(_column(operand, pa.string()), *map(_pattern, patterns))


def _contains(operand: Operand, part: Operand) -> Array:
    """As a regular expression, since that finds a literal twice as fast as `match_substring`."""
    literal = "".join(f"\\x{{{ord(character):x}}}" for character in _pattern(part))
    return pc.match_substring_regex(_column(operand, pa.string()), literal)


@functools.cache
def white_space() -> str:
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


def _strip(kernel: str, operand: Operand, characters: Operand | None = None) -> Array:
    strings = _column(operand, pa.string())
    if characters is None and _is_ascii(strings):
        return getattr(pc, "ascii_" + kernel)(strings, "".join(filter(str.isascii, white_space())))
    return getattr(pc, "utf8_" + kernel)(
        strings, white_space() if characters is None else _pattern(characters)
    )


def _split(operand: Operand, separator: Operand | None = None, most: Operand | None = None) -> Array:
    strings = _column(operand, pa.string())
    if separator is not None:
        require(-1 <= (splits := -1 if most is None else _constant(most, int)) < _INT64)
        return pc.split_pattern(strings, _pattern(separator), max_splits=splits)
    # The quicker kernel does not split at the separators from 0x1c to 0x1f.
    is_usual = _is_ascii(strings) and (bytes_of(strings) - 0x1C).min(initial=4) > 3
    lists = (pc.ascii_split_whitespace if is_usual else pc.utf8_split_whitespace)(strings)
    # Arrow gives an empty string for white space at either end.
    kept = np.diff(offsets_of(lists.values)) > 0
    return lists if kept.all() else filtered_lists(offsets_of(lists), lists.values, kept)


def filtered_lists(offsets: Numbers, items: Array, kept: Numbers) -> Array:
    lengths = np.diff(np.concatenate([[0], np.cumsum(kept)])[offsets])
    return lists_of(lengths, items.filter(from_numpy(kept)))


def _parse(kind: Any, strings: Array) -> Array:
    """Digits, a minus and a point are what Arrow reads as Python does."""
    is_plain = (bytes_of(strings) - ord("-")).max(initial=0) <= ord("9") - ord("-")
    require(not strings.null_count and is_plain and np.diff(offsets_of(strings)).max() < 100)
    return strings.cast(kind)


def _int(operand: Array) -> Array:
    return _parse(pa.int64(), operand) if operand.type == pa.string() else _whole("trunc", operand)


def _float(operand: Array) -> Array:
    if operand.type == pa.string():
        return _parse(pa.float64(), operand)
    return from_numpy(_numbers(operand).astype("float64"))


def _str(operand: Array) -> Array:
    return _column(operand, pa.string(), pa.int64()).cast(pa.string())


def _lengths(operand: Operand) -> Numbers:
    require(not isinstance(operand, Constant) and pa.types.is_list(operand.type) and not operand.null_count)
    return np.diff(offsets_of(operand))


def _len(operand: Array) -> Array:
    if operand.type == pa.string():
        strings = _column(operand, pa.string())
        return (pc.binary_length if _is_ascii(strings) else pc.utf8_length)(strings).cast(pa.int64())
    return from_numpy(_lengths(operand).astype("int64"))


def _list(operand: Array) -> Array:
    _lengths(operand)
    return operand


def _sum(operand: Array) -> Array:
    """Not of floats, which `sum` adds in a way that depends on Python's version."""
    offsets = np.concatenate([[0], np.cumsum(_lengths(operand))])
    numbers = as_numpy(_column(widened(operand.flatten()), pa.int64()))
    require(magnitude(numbers) * len(numbers) < _INT64)
    return from_numpy(np.diff(np.concatenate([[0], np.cumsum(numbers)])[offsets]))


def _fields(operand: Operand) -> Any:
    require(not isinstance(operand, Constant) and pa.types.is_struct(operand.type) and not operand.null_count)
    return operand.type


def _getitem(operand: Operand, key: Operand) -> Array:
    require(not isinstance(operand, Constant) and isinstance(key, Constant))
    if pa.types.is_list(operand.type):
        index, lengths = _constant(key, int), _lengths(operand)
        require(-int(lengths.min()) <= index < int(lengths.min()))
        offsets = offsets_of(operand)
        return take(operand.values, (offsets[:-1] if index >= 0 else offsets[1:]) + index)
    if operand.type == pa.string():
        part = _constant(key, slice)
        require(
            part.step is None
            and all(end is None or (type(end) is int and 0 <= end < 2**31) for end in (part.start, part.stop))
        )
        return pc.utf8_slice_codeunits(_column(operand, pa.string()), part.start or 0, part.stop)
    if is_tuple(kind := _fields(operand)):
        require(-kind.num_fields <= _constant(key, int) < kind.num_fields)
        return operand.field(key.value % kind.num_fields)
    require((index := kind.get_field_index(_pattern(key))) >= 0)
    require(not (may_be_absent(kind.field(index)) and operand.field(index).null_count))
    return operand.field(index)


def _get(operand: Operand, key: Operand) -> Array:
    require(is_dict(kind := _fields(operand)))
    found = kind.get_all_field_indices(_pattern(key))
    return operand.field(found[-1]) if found else pa.nulls(len(operand))


def _times(operand: Operand, *kinds: Any) -> Array:
    """Only such as Python can hold."""
    counts = as_numpy(times := _column(operand, pa.timestamp("us"), *kinds))
    each = 1 if times.type == pa.date32() else _MICROSECONDS_A_DAY
    require(int(counts.min()) // each >= FIRST_DAY and int(counts.max()) // each <= LAST_DAY)
    return times


def _part_of_time(kernel: str, operand: Array) -> Array:
    times = _times(operand, *[pa.date32()] * (kernel in ("year", "month", "day", "day_of_week")))
    if kernel == "date":
        return from_numpy((as_numpy(times) // _MICROSECONDS_A_DAY).astype("int32")).view(pa.date32())
    return getattr(pc, kernel)(times)


def _strftime(operand: Operand, pattern: Operand) -> Array:
    """Python formats each distinct day, hour or minute, where the pattern shows no more than that."""
    text, times = _pattern(pattern), _times(operand)
    codes = set(re.findall("%(.?)", text, re.DOTALL)) - set("%aAbBdFGjmuUVwWyY")
    require(codes <= set("HIpM"))
    each = 60_000_000 if "M" in codes else 3_600_000_000 if codes else _MICROSECONDS_A_DAY
    encoded = from_numpy(as_numpy(times) // each).dictionary_encode()
    starts = to_python(from_numpy(as_numpy(encoded.dictionary) * each).view(times.type))
    return repeated(from_python([start.strftime(text) for start in starts]), as_numpy(encoded.indices))


_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}

KERNELS: dict[str, Callable[..., Array]] = {
    "add": _add,
    "sub": partial(_arithmetic, operator.sub, lambda a, b: a + b < _INT64, False),
    "mul": partial(_arithmetic, operator.mul, lambda a, b: a * b < _INT64, False),
    "truediv": partial(_arithmetic, operator.truediv, lambda a, b: max(a, b) <= _EXACT_IN_FLOAT, True),
    "floordiv": partial(_arithmetic, operator.floordiv, lambda a, b: a < _INT64, True),
    "mod": partial(_arithmetic, operator.mod, lambda a, b: a < _INT64, True),
    **{name: partial(_bitwise, getattr(operator, name)) for name in ("and_", "or_", "xor")},
    **{name: partial(_signed, getattr(operator, name)) for name in ("neg", "abs")},
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_whole, "rint"),
    **{name: partial(_compare, getattr(operator, name), kernel) for name, kernel in _COMPARISONS.items()},
    "ne": lambda *operands: pc.invert(KERNELS["eq"](*operands)),
    "bool": truth,
    "is_": _is,
    "int": _int,
    "float": _float,
    "str": _str,
    "format": _str,
    "len": _len,
    "list": _list,
    "sum": _sum,
    "getitem": _getitem,
    ".get": _get,
    "contains": _contains,
    ".startswith": partial(_with_patterns, "starts_with", 1),
    ".endswith": partial(_with_patterns, "ends_with", 1),
    ".replace": partial(_with_patterns, "replace_substring", 2),
    ".split": _split,
    **{f".{side}strip": partial(_strip, f"{side}trim") for side in ("", "l", "r")},
    **{f".{name}": partial(_on_ascii, f"ascii_{name}") for name in ("lower", "upper")},
    **{f".is{name}": partial(_on_ascii, f"ascii_is_{name}") for name in ("alpha", "alnum")},
    ".isdigit": partial(_on_ascii, "ascii_is_decimal"),
    **{
        f".{name}": partial(_part_of_time, name)
        for name in ("year", "month", "day", "hour", "minute", "second", "date")
    },
    ".strftime": _strftime,
    ".weekday": partial(_part_of_time, "day_of_week"),
}
