"""One pipeline, written once, gives the same answer here and on real PySpark."""

import dataclasses
import inspect
import math
import sys
from collections import Counter
from operator import add, itemgetter

import pytest
from probes import until

import aiordd

pytestmark = pytest.mark.heavy

WORDS = "the quick brown fox jumps over the lazy dog and the cat".split()  # noqa: SIM905
NUMBERS = [5, -3, 8, 8, 0, 13, 2, 21, 1, 34, -3, 55]
LEFT = [("a", 1), ("b", 2), ("a", 3), ("c", 4), (None, 5), (("t", 1), 6)]
RIGHT = [("a", "x"), ("d", "y"), ("a", "z"), (None, "n"), (("t", 1), None), ("c", "w")]


def spelling(name):
    return name.replace("_", "").lower()


class SnakeCase:
    """A PySpark object under aiordd's names."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        [theirs] = [n for n in dir(type(self.target)) if n[0] != "_" and spelling(n) == spelling(name)]
        return lambda *arguments: wrapped(getattr(self.target, theirs)(*map(unwrapped, arguments)))

    def __add__(self, other):
        return wrapped(self.target + other.target)


def wrapped(value):
    from pyspark import RDD

    if isinstance(value, list):
        return list(map(wrapped, value))
    return SnakeCase(value) if isinstance(value, RDD) else value


def unwrapped(value):
    if isinstance(value, list):
        return list(map(unwrapped, value))
    return value.target if isinstance(value, SnakeCase) else value


class Data:
    # Sizes divide evenly, since the two cut an uneven collection at different places.
    def __init__(self, ctx):
        self.ctx = ctx
        self.words, self.numbers = ctx.parallelize(WORDS, 2), ctx.parallelize(NUMBERS, 3)
        self.left, self.right = ctx.parallelize(LEFT, 2), ctx.parallelize(RIGHT, 2)
        self.by_length = self.words.key_by(len)


# Their order and partitions are defined.
LAID_OUT = {
    "parallelize": lambda d: d.numbers,
    "range": lambda d: d.ctx.range(20, 0, -3, 3),
    "empty_rdd": lambda d: d.ctx.empty_rdd(),
    "union": lambda d: d.ctx.union([d.words.union(d.numbers), d.left + d.left]),
    "map": lambda d: d.numbers.map(lambda n: (n, [n / 2])),
    "filter": lambda d: d.numbers.filter(lambda n: n % 2),
    "flat_map": lambda d: d.words.flat_map(lambda word: word[3:]),
    "map_values": lambda d: d.left.map_values(str),
    "flat_map_values": lambda d: d.left.flat_map_values(range),
    "map_partitions": lambda d: d.numbers.map_partitions(sorted),
    "map_partitions_with_index": lambda d: d.words.map_partitions_with_index(lambda i, ws: [(i, max(ws))]),
    "glom": lambda d: d.numbers.glom(),
    "key_by": lambda d: d.by_length,
    "keys": lambda d: d.left.keys(),
    "values": lambda d: d.right.values(),
    "zip": lambda d: d.left.zip(d.right),
    "zip_with_index": lambda d: d.numbers.filter(lambda n: n > 2).zip_with_index(),
    "zip_with_unique_id": lambda d: d.numbers.filter(lambda n: n > 2).zip_with_unique_id(),
    "coalesce": lambda d: d.ctx.range(0, 10, 1, 5).coalesce(2),
    "pipe": lambda d: d.left.pipe("tr a-z A-Z"),
    "cache": lambda d: d.words.map(str.title).cache(),
    "persist": lambda d: d.words.map(len).persist(),
    "unpersist": lambda d: d.words.map(len).cache().unpersist(),
    "set_name": lambda d: d.words.set_name("words"),
    "sample": lambda d: d.numbers.sample(False, 1.0, 3) + d.numbers.sample(True, 0.0, 3),
    "sample_by_key": lambda d: d.by_length.sample_by_key(False, {3: 0.0, 4: 1.0, 5: 1.0}, 3),
    "random_split": lambda d: d.numbers.random_split([0, 2], 3)[1],
    "partition_by": lambda d: d.by_length.partition_by(2, lambda length: -length),
    "repartition_and_sort_within_partitions": lambda d: d.by_length.repartition_and_sort_within_partitions(
        2, lambda length: length, False, lambda length: length % 5
    ),
}
# Their order is defined.
ORDERED = {
    "sort_by": lambda d: d.words.sort_by(lambda word: word[::-1], False, 3),
    "sort_by_key": lambda d: d.by_length.sort_by_key(True, 2, lambda length: -length),
    "sort_by_key, descending": lambda d: d.by_length.sort_by_key(False),
}
UNORDERED = {
    "cartesian": lambda d: d.left.cartesian(d.right),
    "repartition": lambda d: d.numbers.repartition(4),
    "distinct": lambda d: d.numbers.distinct(),
    "group_by": lambda d: d.numbers.group_by(lambda n: n % 3).map_values(list),
    "group_by_key": lambda d: d.by_length.group_by_key().map_values(lambda ws: (len(ws), list(ws))),
    "reduce_by_key": lambda d: d.by_length.reduce_by_key(add, 3),
    "fold_by_key": lambda d: d.by_length.fold_by_key(">", add),
    "aggregate_by_key": lambda d: d.left.aggregate_by_key([0], lambda seen, n: [*seen, n], add),
    "combine_by_key": lambda d: d.by_length.combine_by_key(str.upper, add, lambda a, b: f"{a}|{b}"),
    "cogroup": lambda d: d.left.cogroup(d.right).map_values(lambda sides: tuple(map(list, sides))),
    "group_with": lambda d: d.left.group_with(d.right, d.left).map_values(lambda s: tuple(map(list, s))),
    "join": lambda d: d.left.join(d.right),
    "left_outer_join": lambda d: d.left.left_outer_join(d.right, 3),
    "right_outer_join": lambda d: d.left.right_outer_join(d.right),
    "full_outer_join": lambda d: d.left.full_outer_join(d.right),
    "subtract": lambda d: d.numbers.subtract(d.ctx.range(0, 6, 1, 1)),
    "subtract_by_key": lambda d: d.right.subtract_by_key(d.left.filter(lambda pair: pair[1] > 3)),
    "intersection": lambda d: d.numbers.intersection(d.ctx.range(-5, 10, 1, 1)),
}
ANSWERS = {
    "collect": lambda d: d.right.collect(),
    "count": lambda d: d.words.count(),
    "first": lambda d: d.numbers.filter(lambda n: n > 30).first(),
    "take": lambda d: d.numbers.take(5),
    "is_empty": lambda d: d.numbers.filter(lambda n: n > 99).is_empty(),
    "top": lambda d: d.words.top(4, len),
    "take_ordered": lambda d: d.words.take_ordered(4, len),
    "take_sample": lambda d: d.ctx.parallelize(["a"], 1).take_sample(True, 3, 1),
    "reduce": lambda d: d.words.reduce(add),
    "tree_reduce": lambda d: d.ctx.range(0, 100, 1, 6).tree_reduce(add, 3),
    "fold": lambda d: d.words.fold(">", add),
    "aggregate": lambda d: d.numbers.aggregate([], lambda seen, n: [*seen, n], lambda a, b: [*a, b]),
    "tree_aggregate": lambda d: d.words.tree_aggregate(0, lambda n, word: n + len(word), add),
    "sum": lambda d: d.numbers.sum(),
    "min": lambda d: d.words.min(len),
    "max": lambda d: d.words.max(len),
    "histogram": lambda d: d.numbers.histogram(4),
    "histogram, whole steps": lambda d: d.numbers.histogram(2),
    "histogram, edges": lambda d: d.numbers.histogram([0, 1, 8, 34]),
    "histogram, text": lambda d: d.words.histogram(["a", "fox", "the"]),
    "count_by_key": lambda d: d.left.count_by_key(),
    "count_by_value": lambda d: d.words.count_by_value(),
    "collect_as_map": lambda d: d.right.collect_as_map(),
    "reduce_by_key_locally": lambda d: d.by_length.reduce_by_key_locally(add),
    "lookup": lambda d: d.by_length.partition_by(3, abs).lookup(5),
    "get_num_partitions": lambda d: d.left.cartesian(d.numbers).get_num_partitions(),
    "run_job": lambda d: d.ctx.run_job(d.numbers, lambda numbers: [sum(numbers)], [2, 0]),
}
STATISTICS = ["mean", "variance", "stdev", "sample_variance", "sample_stdev"]
EFFECTS = {
    "foreach": lambda total, factor: lambda n: total.add(n * factor.value),
    "foreach_partition": lambda total, factor: lambda numbers: total.add(max(numbers) * factor.value),
}


@pytest.fixture
def both(pctx, spark):
    async def answers(pipeline):
        return await pipeline(Data(pctx)), pipeline(Data(SnakeCase(spark)))

    return answers


@pytest.mark.parametrize("name", LAID_OUT)
async def test_partitions(both, name):
    ours, theirs = await both(lambda d: LAID_OUT[name](d).glom().collect())
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", ORDERED)
async def test_order(both, name):
    ours, theirs = await both(lambda d: ORDERED[name](d).collect())
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", UNORDERED)
async def test_records(both, name):
    ours, theirs = await both(lambda d: UNORDERED[name](d).collect())
    assert ours
    assert Counter(map(repr, ours)) == Counter(map(repr, theirs))


@pytest.mark.parametrize("name", ANSWERS)
async def test_answers(both, name):
    ours, theirs = await both(ANSWERS[name])
    assert ours == theirs


@pytest.mark.parametrize("name", STATISTICS)
async def test_statistics(both, name):
    ours, theirs = await both(lambda d: getattr(d.numbers, name)())
    assert ours == pytest.approx(theirs)


async def test_stats(both):
    ours, theirs = await both(lambda d: d.numbers.stats())
    for name in {field.name for field in dataclasses.fields(ours)} - {"squares"}:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name)())


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda numbers: numbers.count_approx_distinct(0.02),
        lambda numbers: numbers.sample(False, 0.3, 1).count(),
        lambda numbers: numbers.sample(True, 1.5, 1).count(),
        lambda numbers: numbers.random_split([1, 3], 1)[1].count(),
    ],
)
async def test_estimates(both, pipeline):
    ours, theirs = await both(lambda d: pipeline(d.ctx.range(0, 20_000, 1, 2)))
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize("name", EFFECTS)
async def test_accumulators_and_broadcasts(both, name):
    totals = []

    def run(d):
        totals.append(d.ctx.accumulator(100))
        return getattr(d.numbers, name)(EFFECTS[name](totals[-1], d.ctx.broadcast(3)))

    await both(run)
    assert totals[0].value == totals[1].value != 100


async def test_a_word_count_with_a_join(both):
    def pipeline(d):
        counts = d.words.flat_map(list).map(lambda letter: (letter, 1)).reduce_by_key(add)
        initials = d.words.distinct().key_by(itemgetter(0))
        return counts.join(initials).values().sort_by(lambda row: (-row[0], row[1])).take(6)

    ours, theirs = await both(pipeline)
    assert ours == theirs


async def test_the_documented_differences_on_nothing(both):
    ours, theirs = await both(lambda d: d.ctx.parallelize([], 1).mean())
    assert (math.isnan(ours), theirs) == (True, 0)


def shared_methods():
    import pyspark

    for ours, theirs in [(aiordd.RDD, pyspark.RDD), (aiordd.Context, pyspark.SparkContext)]:
        methods = {spelling(name): getattr(theirs, name) for name in dir(theirs) if name[0] != "_"}
        for name, method in inspect.getmembers(ours, inspect.isfunction):
            if name[0] != "_" and spelling(name) in methods:
                yield name, method, methods[spelling(name)]


async def test_only_aiordd_computes_ahead_of_an_iterator(pctx, spark, tmp_path):
    def marking(engine):
        return lambda n: (tmp_path / f"{engine} {n}").touch()

    theirs = spark.parallelize(range(8), 8).map(marking("spark")).toLocalIterator()
    next(theirs)
    async with pctx.range(8, num_slices=8).map(marking("aiordd")).stream() as ours:
        await anext(ours)
        await until((tmp_path / "aiordd 1").exists)
    assert {path.name for path in tmp_path.glob("spark *")} == {"spark 0"}
    assert len(list(theirs)) == 7


async def test_a_zip_of_unequal_partitions_fails_later_than_in_pyspark(pctx, spark):
    with pytest.raises(ValueError, match="same number of partitions"):
        spark.parallelize(range(6), 2).zip(spark.parallelize(range(6), 3))
    ours = pctx.range(6, num_slices=2).zip(pctx.range(6, num_slices=3))
    with pytest.raises(ValueError, match="same number of partitions"):
        await ours.count()


async def test_only_pyspark_refuses_a_huge_sample(pctx, spark):
    with pytest.raises(ValueError, match="Sample size"):
        spark.parallelize(range(3)).takeSample(False, sys.maxsize)
    assert sorted(await pctx.range(3).take_sample(False, sys.maxsize)) == [0, 1, 2]


def test_every_shared_operation_is_compared():
    above = {*LAID_OUT, *ORDERED, *UNORDERED, *ANSWERS, *STATISTICS, *EFFECTS}
    above |= {"stats", "count_approx_distinct", "accumulator", "broadcast"}
    # Files are compared in tests/files. The other two differ on purpose.
    names = {name for name, _, _ in shared_methods() if "file" not in name and name != "binary_records"}
    assert names - above == {"checkpoint", "to_debug_string"}


def test_arguments_keep_their_names_and_order():
    def positional(method):
        parameters = inspect.signature(method).parameters.values()
        return [spelling(p.name) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    differing = {name for name, ours, theirs in shared_methods() if positional(ours) != positional(theirs)}
    on_files = {name for name in differing if "file" in name or name == "binary_records"}
    assert differing - on_files == {"accumulator", "checkpoint", "persist", "run_job", "unpersist"}


def test_the_manual_names_every_omission(request):
    import pyspark

    page = (request.config.rootpath / "docs" / "pyspark.md").read_text()
    shared = {spelling(name) for name, _, _ in shared_methods()} | {"defaultparallelism"}
    names = [name for kind in (pyspark.RDD, pyspark.SparkContext) for name in dir(kind) if name[0].islower()]
    assert [name for name in names if spelling(name) not in shared and f"`{name}" not in page] == []
