"""Shuffles and actions give the same records on columns as with `optimize=False`."""

import math
import operator
import random
from datetime import date

import pyarrow as pa
import pytest

import aiordd

KEYS = {
    "int": [0, 1, -1, 3, 2**63 - 1, -(2**63)],
    "text": ["", "a", "B", "é", "😀", "\uffff", "a\0"],
    "text or none": ["a", "", None],
    "float": [0.0, -0.0, 3.0, 1.5, math.inf],
    "nan": [1.0, math.nan, -math.nan],
    "bool": [True, False],
    "date": [date.min, date(2027, 1, 4)],
    "many": range(300),
}
VALUES = {
    "small": range(-9, 9),
    "edge": [2**62, -1, 2**63 - 1],
    "float": [0.1, 0.2, -0.0, 0.0, 1e16, -3.3],
    "zeros": [0.0, -0.0],
    "nan": [1.0, math.nan, 2.0],
    "text": ["b", "a", "é"],
    "bool": [True, False],
    "none": [1, None],
}


def add_both(a, b):
    total, count = a
    return total + b[0], b[1] + count


def with_one(rdd):
    return rdd.map_values(lambda value: (value, 1))


JOBS = {
    "sum": lambda a, b: a.reduce_by_key(operator.add),
    "min": lambda a, b: a.reduce_by_key(min),
    "max": lambda a, b: a.reduce_by_key(lambda x, y: max(y, x)),
    "larger": lambda a, b: a.reduce_by_key(lambda x, y: x if x > y else y),
    "not larger": lambda a, b: a.reduce_by_key(lambda x, y: x if y >= x else y),
    "last": lambda a, b: a.reduce_by_key(lambda x, y: y),
    "difference": lambda a, b: a.reduce_by_key(lambda x, y: x - y),
    "tuples": lambda a, b: with_one(a).reduce_by_key(add_both),
    "crossed": lambda a, b: with_one(a).reduce_by_key(lambda x, y: (x[0] + y[1], x[1] + y[0])),
    "shorter": lambda a, b: with_one(a).reduce_by_key(lambda x, y: (x[0] + y[0],)),
    "by member": lambda a, b: a.map(lambda p: (p[1], p)).reduce_by_key(lambda x, y: x if x[0] < y[0] else y),
    "dicts": lambda a, b: a.map_values(lambda v: {"low": v, "n": 1}).reduce_by_key(
        lambda x, y: {"low": min(x["low"], y["low"]), "n": x["n"] + y["n"]}
    ),
    "mean": lambda a, b: a.aggregate_by_key((0, 0), lambda t, v: (t[0] + v, t[1] + 1), add_both),
    "from ten": lambda a, b: a.fold_by_key(10, operator.add),
    "from zero": lambda a, b: a.fold_by_key(0.0, max),
    "combine": lambda a, b: a.combine_by_key(lambda v: (v, 1), lambda t, v: (t[0] + v, t[1] + 1), add_both),
    "other start": lambda a, b: a.combine_by_key(lambda v: v + v, operator.add, operator.add),
    "in place": lambda a, b: a.partition_by(2).reduce_by_key(operator.add),
    "distinct": lambda a, b: a.distinct(),
    "group": lambda a, b: a.group_by_key(),
    "cogroup": lambda a, b: a.cogroup(b),
    "join": lambda a, b: a.join(b),
    "left": lambda a, b: a.left_outer_join(with_one(b)),
    "right": lambda a, b: a.right_outer_join(b),
    "full": lambda a, b: a.full_outer_join(b),
    "subtract": lambda a, b: a.subtract_by_key(b),
    "common": lambda a, b: a.intersection(b),
    "sort": lambda a, b: a.sort_by_key(),
    "descending": lambda a, b: a.sort_by(lambda p: (p[1], p[0]), ascending=False),
    "repartition": lambda a, b: a.repartition(3).glom(),
    "sample": lambda a, b: a.sample(False, 0.3, 1),
    "split": lambda a, b: a.random_split([1, 2], 5)[1],
    "index": lambda a, b: a.zip_with_index(),
    "unique id": lambda a, b: a.zip_with_unique_id(),
    "cached": lambda a, b: a.cache().join(b.cache()).map(lambda p: p[1]),
}
ACTIONS = {
    "total": lambda a: a.values().sum(),
    "reduce": lambda a: with_one(a).values().reduce(add_both),
    "aggregate": lambda a: a.aggregate((0.0, 0), lambda t, p: (t[0] + p[1], t[1] + 1), add_both),
    "top": lambda a: a.top(5, key=lambda p: p[1]),
    "least": lambda a: a.take_ordered(7),
    "max": lambda a: a.values().max(),
    "count": lambda a: a.filter(lambda p: p[1]).count(),
    "counts": lambda a: a.count_by_key(),
    "locally": lambda a: a.reduce_by_key_locally(operator.add),
    "map": lambda a: a.collect_as_map(),
}


