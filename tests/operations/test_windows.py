"""Which records a window has, and when a record is late."""

import asyncio
import math
import random
from collections import defaultdict
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from operator import add, itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

when = itemgetter(0)


def same(record):
    return record


def generator_of(records, rng=None):
    async def generate():
        for record in records:
            yield record
            if rng and rng.random() < 0.2:
                await asyncio.sleep(rng.choice([0, 0.002]))

    return generate


async def contents(stream):
    async with stream as windows:
        return [(window.start, window.end, await window.records.collect()) async for window in windows]


def spans_of(time, size, every):
    time, size, every = (Fraction(str(number)) for number in (time, size, every))
    starts = (n * every for n in range(math.floor((time - size) / every), math.floor(time / every) + 1))
    return [(float(start), float(start + size)) for start in starts if start <= time < start + size]


def random_windowing(rng):
    size = rng.choice([1, 2.5, 10, 0.7, 60])
    return size, rng.choice([size, size, round(size / 2, 2), round(size * 0.3, 2), size * 2])


def random_times(rng, size, disorder):
    time = rng.choice([0, -3 * size, 1_700_000_000])
    for _ in range(rng.choice([0, 1, 8, 40])):
        time += rng.choice([0, 0, 0.1, size / 2, size]) if rng.random() < 0.95 else 20 * size
        yield round(time - rng.uniform(0, disorder), 1)


def source_of(ctx, partitions, rng):
    if rng.random() < 0.3:
        return ctx.union([ctx.parallelize(records, 1) for records in partitions])
    live = ctx.from_generators([generator_of(records, rng) for records in partitions])
    return live.map(same) if rng.random() < 0.5 else live


@pytest.mark.parametrize("seed", range(20))
async def test_windows_match_a_dict(ctx, seed):
    rng = random.Random(seed)
    size, every = random_windowing(rng)
    disorder = rng.choice([0, size, 3 * size])
    partitions = [
        [(time, index, n) for n, time in enumerate(random_times(rng, size, disorder))]
        for index in range(rng.randint(1, 5))
    ]
    expected = defaultdict(list)
    for record in sorted(record for records in partitions for record in records):
        for span in spans_of(record[0], size, every):
            expected[span].append(record)
    lateness = disorder and disorder + 0.2
    found = await contents(
        source_of(ctx, partitions, rng).windows(size, every=every, time=when, lateness=lateness)
    )
    assert [(start, end, sorted(records)) for start, end, records in found] == [
        (*span, expected[span]) for span in sorted(expected)
    ]


@pytest.mark.parametrize("seed", range(10))
async def test_what_is_late_in_one_partition_does_not_depend_on_batches(ctx, seed):
    rng = random.Random(seed)
    size, every = random_windowing(rng)
    lateness = rng.choice([0, size])
    records = [(time, n) for n, time in enumerate(random_times(rng, size, 3 * size))]
    expected, expected_late, newest = defaultdict(list), [], -math.inf
    for record in records:
        spans = spans_of(record[0], size, every)
        still_open = [span for span in spans if round(span[1] + lateness, 3) > newest]
        for span in still_open:
            expected[span].append(record)
        expected_late += [record] * (still_open != spans)
        newest = max(newest, record[0])
    late = []
    source = source_of(ctx, [records], rng)
    found = await contents(
        source.windows(size, every=every, time=when, lateness=lateness, on_late=late.append)
    )
    assert {(start, end): sorted(some) for start, end, some in found} == {
        span: sorted(some) for span, some in expected.items()
    }
    assert sorted(late) == sorted(expected_late)


