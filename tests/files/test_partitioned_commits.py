import asyncio
import itertools
import json
import os
import shutil
import threading

import pytest

from aiordd.formats import FileChangedError, UnfinishedOutputError
from aiordd.fs.local_files import LocalFileSystem

KEYS = ["d", "c"]
OLD = [{"d": 1, "c": "a", "v": 1}, {"d": 2, "c": "a", "v": 2}]
NEW = [{"d": 1, "c": "a", "v": 3}, {"d": 3, "c": "b", "v": 4}]
# The options, and the values before and after.
MODES = {
    "create": ({}, [], [3, 4]),
    "overwrite": ({"overwrite": True}, [1, 2], [3, 4]),
    "append": ({"append": True}, [1, 2], [1, 2, 3, 4]),
    "partitions": ({"overwrite": "partitions"}, [1, 2], [2, 3, 4]),
}
KEEPING = [{"append": True}, {"overwrite": "partitions"}]


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


async def save(ctx, rows, out, keys=KEYS, **options):
    await ctx.parallelize(rows, 1).save_as_json_lines(out, partition_by=keys, **options)


async def values(ctx, path, **options):
    return sorted(row["v"] for row in await ctx.json_lines(path, **options).collect())


async def check_crashed(ctx, out, mode, patterns, **options):
    """Says whether readers were refused."""
    _, before, after = MODES[mode]
    seen = []
    for pattern in patterns:
        try:
            seen.append(await values(ctx, f"{out}{pattern}", ignore_missing=True, **options))
        except UnfinishedOutputError:
            seen.append(None)
        else:
            visible = {1, 3} if "d=1" in pattern else {1, 2, 3, 4}
            assert set(seen[-1]) in (visible & set(before), visible & set(after)), pattern
    recovered = await ctx.recover_output(out, **options)
    if recovered or before:
        assert await values(ctx, out, **options) == (after if recovered else before)
    return None in seen


@pytest.mark.parametrize("mode", MODES)
async def test_a_crash_at_each_step_on_disk(inline_ctx, tmp_path, monkeypatch, mode):
    out, crashes, lock = tmp_path / "out", [], threading.RLock()
    if mode != "create":
        await save(inline_ctx, OLD, out)

    def copying_first(change):
        """A crash leaves the folder as it is between two calls."""

        def call(*args, **kwargs):
            with lock:
                if (out / "_COMMITTING").exists() and not (crashes and crashes[-1] is None):
                    crashes.append(None)
                    crashes[-1] = shutil.copytree(out, tmp_path / f"crash-{len(crashes)}")
                return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "mkdir", "rmdir", "remove", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        await save(inline_ctx, NEW, out, **MODES[mode][0])
    patterns = [
        "",
        "/d=1",
        "/d=1/c=a",
        "/d=1/*/*.jsonl",
        "/*/*/*.jsonl",
        "/*/c=*",
        "/**/*.jsonl",
        "/{d=1,d=9}",
    ]
    assert any([await check_crashed(inline_ctx, crash, mode, patterns) for crash in crashes])
    assert all(contents(crash) == contents(out) for crash in crashes)
    assert await values(inline_ctx, out) == MODES[mode][2]
    assert all(any(folder.iterdir()) for folder in out.rglob("*=*"))


