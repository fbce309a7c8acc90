import gzip
import traceback
import uuid
import zipfile

import fsspec
import pytest

import aiordd
from aiordd.formats import FileChangedError, UnfinishedOutputError

LINES = [f"line {n}" for n in range(80_000)]
TEXT = "\n".join(LINES).encode()


@pytest.mark.parametrize(("mode", "partitions"), [("ranges", 3), ("plain", 1), ("unsized", 1)])
async def test_http_with_and_without_range(ctx, web, mode, partitions):
    web.files.update({"a": TEXT, "a.gz": gzip.compress(TEXT), "empty": b"", "t.csv": b'a,b\n1,"x\ny"\n'})
    rdd = ctx.text_file(f"{web.url}/{mode}/a", 3, storage_options={"headers": {"X-Team": "data"}})
    assert await rdd.get_num_partitions() == partitions
    assert await rdd.collect() == LINES
    assert {request["X-Team"] for request in web.requests} == {"data"}
    assert await ctx.text_file(f"{web.url}/{mode}/a.gz?signature=1").count() == len(LINES)
    assert await ctx.text_file(f"{web.url}/{mode}/{{empty,a}}").take(1) == LINES[:1]
    assert await ctx.csv_file(f"{web.url}/{mode}/t.csv", 4).collect() == [{"a": "1", "b": "x\ny"}]
    web.files["a"] = TEXT.upper()
    with pytest.raises(FileChangedError):
        await rdd.count()


@pytest.mark.parametrize("mode", ["ranges", "unsized"])
async def test_parquet_over_http(inline_ctx, web, tmp_path, mode):
    rows = [{"n": n} for n in range(30_000)]
    await inline_ctx.parallelize(rows, 1).save_as_parquet_file(tmp_path)
    web.files["t"] = (tmp_path / "part-00000.parquet").read_bytes()
    assert await inline_ctx.parquet_file(f"{web.url}/{mode}/t", 2).collect() == rows


@pytest.mark.parametrize(("mode", "kind"), [("ranges", FileNotFoundError), ("forbidden", PermissionError)])
async def test_credentials_stay_out_of_errors_and_paths(inline_ctx, web, mode, kind):
    secret = "hunter" + "2"
    rdd = inline_ctx.text_file(f"http://me:{secret}@{web.host}/{mode}/a?token={secret}")
    with pytest.raises(kind, match=f"{web.host}/{mode}/a") as caught:
        await rdd.count()
    assert secret not in "".join(traceback.format_exception(caught.value)) + repr(rdd)
    web.files["a"] = b"x"
    found = inline_ctx.text_file(f"http://me:{secret}@{web.host}/ranges/a?token={secret}", with_path=True)
    assert await found.collect() == [(f"{web.url}/ranges/a", "x")]
    assert secret not in repr(await found.node.get_partitions())


async def test_http_is_read_only(inline_ctx, web):
    with pytest.raises(OSError, match="reading only"):
        await inline_ctx.range(1).save_as_text_file(f"{web.url}/ranges/out")


async def test_s3_reading(ctx, s3):
    s3.client.pipe(
        {f"{s3.bucket}/in/{name}": data for name, data in {"a": TEXT, "_x": b"no", "d/e": b"e"}.items()}
    )
    s3.client.pipe_file(f"{s3.bucket}/in/b[1].gz", gzip.compress(b"b"))
    options = {"storage_options": s3.options}
    rdd = ctx.text_file(f"{s3.url}/in", 3, recursive=True, **options)
    assert await rdd.collect() == [*LINES, "b", "e"]
    assert await ctx.text_file(f"{s3.url}/*/{{b*,d}}", with_path=True, **options).collect() == [
        (f"{s3.url}/in/b[1].gz", "b"),
        (f"{s3.url}/in/d/e", "e"),
    ]
    s3.client.pipe_file(f"{s3.bucket}/in/a", b"shorter")
    with pytest.raises(FileChangedError, match="in/a"):
        await rdd.count()


async def test_options_of_a_context_by_protocol(s3, web):
    s3.client.pipe_file(f"{s3.bucket}/a", b"stored")
    web.files["a"] = b"served"
    async with aiordd.Context(executor="inline", storage_options={"s3": s3.options}) as ctx:
        assert await ctx.text_file([f"{s3.url}/a", f"{web.url}/ranges/a"]).collect() == ["stored", "served"]


