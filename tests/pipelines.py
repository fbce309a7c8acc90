"""Random pipelines, each beside a model of plain lists that says what it must give.

    pipeline = random_pipeline(ctx, random.Random(7))
    await check_records(pipeline)
    await check_action(pipeline, random.Random(8))

Every record is a pair of one of KEYS and an int, so any operation can follow any other. The model knows
only what aiordd promises: after a hash shuffle, which records there are, but not where or in what order.
"""

import asyncio
import enum
import math
import os
import pickle
import random
import statistics
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, groupby, product
from operator import add

import aiordd


class Access(enum.Flag):
    READ = 1


class Tag(str):
    def __hash__(self):
        return hash((Tag, str(self)))


class Opaque:
    def __eq__(self, other):
        return type(other) is Opaque

    def __hash__(self):
        return id(Opaque)


KEYS = [0, 1, 2, 1000, 2.5, "a", "b", "", b"a", None, ("u", None), (1, 2), frozenset({None, 1})]
KEYS += [Access(0), Tag("tag"), Opaque(), (range(1), Opaque)]
RANKS = {key: position for position, key in enumerate(KEYS)}

# How much the model knows: which records; also their order; also their partitions.
RECORDS, ORDER, LAYOUT = range(3)

_MOST_PARTITIONS = 12


@dataclass(frozen=True)
class Pipeline:
    rdd: aiordd.RDD
    parts: list[list[tuple]]
    knows: int
    steps: tuple[str, ...]
    ctx: aiordd.Context

    @property
    def records(self):
        return list(chain.from_iterable(self.parts))

    def then(self, rdd, parts, knows=LAYOUT):
        return replace(self, rdd=rdd, parts=parts, knows=min(knows, self.knows))

    def each(self, rdd, outputs):
        return self.then(rdd, [[out for record in part for out in outputs(*record)] for part in self.parts])

    def unordered(self, rdd, records):
        return self.then(rdd, [list(records)], RECORDS)

    def __repr__(self):
        return " -> ".join(self.steps)


def rank(key):
    return RANKS[key]


def whole_rank(record):
    return rank(record[0]), record[1]


def digest(values):
    """Depends on the order of `values`."""
    return reduce(lambda total, value: (total * 31 + (7 if value is None else value)) % 1009, values, 1)


def groups(records):
    found = {}
    for key, value in records:
        found.setdefault(key, []).append(value)
    return found


