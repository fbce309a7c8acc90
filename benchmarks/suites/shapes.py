"""Records and keys unlike those of the core suite."""

import random
from dataclasses import dataclass, replace
from operator import add

from benchmarks import data
from benchmarks.bags import sum_by_key
from benchmarks.engines import AIORDD, DASK, LOOP, PYSPARK
from benchmarks.model import Count, Suite, Workload
from benchmarks.suites import core
from benchmarks.suites.common import first, groups, totals


@dataclass
class Event:
    id: int
    user: str
    kind: str
    country: str
    page: str
    cents: int


def square(pair):
    return pair[1] ** 2


def summing(name, about, count, make_pair, partitions=None, keeps_partitions=False):
    """Sum `make_pair(n)` by key, for each n below `count`. Dask's result always has one partition."""

    def rdd(ctx, count, partitions=None):
        pairs = ctx.range(0, count, 1, partitions).map(make_pair)
        return (
            pairs.reduce_by_key(add, partitions if keeps_partitions else ctx.default_parallelism)
            .map(square)
            .sum()
        )

    def dask(bags, count, partitions=None):
        return sum_by_key(bags.range(count, partitions).map(make_pair)).map(square).sum().compute()

    def loop(count, partitions=None):
        return sum(map(square, totals(map(make_pair, range(count))).items()))

    inputs = [Count(count), Count(partitions, grows=False)] if partitions else [Count(count)]
    return Workload(name, inputs, {"rdd": rdd, "dask": dask, "loop": loop}, about)


def grouping(name, about, count, make_pair, weigh):
    """Group `make_pair(n)` by key, so that whole records cross the shuffle."""

    def weigh_all(values):
        return len(values) * sum(map(weigh, values))

    def rdd(ctx, count):
        return ctx.range(count).map(make_pair).group_by_key().values().map(weigh_all).sum()

    def dask(bags, count):
        grouped = bags.range(count).map(make_pair).groupby(first)
        return grouped.map(lambda group: weigh_all([pair[1] for pair in group[1]])).sum().compute()

    def loop(count):
        return sum(map(weigh_all, groups(map(make_pair, range(count))).values()))

    return Workload(name, [Count(count)], {"rdd": rdd, "dask": dask, "loop": loop}, about)


def tuple_pair(number):
    return (data.COUNTRIES[number % 12], number % 10_007), number % 100


def dict_pair(number):
    event = data.event(number)
    return event["user"], event


def dataclass_pair(number):
    event = Event(**data.event(number))
    return event.user, event


def megabyte_pair(number):
    return number % 50, random.Random(number).randbytes(2**15) * 2**5


def int_pair(number):
    return number % 20_011, number % 100


SUITE = Suite(
    "Other shapes of data. Counts are those of the usual size.",
    [
        summing("tuple_keys", "reduce_by_key of 1M rows with 120k (str, int) keys", 1_000_000, tuple_pair),
        grouping("dict_records", "group_by_key of 300k", 300_000, dict_pair, lambda event: event["cents"]),
        grouping("dataclass_records", "the same", 300_000, dataclass_pair, lambda event: event.cents),
        replace(
            core.GROUP, name="skewed_group", inputs=[data.skewed_orders], about="one key has half of 1M rows"
        ),
        replace(
            core.JOIN, name="skewed_join", inputs=[data.skewed_orders, data.users], about="the same rows"
        ),
        grouping("megabyte_records", "group_by_key of 300 records of 1 MB", 300, megabyte_pair, len),
        summing("many_partitions", "reduce_by_key of 200k rows in 1,000", 200_000, int_pair, 1000),
        replace(summing("many_to_many", "the same, into 1,000", 200_000, int_pair, 1000, True), repeats=1),
    ],
    subject=AIORDD,
    peers=[PYSPARK, DASK],
    references=[LOOP],
    repeats=2,
    limit=30,
)
