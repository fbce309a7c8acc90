"""The table from operation to kernel. A kernel's guards raise `NeedsRowsError` where it might differ from
Python; the operation's own function is then called on each value, so a kernel is only ever a short cut.

Arrays come widened, and at least one operand is an array.
"""

from contextlib import suppress
from functools import partial

from aiordd.compiler.columns.kernels import containers, numbers, text, times
from aiordd.compiler.columns.kernels.operands import Kernels, Operand
from aiordd.core.batches.arrays import Array, NeedsRowsError, pc

_TABLES = (containers.KERNELS, numbers.KERNELS, text.KERNELS, times.KERNELS)


def _for_any_type(name: str, *operands: Operand) -> Array:
    for table in _TABLES:
        if name in table:
            with suppress(NeedsRowsError):
                return table[name](*operands)
    raise NeedsRowsError


KERNELS: Kernels = {
    **{name: partial(_for_any_type, name) for table in _TABLES for name in table},
    "ne": lambda *operands: pc.invert(_for_any_type("eq", *operands)),
}
