"""Odd keys, URLs that hold secrets, and stores that cannot be run here."""

import gzip
import io
import json
import os
import subprocess
import tarfile
import time
import traceback
import zipfile
from types import SimpleNamespace
from typing import ClassVar

import fsspec
import pytest
from files.conftest import Handler, serving
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile

import aiordd
from aiordd.formats import FileChangedError, UnfinishedOutputError

# In parts, since an error's note quotes the line that made the step.
SECRET = "hunter" + "2"


async def test_no_s3_key_is_passed_over(inline_ctx, s3):
    keys = ["data/part-0", "data//b.txt", "data///c.txt", "data/d/e", "data//f/g", "data/what?a=1.txt"]
    for key in [*keys, "data", "data/", "data/d"]:
        s3.client.call_s3("put_object", Bucket=s3.bucket, Key=key, Body=key.encode() * (key in keys))
    options = {"storage_options": s3.options}
    for path in ("data", "data/", "d*", "data/**", ""):
        found = await inline_ctx.whole_text_files(f"{s3.url}/{path}", recursive=True, **options).collect()
        assert found == [(f"{s3.url}/{key}", key) for key in sorted(keys)], path
    assert await inline_ctx.text_file(f"{s3.url}/data/*.txt", **options).count() == 3
    s3.client.pipe_file(f"{s3.bucket}/data/d", b"own")
    assert await inline_ctx.text_file(f"{s3.url}/data/d", **options).collect() == ["own"]
    assert await inline_ctx.text_file(f"{s3.url}/data/d/*", **options).collect() == ["data/d/e"]
    named = inline_ctx.text_file(f"{s3.url}/{keys[-1]}", with_path=True, **options)
    assert await named.keys().collect() == [f"{s3.url}/{keys[-1]}"]
    with pytest.raises(FileExistsError, match="doubled slash"):
        await inline_ctx.range(1).save_as_text_file(f"{s3.url}/data", overwrite=True, **options)


async def test_overwriting_removes_the_marks_of_folders(inline_ctx, s3):
    for key in ("t/k=1/", "t/k=1/part-00000", "t/k=10", "t/k=10/part-00000"):
        s3.client.call_s3("put_object", Bucket=s3.bucket, Key=key, Body=b"old" * ("part" in key))
    await inline_ctx.range(1, num_slices=1).save_as_text_file(
        f"{s3.url}/t", overwrite=True, storage_options=s3.options
    )
    left = s3.client.call_s3("list_objects_v2", Bucket=s3.bucket)["Contents"]
    assert [item["Key"] for item in left] == ["t/_SUCCESS", "t/part-00000"]


