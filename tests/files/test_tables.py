"""Frames in and out, Arrow batches, and the types that a copy keeps."""

import asyncio
import random
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import aiordd

ROWS = [{"id": 1, "city": "Oslo"}, {"id": 2, "city": None}, {"id": 3, "city": "Rome"}]

TYPED = pa.table(
    {
        "id": pa.array([0, 1, 2, 3], pa.int16()),
        "unsigned": pa.array([0, 1, 2**64 - 1, None], pa.uint64()),
        "single": pa.array([0.1, None, 2.5, 1e30], pa.float32()),
        "fine": pa.array([1, -1, None, 1_700_000_000_123_456_789], pa.timestamp("ns")),
        "zoned": pa.array([1, 2, None, 1_700_000_000_123], pa.timestamp("ms", "Europe/Oslo")),
        "took": pa.array([1, 2000, None, -5], pa.duration("ns")),
        "day": pa.array([date(1, 1, 1), date(9999, 12, 31), None, date(2027, 1, 1)]),
        "clock": pa.array([time(1), None, time(2, 3, 4, 5), time()]),
        "price": pa.array([Decimal("1.50"), None, Decimal("0.01"), Decimal("-3.00")], pa.decimal128(12, 2)),
        "tags": pa.array([[("a", "b")], [], None, [("c", None)]], pa.map_(pa.string(), pa.string())),
        "nothing": pa.nulls(4, pa.string()),
        "nested": pa.array(
            [{"n": [1]}, None, {"n": None}, {"n": []}], pa.struct([("n", pa.list_(pa.int8()))])
        ),
        "blob": pa.array([b"ab", b"cd", None, b"\xff\0"], pa.binary(2)),
        "kind": pa.array(["x", "y", None, "x"]).dictionary_encode(),
    }
)


def plain(table):
    """Its types and values, whatever its chunks and dictionaries."""
    return [(field.name, field.type) for field in table.schema], table.to_pylist()


def schemas_in(folder):
    return {str(pq.read_schema(part)) for part in folder.rglob("*.parquet")}


def as_others_read(folder):
    """The rows, on which pandas' reader, Polars and DuckDB must agree."""
    rows = pq.read_table(folder).to_pylist()
    assert len(pd.read_parquet(folder)) == len(rows)
    assert pl.read_parquet(f"{folder}/*.parquet").to_dicts() == rows
    assert pa.table(duckdb.read_parquet(f"{folder}/*.parquet")).to_pylist() == rows
    return rows


