"""A bad argument fails on the line where it is written, and the error names it."""

from operator import add

import numpy as np
import pytest

import aiordd


async def later(*arguments):
    return 0


WRITTEN = [
    (lambda ctx, rdd: ctx.parallelize([1], 0), "num_slices must be at least 1"),
    (lambda ctx, rdd: ctx.parallelize(5), "not iterable"),
    (lambda ctx, rdd: ctx.range(5, num_slices=1.5), "num_slices must be a whole number"),
    (lambda ctx, rdd: ctx.range(0, 5, 0), "must not be zero"),
    (lambda ctx, rdd: ctx.union([rdd, [1]]), "expected an RDD"),
    (lambda ctx, rdd: ctx.from_node(rdd), "aiordd.Node"),
    (lambda ctx, rdd: ctx.from_generators(later), "list of functions"),
    (lambda ctx, rdd: ctx.accumulator(0, 1), "merge must be a function"),
    (lambda ctx, rdd: list(rdd), "async for"),
    (lambda ctx, rdd: rdd.map(3), "must be a function"),
    (lambda ctx, rdd: rdd.map(str, concurency=2), "concurency= is not a step option"),
    (lambda ctx, rdd: rdd.map(str, on="gpu"), "on must be"),
    (lambda ctx, rdd: rdd.map(later, 8), "preserves_partitioning must be True or False"),
    (lambda ctx, rdd: rdd.map_partitions(iter, 8), "preserves_partitioning must be True or False"),
    (lambda ctx, rdd: rdd.filter(None), "must be a function"),
    (lambda ctx, rdd: rdd.map_batches(list, 0), "size must be at least 1"),
    (lambda ctx, rdd: rdd.map_partitions("f"), "must be a function"),
    (lambda ctx, rdd: rdd.key_by(later), "plain function"),
    (lambda ctx, rdd: rdd + [1], "expected an RDD"),  # noqa: RUF005
    (lambda ctx, rdd: rdd.zip(range(3)), "expected an RDD"),
    (lambda ctx, rdd: rdd.cartesian("ab"), "expected an RDD"),
    (lambda ctx, rdd: rdd.join({}), "expected an RDD"),
    (lambda ctx, rdd: rdd.subtract([1]), "expected an RDD"),
    (lambda ctx, rdd: rdd.intersection([1]), "expected an RDD"),
    (lambda ctx, rdd: rdd.coalesce(0), "num_partitions must be at least 1"),
    (lambda ctx, rdd: rdd.repartition(-1), "num_partitions must be at least 1"),
    (lambda ctx, rdd: rdd.partition_by("2"), "num_partitions must be a whole number"),
    (lambda ctx, rdd: rdd.partition_by(2, 3), "partition_func must be a function"),
    (lambda ctx, rdd: rdd.partition_by(aiordd.HashPartitioner(2), hash), "not both"),
    (lambda ctx, rdd: rdd.partition_by(2, serializer="json"), "dumps"),
    (lambda ctx, rdd: rdd.distinct(0), "num_partitions must be at least 1"),
    (lambda ctx, rdd: rdd.group_by_key(True), "num_partitions must be a whole number"),
    (lambda ctx, rdd: rdd.join(rdd, 0), "num_partitions must be at least 1"),
    (lambda ctx, rdd: rdd.reduce_by_key(later), "func must be a plain function"),
    (lambda ctx, rdd: rdd.fold_by_key(add, 0), "must be a function"),
    (lambda ctx, rdd: rdd.combine_by_key(list, add, None), "merge_combiners must be a function"),
    (lambda ctx, rdd: rdd.sort_by_key(len), "keyfunc="),
    (lambda ctx, rdd: rdd.sort_by_key(True, 0), "num_partitions must be at least 1"),
    (lambda ctx, rdd: rdd.sort_by("name"), "must be a function"),
    (lambda ctx, rdd: rdd.sample(False, 1.5), "fraction must be from 0 to 1"),
    (lambda ctx, rdd: rdd.sample(True, -1), "fraction must be 0 or more"),
    (lambda ctx, rdd: rdd.sample(False, float("nan")), "fraction must be"),
    (lambda ctx, rdd: rdd.sample(0.5, 1), "with_replacement comes first"),
    (lambda ctx, rdd: rdd.sample(False, 0.5, "x"), "seed must be"),
    (lambda ctx, rdd: rdd.sample_by_key(False, {"a": 2}), "fraction must be"),
    (lambda ctx, rdd: rdd.random_split([]), "weights must be"),
    (lambda ctx, rdd: rdd.random_split([2, -1]), "weights must be"),
    (lambda ctx, rdd: rdd.pipe(" "), "needs a command"),
    (lambda ctx, rdd: rdd.pipe("grep 'open"), "quotation"),
    (lambda ctx, rdd: rdd.pipe("cat", {"N": 1}), "env"),
    (lambda ctx, rdd: rdd.persist("MEMORY_ONLY"), "level must be"),
    (lambda ctx, rdd: aiordd.RangePartitioner(2, [1, 2]), "at most 1 bounds"),
    (lambda ctx, rdd: aiordd.OneToOneDependency(rdd), r"rdd\.node"),
]
AWAITED = [
    (lambda rdd: rdd.take(-1), "num must be at least 0"),
    (lambda rdd: rdd.top(1.5), "num must be a whole number"),
    (lambda rdd: rdd.take_ordered(1, "name"), "key must be a function"),
    (lambda rdd: rdd.take_sample(3, 1), "with_replacement comes first"),
    (lambda rdd: rdd.reduce(later), "plain function"),
    (lambda rdd: rdd.tree_reduce(add, 0), "depth must be at least 1"),
    (lambda rdd: rdd.aggregate(0, add, None), "comb_op must be a function"),
    (lambda rdd: rdd.histogram(0), "buckets must be at least 1"),
    (lambda rdd: rdd.histogram([1]), "at least two edges"),
    (lambda rdd: rdd.histogram([1, 1, 2]), "must rise"),
    (lambda rdd: rdd.histogram([0, float("nan")]), "no None or NaN"),
    (lambda rdd: rdd.count_approx_distinct(0), "relative_sd must be"),
]


async def test_transformations(ctx):
    for write, message in WRITTEN:
        with pytest.raises((TypeError, ValueError), match=message):
            write(ctx, ctx.range(3))


async def test_actions_check_before_they_compute(ctx):
    for run, message in AWAITED:
        with pytest.raises((TypeError, ValueError), match=message):
            await run(ctx.range(3).map(lambda n: n / 0))


async def test_numpy_numbers_serve_as_arguments(ctx):
    numbers = ctx.range(np.int64(6), num_slices=np.int64(2)).repartition(np.int32(1))
    assert await numbers.sample(False, np.float32(1), np.int64(3)).take(np.int64(2)) == [0, 1]
    assert await numbers.histogram(np.linspace(0, 6, 3)) == ([0, 3, 6], [3, 3])


async def test_rdds_of_two_contexts_do_not_mix(pctx, inline_ctx):
    with pytest.raises(ValueError, match="different contexts"):
        pctx.range(1).union(inline_ctx.range(1))
