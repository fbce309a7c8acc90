"""Merges the values of equal keys, in the order of the rows, so that floats add up as in Python."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from aiordd.compiler.columns.kernels import KERNELS
from aiordd.compiler.columns.kernels.numbers import magnitude
from aiordd.compiler.columns.reducers import Extreme, Members, MergeRule, Reduction, reduction_of
from aiordd.compiler.expressions import constant
from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    Numbers,
    as_numpy,
    end_to_end,
    from_numpy,
    is_tuple,
    np,
    pa,
    require,
    take,
    tuple_of,
    types_in,
)
from aiordd.core.batches.vector import Vector
from aiordd.core.dependency import Aggregator
from aiordd.core.task import TaskContext
from aiordd.shuffle.columns.keys import (
    codes_of,
    in_a_slice,
    orders_as_numbers,
    pairs_in,
    row_of_each,
    sortable,
    sorted_rows,
    uniform,
)

# Rows wait until there are this many, and several times as many as keys, since the keys so far are
# looked up again each time.
_FEWEST_ROWS, _ROWS_A_KEY = 131_072, 32
# Pairs go on uncombined if this share of the first are of new keys, until each key has come a few times.
_RARE_SHARE, _REPEATS_WORTH_A_TABLE = 0.6, 4


def _addends(merge: MergeRule, totals: Array) -> list[Numbers]:
    """Checks that `totals` are of a kind that `merge` takes, and gives what it will add up."""
    if isinstance(merge, Members):
        require(pa.types.is_struct(totals.type) and not totals.null_count)
        require(
            list(merge.merges)
            == (list(range(totals.type.num_fields)) if is_tuple(totals.type) else totals.type.names)
        )
        return [
            it for pair in zip(merge.merges.values(), totals.flatten(), strict=True) for it in _addends(*pair)
        ]
    if isinstance(merge, Extreme):
        sortable(_compared(merge, totals))
    if merge != "sum":
        return []
    require(totals.type in (pa.int64(), pa.float64()) and not totals.null_count)
    return [as_numpy(totals)]


def _compared(best: Extreme, totals: Array) -> Array:
    for key in best.path:
        totals = KERNELS["getitem"](totals, constant(key))
    return totals


def _merged(merge: MergeRule, totals: Array, codes: Numbers, count: int) -> Array:
    if isinstance(merge, Members):
        members = zip(merge.merges.values(), totals.flatten(), strict=True)
        return pa.StructArray.from_arrays([_merged(*it, codes, count) for it in members], totals.type.names)
    if merge == "sum":
        numbers = as_numpy(totals)
        if count == 1 and numbers.dtype.kind == "i":
            return from_numpy(numbers.sum(keepdims=True))
        sums = np.full(count, -0.0).astype(numbers.dtype)  # The one float that changes no other.
        with np.errstate(all="ignore"):
            np.add.at(sums, codes, numbers)
        return from_numpy(sums)
    if not isinstance(merge, Extreme):
        return take(totals, row_of_each(codes, count, merge == "last"))
    compared = _compared(merge, totals)
    if not orders_as_numbers(compared):
        ranks, distinct = codes_of(compared)
        compared = from_numpy(np.argsort(sorted_rows(distinct, False))[ranks])
    numbers = as_numpy(compared)
    best = numbers[row_of_each(codes, count)]
    (np.maximum if merge.largest else np.minimum).at(best, codes, numbers)
    rows = np.flatnonzero(numbers == best[codes])
    return take(totals, rows[row_of_each(codes[rows], count, merge.last_of_equals)])


def _combined(merge: MergeRule, batches: list[Array]) -> Array:
    keys, totals = end_to_end(batches).flatten()
    codes, distinct = codes_of(keys)
    return tuple_of([distinct, _merged(merge, totals, codes, len(distinct))])


def reduction_for(aggregator: Aggregator) -> Reduction | None:
    return reduction_of(aggregator.merge_value, aggregator.create_combiner)


def merges_columns(aggregator: Aggregator) -> bool | str:
    """For `BuiltinNode.on_columns`."""
    return reduction_for(aggregator) is not None or "Python: it does not merge by sums, minima or maxima"


class Combiner:
    """A `ColumnSink` that merges pairs. At the first rows that it cannot take, it hands its pairs so far to
    `carry_on`, and takes no more.

    Past `room` bytes, pairs move to `ready`, so a key may come more than once. With `may_skip`, so do pairs
    whose keys seldom repeat: a table that has outgrown the CPU's cache costs more than shuffling them.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        task: TaskContext,
        room: int,
        carry_on: Callable[[Any], object] = bool,
        may_skip: bool = False,
    ) -> None:
        self._aggregator, self._task, self._carry_on, self._room = aggregator, task, carry_on, room
        self._may_skip = may_skip
        self._held: list[Array] = []
        self._rows = self._bytes = self._keys = self._largest_sum = self._to_skip = 0
        self._is_over = False
        # If set, it refuses floats, whose sum depends on their order, and bools, which equal other numbers.
        self.in_any_order = False
        self.ready: list[Array] = []

    @functools.cached_property
    def _reduction(self) -> Reduction:
        reduction = reduction_for(self._aggregator)
        if reduction is None:
            raise NeedsRowsError
        return reduction

    async def take(self, rows: Array) -> None:
        require(not self._is_over)
        keys, values = pairs_in(rows).flatten()
        with self._task.user_code:
            totals = uniform(self._reduction.totals(values))
        addends = _addends(self._reduction.merge, totals)
        pairs = tuple_of([keys, totals])
        require(not self.in_any_order or {pa.float64(), pa.bool_()}.isdisjoint(types_in(pairs.type)))
        if self._to_skip > 0 and not self._held and not any(it.dtype.kind == "f" for it in addends):
            self._to_skip -= len(pairs)
            self.ready.append(pairs)
            return
        self._largest_sum += max(map(magnitude, addends), default=0) * len(pairs)
        require(self._largest_sum < 2**63 and (not self._held or self._held[0].type == pairs.type))
        # The last digits of a sum of floats depend on where it is cut.
        self._may_skip &= not any(it.dtype.kind == "f" for it in addends)
        self._held.append(pairs)
        self._rows, self._bytes = self._rows + len(pairs), self._bytes + pairs.nbytes
        if self._rows >= max(_FEWEST_ROWS, _ROWS_A_KEY * self._keys) or self._bytes > self._room:
            rows_before = self._rows
            await self._combine()
            if self._may_skip and self._keys > _RARE_SHARE * rows_before:
                # As in the birthday problem, the repeats tell how many keys there are.
                self._to_skip = (
                    _REPEATS_WORTH_A_TABLE * rows_before**2 // (2 * (rows_before - self._keys) + 1)
                )
            self._may_skip = False
            if self._to_skip > 0 or self._bytes > self._room // 2:
                await self.finish()

    async def _combine(self) -> None:
        if self._rows > self._keys:
            self._held = [await in_a_slice(self._rows, _combined, self._reduction.merge, self._held)]
            self._rows = self._keys = len(self._held[0])
            self._bytes = self._held[0].nbytes

    async def finish(self) -> None:
        """Moves all that is held to `ready`."""
        await self._combine()
        self.ready += self._held
        self._held, self._rows, self._bytes, self._keys = [], 0, 0, 0

    def results(self) -> Iterator[Vector]:
        """Empties `ready`."""
        while self.ready:
            yield from Vector(self.ready.pop(0)).in_batches()

    async def flush(self) -> None:
        self._is_over = True
        await self._combine()
        while self._held:
            for pairs in Vector(self._held.pop()).as_lists():
                self._carry_on(pairs)
                await self._task.pause()


class Folder(Combiner):
    """Merges whole records, as the values of one key."""

    async def take(self, rows: Array) -> None:
        await super().take(tuple_of([pa.nulls(len(rows)), rows]))
