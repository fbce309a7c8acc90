"""Arrays that do not fit in `memory` spill, and give the records that the Python loop gives, in its order."""

import operator
import random

import pyarrow as pa
import pytest

import aiordd

ROWS = 30_000
KEYS = {
    "number": lambda n: n,
    "float": lambda n: n / 4 or -0.0,
    "text or none": lambda n: f"k{n}" if n % 5000 else None,
    "few": lambda n: n % 9,
    "hot": lambda n: n * (n % 3 == 0),
}
# Values that Arrow cannot hold with the others, or add as Python does, come only after much has spilled.
LAST_VALUES = {"alike": 1, "float": 0.5, "large": 2**62, "row": {1}}
JOBS = {
    "sort": lambda a, b: a.filter(lambda pair: pair[0] is not None).sort_by_key(True, 1),
    "descending": lambda a, b: a.filter(lambda pair: pair[0] is not None).sort_by_key(False, 1),
    "group": lambda a, b: a.group_by_key(1).map_values(list),
    "cogroup": lambda a, b: a.cogroup(b, num_partitions=1).map_values(lambda both: list(map(list, both))),
    "sum": lambda a, b: (
        a.map_values(lambda v: v if v != {1} else 1).partition_by(1).reduce_by_key(operator.add)
    ),
    "last": lambda a, b: a.reduce_by_key(lambda x, y: y, 1),
    "join": lambda a, b: b.join(a, 1),
    "left": lambda a, b: b.left_outer_join(a, 1),
    "right": lambda a, b: a.right_outer_join(b, 1),
    "full": lambda a, b: b.full_outer_join(a, 1),
}


@pytest.fixture(scope="module")
async def contexts():
    options = {"workers": 1, "executor": "inline", "progress": False}
    async with (
        aiordd.Context(memory="2MB", **options) as small,
        aiordd.Context(optimize=False, **options) as plain,
    ):
        yield small, plain


def pairs(ctx, keys, last):
    rows = ctx.from_arrow(pa.table({"k": keys, "v": range(len(keys))}), 8).map(
        lambda row: (row["k"], row["v"])
    )
    return rows + ctx.parallelize([(keys[0], last)], 1)


@pytest.mark.parametrize("name", JOBS)
async def test_a_spill_changes_nothing(contexts, name):
    rng, spills = random.Random(name), 0
    for key, last in zip(KEYS.values(), [1, *rng.sample(list(LAST_VALUES.values()), 4)], strict=True):
        left = [key(rng.randrange(20_000)) for _ in range(ROWS)]
        right = [
            key(rng.randrange(30_000)) for _ in range(3 if len(set(left)) < 9000 else rng.choice([20, 9000]))
        ]
        found = [await JOBS[name](pairs(ctx, left, last), pairs(ctx, right, 1)).collect() for ctx in contexts]
        assert list(map(repr, found[0])) == list(map(repr, found[1]))
        spills += bool(contexts[0].jobs[-1].metrics.bytes_spilled)
    assert spills


@pytest.mark.parametrize("name", ["sort", "group", "sum", "join", "full"])
async def test_spilled_arrays_stay_arrays(contexts, name, monkeypatch):
    def refuse(*_):
        raise AssertionError("the pairs became Python objects")

    monkeypatch.setattr("aiordd.shuffle.columns.gathering.as_pairs", refuse)
    keys = pa.table({"k": range(ROWS)})
    a = contexts[0].from_arrow(keys, 8).map(lambda row: (row["k"], 1))
    job = JOBS[name](a, a) if name != "sum" else a.reduce_by_key(operator.add, 1)
    assert await job.count() == ROWS
    assert contexts[0].jobs[-1].metrics.bytes_spilled


async def test_buckets_whose_results_differ_in_type(contexts):
    tags = pa.array([[n] if n % 500 else None for n in range(ROWS)], pa.list_(pa.int32()))
    rows = contexts[0].from_arrow(pa.table({"k": range(ROWS), "tags": tags}), 1)
    firsts = rows.map(lambda row: (row["k"], row["tags"])).partition_by(1).reduce_by_key(lambda a, b: a)
    assert await firsts.values().collect() == tags.to_pylist()
