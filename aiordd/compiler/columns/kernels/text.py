"""Kernels for text, where Arrow's idea of case, white space and numerals is Python's."""

import functools
from functools import partial
from typing import Any

from aiordd.compiler.columns.kernels.containers import filtered_lists
from aiordd.compiler.columns.kernels.operands import (
    Kernels,
    Operand,
    array_of,
    column_of,
    comparisons,
    constant_of,
    pattern_of,
)
from aiordd.compiler.expressions import Constant, constant
from aiordd.core.batches.arrays import (
    Array,
    Numbers,
    as_numpy,
    bytes_of,
    from_numpy,
    np,
    offsets_of,
    pa,
    pc,
    require,
    take,
    tuple_of,
)

_COMPARISONS = {"eq": "equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


def _text(operand: Operand) -> Any:
    return (
        array_of(constant(constant_of(operand, str)))[0]
        if isinstance(operand, Constant)
        else column_of(operand, pa.string())
    )


def _add(left: Operand, right: Operand) -> Array:
    return pc.binary_join_element_wise(_text(left), _text(right), _text(constant("")))


def _compare(name: str, *operands: Operand) -> Numbers:
    require(all(isinstance(it, Constant) or it.type == pa.string() for it in operands))
    texts = (_text(it) if isinstance(it, Constant) else it for it in operands)
    return as_numpy(getattr(pc, _COMPARISONS[name])(*texts))


def _is_ascii(strings: Array) -> bool:
    return bool(bytes_of(strings).max(initial=0) < 0x80)


def _on_ascii(kernel: str, operand: Operand) -> Array:
    require(_is_ascii(strings := column_of(operand, pa.string())))
    # A copy, since `ascii_lower` and `ascii_upper` misread an array whose first offset is not 0.
    return getattr(pc, kernel)(pa.concat_arrays([strings]))


def _with_patterns(kernel: str, count: int, operand: Operand, *patterns: Operand) -> Array:
    require(len(patterns) == count)
    return getattr(pc, kernel)(column_of(operand, pa.string()), *map(pattern_of, patterns))


def _contains(operand: Operand, part: Operand) -> Array:
    """As a regular expression, since that finds a literal twice as fast as `match_substring`."""
    literal = "".join(f"\\x{{{ord(character):x}}}" for character in pattern_of(part))
    return pc.match_substring_regex(column_of(operand, pa.string()), literal)


@functools.cache
def white_space() -> str:
    return "".join(filter(str.isspace, map(chr, range(0x3001))))


def _strip(kernel: str, operand: Operand, characters: Operand | None = None) -> Array:
    strings = column_of(operand, pa.string())
    if characters is None and _is_ascii(strings):
        return getattr(pc, "ascii_" + kernel)(strings, "".join(filter(str.isascii, white_space())))
    return getattr(pc, "utf8_" + kernel)(
        strings, white_space() if characters is None else pattern_of(characters)
    )


def _split_at(operand: Operand, separator: Operand, most: Operand, *, reverse: bool = False) -> Array:
    # With no limit, Arrow goes from the left, which differs if the separator can overlap itself.
    require((0 if reverse else -1) <= (splits := constant_of(most, int)) < 2**63)
    strings = column_of(operand, pa.string())
    return pc.split_pattern(strings, pattern_of(separator), max_splits=splits, reverse=reverse)


def _split(operand: Operand, separator: Operand | None = None, most: Operand | None = None) -> Array:
    if separator is not None:
        return _split_at(operand, separator, constant(-1) if most is None else most)
    strings = column_of(operand, pa.string())
    # The quicker kernel does not split at the separators from 0x1c to 0x1f.
    is_usual = _is_ascii(strings) and (bytes_of(strings) - 0x1C).min(initial=4) > 3
    lists = (pc.ascii_split_whitespace if is_usual else pc.utf8_split_whitespace)(strings)
    # Arrow gives an empty string for white space at either end.
    kept = np.diff(offsets_of(lists.values)) > 0
    return lists if kept.all() else filtered_lists(offsets_of(lists), lists.values, kept)


def _partition(operand: Operand, separator: Operand, *, reverse: bool = False) -> Array:
    lists = _split_at(operand, separator, constant(1), reverse=reverse)
    offsets, parts = offsets_of(lists), lists.values
    is_found, nothing = from_numpy(np.diff(offsets) == 2), _text(constant(""))
    before, after = take(parts, offsets[:-1]), take(parts, offsets[1:] - 1)
    if reverse:
        before = pc.if_else(is_found, before, nothing)
    else:
        after = pc.if_else(is_found, after, nothing)
    return tuple_of([before, pc.if_else(is_found, _text(separator), nothing), after])


def _slice(operand: Operand, key: Operand) -> Array:
    strings, part = column_of(operand, pa.string()), constant_of(key, slice)
    require(
        part.step is None
        and all(end is None or (type(end) is int and 0 <= end < 2**31) for end in (part.start, part.stop))
    )
    return pc.utf8_slice_codeunits(strings, part.start or 0, part.stop)


def _parse(kind: str, operand: Operand) -> Array:
    """Digits, a minus and a point are what Arrow reads as Python does."""
    strings = column_of(operand, pa.string())
    is_plain = (bytes_of(strings) - ord("-")).max(initial=0) <= ord("9") - ord("-")
    require(is_plain and np.diff(offsets_of(strings)).max() < 100)
    return strings.cast(kind)


def _str(operand: Array) -> Array:
    return column_of(operand, pa.string(), pa.int64()).cast(pa.string())


def _len(operand: Array) -> Array:
    strings = column_of(operand, pa.string())
    return (pc.binary_length if _is_ascii(strings) else pc.utf8_length)(strings).cast(pa.int64())


KERNELS: Kernels = {
    "add": _add,
    **comparisons(_compare),
    "int": partial(_parse, "int64"),
    "float": partial(_parse, "float64"),
    "str": _str,
    "format": _str,
    "len": _len,
    "getitem": _slice,
    "contains": _contains,
    ".startswith": partial(_with_patterns, "starts_with", 1),
    ".endswith": partial(_with_patterns, "ends_with", 1),
    ".replace": partial(_with_patterns, "replace_substring", 2),
    ".split": _split,
    ".rsplit": partial(_split_at, reverse=True),
    ".partition": _partition,
    ".rpartition": partial(_partition, reverse=True),
    **{f".{side}strip": partial(_strip, f"{side}trim") for side in ("", "l", "r")},
    **{f".{name}": partial(_on_ascii, f"ascii_{name}") for name in ("lower", "upper")},
    **{f".is{name}": partial(_on_ascii, f"ascii_is_{name}") for name in ("alpha", "alnum")},
    ".isdigit": partial(_on_ascii, "ascii_is_decimal"),
}