async def test_s3_output_is_all_or_nothing(ctx, s3):
    out, options = f"{s3.url}/out[1]", {"storage_options": s3.options}
    await ctx.parallelize("abc", 3).save_as_text_file(out, **options)
    with pytest.raises(ZeroDivisionError):
        await (
            ctx.parallelize([1, 0], 2).map(lambda n: 1 / n).save_as_text_file(out, overwrite=True, **options)
        )
    await (
        ctx.text_file(out, **options)
        .map(str.upper)
        .coalesce(1)
        .save_as_text_file(out, overwrite=True, **options)
    )
    assert s3.client.find(s3.bucket) == [f"{s3.bucket}/out[1]/_SUCCESS", f"{s3.bucket}/out[1]/part-00000"]
    assert await ctx.text_file(out, **options).collect() == ["A", "B", "C"]


async def test_a_failed_s3_upload_is_aborted(inline_ctx, s3):
    rdd = inline_ctx.parallelize(range(20, -1, -1), 1).map(lambda n: "x" * (1 << 20) * (n // n))
    with pytest.raises(ZeroDivisionError):
        await rdd.save_as_text_file(f"{s3.url}/out", storage_options=s3.options)
    assert not s3.client.find(s3.bucket)
    assert not s3.client.list_multipart_uploads(s3.bucket)


@pytest.mark.parametrize("then", ["recover", "append"])
async def test_an_outage_in_mid_commit_on_s3(inline_ctx, s3, monkeypatch, then):
    out, options = f"{s3.url}/out", {"storage_options": s3.options}
    await inline_ctx.parallelize("ab", 2).save_as_json_lines(out, **options)
    copy, allowed = type(s3.client)._cp_file, iter(range(4))

    async def unreliable(*args, **kwargs):
        if next(allowed, None) is None:
            raise OSError("outage")
        await copy(*args, **kwargs)

    with (
        monkeypatch.context() as patch,
        pytest.raises(UnfinishedOutputError, match=r"outage.*recover_output"),
    ):
        patch.setattr(type(s3.client), "_cp_file", unreliable)
        await inline_ctx.parallelize("xyz", 3).save_as_json_lines(out, overwrite=True, **options)
    assert {b'"a"\n', b'"b"\n'} <= set(s3.client.cat(s3.client.find(s3.bucket)).values())
    with pytest.raises(UnfinishedOutputError):
        await inline_ctx.text_file(out, **options).collect()
    if then == "recover":
        assert await inline_ctx.recover_output(out, **options)
    else:
        await inline_ctx.parallelize("c", 1).save_as_json_lines(out, append=True, **options)
    found = await inline_ctx.json_lines(out, **options).collect()
    assert sorted(found) == list("xyz" if then == "recover" else "abc")
    assert len(s3.client.find(s3.bucket)) == 4


async def test_checkpoint_on_s3(inline_ctx, s3):
    saved = await inline_ctx.parallelize(range(4), 2).checkpoint(
        f"{s3.url}/saved", storage_options=s3.options
    )
    assert await saved.glom().collect() == [[0, 1], [2, 3]]


async def test_webhdfs_blocks_become_preferred_locations(ctx, hdfs):
    (hdfs.root / "a").write_text("123456789\n" * 30)
    rdd = ctx.text_file(f"{hdfs.url}/a", with_path=True)
    splits = await rdd.node.get_partitions()
    assert [await rdd.node.preferred_locations(split) for split in splits] == [
        ["node-0"],
        ["node-1"],
        ["node-2"],
    ]
    assert await rdd.collect() == [(f"{hdfs.url}/a", "123456789")] * 30


async def test_webhdfs_output(inline_ctx, hdfs):
    for text in ("abc", "xy"):
        await inline_ctx.parallelize(text, len(text)).save_as_text_file(f"{hdfs.url}/out", overwrite=True)
    assert sorted(path.name for path in hdfs.root.glob("out/*")) == ["_SUCCESS", "part-00000", "part-00001"]
    assert await inline_ctx.text_file(f"{hdfs.url}/out").collect() == ["x", "y"]


async def test_memory_works_from_every_executor(ctx):
    root = f"memory://{uuid.uuid4().hex}"
    memory = fsspec.filesystem("memory")
    memory.pipe_file(f"{root}/in", b"a\nb\n")
    for _ in range(2):
        await ctx.text_file(f"{root}/in", 2).map(str.upper).save_as_text_file(f"{root}/out", overwrite=True)
    assert await ctx.text_file(f"{root}/out/part-*", with_path=True).first() == (
        f"{root}/out/part-00000",
        "A",
    )
    assert len(memory.find(f"{root}/out")) == 3
    memory.rm(root, recursive=True)


async def test_a_chained_url(ctx, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", TEXT)
        archive.writestr("b.md", "no")
    assert await ctx.text_file(f"zip://*.txt::{tmp_path}/all.zip").collect() == LINES
