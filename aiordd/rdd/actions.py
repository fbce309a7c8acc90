"""Actions. Each runs a job, and cancelling its `await` stops that job."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, SupportsFloat, TypeVar, Unpack, overload

from aiordd.actions import collecting, statistics
from aiordd.actions.partials import Combined
from aiordd.actions.statistics import Stats
from aiordd.actions.streaming import RecordStream
from aiordd.core.arguments import plain_functions, positive_number, whole_number
from aiordd.core.dependency import Aggregator
from aiordd.core.errors import CallSite
from aiordd.formats.arrow.schemas import checked_schema
from aiordd.nodes.calls.map_partitions import MapPartitions
from aiordd.nodes.calls.step_options import Place, StepOptions
from aiordd.nodes.narrow.sampling import check_fraction, fixed_seed
from aiordd.nodes.wide.pair_functions import with_one
from aiordd.rdd.base import T_co
from aiordd.rdd.keyed import Keyed

K = TypeVar("K")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")


class Actions(Keyed[T_co]):
    async def collect(self) -> list[T_co]:
        """All the records, in partition order. Past `max_result_size` it fails; use `stream` then.

        >>> await ctx.range(3).collect()
        [0, 1, 2]
        """
        return await self._act(collecting.collect, self.node)

    async def to_arrow(self, schema: Any = None) -> Any:
        """The records, which are dicts, as one `pyarrow.Table`. Past `max_result_size` it fails.

        >>> (await ctx.parallelize([{"id": 1}, {"id": 2}]).to_arrow()).to_pydict()
        {'id': [1, 2]}
        """
        return await self._act(collecting.to_arrow, self.node, checked_schema(schema))

    def stream(self, *, ordered: bool = True) -> RecordStream[T_co]:
        """The records as they are computed. A slow reader slows the job, and one who leaves stops it.

        `async for record in rdd` is the short form. Without `ordered`, partitions interleave.

        >>> async with ctx.range(10**12).stream() as records:
        ...     await anext(records)
        0
        """
        node, origin = self.node, CallSite.of_caller("stream")
        return RecordStream(
            self._driver, lambda job, outlet: job.stream(node, outlet, ordered), origin, self.name
        )

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self.stream()

    async def count(self) -> int:
        """The number of records.

        >>> await ctx.range(5).count()
        5
        """
        return await self._act(collecting.count, self.node)

    async def take(self, num: int) -> list[T_co]:
        """The first `num` records. It starts with one partition, and stops as soon as it has enough.

        >>> await ctx.range(10**12).take(2)
        [0, 1]
        """
        return await self._act(collecting.take, self.node, whole_number("num", num, minimum=0))

    async def first(self) -> T_co:
        """The first record.

        >>> await ctx.range(5, 9).first()
        5
        """
        for record in await self.take(1):
            return record
        raise ValueError("first() needs at least one record, and this RDD is empty")

    async def is_empty(self) -> bool:
        """Whether there are no records.

        >>> await ctx.empty_rdd().is_empty()
        True
        """
        return not await self.take(1)

    async def top(self, num: int, key: Callable[[T_co], Any] | None = None) -> list[T_co]:
        """The `num` largest records, largest first.

        >>> await ctx.parallelize([3, 9, 4]).top(2)
        [9, 4]
        """
        return await self._ranked(num, key, True)

    async def take_ordered(self, num: int, key: Callable[[T_co], Any] | None = None) -> list[T_co]:
        """The `num` smallest records, smallest first.

        >>> await ctx.parallelize([3, 9, 4]).take_ordered(2)
        [3, 4]
        """
        return await self._ranked(num, key, False)

    async def _ranked(self, num: int, key: Callable[[T_co], Any] | None, largest: bool) -> list[T_co]:
        plain_functions(key=key or bool)
        return await self._act(
            collecting.ranked, self.node, whole_number("num", num, minimum=0), key, largest
        )

    async def take_sample(self, with_replacement: bool, num: int, seed: int | None = None) -> list[T_co]:
        """Exactly `num` random records, or all of them if there are fewer and none may repeat.

        >>> len(await ctx.range(100).take_sample(False, 5, seed=1))
        5
        """
        check_fraction(0, with_replacement)
        num = whole_number("num", num, minimum=0)
        return await self._act(collecting.take_sample, self.node, with_replacement, num, fixed_seed(seed))

    async def reduce(self: Actions[T], f: Callable[[T, T], T]) -> T:
        """Merges all the records, in order, with an associative function. The last merges run on this loop.

        >>> await ctx.parallelize("abc").reduce(lambda a, b: a + b)
        'abc'
        """
        return await self.tree_reduce(f, 1)

    async def tree_reduce(self: Actions[T], f: Callable[[T, T], T], depth: int = 2) -> T:
        """`reduce`, merging in `depth` rounds so that workers do most of it; for large partial results.

        >>> await ctx.range(100, num_slices=16).tree_reduce(max)
        99
        """
        plain_functions(f=f)
        result: T = await self._act(collecting.reduce, self.node, f, whole_number("depth", depth))
        return result

    async def fold(self: Actions[T], zero_value: T, op: Callable[[T, T], T]) -> T:
        """`reduce` from a copy of `zero_value`, once in each partition and once more to merge them.

        >>> await ctx.range(5).fold(0, lambda a, b: a + b)
        10
        """
        return await self.aggregate(zero_value, op, op)

    async def aggregate(
        self, zero_value: U, seq_op: Callable[[U, T_co], U], comb_op: Callable[[U, U], U]
    ) -> U:
        """Adds each partition's records to a copy of `zero_value`, and merges the results.

        >>> await ctx.parallelize(["ab", "c"]).aggregate(0, lambda n, word: n + len(word), lambda a, b: a + b)
        3
        """
        return await self.tree_aggregate(zero_value, seq_op, comb_op, 1)

    async def tree_aggregate(
        self, zero_value: U, seq_op: Callable[[U, T_co], U], comb_op: Callable[[U, U], U], depth: int = 2
    ) -> U:
        """`aggregate`, merging in `depth` rounds so that workers do most of it.

        >>> await ctx.range(9, num_slices=9).tree_aggregate(set(), lambda seen, n: seen | {n % 3}, set.union)
        {0, 1, 2}
        """
        plain_functions(seq_op=seq_op, comb_op=comb_op)
        depth = whole_number("depth", depth)
        result: U = await self._act(collecting.aggregate, self.node, zero_value, seq_op, comb_op, depth)
        return result

    async def sum(self) -> T_co:
        """The records added up, or 0 if there are none.

        >>> await ctx.range(5).sum()
        10
        """
        zero: Any = 0
        total: T_co = await self.aggregate(zero, operator.add, operator.add)
        return total

    async def min(self, key: Callable[[T_co], Any] | None = None) -> T_co:
        """The smallest record; of equals, the first.

        >>> await ctx.parallelize(["bb", "c"]).min(key=len)
        'c'
        """
        return await self._extreme(key, False)

    async def max(self, key: Callable[[T_co], Any] | None = None) -> T_co:
        """The largest record; of equals, the first.

        >>> await ctx.parallelize(["bb", "c"]).max()
        'c'
        """
        return await self._extreme(key, True)

    async def _extreme(self, key: Callable[[T_co], Any] | None, largest: bool) -> T_co:
        for record in await self._ranked(1, key, largest):
            return record
        raise ValueError(f"{'max' if largest else 'min'}() needs at least one record, and this RDD is empty")

    async def stats(self: Actions[SupportsFloat]) -> Stats:
        """The count, sum, mean, spread and extremes, in one numerically stable pass.

        >>> stats = await ctx.parallelize([1, 2, 6]).stats()
        >>> stats.count, stats.mean, stats.max
        (3, 3.0, 6.0)
        """
        return await self._act(statistics.stats, self.node)

    async def mean(self: Actions[SupportsFloat]) -> float:
        """The mean, or NaN if there are no records.

        >>> await ctx.parallelize([1, 2]).mean()
        1.5
        """
        return (await self.stats()).mean

    async def variance(self: Actions[SupportsFloat]) -> float:
        """The variance, dividing by N.

        >>> await ctx.parallelize([1, 5]).variance()
        4.0
        """
        return (await self.stats()).variance

    async def stdev(self: Actions[SupportsFloat]) -> float:
        """The standard deviation, dividing by N.

        >>> await ctx.parallelize([1, 5]).stdev()
        2.0
        """
        return (await self.stats()).stdev

    async def sample_variance(self: Actions[SupportsFloat]) -> float:
        """The variance, dividing by N - 1.

        >>> await ctx.parallelize([1, 5]).sample_variance()
        8.0
        """
        return (await self.stats()).sample_variance

    async def sample_stdev(self: Actions[SupportsFloat]) -> float:
        """The standard deviation, dividing by N - 1.

        >>> await ctx.parallelize([1, 3, 5]).sample_stdev()
        2.0
        """
        return (await self.stats()).sample_stdev

    async def histogram(self, buckets: int | Sequence[Any]) -> tuple[list[Any], list[int]]:
        """The edges and counts of `buckets` even buckets, or of those between the given edges.

        Only the last bucket includes its upper edge. None, NaN and what lies outside are not counted.

        >>> await ctx.range(11).histogram(2)
        ([0, 5, 10], [5, 6])
        """
        if isinstance(buckets, Iterable):
            statistics.check_buckets(buckets := list(buckets))
        else:
            buckets = whole_number("buckets", buckets)
        return await self._act(statistics.histogram, self.node, buckets)

    async def count_approx_distinct(self, relative_sd: float = 0.05) -> int:
        """About how many different records there are, with no shuffle and in little memory.

        >>> 800 < await ctx.range(1000).count_approx_distinct() < 1200
        True
        """
        if positive_number("relative_sd", relative_sd) < 0.001:
            raise ValueError("relative_sd must be at least 0.001; distinct().count() is exact")
        return await self._act(statistics.count_approx_distinct, self.node, relative_sd)

    async def count_by_value(self) -> dict[T_co, int]:
        """How often each record occurs.

        >>> await ctx.parallelize("aba").count_by_value()
        {'a': 2, 'b': 1}
        """
        return await self.map(with_one).reduce_by_key_locally(operator.add)

    async def count_by_key(self: Actions[tuple[K, Any]]) -> dict[K, int]:
        """How many pairs each key has.

        >>> await ctx.parallelize([("a", 5), ("a", 6)]).count_by_key()
        {'a': 2}
        """
        return await self.keys().count_by_value()

    async def collect_as_map(self: Actions[tuple[K, V]]) -> dict[K, V]:
        """The pairs as a dict. Of a key's values, the last is kept.

        >>> await ctx.parallelize([("a", 1), ("a", 2)]).collect_as_map()
        {'a': 2}
        """
        return await self._act(collecting.as_dict, self.node, None)

    async def reduce_by_key_locally(self: Actions[tuple[K, V]], func: Callable[[V, V], V]) -> dict[K, V]:
        """`reduce_by_key` into a dict, with no shuffle. The last merges run on this loop.

        >>> await ctx.parallelize([("a", 1), ("a", 2)]).reduce_by_key_locally(max)
        {'a': 2}
        """
        plain_functions(func=func)
        return await self._act(collecting.as_dict, Combined(self.node, Aggregator(None, func, func)), func)

    async def lookup(self: Actions[tuple[K, V]], key: K) -> list[V]:
        """The values of one key. If the RDD has a partitioner, only that key's partition is computed.

        >>> await ctx.parallelize([("a", 1), ("b", 2), ("a", 3)]).partition_by(4).lookup("a")
        [1, 3]
        """
        return await self._act(collecting.lookup, self.node, key)

    async def foreach(self, f: Callable[[T_co], object], **options: Unpack[StepOptions]) -> None:
        """Calls `f` on each record for its effect. It takes `map`'s options.

        >>> seen = []
        >>> await ctx.range(3, num_slices=1).foreach(seen.append, on="loop")
        >>> seen
        [0, 1, 2]
        """
        await self._act(collecting.collect, self._step("foreach", f, options).node)

    async def foreach_batch(
        self,
        f: Callable[[list[T_co]], object],
        size: int,
        *,
        max_wait: float | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        """Calls `f` on lists of up to `size` records for its effect. It takes `map_batches`' options.

        >>> written = []
        >>> await ctx.range(5, num_slices=1).foreach_batch(written.append, 2, on="loop")
        >>> written
        [[0, 1], [2, 3], [4]]
        """
        await self._act(collecting.collect, self._batch_step("foreach", f, size, "list", max_wait, options))

    @overload
    async def foreach_partition(
        self,
        f: Callable[[Iterator[T_co]], object],
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> None: ...
    @overload
    async def foreach_partition(
        self,
        f: Callable[[AsyncIterator[T_co]], Coroutine[Any, Any, object]],
        *,
        on: Place | None = None,
        concurrency: int | None = None,
    ) -> None: ...
    async def foreach_partition(
        self, f: Any, *, on: Place | None = None, concurrency: int | None = None
    ) -> None:
        """Calls `f` once for each partition, as `map_partitions` does, for its effect.

        >>> total = ctx.accumulator(0)
        >>> await ctx.range(5).foreach_partition(lambda numbers: total.add(sum(numbers)))
        >>> total.value
        10
        """
        node = MapPartitions(self.node, f, discards=True, on=on, concurrency=concurrency)
        await self._act(collecting.collect, node)
