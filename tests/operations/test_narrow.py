"""Sources, and transformations that need no shuffle."""

import itertools
import statistics
from collections import Counter

import pytest


@pytest.mark.parametrize("size", [0, 1, 7, 10_000])
@pytest.mark.parametrize("slices", [1, 3, 9])
async def test_parallelize_cuts_evenly_and_in_order(ctx, size, slices):
    for collection in (range(size), list(range(size)), iter(range(size))):
        parts = await ctx.parallelize(collection, slices).glom().collect()
        assert [n for part in parts for n in part] == list(range(size))
        assert len(parts) == slices
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("arguments", [(0,), (5,), (-3,), (2, 9), (9, 2), (9, 2, -3), (2**70, 2**70 + 3)])
async def test_range_is_the_built_in_range(ctx, arguments):
    assert await ctx.range(*arguments, num_slices=3).collect() == list(range(*arguments))


async def test_default_slices_follow_the_workers(ctx):
    assert await ctx.range(1).get_num_partitions() == ctx.default_parallelism


async def test_records_that_are_false_survive(ctx):
    records = [None, 0, "", [], (), False, {}]
    rdd = ctx.parallelize(records, 7)
    assert await rdd.map(lambda r: r).flat_map(lambda r: [r]).map_partitions(iter).collect() == records
    assert await rdd.zip(rdd).keys().cache().take(7) == [r async for r in rdd] == records
    assert await rdd.first() is None
    assert not await rdd.is_empty()
    assert await rdd.reduce(lambda a, b: a) is None


async def test_transformations_compute_nothing(ctx):
    calls = []
    pairs = ctx.range(4).map(lambda n: calls.append(n) or (n, n), on="loop")
    built = pairs.sort_by_key().zip_with_index().cache().join(pairs).random_split([1, 1])[0].repartition(3)
    assert await built.get_num_partitions() == 3
    assert await pairs.sort_by_key(True, 2).zip_with_index().get_num_partitions() == 2
    assert calls == []


async def test_steps_on_records(ctx):
    words = ctx.parallelize(["a bb", "", "ccc"], 2).flat_map(str.split).filter(lambda word: word != "bb")
    pairs = words.map(str.upper).key_by(len)
    assert await pairs.collect() == [(1, "A"), (3, "CCC")]
    assert await pairs.keys().collect() == [1, 3]
    assert await pairs.map_values(str.lower).values().collect() == ["a", "ccc"]
    assert await pairs.flat_map_values(iter).collect() == [(1, "A"), (3, "C"), (3, "C"), (3, "C")]


async def test_map_batches_does_not_cross_partitions(ctx):
    batches = ctx.range(10, num_slices=2).map_batches(lambda batch: [batch], 3)
    assert await batches.collect() == [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9]]


async def test_map_partitions_gets_an_iterator_for_each_partition_even_an_empty_one(ctx):
    def describe(index, records):
        yield index, iter(records) is records, list(records)

    rows = await ctx.range(2, num_slices=3).map_partitions_with_index(describe).collect()
    assert rows == [(0, True, []), (1, True, [0]), (2, True, [1])]


