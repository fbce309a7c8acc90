import asyncio
import contextlib
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import aiordd
from aiordd.formats import FileChangedError, UnfinishedOutputError


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


async def test_layout(ctx, tmp_path):
    await (
        ctx.parallelize(["é", b"b", (1, 2), None], 2)
        .union(ctx.parallelize([], 1))
        .save_as_text_file(tmp_path)
    )
    assert contents(tmp_path) == {
        "part-00000": "é\nb\n".encode(),
        "part-00001": b"(1, 2)\nNone\n",
        "part-00002": b"",
        "_SUCCESS": b"",
    }


@pytest.mark.parametrize(
    "name", ["gzip", "BZ2", "xz", "zstd", "lz4", "org.apache.hadoop.io.compress.DefaultCodec"]
)
async def test_compression_round_trip(inline_ctx, tmp_path, name):
    await inline_ctx.range(3000).filter(lambda n: n < 1000).save_as_text_file(tmp_path / "out", name)
    assert all(part.suffix for part in tmp_path.glob("out/part-*"))
    assert await inline_ctx.text_file(tmp_path / "out").map(int).collect() == list(range(1000))


async def test_compression_follows_the_extension(inline_ctx, tmp_path):
    await inline_ctx.parallelize([1], 1).save_as_json_lines(tmp_path / "out.GZ")
    assert gzip.decompress((tmp_path / "out.GZ/part-00000.jsonl.gz").read_bytes()) == b"1\n"
    with pytest.raises(ValueError, match="gzip, "):
        await inline_ctx.range(1).save_as_text_file(tmp_path / "other", "rar")


