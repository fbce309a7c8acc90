"""Sources that start as columns, or read only what is needed, give what they would have given whole."""

import csv
import gzip
import json
import operator
import random
import re
from datetime import date, datetime
from decimal import Decimal

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiordd

ROWS = 30_000


def event(n):
    return {"id": n, "kind": "abc"[n % 3], "cents": n * 7 % 1000, "note": "é" * (n % 2) + "x" * 40}


def padded(lines, ending="\n"):
    """Enough for a file to be read as columns."""
    return ending.join(lines).encode() + ending.encode()


def is_a(row):
    return row["kind"] == "a"


QUERIES = [
    lambda rows: rows.filter(is_a).map(lambda row: int(row["cents"])).sum(),
    lambda rows: rows.map(lambda row: (row.get("kind"), 1)).count_by_key(),
    lambda rows: rows.map(lambda row: row.get("cents", "none")).collect(),
    lambda rows: rows.map(lambda row: row["cents"]).collect(),
    lambda rows: rows.filter(lambda row: "cents" in row).count(),
    lambda rows: rows.map(lambda row: {**row, "id": 1}).map(lambda row: (row["id"], row["kind"])).collect(),
    lambda rows: rows.key_by(lambda row: row["kind"]).map_values(lambda row: row["id"]).collect(),
    lambda rows: rows.map(lambda row: (*"ab", row)).map(lambda three: three[2]["note"]).collect(),
    lambda rows: rows.filter(lambda row: re.match("a", row["kind"])).map(lambda row: row["id"]).collect(),
    lambda rows: rows.filter(is_a).map(len).collect(),
    lambda rows: rows.filter(is_a).collect(),
    lambda rows: rows.count(),
]


async def assert_same(fast, plain, read, queries=QUERIES):
    for number, query in enumerate(queries):
        found = []
        for ctx in (fast, plain):
            try:
                found.append(repr(await query(read(ctx))))
            except (aiordd.FileFormatError, KeyError, TypeError, ValueError, AttributeError) as error:
                found.append(type(error))
        assert (found[0] == found[1]) is True, number


ODD_LINES = [
    [],
    ['{"id": 1, "kind": "a", "note": ""}'],
    ['{"id": 1, "kind": "a", "note": ""}', '{"id": 2.5, "kind": null, "cents": null, "note": NaN}'],
    ['{"id": 1, "kind": "a", "cents": 1, "note": "\\ud800"} {"id": 2}', '{"id":', "3}"],
    ["[1]", '{"id": 99999999999999999999, "id": 1e2, "kind": "a", "cents": true, "note": {}}'],
]


@pytest.mark.parametrize("odd", ODD_LINES, ids=range(len(ODD_LINES)))
async def test_json(pctx, plain_ctx, tmp_path, odd):
    lines = [json.dumps(event(n), ensure_ascii=False) for n in range(ROWS)]
    (path := tmp_path / "a.jsonl").write_bytes(
        padded(lines[:9000] + odd + lines[9000:], "\r\n" if odd[1:] else "\n")
    )
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.json_lines(path, 2), QUERIES[:6] + QUERIES[-1:])
    await assert_same(
        pctx, plain_ctx, lambda ctx: ctx.text_file(path, 2).map(json.loads), QUERIES[:5] + QUERIES[8:9]
    )


async def test_a_blank_first_line_does_not_hide_a_line_with_two_values(pctx, tmp_path):
    lines = ["", '{"id": 1} {"id": 2}', *(json.dumps(event(n)) for n in range(ROWS))]
    (path := tmp_path / "a.jsonl").write_bytes(padded(lines))
    for rows in (pctx.json_lines(path), pctx.text_file(path).map(json.loads)):
        with pytest.raises(ValueError, match=r"line|Expecting value"):
            await rows.map(lambda row: row["id"]).sum()


