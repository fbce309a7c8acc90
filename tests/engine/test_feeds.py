"""Windows over sources that never end: when they close, and what the feed holds meanwhile."""

import asyncio
import gc
import itertools
import math
import os
import signal
import time
import tracemalloc
from functools import partial

import psutil
import pytest
from probes import blocks, until, worker_pids

import aiordd


def same(record):
    return record


class Source:
    """Gives what is put in, and then waits."""

    def __init__(self, *records):
        self.queue, self.is_open, self.closings = asyncio.Queue(), False, 0
        self.put(*records)

    def put(self, *records):
        for record in records:
            self.queue.put_nowait(record)

    async def __call__(self):
        self.is_open = True
        try:
            while not isinstance(record := await self.queue.get(), Exception):
                yield record
            raise record
        finally:
            await asyncio.sleep(0)
            self.is_open, self.closings = False, self.closings + 1


async def feed_of(ctx):
    def running():
        return [job.feed for job in ctx.jobs if job.feed and job.state == "running"]

    await until(running)
    return running()[-1]


async def next_records(windows):
    return sorted(await (await anext(windows)).records.collect())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("in_workers", [False, True])
async def test_a_window_of_arrivals_closes_while_the_source_is_silent(ctx, in_workers):
    events, before = ctx.from_generators([Source("only")]), time.time()
    async with (events.map(same) if in_workers else events).windows(0.1, every=0.05) as windows:
        one, other = await anext(windows), await anext(windows)
    assert before < one.end < other.end <= time.time()
    assert round(one.end - one.start, 3) == 2 * round(other.start - one.start, 3) == 0.1
    assert await one.records.collect() == await other.records.collect() == ["only"]


async def test_a_window_waits_for_every_partition(ctx):
    fast, slow = Source(1, 50, 2), Source()
    async with ctx.from_generators([fast, slow]).windows(10, time=same, lateness=2, idle=1000) as windows:
        feed = await feed_of(ctx)
        slow.put(3, 11)
        await until(lambda: feed.records == 5 and feed.watermark == 11)
        assert feed.windows == 0
        slow.put(12)
        assert await next_records(windows) == [1, 2, 3]


async def test_a_quiet_partition_is_not_waited_for_and_may_then_be_late(ctx):
    busy, quiet, late = Source(1, 1000), Source(), []
    events = ctx.from_generators([busy, quiet])
    async with events.windows(1000, time=same, idle=0.05, on_late=late.append) as windows:
        assert await next_records(windows) == [1]
        quiet.put(2, 1001, 2000)
        assert await next_records(windows) == [1000, 1001]
        assert late == [2]


async def test_when_all_are_quiet_time_runs_on_with_the_clock(ctx):
    source = Source(999.9)
    async with ctx.from_generators([source]).windows(1000, time=same, idle=0.05) as windows:
        assert await next_records(windows) == [999.9]
        source.put(1500)
        feed = await feed_of(ctx)
        await until(lambda: feed.watermark > 1500.1)
        source.put(1200, 2000)
        assert await next_records(windows) == [1200, 1500]


async def test_all_the_partitions_of_an_endless_step_are_read(ctx):
    async def subscribe(channel):
        yield channel
        yield 100
        await asyncio.Event().wait()

    events = ctx.range(7, num_slices=7).flat_map(subscribe, concurrency=7)
    async with events.windows(10, time=same, idle=1000) as windows:
        assert await next_records(windows) == list(range(7))


async def test_a_timeout_on_the_next_window_loses_nothing(ctx):
    source = Source(1)
    async with ctx.from_generators([source]).windows(10, time=same, idle=1000) as windows:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(windows), 0.02)
        source.put(2, 10)
        assert await next_records(windows) == [1, 2]


async def test_the_source_is_read_ahead_up_to_a_bound_and_none_is_then_quiet(pctx):
    ctx, produced = pctx, 0

    async def endless():
        nonlocal produced
        for number in itertools.count():
            produced += 1
            yield number

    async with ctx.from_generators([endless, endless]).windows(100, time=same, idle=1) as windows:
        feed = await feed_of(ctx)
        await until(lambda: feed.waiting == 32)
        await asyncio.sleep(1.2)
        assert feed.waiting == 32 and produced < 50_000
        assert [await (await anext(windows)).records.count() for _ in range(50)] == [200] * 50


async def test_a_partition_that_waits_for_its_turn_is_not_quiet(inline_ctx, monkeypatch):
    async def slowly(_):
        if not waits:
            last.put(11, 20)
        waits.append(await asyncio.sleep(0.02, 20_000_000))

    waits = []
    monkeypatch.setattr("aiordd.actions.windows.watermarks.monotonic_ns", lambda: sum(waits))
    # Each of the first keeps the feed busy with a late record, while the last waits behind them.
    busy, last = [Source(25) for _ in range(20)], Source(10)
    events = inline_ctx.from_generators([*busy, last])
    async with events.windows(10, time=same, idle=0.2, on_late=slowly) as windows:
        feed = await feed_of(inline_ctx)
        await until(lambda: feed.records == 21)
        for source in busy:
            source.put(0)
        assert await next_records(windows) == [10, 11]


