import asyncio
import json
import subprocess
import sys
from functools import partial
from operator import add, mul

import pytest

import aiordd
from aiordd.formats import FileFormatError, UnfinishedOutputError


def failing_last(log, switch, last):
    """Logs its partitions. While `switch` exists, the last fails once the rest are staged."""

    async def step(records):
        index = aiordd.TaskContext.get().partition_id
        log.append(index)
        if index == last and switch.exists():
            while len(list(switch.parent.glob("saved/_temporary/**/*.finished"))) < last:
                await asyncio.sleep(0.005)
            raise KeyError("interrupted")
        async for record in records:
            yield record

    return step


async def test_lineage_is_cut_and_the_partitioner_kept(ctx, write, tmp_path):
    source = write("words", "a\nb\na\n")
    counts = ctx.text_file(source).map(lambda word: (word, 1)).reduce_by_key(add, 3)
    saved = await counts.checkpoint(tmp_path / "saved")
    source.unlink()
    assert not saved.node.dependencies
    assert saved.partitioner == counts.partitioner
    assert await saved.glom().collect() == await counts.glom().collect()
    assert sorted(await saved.join(counts).collect()) == [("a", (2, 2)), ("b", (1, 1))]
    assert sorted(await ctx.pickle_file(tmp_path / "saved").collect()) == [("a", 2), ("b", 1)]
    with pytest.raises(FileExistsError, match="resume=True"):
        await counts.checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("edited", [False, True])
async def test_resume_computes_only_what_is_missing(write, tmp_path, edited):
    source, switch, log = write("numbers", "1\n2\n3\n4\n5\n6\n"), write("switch", ""), []

    async def run():
        async with aiordd.Context(workers=2, executor="inline") as ctx:
            rdd = ctx.text_file(source, 3).map_partitions(failing_last(log, switch, 2))
            return await (await rdd.checkpoint(tmp_path / "saved", resume=True)).collect()

    with pytest.raises(KeyError):
        await run()
    switch.unlink()
    log.clear()
    if edited:
        write("numbers", "9\n2\n3\n4\n5\n6\n")
    assert await run() == await run() == list("923456" if edited else "123456")
    assert sorted(log) == ([0, 1, 2] if edited else [2])


@pytest.mark.parametrize(("second_seed", "computed"), [(1, [3]), (2, [0, 1, 2, 3])])
async def test_resume_after_a_shuffle_needs_the_same_placement(write, tmp_path, second_seed, computed):
    switch, log = write("switch", ""), []
    pairs = [(f"key {n}", n) for n in range(100)]

    async def run(seed):
        async with aiordd.Context(workers=1, seed=seed) as ctx:
            rdd = ctx.parallelize(pairs, 2).reduce_by_key(add, 4).map_partitions(failing_last(log, switch, 3))
            return await (await rdd.checkpoint(tmp_path / "saved", resume=True)).collect()

    with pytest.raises(KeyError):
        await run(1)
    switch.unlink()
    log.clear()
    assert sorted(await run(second_seed)) == sorted(pairs)
    assert sorted(log) == computed


async def test_the_partitioner_is_dropped_when_keys_would_go_elsewhere(tmp_path):
    kept = []
    for seed in (1, 1, 2):
        async with aiordd.Context(workers=1, seed=seed) as ctx:
            rdd = ctx.parallelize([(str(n), n) for n in range(20)]).partition_by(4)
            saved = await rdd.checkpoint(tmp_path, resume=True)
            assert await saved.join(rdd).count() == 20
            kept.append(saved.partitioner is not None)
    assert kept == [True, True, False]


async def test_a_damaged_or_newer_checkpoint_is_refused(inline_ctx, tmp_path):
    rdd = inline_ctx.parallelize(range(4), 2)
    await rdd.checkpoint(tmp_path)
    (tmp_path / "part-00001").unlink()
    with pytest.raises(UnfinishedOutputError, match="lacks part-00001"):
        await rdd.checkpoint(tmp_path, resume=True)
    manifest = tmp_path / "_checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(FileFormatError, match="version 2"):
        await rdd.checkpoint(tmp_path, resume=True)


PROGRAM = """
import asyncio, dataclasses, os, pathlib, sys, threading, aiordd
STOP, TABLE = {"a", "b", "c", "d"}, {"step": 1}
@dataclasses.dataclass(frozen=True)
class Point:
    n: int
class Client:
    def __init__(self):
        self.lock, self.offset = threading.Lock(), 0
def helper(n):
    return n + TABLE["step"] if n not in STOP else n in {"x", "y", "z"}
async def main():
    client = Client()
    async def fetch(records):
        index = aiordd.TaskContext.get().partition_id
        print(index)
        if index == 1 and os.environ["FAIL"]:
            while not list(pathlib.Path().glob("saved/**/*.finished")):
                await asyncio.sleep(0.005)
            raise KeyError
        async for n in records:
            yield Point(n + client.offset)
    async with aiordd.Context(workers=1, seed=1, scratch_dir=".") as ctx:
        scale = ctx.broadcast(1)
        numbers = ctx.parallelize([3, 1], 2) + ctx.range(2).map(lambda n: 2 * n).coalesce(1)
        numbers = numbers.distinct().sort_by(lambda n: n, True, 2).zip_with_index().keys()
        rdd = numbers.map(lambda n: helper(n) * scale.value).map_partitions(fetch)
        saved = await rdd.checkpoint("saved", resume=True)
        assert await saved.collect() == [Point(n) for n in (1, 2, 3, 4)]
asyncio.run(main())
"""


