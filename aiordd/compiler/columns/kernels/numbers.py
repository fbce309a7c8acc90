"""Kernels for numbers and truth. They use NumPy, whose division is Python's."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from aiordd.compiler.columns.kernels.operands import (
    Kernels,
    Operand,
    array_of,
    comparisons,
    constant_of,
)
from aiordd.core.batches.arrays import (
    Array,
    Numbers,
    as_numpy,
    from_numpy,
    np,
    offsets_of,
    pa,
    require,
)

EXACT_IN_FLOAT, _INT64 = 2**53, 2**63


def _numbers(operand: Operand, nulls: bool = False) -> Numbers:
    array = array_of(operand)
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


def _bitwise(function: Any, *operands: Operand) -> Array:
    left, right = map(array_of, operands)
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


def _compare(name: str, *operands: Operand) -> Numbers:
    left, right = (_numbers(operand, nulls=True) for operand in operands)
    require(left.dtype == right.dtype or magnitude(left) + magnitude(right) <= EXACT_IN_FLOAT)
    return getattr(operator, name)(left, right)


def _truth(operand: Array) -> Array:
    kind = operand.type
    if kind == pa.bool_() or kind == pa.null():
        result = as_numpy(operand.cast(pa.bool_()))
    elif kind == pa.string() or pa.types.is_list(kind):
        result = np.diff(offsets_of(operand)) > 0
    else:
        result = _numbers(operand, True) != 0
    return from_numpy(result & as_numpy(operand.is_valid()) if operand.null_count else result)


def _is(operand: Operand, other: Operand) -> Array:
    constant_of(other, type(None))
    return operand.is_null()


KERNELS: Kernels = {
    "add": partial(_arithmetic, operator.add, lambda a, b: a + b < _INT64, False),
    "sub": partial(_arithmetic, operator.sub, lambda a, b: a + b < _INT64, False),
    "mul": partial(_arithmetic, operator.mul, lambda a, b: a * b < _INT64, False),
    "truediv": partial(_arithmetic, operator.truediv, lambda a, b: max(a, b) <= EXACT_IN_FLOAT, True),
    "floordiv": partial(_arithmetic, operator.floordiv, lambda a, b: a < _INT64, True),
    "mod": partial(_arithmetic, operator.mod, lambda a, b: a < _INT64, True),
    **{name: partial(_bitwise, getattr(operator, name)) for name in ("and_", "or_", "xor")},
    **{name: partial(_signed, getattr(operator, name)) for name in ("neg", "abs")},
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_whole, "rint"),
    "int": partial(_whole, "trunc"),
    "float": lambda operand: from_numpy(_numbers(operand).astype("float64")),
    **comparisons(_compare),
    "bool": _truth,
    "is_": _is,
}
