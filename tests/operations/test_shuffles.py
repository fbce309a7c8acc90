"""Transformations by key: what they give, where keys go, and when no shuffle is needed."""

import collections
import json
import random
from decimal import Decimal
from operator import add, itemgetter

import numpy as np
import pytest

import aiordd

LEFT = [("a", 1), ("b", 2), ("a", 3), ("c", None)]
RIGHT = [("a", "x"), ("d", "y"), ("a", "z"), ("c", None)]
MATCHED = [("a", (1, "x")), ("a", (1, "z")), ("a", (3, "x")), ("a", (3, "z")), ("c", (None, None))]
NAN = float("nan")
Point = collections.namedtuple("Point", "x y")


async def by_key(rdd):
    return sorted(await rdd.collect(), key=itemgetter(0))


def shuffles(rdd):
    found, pending = set(), list(rdd.dependencies)
    while pending:
        link = pending.pop()
        if isinstance(link, aiordd.ShuffleDependency):
            found.add(link)
        pending += link.parent.dependencies
    return len(found)


@pytest.mark.parametrize(
    ("kind", "unmatched"),
    [
        ("join", []),
        ("left_outer_join", [("b", (2, None))]),
        ("right_outer_join", [("d", (None, "y"))]),
        ("full_outer_join", [("b", (2, None)), ("d", (None, "y"))]),
    ],
)
async def test_joins(ctx, kind, unmatched):
    left, right = ctx.parallelize(LEFT, 3), ctx.parallelize(RIGHT, 2)
    expected = sorted(MATCHED + unmatched, key=itemgetter(0))
    for a, b in [(left, right), (left.partition_by(3), right), (left.sort_by_key(), right.partition_by(1))]:
        assert await by_key(getattr(a, kind)(b)) == expected


async def test_a_sorted_rdd_joins_with_keys_that_it_could_not_order(ctx):
    ordered = ctx.parallelize([("b", 1), ("a", 2), ("c", 3)]).sort_by_key(True, 2)
    other = ctx.parallelize([("a", 0), (None, 0), (7, 0)])
    assert (
        await ordered.join(other).collect()
        == await other.join(ordered).map_values(lambda both: both[::-1]).collect()
    )
    assert await ordered.full_outer_join(other).count() == 5
    with pytest.raises(TypeError, match="cannot be ordered"):
        await ordered.lookup(None)


async def test_equal_keys_meet_after_a_sort_that_parted_them(ctx):
    pairs = ctx.parallelize([(1, 1), (True, 1), (2, 1), (3, 1)]).sort_by_key(True, 4, str)
    assert await by_key(pairs.reduce_by_key(add)) == [(1, 2), (2, 1), (3, 1)]


async def test_cogroup_and_group_with(ctx):
    left, right = ctx.parallelize(LEFT), ctx.parallelize(RIGHT)
    assert await by_key(left.cogroup(right)) == [
        ("a", ([1, 3], ["x", "z"])),
        ("b", ([2], [])),
        ("c", ([None], [None])),
        ("d", ([], ["y"])),
    ]
    assert await right.group_with(ctx.empty_rdd(), left, right).lookup("d") == [(["y"], [], [], ["y"])]


async def test_set_operations(ctx):
    a, b = ctx.parallelize([1, 1, 2, 2, None, 3], 3), ctx.parallelize([2, 2, None, 4], 2)
    assert sorted(await a.subtract(b).collect()) == [1, 1, 3]
    assert collections.Counter(await a.intersection(b).collect()) == {2: 1, None: 1}
    assert collections.Counter(await a.distinct(3).collect()) == {1: 1, 2: 1, None: 1, 3: 1}
    assert await ctx.parallelize(LEFT).subtract_by_key(ctx.parallelize(RIGHT)).collect() == [("b", 2)]


async def test_values_are_combined_in_order(ctx):
    pairs = ctx.range(9000, num_slices=7).map(lambda n: (n % 3, f"{n},"))
    expected = [(key, "".join(f"{n}," for n in range(key, 9000, 3))) for key in range(3)]
    for combined in (
        pairs.reduce_by_key(add),
        pairs.fold_by_key("", add),
        pairs.aggregate_by_key([], lambda seen, s: [*seen[:0], "".join(seen) + s], add).map_values("".join),
        pairs.combine_by_key(str, add, add, 5),
        pairs.group_by_key().map_values("".join),
        pairs.partition_by(2).reduce_by_key(add),
    ):
        assert await by_key(combined) == expected


async def test_values_are_combined_before_the_shuffle(ctx):
    pairs = ctx.range(100, num_slices=4).map(lambda n: ("key", n))
    assert await pairs.combine_by_key(lambda n: 1, lambda parts, n: parts, add).collect() == [("key", 4)]


