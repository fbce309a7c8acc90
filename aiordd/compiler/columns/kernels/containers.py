"""Kernels for lists, tuples and dicts."""

from typing import Any

from aiordd.compiler.columns.kernels.numbers import magnitude
from aiordd.compiler.columns.kernels.operands import Kernels, Operand, column_of, constant_of, pattern_of
from aiordd.compiler.expressions import Constant
from aiordd.core.batches.arrays import (
    Array,
    Numbers,
    as_numpy,
    from_numpy,
    is_dict,
    is_tuple,
    lists_of,
    may_be_absent,
    np,
    offsets_of,
    pa,
    require,
    take,
    widened,
)


def filtered_lists(offsets: Numbers, items: Array, kept: Numbers) -> Array:
    lengths = np.diff(np.concatenate([[0], np.cumsum(kept)])[offsets])
    return lists_of(lengths, items.filter(from_numpy(kept)))


def _lengths(operand: Operand) -> Numbers:
    require(not isinstance(operand, Constant) and pa.types.is_list(operand.type) and not operand.null_count)
    return np.diff(offsets_of(operand))


def _list(operand: Array) -> Array:
    _lengths(operand)
    return operand


def _sum(operand: Array) -> Array:
    """Not of floats, which `sum` adds in a way that depends on Python's version."""
    offsets = np.concatenate([[0], np.cumsum(_lengths(operand))])
    numbers = as_numpy(column_of(widened(operand.flatten()), pa.int64()))
    require(magnitude(numbers) * len(numbers) < 2**63)
    return from_numpy(np.diff(np.concatenate([[0], np.cumsum(numbers)])[offsets]))


def _fields(operand: Operand) -> Any:
    require(not isinstance(operand, Constant) and pa.types.is_struct(operand.type) and not operand.null_count)
    return operand.type


def _item_of_list(operand: Operand, key: Operand) -> Array:
    lengths, index = _lengths(operand), constant_of(key, int)
    require(-int(lengths.min()) <= index < int(lengths.min()))
    offsets = offsets_of(operand)
    return take(operand.values, (offsets[:-1] if index >= 0 else offsets[1:]) + index)


def _getitem(operand: Operand, key: Operand) -> Array:
    require(not isinstance(operand, Constant))
    if pa.types.is_list(operand.type):
        return _item_of_list(operand, key)
    if is_tuple(kind := _fields(operand)):
        require(-kind.num_fields <= constant_of(key, int) < kind.num_fields)
        return operand.field(key.value % kind.num_fields)
    require((index := kind.get_field_index(pattern_of(key))) >= 0)
    require(not (may_be_absent(kind.field(index)) and operand.field(index).null_count))
    return operand.field(index)


def _get(operand: Operand, key: Operand) -> Array:
    require(is_dict(kind := _fields(operand)))
    found = kind.get_all_field_indices(pattern_of(key))
    return operand.field(found[-1]) if found else pa.nulls(len(operand))


def _has_key(operand: Operand, key: Operand) -> Array:
    require(is_dict(kind := _fields(operand)))
    found = kind.get_all_field_indices(pattern_of(key))
    if found and may_be_absent(kind.field(found[-1])):
        return operand.field(found[-1]).is_valid()
    return from_numpy(np.full(len(operand), bool(found)))


KERNELS: Kernels = {
    "len": lambda operand: from_numpy(_lengths(operand).astype("int64")),
    "list": _list,
    "sum": _sum,
    "getitem": _getitem,
    ".get": _get,
    "contains": _has_key,
}