def cut(items, count):
    return [items[n * len(items) // count : (n + 1) * len(items) // count] for n in range(count)]


def placed(records, count):
    return [[record for record in records if rank(record[0]) % count == n] for n in range(count)]


def settled(p, needs):
    """Puts the records in a known order and place, unless the model already knows enough."""
    if p.knows >= needs:
        return p
    keyed = p.rdd.key_by(whole_rank).repartition_and_sort_within_partitions(3, lambda key: key[0])
    return Pipeline(
        keyed.values(), placed(sorted(p.records, key=whole_rank), 3), LAYOUT, (*p.steps, "settle"), p.ctx
    )


def digest_for(*pipelines):
    """The strictest summary of a key's values that the model can predict."""
    if all(p.knows >= ORDER for p in pipelines):
        return digest
    return lambda values: digest(sorted(values))


def placement(rng):
    return rng.choice(
        [None, None, 1, 2, 3, aiordd.HashPartitioner(3, rank), aiordd.RangePartitioner(3, key=rank)]
    )


def step_options(rng):
    return rng.choice([{}, {}, {}, {"on": "loop"}, {"on": "threads"}, {"retries": 1}])


# Each takes a pipeline, a Random, and a function that gives another pipeline.
TRANSFORMATIONS = []
ACTIONS = []


def transformation(function):
    TRANSFORMATIONS.append(function)
    return function


def action(function):
    ACTIONS.append(function)
    return function


@transformation
def mapped(p, rng, other):
    shift = rng.randrange(5)
    rdd = p.rdd.map(lambda r: (KEYS[(r[1] + shift) % len(KEYS)], r[1] + rank(r[0])), **step_options(rng))
    return p.each(rdd, lambda k, v: [(KEYS[(v + shift) % len(KEYS)], v + rank(k))])


@transformation
def mapped_async(p, rng, other):
    async def bump(record):
        return record[0], record[1] + 1

    ordered = rng.random() < 0.7
    rdd = p.rdd.map(bump, True, concurrency=3, ordered=ordered, on=rng.choice(["loop", "workers"]))
    result = p.each(rdd, lambda k, v: [(k, v + 1)])
    return result if ordered else result.unordered(rdd, result.records)


@transformation
def filtered(p, rng, other):
    divisor = rng.randint(2, 5)
    rdd = p.rdd.filter(lambda r: r[1] % divisor, **step_options(rng))
    return p.each(rdd, lambda k, v: [(k, v)] if v % divisor else [])


@transformation
def flat_mapped(p, rng, other):
    rdd = p.rdd.flat_map(lambda r: ((KEYS[n], r[1]) for n in range(r[1] % 3)), **step_options(rng))
    return p.each(rdd, lambda k, v: [(KEYS[n], v) for n in range(v % 3)])


@transformation
def values_mapped(p, rng, other):
    return p.each(
        p.rdd.map_values(lambda v: v * 3 % 101, **step_options(rng)), lambda k, v: [(k, v * 3 % 101)]
    )


@transformation
def values_flat_mapped(p, rng, other):
    rdd = p.rdd.flat_map_values(lambda v: range(v, v + v % 3), **step_options(rng))
    return p.each(rdd, lambda k, v: [(k, n) for n in range(v, v + v % 3)])


@transformation
def rekeyed(p, rng, other):
    return p.each(p.rdd.values().key_by(lambda v: KEYS[v % 7]), lambda k, v: [(KEYS[v % 7], v)])


@transformation
def keys_zipped_with_values(p, rng, other):
    p = settled(p, ORDER)
    return p.then(p.rdd.keys().zip(p.rdd.values()), p.parts)


@transformation
def batches_mapped(p, rng, other):
    p, size = settled(p, LAYOUT), rng.randint(1, 4)
    parts = [[r for n in range(0, len(part), size) for r in part[n : n + size][::-1]] for part in p.parts]
    return p.then(p.rdd.map_batches(reversed, size, **step_options(rng)), parts)


@transformation
def partitions_mapped(p, rng, other):
    async def streamed(records):
        async for key, value in records:
            yield key, value + 2

    function = rng.choice([streamed, lambda records: ((key, value + 2) for key, value in records)])
    return p.each(p.rdd.map_partitions(function, rng.random() < 0.5), lambda k, v: [(k, v + 2)])


@transformation
def partitions_mapped_with_index(p, rng, other):
    p = settled(p, LAYOUT)
    rdd = p.rdd.map_partitions_with_index(lambda index, records: [(k, v + index) for k, v in records])
    return p.then(rdd, [[(k, v + index) for k, v in part] for index, part in enumerate(p.parts)])


@transformation
def glommed(p, rng, other):
    p = settled(p, LAYOUT)
    rdd = p.rdd.glom().flat_map(lambda part: [*part[::-1], (None, len(part))])
    return p.then(rdd, [[*part[::-1], (None, len(part))] for part in p.parts])


@transformation
def indexed(p, rng, other):
    p = settled(p, ORDER)
    numbers = iter(range(len(p.records)))
    rdd = p.rdd.zip_with_index().map(lambda row: (row[0][0], row[0][1] + row[1]))
    return p.each(rdd, lambda k, v: [(k, v + next(numbers))])


@transformation
def given_unique_ids(p, rng, other):
    p = settled(p, LAYOUT)
    stride = len(p.parts)
    parts = [[(k, i + n * stride) for n, (k, _) in enumerate(part)] for i, part in enumerate(p.parts)]
    return p.then(p.rdd.keys().zip_with_unique_id(), parts)


@transformation
def piped(p, rng, other):
    lines = p.rdd.map(lambda r: f"{rank(r[0])} {r[1]}").pipe("cat")
    return p.then(lines.map(str.split).map(lambda words: (KEYS[int(words[0])], int(words[1]))), p.parts)


@transformation
def persisted(p, rng, other):
    return p.then(p.rdd.persist(rng.choice(["memory", "memory_and_disk", "disk"])), p.parts)


@transformation
def coalesced(p, rng, other):
    count = rng.randint(1, 4)
    runs = cut(p.parts, min(count, len(p.parts)))
    return p.then(p.rdd.coalesce(count), [list(chain.from_iterable(run)) for run in runs])


@transformation
def repartitioned(p, rng, other):
    return p.unordered(p.rdd.repartition(rng.randint(1, 4)), p.records)


@transformation
def sampled(p, rng, other):
    p, seed = settled(p, ORDER), rng.randrange(100)
    strays = p.rdd.sample(rng.random() < 0.5, 0.7, seed).subtract(p.rdd, 1)
    return p.then(p.rdd.sample(False, 1, seed) + strays, [*p.parts, []])


@transformation
def sampled_by_key(p, rng, other):
    fractions = {key: rng.choice([1, 1, 0]) for key in KEYS}
    return p.each(p.rdd.sample_by_key(False, fractions, 1), lambda k, v: [(k, v)] * fractions[k])


@transformation
def split_and_reunited(p, rng, other):
    p = settled(p, ORDER)
    return p.unordered(reduce(add, p.rdd.random_split([1, 0, 2], rng.randrange(100))).coalesce(3), p.records)


@transformation
def united(p, rng, other):
    q = other()
    return p.then(p.rdd + q.rdd, p.parts + q.parts, q.knows)


@transformation
def crossed(p, rng, other):
    q = other()
    if len(p.records) * len(q.records) > 2000:
        return p
    rdd = p.rdd.coalesce(2).cartesian(q.rdd.coalesce(2)).map(lambda ab: (ab[0][0], ab[0][1] + ab[1][1]))
    return p.unordered(rdd, [(a[0], a[1] + b[1]) for a, b in product(p.records, q.records)])


@transformation
def partitioned(p, rng, other):
    return p.unordered(p.rdd.partition_by(placement(rng), serializer=rng.choice([None, pickle])), p.records)


@transformation
def partitioned_by_function(p, rng, other):
    count = rng.randint(1, 4)
    knows = LAYOUT if p.knows >= ORDER else RECORDS
    return replace(p, rdd=p.rdd.partition_by(count, rank), parts=placed(p.records, count), knows=knows)


def _by_key(p, rdd, summary):
    return p.unordered(rdd, [(key, summary(values)) for key, values in groups(p.records).items()])


@transformation
def reduced_by_key(p, rng, other):
    function = rng.choice([add, max, min, lambda a, b: a ^ b])
    return _by_key(p, p.rdd.reduce_by_key(function, placement(rng)), lambda values: reduce(function, values))


@transformation
def folded_by_key(p, rng, other):
    summary = digest_for(p)
    lists = p.rdd.map_values(lambda v: [v]).fold_by_key([], list.__iadd__, placement(rng))
    return _by_key(p, lists.map_values(summary), summary)


@transformation
def aggregated_by_key(p, rng, other):
    sets = p.rdd.aggregate_by_key({-1}, lambda seen, v: seen.add(v) or seen, set.union, placement(rng))
    return _by_key(p, sets.map_values(sum), lambda values: sum({-1, *values}))


@transformation
def combined_by_key(p, rng, other):
    summary = digest_for(p)
    tuples = p.rdd.combine_by_key(lambda v: (v,), lambda values, v: (*values, v), add, placement(rng))
    return _by_key(p, tuples.map_values(summary), summary)


@transformation
def grouped_by_key(p, rng, other):
    summary = digest_for(p)
    return _by_key(p, p.rdd.group_by_key(placement(rng)).map_values(summary), summary)


@transformation
def grouped(p, rng, other):
    summary = digest_for(p)
    rdd = p.rdd.values().group_by(lambda v: KEYS[v % 11], placement(rng)).map_values(summary)
    return _by_key(p.each(p.rdd, lambda k, v: [(KEYS[v % 11], v)]), rdd, summary)


@transformation
def made_distinct(p, rng, other):
    return p.unordered(p.rdd.distinct(rng.choice([None, 3])), dict.fromkeys(p.records))


@transformation
def cogrouped(p, rng, other):
    sides = [p, *(other() for _ in range(rng.randint(1, 2)))]
    summary, tables = digest_for(*sides), [groups(side.records) for side in sides]
    if len(sides) == 2:
        rdd = p.rdd.cogroup(sides[1].rdd, placement(rng))
    else:
        rdd = p.rdd.group_with(sides[1].rdd, sides[2].rdd)
    keys = dict.fromkeys(chain.from_iterable(tables))
    rows = [(key, digest(summary(table.get(key, [])) for table in tables)) for key in keys]
    return p.unordered(rdd.map_values(lambda lists: digest(map(summary, lists))), rows)


@transformation
def joined(p, rng, other):
    q, kind = other(), rng.choice(["join", "left_outer_join", "right_outer_join", "full_outer_join"])
    left, right = groups(p.records), groups(q.records)
    if sum(len(values) * len(right.get(key, [])) for key, values in left.items()) > 2000:
        q = reduced_by_key(q, rng, other)
        right = groups(q.records)
    no_left = [None] if kind.startswith(("right", "full")) else []
    no_right = [None] if kind.startswith(("left", "full")) else []
    rows = [
        (key, digest(pair))
        for key in left | right
        for pair in product(left.get(key, no_left), right.get(key, no_right))
    ]
    return p.unordered(getattr(p.rdd, kind)(q.rdd, placement(rng)).map_values(digest), rows)


@transformation
def edited_in_place(p, rng, other):
    def bump(box):
        box["values"].append(1)
        return box

    boxes = p.rdd.map_values(lambda v: {"values": [v]})
    for _ in range(2):
        boxes = boxes.map_values(bump, **step_options(rng))
    return p.each(boxes.map_values(lambda box: sum(box["values"])), lambda k, v: [(k, v + 2)])


@transformation
def joined_and_edited(p, rng, other):
    def pour(both):
        left, right = both
        left += right
        right.clear()
        return sum(left)

    extras = [(key, [n]) for key in KEYS for n in range(rng.randint(1, 2))]
    rows = p.rdd.map_values(lambda v: [v]).join(p.ctx.parallelize(extras), placement(rng))
    expected = [(k, v + n) for k, v in p.records for key, (n,) in extras if rank(key) == rank(k)]
    return p.unordered(rows.map_values(pour, **step_options(rng)), expected)


@transformation
def grouped_lazily(p, rng, other):
    runs = p.rdd.map_partitions(lambda records: groupby(records, lambda r: r[1] % 2))
    return p.then(runs.flat_map(lambda run: list(run[1])), p.parts)


def unsteady(p, rng):
    """The same records, in another order each time that it runs."""

    def shuffled(records):
        return sorted(records, key=lambda _: random.random())

    async def dawdle(record):
        for _ in range(os.urandom(1)[0] % 4):
            await asyncio.sleep(0)
        return record

    rdd = p.rdd.map_partitions(shuffled) if rng.random() < 0.5 else p.rdd.map(dawdle, ordered=False)
    return p.unordered(rdd, p.records)


@transformation
def split_after_an_unsteady_step(p, rng, other):
    parts = unsteady(p, rng).rdd.random_split([1, 2], rng.randrange(100))
    return p.unordered(reduce(add, parts).coalesce(3), p.records)


@transformation
def numbered_after_an_unsteady_step(p, rng, other):
    by_index = unsteady(p, rng).rdd.zip_with_index().map(lambda row: row[::-1])
    return p.unordered(by_index.join(by_index).map(lambda row: row[1][row[0] % 2]), p.records)


@transformation
def sorted_at_random(p, rng, other):
    return p.unordered(p.rdd.sort_by(lambda _: random.random(), True, 3), p.records)


@transformation
def subtracted(p, rng, other):
    q = other()
    unwanted = set(q.records)
    return p.unordered(p.rdd.subtract(q.rdd), [r for r in p.records if r not in unwanted])


@transformation
def subtracted_by_key(p, rng, other):
    q = filtered(other(), rng, other)
    unwanted = groups(q.records)
    rdd = p.rdd.subtract_by_key(q.rdd, placement(rng))
    return p.unordered(rdd, [r for r in p.records if r[0] not in unwanted])


@transformation
def intersected(p, rng, other):
    q = other()
    return p.unordered(p.rdd.intersection(q.rdd), set(p.records) & set(q.records))


@transformation
def sorted_by_key(p, rng, other):
    ascending = rng.random() < 0.5
    records = sorted(p.records, key=lambda r: rank(r[0]), reverse=not ascending)
    return p.then(p.rdd.sort_by_key(ascending, rng.choice([None, 1, 4]), rank), [records], ORDER)


@transformation
def sorted_by(p, rng, other):
    ascending = rng.random() < 0.5
    key = rng.choice([whole_rank, lambda r: r[1] % 4]) if p.knows >= ORDER else whole_rank
    rdd = p.rdd.sort_by(key, ascending, rng.choice([None, 1, 4]))
    return replace(p, rdd=rdd, parts=[sorted(p.records, key=key, reverse=not ascending)], knows=ORDER)


@transformation
def sorted_within_partitions(p, rng, other):
    p, count, ascending = settled(p, ORDER), rng.randint(1, 3), rng.random() < 0.5
    rdd = p.rdd.repartition_and_sort_within_partitions(count, rank, ascending, rank)
    records = sorted(p.records, key=lambda r: rank(r[0]), reverse=not ascending)
    return replace(p, rdd=rdd, parts=placed(records, count), knows=LAYOUT)


def _source(ctx, rng, size):
    count, length = rng.randint(1, 4), rng.randint(0, size)
    kind = rng.choice(["parallelize"] * 5 + ["range", "range", "from_generators", "empty_rdd"])
    step, spread = rng.randint(1, 12), rng.randint(1, len(KEYS))

    def record(n):
        return KEYS[-(n * n * step // 3 % spread)], n * step % 23

    def generator(part):
        async def records():
            for item in part:
                yield item

        return records

    parts = cut([record(n) for n in range(length)], count)
    if kind == "parallelize":
        rdd = ctx.parallelize(chain.from_iterable(parts), count)
    elif kind == "range":
        rdd = ctx.range(length, num_slices=count).map(record)
    elif kind == "from_generators":
        rdd = ctx.from_generators(map(generator, parts), replayable=True)
    else:
        rdd, parts = ctx.union([ctx.empty_rdd()]), []
    return Pipeline(rdd, parts, LAYOUT, (f"{kind}({length}, {count})",), ctx)


def random_pipeline(ctx, rng, *, steps=6, size=40, transformations=TRANSFORMATIONS):
    """Up to `steps` transformations over sources of up to `size` records. Branches may share ancestors."""
    made = [_source(ctx, rng, size)]

    def other():
        return rng.choice(made) if rng.random() < 0.5 else _source(ctx, rng, size)

    for _ in range(rng.randint(1, steps)):
        transform = rng.choice(transformations)
        p = transform(made[-1], rng, other)
        if len(p.parts) > _MOST_PARTITIONS:
            p = coalesced(p, rng, other)
        made.append(replace(p, steps=(*p.steps, transform.__name__)))
    return made[-1]


def _same(p, found, expected):
    return found == expected if p.knows >= ORDER else Counter(found) == Counter(expected)


async def check_records(p):
    """Collects the pipeline, and compares as much as the model knows."""
    parts = await p.rdd.glom().collect()
    assert _same(p, list(chain.from_iterable(parts)), p.records), f"{p}: {parts} != {p.parts}"
    assert p.knows < LAYOUT or parts == p.parts, f"{p}: {parts} != {p.parts}"


async def check_action(p, rng):
    """Runs one family of actions, chosen at random, on the pipeline."""
    chosen = rng.choice(ACTIONS)
    assert await chosen(p, rng), f"{p} -> {chosen.__name__}"


@action
async def collected(p, rng):
    return _same(p, await p.rdd.collect(), p.records) and _same(p, [r async for r in p.rdd], p.records)


@action
async def counted(p, rng):
    return (await p.rdd.count(), await p.rdd.is_empty()) == (len(p.records), not p.records)


@action
async def taken(p, rng):
    p, count = settled(p, ORDER), rng.randint(0, 12)
    if p.records and await p.rdd.first() != p.records[0]:
        return False
    return await p.rdd.take(count) == p.records[:count]


@action
async def ranked(p, rng):
    count, ordered = rng.randint(0, 5), sorted(p.records, key=whole_rank)
    found = await p.rdd.take_ordered(count, whole_rank), await p.rdd.top(count, whole_rank)
    return found == (ordered[:count], ordered[::-1][:count])


@action
async def drawn(p, rng):
    count = rng.randint(0, 8)
    sample = await p.rdd.take_sample(False, count, 1)
    return len(sample) == min(count, len(p.records)) and not Counter(sample) - Counter(p.records)


@action
async def reduced(p, rng):
    if not p.records:
        return await p.rdd.values().sum() == 0
    lists = p.rdd.map(lambda record: [record])
    found = await (lists.reduce(add) if rng.random() < 0.5 else lists.tree_reduce(add, 3))
    return _same(p, found, p.records) and await p.rdd.values().sum() == sum(v for _, v in p.records)


@action
async def folded(p, rng):
    aggregate = rng.choice([p.rdd.aggregate, p.rdd.tree_aggregate])
    found = await aggregate([], lambda seen, record: seen.append(record) or seen, list.__iadd__)
    return _same(p, found, p.records) and await p.rdd.values().fold(0, add) == sum(v for _, v in p.records)


@action
async def extremes(p, rng):
    if not p.records:
        return await p.rdd.is_empty()
    found = await p.rdd.min(whole_rank), await p.rdd.values().max()
    return found == (min(p.records, key=whole_rank), max(v for _, v in p.records))


@action
async def summarised(p, rng):
    stats, values = await p.rdd.values().stats(), [v for _, v in p.records]
    if not values:
        return stats.count == 0
    expected = len(values), sum(values), statistics.fmean(values), statistics.pvariance(values)
    found = stats.count, stats.sum, stats.mean, stats.variance
    return all(math.isclose(a, b, abs_tol=1e-9) for a, b in zip(found, expected, strict=True))


@action
async def binned(p, rng):
    values = [v for _, v in p.records]
    counts = [sum(0 <= v < 5 for v in values), sum(5 <= v <= 20 for v in values)]
    return await p.rdd.values().histogram([0, 5, 20]) == ([0, 5, 20], counts)


@action
async def tallied(p, rng):
    found = await p.rdd.count_by_key(), await p.rdd.count_by_value()
    return found == (Counter(key for key, _ in p.records), Counter(p.records))


@action
async def estimated(p, rng):
    exact = len({value for _, value in p.records})
    return math.isclose(await p.rdd.values().count_approx_distinct(0.01), exact, rel_tol=0.05, abs_tol=1)


@action
async def made_into_dicts(p, rng):
    p = settled(p, ORDER)
    sums = {key: sum(values) for key, values in groups(p.records).items()}
    return (await p.rdd.collect_as_map(), await p.rdd.reduce_by_key_locally(add)) == (dict(p.records), sums)


@action
async def looked_up(p, rng):
    key = rng.choice(KEYS)
    return _same(p, await p.rdd.lookup(key), groups(p.records).get(key, []))
