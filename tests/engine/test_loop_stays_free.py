"""The driver does only a bounded amount of work between two turns of its loop, however large the input.

Work is counted, not timed. A busy machine fits less into a time slice, so it cannot fail these tests.
"""

import asyncio

import pytest
from probes import Counted, spend, work_done

# More than any one batch or time slice holds, and a tenth of the larger input.
MOST_IN_A_TURN = 10_000


async def work_between_turns(awaitable):
    job, turns = asyncio.ensure_future(awaitable), []
    while not job.done():
        before = work_done()
        await asyncio.sleep(0)
        turns.append(work_done() - before)
    await job
    return turns


async def collect(ctx, size):
    await ctx.range(size, num_slices=2).map(lambda _: Counted()).collect()


async def parallelize(ctx, size):
    await ctx.parallelize([Counted() for _ in range(size)], 2).count()


async def stream(ctx, size):
    async with ctx.range(size, num_slices=2).stream() as records:
        async for _ in records:
            spend()


async def async_map(ctx, size):
    async def never_waits(_):
        spend()

    await ctx.range(size, num_slices=2).map(never_waits).count()


async def last_merge(ctx, size):
    pairs = ctx.range(2 * size, num_slices=2).key_by(lambda n: n % size)
    await pairs.reduce_by_key_locally(lambda a, b: spend())


@pytest.mark.parametrize("size", [10_000, 100_000])
@pytest.mark.parametrize("job", [collect, parallelize, stream, async_map, last_merge])
async def test_work_between_turns_does_not_grow_with_the_input(pctx, job, size):
    turns = await work_between_turns(job(pctx, size))
    assert sum(turns) >= size
    assert max(turns) <= MOST_IN_A_TURN
