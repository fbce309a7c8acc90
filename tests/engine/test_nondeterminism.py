"""A step that gives other records when it runs again never corrupts a result."""

import asyncio
import itertools
import os
import random
from collections import Counter

import pytest
from probes import blocks, die, first_time, note, notes

import aiordd


@pytest.fixture
async def ctx(tmp_path):
    async with aiordd.Context(workers=2, scratch_dir=tmp_path) as context:
        yield context


def coin(_):
    """Random in a way that its code does not show."""
    return Entropy.next()


class Entropy:
    @staticmethod
    def next():
        return int.from_bytes(os.urandom(4)) / 2**32


async def jittered(n):
    await asyncio.sleep(random.random() / 1000)
    return n


async def flaky(n):
    return 1 // (random.random() > 0.1) * n


UNSTEADY = {
    "unordered": lambda rdd: rdd.map(jittered, ordered=False, concurrency=64),
    "skipping": lambda rdd: rdd.map(flaky, on_error=lambda *_: None),
    "threads": lambda rdd: rdd.filter(lambda n: coin(n) > 0.1, on="threads"),
    "random": lambda rdd: rdd.filter(lambda _: random.random() > 0.1),
}


@pytest.mark.parametrize("step", UNSTEADY.values(), ids=UNSTEADY)
async def test_splits_samples_and_indexes_hold_from_one_action_to_the_next(pctx, step):
    rdd = step(pctx.range(2000))
    train, test = rdd.random_split([4, 1], seed=1)
    rows = [*await train.collect(), *[n async for n in test]]
    assert len(rows) == len(set(rows)) > 1600
    for sample in (
        rdd.sample(False, 0.2, 1),
        rdd.sample(True, 0.2, 1),
        rdd.key_by(bool).sample_by_key(False, {True: 0.2, False: 1}),
    ):
        assert [n async for n in sample] == await sample.collect() == await sample.collect()
    indexes = await rdd.zip_with_index().values().collect()
    assert indexes == list(range(len(indexes)))
    assert await rdd.zip(rdd).filter(lambda both: both[0] != both[1]).is_empty()


async def test_an_endless_source_can_still_be_sampled(pctx):
    async def numbers():
        for n in itertools.count():
            yield n

    assert len(await pctx.from_generators([numbers]).sample(False, 0.1).take(5)) == 5
    assert len(await pctx.range(10**12).map(jittered).sample(False, 0.5).take(5)) == 5


async def test_an_action_that_reads_twice_notices_hidden_randomness(pctx):
    rdd = pctx.range(200_000, num_slices=8).filter(lambda n: coin(n) < 0.5)
    for job in (
        rdd.zip_with_index().count,
        lambda: rdd.take_sample(False, 100),
        lambda: rdd.map(coin).histogram(3),
    ):
        with pytest.raises(aiordd.DataLostError, match=r"other records.*persist"):
            await job()
    train, test = rdd.random_split([1, 1], seed=1)
    assert not set(await train.collect()) & set(await test.collect())


SHUFFLES = {
    "sort": lambda rdd: rdd.sort_by(coin, True, 6),
    "repartition": lambda rdd: rdd.map_partitions(lambda some: sorted(some, key=coin)).repartition(6),
    "cache": lambda rdd: rdd.key_by(coin).cache().partition_by(6).values(),
}


@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
async def test_each_row_comes_once_though_blocks_of_a_random_step_are_lost(ctx, tmp_path, shuffle):
    def lose_blocks(index, rows):
        rows = list(rows)
        if index == 1 and first_time(tmp_path / "x"):
            for path in blocks(tmp_path):
                path.unlink()
        return rows

    rows = await shuffle(ctx.range(3000, num_slices=3)).map_partitions_with_index(lose_blocks).collect()
    assert sorted(rows) == list(range(3000))


@pytest.mark.parametrize("shuffle", [lambda rdd: rdd.group_by_key(6), lambda rdd: rdd.sort_by_key(True, 6)])
async def test_a_large_block_that_is_made_again_the_same_undoes_nothing(ctx, tmp_path, shuffle):
    def lose_blocks(index, rows):
        count = len(list(rows))
        note(tmp_path / "log", index)
        if index == 1 and first_time(tmp_path / "x"):
            for path in blocks(tmp_path):
                path.unlink()
        return [count]

    pairs = ctx.range(200_000, num_slices=2).map(lambda n: (f"key {n * 7919 % 200_000}", {"n": n}))
    assert await shuffle(pairs).map_partitions_with_index(lose_blocks).sum() == 200_000
    assert Counter(notes(tmp_path / "log")) == Counter("012345")


async def test_a_split_whose_kept_records_are_lost_fails_rather_than_overlaps(ctx, tmp_path):
    train, test = ctx.range(500).filter(lambda n: coin(n) < 0.5).random_split([1, 1], seed=1)
    steady = ctx.range(500).map(str).random_split([1, 1], seed=1)[0]
    await train.count()
    expected = await steady.collect()
    for path in blocks(tmp_path):
        path.unlink()
    assert await steady.collect() == expected
    with pytest.raises(aiordd.DataLostError, match="other records"):
        await test.count()


@pytest.mark.parametrize("order", [int, coin])
async def test_a_stream_resumes_only_where_the_records_so_far_come_again(ctx, tmp_path, order):
    def rows(numbers):
        for position, n in enumerate(sorted(numbers, key=order)):
            if position == 150_000 and first_time(tmp_path / "x"):
                die()
            yield {"n": n}

    async def read():
        return [row["n"] async for row in ctx.range(200_000, num_slices=1).map_partitions(rows)]

    if order is int:
        assert await read() == list(range(200_000))
    else:
        with pytest.raises(aiordd.DataLostError, match="streamed"):
            await read()


async def test_a_node_computes_from_the_records_that_it_prepared_from(pctx):
    class Shares(aiordd.Node):
        def __init__(self, parent):
            self.parent, self.dependencies = parent, [aiordd.OneToOneDependency(parent)]

        async def prepare(self, run_job):
            self.total = sum(await run_job(self.parent, sum))

        async def get_partitions(self):
            return await self.parent.get_partitions()

        async def compute(self, split, task):
            async for number in self.parent.iterator(split, task):
                yield number / self.total

    assert await pctx.from_node(
        Shares(pctx.range(50).map(lambda _: random.random()).node)
    ).sum() == pytest.approx(1)
