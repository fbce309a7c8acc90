"""Reads and saves through a proxy that loses replies, throttles and cuts bodies."""

import io
import random
import threading
import time
from email.utils import formatdate
from urllib.parse import unquote

import pyarrow
import pytest
from files.conftest import Handler, serving
from files.faulty_proxy import at_random, faulty_proxy, first
from files.test_partitioned_commits import MODES, NEW, OLD, save, values
from pyarrow import parquet

import aiordd
from aiordd.formats import FileChangedError

LINES = [f"line {n}" for n in range(80_000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda *args, **kwargs: 0)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("aiordd.fs.requests._FIRST_WAIT", 0)


@pytest.fixture
def proxy(s3, s3_server):
    with faulty_proxy(s3_server) as proxy:
        proxy.options = {"storage_options": {**s3.options, "endpoint_url": proxy.url}}
        yield proxy


def writes_marker(request):
    return request.command == "PUT" and request.path.endswith("_COMMITTING")


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 28), marks=pytest.mark.heavy)], ids=str)
@pytest.mark.timeout(300)
async def test_saves_to_s3_through_seeded_faults(inline_ctx, s3, proxy, seeds):
    direct, outcomes = {"storage_options": s3.options}, set()
    for seed in seeds:
        mode, chance = list(MODES)[seed % 4], random.Random(seed)
        out, (options, before, after) = f"{s3.url}/{seed}", MODES[mode]
        if before:
            await save(inline_ctx, OLD, out, **direct)
        start = chance.randrange(70)
        proxy.fault = at_random(seed, range(start, start + chance.choice([0, 10, 1000])))
        try:
            await save(inline_ctx, NEW, out, **options, **proxy.options)
            outcomes.add("saved")
        except OSError as error:
            assert out in str(error)
            outcomes.add(type(error))
            after = before
        await save(inline_ctx, [{"d": 9, "c": "z", "v": 9}], out, append=True, **direct)
        assert await values(inline_ctx, out, **direct) == [*after, 9], seed
        assert [name for name in s3.client.find(out) if "/_" in name] == [f"{out[5:]}/_SUCCESS"]
    assert outcomes > {"saved"}
    assert len(proxy.faults) > 10 * len(seeds)


async def test_reads_from_s3_through_seeded_faults(inline_ctx, s3, proxy):
    s3.client.pipe({f"{s3.bucket}/in/a": TEXT} | {f"{s3.bucket}/in/b{n:02}": b"%d" % n for n in range(20)})
    for seed in range(3):
        proxy.fault = at_random(seed)
        found = await inline_ctx.text_file(f"{s3.url}/in", 3, **proxy.options).collect()
        assert found == [*LINES, *map(str, range(20))]
    assert len(proxy.faults) > 10


@pytest.mark.parametrize("mode", ["ranges", "plain", "unsized", "short", "no total"])
async def test_http_reads_through_seeded_faults(inline_ctx, web, mode):
    web.files["a"] = TEXT
    with faulty_proxy(web.url) as proxy:
        for seed in range(100):
            proxy.fault = at_random(seed)
            assert await inline_ctx.text_file(f"{proxy.url}/{mode}/a", 3).collect() == LINES
            if len(proxy.faults) >= 10:
                return
    pytest.fail("too few faults")


async def test_webhdfs_through_seeded_faults(inline_ctx, hdfs, monkeypatch):
    monkeypatch.setattr("aiordd.nodes.io.saving.MB", 1)
    monkeypatch.setattr("aiordd.fs.remote.remote_files.RemoteFileSystem.request_size", 50)
    with faulty_proxy(hdfs.url.replace("webhdfs", "http")) as proxy:
        out = proxy.url.replace("http", "webhdfs") + "/out"
        for seed in range(3):
            proxy.fault = at_random(seed)
            await inline_ctx.range(seed, 200, num_slices=2).save_as_json_lines(out, overwrite=True)
            assert await inline_ctx.json_lines(out).collect() == list(range(seed, 200))
    assert len(proxy.faults) > 25


@pytest.mark.parametrize("faults", [["500 after"], ["reply lost"] * 6, [501]], ids=str)
async def test_a_save_knows_its_own_marker_and_does_without_conditions(inline_ctx, s3, proxy, faults):
    await save(inline_ctx, OLD, f"{s3.url}/out", **proxy.options)
    proxy.fault = first(faults, lambda request: writes_marker(request) and request.headers["If-None-Match"])
    await save(inline_ctx, NEW, f"{s3.url}/out", overwrite=True, **proxy.options)
    assert proxy.faults
    assert await values(inline_ctx, f"{s3.url}/out", **proxy.options) == [3, 4]
    assert len(s3.client.find(s3.bucket)) == 3


async def test_a_marker_that_cannot_be_removed_fails_no_save(inline_ctx, s3, proxy, caplog):
    proxy.fault = first([500] * 6, lambda r: r.command == "DELETE" and r.path.endswith("_COMMITTING"))
    for rows in (OLD, NEW):
        await save(inline_ctx, rows, f"{s3.url}/out", append=True, **proxy.options)
    assert "_COMMITTING remains" in caplog.text
    assert await values(inline_ctx, f"{s3.url}/out", **proxy.options) == [1, 2, 3, 4]


