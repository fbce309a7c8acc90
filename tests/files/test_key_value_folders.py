"""Columns that are kept in folder names: reading them, and writing them with partition_by."""

import resource
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiordd


def by_id(rows):
    return sorted(rows, key=lambda row: int(row["id"]))


async def test_folders_of_other_writers_give_their_columns(ctx, tmp_path):
    rows = [
        {"id": n, "date": f"2027-01-0{n % 2 + 1}", "country": ["NO", "SE", None][n % 3], "shop": n % 5}
        for n in range(900)
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_to_dataset(table, tmp_path / "arrow", ["date", "country", "shop"])
    pl.DataFrame(table).write_parquet(tmp_path / "polars", partition_by=["date", "country", "shop"])
    duckdb.from_arrow(table).write_parquet(str(tmp_path / "duckdb"), partition_by=["date", "country", "shop"])
    for writer in ("arrow", "polars", "duckdb"):
        sales = ctx.parquet_file(tmp_path / writer)
        assert by_id(await sales.collect()) == rows, writer
        assert await sales.filter(lambda row: row["country"] == "NO").count() == 300
        only = ctx.parquet_file(tmp_path / writer, columns=["shop"])
        assert await only.map(lambda row: row["shop"]).sum() == 1800


@pytest.mark.parametrize(
    ("texts", "values"),
    [(["7", "-12"], [7, -12]), (["007", "8"], ["007", "8"]), (["1_0", "2"], ["1_0", "2"]), (["-0"], ["-0"])],
)
async def test_a_column_is_an_integer_only_if_all_its_values_survive(
    inline_ctx, write, tmp_path, texts, values
):
    for n, text in enumerate(texts):
        write(f"csv/code={text}/a.csv", f"id\n{n}\n")
        write(f"json/code={text}/a.jsonl", f'{{"id": {n}}}\n')
        pq.write_table(pa.table({"id": [n]}), write(f"parquet/code={text}/a.parquet", ""))
    readers = {"csv": inline_ctx.csv_file, "json": inline_ctx.json_lines, "parquet": inline_ctx.parquet_file}
    for name, read in readers.items():
        assert [row["code"] for row in by_id(await read(tmp_path / name).collect())] == values


async def test_only_folders_below_the_given_path_count(inline_ctx, write, tmp_path):
    write("run=1/sales/day=2/shop=3/a.jsonl", '{"id": 1}\n')
    for path, columns in [
        ("run=1/sales", {"day": 2, "shop": 3}),
        ("run=1/sales/day=*", {"day": 2, "shop": 3}),
        ("run=1/sales/*/*/*.jsonl", {"day": 2, "shop": 3}),
        ("run=1/sales/day=2", {"shop": 3}),
        ("run=1/sales/day=2/shop=3/a.jsonl", {}),
    ]:
        assert await inline_ctx.json_lines(tmp_path / path).collect() == [{"id": 1, **columns}]


@pytest.mark.parametrize(
    "values", [["7", "8"], [True, False, None], [0.5, 2.0], [2**70, 2**71], ["a", "7"], [1, 2], ["a", 7]]
)
async def test_json_lines_give_a_folders_column_back_as_it_was(inline_ctx, tmp_path, values):
    rows = [{"id": n, "key": value} for n, value in enumerate(values)]
    await inline_ctx.parallelize(rows).save_as_json_lines(tmp_path / "out", partition_by=["key"])
    assert repr(by_id(await inline_ctx.json_lines(tmp_path / "out").collect())) == repr(rows)


async def test_records_that_cannot_take_a_folders_column_are_left_as_they_are(inline_ctx, write, tmp_path):
    write("day=1/a.jsonl", '[1]\n{"day": "own"}\n')
    assert await inline_ctx.json_lines(tmp_path).collect() == [[1], {"day": "own"}]


KEYS = {
    "digits": pa.array(["007", "12", None]),
    "only digits": pa.array(["1", "2"]),
    "escapes": pa.array(
        ["../x", "a/b", "..", "a=b%41", "", " é\n", "__HIVE_DEFAULT_PARTITION__", None, "*", "NULL"]
    ),
    "small": pa.array([1, -2, None], pa.int16()),
    "flag": pa.array([True, False, None]),
    "day": pa.array([date(2027, 1, 1), date(1, 1, 1), None]),
    "moment": pa.array([datetime(2027, 1, 1, 1, 2, 3, 4), datetime(2027, 1, 1)]),
    "zoned": pa.array([datetime(2027, 1, 1, 1, tzinfo=UTC)]),
    "float": pa.array([1.0, 0.1, 1e300, 0.0, -0.0]),
    "decimal": pa.array([Decimal("1.50"), Decimal("10.00")]),
    "null": pa.nulls(2, pa.int32()),
}


@pytest.mark.parametrize("as_dicts", [False, True])
@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
async def test_parquet_folders_read_back_with_the_types_written(inline_ctx, tmp_path, keys, as_dicts):
    table, out = pa.table({"id": range(len(keys)), "key": keys}), tmp_path / "out"
    rows = inline_ctx.from_arrow(table, 2)
    await (rows.filter(bool) if as_dicts else rows).save_as_parquet_file(out, partition_by=["key"])
    found = (await inline_ctx.parquet_file(out).to_arrow()).sort_by("id")
    assert found.schema == table.schema
    assert repr(found.to_pylist()) == repr(table.to_pylist())
    assert {part.parent.parent for part in tmp_path.rglob("*.parquet")} == {out}


async def test_others_read_partitioned_output(ctx, tmp_path):
    rows = [{"id": n, "day": n % 2, "city": ["a/b c", "Oslo"][n % 3 > 0]} for n in range(12)]
    await ctx.parallelize(rows, 3).save_as_parquet_file(tmp_path / "out", partition_by=["day", "city"])
    assert by_id(pd.read_parquet(tmp_path / "out").to_dict("records")) == rows
    pattern = f"{tmp_path}/out/**/*.parquet"
    assert by_id(pl.read_parquet(pattern, hive_partitioning=True).to_dicts()) == rows
    assert by_id(pa.table(duckdb.read_parquet(pattern, hive_partitioning=True)).to_pylist()) == rows


async def test_folders_share_one_schema_and_an_append_follows_it(ctx, tmp_path):
    async def save(rows, **options):
        await ctx.parallelize(rows).save_as_parquet_file(tmp_path / "out", partition_by=["day"], **options)

    rows = [{"id": 1, "v": None, "day": 1}, {"id": 2, "v": 2.5, "day": 2}, {"id": 3, "v": 4, "day": 3}]
    await save(rows[:2])
    await save(rows[2:], append=True)
    with pytest.raises(TypeError, match="'v'"):
        await save([{"id": 4, "v": "x", "day": 4}], append=True)
    with pytest.raises(TypeError, match="'id'"):
        await save([{"id": 4.5, "v": 1.0, "day": 4}], append=True)
    with pytest.raises(TypeError, match="'day'"):
        await save([{"id": 4, "v": 1.0, "day": "x"}], append=True)
    assert len({str(pq.read_schema(part)) for part in tmp_path.rglob("*.parquet")}) == 1
    assert await ctx.parquet_file(tmp_path / "out").collect() == rows


@pytest.mark.parametrize(
    ("record", "keys", "error", "message"),
    [
        ({"id": 1}, ["day"], ValueError, "lacks 'day'"),
        ({"day": 1}, ["day"], ValueError, "leaves none"),
        ((1, 2), ["day"], TypeError, "needs dicts"),
        ({"id": 1, "day": [1]}, ["day"], TypeError, "'day'"),
        ({"id": 1, "day": "x" * 300}, ["day"], ValueError, "too long"),
        ({"id": 1, "day": 1}, "day", TypeError, "list of column names"),
        ({"id": 1, "_day": 1}, ["_day"], ValueError, "readers skip"),
    ],
)
async def test_what_cannot_name_a_folder_is_refused(inline_ctx, tmp_path, record, keys, error, message):
    with pytest.raises(error, match=message):
        await inline_ctx.parallelize([record]).save_as_json_lines(tmp_path / "out", partition_by=keys)
    assert not list(tmp_path.iterdir())


async def test_many_folders_need_few_descriptors_and_may_spill(tmp_path):
    def limit_descriptors(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    def row(n):
        return {"id": n, "text": "x" * 100, "key": n % 300}

    async with aiordd.Context(workers=1, memory="32MB", progress=False) as ctx:
        await ctx.range(1).foreach(limit_descriptors)
        rows = ctx.range(60_000, num_slices=1).map(row)
        for name, form in {"dicts": rows, "columns": rows.map_batches(lambda b: b, 999, "arrow")}.items():
            await form.save_as_parquet_file(tmp_path / name, partition_by=["key"])
            found = await ctx.parquet_file(tmp_path / name).collect()
            assert found == sorted(map(row, range(60_000)), key=lambda row: f"{row['key']}/")


@pytest.mark.parametrize("keys", [(1, "1"), (True, "true"), (date(2027, 1, 1), "2027-01-01")])
async def test_values_of_two_types_that_name_one_folder_conflict(inline_ctx, tmp_path, keys):
    dicts = [inline_ctx.parallelize([{"id": 1, "key": key}], 1) for key in keys]
    for parts in (dicts, [part.map_batches(lambda batch: batch, 1, "arrow") for part in dicts]):
        with pytest.raises(TypeError, match="'key'"):
            await inline_ctx.union(parts).coalesce(1).save_as_parquet_file(tmp_path, partition_by=["key"])


@pytest.mark.parametrize("value", [0.1, 1e300])
async def test_an_append_rounds_no_float_to_fit(inline_ctx, tmp_path, value):
    await inline_ctx.from_arrow(pa.table({"v": pa.array([0.5], pa.float32())})).save_as_parquet_file(tmp_path)
    with pytest.raises(TypeError, match="'v'"):
        await inline_ctx.parallelize([{"v": value}]).save_as_parquet_file(tmp_path, append=True)
    await inline_ctx.parallelize([{"v": 0.25}, {"v": float("nan")}], 1).save_as_parquet_file(
        tmp_path, append=True
    )
    assert await inline_ctx.parquet_file(tmp_path).count() == 3


async def test_a_filter_does_not_respell_values_that_become_text(inline_ctx, tmp_path):
    (tmp_path / "in").mkdir()
    for name, stores in (("a", [7, 8]), ("b", [9.0, None])):
        pq.write_table(pa.table({"n": [1, 2], "store": stores}), tmp_path / f"in/{name}.parquet")
    rows = inline_ctx.parquet_file(tmp_path / "in").filter(lambda row: row["n"] == 1)
    await rows.save_as_csv_file(tmp_path / "csv")
    assert await inline_ctx.csv_file(tmp_path / "csv").map(lambda row: row["store"]).collect() == ["7", "9.0"]
    await rows.save_as_parquet_file(tmp_path / "out", partition_by=["store"])
    assert sorted(path.name for path in tmp_path.glob("out/store*")) == ["store=7", "store=9.0"]


async def test_a_column_that_cannot_name_folders_is_named(inline_ctx, tmp_path):
    with pytest.raises(TypeError, match="a list in 'tags' cannot name a folder"):
        rows = inline_ctx.from_arrow(pa.table({"n": [1], "tags": [["a"]]}))
        await rows.save_as_parquet_file(tmp_path, partition_by=["tags"])


@pytest.mark.parametrize(
    ("spelling", "value", "is_the_same"),
    [
        ("C++", "C++", True),
        ("Korea,%20South", "Korea, South", True),
        ("01", 1, True),
        ("7", 7.0, True),
        ("True", True, True),
        ("2027-01-01%2001:00:00.000000+01", datetime(2027, 1, 1, tzinfo=UTC), True),
        ("1.10", "1.1", False),
        ("01", "1", False),
        ("%5F_HIVE_DEFAULT_PARTITION__", None, False),
    ],
)
async def test_a_folder_is_replaced_however_it_is_spelt(
    inline_ctx, write, tmp_path, spelling, value, is_the_same
):
    write(f"k={spelling}/j=1/a.csv", "x\nold\n")
    write(f"k={spelling}/j=2/a.csv", "x\nother\n")
    rows = inline_ctx.parallelize([{"k": value, "j": 1, "x": "new"}])
    await rows.save_as_csv_file(tmp_path, partition_by=["k", "j"], overwrite="partitions")
    found = await inline_ctx.csv_file(tmp_path).map(lambda row: row["x"]).collect()
    assert sorted(found) == (["new", "other"] if is_the_same else ["new", "old", "other"])


@pytest.mark.parametrize("keys", [(1, 2.5), (Decimal("1.5"), Decimal("1.25"))])
async def test_an_appended_key_may_be_of_a_wider_type(inline_ctx, tmp_path, keys):
    for key in keys:
        rows = inline_ctx.parallelize([{"k": key, "x": 0}])
        await rows.save_as_parquet_file(tmp_path, partition_by=["k"], append=True)
    assert sorted((await inline_ctx.parquet_file(tmp_path).to_arrow())["k"].to_pylist()) == sorted(keys)


async def test_keys_appended_to_another_programs_table_read_as_its_own_do(inline_ctx, tmp_path):
    pq.write_to_dataset(pa.table({"k": [date(2027, 1, 1)], "x": [0]}), tmp_path, ["k"])
    for day in (2, 3):
        rows = inline_ctx.parallelize([{"k": date(2027, 1, day), "x": 0}])
        await rows.save_as_parquet_file(tmp_path, partition_by=["k"], append=True)
    days = await inline_ctx.parquet_file(tmp_path).map(lambda row: row["k"]).collect()
    assert days == ["2027-01-01", "2027-01-02", "2027-01-03"]


async def test_a_number_does_not_replace_two_texts(inline_ctx, write, tmp_path):
    for code in ("7", "007"):
        write(f"k={code}/a.csv", "x\nold\n")

    def save(key):
        rows = inline_ctx.parallelize([{"k": key, "x": "new"}])
        return rows.save_as_csv_file(tmp_path, partition_by=["k"], overwrite="partitions")

    with pytest.raises(FileExistsError, match="both k=007 and k=7"):
        await save(7)
    await save("7")
    assert await inline_ctx.csv_file(tmp_path).collect() == [{"x": "old", "k": "007"}, {"x": "new", "k": "7"}]
