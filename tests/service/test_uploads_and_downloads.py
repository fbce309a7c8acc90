import asyncio
import codecs
import csv
import gzip
import http.client
import io
import os
import socket
import threading
from collections import UserList, deque
from decimal import Decimal
from types import SimpleNamespace

import httpx
import numpy
import pandas
import psutil
import pyarrow
import pyarrow.parquet
import pytest
from fastapi import FastAPI, UploadFile
from probes import until

import aiordd
from aiordd.fastapi import ContextDep, CSVResponse, NDJSONResponse, lifespan

TABLE = "id,city\n" + "".join(f"{n},Tromsø\n" for n in range(100))


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


async def download(response):
    async with client_of(response) as client:
        return await client.get("/")


async def rows_of(response):
    content = (await download(response)).content
    assert content.startswith(codecs.BOM_UTF8)
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True))


@pytest.mark.parametrize("rows", [3, 200_000])
async def test_an_upload_outlives_its_request_and_is_then_removed(tmp_path, rows):
    app, gate = FastAPI(), asyncio.Event()

    async def count_later(records):
        await gate.wait()
        return await records.map(lambda row: int(row["id"])).sum()

    @app.post("/")
    async def upload(ctx: ContextDep, file: UploadFile):
        await file.read(4)
        return ctx.submit(count_later(ctx.csv_file(file))).id

    content = "id,city\n" + "".join(f"{n},Oslo\n" for n in range(rows))
    async with lifespan(app, workers=2, scratch_dir=tmp_path), client_of(app) as client:
        before = os.listdir(tmp_path)
        ticket = (await client.post("/", files={"file": ("../../_a*.csv", content)})).json()
        gate.set()
        assert await app.state.aiordd.submission(ticket) == sum(range(rows))
        await until(lambda: os.listdir(tmp_path) == before)


async def test_an_uploads_name_is_shown_and_says_how_it_is_compressed(ctx):
    def upload(name, content):
        return UploadFile(io.BytesIO(content), filename=name)

    uploads = [upload("C:\\me\\a.gz", gzip.compress(b"1")), upload("/etc/b\n", b"2"), upload("b", b"3")]
    assert await ctx.text_file(uploads, with_path=True).collect() == [("a.gz", "1"), ("b", "2"), ("b", "3")]
    with pytest.raises(aiordd.FileFormatError, match=r"^bad\.jsonl"):
        await ctx.json_lines(upload("bad.jsonl", b"{")).count()
    assert await ctx.csv_file(upload(None, b"")).collect() == []


async def test_every_kind_of_binary_file(ctx, tmp_path):
    (plain := tmp_path / "t.csv").write_text(TABLE)
    (packed := tmp_path / "t.csv.gz").write_bytes(gzip.compress(TABLE.encode()))
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(TABLE)
    with open(tmp_path / "new", "w+b") as unflushed:
        unflushed.write(TABLE.encode())
        closed_early = ctx.csv_file(unflushed)
    expected = await ctx.csv_file(plain).collect()
    assert await closed_early.collect() == expected
    with plain.open("rb") as a, packed.open("rb") as b, gzip.open(packed) as c, open(reading, "rb") as d:
        for file in (a, b, c, d, io.BytesIO(TABLE.encode())):
            rows = ctx.csv_file(file, 3)
            assert await rows.collect() == await rows.collect() == expected
            assert not file.closed
        assert a.tell() == 0
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(expected), parquet := io.BytesIO())
    assert await ctx.parquet_file(parquet).collect() == expected
    with pytest.raises(TypeError, match='"rb"'):
        ctx.csv_file(io.StringIO(TABLE))


async def test_closing_the_context_removes_the_copy_and_dropping_the_rdd_frees_the_file(tmp_path):
    (path := tmp_path / "t.csv").write_text(TABLE)
    async with aiordd.Context(executor="inline", scratch_dir=tmp_path) as ctx:
        with path.open("rb") as file:
            ctx.csv_file(file)
        assert str(path) not in [file.path for file in psutil.Process().open_files()]
        assert await (kept := ctx.csv_file(io.BytesIO(TABLE.encode()))).count() == 100
    assert (os.listdir(tmp_path), kept.name) == (["t.csv"], None)


