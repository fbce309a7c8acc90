import asyncio
import contextlib
from functools import partial

import pyarrow
import pytest
from probes import note, notes, until

import aiordd


async def test_foreach_batch_writes_every_record_once(ctx):
    async def write(batch):
        if batch[0] == 4 and not failed:
            failed.append(batch)
            raise ConnectionError
        written.append(batch)

    written, failed, total = [], [], ctx.accumulator(0)
    await ctx.range(14, num_slices=2).foreach_batch(write, 4, retries=1)
    assert sorted(written) == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9, 10], [11, 12, 13]]
    await ctx.range(14).foreach_batch(lambda batch: total.add(len(batch)), 4)
    assert total.value == 14


@pytest.mark.parametrize("through_workers", [False, True])
async def test_a_batch_goes_when_it_is_old_and_the_source_goes_on(ctx, through_workers):
    async def feed():
        while (burst := await queue.get()) is not None:
            for n in burst:
                yield n

    queue, written = asyncio.Queue(), asyncio.Queue()
    records = ctx.from_generators([feed]).map(abs) if through_workers else ctx.from_generators([feed])
    job = asyncio.create_task(records.foreach_batch(written.put, 4, max_wait=0.02))
    for burst in ([1], [2], range(3, 13)):
        queue.put_nowait(burst)
        batches = []
        while sum(map(len, batches)) < len(burst):
            batches.append(await written.get())
        assert [n for batch in batches for n in batch] == list(burst)
        assert max(map(len, batches)) <= 4
    queue.put_nowait(None)
    await job


async def test_a_trickle_does_not_put_the_deadline_off_and_leaving_closes_it(ctx):
    async def trickle():
        try:
            while True:
                yield await asyncio.sleep(0.002, 1)
        finally:
            closed.set()

    closed = asyncio.Event()
    assert await ctx.from_generators([trickle]).map_batches(lambda b: [len(b)], 10**9, max_wait=0.03).first()
    await closed.wait()


async def test_a_full_or_last_batch_does_not_wait(ctx):
    rows = ctx.from_arrow(pyarrow.table({"n": pyarrow.array(range(5), pyarrow.int8())}), 1)
    assert await rows.map_batches(lambda batch: [len(batch)], 2, max_wait=1000).collect() == [2, 2, 1]
    types = rows.map_batches(lambda batch: [str(batch["n"].type)], 3, "arrow", max_wait=1000)
    assert await types.collect() == ["int8", "int8"]
    with pytest.raises(ValueError, match="max_wait must be above 0"):
        rows.map_batches(list, 2, max_wait=0)


@pytest.mark.parametrize("action", ["collect", "stream", "shuffle"])
async def test_concurrency_bounds_the_open_generators(ctx, action):
    async def cursor(n):
        opened.add(n)
        peaks.append(len(opened))
        await asyncio.sleep(0.005)
        await until(lambda: len(peaks) > 1)
        yield n
        opened.remove(n)

    opened, peaks = set(), []
    numbers = ctx.from_generators([partial(cursor, n) for n in range(20)], concurrency=3)
    numbers = numbers.map(partial(asyncio.sleep, 0))
    if action == "shuffle":
        numbers = numbers.repartition(2)
    found = [n async for n in numbers] if action == "stream" else await numbers.collect()
    assert sorted(found) == list(range(20))
    assert 1 < max(peaks) <= 3
    with pytest.raises(ValueError, match="at least 1"):
        ctx.from_generators([], concurrency=0)


async def same(n):
    return n


async def swallowing(records):
    with contextlib.suppress(Exception):
        async for record in records:
            yield record


BETWEEN = {
    "nothing": lambda rdd: rdd,
    "a plain step": lambda rdd: rdd.map(abs),
    "a step with retries": lambda rdd: rdd.map(abs, retries=1),
    "a partition's step": lambda rdd: rdd.map_partitions(lambda records: (n for n in records)),
    "two trips": lambda rdd: rdd.map(abs).map(same).map(abs),
    "a trip and back": lambda rdd: rdd.map(abs).map(same),
    "a coalesce": lambda rdd: rdd.map(abs).coalesce(1),
    "a step that swallows it": lambda rdd: rdd.map_partitions(swallowing, on="workers"),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("on", ["loop", "workers"])
async def test_a_waiting_batch_goes_before_its_source_s_error(ctx, tmp_path, between, on):
    async def socket():
        for n in range(50):
            yield n
        raise error

    def write(batch):
        note(tmp_path / "written", " ".join(map(str, batch)))

    error = ConnectionError()
    with pytest.raises(ConnectionError) as caught:
        await BETWEEN[between](ctx.from_generators([socket])).foreach_batch(write, 30, max_wait=600, on=on)
    assert (caught.value, notes(tmp_path / "written")) == (error, [str(n) for n in range(50)])


@pytest.mark.parametrize("options", [{}, {"on": "loop"}, {"on_error": "skip", "max_errors": 1}])
async def test_a_waiting_batch_goes_before_a_step_s_error(ctx, options):
    written, inverses = [], ctx.parallelize([1, 1, 0, 0], 1).map(lambda n: 1 // n, **options)
    with pytest.raises((ZeroDivisionError, aiordd.TooManyErrorsError)):
        await inverses.map(abs).foreach_batch(written.extend, 30, max_wait=600, on="loop")
    assert written == [1, 1]


async def test_a_last_batch_that_cannot_be_written_says_so(ctx):
    inverses = ctx.parallelize([1, 0], 1).map(lambda n: 1 // n, on="loop").map(abs)
    with pytest.raises(IndexError):
        await inverses.foreach_batch(lambda batch: batch[1], 30, max_wait=600, on="loop")


@pytest.mark.parametrize("ordered", [True, False])
async def test_each_side_of_a_streamed_union_keeps_its_own_concurrency(inline_ctx, ordered):
    opened, counts = set(), []

    async def cursor(n):
        opened.add(n)
        await asyncio.sleep(0.01)
        counts.append(len(opened))
        yield n
        opened.remove(n)

    async def same(n):
        return n

    bounded = inline_ctx.from_generators([partial(cursor, n) for n in range(1, 13)], concurrency=2)
    both = inline_ctx.range(1, num_slices=1).map(same).union(bounded)
    assert sorted([n async for n in both.stream(ordered=ordered)]) == list(range(13))
    assert max(counts) == 2


async def test_a_concurrency_that_covers_its_source_holds_back_no_other(inline_ctx):
    def endless(name, count, concurrency):
        async def names():
            while True:
                await asyncio.sleep(0.001)
                yield name

        return inline_ctx.from_generators([names] * count, concurrency=concurrency)

    seen, sources = set(), endless("a", 2, 4).union(endless("b", 1, 1)).union(endless("c", 1, 2))
    async with asyncio.timeout(30), sources.stream(ordered=False) as names:
        while len(seen) < 3:
            seen.add(await anext(names))
    assert seen == {"a", "b", "c"}
