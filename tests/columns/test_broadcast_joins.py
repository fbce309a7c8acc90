"""A join whose rows are only counted or totalled does not shuffle a large side for a small one."""

import asyncio
import functools
import operator
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

import aiordd
from aiordd.core.errors import OrderMattersError
from aiordd.driver.dag_scheduler import DAGScheduler

COUNT = 200_000
NAMES = [(n, f"name{n % 7}") for n in range(0, 1000, 2)] + [(2.0, "again"), (None, "none")]


def joined(ctx, how="join"):
    return getattr(ctx.range(COUNT, num_slices=5).map(lambda n: (n % 1000, n)), how)(
        ctx.parallelize(NAMES), 3
    )


def by_name(rows):
    return rows.map(lambda row: (row[1][1], row[1][0] or 0)).reduce_by_key(operator.add)


def expected(how="join"):
    totals = Counter({"none": 0} if how == "full_outer_join" else {})
    for key in range(1000):
        for name in [name for own, name in NAMES if own == key] or [None] * (how != "join"):
            totals[name] += sum(range(key, COUNT, 1000))
    return dict(totals)


def records_written(ctx):
    return sum(stage.metrics.records_written for stage in max(ctx.jobs, key=lambda job: job.id).stages)


@pytest.mark.parametrize("how", ["join", "left_outer_join", "full_outer_join"])
async def test_totals(pctx, how):
    assert await by_name(joined(pctx, how)).collect_as_map() == expected(how)
    assert (records_written(pctx) > COUNT) == (how == "full_outer_join")


async def test_two_joins_in_a_row_and_a_count(pctx):
    twice = joined(pctx).map(lambda row: (row[1][1], 1)).join(pctx.parallelize([("again", 0)]))
    assert await twice.count() == COUNT // 1000
    assert records_written(pctx) < 1000


async def test_what_can_see_the_placement_gets_the_shuffle(pctx):
    rows = joined(pctx)
    assert "reads the small side whole" in await by_name(rows).explain()
    assert "reads the small side whole" not in await rows.values().group_by_key().explain()
    assert "reads the small side whole" not in await rows.values().reduce_by_key(lambda a, b: b).explain()
    assert len(await joined(pctx).take_sample(False, 2)) == 2
    assert await rows.count() == COUNT // 1000 * 501
    keys = await rows.map_partitions(lambda some: {key for key, _ in some}).collect()
    assert sorted(keys) == list(range(0, 1000, 2))


def late_text(row):
    """Only the last partition shows that the order matters."""
    return (row[0] % 3, row[1][0]) if row[1][0] < COUNT - 5000 else (3, str(row[1][0]))


@pytest.mark.parametrize(
    "pair",
    [
        lambda row: (row[1][1], 1 / (row[1][0] + 1)),
        lambda row: (row[1][0] % 997, [row[1][0]]),
        lambda row: (row[1][0] % 997, str(row[1][0])),
        lambda row: (1.0 if row[1][0] % 1000 == 2 else 1, 1),
        late_text,
    ],
)
async def test_values_whose_order_matters_are_added_as_collect_shows_them(pctx, pair):
    def totals(pairs):
        table = {}
        for key, value in pairs:
            table[key] = table[key] + value if key in table else value
        return sorted(table.items())

    pairs = joined(pctx).map(pair)
    by_key = pairs.reduce_by_key(operator.add, 2)
    # Two jobs share the stage that starts over.
    found = await asyncio.gather(by_key.collect(), by_key.collect())
    found.append((await joined(pctx).map(pair).reduce_by_key_locally(operator.add)).items())
    wanted = totals(total for part in await pairs.glom().collect() for total in totals(part))
    assert [repr(sorted(each)) for each in found] == [repr(wanted)] * 3


async def test_a_stage_that_starts_over_shows_and_counts_what_it_did(pctx):
    seen = pctx.accumulator(0)
    large = pctx.range(COUNT, num_slices=5).map(lambda n: (seen.add(1), (n % 1000, n))[1])
    numbers = large.join(pctx.parallelize(NAMES), 3).map(lambda row: [row[1][0]])
    whole = await numbers.filter(lambda it: it[0] % 101 == 0).reduce(operator.add)
    job = max(pctx.jobs, key=lambda job: job.id)
    assert not any(step.note for stage in job.stages for step in stage.steps)
    assert {stage.state for stage in job.stages} <= {"succeeded", "skipped"}
    assert seen.value == COUNT
    assert whole == functools.reduce(operator.add, [it for it in await numbers.collect() if it[0] % 101 == 0])


def two_tables(ctx, first, second):
    """Joined to a small one, with each in a task of its own."""
    tables = (
        pa.table({"k": [n % 11 for n in range(COUNT)], "v": [value] * COUNT}) for value in (first, second)
    )
    large = ctx.union([ctx.from_arrow(table, 1) for table in tables]).map(lambda row: (row["k"], row["v"]))
    return large.join(ctx.parallelize([(n, "x") for n in range(11)], 1), 2).map(
        lambda row: (row[1][1], row[1][0])
    )


async def test_cancelling_as_a_stage_starts_over_leaves_no_mixture(monkeypatch):
    report = DAGScheduler._report_failure

    def cancel_first(self, attempt, context, error):
        """As if the caller's cancellation had come one turn of the loop before the task's report."""
        if not job.done() and isinstance(error, OrderMattersError):
            self._state.end_job(attempt.job)
            job.cancel()
        report(self, attempt, context, error)

    async with aiordd.Context(workers=1, executor="inline", progress=False) as ctx:
        totals = two_tables(ctx, 1, 1000.0).reduce_by_key(operator.add, 2)
        with monkeypatch.context() as patch:
            patch.setattr(DAGScheduler, "_report_failure", cancel_first)
            await asyncio.wait([job := asyncio.ensure_future(totals.collect())])
        assert job.cancelled()
        assert await totals.collect() == [("x", COUNT * 1001)]


async def test_true_and_one_in_different_tasks_are_met_in_order(pctx):
    for values in ((True, 1), (1, True)):
        rows = two_tables(pctx, *values).values()
        largest = await rows.reduce(max)
        assert records_written(pctx) > COUNT
        assert largest is await rows.first()


async def test_what_can_see_the_partitions_gets_the_shuffle(pctx, plain_ctx):
    async def largest_partition(ctx):
        return await joined(ctx).keys().aggregate(0, operator.add, max)

    assert await largest_partition(pctx) == await largest_partition(plain_ctx)
    seen = pctx.accumulator(0)
    assert "small side" not in await by_name(joined(pctx).filter(lambda _: not seen.add(1))).explain()
    largest = joined(pctx).map(lambda row: (row[0], 1)).aggregate_by_key(0, operator.add, max)
    assert "small side" not in await largest.explain()


async def test_a_lost_block_is_made_again_in_the_same_way(tmp_path):
    async with aiordd.Context(workers=2, scratch_dir=tmp_path, progress=False) as ctx:
        rows = joined(ctx)
        totals = by_name(rows)
        assert await totals.collect_as_map() == expected()
        blocks = [
            path for path in Path(tmp_path).rglob("*") if path.is_file() and 0 < path.stat().st_size < 900
        ]
        await rows.cache().count()
        for block in sorted(blocks)[::2]:
            shutil.move(block, block.with_suffix(".gone"))
        assert await totals.collect_as_map() == expected()
        assert records_written(ctx) > 0