async def test_a_line_that_is_skipped_is_skipped_whatever_is_read_of_it(pctx, tmp_path):
    lines = [json.dumps(event(n)) for n in range(ROWS)]
    (path := tmp_path / "a.jsonl").write_bytes(padded(lines) + b'{"id": 1, "note": "\xff"}\n')
    assert (
        await pctx.json_lines(path, on_error="skip", max_errors=1).map(lambda row: row["id"]).count() == ROWS
    )
    (path := tmp_path / "a.csv").write_bytes(padded(["a,b", *["1,2" + "0" * 80] * ROWS, "1,x"]))
    rows = pctx.csv_file(path, converters={"b": float}, on_error="skip", max_errors=1)
    assert await rows.map(lambda row: row["a"]).count() == ROWS


@pytest.mark.parametrize("converters", [None, {"cents": int, "id": lambda text: float(text or 0)}])
async def test_csv(pctx, plain_ctx, tmp_path, converters):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, event(0))
        writer.writeheader()
        writer.writerows(map(event, range(ROWS)))
        file.write(",,,\r\n\r\n")
        writer.writerows(map(event, range(ROWS)))
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.csv_file(path, 2, converters=converters))


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8-sig"), ("\r\n", "cp1252"), ("\r", "utf-16")])
async def test_text(pctx, tmp_path, ending, encoding):
    lines = [f" é{n} " * (n % 40) for n in range(ROWS // 2)]
    (path := tmp_path / "a.txt").write_bytes(ending.join(lines).encode(encoding))
    rdd = pctx.text_file(path, 3, encoding=encoding).map(lambda line: (len(line), line.strip()[:3]))
    assert "columns" in await rdd.explain()
    assert await rdd.collect() == [(len(line), line.strip()[:3]) for line in lines]


async def test_compressed_text_and_json(pctx, tmp_path):
    rng = random.Random(0)
    rows = [{"n": n, "noise": rng.randbytes(80).hex()} for n in range(ROWS)]
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(padded(map(json.dumps, rows)), 1))
    for rdd in (pctx.json_lines(path), pctx.text_file(path).map(json.loads)):
        numbers = rdd.map(lambda row: row["n"])
        assert "columns" in await numbers.explain()
        assert await numbers.collect() == list(range(ROWS))


@pytest.mark.parametrize(
    "numbers", [range(3_000_000), range(2**61, -(2**61), -(2**41) + 1), range(2**63, 2**63 + 2**21)]
)
async def test_range(pctx, numbers):
    rdd = pctx.range(numbers.start, numbers.stop, numbers.step)
    assert await rdd.sum() == sum(numbers)
    assert await rdd.map(lambda n: n * 5 % 7).sum() == sum(n * 5 % 7 for n in numbers)


async def test_parquet(pctx, plain_ctx, tmp_path):
    pq.write_table(pa.Table.from_pylist(list(map(event, range(900)))), tmp_path / "a.parquet", 200)
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.parquet_file(tmp_path))
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.parquet_file(tmp_path) + ctx.parallelize([event(1)]))
    pq.write_table(pa.table({"id": [1], "kind": ["a"]}), tmp_path / "b.parquet")
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.parquet_file(tmp_path))


def records_read(ctx):
    return max(ctx.jobs, key=lambda job: job.id).stages[-1].metrics.records_read


FILTERS = [
    (lambda row: row["id"] >= 800, 100),
    (lambda row: 100 <= row["id"] < 200 and row["kind"] == "a", 100),
    (lambda row: row["id"] in (5, 899) or row["id"] == 450, 300),
    (lambda row: row["day"] < date(2027, 2, 1), 100),
    (lambda row: row["name"] > "n7" and row["id"], 100),
    (lambda row: row["half"] == 3.0, 100),
    (lambda row: row["half"] != 3.0, 900),
    (lambda row: row["some"] == 0, 100),
    (lambda row: row["some"] in (None, -1), 900),
    (lambda row: not row["id"] > 5, 900),
    (lambda row: row["id"] > row["cents"], 900),
]