def draw(rng, keys, values, count):
    """Parts that are tables or lists, since a key must meet itself in either form."""
    parts = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        own_keys = rng.choice(list(KEYS.values())) if rng.random() < 0.1 else keys
        own_values = rng.choice(list(VALUES.values())) if rng.random() < 0.1 else values
        columns = {"k": rng.choices(own_keys, k=count), "v": rng.choices(own_values, k=count)}
        parts.append((pa.table(columns), rng.random() < 0.2))
    return parts, rng.random() < 0.5


def pairs(ctx, parts, in_one):
    rdds = [
        ctx.parallelize(rows.to_pylist(), 1) if as_list else ctx.from_arrow(rows, 1)
        for rows, as_list in parts
    ]
    rdd = ctx.union(rdds).coalesce(1) if in_one else ctx.union(rdds)
    return rdd.map(lambda row: (row["k"], row["v"]))


async def outcome(awaitable):
    try:
        return repr(await awaitable)
    except (TypeError, ValueError, IndexError) as error:
        return "ValueError or TypeError" if "keys cannot be ordered" in str(error) else type(error).__name__


@pytest.fixture(scope="module")
async def contexts():
    """Both are in this process, so they hash alike, and even the order must agree."""
    options = {"workers": 2, "executor": "inline", "progress": False}
    async with aiordd.Context(**options) as fast, aiordd.Context(optimize=False, **options) as plain:
        yield fast, plain


@pytest.mark.parametrize("name", [*JOBS, *(f"action {name}" for name in ACTIONS)])
async def test_the_answer_is_that_of_the_python_loop(contexts, name, seeds=range(10)):
    for seed in seeds:
        rng = random.Random(f"{name} {seed}")
        keys, values = rng.choice(list(KEYS.values())), rng.choice(list(VALUES.values()))
        left, right = draw(rng, keys, values, 150), draw(rng, keys, values, rng.choice([3, 70]))
        found = []
        for ctx in contexts:
            a, b = pairs(ctx, *left), pairs(ctx, *right)
            found.append(await outcome(JOBS[name](a, b).collect() if name in JOBS else ACTIONS[name[7:]](a)))
        assert found[0] == found[1], seed


@pytest.mark.parametrize("low", [0, -50, 2**61 - 2**9, 2**63 - 2**10, -(2**63), 0.5])
async def test_a_number_has_one_partition_in_a_column_and_in_a_list(contexts, low):
    rng = random.Random(low)
    table = pa.table({"k": [low + rng.randrange(2**10) for _ in range(3000)], "v": range(3000)})
    bounds = [low + 100, low + 100, low + 700]
    for job in (
        lambda rdd: rdd.partition_by(7),
        lambda rdd: rdd.group_by_key(3),
        lambda rdd: rdd.partition_by(aiordd.RangePartitioner(5, bounds)),
        lambda rdd: rdd.partition_by(aiordd.RangePartitioner(4, bounds, ascending=False)),
        lambda rdd: rdd.partition_by(aiordd.RangePartitioner(4, list(map(float, bounds)))),
    ):
        found = [await job(pairs(ctx, [(table, False)], False)).glom().collect() for ctx in contexts]
        assert repr(found[0]) == repr(found[1])


@pytest.mark.parametrize("distinct", [1, 300, 10**6])
async def test_text_has_one_partition_however_often_it_repeats(contexts, distinct):
    rng = random.Random(distinct)
    table = pa.table({"k": [f"é{rng.randrange(distinct)}" for _ in range(6000)], "v": range(6000)})
    for job in (
        lambda rdd: rdd.partition_by(7),
        lambda rdd: rdd.map(lambda pair: ((pair[0], -(pair[1] % 2)), pair[1])).partition_by(7),
    ):
        found = [await job(pairs(ctx, [(table, False)], False)).glom().collect() for ctx in contexts]
        assert found[0] == found[1]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", "b"] * 100, pa.string_view()),
        pa.array([b"a", b"b"] * 100, pa.binary_view()),
        pa.UnionArray.from_sparse(
            pa.array([0, 1] * 100, "int8"), [pa.array(range(200)), pa.array(["a"] * 200)]
        ),
        pa.RunEndEncodedArray.from_arrays([150, 200], ["a", "b"]),
    ],
    ids=lambda column: str(column.type)[:7],
)
async def test_values_that_arrow_cannot_move(inline_ctx, column):
    rows = inline_ctx.range(1, num_slices=1).map_batches(lambda _: pa.table({"k": [1] * 200, "v": column}), 1)
    pairs = rows.map(lambda row: (row["k"], row["v"]))
    assert await pairs.group_by_key().collect() == [(1, column.to_pylist())]
    assert await pairs.top(1, key=lambda pair: pair[0]) == [(1, column[0].as_py())]
    assert await pairs.repartition(1).sample(False, 1).values().collect() == column.to_pylist()
    assert await rows.filter(lambda row: row["k"]).sample(False, 0.5, 1).count() < 200
    assert len(await rows.take_sample(False, 9)) == 9
    numbered = rows.zip_with_index().filter(lambda pair: pair[1] % 2)
    assert [row["v"] for row, _ in await numbered.collect()] == column.to_pylist()[1::2]
    assert await pairs.sample(False, 1).values().collect() == column.to_pylist()
