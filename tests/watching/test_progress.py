import asyncio
import io
import re
import sys
import threading
import time

import pytest
from fastapi import FastAPI

import aiordd
from aiordd.fastapi import lifespan


class Terminal(io.StringIO):
    def isatty(self):
        return True


async def test_bars_appear_only_for_long_jobs_in_a_terminal_and_not_in_a_service(monkeypatch):
    def long_partition(ctx, name):
        return ctx.range(2000, num_slices=1).map(lambda n: time.sleep(0.01)).set_name(name).count()

    app = FastAPI()
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    piped = aiordd.Context(executor="inline")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    async with piped, aiordd.Context(workers=1) as shown, lifespan(app, executor="inline"):
        await shown.range(3).count()  # On a busy machine, the worker's start is not brief.
        screen.truncate(screen.seek(0))
        await shown.range(3).set_name("brief").count()
        contexts = {"piped": piped, "served": app.state.aiordd, "lengthy": shown}
        started = time.monotonic()
        jobs = [asyncio.create_task(long_partition(ctx, name)) for name, ctx in contexts.items()]
        async with asyncio.timeout(20):
            while (
                len(set(re.findall(r"lengthy +(\d+)%.*?0/1 partitions.*? processed", screen.getvalue()))) < 2
            ):
                assert not screen.getvalue() or time.monotonic() - started >= 1
                await asyncio.sleep(0.05)
        for job in jobs:
            job.cancel()
        await asyncio.wait(jobs)
        assert screen.getvalue().endswith(" \r"), "the bar is wiped when its job ends"
    assert not re.search("brief|piped|served", screen.getvalue())
    assert not [thread for thread in threading.enumerate() if "tqdm" in type(thread).__module__]


async def test_without_tqdm_bars_are_absent_unless_demanded(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    monkeypatch.setattr(sys, "stderr", Terminal())
    async with aiordd.Context(executor="inline") as ctx:
        assert await ctx.range(3).count() == 3
    with pytest.raises(ImportError, match=r"aiordd\[progress\]"):
        aiordd.Context(progress=True)
