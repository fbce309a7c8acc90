"""With a tiny budget everything spills, and must give exactly what it gives in memory, order included."""

import math
import random
import resource
from operator import add

import psutil
import pytest
from probes import blocks

import aiordd


@pytest.fixture(scope="module")
async def contexts():
    async with (
        aiordd.Context(workers=2, seed=1, memory="256KB") as small,
        aiordd.Context(workers=2, seed=1) as large,
    ):
        yield small, large


def pair(n):
    rng = random.Random(n)
    kind = rng.random()
    key = "hot" if kind < 0.3 else float("nan") if kind < 0.31 else (n % 7, None) if kind < 0.4 else n % 5000
    return key, "x" * 100_000 if n % 3001 == 0 else str(n)


def spilled_bytes(rdd):
    def with_metrics(records):
        return [(list(records), aiordd.TaskContext.get().metrics.bytes_spilled)]

    return rdd.map_partitions(with_metrics)


def lengths(pairs):
    return pairs.map_values(len)


def is_odd(pair):
    return type(pair[0]) is not int or pair[0] % 2


def once_each(pairs, step):
    """Some of the keys, as floats where they are numbers, and one that the other side lacks."""
    keys = pairs.keys().filter(lambda key: type(key) is not int or key % step == 0)
    keys = keys.map(lambda key: -1 if key == 6 else float(key) if type(key) is int else key)
    return keys.key_by(lambda key: key).reduce_by_key(lambda a, _: a, 2)


OPERATIONS = {
    "reduce": lambda pairs: pairs.reduce_by_key(add),
    "reduce in place": lambda pairs: pairs.partition_by(2).fold_by_key("", add),
    "group": lambda pairs: pairs.group_by_key(),
    "distinct": lambda pairs: pairs.distinct(),
    "cogroup": lambda pairs: pairs.cogroup(pairs.filter(lambda kv: kv[1][-1] == "7").partition_by(2)),
    "join": lambda pairs: pairs.full_outer_join(pairs.map_values(len).reduce_by_key(max, 3), 2),
    "join to several": lambda pairs: once_each(pairs, 3).join(lengths(pairs), 2),
    "left join": lambda pairs: once_each(pairs, 3).left_outer_join(lengths(pairs).filter(is_odd), 2),
    "right join": lambda pairs: once_each(pairs, 2).right_outer_join(lengths(pairs), 2),
    "join in place": lambda pairs: once_each(pairs, 2).full_outer_join(lengths(pairs).partition_by(2)),
    "sort": lambda pairs: pairs.sort_by(lambda kv: len(kv[1])),
    "sort down": lambda pairs: pairs.sort_by(lambda kv: kv[1][-2:], ascending=False),
    "sort by keyfunc": lambda pairs: pairs.sort_by_key(keyfunc=str),
}


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_spilling_changes_nothing(contexts, operation):
    small, large = [
        await spilled_bytes(OPERATIONS[operation](ctx.range(15_000, num_slices=3).map(pair))).collect()
        for ctx in contexts
    ]
    assert any(spilled for _, spilled in small)
    assert not any(spilled for _, spilled in large)
    assert repr([records for records, _ in small]) == repr([records for records, _ in large])


@pytest.mark.parametrize("ascending", [True, False])
async def test_a_sort_of_many_runs_is_stable(contexts, ascending):
    def key(n):
        return n * 7919 % 1013

    for ctx in contexts:
        result = await ctx.range(150_000).sort_by(key, ascending, 1).collect()
        assert result == sorted(range(150_000), key=key, reverse=not ascending)


