"""Dictionary columns, as pandas' categories are, keep their values and never gain a false order."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import aiordd

LEVELS = ["low", "mid", "high"]


def levels(order=LEVELS):
    return pd.DataFrame({"n": range(3), "level": pd.Categorical(["high", "low", "mid"], order, ordered=True)})


async def test_short_lists_are_merged_past_their_index_type(inline_ctx, tmp_path):
    frames = [
        pd.DataFrame({"shop": [0, 1] * 25, "item": pd.Categorical([f"{day}-{n}" for n in range(50)])})
        for day in range(6)
    ]
    (tmp_path / "in").mkdir()
    for day, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"in/{day}.parquet")
    items = sorted(pd.concat(frames)["item"])
    chunked = inline_ctx.from_arrow(pa.concat_tables(map(pa.table, frames)), 1)
    for rows in (inline_ctx.parquet_file(tmp_path / "in").coalesce(1), chunked):
        assert sorted(await rows.map(lambda row: row["item"]).collect()) == items
        assert sorted((await rows.to_arrow()).to_pandas()["item"]) == items
        assert await rows.map_batches(lambda batch: batch, 1000, format="arrow").count() == 300
        for keys in (None, ["shop"]):
            await rows.save_as_parquet_file(tmp_path / "out", overwrite=True, partition_by=keys)
            assert sorted(pd.read_parquet(tmp_path / "out")["item"]) == items


@pytest.mark.parametrize(
    ("steps", "keeps_order"),
    [
        (lambda rows: rows, True),
        (lambda rows: rows.filter(lambda row: hash(row["n"]) >= 0), False),
        (lambda rows: rows.sort_by(lambda row: row["n"]), False),
        (lambda rows: rows.repartition(2), False),
    ],
)
async def test_an_order_is_kept_or_dropped(inline_ctx, tmp_path, steps, keeps_order):
    rows = steps(inline_ctx.from_arrow(levels(), 2))
    await rows.save_as_parquet_file(tmp_path)
    for frame in ((await rows.to_arrow()).to_pandas(), pd.read_parquet(tmp_path)):
        column = frame["level"]
        assert sorted(column) == sorted(LEVELS)
        assert column.cat.ordered == keeps_order
        assert not keeps_order or list(column.cat.categories) == LEVELS


@pytest.mark.parametrize(
    "values",
    [
        pa.array([date(2026, 1, 2), None]),
        pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns")),
        pa.array(["a", None], pa.large_string()),
    ],
)
async def test_python_rows_keep_any_kind_of_dictionary(inline_ctx, values):
    table = pa.table({"value": values.dictionary_encode()})
    kept = await inline_ctx.from_arrow(table).filter(lambda row: id(row)).to_arrow()
    assert (kept.schema, kept.to_pylist()) == (table.schema, table.to_pylist())


async def test_two_orders_make_none(inline_ctx):
    both = inline_ctx.from_arrow(levels()).union(inline_ctx.from_arrow(levels(LEVELS[::-1])))
    assert not (await both.to_arrow())["level"].type.ordered


async def test_a_schema_cannot_invent_an_order(inline_ctx):
    schema = pa.schema({"level": pa.dictionary(pa.int8(), pa.string(), ordered=True)})
    with pytest.raises(TypeError, match="ordered=False"):
        await inline_ctx.parallelize([{"level": "high"}, {"level": "low"}]).to_arrow(schema)


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_long_list_does_not_travel_with_each_row(tmp_path, ordered):
    names = [f"customer-{n:012}" for n in range(20_000)]
    numbers = np.arange(200_000)
    frame = pd.DataFrame({"n": numbers, "id": pd.Categorical.from_codes(numbers % 20_000, names, ordered)})
    frame.to_parquet(tmp_path / "a.parquet")
    async with aiordd.Context(workers=1, max_result_size="32MB" if ordered else "12MB") as ctx:
        for rows in (ctx.from_arrow(frame), ctx.parquet_file(tmp_path / "a.parquet")):
            some = await rows.filter(lambda row: row["n"] % 1000 == 0).to_arrow()
            assert some["id"].to_pylist() == names[::1000] * 10
            assert (await rows.to_arrow())["id"].to_pylist() == names * 10


@pytest.mark.parametrize("added", [["high", "mid", "low"], [str(n) for n in range(300)]])
async def test_added_values_need_no_room_and_claim_no_order(inline_ctx, tmp_path, added):
    await inline_ctx.from_arrow(levels(), 1).save_as_parquet_file(tmp_path)
    earlier = set(tmp_path.iterdir())
    await inline_ctx.parallelize([{"level": it} for it in added], 1).save_as_parquet_file(
        tmp_path, append=True
    )
    (new,) = set(tmp_path.iterdir()) - earlier
    column = pd.read_parquet(new)["level"]
    assert (list(column), column.cat.ordered) == (added, False)
    assert await inline_ctx.parquet_file(tmp_path).count() == 3 + len(added)


async def test_categories_in_lists_are_trimmed_too(tmp_path):
    lists = [None if n % 7 == 0 else [f"customer-{n:012}"] * (n % 3) for n in range(60_000)]
    frame = pl.DataFrame({"ids": lists}).cast({"ids": pl.List(pl.Categorical)})
    async with aiordd.Context(workers=1, max_result_size="4MB") as ctx:
        assert (await ctx.from_arrow(frame).to_arrow())["ids"].to_pylist() == lists
        await ctx.from_arrow(frame).save_as_parquet_file(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2**20
    assert pl.read_parquet(tmp_path / "*.parquet")["ids"].to_list() == lists