async def test_a_download_has_one_header_and_every_row_under_it(ctx):
    def row(n):
        return (
            {"n": n, "text": f'é,"{n}"\r\n;'} if n < 3000 else {"text": "x", "n": n} if n < 6000 else {"n": n}
        )

    header, *rows = await rows_of(CSVResponse(ctx.range(9000, num_slices=3).map(row)))
    assert header == ["n", "text"]
    assert rows == [[str(n), row(n).get("text", "")] for n in range(9000)]


async def test_columns_tuples_tables_and_no_rows(ctx):
    pairs, dicts = ctx.parallelize([(1, "a"), (2, None)]), ctx.parallelize([{"a": 1}, {"b": 2, "c": 3}])
    assert await rows_of(CSVResponse(pairs)) == [["1", "a"], ["2", ""]]
    assert await rows_of(CSVResponse(pairs, columns=["n", "s"], delimiter=";")) == [["n;s"], ["1;a"], ["2;"]]
    assert await rows_of(CSVResponse(dicts, columns=["b", "a"])) == [["b", "a"], ["", "1"], ["2", ""]]
    assert await rows_of(CSVResponse(ctx.from_arrow(pyarrow.table({"n": [1, 2]})))) == [["n"], ["1"], ["2"]]
    assert await rows_of(CSVResponse(ctx.empty_rdd(), columns=["n"])) == [["n"]]
    assert await rows_of(CSVResponse(ctx.empty_rdd())) == []
    for slices in (1, 2):
        with pytest.raises(ValueError, match=r"the key 'b'.*columns="):
            await download(CSVResponse(ctx.parallelize([{"a": 1}, {"b": 2}], slices)))


async def test_formulas_stay_text_and_numbers_stay_numbers(inline_ctx):
    formulas, others = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"], ["-1,5", Decimal("-1E+3"), -2, "a=b", "-"]
    cells = inline_ctx.parallelize([{"=name": cell} for cell in formulas + others])
    escaped = ["'=name", *("'" + text for text in formulas), *map(str, others)]
    assert await rows_of(CSVResponse(cells)) == [[text] for text in escaped]
    assert (await rows_of(CSVResponse(cells, formulas="keep")))[:2] == [["=name"], ["=1+1"]]


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("sales 2027.csv", 'filename="sales 2027.csv"'),
        ('../å"\r\n;.csv', "filename=\"___.csv\"; filename*=UTF-8''%C3%A5%22%3B.csv"),
        ("/", 'filename="download.csv"'),
    ],
)
async def test_a_file_name_is_safe(inline_ctx, name, header):
    headers = (await download(CSVResponse(inline_ctx.empty_rdd(), filename=name))).headers
    assert headers["content-disposition"] == f"attachment; {header}"
    assert headers["content-type"] == "text/csv; charset=utf-8"


async def respond(response, send):
    scope = {"type": "http", "method": "GET", "headers": [], "asgi": {"spec_version": "2.4"}}
    await response(scope, asyncio.Event().wait, send)


@pytest.mark.parametrize("kind", [CSVResponse, NDJSONResponse])
@pytest.mark.parametrize("sent_before", [0, 1, 5])
async def test_a_client_that_leaves_under_asgi_2_4_ends_the_job_quietly(ctx, kind, sent_before):
    async def send(message):
        if len(sent) == sent_before:
            raise OSError("the client left")
        sent.append(message)

    sent = []
    await respond(kind(ctx.range(10**12).map(lambda n: {"n": n})), send)
    assert ctx.jobs[-1].state == "cancelled"


@pytest.mark.parametrize("good", [0, 1])
async def test_a_failed_download_is_never_taken_for_a_whole_one(ctx, good):
    async def rows():
        for n in range(good):
            yield {"n": n}
            await until(lambda: sent.qsize())
        raise OSError("the database left")

    sent = asyncio.Queue()
    with pytest.raises(OSError, match="database"):
        await respond(CSVResponse(ctx.from_generators([rows]), columns=["n"]), sent.put)
    assert sent.empty() == (not good)
    if good:
        body = b"".join(sent.get_nowait().get("body", b"") for _ in range(sent.qsize()))
        with pytest.raises(csv.Error):
            list(csv.reader(body.decode().splitlines(), strict=True))


