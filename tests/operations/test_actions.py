"""Actions: their answers, on nothing too, and how little the early ones compute."""

import itertools
import math
import random
import statistics
from decimal import Decimal
from fractions import Fraction
from operator import add, itemgetter

import numpy as np
import pytest

import aiordd

NAN, INF = float("nan"), float("inf")


@pytest.fixture(params=["no partitions", "empty partitions"])
def nothing(ctx, request):
    return ctx.empty_rdd() if request.param == "no partitions" else ctx.parallelize([], 3)


async def test_answers_on_nothing(nothing):
    assert await nothing.is_empty()
    for number in (nothing.count, nothing.sum, nothing.count_approx_distinct):
        assert await number() == 0
    for listing in (nothing.take, nothing.top, nothing.take_ordered, nothing.lookup):
        assert await listing(2) == []
    for table in (nothing.count_by_key, nothing.count_by_value, nothing.collect_as_map):
        assert await table() == {}
    for statistic in (nothing.mean, nothing.variance, nothing.stdev, nothing.sample_stdev):
        assert math.isnan(await statistic())
    assert await nothing.take_sample(True, 2) == [record async for record in nothing] == []
    assert await nothing.fold(0, add) == await nothing.tree_aggregate(0, add, add) == 0
    assert await nothing.histogram([0, 1]) == ([0, 1], [0])
    shuffled = nothing.zip_with_index().sort_by_key().join(nothing).repartition(2).coalesce(1).distinct()
    assert await shuffled.collect() == await nothing.coalesce(2).zip_with_unique_id().collect() == []


