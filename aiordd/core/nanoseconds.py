"""Times finer than a microsecond, where pandas is not installed to hold them."""

import operator
from collections.abc import Callable
from datetime import datetime
from typing import Any


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: "NanoDatetime", other: object) -> Any:
        if not isinstance(other, datetime):
            return NotImplemented
        if datetime.__eq__(self, other):
            return compare(self.nanosecond, getattr(other, "nanosecond", 0))
        return getattr(datetime, f"__{compare.__name__}__")(self, other)

    return method


class NanoDatetime(datetime):
    """A `datetime` with a `nanosecond`, as pandas' `Timestamp` has. Arithmetic is in microseconds."""

    nanosecond = 0

    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))
    __hash__ = datetime.__hash__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *super().__reduce_ex__(protocol)[:2], vars(self)


def exact_datetimes(pa: Any, column: Any) -> list[Any]:
    counts = column.cast(pa.int64()).to_pylist()
    micro = pa.array([count and count // 1000 for count in counts], pa.timestamp("us", column.type.tz))
    times = micro.to_pylist()
    for position, count in enumerate(counts):
        if count and count % 1000:
            times[position] = exact = NanoDatetime.combine(times[position].date(), times[position].timetz())
            exact.nanosecond = count % 1000
    return list(times)
