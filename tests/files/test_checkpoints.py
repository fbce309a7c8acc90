import asyncio
import json
from operator import add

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
