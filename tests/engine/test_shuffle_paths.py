"""A shuffle takes short cuts that depend on its size and its keys. None may change its result.

Only the tests in `TestShortCutsAreTaken` depend on the thresholds.
"""

import asyncio
import marshal
import struct
from collections import Counter
from operator import add

import pytest
from probes import blocks

import aiordd

# Enough records for a shuffle to be cut into segments.
LARGE = 400_000


class Name(str):
    pass


def in_order(pairs):
    groups = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def shown(groups):
    return sorted(map(repr, groups))


KEYS = {
    "strings with a separator": lambda n: (
        f"a\0{n % 50}" if n % 9001 == 0 else ["", "\ud800", "é", "a"][n % 4]
    ),
    "ints and their equals": lambda n: float(n % 50) if n % 7001 == 7000 else n % 50,
    "runs of two types": lambda n: n % 50 if n // 9000 % 2 else str(n % 50),
    "a late None": lambda n: None if n > 39_000 else b"%d" % (n % 50),
}


@pytest.mark.parametrize("keys", KEYS)
async def test_keys_that_change_type_still_meet_in_order(ctx, keys):
    key = KEYS[keys]
    groups = await ctx.range(40_000, num_slices=2).key_by(key).group_by_key(5).collect()
    assert shown(groups) == shown(in_order((key(n), n) for n in range(40_000)).items())


async def test_a_string_of_another_class_keeps_it(ctx):
    pairs = ctx.range(9000).map(lambda n: (Name(n) if n == 8000 else str(n), n)).partition_by(2)
    assert await pairs.filter(lambda pair: type(pair[0]) is not str).values().collect() == [8000]


def last_digits(a, b):
    """Associative, but not commutative: it joins digits, none of which is 0, and keeps the last twelve."""
    return int(f"{a}{b}"[-12:])


MANY_KEYS = {
    "rare keys": lambda n: str(n % 300_007),
    "keys that come often": lambda n: n * 7919 % 100_003,
    "keys that change type": lambda n: n if n < 120_000 else float(n % 120_000),
}


def digits_by(ctx, key):
    return ctx.range(LARGE, num_slices=1).map(lambda n: (key(n), n % 9 + 1)).reduce_by_key(last_digits, 2)


@pytest.mark.parametrize("keys", MANY_KEYS)
async def test_the_values_of_many_keys_are_merged_in_order(ctx, keys):
    key = MANY_KEYS[keys]
    result = dict(await digits_by(ctx, key).collect())
    groups = in_order((key(n), str(n % 9 + 1)) for n in range(LARGE))
    assert result == {key: int("".join(digits)[-12:]) for key, digits in groups.items()}


async def test_floats_are_always_added_in_the_same_order(ctx):
    pairs = ctx.range(LARGE, num_slices=1).map(lambda n: (n % 100_003, 1 / (n + 1)))
    assert await pairs.reduce_by_key(add).count() == 100_003
    assert ctx.jobs[-1].stages[0].metrics.records_written == 100_003


def wide(ctx):
    return ctx.range(3000, num_slices=200).key_by(lambda n: n % 70)


async def test_many_small_partitions_keep_their_order(ctx):
    expected = in_order((n % 70, n) for n in range(3000))
    assert dict(await wide(ctx).group_by_key(250).collect()) == expected
    joined = wide(ctx).map_values(str).reduce_by_key(add, 250, serializer=marshal)
    assert dict(await joined.collect()) == {key: "".join(map(str, ns)) for key, ns in expected.items()}
    assert await wide(ctx).sort_by_key(False, 250).values().collect() == sorted(
        range(3000), key=lambda n: -(n % 70)
    )


async def test_many_small_partitions_keep_their_own_tasks(tmp_path):
    calls = Counter()

    async def call(pair):
        calls[pair] += 1
        await asyncio.sleep(0)
        return pair

    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as ctx:
        seen = ctx.accumulator(0)
        homes = wide(ctx).map(call).map_values(lambda _: seen.add(1) or aiordd.TaskContext.get().partition_id)
        totals = homes.reduce_by_key(add, 250).values()
        assert await totals.sum() == 15 * sum(range(200))
        assert (set(calls.values()), seen.value) == ({1}, 3000)
        for block in sorted(blocks(tmp_path), key=lambda path: int(path.name))[-5:]:
            block.unlink()
        assert await totals.sum() == 15 * sum(range(200))
        assert seen.value == 3000


