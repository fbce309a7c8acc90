"""Each RDD operation once. A transformation is followed by the cheapest action that runs it."""

from operator import add

from benchmarks.engines import AIORDD, PYSPARK
from benchmarks.model import Count, Suite, Workload
from benchmarks.suites.common import key_span, weigh_group, whole_span


class Sources:
    """New RDDs at each use, so that no run reuses another's shuffle."""

    def __init__(self, ctx, count):
        keys = max(1, count // 10)
        self.ctx = ctx
        self.count = count
        self.numbers = ctx.range(count)
        self.evens = ctx.range(0, count, 2)
        self.pairs = self.numbers.map(lambda number: (number * 7919 % keys, number))
        # Half of its keys are also keys of `pairs`.
        self.table = ctx.range(keys // 2, keys + keys // 2).map(lambda key: (key, -key))


def operation(name, job, answer=lambda result: result):
    return Workload(
        name, [Count(200_000)], {"rdd": lambda ctx, count: job(Sources(ctx, count))}, answer=answer
    )


def counted(name, transform):
    return operation(name, lambda given: transform(given).count())


def ordered(name, transform):
    return operation(name, lambda given: transform(given).map_partitions(key_span).collect(), whole_span)


def estimated(name, job, share):
    """Engines draw different samples, so they need only agree that the result is near `share` of the rows."""

    async def is_near(given):
        expected = share * given.count
        return abs(await job(given) - expected) < 0.15 * expected + 50

    return operation(name, is_near)


def on_numbers(name, *arguments):
    return operation(name, lambda given: getattr(given.numbers, name)(*arguments))


def with_table(name):
    return counted(name, lambda given: getattr(given.pairs, name)(given.table))


def discard(records):
    for _ in records:
        pass


async def cached_twice(given):
    cached = given.pairs.cache()
    counts = await cached.count(), await cached.values().sum()
    cached.unpersist()
    return counts


def broadcast(given):
    squares = given.ctx.broadcast({number: number**2 for number in range(given.count)})
    return given.numbers.map(lambda number: squares.value[number]).sum()


async def accumulator(given):
    total = given.ctx.accumulator(0)
    await given.numbers.foreach(lambda number: total.add(number))
    return total.value


NARROW = [
    operation("map", lambda s: s.numbers.map(lambda n: n + 1).sum()),
    counted("filter", lambda s: s.numbers.filter(lambda n: n % 3)),
    counted("flat_map", lambda s: s.numbers.flat_map(lambda n: (n, n))),
    operation("map_values", lambda s: s.pairs.map_values(lambda n: n + 1).values().sum()),
    counted("flat_map_values", lambda s: s.pairs.flat_map_values(lambda n: (n, n))),
    operation("map_partitions", lambda s: s.numbers.map_partitions(lambda part: [sum(part)]).sum()),
    operation(
        "map_partitions_with_index",
        lambda s: s.numbers.map_partitions_with_index(lambda index, part: [sum(part) + index]).sum(),
    ),
    operation("glom", lambda s: s.numbers.glom().map(len).sum()),
    counted("key_by", lambda s: s.numbers.key_by(lambda n: n % 10)),
    operation("keys", lambda s: s.pairs.keys().sum()),
    operation("values", lambda s: s.pairs.values().sum()),
    estimated("sample", lambda s: s.numbers.sample(False, 0.1, 1).count(), 0.1),
    estimated(
        "sample_by_key",
        lambda s: s.numbers.key_by(lambda n: n % 2).sample_by_key(False, {0: 0.1, 1: 0.3}, 1).count(),
        0.2,
    ),
    estimated("random_split", lambda s: s.numbers.random_split([1, 3], 1)[0].count(), 0.25),
    counted("zip", lambda s: s.numbers.zip(s.numbers.map(str))),
    operation("zip_with_index", lambda s: s.numbers.zip_with_index().values().sum()),
    counted("zip_with_unique_id", lambda s: s.numbers.zip_with_unique_id()),
    counted("cartesian", lambda s: s.table.cartesian(s.ctx.range(10))),
    counted("coalesce", lambda s: s.numbers.coalesce(1)),
    counted("union", lambda s: s.numbers + s.evens),
    counted("context_union", lambda s: s.ctx.union([s.numbers, s.evens, s.numbers])),
    counted("empty_rdd", lambda s: s.ctx.empty_rdd()),
    counted("parallelize", lambda s: s.ctx.parallelize(list(range(s.count)))),
    operation("pipe", lambda s: s.numbers.map(str).pipe("cat").map(int).sum()),
]

SHUFFLES = [
    counted("partition_by", lambda s: s.pairs.partition_by(4)),
    counted("repartition", lambda s: s.pairs.repartition(4)),
    counted("distinct", lambda s: s.pairs.keys().distinct()),
    operation("group_by", lambda s: s.numbers.group_by(lambda n: n % 1000).map(weigh_group).sum()),
    operation("group_by_key", lambda s: s.pairs.group_by_key().map(weigh_group).sum()),
    operation("reduce_by_key", lambda s: s.pairs.reduce_by_key(add).values().max()),
    operation("fold_by_key", lambda s: s.pairs.fold_by_key(0, add).values().max()),
    operation("aggregate_by_key", lambda s: s.pairs.aggregate_by_key(0, max, max).values().sum()),
    operation("combine_by_key", lambda s: s.pairs.combine_by_key(abs, add, add).values().max()),
    *map(with_table, ["cogroup", "group_with", "subtract_by_key"]),
    *map(with_table, ["join", "left_outer_join", "right_outer_join", "full_outer_join"]),
    counted("subtract", lambda s: s.numbers.subtract(s.evens)),
    counted("intersection", lambda s: s.numbers.intersection(s.evens)),
    ordered("sort_by", lambda s: s.pairs.sort_by(lambda pair: pair[0])),
    ordered("sort_by_key", lambda s: s.pairs.sort_by_key()),
    counted(
        "repartition_and_sort_within_partitions", lambda s: s.pairs.repartition_and_sort_within_partitions(4)
    ),
]

ACTIONS = [
    *map(on_numbers, ["collect", "count", "first", "is_empty", "get_num_partitions", "sum", "min", "max"]),
    *map(on_numbers, ["mean", "variance", "stdev", "sample_variance", "sample_stdev"]),
    operation("stats", lambda s: s.numbers.stats(), lambda stats: (stats.count, stats.mean)),
    *(on_numbers(name, 10) for name in ["take", "top", "take_ordered", "histogram"]),
    on_numbers("reduce", add),
    on_numbers("tree_reduce", add),
    on_numbers("fold", 0, add),
    on_numbers("aggregate", 0, add, add),
    on_numbers("tree_aggregate", 0, add, add),
    on_numbers("foreach", abs),
    on_numbers("foreach_partition", discard),
    operation("take_sample", lambda s: s.numbers.take_sample(False, 100, 1), lambda taken: len(set(taken))),
    operation("count_by_value", lambda s: s.pairs.keys().count_by_value(), dict),
    operation("count_by_key", lambda s: s.pairs.count_by_key(), dict),
    operation("collect_as_map", lambda s: s.pairs.collect_as_map()),
    operation("reduce_by_key_locally", lambda s: s.pairs.reduce_by_key_locally(add)),
    operation("lookup", lambda s: s.pairs.lookup(7)),
    estimated("count_approx_distinct", lambda s: s.numbers.count_approx_distinct(), 1),
    operation("run_job", lambda s: s.ctx.run_job(s.numbers, lambda part: [sum(part)]), sum),
    operation("cache", cached_twice),
    operation("broadcast", broadcast),
    operation("accumulator", accumulator),
]

SUITE = Suite(
    "Each operation once, over 200k records at the usual size.",
    [*NARROW, *SHUFFLES, *ACTIONS],
    subject=AIORDD,
    peers=[PYSPARK],
    repeats=1,
    limit=30,
)