FRAMES = {
    "table": pa.Table.from_pylist,
    "batch": pa.RecordBatch.from_pylist,
    "reader": lambda rows: pa.Table.from_pylist(rows).to_reader(),
    "pandas": pd.DataFrame,
    "filtered pandas": lambda rows: pd.DataFrame(rows, index=[7 * n * n for n in range(len(rows))]),
    "polars": pl.DataFrame,
    "duckdb": lambda rows: duckdb.connect().from_arrow(pa.Table.from_pylist(rows)),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
async def test_a_frame_stands_for_its_rows(ctx, frame):
    assert await ctx.from_arrow(frame(ROWS), 2).collect() == ROWS
    with pytest.raises(TypeError, match="from_arrow"):
        ctx.parallelize(frame(ROWS))


@pytest.mark.parametrize("form", ["list", "arrow"])
@pytest.mark.parametrize("make", [lambda rows: pa.Table.from_pylist(rows), pd.DataFrame, pl.DataFrame])
async def test_a_returned_frame_stands_for_its_rows(inline_ctx, make, form):
    def given(batch):
        return make(batch if form == "list" else batch.to_pylist())

    async def awaited(batch):
        return given(batch)

    def yielded(batch):
        yield given(batch)

    for function in [given, awaited] + [yielded] * (form == "arrow"):
        assert await inline_ctx.parallelize(ROWS, 1).map_batches(function, 2, form).collect() == ROWS


async def test_what_is_not_a_table_is_refused(ctx):
    with pytest.raises(TypeError, match="dict of columns"):
        await ctx.parallelize(ROWS).map_batches(lambda rows: {"id": [1, 2]}, 2).collect()
    for other in (ROWS, pd.Series([1]), pl.Series([1]), pa.chunked_array([[1]])):
        with pytest.raises(TypeError, match="from_arrow takes a table"):
            ctx.from_arrow(other)
    with pytest.raises(ValueError, match="two columns are named 'a'"):
        ctx.from_arrow(pa.table([[1], [2]], names=["a", "a"]))
    with pytest.raises(TypeError, match="dicts"):
        await ctx.range(3).to_arrow()
    with pytest.raises(ValueError, match="format"):
        ctx.range(3).map_batches(list, 2, "pandas")


async def test_missing_values_from_pandas_are_as_its_arrow_export_has_them(inline_ctx):
    frame = pd.DataFrame({"x": [1.5, float("nan")], "at": pd.to_datetime(["2027-01-01", None])})
    assert await inline_ctx.from_arrow(frame).collect() == pa.table(frame).to_pylist()
    named = pd.DataFrame({"id": [5, 9, 6], "v": [1, 2, 3]}).set_index("id")
    assert (await inline_ctx.from_arrow(named).first()) == {"v": 1, "id": 5}
    counted = pd.DataFrame({"id": [1, 2, 3], "v": [1, 2, 3]}).set_index("id")
    assert (await inline_ctx.from_arrow(counted).first()) == {"v": 1, "id": 1}


async def test_a_frame_is_read_when_it_is_given(inline_ctx):
    frame = pd.DataFrame({"v": [1, 2]})
    rows = inline_ctx.from_arrow(frame)
    frame.iloc[0, 0] = 99
    assert await rows.collect() == [{"v": 1}, {"v": 2}]


async def test_to_arrow_serves_pandas_polars_and_duckdb(ctx):
    table = await ctx.parallelize(ROWS, 3).to_arrow()
    assert table.to_pylist() == pl.DataFrame(table).to_dicts() == ROWS
    assert table.to_pandas()["id"].sum() == duckdb.from_arrow(table).sum("id").fetchall()[0][0] == 6
    schema = pa.schema([("id", pa.int8()), ("city", pa.large_string())])
    assert (await ctx.parallelize(ROWS).to_arrow(schema)).schema == schema
    assert (await ctx.empty_rdd().to_arrow(schema)).schema == schema


async def test_to_arrow_keeps_to_max_result_size():
    async with aiordd.Context(workers=1, executor="inline", max_result_size="1MB", progress=False) as ctx:
        with pytest.raises(Exception, match="max_result_size"):
            await ctx.from_arrow(pa.table({"n": range(500_000)})).to_arrow()


async def test_arrow_batches_have_the_size_asked_for(ctx):
    def sizes(batch):
        return [(type(batch).__name__, batch.num_rows)]

    for rows in (
        ctx.from_arrow(pa.table({"n": range(10)}), 1),
        ctx.range(10, num_slices=1).map(lambda n: {"n": n}),
    ):
        found = await rows.map_batches(sizes, 4, "arrow").collect()
        assert found == [("RecordBatch", 4), ("RecordBatch", 4), ("RecordBatch", 2)]


COPIES = {
    "plain": lambda rows: rows,
    "filter": lambda rows: rows.filter(lambda row: row["id"] >= 0),
    "cache": lambda rows: rows.cache(),
    "cached filter": lambda rows: rows.filter(bool).cache(),
    "coalesce": lambda rows: rows.coalesce(1),
    "union": lambda rows: rows.union(rows.filter(lambda row: False)),
    "sort": lambda rows: rows.repartition(3).sort_by(lambda row: row["id"]),
    "sample": lambda rows: rows.sample(False, 1.0),
    "arrow": lambda rows: rows.map_batches(lambda batch: batch, 3, "arrow"),
    "filter, arrow": lambda rows: rows.filter(bool).map_batches(lambda batch: batch, 3, "arrow"),
}


@pytest.mark.parametrize("steps", COPIES.values(), ids=COPIES)
async def test_a_copy_keeps_its_types(ctx, tmp_path, steps):
    pq.write_table(TYPED, tmp_path / "in.parquet")
    expected = plain(pq.read_table(tmp_path / "in.parquet"))
    await steps(ctx.parquet_file(tmp_path / "in.parquet")).save_as_parquet_file(tmp_path / "out")
    assert plain(pq.read_table(tmp_path / "out")) == expected
    assert len(schemas_in(tmp_path / "out")) == 1
    assert plain(await steps(ctx.from_arrow(TYPED, 2)).to_arrow()) == plain(TYPED)


async def test_columns_become_records_for_every_other_operation(ctx):
    table = pa.table({"n": range(5000), "key": [n % 7 for n in range(5000)]})
    rows, records = ctx.from_arrow(table, 3).cache(), table.to_pylist()
    listed = ctx.parallelize(records, 3)
    for job in (
        lambda rdd: rdd.take(3),
        lambda rdd: rdd.glom().map(lambda part: (type(part), len(part))).collect(),
        lambda rdd: rdd.zip_with_index().collect(),
        lambda rdd: rdd.zip(rdd).count(),
        lambda rdd: rdd.map_partitions(lambda part: [next(part)]).collect(),
        lambda rdd: rdd.map_batches(lambda some: [(type(some), some[-1])], 999).collect(),
        lambda rdd: rdd.key_by(lambda row: row["key"]).count_by_key(),
        lambda rdd: rdd.top(2, lambda row: row["n"]),
        lambda rdd: rdd.reduce(lambda a, b: {"n": a["n"] + b["n"]}),
        lambda rdd: rdd.sample(False, 0.01, 1).collect(),
        lambda rdd: rdd.take_sample(False, 3, 1),
        lambda rdd: rdd.map(lambda row: row.pop("n")).sum(),
        lambda rdd: rdd.map(lambda row: asyncio.sleep(0, row["n"]), concurrency=4).sum(),
        lambda rdd: rdd.repartition(2).count(),
        lambda rdd: rdd.cartesian(ctx.range(1)).count(),
    ):
        assert await job(rows) == await job(listed)
    async with rows.stream() as stream:
        assert [row async for row in stream] == records


async def test_a_checkpoint_of_columns_resumes(ctx, tmp_path):
    for _ in range(2):
        rows = ctx.from_arrow(pa.Table.from_pylist(ROWS), 2)
        assert await (await rows.checkpoint(tmp_path / "kept", resume=True)).collect() == ROWS
    with pytest.raises(FileExistsError):
        await ctx.from_arrow(pa.Table.from_pylist(ROWS[::-1]), 2).checkpoint(tmp_path / "kept", resume=True)


async def test_legacy_timestamps_keep_their_dates(ctx, tmp_path):
    times = [datetime(9999, 12, 31), datetime(1, 1, 1), None, datetime(2027, 1, 1, 1, 2, 3, 4)]
    table = pa.table({"at": times, "inner": [{"at": at} for at in times]})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert await ctx.parquet_file(tmp_path / "a.parquet").collect() == table.to_pylist()
    pq.write_table(TYPED.select(["fine"]), tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    assert await ctx.parquet_file(tmp_path / "b.parquet").to_arrow() == TYPED.select(["fine"])


async def test_legacy_timestamps_before_1970_and_inside_other_values(inline_ctx, tmp_path):
    """With the oldest pyarrow that is tested, the first file has negative nanoseconds."""
    fine = pa.array([[1_700_000_000_123_456_789], None], pa.list_(pa.timestamp("ns")))
    early = [datetime(1960, 1, 1, 12), datetime(1, 1, 1, 3), datetime(9999, 12, 31, 1), None]
    for number, table in enumerate([pa.table({"at": early}), pa.table({"at": fine})]):
        pq.write_table(table, path := tmp_path / f"{number}.parquet", use_deprecated_int96_timestamps=True)
        assert await inline_ctx.parquet_file(path).collect() == table.to_pylist()


def test_nanoseconds_survive_without_pandas(tmp_path):
    table = TYPED.select(["id", "fine"])
    pq.write_table(table, tmp_path / "in.parquet")
    program = """
import asyncio, datetime, sys
import aiordd

async def main():
    async with aiordd.Context(executor="inline", progress=False) as ctx:
        rows = ctx.parquet_file("in.parquet")
        at = (await rows.collect())[-1]["fine"]
        assert isinstance(at, datetime.datetime) and (at.microsecond, at.nanosecond) == (123456, 789)
        await rows.map(dict).repartition(1).save_as_parquet_file("out")

asyncio.run(main())
"""
    (site := tmp_path / "site").mkdir()
    for entry in Path(pd.__file__).parent.parent.iterdir():
        if entry.name != "pandas":
            (site / entry.name).symlink_to(entry)
    env = {"PYTHONPATH": f"{site}:{Path(aiordd.__file__).parent.parent}"}
    subprocess.run([sys.executable, "-S", "-c", program], cwd=tmp_path, env=env, check=True)
    assert pq.read_table(tmp_path / "out")["fine"] == table["fine"]


def test_the_driver_imports_pyarrow_only_to_take_or_give_tables(tmp_path):
    program = """
import asyncio, sys, aiordd

async def main():
    async with aiordd.Context(workers=1, progress=False) as ctx:
        rows = ctx.parallelize([{"k": 1, "v": 1}, {"k": 2, "v": 2.5}], 2)
        await rows.save_as_parquet_file("a", partition_by=["k"])
        await ctx.parquet_file("a").filter(bool).save_as_parquet_file("b")
        assert len(await ctx.parquet_file("b").cache().collect()) == 2
        assert len(await ctx.parquet_file("b").take(1)) == 1
    assert "pyarrow" not in sys.modules

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


async def test_a_column_that_starts_with_many_nulls_keeps_its_type(pctx, tmp_path):
    table = pa.table({"late": pa.array([None] * 200_000 + [5], pa.int16())})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=50_000)
    await pctx.parquet_file(tmp_path / "in.parquet", 4).filter(bool).save_as_parquet_file(tmp_path / "out")
    assert pq.read_table(tmp_path / "out") == table
    assert len(schemas_in(tmp_path / "out")) == 1


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"v": 1}, {"v": 2.5}, None),
        ({"v": Decimal("1.5")}, {"v": Decimal("2.25")}, None),
        ({"v": Decimal("9.99")}, {"v": Decimal("10.00")}, None),
        ({"v": 10**12}, {"v": Decimal("0.5")}, None),
        ({"v": None}, {"v": "x"}, None),
        ({"v": []}, {"v": [1]}, None),
        ({"v": 1}, {"v": 2, "w": "x"}, [{"v": 1, "w": None}, {"v": 2, "w": "x"}]),
        ({"v": {"a": 1}}, {"v": {"b": "x"}}, [{"v": {"a": 1, "b": None}}, {"v": {"a": None, "b": "x"}}]),
    ],
)
async def test_all_parts_get_one_schema(inline_ctx, tmp_path, partitions, first, second, expected):
    rows = inline_ctx.parallelize([first, second], partitions)
    await rows.save_as_parquet_file(tmp_path / "out")
    assert len(schemas_in(tmp_path / "out")) == 1
    assert as_others_read(tmp_path / "out") == (expected or [first, second])
    assert (await rows.to_arrow()).to_pylist() == (expected or [first, second])


async def test_times_of_two_zones_keep_their_moments(inline_ctx):
    rows = [{"at": datetime.fromisoformat(f"2027-01-01T00:00+0{hours}:00")} for hours in (1, 2)]
    assert (await inline_ctx.parallelize(rows, 2).to_arrow()).to_pylist() == rows


async def test_a_type_may_widen_after_the_first_row_group(pctx, tmp_path):
    def row(n):
        return {"n": n, "price": Decimal("9.99" if n < 39 else "10.00"), "padding": "x" * 2**20}

    await pctx.range(40, num_slices=1).map(row).save_as_parquet_file(tmp_path / "out")
    (part,) = (tmp_path / "out").glob("*.parquet")
    assert pq.read_table(part).to_pylist() == list(map(row, range(40)))


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, "x"),
        (2**53 + 1, 0.5),
        (True, 2),
        ("x", b"x"),
        (Decimal("0.1"), 0.5),
        (date(2027, 1, 1), datetime(2027, 1, 1, 12)),
        (datetime(2027, 1, 1), datetime(2027, 1, 1, tzinfo=UTC)),
        (timedelta(1), 5),
        ([2**53 + 1], [0.5]),
    ],
)
async def test_a_conflict_names_its_column_and_commits_nothing(
    inline_ctx, tmp_path, partitions, first, second
):
    rows = inline_ctx.parallelize([{"id": 1, "v": first}, {"id": 2, "v": second}], partitions)
    with pytest.raises(TypeError, match="'v'"):
        await rows.save_as_parquet_file(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="'v'"):
        await rows.to_arrow()


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (datetime(2027, 1, 1, microsecond=5), pa.timestamp("s")),
        (1e300, pa.float32()),
        (1.5, pa.int64()),
        (300, pa.int8()),
        (Decimal("1.25"), pa.decimal128(5, 1)),
    ],
)
async def test_a_schema_alters_no_value(inline_ctx, tmp_path, value, kind):
    for rows in (inline_ctx.parallelize([{"v": value}]), inline_ctx.from_arrow(pa.table({"v": [value]}))):
        with pytest.raises(TypeError, match="'v'"):
            await rows.save_as_parquet_file(tmp_path / "out", schema=pa.schema([("v", kind)]))


async def test_an_empty_result_has_one_part_where_its_schema_is_known(ctx, tmp_path):
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, tmp_path / "in.parquet")
    await (
        ctx.parquet_file(tmp_path / "in.parquet")
        .filter(lambda row: False)
        .save_as_parquet_file(tmp_path / "a")
    )
    await ctx.empty_rdd().save_as_parquet_file(tmp_path / "b", schema=table.schema)
    await ctx.parquet_file(tmp_path / "a").save_as_parquet_file(tmp_path / "c")
    await ctx.from_arrow(table.slice(0, 0)).save_as_parquet_file(tmp_path / "d")
    for name in "abcd":
        (part,) = (tmp_path / name).glob("*.parquet")
        assert pq.read_schema(part) == table.schema
        assert as_others_read(tmp_path / name) == await ctx.parquet_file(tmp_path / name).collect() == []


async def test_files_with_different_columns_read_as_their_union(ctx, tmp_path):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"c": ["x"], "id": [2]}), tmp_path / "b.parquet")
    expected = [{"id": 1, "c": None}, {"id": 2, "c": "x"}]
    assert await ctx.parquet_file(tmp_path).collect() == expected
    assert await ctx.parquet_file(tmp_path, columns=["id", "c"]).collect() == expected
    assert await ctx.parquet_file(tmp_path, columns=["c"]).collect() == [{"c": None}, {"c": "x"}]
    with pytest.raises(aiordd.FileFormatError, match="'d'"):
        await ctx.parquet_file(tmp_path, columns=["d"]).collect()


@pytest.mark.parametrize("seed", range(12))
async def test_random_steps_on_columns_agree_with_lists(inline_ctx, tmp_path, seed):
    rng = random.Random(seed)
    records = [{"n": n, "text": rng.choice([None, "a", "é"])} for n in range(rng.choice([1, 50, 9000]))]
    rows = inline_ctx.from_arrow(pa.Table.from_pylist(records), rng.randint(1, 4))
    for _ in range(4):
        match rng.randrange(5):
            case 0:
                rows = rows.cache()
            case 1:
                rows, records = rows.union(rows), records + records
            case 2:
                rows = rows.coalesce(1)
            case 3:
                rows = rows.filter(lambda row: row["n"] % 3 != 1)
                records = [row for row in records if row["n"] % 3 != 1]
            case 4:
                rows = rows.map_batches(
                    lambda b: b.filter(pc.field("n") != 5), rng.choice([7, 5000]), "arrow"
                )
                records = [row for row in records if row["n"] != 5]
    await rows.save_as_parquet_file(tmp_path / "out")
    assert await rows.collect() == await inline_ctx.parquet_file(tmp_path / "out").collect() == records


async def test_a_row_group_larger_than_memory_is_read_a_piece_at_a_time(tmp_path):
    rng = random.Random(0)
    table = pa.table({"id": range(40_000), "payload": [rng.randbytes(500) for _ in range(40_000)]})
    pq.write_table(table, tmp_path / "in.parquet")
    async with aiordd.Context(workers=1, memory="16MB", progress=False) as ctx:
        rows = ctx.parquet_file(tmp_path / "in.parquet")
        assert await rows.to_arrow() == table
        assert (await rows.first())["id"] == 0
        pq.write_table(table.slice(1), tmp_path / "in.parquet")
        with pytest.raises(aiordd.FileChangedError):
            await rows.count()


@pytest.mark.parametrize(
    ("old", "new"),
    [({"a": 1}, {"a": 2, "b": "new"}), ([{"a": 1}], [{"a": 2, "b": "new"}]), ([], ["a"])],
)
async def test_an_append_may_add_inside_a_column(inline_ctx, tmp_path, old, new):
    await inline_ctx.parallelize([{"n": 0, "v": old}]).save_as_parquet_file(tmp_path)
    await inline_ctx.parallelize([{"n": 1, "v": new}]).save_as_parquet_file(tmp_path, append=True)
    rows = inline_ctx.parquet_file(tmp_path).map(lambda row: (row["n"], row["v"]))
    assert await rows.collect_as_map() == {0: old, 1: new}


async def test_an_append_drops_no_field_of_a_maps_values(inline_ctx, tmp_path):
    def rows(value):
        kind = pa.map_(pa.string(), pa.array([value]).type)
        return inline_ctx.from_arrow(pa.table({"v": pa.array([[("k", value)]], kind)}))

    await rows({"a": 1}).save_as_parquet_file(tmp_path)
    with pytest.raises(TypeError, match="no field 'b'"):
        await rows({"a": 1, "b": 2}).save_as_parquet_file(tmp_path, append=True)


async def test_an_evenly_spaced_index_is_read_from_parquet(inline_ctx, tmp_path):
    frame = pd.DataFrame({"x": range(100)}, pd.RangeIndex(500, 200, -3, name="id"))
    frame.to_parquet(path := tmp_path / "a.parquet", row_group_size=7)
    rows = inline_ctx.parquet_file(path, 4)
    assert await rows.collect() == frame.reset_index().to_dict("records")
    assert await rows.map(lambda row: row["id"]).sum() == sum(frame.index)
    assert await rows.filter(lambda row: row["x"] == 50).collect() == [{"x": 50, "id": 350}]
    assert await inline_ctx.parquet_file(path, columns=["x"]).first() == {"x": 0}


async def test_intervals_and_arrays_of_text_can_be_moved(ctx, tmp_path):
    (row,) = await ctx.from_arrow(duckdb.sql("SELECT INTERVAL 1 DAY AS v")).repartition(2).collect()
    assert row["v"] == pa.MonthDayNano([0, 1, 0])
    frame = pl.DataFrame({"v": pl.Series([["a"], ["b"]], dtype=pl.Array(pl.String, 1)), "n": [1, 2]})
    await ctx.from_arrow(frame).save_as_parquet_file(tmp_path, partition_by=["n"])
    assert await ctx.parquet_file(tmp_path).collect() == frame.to_dicts()
