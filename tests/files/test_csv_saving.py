import csv
import datetime
import enum
import random
from collections import namedtuple
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

Point = namedtuple("Point", "x y")
AWKWARD = [
    "",
    " ",
    " a ",
    "a\nb",
    "a\rb",
    "\r\n",
    '"',
    'a"b',
    "a,b",
    "a;b",
    "a\tb",
    "a|b",
    "é",
    "\\",
    "#a",
    "'a'",
]


def parts(folder):
    return sorted(folder.rglob("part-*"))


def texts(folder):
    return [part.read_bytes().decode() for part in parts(folder)]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a;b;c", 'd,"e"', "f\ng"]], ids=len)
async def test_other_readers_get_the_same_cells(inline_ctx, tmp_path, names, delimiter):
    rng, out = random.Random(0), tmp_path / "out"
    rows = [[cell] * len(names) for cell in [None, *AWKWARD]]
    rows += [rng.choices(AWKWARD, k=len(names)) for _ in range(50)]
    await inline_ctx.parallelize(rows, 1).save_as_csv_file(out, columns=names, delimiter=delimiter)
    expected = [{name: cell or "" for name, cell in zip(names, row, strict=True)} for row in rows]
    (part,) = parts(out)
    for count in (1, 9):
        assert await inline_ctx.csv_file(out, count).collect() == expected
    with part.open(newline="", encoding="utf-8") as file:
        assert list(csv.DictReader(file, delimiter=delimiter)) == expected
    assert pd.read_csv(part, sep=delimiter, dtype=str, na_filter=False).to_dict("records") == expected
    with duckdb.connect() as database:
        found = database.read_csv(str(part), sep=delimiter, header=True, all_varchar=True).df()
    assert found.fillna("").to_dict("records") == expected


async def test_values_are_written_as_str_gives_them(inline_ctx, tmp_path):
    rng = random.Random(0)
    floats = [rng.choice([1, -1]) * rng.random() * 10.0 ** rng.randint(-8, 20) for _ in range(300)]
    others = [
        -0.0,
        1e-4,
        1e16,
        float("nan"),
        float("-inf"),
        10**30,
        True,
        Decimal("-1.50"),
        datetime.date.max,
    ]
    row = {str(n): value for n, value in enumerate(floats + others)}
    await inline_ctx.parallelize([row | {"e": enum.Enum("E", "a").a}, {}], 1).save_as_csv_file(
        tmp_path / "out"
    )
    expected = {name: str(value) for name, value in row.items()} | {"e": "1"}
    assert await inline_ctx.csv_file(tmp_path / "out").collect() == [expected, dict.fromkeys(expected, "")]


async def test_columns_give_the_text_of_their_dicts(ctx, tmp_path):
    now = datetime.datetime(2027, 1, 2, 3, 4, 5, 6)
    table = pa.table(
        {"n": [1, None], "x": pa.array([0.1, 2], "float32"), "t": [now, None], "s": ["a,b", None]}
    )
    await ctx.from_arrow(table, 1).save_as_csv_file(tmp_path / "a")
    await ctx.parallelize(table.to_pylist(), 1).save_as_csv_file(tmp_path / "b")
    assert texts(tmp_path / "a") == texts(tmp_path / "b")


@pytest.mark.parametrize(
    "values",
    [
        [datetime.datetime.min, datetime.datetime(2027, 1, 2, 3, 4, 5, 60), None, datetime.date(987, 1, 2)],
        [datetime.datetime(2027, 1, 2, tzinfo=datetime.UTC), datetime.datetime(2027, 1, 2)],
        [True, None, False],
    ],
)
async def test_times_and_truths_are_written_as_str_writes_them(ctx, tmp_path, values):
    await ctx.parallelize([(1, value) for value in values], 1).save_as_csv_file(tmp_path / "out")
    assert texts(tmp_path / "out") == ["".join(f"1,{'' if it is None else it}\n" for it in values)]


@pytest.mark.parametrize(
    ("rows", "columns", "text"),
    [
        ([{"a": 1, "b": 2}, {"b": 3, "a": 4}, {"a": 5}], None, "a,b\n1,2\n4,3\n5,\n"),
        ([{"a": 1}, {"b": 2}], None, "a,b\n1,\n,2\n"),
        ([{"a": 1, "b": 2, "c": [3]}], ["b", "a"], "b,a\n2,1\n"),
        ([(1, 2), [3, 4], {"b": 5}], ["a", "b"], "a,b\n1,2\n3,4\n,5\n"),
        ([Point(1, 2)], None, "x,y\n1,2\n"),
        ([Point(1, 2)], ["y", "x"], "y,x\n2,1\n"),
        ([Point(1, 2)], ["a", "b"], "a,b\n1,2\n"),
        ([(1, "a;b"), [None]], None, '1,"a;b"\n""\n'),
        ([], ["a", "b"], "a,b\n"),
    ],
)
async def test_shapes_of_record(inline_ctx, tmp_path, rows, columns, text):
    await inline_ctx.parallelize(rows, 1).save_as_csv_file(tmp_path / "out", columns=columns)
    assert texts(tmp_path / "out") == [text]