@pytest.mark.parametrize("how", ["leave", "cancel", "drop", "cancel the group"])
async def test_the_sources_are_closed(ctx, how, no_collector):
    sources = [Source(1), Source()]

    async def read(windows):
        async with windows:
            await anext(windows)

    with ctx.job_group("feed") as group:
        windows = await ctx.from_generators(sources).map(same).windows(10**6, time=same).__aenter__()
    await until(lambda: all(source.is_open for source in sources))
    if how == "leave":
        await windows.__aexit__(None, None, None)
    elif how == "drop":
        del windows
        await until(lambda: all(source.closings for source in sources))
    else:
        reading = asyncio.create_task(read(windows))
        await asyncio.sleep(0)
        (reading if how == "cancel" else group).cancel()
        with pytest.raises(asyncio.CancelledError if how == "cancel" else aiordd.JobCancelledError):
            await reading
    assert [source.closings for source in sources] == [1, 1]


@pytest.mark.parametrize("fault", [OSError("cut"), 1], ids=["a source's error", "a late record"])
async def test_leaving_a_feed_that_is_failing_waits_for_its_sources(ctx, fault):
    async def slow_to_close():
        try:
            yield 100
            await asyncio.Event().wait()
        finally:
            closing.set()
            closed.append(await asyncio.sleep(0.05))

    closing, closed, other = asyncio.Event(), [], Source(100)
    async with ctx.from_generators([slow_to_close, other]).windows(10, time=same, idle=1000):
        feed = await feed_of(ctx)
        await until(lambda: feed.watermark == 100)
        other.put(fault)
        await closing.wait()
    assert closed


@pytest.mark.parametrize("in_workers", [False, True])
async def test_a_source_that_fails_gives_its_closed_windows_and_no_short_one(ctx, in_workers):
    events = ctx.from_generators([Source(1, 2, 11, OSError("cut"))])
    async with (events.map(same) if in_workers else events).windows(10, time=same) as windows:
        assert await next_records(windows) == [1, 2]
        with pytest.raises(OSError, match="cut"):
            await anext(windows)


@pytest.mark.parametrize("replayable", [False, True])
@pytest.mark.parametrize("in_workers", [False, True])
async def test_killed_workers_give_right_windows_or_an_error(in_workers, replayable):
    source = Source(1, 11)
    async with aiordd.Context(workers=2) as ctx:
        events = ctx.from_generators([source], replayable=replayable)
        async with (events.map(same) if in_workers else events).windows(10, time=same, idle=1000) as windows:
            first = await anext(windows)
            for pid in await worker_pids(ctx):
                os.kill(pid, signal.SIGKILL)
            source.put(12, 20)
            assert await first.records.collect() == [1]
            if in_workers:
                with pytest.raises(aiordd.DataLostError):
                    await anext(windows)
            else:
                assert await next_records(windows) == [11, 12]


async def test_a_lost_block_is_an_error(tmp_path):
    async with aiordd.Context(workers=1, scratch_dir=tmp_path) as ctx:
        (window,) = [window async for window in ctx.range(5).windows(10, time=same)]
        blocks(tmp_path)[0].unlink()
        with pytest.raises(aiordd.DataLostError, match="window"):
            await window.records.count()


async def test_blocks_go_with_the_last_window_that_has_them(tmp_path, no_collector):
    async with aiordd.Context(workers=1, scratch_dir=tmp_path) as ctx:
        events = ctx.from_generators([Source(5, 15, 25, 35, 45)])
        async with events.windows(20, every=10, time=same, idle=1000) as windows:
            one, other = await anext(windows), await anext(windows)
            feed = await feed_of(ctx)
            await until(lambda: feed.waiting == 2)
            assert len(blocks(tmp_path)) == 4
        await until(lambda: len(blocks(tmp_path)) == 2)
        assert await other.records.distinct().count() == 2
        del other
        await until(lambda: len(blocks(tmp_path)) == 1)
        assert await one.records.collect() == [5]
        del one
        await until(lambda: not blocks(tmp_path))


@pytest.mark.parametrize("open_windows", [1, 100])
async def test_open_windows_spill(open_windows):
    async with aiordd.Context(workers=2, memory="8MB") as ctx:
        events = ctx.range(8000).map(lambda n: (n % open_windows, os.urandom(5000)))
        tracemalloc.start()
        try:
            async with events.windows(1, time=lambda event: event[0], lateness=1000) as windows:
                closed = [window async for window in windows]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert await ctx.union([window.records for window in closed]).count() == 8000
        assert peak < 20 << 20  # Half of the records' size.