def archived(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
    else:
        with tarfile.open(path, "w") as archive:
            for name in members:
                archive.addfile(tarfile.TarInfo(name))
    return f"{path.suffix[1:]}://**::{path}"


@pytest.mark.parametrize(
    ("kind", "name"), [("zip", "/d/b"), ("zip", "d//b"), ("zip", "../b"), ("tar", "/d/b"), ("tar", "../b")]
)
async def test_no_member_of_an_archive_is_passed_over(inline_ctx, tmp_path, kind, name):
    url = archived(tmp_path / f"all.{kind}", {"a": "", name: ""})
    with pytest.raises(ValueError, match="not a plain relative path"):
        await inline_ctx.whole_text_files(url).count()
    assert await inline_ctx.whole_text_files(url.replace("**", "a")).count() == 1


async def test_a_replaced_archive_is_an_error(pctx, tmp_path):
    lines = pctx.text_file(archived(tmp_path / "all.zip", {"a": "old"}))
    await lines.get_num_partitions()
    archived(tmp_path / "all.zip", {"a": "a longer line"})
    with pytest.raises(FileChangedError):
        await lines.collect()


@pytest.mark.parametrize("status", [202, 206, 416])
async def test_a_reply_that_is_not_the_file_is_refused(inline_ctx, status):
    class Other(Handler):
        def do_GET(self):
            self.reply(status, b"later")

    with serving(Other) as host, pytest.raises(OSError, match=f"answered {status}"):
        await inline_ctx.text_file(f"http://{host}/a").count()


@pytest.mark.parametrize("name", ["a", "a.gz", "a.GZIP"])
async def test_a_gzipped_reply_is_decompressed_once(inline_ctx, name):
    class Encoding(Handler):
        def do_GET(self):
            self.reply(200, gzip.compress(b"text"), Content_Encoding="gzip")

    with serving(Encoding) as host:
        assert await inline_ctx.text_file(f"http://{host}/{name}").collect() == ["text"]


async def test_a_long_s3_listing_and_a_version(inline_ctx, s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    s3.client.call_s3(
        "put_bucket_versioning", Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"}
    )
    version = s3.client.call_s3("put_object", Bucket=s3.bucket, Key="0", Body=b"old")["VersionId"]
    s3.client.pipe({f"{s3.bucket}/{n}": b"%d" % n for n in range(5)})
    assert await inline_ctx.json_lines(s3.url, storage_options=s3.options).collect() == list(range(5))
    old = inline_ctx.text_file(f"{s3.url}/0?versionId={version}", with_path=True, storage_options=s3.options)
    assert await old.collect() == [(f"{s3.url}/0", "old")]


@pytest.mark.parametrize(
    "url",
    [
        "s3://KEY:SECRET/SECRET@bucket/x",
        "s3://KEY:12/SECRET@bucket/x",
        "s3://KEY:SECRET@bucket/x",
        "zip://*::s3://KEY:SECRET@bucket/x",
        "S3/x?SECRET",
        "http://me:SECRET/?#[SECRET@WEB/ranges/x",
        "http://me:a/SECRET@WEB/ranges/x?mail=a@b&token=SECRET",
        "http://me:SECRET@SECRET@WEB/ranges/x",
        "http://WEB/ranges/x?SECRET",
        "http://WEB/ranges/x#SECRET",
        "http://WEB/forbidden/x?a='SECRET b=SECRET",
        "http://127.0.0.1:bad/x?a=' SECRET",
        "zip://*::http://me:SECRET@WEB/ranges/x?a=' SECRET",
    ],
)
async def test_no_secret_is_shown(inline_ctx, web, s3, url):
    url = url.replace("SECRET", SECRET).replace("WEB", web.host).replace("S3", s3.url)
    rdd = inline_ctx.text_file(url, storage_options={"s3": s3.options}).set_name(f"read {url!r} now")
    with pytest.raises((OSError, ValueError), match="://") as caught:
        await rdd.count()
    shown = [*traceback.format_exception(caught.value), repr(rdd), repr(inline_ctx.jobs[-1:])]
    assert SECRET not in "".join(shown)


async def test_a_secret_option_is_not_shown(inline_ctx, monkeypatch):
    monkeypatch.setattr("aiordd.fs.requests._FIRST_WAIT", 0)

    class Broken(Handler):
        def do_GET(self):
            self.reply(401, json.dumps({"RemoteException": {"exception": "", "message": self.path}}).encode())

    with serving(Broken) as host, pytest.raises(OSError, match="delegation") as caught:
        await inline_ctx.text_file(f"webhdfs://{host}/a", storage_options={"token": SECRET}).count()
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("chain", ["", "zip://a::"])
@pytest.mark.parametrize("where", ["request", "session"])
async def test_urls_go_as_given_and_headers_stay_at_their_origin(inline_ctx, chain, where):
    seen, archive, signed = [], io.BytesIO(), "/a%2Fb%7E?sig=x%2Fy%3D+%3a"
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("a", "text")

    class Redirecting(Handler):
        def do_GET(self):
            seen.append((self.headers["Host"], self.path, self.headers["X-Api-Key"]))
            places = {f"/é 100%{signed}": f"/near{signed}", f"/near{signed}": f"http://{far}/a b{signed}"}
            if place := places.get(self.path.replace("%C3%A9%20100%25", "é 100%")):
                return self.reply(302, Location=place)
            self.reply(200, archive.getvalue() if chain else b"text")

        def do_HEAD(self):
            self.reply(405)

    headers = {"headers": {"X-Api-Key": SECRET}}
    options = {"http": headers if where == "request" else {"client_kwargs": headers}}
    if chain:
        options["http"]["cache_type"] = "all"
    with serving(Redirecting) as near, serving(Redirecting) as far:
        rdd = inline_ctx.text_file(f"{chain}http://{near}/é 100%{signed}", storage_options=options)
        assert await rdd.collect() == ["text"]
    assert set(seen) == {
        (near, f"/%C3%A9%20100%25{signed}", SECRET),
        (near, f"/near{signed}", SECRET),
        (far, f"/a%20b{signed}", None),
    }


class Blobs(AsyncFileSystem):
    """Copies as Azure may: the target is empty at first, and the copy fails if its source goes."""

    protocol, cachable = "blobs", False
    state: ClassVar[SimpleNamespace]

    async def _info(self, path, **kwargs):
        files, copies = self.state.files, self.state.copies
        if path in copies:
            source, looks = copies.pop(path)
            if looks:
                copies[path] = source, looks - 1
            else:
                files[path] = files.get(source, b"")
        if path in files:
            return {"name": path, "type": "file", "size": len(files[path])}
        if any(name.startswith(f"{path}/") for name in files):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    async def _ls(self, path, **kwargs):
        inside = [name[len(path) + 1 :] for name in self.state.files if name.startswith(f"{path}/")]
        return [await self._info(f"{path}/{base}") for base in {name.split("/")[0] for name in inside}]

    async def _cat_file(self, path, start=None, end=None):
        return self.state.files[path][start:end]

    async def _pipe_file(self, path, value, **kwargs):
        self.state.files[path] = value

    async def _cp_file(self, source, target):
        self.state.files[target] = b""
        self.state.copies[target] = source, next(self.state.delays)

    async def _rm_file(self, path):
        self.state.copies.pop(path, None)
        del self.state.files[path]

    def _open(self, path, mode, block_size, **kwargs):
        return Upload(self, path, mode, block_size)


class Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        self.fs.state.parts += 1
        self.fs.state.files.setdefault(self.path, bytearray()).extend(self.buffer.getvalue())


@pytest.fixture
def blobs():
    fsspec.register_implementation("blobs", Blobs, clobber=True)
    Blobs.state = SimpleNamespace(files={}, copies={}, parts=0, delays=iter([2] * 100))
    return Blobs.state


async def test_a_late_copy_keeps_its_source(inline_ctx, blobs, monkeypatch):
    for text in ("ab", "cd"):
        await inline_ctx.parallelize(text, 2).save_as_text_file("blobs://c/out", overwrite=True)
    saved = {"c/out/_SUCCESS": b"", "c/out/part-00000": b"c\n", "c/out/part-00001": b"d\n"}
    assert blobs.files == saved
    monkeypatch.setattr("aiordd.fs.remote.remote_files._COPY_SECONDS", 0)
    blobs.delays = iter([0, 0, 0, 10**9, *[0] * 100])
    with pytest.raises(OSError, match="did not finish copying"):
        await inline_ctx.parallelize("e", 1).save_as_text_file("blobs://c/out", overwrite=True)
    assert blobs.files == saved


async def test_the_parts_of_a_large_upload_grow(inline_ctx, blobs, monkeypatch):
    """A byte stands for the 16 MiB of a first part, so the file stands for 5 TiB."""
    size = 5 << 16

    class Bytes(aiordd.OutputFormat):
        async def write(self, batches):
            for _ in range(size // 16):
                yield b"x" * 16

    monkeypatch.setattr("aiordd.fs.remote.remote_files.RemoteFileSystem.request_size", 0.5)
    monkeypatch.setattr("aiordd.nodes.io.saving.MB", 1)
    await inline_ctx.range(1, num_slices=1).save_as_hadoop_file("blobs://c/out", Bytes())
    assert len(blobs.files["c/out/part-00000"]) == size
    assert blobs.parts < 10_000


@pytest.mark.parametrize("owner", ["this process", "a newer process", "an older process"])
async def test_a_commit_is_recovered_if_its_process_id_has_been_used_again(
    inline_ctx, write, tmp_path, owner
):
    write("_temporary/j/new/_SUCCESS", "")
    write("_temporary/j/new/part-00000.1.jsonl", "1")
    written = time.time() - 0.3
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as newer:
        pid = {"this": os.getpid(), "a": newer.pid, "an": os.getppid()}[owner.split()[0]]
        plan = {
            "job": "j",
            "files": {"part-00000.jsonl": "part-00000.1.jsonl"},
            "id": "gone",
            "time": written,
        }
        write("_COMMITTING", json.dumps({**plan, "host": os.uname().nodename, "pid": pid}))
        saving = inline_ctx.parallelize([2], 1).save_as_json_lines(tmp_path, append=True)
        if owner == "an older process":
            with pytest.raises(UnfinishedOutputError, match="another save"):
                await saving
        else:
            await saving
            assert sorted(await inline_ctx.json_lines(tmp_path).collect()) == [1, 2]
