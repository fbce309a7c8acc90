"""The eight workloads behind the headline figures."""

import json
from collections import Counter
from heapq import nlargest
from itertools import chain
from operator import add

from benchmarks import data
from benchmarks.bags import sum_by_key
from benchmarks.engines import AIORDD, DASK, LOOP, PYSPARK
from benchmarks.model import Count, Suite, Workload
from benchmarks.suites.common import (
    first,
    groups,
    key_span,
    lines,
    parse_pair,
    totals,
    weigh_group,
    whole_span,
)

ROUNDS = 8


def split_words(line):
    return line.split()


def with_one(word):
    return word, 1


def by_value(pair):
    return pair[1], pair[0]


WORD_COUNT = Workload(
    "word_count",
    [data.prose],
    about="flat_map, map, reduce_by_key over 7.2M words",
    jobs={
        "rdd": lambda ctx, path: (
            ctx.text_file(path).flat_map(split_words).map(with_one).reduce_by_key(add).top(100, by_value)
        ),
        "dask": lambda bags, path: (
            bags.text(path).map(split_words).flatten().frequencies().topk(100, by_value).compute()
        ),
        "loop": lambda path: nlargest(
            100, Counter(chain.from_iterable(map(split_words, lines(path)))).items(), by_value
        ),
    },
)


def is_purchase(event):
    return event["kind"] == "purchase"


def country_cents(event):
    return event["country"], event["cents"]


def revenue(events):
    return events.filter(is_purchase).map(country_cents).reduce_by_key(add).collect()


JSON_LOGS = Workload(
    "json_logs",
    [data.events],
    about="json.loads, filter, reduce_by_key over 600k events",
    answer=dict,
    jobs={
        "rdd": lambda ctx, path: revenue(ctx.text_file(path).map(json.loads)),
        "dask": lambda bags, path: sum_by_key(
            bags.text(path).map(json.loads).filter(is_purchase).map(country_cents)
        ).compute(),
        "loop": lambda path: totals(map(country_cents, filter(is_purchase, map(json.loads, lines(path))))),
    },
)


def region_cents(joined):
    _, (cents, region) = joined
    return region, cents


def join_rdd(ctx, orders, users):
    joined = ctx.text_file(orders).map(parse_pair).join(ctx.text_file(users).map(parse_pair))
    return joined.map(region_cents).reduce_by_key(add).collect()


def join_dask(bags, orders, users):
    # Bag joins only to a side that fits in one partition, and yields (user, order).
    joined = bags.text(orders).map(parse_pair).join(bags.text(users).map(parse_pair).repartition(1), first)
    return sum_by_key(joined.map(lambda both: (both[0][1], both[1][1]))).compute()


def join_loop(orders, users):
    regions = groups(map(parse_pair, lines(users)))
    return totals(
        region_cents((user, (cents, region)))
        for user, cents in map(parse_pair, lines(orders))
        for region in regions[user]
    )


JOIN = Workload(
    "join",
    [data.orders, data.users],
    about="1M to 200k rows, then reduce_by_key",
    answer=dict,
    jobs={"rdd": join_rdd, "dask": join_dask, "loop": join_loop},
)

SORT = Workload(
    "sort",
    [data.orders],
    about="sort_by_key of 1M rows",
    answer=whole_span,
    jobs={
        "rdd": lambda ctx, path: (
            ctx.text_file(path).map(parse_pair).sort_by_key().map_partitions(key_span).collect()
        ),
        "loop": lambda path: list(key_span(sorted(map(parse_pair, lines(path)), key=first))),
    },
)


def group_dask(bags, path):
    grouped = bags.text(path).map(parse_pair).groupby(first)
    return grouped.map(lambda group: weigh_group((group[0], [row[1] for row in group[1]]))).sum().compute()


GROUP = Workload(
    "group",
    [data.orders],
    about="group_by_key of 1M rows with 200k keys",
    jobs={
        "rdd": lambda ctx, path: ctx.text_file(path).map(parse_pair).group_by_key().map(weigh_group).sum(),
        "dask": group_dask,
        "loop": lambda path: sum(map(weigh_group, groups(map(parse_pair, lines(path))).items())),
    },
)

DISTINCT = Workload(
    "distinct",
    [data.orders],
    about="the 200k keys of the same rows",
    jobs={
        "rdd": lambda ctx, path: ctx.text_file(path).map(parse_pair).map(first).distinct().count(),
        "dask": lambda bags, path: bags.text(path).map(parse_pair).map(first).distinct().count().compute(),
        "loop": lambda path: len(set(map(first, map(parse_pair, lines(path))))),
    },
)


def parse_edge(line):
    source, target = line.split(",")
    return int(source), int(target)


def shares(page):
    _, (targets, rank) = page
    share = rank / len(targets)
    return [(target, share) for target in targets]


def damp(received):
    return 0.15 + 0.85 * received


async def pagerank_rdd(ctx, path):
    partitions = ctx.default_parallelism
    links = ctx.text_file(path).map(parse_edge).group_by_key(partitions).map_values(list).cache()
    ranks = links.map_values(lambda _: 1.0)
    for _ in range(ROUNDS):
        ranks = links.join(ranks, partitions).flat_map(shares).reduce_by_key(add, partitions).map_values(damp)
    leaders = await ranks.top(10, by_value)
    links.unpersist()
    return leaders


def pagerank_loop(path):
    links = groups(map(parse_edge, lines(path)))
    ranks = dict.fromkeys(links, 1.0)
    for _ in range(ROUNDS):
        joined = ((page, (links[page], rank)) for page, rank in ranks.items())
        received = totals(chain.from_iterable(map(shares, joined)))
        ranks = {page: damp(total) for page, total in received.items()}
    return nlargest(10, ranks.items(), by_value)


PAGERANK = Workload(
    "pagerank",
    [data.edges],
    about="400k edges, 8 rounds",
    jobs={"rdd": pagerank_rdd, "loop": pagerank_loop},
)


def triple(number):
    return number * 3


def is_even(number):
    return number % 2 == 0


def successor(number):
    return number + 1


NARROW = Workload(
    "narrow",
    [Count(10_000_000)],
    about="map, filter, map, sum over 10M ints",
    jobs={
        "rdd": lambda ctx, count: ctx.range(count).map(triple).filter(is_even).map(successor).sum(),
        "dask": lambda bags, count: (
            bags.range(count).map(triple).filter(is_even).map(successor).sum().compute()
        ),
        "loop": lambda count: sum(map(successor, filter(is_even, map(triple, range(count))))),
    },
)

SUITE = Suite(
    "Everyday jobs. Counts are those of the usual size. Dask Bag runs on a warm process pool.",
    [WORD_COUNT, JSON_LOGS, JOIN, SORT, GROUP, DISTINCT, PAGERANK, NARROW],
    subject=AIORDD,
    peers=[PYSPARK, DASK],
    references=[LOOP],
)