@pytest.mark.parametrize("mode", MODES)
async def test_a_crash_at_each_step_on_s3(inline_ctx, s3, monkeypatch, mode):
    options, root = {"storage_options": s3.options}, f"{s3.bucket}/out"
    if mode != "create":
        await save(inline_ctx, OLD, f"s3://{root}", **options)
    crashes, bodies, lock = [], {}, asyncio.Lock()

    def copying_first(change):
        async def call(client, *args, **kwargs):
            async with lock:
                found = await client._find(root, detail=True)
                for name, details in found.items():
                    if details["ETag"] not in bodies:
                        bodies[details["ETag"]] = await client._cat_file(name)
                crashes.append({name.removeprefix(root): bodies[d["ETag"]] for name, d in found.items()})
                return await change(client, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("_cp_file", "_rm_file"):
            patch.setattr(type(s3.client), name, copying_first(getattr(type(s3.client), name)))
        await save(inline_ctx, NEW, f"s3://{root}", **MODES[mode][0], **options)
    whole, refused = [name.removeprefix(root) for name in s3.client.find(root)], []
    for step, crash in enumerate(crashes):
        copy = f"{s3.bucket}/crash-{step}"
        s3.client.pipe({copy + name: body for name, body in crash.items()})
        pattern = ["", "/d=1/c=a", "/*/*/*.jsonl"][step % 3]
        refused.append(await check_crashed(inline_ctx, f"s3://{copy}", mode, [pattern], **options))
        assert [name.removeprefix(copy) for name in s3.client.find(copy)] == whole
    assert any(refused)


@pytest.mark.parametrize("mode", MODES)
async def test_an_error_at_each_step_changes_nothing(inline_ctx, tmp_path, monkeypatch, mode):
    out, replace = tmp_path / "out", os.replace
    if mode != "create":
        await save(inline_ctx, OLD, out)
    before = contents(tmp_path)
    for failing in itertools.count():

        def unreliable(source, target, calls=itertools.count(-failing)):  # noqa: B008
            if next(calls) == 0:
                raise OSError("disk trouble")
            replace(source, target)

        monkeypatch.setattr(os, "replace", unreliable)
        try:
            await save(inline_ctx, NEW, out, **MODES[mode][0])
            break
        except OSError as error:
            assert "disk trouble" in str(error)
            assert contents(tmp_path) == before
    assert failing >= 3
    assert await values(inline_ctx, out) == MODES[mode][2]


@pytest.mark.parametrize("options", KEEPING)
async def test_other_writers_files(inline_ctx, write, tmp_path, options):
    write("d=1/c=a/data_0.json", '{"v": 1}')
    write("d=1/c=a/.data_0.json.crc", "")
    write("d=2/c=a/data_0.json", '{"v": 2}')
    reached = asyncio.Event()

    async def stall(row):
        reached.set()
        await asyncio.Event().wait()

    before, stalled = contents(tmp_path), inline_ctx.parallelize(NEW, 1).map(stall)
    saving = asyncio.create_task(stalled.save_as_json_lines(tmp_path, partition_by=KEYS, **options))
    await reached.wait()
    assert await values(inline_ctx, tmp_path) == [1, 2]
    saving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert contents(tmp_path) == before
    await save(inline_ctx, NEW, tmp_path, **options)
    assert await values(inline_ctx, tmp_path) == [1, 2, 3, 4]["overwrite" in options :]
    assert (tmp_path / "d=1/c=a/.data_0.json.crc").exists() == ("append" in options)


async def test_a_save_begins_while_another_clears_up(inline_ctx, tmp_path, monkeypatch):
    make_folder = LocalFileSystem.make_folder

    async def made_and_removed(system, name):
        monkeypatch.undo()
        await make_folder(system, name)
        shutil.rmtree(tmp_path / "_temporary")

    monkeypatch.setattr(LocalFileSystem, "make_folder", made_and_removed)
    await save(inline_ctx, NEW, tmp_path)
    assert await values(inline_ctx, tmp_path) == [3, 4]


async def test_a_listing_meets_the_start_of_a_commit(inline_ctx, tmp_path, monkeypatch):
    await save(inline_ctx, OLD, tmp_path)
    describe = LocalFileSystem.describe

    async def too_late(system, entries):
        if entries:
            (tmp_path / "_SUCCESS").unlink()
        return await describe(system, entries)

    monkeypatch.setattr(LocalFileSystem, "describe", too_late)
    with pytest.raises(FileChangedError):
        await values(inline_ctx, tmp_path)


async def test_an_append_neither_vouches_for_nor_disturbs_a_hadoop_job(inline_ctx, write, tmp_path):
    write("d=1/c=a/part-00000.json", '{"v": 1}')
    running = write("_temporary/0/part-00001.json", "")
    with pytest.raises(UnfinishedOutputError, match="not whole"):
        await save(inline_ctx, NEW, tmp_path, append=True)
    write("_SUCCESS", "")
    await save(inline_ctx, NEW, tmp_path, append=True)
    assert running.exists()


@pytest.mark.parametrize("options", KEEPING)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("part-00000.jsonl", "layout"),
        ("d=1/part-00000.jsonl", "layout"),
        ("c=a/d=1/part-00000.jsonl", "layout"),
        ("d=1/x=a/part-00000.jsonl", "layout"),
        ("d=1/c=a/e=1/part-00000.jsonl", "layout"),
        ("d=1/c=a/part-00000.snappy.parquet", "another format"),
        ("d=1/c=a/part-00000.gz", "another format"),
        ("_checkpoint.json", "a checkpoint"),
        ("_delta_log/0.json", "Delta Lake"),
    ],
)
async def test_what_does_not_fit_is_refused_before_work(inline_ctx, write, tmp_path, options, name, cause):
    write(name, "precious")
    if "=" in name:
        (tmp_path / "d=9").mkdir()
    before, failing = contents(tmp_path), inline_ctx.range(1).map(lambda n: 1 / n)
    with pytest.raises(FileExistsError, match=cause):
        await failing.save_as_json_lines(tmp_path, partition_by=KEYS, **options)
    assert contents(tmp_path) == before


async def test_flat_appends(inline_ctx, write, tmp_path):
    await save(inline_ctx, OLD, tmp_path / "flat", None, append=True)
    await save(inline_ctx, NEW, tmp_path / "flat", None, append=True, compression="gzip")
    assert await values(inline_ctx, tmp_path / "flat") == [1, 2, 3, 4]
    await save(inline_ctx, OLD, tmp_path / "t")
    with pytest.raises(FileExistsError, match="no partition_by"):
        await save(inline_ctx, NEW, tmp_path / "t", None, append=True)
    write("t/_delta_log/0.json", "")
    with pytest.raises(FileExistsError, match="Delta Lake"):
        await save(inline_ctx, NEW, tmp_path / "t/d=1/c=a", None, append=True)