async def test_the_reply_to_a_multipart_upload_is_lost(inline_ctx, s3, proxy):
    proxy.fault = first(["reply lost"], lambda r: r.command == "POST" and "uploadId" in r.path)
    await (
        inline_ctx.range(17, num_slices=1)
        .map(lambda _: "x" * 2**20)
        .save_as_text_file(s3.url, **proxy.options)
    )
    assert proxy.faults
    assert s3.client.size(f"{s3.bucket}/part-00000") == 17 * (2**20 + 1)


@pytest.mark.parametrize("count", [3, 70, pytest.param(1000, marks=pytest.mark.heavy)])
async def test_a_small_object_takes_one_request(pctx, s3, proxy, count):
    s3.client.pipe({f"{s3.bucket}/in/{n}": b"1\n2\n" for n in range(count)})
    proxy.fault = first([503] * 3, lambda request: request.command == "HEAD")
    for source, records in {pctx.json_lines: 2, pctx.csv_file: 1}.items():
        rdd = source(f"{s3.url}/in", **proxy.options)
        await rdd.get_num_partitions()
        proxy.requests.clear()
        assert await rdd.count() == count * records
        assert [(r.command, "If-Match" in r.headers) for r in proxy.requests] == [("GET", True)] * count


@pytest.mark.parametrize(
    ("count", "kept", "requests"),
    [(3, 10**6, 3), (70, 10**6, 70), (3, 0, 6), pytest.param(1000, 10**7, 1000, marks=pytest.mark.heavy)],
)
async def test_a_small_parquet_object_takes_one_request(s3, proxy, monkeypatch, count, kept, requests):
    monkeypatch.setattr("aiordd.nodes.io.parquet_files._KEPT_BYTES", kept)
    for n in range(count):
        parquet.write_table(pyarrow.table({"ab"[n % 2]: [n]}), file := io.BytesIO())
        s3.client.pipe_file(f"{s3.bucket}/in/{n}", file.getvalue())
    async with aiordd.Context(workers=2, max_result_size=1000) as ctx:
        rdd = ctx.parquet_file(f"{s3.url}/in", **proxy.options)
        await rdd.get_num_partitions()
        proxy.requests.clear()
        assert await rdd.map(lambda row: row["a"] or row["b"] or 0).sum() == sum(range(count))
    assert len(proxy.requests) == requests


async def test_the_folder_of_many_named_parts_is_checked_once(inline_ctx, s3, proxy):
    names = [f"{s3.bucket}/in/part-{n}" for n in range(20)]
    s3.client.pipe(dict.fromkeys(names, b"1"))
    assert await inline_ctx.text_file([f"s3://{name}" for name in names], **proxy.options).count() == 20
    assert len([request for request in proxy.requests if request.path.endswith("/_delta_log")]) == 1


async def test_an_append_does_not_list_the_whole_table(inline_ctx, s3, proxy):
    s3.client.pipe({f"{s3.bucket}/t/d={d}/part-00000.csv": b"a,b\n1,2\n" for d in range(10)})
    rows = inline_ctx.parallelize([{"d": 10, "b": 3}], 1)
    await rows.save_as_csv_file(f"{s3.url}/t", partition_by=["d"], append=True, **proxy.options)
    assert not [request for request in proxy.requests if "d=5" in unquote(request.path)]
    assert list(s3.client.cat(f"{s3.bucket}/t/d=10/*").values()) == [b"a,b\n,3\n"]


async def test_a_download_that_differs_after_a_cut_is_refused(inline_ctx):
    bodies, begun = iter([b"", TEXT[:500_000], TEXT.upper()]), threading.Event()

    async def note(line):
        begun.set()

    class Changing(Handler):
        def do_GET(self):
            self.reply(200, body := next(bodies), Content_Length=len(TEXT))
            if body:
                begun.wait(60)

    with serving(Changing) as host, pytest.raises(FileChangedError):
        await inline_ctx.text_file(f"http://{host}/a").foreach(note)


@pytest.mark.parametrize(
    ("wait", "tries", "cause"),
    [
        ("0", 7, "429"),
        ("3600", 1, "wait of 3600 s"),
        (formatdate(time.time() + 7200, usegmt=True), 1, "wait of"),
    ],
    ids=["bounded", "seconds", "date"],
)
async def test_http_retries_are_bounded(inline_ctx, wait, tries, cause):
    requests = []

    class Busy(Handler):
        def do_GET(self):
            requests.append(self.path)
            self.reply(429, Retry_After=wait)

    with serving(Busy) as host, pytest.raises(OSError, match=f"{host}/a.*{cause}"):
        await inline_ctx.text_file(f"http://{host}/a").count()
    assert len(requests) == tries


async def test_retry_after_is_honoured(inline_ctx):
    times = []

    class Busy(Handler):
        def do_GET(self):
            times.append(time.monotonic())
            self.reply(200, b"a") if times[1:] else self.reply(503, Retry_After=1)

    with serving(Busy) as host:
        assert await inline_ctx.text_file(f"http://{host}/a").collect() == ["a"]
    assert times[1] - times[0] >= 1