async def test_large_shuffles_that_are_cut_into_segments(contexts):
    def key(n):
        return n * 7919 % 100_003

    # The size of the source decides, so most of it is filtered out to keep this quick.
    kept = range(0, 10**6, 31)
    pairs = contexts[1].range(10**6).filter(lambda n: n % 31 == 0).key_by(lambda n: key(n) % 5000)
    expected = sorted(((key(n) % 5000, n) for n in kept), key=lambda pair: pair[0])
    assert await pairs.sort_by_key(True, 3).collect() == expected
    down = pairs.sort_by_key(False, 3)
    assert await down.collect() == sorted(expected, key=lambda pair: pair[0], reverse=True)
    assert await down.lookup(77) == await pairs.group_by_key(3).flat_map_values(list).lookup(77) != []
    assert await down.join(pairs.reduce_by_key(max)).count() == len(kept)
    assert (
        await pairs.reduce_by_key(max, 3).join(pairs).count()
        == await pairs.join(pairs.reduce_by_key(max), 5).count()
    )


async def test_nans_are_one_key_when_spilled(contexts):
    pairs = contexts[0].range(30_000).map(lambda n: (float("nan") if n % 3 else float(n), 1))
    assert await pairs.reduce_by_key(add).filter(lambda kv: math.isnan(kv[0])).values().collect() == [20_000]


async def test_a_hot_keys_values_stay_on_disk_and_read_like_a_list(contexts):
    def examine(values):
        return (
            type(values) is list,
            len(values),
            sum(values),
            sum(values),
            values[-1],
            values[5:8],
            repr(values),
        )

    groups = contexts[0].range(100_000).key_by(lambda n: 0).group_by_key()
    total, shown = sum(range(100_000)), "[0, 1, 2, 3, 4, ... 100,000 values]"
    assert await groups.values().map(examine).collect() == [
        (False, 100_000, total, total, 99_999, [5, 6, 7], shown)
    ]
    assert await groups.collect() == [(0, list(range(100_000)))]


@pytest.mark.parametrize("hot_left", [False, True])
async def test_a_spilled_join_holds_few_large_values_at_a_time(hot_left):
    def resident(_):
        return psutil.Process().memory_info().rss

    async with aiordd.Context(workers=1, memory="8MB") as ctx:
        large = ctx.range(1000).map(lambda n: (0, bytes([n % 256]) * 200_000))
        other = ctx.range(150).map(lambda n: (n, bytes([n]) * 100_000))
        joined = large.join(other) if hot_left else other.join(large)
        before = await ctx.range(1).map(resident).max()
        assert await joined.map(resident).max() < before + 100_000_000
        assert ctx.jobs[-1].metrics.bytes_spilled


async def test_a_spilled_join_does_not_write_a_right_value_for_each_left_one(contexts):
    right = contexts[0].range(400).map(lambda n: (n, bytes([n % 256]) * 5000))
    joined = contexts[0].range(20_000).key_by(lambda n: n % 400).join(right)
    assert await joined.filter(lambda row: row[1][1][0] == row[0] % 256).count() == 20_000
    assert 0 < contexts[0].jobs[-1].metrics.bytes_spilled < 20_000_000


async def test_a_large_cartesian_side_spills(contexts):
    small, large = [await ctx.range(3).cartesian(ctx.range(9000).map(str)).collect() for ctx in contexts]
    assert small == large


async def test_thousands_of_partitions_need_few_files_and_descriptors(tmp_path):
    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as ctx:
        await ctx.range(2).foreach(lambda _: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
        rdd = ctx.range(5000, num_slices=300).key_by(str).group_by_key(2000)
        assert await rdd.count() == 5000
        assert 300 <= len(blocks(tmp_path)) < 310


async def test_all_nans_are_one_key_when_spilling():
    def nans_and_spill(rows):
        totals = [total for key, total in rows if key != key]
        return [(totals, aiordd.TaskContext.get().metrics.bytes_spilled > 0)]

    async with aiordd.Context(workers=1, memory="256KB", progress=False) as ctx:
        pairs = ctx.range(30_000, num_slices=2).map(lambda n: (float("nan") if n % 3 == 0 else n, 1))
        for totals in (pairs.reduce_by_key(add, 1), pairs.group_by_key(1).map_values(len)):
            assert await totals.map_partitions(nans_and_spill).collect() == [([10_000], True)]
