import asyncio
import itertools
import os
import shutil
from operator import add

import pytest
from probes import blocks, die, first_time, note, notes, worker_pids

import aiordd


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
async def ctx(scratch):
    async with aiordd.Context(workers=2, scratch_dir=scratch) as context:
        yield context


def crash_once(marker, when=lambda record: True):
    def function(record):
        if when(record) and first_time(marker):
            die()
        return record

    return function


async def blocks_made_by(job, scratch):
    before = set(blocks(scratch))
    return await job, [path for path in blocks(scratch) if path not in before]


def flip_a_byte(path, where):
    data = bytearray(path.read_bytes())
    data[where] ^= 0xFF
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "corrupt frame": lambda path: flip_a_byte(path, 20),
    "corrupt table": lambda path: flip_a_byte(path, -7),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kept", ["shuffle", "cache"])
async def test_a_damaged_block_reruns_only_the_task_that_made_it(ctx, scratch, tmp_path, damage, kept):
    def noted(index, numbers):
        note(tmp_path / "log", index)
        return ((n % 10, n) for n in numbers)

    pairs = ctx.range(1000, num_slices=4).map_partitions_with_index(noted)
    rdd = pairs.cache() if kept == "cache" else pairs.group_by_key()
    expected, made = await blocks_made_by(rdd.collect(), scratch)
    DAMAGE[damage](made[1])
    assert await rdd.collect() == expected
    assert len(notes(tmp_path / "log")) == 5


async def test_repartitioning_twice_survives_a_lost_map_output(ctx, scratch):
    rdd = ctx.range(1000, num_slices=3).repartition(4).repartition(5)
    expected, made = await blocks_made_by(rdd.glom().collect(), scratch)
    made[0].unlink()
    made[-1].unlink()
    assert await rdd.glom().collect() == expected
    assert sorted(itertools.chain(*expected)) == list(range(1000))


async def test_a_wiped_scratch_folder_is_recovered_from(tmp_path):
    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as ctx:
        table, captured = ctx.broadcast({0: "a", 1: "b"}), list(range(100_000))
        rdd = ctx.range(100, num_slices=9).map(lambda n: (table.value[captured[n] % 2], n)).reduce_by_key(add)
        expected = await rdd.collect()
        shutil.rmtree(next(tmp_path.iterdir()))
        for pid in await worker_pids(ctx):
            os.kill(pid, 9)
        assert await rdd.collect() == expected


async def test_an_accumulator_counts_once_despite_a_retry_and_a_second_action(ctx, tmp_path):
    rows = ctx.accumulator(0)
    rdd = ctx.range(10).map(lambda n: rows.add(1) or n).map(crash_once(tmp_path / "x", lambda n: n == 8))
    assert await rdd.count() == await rdd.count() == 10
    assert rows.value == 10


async def test_samples_and_groups_are_the_same_after_a_retry(ctx, tmp_path):
    sample = ctx.range(20_000).sample(False, 0.3, seed=5)
    assert (
        await sample.collect() == await sample.map(crash_once(tmp_path / "x", lambda n: n > 5000)).collect()
    )

    def groups(step):
        return ctx.range(20_000, num_slices=6).map(step).group_by(lambda n: str(n % 50)).collect()

    assert await groups(abs) == await groups(crash_once(tmp_path / "y", lambda n: n == 100))


async def test_a_record_that_kills_every_worker_fails_only_its_own_job(ctx, tmp_path):
    async def outlast_the_crashes(n):
        while not (tmp_path / "over").exists():
            await asyncio.sleep(0.01)
        return n

    def poison(n):
        if n == 7:
            note(tmp_path / "log", "attempt")
            die()

    neighbour = asyncio.ensure_future(ctx.range(4).map(outlast_the_crashes, on="workers").sum())
    with pytest.raises(aiordd.WorkerLostError, match=r"partition 1 was killed by SIGKILL"):
        await ctx.range(10).map(poison).collect()
    (tmp_path / "over").touch()
    assert await neighbour == 6
    assert len(notes(tmp_path / "log")) == 4


async def test_a_users_error_is_not_retried(ctx, tmp_path):
    with pytest.raises(ZeroDivisionError):
        await ctx.range(1).map(lambda n: note(tmp_path / "log", "call") or 1 / n).collect()
    assert notes(tmp_path / "log") == ["call"]


async def test_losing_an_indeterminate_output_reruns_all_its_consumers(ctx, scratch, tmp_path):
    tickets = itertools.count()

    async def ticket(n):
        return next(tickets), n

    def lose_map_output_between_reducers(index, pairs):
        if index == 0 and first_time(tmp_path / "x"):
            for path in set(blocks(scratch)) - before:
                path.unlink()
        return pairs

    before = set(blocks(scratch))
    # A rerun sends each number to another partition, so mixing two runs would repeat or drop some.
    shuffled = ctx.range(30, num_slices=3).map(ticket).partition_by(7, lambda key: key)
    rows = await shuffled.map_partitions_with_index(
        lambda i, pairs: lose_map_output_between_reducers(i, [*pairs])
    ).collect()
    assert sorted(n for _, n in rows) == list(range(30))
    assert next(tickets) > 30


@pytest.mark.parametrize("replayable", [False, True])
async def test_only_a_replayable_source_is_read_again(ctx, tmp_path, replayable):
    async def numbers():
        for n in range(10):
            yield n

    job = ctx.from_generators([numbers], replayable=replayable).map(crash_once(tmp_path / "x")).collect()
    if replayable:
        assert await job == list(range(10))
    else:
        with pytest.raises(aiordd.DataLostError, match="replayable=True"):
            await job


async def test_a_full_scratch_disk_fails_the_job_and_the_context_recovers(tmp_path):
    def limit_files(size):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    async with aiordd.Context(workers=1, scratch_dir=tmp_path) as ctx:
        rdd = ctx.range(100_000).key_by(str).group_by_key()
        await ctx.parallelize([10_000]).foreach(limit_files)
        with pytest.raises(OSError, match="scratch_dir="):
            await rdd.count()
        assert blocks(tmp_path) == []
        await ctx.parallelize([-1]).foreach(limit_files)
        assert await rdd.count() == 100_000


async def test_an_unusable_scratch_dir_is_refused_on_entry(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="scratch_dir="):
        async with aiordd.Context(scratch_dir=tmp_path / "file" / "below"):
            pass


async def test_deep_lineage(ctx):
    async def same(n):
        return n

    partitions = mixed = shuffles = ctx.parallelize([(1, 0)], 1)
    for _ in range(1500):
        partitions = partitions.map_partitions(lambda pairs: [(key, n + 1) for key, n in pairs])
    for _ in range(300):
        mixed = mixed.map_values(same).map_values(lambda n: n + 1)
        shuffles = shuffles.map(lambda pair: (pair[0], pair[1] + 1)).reduce_by_key(add, 1)
    assert await partitions.collect() == [(1, 1500)]
    assert await mixed.collect() == await shuffles.collect() == [(1, 300)]
