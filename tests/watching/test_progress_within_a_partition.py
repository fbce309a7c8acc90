"""Each job is held at a known record, and its progress must then say so."""

import asyncio
import gzip
import os
import threading
import time
from operator import add

import pytest
from probes import until

import aiordd

COUNT = 2000


async def progress_when_held(ctx, action, gate, low, high):
    """Waits for the estimate to pass `low`, and checks that it stays under `high`."""
    known = set(ctx.jobs)
    running = asyncio.ensure_future(action)
    try:
        await until(lambda: set(ctx.jobs) - known)
        job = ctx.jobs[-1]
        seen = []
        await until(lambda: seen.append(job.stages and job.stages[-1].progress) or (seen[-1] or 0) >= low)
        await asyncio.sleep(0.25)  # For one more report from the worker.
        stage = job.stages[-1]
        assert (stage.finished, job.state) == (0, "running")
        assert low <= stage.progress <= high
        assert stage.progress / len(job.stages) <= job.progress < 1
    finally:
        gate()
        await running
    assert job.progress == stage.progress == job.tasks[-1].progress == 1


async def progress_of_held_calls(ctx, rdd, count):
    gate, calls = asyncio.Event(), 0

    async def call(record):
        nonlocal calls
        if (calls := calls + 1) > 0.6 * count:
            await gate.wait()

    await progress_when_held(ctx, rdd.foreach(call), gate.set, 0.5, 0.7)


def text_file(ctx, folder, count, name="lines.txt", pack=bytes):
    lines = "".join(f"{os.urandom(20).hex()}\n" for _ in range(count))
    (folder / name).write_bytes(pack(lines.encode()))
    return ctx.text_file(folder / name, min_partitions=1)


def small_files(ctx, folder, count):
    for number in range(100):
        (folder / f"{number}.txt").write_text("line\n" * (count // 100))
    return ctx.text_file(folder).coalesce(1)


async def passed_on(record):
    return record


SOURCES = {
    "range": lambda ctx, folder, n: ctx.range(n, num_slices=1),
    "collection": lambda ctx, folder, n: ctx.parallelize(range(n), 1),
    "text": text_file,
    "gzip": lambda ctx, folder, n: text_file(ctx, folder, n, "lines.txt.gz", gzip.compress),
    "small files": small_files,
    "coalesced": lambda ctx, folder, n: ctx.range(n, num_slices=10).coalesce(1),
    "filtered": lambda ctx, folder, n: ctx.range(4 * n, num_slices=1).filter(lambda k: k % 4 == 0),
    "cache": lambda ctx, folder, n: ctx.range(n, num_slices=1).map(str).cache(),
    "sums": lambda ctx, folder, n: ctx.range(n, num_slices=2).map(lambda k: (k, k)).reduce_by_key(add, 1),
    "sorted": lambda ctx, folder, n: ctx.range(n, num_slices=2).sort_by(lambda k: -k, num_partitions=1),
    "async step": lambda ctx, folder, n: ctx.range(n, num_slices=1).map(passed_on),
    "batches": lambda ctx, folder, n: ctx.range(10 * n, num_slices=1).map_batches(lambda b: b[:1], 10),
}


@pytest.mark.parametrize("count", [COUNT, pytest.param(100 * COUNT, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("source", SOURCES)
async def test_progress_follows_an_async_step_and_not_the_reading_ahead(pctx, tmp_path, source, count):
    await progress_of_held_calls(pctx, SOURCES[source](pctx, tmp_path, count), count)


@pytest.mark.parametrize("operation", ["sort_by_key", "group_by_key"])
async def test_the_short_batches_of_a_spilled_shuffle_are_not_its_end(operation):
    async with aiordd.Context(workers=1, memory="4MB", optimize=False) as ctx:
        pairs = ctx.range(5 * COUNT, num_slices=1).map(lambda k: (k * 7919 % 10_007, f"{k:2000}"))
        await progress_of_held_calls(ctx, getattr(pairs, operation)(num_partitions=1), 5 * COUNT)


def crawler(gate):
    """Slow from its 1,200th call until the file `gate` exists, so that its worker can still report."""
    calls = []

    def crawl(record):
        calls.append(None)
        if len(calls) > 0.6 * COUNT and not os.path.exists(gate):
            time.sleep(0.05)
        return record

    return crawl


async def each_awaited(function, records):
    async for record in records:
        yield function(record)
        await asyncio.sleep(0)


STEPS = {
    "map": lambda rdd, f: rdd.map(f),
    "two loops": lambda rdd, f: rdd.map(f).map_partitions(iter).map(str),
    "before an async step": lambda rdd, f: rdd.map(f).map(passed_on),
    "map_partitions": lambda rdd, f: rdd.map_partitions(lambda records: map(f, records)),
    "in a thread": lambda rdd, f: rdd.map_partitions(lambda records: map(f, records), on="threads"),
    "async": lambda rdd, f: rdd.map_partitions(lambda records: each_awaited(f, records), concurrency=1),
}


@pytest.mark.parametrize("step", STEPS)
async def test_progress_moves_within_one_batch(pctx, tmp_path, step):
    rdd = STEPS[step](pctx.range(COUNT, num_slices=1), crawler(str(tmp_path / "gate")))
    await progress_when_held(pctx, rdd.count(), (tmp_path / "gate").touch, 0.55, 0.7)


async def test_a_batch_on_its_way_to_a_thread_is_not_done(pctx):
    gate, began = threading.Event(), threading.Event()

    def hold(records):
        next(records)
        began.set()
        gate.wait()
        return []

    counting = asyncio.ensure_future(
        pctx.range(COUNT, num_slices=1).map_partitions(hold, on="threads").count()
    )
    known, highest = set(pctx.jobs), 0
    try:
        while not (began.is_set() or counting.done()):
            await asyncio.sleep(0)
            highest = max([highest, *(job.progress for job in set(pctx.jobs) - known)])
    finally:
        gate.set()
        await counting
    assert highest < 0.1


async def test_a_source_of_unknown_size_claims_no_progress(ctx):
    gate = asyncio.Event()

    async def feed():
        yield 1
        await gate.wait()

    await progress_when_held(ctx, ctx.from_generators([feed]).count(), gate.set, 0, 0)
