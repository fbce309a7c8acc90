"""What it costs to watch jobs."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from benchmarks.engines import AIORDD
from benchmarks.model import Count, Engine, Suite
from benchmarks.suites import core, latency


@asynccontextmanager
async def start_watched(workers):
    import aiordd

    async def listen():
        async for _ in ctx.events():
            pass

    async with aiordd.Context(workers=workers, progress=True) as ctx, asyncio.TaskGroup() as tasks:
        listener = tasks.create_task(listen())
        yield ctx
        listener.cancel()


SUITE = Suite(
    "With progress bars and a listener to `ctx.events()`, and without. A ratio of 0.98 is a cost of 2%.",
    [
        core.WORD_COUNT,
        core.JOIN,
        core.NARROW,
        replace(latency.TINY_JOB, inputs=[Count(200, grows=False)], about="median of 200"),
    ],
    subject=Engine("aiordd-watched", "rdd", start_watched),
    references=[AIORDD],
    repeats=6,
    interleave=True,
)
