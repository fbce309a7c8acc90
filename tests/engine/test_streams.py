import asyncio
import functools
import itertools

import anyio
import pytest
from probes import die, first_time, until

import aiordd


class Source:
    def __init__(self):
        self.made = 0
        self.closed = False

    async def __call__(self):
        try:
            for self.made in itertools.count():
                yield self.made
        finally:
            self.closed = True


async def test_streams_keep_partition_order(ctx):
    assert [n async for n in ctx.range(50_000, num_slices=7).map(abs)] == list(range(50_000))
    assert sorted([n async for n in ctx.range(500, num_slices=7).map(abs).stream(ordered=False)]) == [
        *range(500)
    ]
    assert [n async for n in ctx.empty_rdd()] == []


@pytest.mark.parametrize("ordered", [True, False])
async def test_many_sources_take_turns(inline_ctx, ordered):
    async def source(first):
        for n in range(first, first + 3):
            yield n
            await asyncio.sleep(0)

    sources = inline_ctx.from_generators([functools.partial(source, n) for n in range(0, 900, 3)])
    found = [n async for n in sources.stream(ordered=ordered)]
    assert (found if ordered else sorted(found)) == list(range(900))


async def test_break_stops_the_job(ctx):
    source, before = Source(), asyncio.all_tasks()
    async for n in ctx.from_generators([source]).map(abs):
        if n == 5:
            break
    await until(lambda: source.closed and asyncio.all_tasks() <= before)
    assert asyncio.current_task().cancelling() == 0


async def test_a_slow_reader_holds_the_source_back_and_blocks_no_other_job(ctx):
    source = Source()
    async with ctx.from_generators([source]).map(abs).stream() as records:
        assert await anext(records) == 0
        assert await ctx.range(100).map(abs).sum() == 4950
        await asyncio.sleep(0.2)
        assert source.made < 50_000
    assert source.closed


async def test_a_record_does_not_wait_for_the_next(ctx):
    queue = asyncio.Queue()

    async def events():
        while True:
            yield await queue.get()

    async def echo(n):
        return n

    rdd = ctx.from_generators([events]).map(abs).map(echo).map_partitions(lambda ns: (n for n in ns))
    async with rdd.stream() as records:
        for n in range(20):
            queue.put_nowait(n)
            assert await anext(records) == n


async def test_unordered_streams_interleave_more_endless_sources_than_workers(ctx):
    def source(name):
        async def names():
            while True:
                yield name
                await asyncio.sleep(0.001)

        return names

    seen = set()
    async for name in ctx.from_generators(map(source, "abcde")).map(str.upper).stream(ordered=False):
        if len(seen := seen | {name}) == 5:
            break
    assert seen == set("ABCDE")


async def test_a_generator_may_yield_inside_a_stream_and_a_source_inside_a_task_group(ctx):
    async def source():
        async with anyio.create_task_group() as group:
            group.start_soon(asyncio.sleep, 100)
            for n in itertools.count():
                yield n

    async def relay():
        async with ctx.from_generators([source]).stream() as records:
            async for record in records:
                yield record

    records = relay()
    assert await asyncio.ensure_future(anext(records)) == 0
    await asyncio.ensure_future(records.aclose())
    assert asyncio.current_task().cancelling() == 0


async def test_an_error_reaches_the_reader(ctx):
    with pytest.raises(ZeroDivisionError):
        async for _ in ctx.range(-5000, 5).map(lambda n: 1 // n):
            pass


async def test_a_stream_resumes_after_a_crash_without_repeats(pctx, tmp_path):
    def crash_once(n):
        if n == 30_000 and first_time(tmp_path / "crashed"):
            die()
        return n

    assert [n async for n in pctx.range(80_000).map(crash_once)] == list(range(80_000))


async def test_a_stream_with_async_steps_fails_rather_than_mix_two_runs(pctx, tmp_path):
    async def same(n):
        return n

    def crash_once(n):
        if n == 3000 and first_time(tmp_path / "crashed"):
            die()
        return n

    with pytest.raises(aiordd.DataLostError, match="streamed"):
        async for _ in pctx.range(8000).map(same).map(crash_once):
            pass


async def test_a_result_past_the_limit_points_to_stream():
    async def large(n):
        return "x" * 1000

    async with aiordd.Context(workers=1, max_result_size="100KB") as ctx:
        for rdd in (ctx.range(10**12).map(str), ctx.range(10**12).map(large), ctx.range(10**12)):
            with pytest.raises(aiordd.ResultTooLargeError, match=r"stream\(\)"):
                await rdd.collect()
        assert len([text async for text in ctx.range(500).map(large)]) == 500
