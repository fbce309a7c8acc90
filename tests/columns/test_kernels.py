"""Functions give the same values, types and errors on columns as in plain Python."""

import linecache
import math
import random
import runpy

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from grammar import functions, in_python, outcome, table, without_failures


async def collected(ctx, step, function, rows):
    try:
        return repr(await getattr(ctx.from_arrow(rows, 1), step)(function).collect())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("seed", range(4))
async def test_random_functions_give_pythons_answer(inline_ctx, plain_ctx, tmp_path, seed):
    rng = random.Random(seed)
    for step, source, function in functions(rng, 120, tmp_path):
        rows = table(rng, rng.randint(1, 9))
        for some in (rows, without_failures(step, function, rows)):
            expected = outcome(in_python, step, function, some.to_pylist())
            assert await collected(inline_ctx, step, function, some) == expected, source
        assert await collected(plain_ctx, step, function, some) == expected, source


async def test_every_character_is_white_space_or_not_as_in_python(inline_ctx):
    texts = [f"{c}a{c}b{c}" for c in map(chr, range(0x3100))]
    for some in (texts[:128], texts[:28], texts):
        rdd = inline_ctx.from_arrow(pa.table({"s": some}), 1)
        found = await rdd.map(lambda row: (row["s"].split(), row["s"].strip(), row["s"].upper())).collect()
        assert found == [(text.split(), text.strip(), text.upper()) for text in some]


def mark(pair):
    pair[0]["tags"].append("seen")
    return pair


SHARED = {"a": {"tags": []}}


@pytest.mark.parametrize(
    "twice",
    [
        lambda row: (row, row),
        lambda row: (row, row["tags"]),
        lambda row: ({**row}, {**row}),
        lambda row: [row, row],
    ],
)
async def test_an_object_that_a_record_holds_twice_stays_one_object(inline_ctx, twice):
    rows = pa.table({"tags": [["a"], []]})
    found = await inline_ctx.from_arrow(rows, 1).map(twice).map(mark).collect()
    assert found == [mark(twice(row)) for row in rows.to_pylist()]


def with_total(row):
    price = row["n"] * 2
    row["total"] = price + 1
    row["n"] = row["total"]
    return row


def through_an_alias(row):
    same = row
    row["n"] = 5
    return same


def inside_a_tuple(row):
    pair = (row, 1)
    row["n"] = 5
    return pair


def inside_itself(row):
    row["all"] = [row]
    return len(row["all"][0])


def with_more_names(row):
    names = ["n"]
    _ = names.append("m")
    return {name: row.get(name) for name in names}


def lazily(row):
    source = {"n": 0}
    values = (source[name] for name in ["n"])
    source = row
    return list(values)


@pytest.mark.parametrize(
    "steps",
    [
        *(
            lambda rdd, f=f: rdd.map(f)
            for f in (through_an_alias, inside_a_tuple, inside_itself, lazily, with_more_names)
        ),
        lambda rdd: rdd.map(with_total),
        lambda rdd: rdd.map(with_total).map(lambda row: row["m"]),
        lambda rdd: rdd.map(lambda row: (with_total(row)["n"], row["n"])),
        lambda rdd: rdd.filter(with_total),
        lambda rdd: rdd.filter(with_total).map(lambda row: row["total"]),
        lambda rdd: rdd.key_by(lambda row: 0).map_values(with_total),
        lambda rdd: rdd.key_by(with_total).values(),
        lambda rdd: rdd.map(lambda row: (row, row)).map_values(with_total),
        lambda rdd: rdd.key_by(lambda row: row).map_values(with_total),
    ],
)
async def test_a_function_that_sets_a_field(inline_ctx, plain_ctx, tmp_path, steps):
    pq.write_table(pa.table({"n": [1, 2], "m": [3, 4]}), tmp_path / "a.parquet")
    found = [await steps(ctx.parquet_file(tmp_path)).collect() for ctx in (inline_ctx, plain_ctx)]
    assert repr(found[0]) == repr(found[1])


@pytest.mark.parametrize(
    "function",
    [
        with_total,
        lambda row: row | {"total": row["n"]},
        lambda row: dict(row, total=row["n"]),
        lambda row: {**{name: row[name] for name in ("n",)}, "total": 1},
        lambda row: {"total": any(row[name] > 1 for name in ("n",))},
    ],
)
async def test_the_usual_ways_to_add_a_field_run_on_columns(inline_ctx, tmp_path, function):
    pq.write_table(pa.table({"n": [1, 2], "m": [3, 4]}), tmp_path / "a.parquet")
    plan = await inline_ctx.parquet_file(tmp_path).map(function).map(lambda row: row["total"]).explain()
    assert "reads 'n'" in plan
    assert "'m'" not in plan
    assert "Python" not in plan