@pytest.mark.parametrize(("keep", "read"), FILTERS)
async def test_a_filter_skips_row_groups(pctx, tmp_path, keep, read):
    def more(n):
        half, some = (float("nan"), None) if n % 9 == 1 else (float(n // 100), n // 100)
        return {"day": date(2027, 1 + n // 100, 1), "name": f"n{n // 100}", "half": half, "some": some}

    rows = [event(n) | more(n) for n in range(900)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", 100)
    found = await pctx.parquet_file(tmp_path).filter(keep).map(lambda row: row["id"]).collect()
    assert found == [row["id"] for row in rows if keep(row)]
    assert records_read(pctx) == read


async def test_a_filter_skips_folders_unless_a_file_has_the_column_itself(pctx, tmp_path):
    rows = [{"day": date(2027, 1 + n % 3, 1), "n": n} for n in range(30)]
    await pctx.parallelize(rows).save_as_parquet_file(tmp_path / "t", partition_by=["day"])
    in_march = pctx.parquet_file(tmp_path / "t").filter(lambda row: row["day"].month == 3)
    assert (await in_march.count(), records_read(pctx)) == (10, 10)
    assert (
        await pctx.parquet_file(tmp_path / "t", columns=["n"]).filter(lambda row: "day" not in row).count()
        == 30
    )
    pq.write_table(pa.Table.from_pylist(rows[2:3]), tmp_path / "t/day=2027-01-01/own.parquet")
    assert await pctx.parquet_file(tmp_path / "t").filter(lambda row: row["day"].month == 3).count() == 11

    for kind in "ab":
        (tmp_path / f"c/kind={kind}").mkdir(parents=True)
        (tmp_path / f"c/kind={kind}/a.csv").write_bytes(padded(["note", *["x" * 40] * ROWS]))
    assert (await pctx.csv_file(tmp_path / "c").filter(is_a).count(), records_read(pctx)) == (ROWS, ROWS)


async def test_unneeded_pages_of_parquet_are_not_read(pctx, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(list(map(event, range(900)))), path)
    start = pq.read_metadata(path).row_group(0).column(3).dictionary_page_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 20)
    assert await pctx.parquet_file(path).count() == 900
    assert await pctx.parquet_file(path).map(lambda row: row["id"]).max() == 899
    again = pctx.parquet_file(path)
    ids = (pctx.parquet_file(path) + again).map(lambda row: row["id"])
    assert (await ids.count(), (await ids.explain()).count("reads 'id'")) == (1800, 2)
    with pytest.raises(aiordd.FileFormatError, match="damaged"):
        await pctx.parquet_file(path).collect()


@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows.map(lambda row: {**row, "twice": row["small"] * 2, "both": (1, row["small"])}),
        lambda rows: rows.filter(lambda row: row["small"] > 1),
        lambda rows: rows.sort_by(lambda row: -row["small"], num_partitions=1),
    ],
)
async def test_saved_types_do_not_depend_on_kernels(pctx, plain_ctx, tmp_path, steps):
    columns = {
        "small": pa.array([1, 2, 3], pa.int8()),
        "single": pa.array([0.1, None, float("inf")], pa.float32()),
        "label": pa.array(["a", "b", "a"]).dictionary_encode(),
        "long": pa.array(["a", None, ""], pa.large_string()),
        "none": pa.array([None] * 3, pa.string()),
        "price": pa.array([Decimal("1.50")] * 3, pa.decimal128(5, 2)),
        "at": pa.array([datetime(2027, 1, 4)] * 3, pa.timestamp("ms", "UTC")),
        "fine": pa.array([1, 2, 3], pa.timestamp("ns")),
        "tags": pa.array([[1], [], None], pa.list_(pa.int16())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    saved = []
    for ctx in (pctx, plain_ctx):
        await steps(ctx.parquet_file(tmp_path / "a.parquet", min_partitions=1)).save_as_parquet_file(
            tmp_path / str(id(ctx))
        )
        saved.append(pq.read_table(tmp_path / str(id(ctx))))
    assert saved[0].schema == saved[1].schema
    assert saved[0].to_pylist() == saved[1].to_pylist()


async def test_explain_says_what_runs_on_columns_and_why_not(pctx, tmp_path):
    pq.write_table(pa.Table.from_pylist([event(1)]), tmp_path / "a.parquet")
    pairs = pctx.parquet_file(tmp_path).filter(is_a).map(lambda row: (row["kind"], row["cents"]))
    totals = pairs.reduce_by_key(operator.add).map(lambda pair: (random.random(), pair)).reduce_by_key(max)
    said = [re.split(r"\s{2,}", line)[-1] for line in (await totals.explain()).splitlines() if line[0] == " "]
    assert said[:5] == [
        "workers, columns, reads 'cents', 'kind'",
        "workers, fused, columns",
        "workers, fused, columns",
        "workers, fused",
        "workers, columns",
    ]
    assert said[5].startswith("workers, fused, Python: it calls random")
    assert "does not merge by sums" in await pairs.reduce_by_key(operator.mul).explain()


ODD_VALUES = [
    b"",
    msgpack.packb({"id": 2**64 - 1, "kind": None, "cents": -0.0, "note": True}),
    msgpack.packb({"id": 1, "kind": "a", "cents": msgpack.Timestamp(1, 999), "note": b"x"}),
    msgpack.packb({"id": [1], "kind": "a", "cents": 1, "note": msgpack.ExtType(1, b"x")}),
    msgpack.packb({"id": 1, "kind": "a", "note": "", b"cents": 1, 2: 3}),
    msgpack.packb({"id": 1, "kind": "a", "cents": 0.1, "note": "x" * 100_000}, use_single_float=True),
    msgpack.packb([1]),
    b"\xc1",
]


@pytest.mark.parametrize("odd", ODD_VALUES, ids=range(len(ODD_VALUES)))
async def test_msgpack(pctx, plain_ctx, tmp_path, odd):
    usual = b"".join(msgpack.packb(event(n)) for n in range(ROWS // 2))
    (path := tmp_path / "events").write_bytes(usual + odd + usual)
    await assert_same(pctx, plain_ctx, lambda ctx: ctx.msgpack_file(path), [*QUERIES[2:4], QUERIES[5]])


async def test_msgpack_keys_need_not_be_text(pctx, tmp_path):
    path = tmp_path / "events"
    path.write_bytes(b"".join(msgpack.packb({**event(n), 1: 2, b"id": 3}) for n in range(ROWS)))
    rows = pctx.msgpack_file(path)
    assert await rows.map(lambda row: row["id"] * 0 + row[1] + row.get(b"id")).sum() == 5 * ROWS
    assert await (ids := rows.map(lambda row: row["id"])).collect() == list(range(ROWS))
    assert "reads 'id'" in await ids.explain()


@pytest.mark.parametrize("ending", [b"\xc1", msgpack.packb(event(0))[:-1], b"\x81"], ids=range(3))
async def test_damaged_msgpack_is_refused_at_the_damaged_record(pctx, plain_ctx, tmp_path, ending):
    whole = b"".join(msgpack.packb(event(n)) for n in range(ROWS))
    (path := tmp_path / "events").write_bytes(whole + ending)
    messages = set()
    for ctx in (pctx, plain_ctx):
        with pytest.raises(aiordd.FileFormatError) as caught:
            await ctx.msgpack_file(path).map(lambda row: row["id"]).sum()
        offset, problem = re.search(r"byte (\d+)(.*)", str(caught.value)).groups()
        assert int(offset) >= len(whole)
        messages.add(problem)
    assert len(messages) == 1


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
async def test_lists_in_a_key_value_folder_are_not_taken_for_dicts(inline_ctx, tmp_path, name):
    (tmp_path / "day=1").mkdir()
    line = "{},123456789\n" if name == "a.csv" else '["{}",123456789]\n'
    (tmp_path / "day=1" / name).write_text(line.format("day") + line.format("monday") * 200_000)
    rows = inline_ctx.csv_file(tmp_path, header=False) if name == "a.csv" else inline_ctx.json_lines(tmp_path)
    assert await rows.filter(lambda row: "day" not in row).count() == 200_000
    assert await rows.filter(lambda row: "day" in row).count() == 1


async def test_a_bound_may_come_from_a_helper_that_ignores_the_record(inline_ctx, tmp_path):
    def limit(record):
        _unused = record
        return 5

    pq.write_table(pa.table({"id": range(100)}), tmp_path / "a.parquet")
    assert await inline_ctx.parquet_file(tmp_path).filter(lambda row: row["id"] < limit(row)).count() == 5