async def test_a_failure_leaves_nothing_new_and_all_that_was_old(ctx, tmp_path):
    failing = ctx.parallelize([2, 1, 0], 3).map(lambda n: 1 / n)
    with pytest.raises(ZeroDivisionError):
        await failing.save_as_text_file(tmp_path / "out")
    assert contents(tmp_path) == {}
    await ctx.range(5).save_as_text_file(tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        await failing.save_as_text_file(tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


async def test_a_cancelled_save_leaves_nothing(ctx, tmp_path):
    reached = asyncio.Event()

    async def stall(n):
        if n == 3:
            reached.set()
            await asyncio.Event().wait()
        return n

    saving = asyncio.create_task(ctx.parallelize(range(4), 4).map(stall).save_as_text_file(tmp_path / "out"))
    await reached.wait()
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert contents(tmp_path) == {}


async def test_overwriting_the_input_with_fewer_parts(ctx, tmp_path):
    await ctx.parallelize(range(10), 5).save_as_text_file(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        await ctx.range(1).save_as_text_file(tmp_path)
    await (
        ctx.text_file(tmp_path)
        .map(lambda n: int(n) * 2)
        .coalesce(2)
        .save_as_text_file(tmp_path, overwrite=True)
    )
    assert sorted(contents(tmp_path)) == ["_SUCCESS", "part-00000", "part-00001"]
    assert sorted(await ctx.text_file(tmp_path).map(int).collect()) == list(range(0, 20, 2))


@pytest.mark.parametrize(
    "name", ["out", "out/thesis.tex", "out/part-00000/inner", "out/part-one.txt", "out/.git/HEAD"]
)
async def test_overwrite_refuses_what_is_not_output(inline_ctx, write, tmp_path, name):
    write(name, "precious")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another path"):
        await inline_ctx.range(1).save_as_text_file(tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


async def test_concurrent_saves_never_mix(inline_ctx, tmp_path):
    saves = [inline_ctx.parallelize([n] * 6, 3 + n).save_as_text_file(tmp_path / "out") for n in range(3)]
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    assert outcomes.count(None) == 1
    assert await inline_ctx.text_file(tmp_path / "out").collect() == [str(outcomes.index(None))] * 6


async def test_a_retried_attempt_leaves_no_duplicates(tmp_path):
    def die_once(n):
        if n == 399_999 and aiordd.TaskContext.get().attempt == 0:
            os._exit(1)
        return n

    async with aiordd.Context(workers=1) as ctx:
        await ctx.parallelize(range(400_000), 1).map(die_once).save_as_text_file(tmp_path)
    assert contents(tmp_path) == {
        "part-00000": "".join(f"{n}\n" for n in range(400_000)).encode(),
        "_SUCCESS": b"",
    }


# Replacing two parts with three takes seven renames.
@pytest.mark.parametrize("failing", range(7))
async def test_an_error_in_mid_commit_restores_the_old_output(inline_ctx, tmp_path, monkeypatch, failing):
    await inline_ctx.parallelize("ab", 2).save_as_text_file(tmp_path)
    before, replace, calls = contents(tmp_path), os.replace, iter(range(100))

    def unreliable(source, target):
        if next(calls) == failing:
            raise OSError("disk trouble")
        replace(source, target)

    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(OSError, match="disk trouble"):
        await inline_ctx.parallelize("xyz", 3).save_as_text_file(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


CRASH = """
import asyncio, os, sys, threading, aiordd
replace, calls, lock = os.replace, iter(range(100)), threading.Lock()
def fatal(source, target):
    with lock:
        if next(calls) == int(sys.argv[2]):
            os._exit(9)
        replace(source, target)
async def main():
    async with aiordd.Context(executor="inline", scratch_dir=sys.argv[3]) as ctx:
        os.replace = fatal
        await ctx.parallelize("xyz", 3).save_as_text_file(sys.argv[1], overwrite=True)
asyncio.run(main())
"""


@pytest.mark.parametrize("step", [0, 2, 4, 6])
async def test_a_crash_in_mid_commit_loses_nothing(inline_ctx, tmp_path, step):
    out = tmp_path / "out"
    await inline_ctx.parallelize("ab", 2).save_as_text_file(out)
    assert subprocess.run([sys.executable, "-c", CRASH, out, str(step), tmp_path]).returncode == 9
    assert {b"a\n", b"b\n", b"x\n", b"y\n", b"z\n"} <= set(contents(out).values())
    if step == 0:
        assert await inline_ctx.text_file(out).collect() == ["a", "b"]
        await inline_ctx.parallelize("xyz", 3).save_as_text_file(out, overwrite=True)
    else:
        with pytest.raises(UnfinishedOutputError, match="recover_output"):
            await inline_ctx.text_file(out).collect()
        assert await inline_ctx.recover_output(out)
    assert contents(out) == {
        "part-00000": b"x\n",
        "part-00001": b"y\n",
        "part-00002": b"z\n",
        "_SUCCESS": b"",
    }


async def test_recoveries_at_once_lose_nothing(inline_ctx, tmp_path):
    out = tmp_path / "out"
    await inline_ctx.parallelize("ab", 2).save_as_text_file(out)
    assert subprocess.run([sys.executable, "-c", CRASH, out, "2", tmp_path]).returncode == 9
    outcomes = await asyncio.gather(
        *(inline_ctx.recover_output(out) for _ in range(4)), return_exceptions=True
    )
    assert True in outcomes
    assert all(isinstance(outcome, bool | UnfinishedOutputError) for outcome in outcomes)
    assert await inline_ctx.text_file(out).collect() == ["x", "y", "z"]


async def test_a_recovery_yields_to_one_that_is_still_writing_its_claim(inline_ctx, tmp_path):
    out = tmp_path / "out"
    await inline_ctx.parallelize("ab", 2).save_as_text_file(out)
    assert subprocess.run([sys.executable, "-c", CRASH, out, "2", tmp_path]).returncode == 9
    (job,) = (out / "_temporary").iterdir()
    (claim := job / "recovery-0").touch()
    recovering = asyncio.ensure_future(inline_ctx.recover_output(out))
    await asyncio.sleep(0.1)
    claim.write_text(json.dumps({"host": os.uname().nodename, "pid": os.getpid()}))
    with pytest.raises(UnfinishedOutputError, match="another save"):
        await recovering


@pytest.mark.parametrize("store", ["disk", "s3"])
async def test_an_overtaken_save_says_so_and_changes_nothing(inline_ctx, tmp_path, s3, store):
    out = tmp_path if store == "disk" else f"{s3.url}/out"
    options = {"overwrite": True, "storage_options": s3.options}
    reached, gate = asyncio.Event(), asyncio.Event()

    async def stall(record):
        reached.set()
        await gate.wait()
        return record

    slow = asyncio.create_task(inline_ctx.parallelize("a", 1).map(stall).save_as_text_file(out, **options))
    await reached.wait()
    await inline_ctx.parallelize("xy", 2).save_as_text_file(out, **options)
    gate.set()
    with pytest.raises(FileExistsError, match="finished first"):
        await slow
    assert await inline_ctx.text_file(out, storage_options=s3.options).collect() == ["x", "y"]
    assert len(contents(tmp_path) or s3.client.find(s3.bucket)) == 3


async def test_a_commit_during_listing_is_not_read_in_part(inline_ctx, tmp_path, monkeypatch):
    out, new = tmp_path / "out", tmp_path / "new"
    await inline_ctx.parallelize("ab", 2).save_as_text_file(out)
    await inline_ctx.parallelize("xyz", 3).save_as_text_file(new)
    scandir = os.scandir

    @contextlib.contextmanager
    def then_replaced(folder):
        with scandir(folder) as found:
            yield found
        for name in ("part-00000", "part-00001", "part-00002", "_SUCCESS"):
            os.replace(new / name, out / name)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", then_replaced)
        with pytest.raises(FileChangedError):
            await inline_ctx.text_file(out).collect()


async def test_a_url_in_a_path_object_is_not_saved_to_the_local_disk(inline_ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="URL as a string"):
        await inline_ctx.range(1).save_as_text_file(Path("memory://bucket/out"))
    assert contents(tmp_path) == {}