async def test_a_feed_neither_floods_the_job_list_nor_grows(tmp_path):
    async def ticks():
        for number in itertools.count():
            yield number

    async with aiordd.Context(workers=1, scratch_dir=tmp_path) as ctx:
        await ctx.range(1).set_name("earlier").count()
        sizes = []
        async with ctx.from_generators([ticks]).set_name("ticks").windows(20, time=same) as windows:
            info = await feed_of(ctx)
            for _ in range(2):
                for _ in range(150):
                    assert await (await anext(windows)).records.distinct().count() == 20
                await until(lambda: info.waiting == len(blocks(tmp_path)) == 32)
                gc.collect()
                sizes.append((len(gc.get_objects()), psutil.Process().num_fds()))
        earlier, feed, *others = ctx.jobs
        assert (earlier.name, feed.name, feed.feed.windows) == ("earlier", "ticks", 332)
        assert [job.window_of for job in others] == [feed.id] * 10
        assert sizes[1][0] < sizes[0][0] + 1500 and sizes[1][1] <= sizes[0][1] + 3


@pytest.mark.parametrize("stored", [lambda rdd: rdd.cache(), lambda rdd: rdd.sort_by(same)])
async def test_a_slow_call_on_stored_records_makes_none_late(inline_ctx, stored):
    async def slow_once(n):
        await asyncio.sleep(0.3 * (n == 50))
        return n

    numbers = stored(inline_ctx.range(100, num_slices=1)).map(slow_once)
    async with numbers.windows(0.01, time=lambda n: n / 1000, idle=0.02) as windows:
        assert [await window.records.count() async for window in windows] == [10] * 10


async def subscription(topic, events=None):
    for _ in itertools.repeat(None) if events is None else range(events):
        yield topic
        await asyncio.sleep(0.005)


def topics(ctx, partitions):
    return ctx.parallelize("abc", partitions)


@pytest.mark.parametrize("time", [None, lambda _: 0], ids=["arrival", "own time"])
@pytest.mark.parametrize(
    ("step", "subscribe"),
    [
        ("flat_map", lambda ctx: topics(ctx, 1).flat_map(subscription)),
        ("flat_map", lambda ctx: topics(ctx, 1).flat_map(subscription, on="workers")),
        ("flat_map", lambda ctx: topics(ctx, 1).flat_map(subscription, ordered=False, concurrency=2)),
        ("flat_map", lambda ctx: topics(ctx, 3).flat_map(lambda it: subscription(it), concurrency=2)),
        ("flat_map", lambda ctx: topics(ctx, 3).flat_map(subscription, limit=aiordd.Limit(2))),
        ("flat_map", lambda ctx: topics(ctx, 3).flat_map(subscription).coalesce(1)),
        ("flat_map", lambda ctx: topics(ctx, 3).flat_map(lambda it: subscription(it), on="loop").coalesce(1)),
        ("flat_map", lambda ctx: ctx.range(1).flat_map(subscription, retries=2)),
        ("flat_map", lambda ctx: topics(ctx, 3).flat_map(subscription).sort_by(same)),
        ("from_generators", lambda ctx: ctx.from_generators([partial(subscription, 1)]).repartition(2)),
        (
            "from_generators",
            lambda ctx: (live := ctx.from_generators([partial(subscription, 1)])).union(live),
        ),
        ("from_generators", lambda ctx: ctx.from_generators([partial(subscription, 1)] * 2).zip_with_index()),
        ("from_generators", lambda ctx: ctx.from_generators([partial(subscription, 1)] * 3, concurrency=2)),
        ("from_generators", lambda ctx: ctx.from_generators([partial(subscription, 1)] * 3).coalesce(1)),
    ],
)
async def test_a_subscription_that_is_never_read_is_an_error(ctx, step, subscribe, time):
    with pytest.raises(ValueError, match=f"(end of generators|reads the partitions) of {step}"):
        async with subscribe(ctx).map(str).windows(60, time=time, idle=0.05) as windows:
            async for _ in windows:
                pass


@pytest.mark.parametrize("options", [{"idle": math.inf}, {"idle": 0.01, "lateness": math.inf}])
async def test_generators_that_end_may_take_turns(ctx, options):
    events = topics(ctx, 1).flat_map(partial(subscription, events=20))
    async with events.windows(60, time=lambda _: 0, **options) as windows:
        assert [await window.records.count() async for window in windows] == [60]


async def test_subscriptions_that_are_all_read_go_on_past_idle(ctx):
    events = topics(ctx, 1).flat_map(partial(subscription, events=60), ordered=False)
    async with events.windows(0.05, idle=0.01) as windows:
        assert sum([await window.records.count() async for window in windows]) == 180


async def test_subscriptions_behind_a_lambda_are_all_read(ctx):
    events = (
        ctx.range(6, num_slices=6).cache().flat_map(lambda n: subscription(n), on="workers", concurrency=1)
    )
    seen = set()
    async with events.windows(0.05) as windows:
        while len(seen) < 6:
            seen.update(await next_records(windows))
    assert seen == set(range(6))


async def test_waiting_for_the_reader_or_a_pause_is_not_waiting_for_a_generator(inline_ctx):
    refusals = [aiordd.RetryAfter(0.7)]

    async def day(number):
        if refusals:
            raise refusals.pop()
        for second in range(200):
            yield 200 * number + second

    count = 0
    async with inline_ctx.range(2, num_slices=1).flat_map(day).windows(2, time=same, idle=0.5) as windows:
        async for _ in windows:
            count += 1
            await asyncio.sleep(0.015 if count < 60 else 0)
    assert count == 200