@pytest.mark.parametrize(
    "kind",
    [
        *(
            pa.timestamp(unit, zone)
            for unit in ("s", "us")
            for zone in (None, "UTC", "Europe/Oslo", "-03:30")
        ),
        *(pa.duration("ms"), pa.date32()),
    ],
    ids=str,
)
async def test_times_become_what_arrow_makes_of_them(inline_ctx, kind):
    # Oslo's clocks show the two in the middle alike.
    seconds = [0, -1, None, 1824942600, 1824946200, -(10**10), 10**11]
    each = {"s": 1, "ms": 10**3, "us": 10**6, "D": 1 / 86_400}[getattr(kind, "unit", "D")]
    column = pa.array([n and int(n * each) + 1 for n in seconds], kind)
    rows = inline_ctx.from_arrow(pa.table({"at": column}), 1)
    assert repr(await rows.map(lambda row: row["at"]).collect()) == repr(column.to_pylist())


async def test_a_row_that_fails_comes_after_the_rows_before_it(pctx):
    rdd = pctx.from_arrow(pa.table({"n": [4, 2, 0, 1]}), 1).map(lambda row: 8 // row["n"])
    assert await rdd.take(2) == [2, 4]
    with pytest.raises(ZeroDivisionError) as caught:
        await rdd.collect()
    assert "test_kernels.py" in "".join(caught.value.__notes__)


async def test_a_step_sees_what_it_captured_at_its_first_action(pctx):
    field = "a"
    rdd = pctx.from_arrow(pa.table({"a": [1], "b": [2]})).map(lambda row: row.get(field))
    assert await rdd.collect() == [1]
    field = "b"
    assert await rdd.collect() == [1]


async def test_a_function_from_a_notebook_cell_runs_on_columns(pctx, monkeypatch):
    source, names = "double = lambda row: row['n'] * 2\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell-7>", (len(source), None, [source], "<cell-7>"))
    exec(compile(source, "<cell-7>", "exec"), names)
    # The other column has no Python form, so the Python loop would fail.
    rows = pa.table({"n": [4], "far": pa.array([2**62], pa.timestamp("us"))})
    assert await pctx.from_arrow(rows).map(names["double"]).collect() == [8]


async def test_a_list_from_parquet_that_a_record_holds_twice_stays_one_list(inline_ctx, tmp_path):
    pq.write_table(pa.table({"tags": [["a"]]}), tmp_path / "a.parquet")
    both = inline_ctx.parquet_file(tmp_path).map(lambda row: (row, row.get("tags", None)))
    assert await both.map(mark).values().collect() == [["a", "seen"]]


async def test_a_nan_in_a_tuple_equals_itself(inline_ctx):
    rows = inline_ctx.from_arrow(pa.table({"f": [math.nan]}))
    assert await rows.map(lambda row: (row["f"], 1) < (row["f"], 2)).collect() == [True]


@pytest.mark.parametrize("inner", ["return {}", "if row['n'] > 9:\n            return {}"])
async def test_a_function_of_very_many_ifs_is_called_as_it_is(inline_ctx, tmp_path, inner):
    tests = "".join(f"    if row['n'] == {n}:\n        {inner.format(-n)}\n" for n in range(400))
    (path := tmp_path / "long.py").write_text(f"def choose(row):\n{tests}")
    rows = inline_ctx.from_arrow(pa.table({"n": [399] * 3000}), 1)
    assert await rows.map(runpy.run_path(str(path))["choose"]).distinct().collect() == [-399]


@pytest.mark.parametrize(
    "body",
    [
        "".join(f"\n if row['k'] == {n}: return {n}.5" for n in range(40)) + "\n return 0",
        "return all(row['k'] != n for n in NUMBERS) and 1 // (row['k'] - 99)",
        "return " + " or ".join(f"row['k'] == {n}" for n in range(350)),
        "return " + " or ".join(f"row['k'] == {n}" for n in range(90)),
    ],
    ids=["mixed types", "error", "too long", "long"],
)
async def test_long_chains_of_branches_give_pythons_answer(inline_ctx, tmp_path, body):
    (path := tmp_path / "chain.py").write_text(f"NUMBERS = list(range(40))\ndef chain(row): {body}\n")
    chain, rows = runpy.run_path(str(path))["chain"], pa.table({"k": range(100)})
    assert await collected(inline_ctx, "map", chain, rows) == outcome(
        in_python, "map", chain, rows.to_pylist()
    )