@pytest.mark.parametrize("compression", [None, "gzip"])
async def test_a_late_key_widens_every_part(ctx, tmp_path, compression):
    rows = [{"a": str(n or "")} for n in range(12_000)]
    rows[3000]["=b"], rows[-1]["c"] = "\r", "=1"
    await ctx.parallelize(rows, 3).save_as_csv_file(tmp_path / "out", compression, formulas="keep")
    assert len(parts(tmp_path / "out")) == 3
    assert await ctx.csv_file(tmp_path / "out").collect() == [{"=b": "", "c": ""} | row for row in rows]


async def test_an_append_follows_the_header(ctx, tmp_path):
    out = tmp_path / "out"
    await ctx.parallelize([{"a": 1, "b": 2, "c": 3}], 1).save_as_csv_file(out)
    await ctx.parallelize([{"c": 4, "a": 5}], 1).save_as_csv_file(out, append=True)
    with pytest.raises(ValueError, match="column 'd'"):
        await ctx.parallelize([{"a": 1, "d": 2}]).save_as_csv_file(out, append=True)
    with pytest.raises(TypeError, match="columns="):
        await ctx.parallelize([(1, 2, 3)]).save_as_csv_file(out, append=True)
    assert sorted(texts(out)) == ["a,b,c\n1,2,3\n", "a,b,c\n5,,4\n"]


@pytest.mark.parametrize("columns", [None, ["day", "n", "t"]])
async def test_key_value_folders(ctx, tmp_path, columns):
    out = tmp_path / "out"
    rows = [{"day": 1, "n": "a"}, {"day": 2, "n": "b", "t": "c"}, {"day": 3, "t": "d"}]
    await ctx.parallelize(rows[:2]).save_as_csv_file(out, columns=columns, partition_by=["day"])
    await ctx.parallelize(rows[2:]).save_as_csv_file(out, columns=columns, partition_by=["day"], append=True)
    assert texts(out) == ["n,t\na,\n", "n,t\nb,c\n", "n,t\n,d\n"]
    assert await ctx.csv_file(out).collect() == [{"n": "", "t": ""} | row for row in rows]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"a": [1]}], {}, "column 'a' has a list"),
        ([{"a": b"x"}], {}, "column 'a' has a bytes"),
        ([(1, {})], {}, "column 1 has a dict"),
        ([{"a": "\ud800"}], {}, "column 'a' has text"),
        ([{1: 2}], {}, "must be a string"),
        ([{" a": 2}], {}, "column ' a'"),
        ([{}], {}, "no fields"),
        (["ab"], {}, "save_as_text_file"),
        ([(1,), {"a": 1}], {}, "columns="),
        ([{"a": 1}, (1,)], {}, "columns="),
        ([(1, 2)], {"columns": ["a"]}, "2 fields"),
        ([], {"columns": ["a", "a"]}, "2 columns are named 'a'"),
        ([], {"columns": "ab"}, "list of names"),
        ([], {"delimiter": "::"}, "delimiter"),
        ([], {"formulas": True}, "formulas"),
    ],
)
async def test_refusals_commit_nothing(inline_ctx, tmp_path, rows, options, message):
    for count in (1, 2):
        with pytest.raises((TypeError, ValueError), match=message):
            await inline_ctx.parallelize(rows, count).save_as_csv_file(tmp_path / "out", **options)
        assert not parts(tmp_path)


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+LOG10(3)", "@sum(1)", "-1+cmd|' /C calc'!A0"])
async def test_a_formula_needs_a_choice(inline_ctx, tmp_path, text):
    for row in ({"a": text}, {text: "a"}):
        with pytest.raises(ValueError, match='formulas="escape"'):
            await inline_ctx.parallelize([row]).save_as_csv_file(tmp_path / "a")
    for formulas, written in [("keep", text), ("escape", "'" + text)]:
        rdd = inline_ctx.parallelize([{text: text}, {"b": 1}], 2)
        await rdd.save_as_csv_file(tmp_path / formulas, formulas=formulas)
        assert await inline_ctx.csv_file(tmp_path / formulas).first() == {written: written, "b": ""}


async def test_numbers_phones_and_handles_are_no_formulas(inline_ctx, tmp_path):
    cells = [
        "-1.5e-7",
        "+1 (555) 010-2030",
        "+44(0)20 7946",
        "@ada",
        "@ada (she) | hi!",
        "-",
        "- milk",
        "a=b",
    ]
    rows = [{"a": cell} for cell in cells]
    await inline_ctx.parallelize(rows).save_as_csv_file(tmp_path / "out")
    assert await inline_ctx.csv_file(tmp_path / "out").collect() == rows
