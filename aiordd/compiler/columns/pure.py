"""What a compiled function may call and capture. None of it has an effect, so all can be run again."""

import math
import operator
from datetime import date, datetime, time, timedelta, timezone
from types import MethodDescriptorType
from typing import Any, NamedTuple

from aiordd.core.batches.sharing import SCALARS

_BY_SYNTAX = (
    "Add:add Sub:sub Mult:mul Div:truediv FloorDiv:floordiv Mod:mod Pow:pow USub:neg UAdd:pos BitAnd:and_ "
    "BitOr:or_ BitXor:xor Invert:invert LShift:lshift RShift:rshift Not:not_ Eq:eq NotEq:ne Lt:lt LtE:le "
    "Gt:gt GtE:ge Is:is_ In:contains Subscript:getitem"
)
OPERATORS = {
    name: getattr(operator, function) for name, function in (it.split(":") for it in _BY_SYNTAX.split())
}
FUNCTIONS = (
    *OPERATORS.values(),
    *(abs, all, any, bool, chr, divmod, float, format, int, len, list, max, min, ord, repr, round, sorted),
    *(ascii, str, sum, tuple, operator.abs, operator.truth, operator.is_not),
    *(math.ceil, math.floor, math.trunc, math.sqrt, math.exp, math.log, math.log2, math.log10, math.hypot),
    *(math.sin, math.cos, math.isnan, math.isinf, math.isfinite, math.fabs, math.radians),
    *(date, datetime, timedelta, date.fromisoformat, datetime.fromisoformat, datetime.strptime),
)
METHODS = frozenset(name for name in dir(str) if not name.startswith("_")) | {
    *("get", "decode", "date", "weekday", "isoweekday", "isoformat", "strftime", "toordinal", "total_seconds")
}
ATTRIBUTES = frozenset({"year", "month", "day", "hour", "minute", "second", "microsecond", "days", "seconds"})
# A small argument can give a huge value. The loop makes few at a time, but a column would hold them all.
GROWING = frozenset({"pow", "lshift", ".zfill", ".ljust", ".rjust", ".center", ".expandtabs"})
LONGEST_CONSTANT = 256

CONTAINERS = (tuple, list, set, frozenset, dict, range)
_VALUES = SCALARS | {date, datetime, time, timedelta, timezone, slice, *CONTAINERS}


class Method(NamedTuple):
    """A method of whatever its first argument is."""

    name: str

    def __call__(self, value: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(value, self.name)(*arguments, **keywords)


def kernel_name(function: Any) -> str | None:
    """What the table of kernels calls `function`; None unless it is pure."""
    if type(function) is Method:
        return "." + function.name if function.name in METHODS else None
    if type(function) is MethodDescriptorType:
        return (
            "." + function.__name__ if function.__objclass__ is str and function.__name__ in METHODS else None
        )
    is_listed = any(type(function) is type(known) and function == known for known in FUNCTIONS)
    return str(function.__name__) if is_listed else None


def is_plain_value(value: object) -> bool:
    """Not so a subclass, whose methods may do anything."""
    return type(value) in _VALUES and not (isinstance(value, str | bytes) and len(value) > LONGEST_CONSTANT)