def test_a_new_process_resumes_and_gets_its_own_classes(tmp_path):
    def run(program, fail=""):
        (tmp_path / "job.py").write_text(program)
        done = subprocess.run(
            [sys.executable, "job.py"], cwd=tmp_path, env={"FAIL": fail}, capture_output=True, text=True
        )
        assert done.returncode == bool(fail), done.stderr
        return sorted(done.stdout.split())

    assert run(PROGRAM, fail="yes") == ["0", "1"]
    assert run("# Lines move.\n" + PROGRAM) == ["1"]
    assert run(PROGRAM) == []


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, n):
        return n * self.factor


def defined(source):
    namespace = {}
    exec(source, namespace)
    return namespace["step"]


CHANGES = {
    "code": lambda ctx, k: ctx.parallelize(range(4), 2).map(defined(f"step = lambda n: n * {k}")),
    "helper": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        defined(f"def helper(n): return n * {k}\nstep = lambda n: helper(n)")
    ),
    "global": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        defined(f"T = dict.fromkeys(range(999), {k})\nstep = lambda n: n * T[n]")
    ),
    "closure": lambda ctx, k: ctx.parallelize(range(4), 2).map(lambda n: n * k),
    "default": lambda ctx, k: ctx.parallelize(range(4), 2).map(lambda n, k=k: n * k),
    "partial": lambda ctx, k: ctx.parallelize(range(4), 2).map(partial(mul, k)),
    "built-in method": lambda ctx, k: ctx.parallelize(range(4), 2).map({n: n * k for n in range(4)}.get),
    "object": lambda ctx, k: ctx.parallelize(range(4), 2).map(Scaler(k), on="threads"),
    "broadcast": lambda ctx, k: ctx.parallelize(range(4), 2).map(
        partial(lambda shared, n: n * shared.value, ctx.broadcast(k))
    ),
    "records": lambda ctx, k: ctx.parallelize([n * k for n in range(4)], 2),
    "range": lambda ctx, k: ctx.range(0, 4 * k, k, 2),
    "reducer": lambda ctx, k: (
        ctx.parallelize([(n, v) for n in range(4) for v in (n, 0)])
        .reduce_by_key(lambda a, b: (a + b) * k, 2, lambda key: key // 2)
        .values()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("factor", "computed"), [(2, [1]), (3, [0, 1])])
async def test_resume_takes_only_partitions_of_the_same_work(
    inline_ctx, write, tmp_path, change, factor, computed
):
    switch, log = write("switch", ""), []

    def saving(k):
        rdd = CHANGES[change](inline_ctx, k).map_partitions(failing_last(log, switch, 1))
        return rdd.checkpoint(tmp_path / "saved", resume=True)

    with pytest.raises(KeyError):
        await saving(2)
    switch.unlink()
    log.clear()
    assert sorted(await (await saving(factor)).collect()) == [n * factor for n in range(4)]
    assert sorted(log) == computed
    assert not (tmp_path / "saved/_temporary").exists()


async def test_indexes_after_an_async_step_are_never_resumed(inline_ctx, write, tmp_path):
    switch, log = write("switch", ""), []

    async def available(n):
        return n > 0 or switch.exists()

    def saving():
        rdd = inline_ctx.parallelize(range(4), 2).filter(available).zip_with_index()
        return rdd.map_partitions(failing_last(log, switch, 1)).checkpoint(tmp_path / "saved", resume=True)

    with pytest.raises(KeyError):
        await saving()
    assert not (tmp_path / "saved").exists()
    switch.unlink()
    log.clear()
    assert await (await saving()).collect() == [(1, 0), (2, 1), (3, 2)]


async def test_a_whole_checkpoint_of_other_work_is_refused(inline_ctx, write, tmp_path):
    def saving(step):
        return inline_ctx.text_file(tmp_path / "in").map(step).checkpoint(tmp_path / "saved", resume=True)

    source = write("in", "a\n")
    await saving(lambda line: line.upper())
    with pytest.raises(FileExistsError, match="other steps or code"):
        await saving(lambda line: line.lower())
    write("in", "b\n")
    with pytest.raises(FileExistsError, match="other input files"):
        await saving(lambda line: line.upper())
    source.unlink()
    assert await (await saving(lambda line: line.upper())).collect() == ["A"]


@pytest.mark.parametrize("resume", [False, True])
async def test_overlapping_checkpoints_never_mix(inline_ctx, tmp_path, resume):
    gate = asyncio.Event()

    def saving(letter):
        async def step(n):
            if (letter, n) == ("a", 1):
                await gate.wait()
            return letter

        return inline_ctx.parallelize(range(2), 2).map(step).checkpoint(tmp_path, resume=resume)

    slow = asyncio.create_task(saving("a"))
    while not list(tmp_path.rglob("*.finished")):
        await asyncio.sleep(0.005)
    saved = await saving("b")
    gate.set()
    with pytest.raises(FileExistsError, match="finished first"):
        await slow
    assert await saved.collect() == ["b", "b"]
    assert not (tmp_path / "_temporary").exists()


@pytest.mark.parametrize("rebuilt", [False, True])
async def test_resume_goes_by_the_values_that_workers_were_sent(pctx, write, tmp_path, rebuilt):
    switch, log, table = write("switch", ""), [], {"factor": 2}

    def build():
        pairs = pctx.parallelize(range(4), 2).map(lambda n: (n, n * table["factor"]))
        return pairs.sort_by_key(True, 2).values()

    def saving(rdd):
        return rdd.map_partitions(failing_last(log, switch, 1)).checkpoint(tmp_path / "saved", resume=True)

    rdd = build()
    if rebuilt:
        await rdd.count()
        table["factor"] = 3
    with pytest.raises(KeyError):
        await saving(rdd)
    switch.unlink()
    log.clear()
    saved = await saving(build() if rebuilt else rdd)
    assert await saved.collect() == [n * table["factor"] for n in range(4)]
    assert sorted(log) == ([0, 1] if rebuilt else [1])
