"""Caches, broadcasts and accumulators."""

import asyncio
import threading
import uuid
from collections import Counter
from operator import add, or_

import pytest

import aiordd


def stamped(ctx):
    """Its records differ each time that they are computed."""
    return ctx.range(4, num_slices=2).map(lambda n: (n, uuid.uuid4()))


@pytest.mark.parametrize("level", ["memory", "memory_and_disk", "disk"])
async def test_a_persisted_rdd_is_computed_once_until_it_is_unpersisted(ctx, level):
    rdd = stamped(ctx)
    child = rdd.map(tuple)
    assert await child.collect() != await child.collect()
    assert rdd.persist(level) is rdd
    head, rows = await rdd.first(), await rdd.collect()
    assert head == rows[0]
    assert rows == await child.collect() == await rdd.sort_by_key().collect() == [row async for row in rdd]
    assert rdd.unpersist().storage_level is None
    assert rows != await child.collect()


async def test_a_union_that_is_cached_later_is_read_from_its_cache(ctx):
    inner = stamped(ctx) + stamped(ctx)
    outer = inner + ctx.empty_rdd()
    await outer.count()
    assert await inner.cache().collect() == await outer.collect()


async def test_a_failed_partition_is_not_cached(ctx):
    failures = [KeyError("once")]

    def flaky(n):
        if n == 2 and failures:
            raise failures.pop()
        return n

    numbers = ctx.range(4, num_slices=1).map(flaky, on="loop").cache()
    with pytest.raises(KeyError):
        await numbers.collect()
    assert await numbers.collect() == [0, 1, 2, 3]


SHARED = {
    "cache": lambda rdd: rdd.cache(),
    "shuffle": lambda rdd: rdd.partition_by(2),
    "sort": lambda rdd: rdd.sort_by_key(),
}


@pytest.mark.parametrize("share", SHARED.values(), ids=SHARED)
async def test_jobs_that_run_at_once_compute_what_they_share_once(ctx, share):
    rdd = share(stamped(ctx))
    first, *others = await asyncio.gather(*(rdd.map(tuple).collect() for _ in range(4)))
    assert others == [first] * 3


@pytest.mark.parametrize("share", SHARED.values(), ids=SHARED)
async def test_cancelling_one_job_does_not_fail_another_that_shares_its_work(ctx, share):
    calls, started, release = [], asyncio.Event(), asyncio.Event()

    async def held(n):
        calls.append(n)
        started.set()
        await release.wait()
        return n, n

    rdd = share(ctx.range(4, num_slices=2).map(held))
    first = asyncio.create_task(rdd.count())
    await started.wait()
    second = asyncio.create_task(rdd.collect())
    await asyncio.sleep(0.05)
    first.cancel()
    await asyncio.wait([first])
    release.set()
    assert sorted(await second) == [(n, n) for n in range(4)]
    assert sorted(calls) == [0, 1, 2, 3]


async def test_unpersisting_does_not_fail_a_running_job(ctx):
    numbers = ctx.range(40, num_slices=8).map(abs).cache()
    await numbers.count()
    assert await numbers.map(lambda n: numbers.unpersist() and n, on="loop").sum() == sum(range(40))


async def test_a_broadcast_is_read_wherever_a_function_runs(ctx):
    names = ctx.broadcast({0: "zero", 1: "one"})
    nested = ctx.broadcast([names])
    numbers = ctx.range(2)
    for on in ("workers", "loop", "threads"):
        assert await numbers.map(lambda n: nested.value[0].value[n], on=on).collect() == ["zero", "one"]
    pairs = numbers.map(lambda n: (0, n))
    assert await pairs.reduce_by_key(lambda a, b: names.value[b]).collect() == [(0, "one")]
    assert await pairs.partition_by(3, lambda key: len(names.value)).glom().map(len).collect() == [0, 0, 2]
    assert await numbers.top(1, lambda n: names.value[n]) == [0]


async def test_a_large_broadcast_logs_no_warning(ctx, caplog):
    table = ctx.broadcast(bytes(3 << 20))
    assert await ctx.range(4, num_slices=4).map(lambda _: len(table.value)).collect() == [3 << 20] * 4
    assert caplog.messages == []


async def test_a_broadcast_is_pickled_when_it_is_made(ctx):
    numbers = [1]
    shared = ctx.broadcast(numbers)
    numbers.append(2)
    assert await ctx.range(1).map(lambda _: shared.value).collect() == [[1]]
    with pytest.raises(aiordd.ShippingError, match="lock"):
        ctx.broadcast(threading.Lock())


@pytest.mark.parametrize("on", ["workers", "loop", "threads"])
async def test_an_accumulator_counts_each_partition_of_each_step_once(ctx, on):
    seen = ctx.accumulator(0)
    counted = ctx.range(10, num_slices=3).map(lambda n: seen.add(1) or n, on=on)
    await counted.take(2)
    await counted.count()
    assert seen.value == 10
    await counted.cartesian(counted).count()
    await counted.sort_by(abs).zip_with_index().collect()
    assert seen.value == 10
    await counted.filter(lambda n: seen.add(100), on=on).count()
    assert seen.value == 1010


async def test_each_foreach_is_a_new_step(ctx):
    total = ctx.accumulator(5)

    def add_up(n):
        nonlocal total
        total += n

    for expected in (15, 25):
        await ctx.range(5).foreach(add_up)
        assert total.value == expected
    total += 1
    assert total.value == 26


async def test_an_accumulator_counts_in_every_kind_of_function(ctx):
    numbers = ctx.range(6, num_slices=3)
    for run, expected in [
        (lambda f: numbers.map_partitions(lambda ns: map(f, ns)).count(), 6),
        (lambda f: numbers.map(f).map_partitions(lambda ns: [next(ns), *ns]).count(), 6),
        (lambda f: numbers.map(f).pipe("cat").count(), 6),
        (lambda f: numbers.map(f).cache().map(f).count(), 12),
        (lambda f: numbers.map(f).map(f).key_by(f).group_by_key().count(), 18),
        (lambda f: numbers.key_by(bool).reduce_by_key(lambda a, b: f(a)).count(), 4),
        (lambda f: numbers.reduce(lambda a, b: f(a)), 5),
        (lambda f: numbers.tree_reduce(lambda a, b: f(a)), 5),
    ]:
        calls = ctx.accumulator(0)
        await run(lambda n, calls=calls: calls.add(1) or n)
        assert calls.value == expected


async def test_a_failed_task_adds_nothing(ctx):
    seen = ctx.accumulator(0)
    with pytest.raises(ZeroDivisionError):
        await ctx.range(5, num_slices=1).map(lambda n: seen.add(1) or 1 / (4 - n)).collect()
    assert seen.value == 0


async def test_accumulators_with_their_own_merge(ctx):
    def update(counts, more):
        counts.update(more)
        return counts

    zero = Counter()
    letters, kinds, longest = (
        ctx.accumulator(zero, update),
        ctx.accumulator(set(), or_),
        ctx.accumulator(0, max),
    )
    words = ctx.parallelize(["ab", "b", "abc"], 3)
    await words.foreach(lambda w: (letters.add(Counter(w)), kinds.add({w[0]}), longest.add(len(w))))
    assert (letters.value, kinds.value, longest.value) == (Counter("abbabc"), {"a", "b"}, 3)
    assert not zero


async def test_a_worker_cannot_read_an_accumulator(ctx):
    total = ctx.accumulator(0, add)
    with pytest.raises(RuntimeError, match="only add"):
        await ctx.range(1).map(lambda _: total.value).collect()