async def test_a_replayed_file_gives_what_group_by_does(ctx, tmp_path):
    events = [{"at": n // 7, "page": f"/{n % 5}"} for n in range(30_000)]
    await ctx.parallelize(events, 9).save_as_json_lines(tmp_path / "events")
    replay = ctx.json_lines(tmp_path / "events")
    groups = await replay.group_by(lambda event: event["at"] // 600 * 600).map_values(list).collect()
    # No partition of a file is quiet, however slow it is.
    found = await contents(replay.windows(600, time=itemgetter("at"), idle=0.001))
    assert [(start, records) for start, _, records in found] == sorted(groups)


async def test_endless_lateness_takes_records_in_any_order(ctx):
    found = await contents(ctx.parallelize([10**9, 0, 5], 1).windows(10, time=same, lateness=math.inf))
    assert found == [(0, 10, [0, 5]), (10**9, 10**9 + 10, [10**9])]


async def test_a_window_is_an_ordinary_rdd_that_outlives_its_feed(ctx, tmp_path):
    async with ctx.range(100_000).windows(60_000, time=same) as windows:
        one, other = [window.records async for window in windows]
    assert dict(await one.map(lambda n: (n % 2, 1)).reduce_by_key(add).collect()) == {0: 30_000, 1: 30_000}
    assert await (one + other).sort_by(lambda n: -n).take(1) == [99_999]
    assert await other.zip_with_index().values().max() == 39_999
    assert "windows" in await one.explain()
    await other.save_as_text_file(tmp_path / "other")
    assert await ctx.text_file(tmp_path / "other").count() == 40_000


async def test_one_windows_checkpoint_never_stands_in_for_anothers(ctx, tmp_path):
    async with ctx.parallelize([1, 11]).windows(10, time=same) as windows:
        one, other = [window.records async for window in windows]
    for _ in range(2):
        assert await (await one.checkpoint(tmp_path / "saved", resume=True)).collect() == [1]
    with pytest.raises(FileExistsError):
        await other.checkpoint(tmp_path / "saved", resume=True)


async def test_a_window_of_a_table_keeps_its_types(ctx, tmp_path):
    table = pa.table({"at": pa.array([1, 12], pa.int16()), "note": pa.array([None, None], pa.string())})
    pq.write_table(table, tmp_path / "table.parquet")
    async with ctx.parquet_file(tmp_path / "table.parquet").windows(10, time=itemgetter("at")) as windows:
        assert [await window.records.to_arrow() async for window in windows] == [table[:1], table[1:]]


OSLO = timezone(timedelta(hours=1))


@pytest.mark.parametrize(
    ("time", "start"),
    [
        (datetime(2027, 1, 4, 13, 59, 59, 999_999, OSLO), datetime(2027, 1, 4, 12, tzinfo=UTC)),
        (datetime(2027, 1, 4, 13), datetime(2027, 1, 4, 13)),
        (pd.Timestamp("1969-12-31 23:59:59.999999999"), datetime(1969, 12, 31, 23)),
        (Decimal("3600.5"), 3600),
        (np.int32(7199), 3600),
        (np.float32(-0.5), -3600),
    ],
    ids=repr,
)
async def test_bounds_are_of_the_times_kind(ctx, time, start):
    hour = timedelta(hours=1)
    found = await contents(ctx.parallelize([time]).windows(hour, time=same))
    assert found == [(start, start + (hour if isinstance(start, datetime) else 3600), [time])]


async def test_a_late_record_is_an_error_after_the_windows_before_it(ctx):
    async with ctx.parallelize([1, 14, 9, 15, 8], 1).windows(10, time=same, lateness=5) as windows:
        assert await (await anext(windows)).records.collect() == [1, 9]
        with pytest.raises(
            ValueError, match=r"windows at .*test_windows.py.* 5 s past 10.*lateness.*on_late"
        ):
            await anext(windows)


async def test_on_late_may_be_async_and_may_fail(ctx):
    late = []

    async def keep(record):
        late.append(await ctx.parallelize([record]).first())

    records = ctx.parallelize([1, 25, 2, 3], 1)
    assert await contents(records.windows(10, time=same, on_late=keep)) == [(0, 10, [1]), (20, 30, [25])]
    assert late == [2, 3]
    with pytest.raises(ZeroDivisionError):
        await contents(records.windows(10, time=same, on_late=lambda n: n / 0))
    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        await contents(records.windows(10, time=same, on_late=lambda _: anext(generator_of([])())))


@pytest.mark.parametrize(
    ("times", "error", "message"),
    [
        ([1, None], TypeError, "None"),
        (["2027-01-04"], TypeError, "a str"),
        ([1, "2"], TypeError, "a str"),
        ([True], TypeError, "a bool"),
        ([date(2027, 1, 4)], TypeError, "a date"),
        ([1, math.nan, 2], ValueError, "nan"),
        ([math.inf], ValueError, "inf"),
        ([1_700_000_000_000], ValueError, "milliseconds"),
        ([datetime(2027, 1, 4), pd.NaT], ValueError, "NaT"),
        ([datetime.min], ValueError, "no moment"),
        ([1, datetime(2027, 1, 4)], TypeError, "both"),
        ([datetime(2027, 1, 4), datetime(2027, 1, 4, tzinfo=UTC)], TypeError, "both"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("partitions", [1, 2])
async def test_an_unusable_time_is_an_error_that_names_the_step(ctx, times, partitions, error, message):
    with pytest.raises(error, match=rf"windows at .*test_windows.py:\d+ got .*{message}"):
        await contents(ctx.parallelize(times, partitions).windows(10, time=same))


@pytest.mark.parametrize("live", [False, True])
async def test_the_time_functions_own_error_names_the_step(ctx, live):
    source = ctx.from_generators([generator_of([{}])]) if live else ctx.parallelize([{}])
    with pytest.raises(KeyError, match="aiordd: in windows at"):
        await contents(source.windows(10, time=itemgetter("at")))
    with pytest.raises(RuntimeError, match="StopIteration"):
        await contents(source.windows(10, time=lambda record: next(iter(record))))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 0}, ValueError, "size"),
        ({"size": math.inf}, ValueError, "size"),
        ({"size": "1m"}, TypeError, "size"),
        ({"every": timedelta(-1)}, ValueError, "every"),
        ({"time": same, "lateness": math.nan}, ValueError, "lateness"),
        ({"time": same, "idle": 0}, ValueError, "idle"),
        ({"time": "at"}, TypeError, "time"),
        ({"time": asyncio.sleep}, TypeError, "plain function"),
        ({"time": same, "on_late": "skip"}, TypeError, "on_late"),
        ({"lateness": 5}, ValueError, "need time="),
    ],
)
def test_a_bad_argument_fails_where_it_is_written(inline_ctx, options, error, message):
    with pytest.raises(error, match=message):
        inline_ctx.range(1).windows(**{"size": 10, **options})


async def test_an_empty_source_has_no_windows(ctx):
    assert await contents(ctx.empty_rdd().windows(1)) == []
    assert await contents(ctx.range(0).windows(1, time=same)) == []