async def test_actions_that_need_a_record_say_so(nothing):
    for name, arguments in [
        ("first", ()),
        ("min", ()),
        ("max", (len,)),
        ("reduce", (add,)),
        ("tree_reduce", (add,)),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\(\) needs at least one record"):
            await getattr(nothing, name)(*arguments)
    with pytest.raises(ValueError, match="at least one number"):
        await nothing.histogram(2)


async def test_take_goes_on_past_partitions_with_too_little(ctx):
    kept = ctx.range(10, num_slices=5).filter(lambda n: n > 5)
    assert [await kept.take(n) for n in (0, 2, 3, 99)] == [[], [6, 7], [6, 7, 8], [6, 7, 8, 9]]


def up_to(last):
    def check(n):
        assert n <= last, "computed more than was needed"
        return n

    return check


@pytest.mark.parametrize("wanted", [1, 3, 5000])
async def test_take_computes_no_record_past_the_last(ctx, wanted):
    numbers = ctx.range(40_000, num_slices=4).map(up_to(wanted - 1))
    assert await numbers.take(wanted) == list(range(wanted))
    assert await numbers.first() == 0
    assert not await numbers.is_empty()


async def test_take_stops_an_endless_partition(ctx):
    one = ctx.range(1, num_slices=1)
    assert await one.flat_map(itertools.count).take(3) == [0, 1, 2]
    assert await one.map_partitions(lambda _: itertools.count()).take(3) == [0, 1, 2]
    assert await one.flat_map(itertools.count).zip_with_index().take(2) == [(0, 0), (1, 1)]


async def test_take_does_not_wait_for_a_partition_that_it_does_not_need(ctx):
    barren = ctx.range(10**15, num_slices=1).filter(lambda n: n < 0)
    assert await (ctx.range(0, num_slices=1) + ctx.range(1, num_slices=1) + barren).first() == 0


async def test_lookup_computes_one_partition_if_it_knows_which(ctx):
    def only_partition_one(value):
        assert aiordd.TaskContext.get().partition_id == 1
        return value

    pairs = ctx.range(20).key_by(lambda n: n % 5)
    assert await pairs.partition_by(3, int).map_values(only_partition_one).lookup(4) == [4, 9, 14, 19]
    for rdd in (pairs, pairs.partition_by(3), pairs.sort_by_key(False, 3)):
        assert [await rdd.lookup(key) for key in (0, 4.0, 7)] == [[0, 5, 10, 15], [4, 9, 14, 19], []]


async def test_run_job_gives_the_chosen_partitions_in_the_chosen_order(ctx):
    numbers = ctx.range(8, num_slices=4).map(up_to(5))
    assert await ctx.run_job(numbers, list, [2, 0, 2]) == [4, 5, 0, 1, 4, 5]
    assert await ctx.run_job(numbers, list, []) == []
    assert await ctx.run_job(ctx.range(4, num_slices=2), lambda numbers: [sum(numbers)]) == [1, 5]
    with pytest.raises(IndexError, match="no partition 4"):
        await ctx.run_job(numbers, list, [4])


@pytest.mark.parametrize("depth", [1, 2, 5])
async def test_reductions_keep_the_order(ctx, depth):
    letters = ctx.parallelize("abcdefghijk", 17)
    assert await letters.reduce(add) == await letters.tree_reduce(add, depth) == "abcdefghijk"
    assert await letters.fold("", add) == await letters.tree_aggregate("", add, add, depth) == "abcdefghijk"


async def test_the_zero_is_used_for_each_partition_and_once_more(ctx):
    assert await ctx.range(4, num_slices=3).fold(100, add) == 406


@pytest.mark.parametrize("numbers", [[2**70, 1], [Decimal("0.1")] * 3, [Fraction(1, 3)] * 3, [1, 0.5]])
async def test_sum_keeps_the_type(ctx, numbers):
    assert repr(await ctx.parallelize(numbers).sum()) == repr(sum(numbers))


async def test_of_equals_the_first_ranks_first(ctx):
    rows = [{"score": n % 3, "id": n} for n in range(12)]
    rdd, score = ctx.parallelize(rows, 5), itemgetter("score")
    assert (await rdd.min(score), await rdd.max(score)) == (min(rows, key=score), max(rows, key=score))
    for count in (0, 1, 6, 99):
        assert await rdd.take_ordered(count, score) == sorted(rows, key=score)[:count]
        assert await rdd.top(count, score) == sorted(rows, key=score, reverse=True)[:count]


@pytest.mark.parametrize("partitions", [1, 2, 3])
async def test_a_nan_does_not_hide_the_largest_record(ctx, partitions):
    numbers = [1.0, 2.0, NAN, 9.0, 0.0, 3.0]
    rdd = ctx.parallelize(numbers, partitions)
    for run in (rdd.max, rdd.min, lambda: rdd.max(abs), lambda: rdd.top(2), lambda: rdd.take_ordered(2, abs)):
        with pytest.raises(ValueError, match=r"cannot be ordered.*NaN"):
            await run()


async def test_take_sample(ctx):
    numbers = ctx.range(1000, num_slices=7)
    sample = await numbers.take_sample(False, 300, 1)
    assert len(set(sample)) == 300
    assert sample != sorted(sample)
    assert statistics.fmean(sample) == pytest.approx(500, rel=0.15)
    assert sample == await numbers.take_sample(False, 300, 1) != await numbers.take_sample(False, 300, 2)
    assert sorted(await numbers.take_sample(False, 5000)) == list(range(1000))
    assert await ctx.parallelize("a").take_sample(True, 3) == ["a"] * 3
    with pytest.raises(aiordd.ResultTooLargeError, match="a sample of 1,000,000,000,000 records"):
        await numbers.take_sample(True, 10**12)


@pytest.mark.parametrize("offset", [0, 1e9])
async def test_statistics_are_stable(ctx, offset):
    rng = random.Random(1)
    numbers = [offset + rng.random() for _ in range(10_000)]
    rdd = ctx.parallelize(numbers, 3) + ctx.parallelize([], 1)
    for ours, exact in [
        (rdd.mean, statistics.fmean),
        (rdd.variance, statistics.pvariance),
        (rdd.stdev, statistics.pstdev),
        (rdd.sample_variance, statistics.variance),
        (rdd.sample_stdev, statistics.stdev),
    ]:
        assert await ours() == pytest.approx(exact(numbers), rel=1e-6)


async def test_statistics_are_plain_floats(ctx):
    stats = await ctx.parallelize([np.int8(100), np.float32(100), Decimal(1), Fraction(3)]).stats()
    found = [stats.sum, stats.mean, stats.min, stats.max, stats.variance]
    assert (stats.count, found) == (4, [204, 51, 1, 100, 2401.5])
    assert {type(number) for number in found} == {float}


async def test_statistics_of_awkward_numbers(ctx):
    assert await ctx.parallelize([5]).variance() == 0
    assert math.isnan(await ctx.parallelize([5]).sample_variance())
    for partitions in (1, 3):
        assert math.isnan(await ctx.parallelize([1, NAN, 2], partitions).mean())
        assert await ctx.parallelize([1, INF, 2], partitions).mean() == INF
    for stray in ("2", None):
        with pytest.raises(TypeError, match=f"need numbers.*{type(stray).__name__}"):
            await ctx.parallelize([1, stray]).mean()


@pytest.mark.parametrize(
    ("records", "buckets", "expected"),
    [
        (range(51), 2, ([0, 25, 50], [25, 26])),
        ([1, 2], 2, ([1, 1.5, 2], [1, 1])),
        ([4, 4], 3, ([4, 4], [2])),
        ([0, None, NAN, 4], 2, ([0, 2, 4], [1, 1])),
        (range(-5, 20), [0, 1, 10], ([0, 1, 10], [1, 10])),
        ([-INF, 0, INF, NAN], (-INF, 0, INF), ([-INF, 0, INF], [1, 2])),
        (["ab", "b", "c", "d"], ["a", "b", "c"], (["a", "b", "c"], [1, 2])),
    ],
)
async def test_histogram(ctx, records, buckets, expected):
    assert await ctx.parallelize(records, 3).histogram(buckets) == expected


@pytest.mark.parametrize(("records", "cause"), [([0, INF], "infinity"), (["a", "b"], "need numbers")])
async def test_even_buckets_name_what_they_cannot_divide(ctx, records, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        await ctx.parallelize(records).histogram(2)


@pytest.mark.parametrize(
    "make", [int, lambda n: n << 20, lambda n: n / 8, str, lambda n: (n % 100, n // 100)]
)
async def test_count_approx_distinct(ctx, make):
    records = ctx.range(40_000).map(lambda n: make(n % 20_000))
    assert await records.count_approx_distinct(0.01) == pytest.approx(20_000, rel=0.05)


async def test_count_approx_distinct_refuses_records_that_it_cannot_tell_apart(ctx):
    class Tag:
        def __init__(self, n):
            self.n = n

        def __eq__(self, other):
            return self.n == other.n

        def __hash__(self):
            return hash((self.n, None))

    with pytest.raises(TypeError, match=r"Tag.*distinct\(\)\.count\(\)"):
        await ctx.range(100).map(lambda n: (Tag(n), 1)).count_approx_distinct()


async def test_results_as_dicts(ctx):
    pairs = ctx.parallelize([("b", "1"), ("a", "2"), ("b", "3"), ("b", "3")], 3)
    assert await pairs.count_by_key() == {"b": 3, "a": 1}
    assert await pairs.count_by_value() == {("b", "1"): 1, ("a", "2"): 1, ("b", "3"): 2}
    assert await pairs.collect_as_map() == {"b": "3", "a": "2"}
    assert await pairs.reduce_by_key_locally(add) == {"b": "133", "a": "2"}


async def test_foreach_partition_runs_a_generator_to_its_end(ctx):
    total = ctx.accumulator(0)

    def visit(numbers):
        for n in numbers:
            yield total.add(n)

    assert await ctx.range(5).foreach_partition(visit) is None
    assert total.value == 10
