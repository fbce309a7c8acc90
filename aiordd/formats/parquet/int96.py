"""INT96 times, which are a day and the nanoseconds in it. No one Arrow type holds them all.

So they are read twice: as microseconds, which cuts them, and as nanoseconds, which wraps beyond 1677 to 2262.
"""

from collections.abc import Iterator
from typing import Any

from aiordd.core.batches.arrays import pa, pc

_WRAP_MICROSECONDS, _WRAP_REST = divmod(2**64, 1000)


def exact_times(coarse: Any, fine: Any, written_by_arrow: bool) -> Any:
    """The one of a column's two readings that alters nothing. An Arrow error if there is none."""
    pc, checked = pa.compute, coarse
    if written_by_arrow and pa.types.is_timestamp(coarse.type):
        # Older Arrow gave times before 1970 negative nanoseconds, which read as 584 years too late.
        counts, rest = coarse.cast(pa.int64()), _cut_off(coarse, fine)
        late = pc.and_(pc.equal(rest, _WRAP_REST), pc.greater(pc.abs(counts), _WRAP_MICROSECONDS // 2))
        if pc.all(pc.or_(late, pc.equal(rest, 0)), min_count=0).as_py():
            return pc.if_else(late, pc.subtract(counts, _WRAP_MICROSECONDS), counts).cast(coarse.type)
        checked = coarse.filter(pc.equal(rest, 0))
    pairs = zip(_times_in(coarse), _times_in(fine), strict=True)
    if not any(
        pc.any(pc.not_equal(_cut_off(*pair), 0)).as_py() for pair in pairs if pair[0].type != pair[1].type
    ):
        return coarse
    checked.cast(fine.type)
    return fine


def _cut_off(coarse: Any, fine: Any) -> Any:
    # The product wraps just as `fine` did.
    return pc.subtract(fine.cast(pa.int64()), pc.multiply(coarse.cast(pa.int64()), 1000))


def _times_in(array: Any) -> Iterator[Any]:
    types = pa.types
    if types.is_timestamp(array.type):
        yield array
    elif types.is_nested(array.type):
        for member in array.flatten() if types.is_struct(array.type) else [array.values]:
            yield from _times_in(member)