@pytest.mark.parametrize("right_keys", [[1, 2, 4], [1, 2, 2, 4, 4]])
async def test_a_join_keeps_the_order_and_the_keys_of_its_left_side(ctx, right_keys):
    left = [(2, "a"), (1.0, "b"), (3, "c"), (2, "d")]
    right = [(key, n) for n, key in enumerate(right_keys)]
    matched = [(key, (v, w)) for key, v in left for w in [w for k, w in right if k == key] or [None]]
    unmatched = [(key, (None, w)) for key, w in right if key == 4]
    rows = await ctx.parallelize(left).full_outer_join(ctx.parallelize(right), 1).collect()
    assert repr(rows) == repr(matched + unmatched)


async def test_a_join_of_one_key_to_itself_streams(ctx):
    same = ctx.range(100_000).key_by(lambda _: 0)
    assert await same.join(same, 1).take(2) == [(0, (0, 0)), (0, (0, 1))]


class KindsOfBatches(aiordd.Node):
    def __init__(self, parent):
        self.parent = parent
        self.shuffle = aiordd.ShuffleDependency(parent, aiordd.HashPartitioner(1))
        self.dependencies = [aiordd.OneToOneDependency(parent), self.shuffle]

    async def get_partitions(self):
        return [aiordd.Partition(0)]

    async def compute(self, split, task):
        for source in (self.parent, self.shuffle):
            async for batch in source.batches(split, task):
                yield type(batch)


async def test_a_users_node_reads_shuffled_pairs_as_lists(ctx):
    totals = ctx.range(10).key_by(str).reduce_by_key(add, 1)
    assert await ctx.from_node(KindsOfBatches(totals.node)).collect() == [list, list]


async def test_a_long_key_in_many_pairs_is_not_written_for_each(ctx):
    pairs = ctx.range(4).map(lambda n: str(n) * 5000).flat_map(lambda text: [(text, n) for n in range(2000)])
    assert await pairs.group_by_key().count() == 4
    assert ctx.jobs[-1].metrics.bytes_written < 1_000_000


class IntPairs:
    def dumps(self, pairs):
        return b"".join(struct.pack("qq", *pair) for pair in pairs)

    def loads(self, data):
        return list(struct.iter_unpack("qq", data))


async def test_a_sort_gives_its_serializer_nothing_but_the_pairs(ctx):
    pairs = ctx.range(100).key_by(lambda n: -n).sort_by_key(serializer=IntPairs())
    assert await pairs.values().collect() == list(range(99, -1, -1))


async def test_a_seed_fixes_where_keys_go():
    async def layout(seed):
        async with aiordd.Context(workers=1, seed=seed, progress=False) as ctx:
            return await ctx.range(40).key_by(lambda n: (str(n), None)).partition_by(4).glom().collect()

    first, again, other = await asyncio.gather(layout(1), layout(1), layout(2))
    assert first == again != other


class TestShortCutsAreTaken:
    """If tuning breaks one of these, resize its input here and above, so that the answer stays tested."""

    @pytest.mark.parametrize(
        ("keys", "fewest_written", "most_written"),
        [
            ("rare keys", 310_000, LARGE),
            ("keys that come often", 110_000, 300_000),
            ("keys that change type", 121_000, 300_000),
        ],
    )
    async def test_pairs_skip_the_map_sides_table_only_while_keys_are_rare(
        self, ctx, keys, fewest_written, most_written
    ):
        await digits_by(ctx, MANY_KEYS[keys]).count()
        assert fewest_written <= ctx.jobs[-1].stages[0].metrics.records_written <= most_written

    async def test_a_few_tasks_partition_many_small_maps(self, ctx):
        await wide(ctx).group_by_key(250).count()
        assert [stage.partitions for stage in ctx.jobs[-1].stages] == [200, 2, 250]
