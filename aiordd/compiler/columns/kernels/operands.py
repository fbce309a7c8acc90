"""Guards that say what a kernel takes: each gives an operand in the form asked for, or refuses it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from aiordd.compiler.expressions import Constant
from aiordd.core.batches.arrays import Array, Numbers, as_numpy, from_numpy, require
from aiordd.core.batches.conversion import from_python

# An array or a `Constant`.
Operand: TypeAlias = Any
Kernels: TypeAlias = dict[str, Callable[..., Array]]


def array_of(operand: Operand) -> Array:
    """A constant is one row, which NumPy repeats as needed."""
    return from_python([operand.value]) if isinstance(operand, Constant) else operand


def constant_of(operand: Operand, kind: type) -> Any:
    require(isinstance(operand, Constant) and operand.kind is kind)
    return operand.value


def column_of(operand: Operand, *kinds: Any) -> Array:
    require(not isinstance(operand, Constant) and not operand.null_count and operand.type in kinds)
    return operand


def pattern_of(operand: Operand) -> str:
    pattern: str = constant_of(operand, str)
    require(pattern and not any("\ud800" <= character <= "\udfff" for character in pattern))
    return pattern


def _comparison(name: str, compare: Callable[..., Numbers], *operands: Operand) -> Array:
    """`compare` may give anything for a null. None has no order, and equals only None."""
    with_nulls = [it for it in operands if not isinstance(it, Constant) and it.null_count]
    require(len(with_nulls) <= (name == "eq"))
    result = compare(name, *operands)
    return from_numpy(result & as_numpy(with_nulls[0].is_valid()) if with_nulls else result)


def comparisons(compare: Callable[..., Numbers]) -> Kernels:
    return {name: partial(_comparison, name, compare) for name in ("eq", "lt", "le", "gt", "ge")}