async def test_grouped_values_are_a_sequence(ctx):
    groups = ctx.range(6).group_by(lambda n: n % 2)
    described = groups.map_values(lambda values: (len(values), list(values), sum(values), repr(values)))
    assert await described.lookup(1) == [(3, [1, 3, 5], 9, "[1, 3, 5]")]


async def test_a_shuffle_gives_the_same_answer_each_time(ctx):
    def grouped():
        return ctx.range(5000, num_slices=8).group_by(lambda n: str(n % 97), 3)

    groups = grouped()
    assert await groups.collect() == await groups.collect() == await grouped().collect()


async def test_a_finished_shuffle_is_reused(ctx):
    stamped = ctx.range(4).map(lambda n: (n, random.SystemRandom().random())).group_by_key()
    assert dict(await stamped.collect()) == await stamped.map_values(list).collect_as_map()


@pytest.mark.parametrize("make_key", [str, lambda n: n * 1024, lambda n: (None, n), float])
async def test_hashing_spreads_keys_evenly(ctx, make_key):
    sizes = await ctx.range(4000).key_by(make_key).partition_by(8).glom().map(len).collect()
    assert sizes == pytest.approx([500] * 8, rel=0.25)


async def test_repartition_deals_evenly_and_repeatably(ctx):
    skewed = ctx.range(1000, num_slices=1) + ctx.range(1000, 1003, num_slices=3)
    parts = await skewed.repartition(5).glom().collect()
    assert sorted(n for part in parts for n in part) == list(range(1003))
    assert all(200 <= len(part) <= 203 for part in parts)
    assert parts == await skewed.repartition(5).glom().collect()


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize(("size", "partitions"), [(0, 3), (2, 5), (500, 1), (70_000, 2)])
async def test_sorts_are_stable(ctx, ascending, size, partitions):
    rng = random.Random(size)
    pairs = [(rng.randrange(50), n) for n in range(size)]
    rdd = ctx.parallelize(pairs, 3)
    expected = sorted(pairs, key=itemgetter(0), reverse=not ascending)
    assert await rdd.sort_by_key(ascending, partitions).collect() == expected
    expected = sorted(pairs, key=lambda pair: pair[0] % 7, reverse=not ascending)
    assert await rdd.sort_by_key(ascending, partitions, lambda key: key % 7).collect() == expected


async def test_a_sort_needs_keys_that_order_and_nothing_of_the_records(ctx):
    rows = [{"path": [2, 1]}, {"path": [1]}, {"path": [2, 1], "n": 1}]
    found = await ctx.parallelize(rows).sort_by(itemgetter("path")).collect()
    assert found == sorted(rows, key=itemgetter("path"))


async def test_a_sort_balances_its_partitions(ctx):
    skewed = ctx.range(9000, num_slices=1) + ctx.range(9000, 10_000, num_slices=5)
    sizes = await skewed.sort_by(lambda n: -n * n, num_partitions=4).glom().map(len).collect()
    assert sizes == pytest.approx([2500] * 4, rel=0.3)


UNORDERED = {
    "mixed": [1, "a", 2],
    "none": [1, None, 2],
    "dicts": [{}, {1: 2}],
    "nan": [3.0, NAN, 1.0],
    "numpy nan": [np.float32(3), np.float32("nan"), np.float32(1)],
    "decimal nan": [Decimal(3), Decimal("nan"), Decimal(1)],
    "nan in a tuple": [(3.0,), (NAN,), (1.0,)],
    "nan in a named tuple": [Point(3.0, 0), Point(NAN, 0), (1.0, 0)],
    "nan in a list": [[3.0], [NAN], [1.0]],
}


@pytest.mark.parametrize("keys", UNORDERED.values(), ids=UNORDERED)
async def test_keys_that_cannot_be_ordered_are_named(ctx, keys):
    for partitions in (1, 3):
        with pytest.raises((TypeError, ValueError), match="cannot be ordered"):
            await ctx.parallelize(keys, 2).sort_by(lambda key: key, True, partitions).collect()


async def test_sorting_within_partitions(ctx):
    pairs = ctx.parallelize([(n, -n) for n in (3, 0, 4, 1, 2)], 2)
    rdd = pairs.repartition_and_sort_within_partitions(2, lambda key: key, False)
    assert await rdd.keys().glom().collect() == [[4, 2, 0], [3, 1]]


class ByLength(aiordd.Partitioner):
    def get_partition(self, key):
        return len(key)

    def __eq__(self, other):
        return isinstance(other, ByLength) and other.num_partitions == self.num_partitions


async def test_a_users_partitioner_places_keys(ctx):
    pairs = ctx.parallelize([("bb", 1), ("", 1), ("bb", 1)])
    assert await pairs.reduce_by_key(add, ByLength(3)).glom().collect() == [[("", 1)], [], [("bb", 2)]]
    with pytest.raises(ValueError, match=r"ByLength\.get_partition returned 2.*0 to 1"):
        await pairs.partition_by(ByLength(2)).collect()