@pytest.mark.parametrize("name", ["d=2/c=a/notes.txt", "d=2/drafts/part-00000", "d=2/.git/HEAD"])
async def test_overwrite_refuses_what_is_not_output_at_any_depth(inline_ctx, write, tmp_path, name):
    await save(inline_ctx, OLD, tmp_path)
    write(name, "precious")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not a job's output"):
        await save(inline_ctx, NEW, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("overwrite", [True, "partitions"])
async def test_files_behind_a_link_are_not_replaced(inline_ctx, tmp_path, overwrite):
    await save(inline_ctx, OLD, tmp_path / "out")
    (tmp_path / "out/d=1").rename(tmp_path / "archive")
    (tmp_path / "out/d=1").symlink_to(tmp_path / "archive")
    with pytest.raises(FileExistsError, match="link d=1"):
        await save(inline_ctx, NEW, tmp_path / "out", overwrite=overwrite)
    assert await values(inline_ctx, tmp_path / "out") == [1, 2]


async def test_the_longest_values_can_be_replaced(inline_ctx, tmp_path):
    for v in (1, 2):
        await save(inline_ctx, [{"d": "x" * 253, "c": "../..", "v": v}], tmp_path, overwrite="partitions")
    assert await values(inline_ctx, tmp_path) == [2]


@pytest.mark.parametrize("options", KEEPING)
async def test_values_that_differ_only_by_case(inline_ctx, tmp_path, monkeypatch, options):
    lower, upper = ({"d": 1, "c": c, "v": v} for v, c in enumerate("aA"))
    await save(inline_ctx, [lower], tmp_path / "out")
    before, stat = contents(tmp_path), os.stat
    monkeypatch.setattr(os, "stat", lambda name, **kw: stat(str(name).replace("_success", "_SUCCESS"), **kw))
    for rows, folder in ([lower, upper], "new"), ([upper], "out"):
        with pytest.raises(FileExistsError, match="ignores letter case"):
            await save(inline_ctx, rows, tmp_path / folder, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("store", ["disk", "s3"])
async def test_appends_at_once_land_or_say_so(inline_ctx, tmp_path, s3, store):
    out, options = tmp_path if store == "disk" else f"{s3.url}/out", {"storage_options": s3.options}
    await save(inline_ctx, OLD, out, **options)
    saves = [save(inline_ctx, [{**OLD[0], "v": v}], out, append=True, **options) for v in (3, 4, 5)]
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    assert None in outcomes
    assert all(outcome is None or "another save" in str(outcome) for outcome in outcomes)
    landed = [v for v, outcome in enumerate(outcomes, 3) if outcome is None]
    assert await values(inline_ctx, out, **options) == [1, 2, *landed]


async def test_a_commit_while_a_partition_is_listed(inline_ctx, write, tmp_path, monkeypatch):
    await save(inline_ctx, OLD, tmp_path / "out")
    scandir, success = os.scandir, write("success", "")

    def committing(folder):
        if folder.endswith("c=a"):
            success.replace(tmp_path / "out/_SUCCESS")
        return scandir(folder)

    with monkeypatch.context() as patch, pytest.raises(FileChangedError):
        patch.setattr(os, "scandir", committing)
        await values(inline_ctx, tmp_path / "out/d=1")


async def test_a_commit_that_the_first_release_left(inline_ctx, write, tmp_path):
    plan = {"job": "0" * 16, "host": "elsewhere", "pid": 1, "files": {"part-00000": "part-00000.1f"}}
    write("_COMMITTING", json.dumps(plan))
    write("part-00001", "old")
    for name in ("old/_SUCCESS", "old/part-00000", "new/_SUCCESS", "new/part-00000.1f"):
        write(f"_temporary/{plan['job']}/{name}", name[:3] * ("part" in name))
    assert await inline_ctx.recover_output(tmp_path)
    assert contents(tmp_path) == {"part-00000": b"new", "_SUCCESS": b""}


@pytest.mark.parametrize("files", [{"../x": "a"}, {"k=1/../../x": "a"}, {"/k=1/x": "a"}, {"k=1/x": "../a"}])
async def test_recovery_keeps_to_its_folder(inline_ctx, write, tmp_path, files):
    write("out/_COMMITTING", json.dumps({"job": "j", "mode": "append", "added": files}))
    with pytest.raises(UnfinishedOutputError, match="outside its folder"):
        await inline_ctx.recover_output(tmp_path / "out")


@pytest.mark.parametrize("store", ["memory", "hdfs"])
async def test_other_file_systems(inline_ctx, hdfs, tmp_path, store):
    out = f"{hdfs.url}/out" if store == "hdfs" else f"memory://{tmp_path.name}/out"
    for options, _, after in MODES.values():
        await save(inline_ctx, OLD, out, overwrite=True)
        if options:
            await save(inline_ctx, NEW, out, **options)
            assert await values(inline_ctx, out) == after