async def test_map_partitions_may_stop_early(ctx):
    heads = ctx.range(10**12, num_slices=2).map_partitions(lambda numbers: itertools.islice(numbers, 1))
    assert await heads.collect() == [0, 10**12 // 2]


async def test_map_partitions_that_returns_nothing_is_named(ctx):
    with pytest.raises(TypeError, match="must return or yield"):
        await ctx.range(2).map_partitions(lambda records: None).collect()


async def test_union_keeps_partitions_and_duplicates(ctx):
    a, b = ctx.range(2, num_slices=2), ctx.parallelize("xy", 1)
    expected = [[0], [1], ["x", "y"], [0], [1]]
    assert await (a + b + a).glom().collect() == expected
    assert await ctx.union([a, ctx.empty_rdd(), b.union(a)]).glom().collect() == expected
    assert await ctx.union([]).collect() == []


async def test_zip_does_not_mind_how_batches_fall(ctx):
    numbers = ctx.range(20_000, num_slices=2)
    other = ctx.parallelize(list(range(20_000)), 2).map_partitions(iter)
    assert await numbers.zip(other).collect() == [(n, n) for n in range(20_000)]


async def test_zip_names_what_is_unequal(ctx):
    with pytest.raises(ValueError, match=r"same number of partitions.*2 and 3"):
        await ctx.range(6, num_slices=2).zip(ctx.range(6, num_slices=3)).collect()
    for left, right in [(4, 6), (6, 4), (0, 2)]:
        with pytest.raises(ValueError, match="same number of records"):
            await ctx.range(left, num_slices=2).zip(ctx.range(right, num_slices=2)).collect()


async def test_numbering_passes_over_empty_partitions(ctx):
    kept = ctx.range(12, num_slices=4).filter(lambda n: n in (3, 4, 11))
    assert await kept.zip_with_index().collect() == [(3, 0), (4, 1), (11, 2)]
    assert await kept.zip_with_unique_id().collect() == [(3, 1), (4, 5), (11, 3)]


async def test_cartesian(ctx):
    pairs = ctx.range(5, num_slices=2).cartesian(ctx.parallelize("abc", 3))
    assert await pairs.get_num_partitions() == 6
    assert sorted(await pairs.collect()) == list(itertools.product(range(5), "abc"))
    assert await ctx.range(5).cartesian(ctx.empty_rdd()).collect() == []


async def test_coalesce_keeps_the_order_and_never_adds_partitions(ctx):
    numbers = ctx.range(5, num_slices=5)
    assert await numbers.coalesce(2).glom().collect() == [[0, 1], [2, 3, 4]]
    assert await numbers.coalesce(9).get_num_partitions() == 5
    assert await numbers.coalesce(9, True).get_num_partitions() == 9


@pytest.mark.parametrize(("replace", "fraction"), [(False, 0.1), (False, 0.9), (True, 0.1), (True, 2.5)])
async def test_a_sample_has_about_the_right_size_and_depends_only_on_its_seed(ctx, replace, fraction):
    numbers = ctx.range(10_000, num_slices=4)
    sample = await numbers.sample(replace, fraction, 1).collect()
    assert len(sample) == pytest.approx(10_000 * fraction, rel=0.1)
    assert statistics.fmean(sample) == pytest.approx(5000, rel=0.1)
    assert (len(set(sample)) < len(sample)) == replace
    assert sample == await numbers.map_partitions(iter).sample(replace, fraction, 1).collect()
    assert sample != await numbers.sample(replace, fraction, 2).collect()
    assert [n for n in sample if n < 2500] != [n - 2500 for n in sample if 2500 <= n < 5000]


async def test_an_unseeded_sample_is_the_same_for_every_action(ctx):
    sample = ctx.range(200).sample(False, 0.5)
    assert (
        await sample.collect() == await sample.collect() != await ctx.range(200).sample(False, 0.5).collect()
    )


async def test_samples_of_none_and_all(ctx):
    numbers = ctx.range(50)
    assert await (numbers.sample(False, 0) + numbers.sample(True, 0)).collect() == []
    assert await numbers.sample(False, 1).count() == 50


@pytest.mark.parametrize("replace", [False, True])
async def test_sample_by_key(ctx, replace):
    pairs = ctx.range(9000).key_by(lambda n: n % 3)
    counts = await pairs.sample_by_key(replace, {0: 0, 1: 0.2, 2: 0.8}, 5).count_by_key()
    assert counts == {1: pytest.approx(600, rel=0.15), 2: pytest.approx(2400, rel=0.15)}
    with pytest.raises(KeyError, match="a fraction for every key"):
        await pairs.sample_by_key(replace, {0: 1}).collect()


async def test_random_split_gives_each_record_to_one_part(ctx):
    parts = [await part.collect() for part in ctx.range(5000).random_split([3, 0, 1.0], 4)]
    assert Counter(itertools.chain(*parts)) == Counter(range(5000))
    assert [len(part) for part in parts] == pytest.approx([3750, 0, 1250], rel=0.1)


async def test_names(ctx):
    numbers = ctx.range(1)
    assert numbers.name is None
    assert numbers.set_name("ids") is numbers
    assert (numbers.name, numbers.map(str).name) == ("ids", None)
    assert "ids" in repr(numbers)
