"""Quick tasks are sent to workers early. That must not show when they turn slow, fail or are cancelled."""

import asyncio
import os
import time
from collections import Counter
from itertools import pairwise

import pytest
from probes import die, first_time, note, notes, until

import aiordd

TASKS, TURN = 400, 200


def numbers(ctx):
    return ctx.range(TASKS, num_slices=TASKS)


async def test_slow_tasks_after_quick_ones_are_shared_and_run_once(pctx, tmp_path):
    def work(n):
        note(tmp_path / "calls", n)
        if TURN <= n < TURN + 8:
            time.sleep(0.15)
        return os.getpid(), aiordd.TaskContext.get().attempt

    pids, attempts = zip(*await numbers(pctx).map(work).collect(), strict=True)
    assert sorted(map(int, notes(tmp_path / "calls"))) == list(range(TASKS))
    assert set(attempts) == {0}
    assert max(Counter(pids[TURN : TURN + 8]).values()) <= 6


async def test_a_worker_runs_one_task_of_a_job_at_a_time(pctx):
    def span(records):
        began = time.monotonic()
        for n in records:
            yield from [None] * (20_000 if n >= TURN and n % 20 == 0 else 1)
        yield os.getpid(), began, time.monotonic()

    spans = sorted(await numbers(pctx).map_partitions(span).filter(bool).collect())
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))


async def test_a_crash_among_quick_tasks(tmp_path):
    async with aiordd.Context(workers=2) as ctx:
        crashing = numbers(ctx).map(lambda n: die() if n == TURN and first_time(tmp_path / "died") else n)
        assert await crashing.collect() == list(range(TASKS))


async def test_cancelling_stops_the_tasks_that_wait(pctx, tmp_path):
    def work(n):
        if n >= TURN:
            note(tmp_path / "begun", n)
            while True:
                pass

    job = asyncio.ensure_future(numbers(pctx).foreach(work))
    await until(lambda: notes(tmp_path / "begun"))
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert await numbers(pctx).count() == TASKS
    assert len(notes(tmp_path / "begun")) <= 4
