"""The reduce side on arrays. Each function raises `NeedsRowsError` before it has given anything."""

from collections.abc import Iterator, Sequence

from aiordd.core.batches.arrays import Array, Numbers, lists_of, np, pa, require, row_bytes, take, tuple_of
from aiordd.core.batches.vector import BATCH_BYTES, Vector
from aiordd.shuffle.columns.keys import codes_of, grouped_rows, sorted_rows
from aiordd.shuffle.join import Join


def in_order(pairs: Array, descending: bool) -> Array:
    return take(pairs, sorted_rows(pairs.field(0), descending))


def joint_codes(sides: Sequence[Array]) -> tuple[list[Numbers], Array]:
    require(all(side.type.field(0).type == sides[0].type.field(0).type for side in sides))
    codes, distinct = codes_of(pa.concat_arrays([side.field(0) for side in sides]))
    return np.split(codes, np.cumsum(list(map(len, sides)))[:-1]), distinct


def grouped(sides: Sequence[Array]) -> Array:
    codes, distinct = joint_codes(sides)
    groups = []
    for side, own in zip(sides, codes, strict=True):
        order, sizes = grouped_rows(own, len(distinct))
        groups.append(lists_of(sizes, take(side.field(1), order)))
    return tuple_of([distinct, tuple_of(groups) if groups[1:] else groups[0]])


def joined(left: Array, right: Array, join: Join) -> Iterator[Vector]:
    (right_codes, left_codes), distinct = joint_codes([right, left])
    count = len(distinct)
    order, sizes = grouped_rows(right_codes, count)
    partners, starts = sizes[left_codes], (np.cumsum(sizes) - sizes)[left_codes]
    rows = np.maximum(partners, 1) if join.keeps_left else partners
    ends, total = np.cumsum(rows), int(rows.sum())
    at_once = max(BATCH_BYTES // int(row_bytes(left).max(initial=0) + row_bytes(right).max(initial=0) + 1), 1)

    def batches() -> Iterator[Vector]:
        for first in range(0, total, at_once):
            last = min(first + at_once, total)
            low, high = np.searchsorted(ends, [first, last - 1], "right")
            counts = np.diff(np.minimum(ends[low : high + 1], last), prepend=first)
            lefts = np.repeat(np.arange(low, high + 1), counts)
            places = np.arange(first, last) - (ends[lefts] - rows[lefts]) + starts[lefts]
            keys, values = (left[low : high + 1] if (counts == 1).all() else take(left, lefts)).flatten()
            theirs = take(
                right.field(1),
                order.take(places, mode="clip") if len(order) else places,
                partners[lefts] > 0 if join.keeps_left else None,
            )
            yield Vector(tuple_of([keys, tuple_of([values, theirs])]))
        if join.keeps_right:
            unmatched = order[np.bincount(left_codes, minlength=count)[right_codes[order]] == 0]
            # A key's pairs all show the first of its equal keys.
            keys = take(distinct, right_codes[unmatched])
            values = tuple_of([pa.nulls(len(keys), left.type.field(1).type), take(right.field(1), unmatched)])
            yield from Vector(tuple_of([keys, values])).in_batches()

    return batches()