@pytest.mark.heavy
async def test_on_a_cluster_this_machines_files_are_used_on_the_loop(ray_ctx, tmp_path):
    ids = ray_ctx.csv_file(io.BytesIO(TABLE.encode())).map(lambda row: (int(row["id"]),))
    assert await rows_of(CSVResponse(ids)) == [[str(n)] for n in range(100)]
    with pytest.raises(ValueError, match='on="threads"'):
        ids.map(sum, memo=aiordd.Memo(tmp_path / "memo", "v1"))
    assert await ids.map(sum, on="threads", memo=aiordd.Memo(tmp_path / "memo", "v1")).sum() == 4950


async def test_a_stream_that_stops_short_is_not_taken_for_the_whole(ctx):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"a\n")
        ours.setblocking(False)
        with ours.makefile("rb") as stream, pytest.raises(BlockingIOError, match="non-blocking"):
            await ctx.text_file(stream).collect()
        ours.setblocking(True)
        theirs.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\na\nb\n")
        theirs.close()
        with http.client.HTTPResponse(ours) as response, pytest.raises(ConnectionError, match="96 bytes"):
            response.begin()
            await ctx.text_file(response).collect()


async def test_two_sources_of_one_file_object_each_get_all_of_it_or_an_error(inline_ctx):
    with gzip.open(io.BytesIO(gzip.compress((b"x" * 999 + b"\n") * 5000))) as file:
        assert await asyncio.gather(*(inline_ctx.text_file(file).count() for _ in range(3))) == [5000] * 3
    reading, writing = os.pipe()
    os.write(writing, b"a\n")
    os.close(writing)
    with open(reading, "rb") as pipe:
        one, other = inline_ctx.text_file(pipe), inline_ctx.text_file(pipe)
        assert await one.collect() == ["a"]
        with pytest.raises(OSError, match="cannot start again"):
            await other.collect()


async def test_a_cancelled_job_does_not_wait_for_a_silent_stream(tmp_path):
    class Silent:
        def read(self, size):
            asked.set()
            answered.wait(60)
            returned.set()
            return b""

    asked, answered, returned = threading.Event(), threading.Event(), threading.Event()
    async with aiordd.Context(executor="inline", scratch_dir=tmp_path) as ctx:
        job = asyncio.create_task(ctx.text_file(Silent()).count())
        await until(asked.is_set)
        job.cancel()
        await asyncio.wait([job])
    assert (returned.is_set(), os.listdir(tmp_path)) == (False, [])
    answered.set()


async def test_json_lines_take_what_an_ordinary_response_does(inline_ctx):
    record = {"mean": numpy.mean([1, 2]), "name": numpy.str_("é"), "counts": {True: 3, None: 4}}
    response = await download(NDJSONResponse(inline_ctx.parallelize([record])))
    assert response.json() == {"mean": 1.5, "name": "é", "counts": {"true": 3, "null": 4}}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (numpy.array(["US", "GB"]), ["US", "GB"]),
        (numpy.array([]), []),
        (numpy.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (numpy.int64(3), 3),
        (numpy.datetime64("2027-01-04T00:00:00.000000001"), "2027-01-04T00:00:00.000000001"),
        ([pandas.NA, pandas.NaT, pandas.Timestamp("2027-01-04")], [None, None, "2027-01-04T00:00:00"]),
        (pandas.Index(["US", "GB"]), ["US", "GB"]),
        (pandas.Series([1, 2], ["a", "b"]), {"a": 1, "b": 2}),
        (UserList(["US", "GB"]), ["US", "GB"]),
        (deque([numpy.array(["US"])]), [["US"]]),
        (SimpleNamespace(keys=["a"]), {"keys": ["a"]}),
        (SimpleNamespace(codes=numpy.array(["US"])), {"codes": ["US"]}),
    ],
)
async def test_json_lines_keep_arrays_and_missing_values(inline_ctx, value, expected):
    assert (await download(NDJSONResponse(inline_ctx.parallelize([[value]])))).json() == [expected]


@pytest.mark.parametrize("partitions", [1, 2])
async def test_an_empty_dict_is_a_row_of_empty_cells(inline_ctx, partitions):
    response = await download(CSVResponse(inline_ctx.parallelize([{"a": 1, "b": 2}, {}], partitions)))
    assert response.content.decode("utf-8-sig") == 'a,b\n1,2\n"",\n'