async def test_a_partition_function_is_taken_modulo_the_count(ctx):
    keys = ctx.parallelize([(-1, 0), (4, 0), (0, 0)]).partition_by(3, lambda key: key).keys()
    assert await keys.glom().collect() == [[0], [4], [-1]]


async def test_range_partitioners(ctx):
    pairs = ctx.range(6).key_by(int)
    given = pairs.partition_by(aiordd.RangePartitioner(3, [3, 0]))
    assert await given.keys().glom().collect() == [[0], [1, 2, 3], [4, 5]]
    sampled = pairs.partition_by(aiordd.RangePartitioner(2, ascending=False))
    assert await sampled.keys().glom().collect() == [[3, 4, 5], [0, 1, 2]]


KEEPING = {
    "filter": lambda rdd: rdd.filter(bool),
    "map_values": lambda rdd: rdd.map_values(abs),
    "map_values on the loop": lambda rdd: rdd.map_values(abs, on="loop"),
    "flat_map_values": lambda rdd: rdd.flat_map_values(lambda n: [n]),
    "map": lambda rdd: rdd.map(tuple, True),
    "flat_map": lambda rdd: rdd.flat_map(lambda pair: [pair], True),
    "map_partitions": lambda rdd: rdd.map_partitions(iter, True),
    "map_partitions_with_index": lambda rdd: rdd.map_partitions_with_index(lambda _, pairs: pairs, True),
    "sample": lambda rdd: rdd.sample(False, 1),
    "cache": lambda rdd: rdd.cache(),
    "reduce_by_key": lambda rdd: rdd.reduce_by_key(add),
    "group_by_key": lambda rdd: rdd.group_by_key(3).map_values(sum),
    "partition_by": lambda rdd: rdd.partition_by(3),
}
FORGETTING = {
    "map": lambda rdd: rdd.map(tuple),
    "flat_map": lambda rdd: rdd.flat_map(list),
    "map_partitions": lambda rdd: rdd.map_partitions(iter),
    "map_batches": lambda rdd: rdd.map_batches(iter, 2),
    "key_by": lambda rdd: rdd.key_by(str),
    "keys": lambda rdd: rdd.keys(),
    "values": lambda rdd: rdd.values(),
    "glom": lambda rdd: rdd.glom(),
    "zip": lambda rdd: rdd.zip(rdd),
    "zip_with_index": lambda rdd: rdd.zip_with_index(),
    "union": lambda rdd: rdd + rdd,
    "coalesce": lambda rdd: rdd.coalesce(2),
    "repartition": lambda rdd: rdd.repartition(3),
    "pipe": lambda rdd: rdd.pipe("cat"),
}


@pytest.mark.parametrize("step", KEEPING.values(), ids=KEEPING)
async def test_co_partitioned_inputs_join_with_no_more_shuffles(ctx, step):
    left, right = (ctx.range(30, num_slices=n).key_by(str).partition_by(3) for n in (2, 5))
    joined = step(left).join(right)
    assert (shuffles(joined), joined.partitioner) == (2, aiordd.HashPartitioner(3))
    assert await joined.collect_as_map() == {str(n): (n, n) for n in range(30)}


@pytest.mark.parametrize("step", FORGETTING.values(), ids=FORGETTING)
async def test_a_step_that_may_move_keys_forgets_the_partitioner(ctx, step):
    assert step(ctx.parallelize(LEFT).partition_by(3)).partitioner is None


async def test_only_the_side_that_is_out_of_place_is_shuffled(ctx):
    pairs = ctx.parallelize([("a", 1), ("bb", 2)])
    placed = pairs.partition_by(ByLength(3))
    for other, total in [(pairs, 2), (pairs.partition_by(ByLength(3)), 2), (pairs.partition_by(3), 3)]:
        joined = placed.join(other)
        assert shuffles(joined) == total
        assert await joined.glom().collect() == [[], [("a", (1, 1))], [("bb", (2, 2))]]


async def test_different_partition_functions_are_not_co_partitioned(ctx):
    pairs = ctx.range(10).key_by(int)
    assert await pairs.partition_by(2, lambda k: k).join(pairs.partition_by(2, lambda k: k + 1)).count() == 10


class JsonSerializer:
    def dumps(self, pairs):
        return json.dumps(pairs).encode()

    def loads(self, data):
        return json.loads(data)


async def test_a_shuffle_uses_its_serializer(ctx):
    pairs, serializer = ctx.parallelize([("a", (1,))]), JsonSerializer()
    for rdd in (
        pairs.partition_by(2, serializer=serializer),
        pairs.reduce_by_key(add, serializer=serializer),
        pairs.sort_by_key(serializer=serializer),
        pairs.group_by_key(serializer=serializer).flat_map_values(iter),
        pairs.join(pairs, serializer=serializer).map_values(itemgetter(1)),
    ):
        assert await rdd.collect() == [("a", [1])]
