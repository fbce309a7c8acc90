import asyncio
import itertools
import os
import time

import anyio
import pytest
from probes import is_gone, note, notes, until, worker_pids

import aiordd


@pytest.fixture(scope="module")
async def single():
    async with aiordd.Context(workers=1) as ctx:
        yield ctx


def spin():
    while True:
        pass


def sleep():
    time.sleep(1000)


def long_c_call():
    sum(range(10**14))


def stubborn():
    while True:
        try:
            spin()
        except BaseException:
            continue


def blocked_in(block, log):
    def function(record):
        note(log, "began")
        try:
            block()
        finally:
            note(log, "finally")

    return function


async def cancel_once_begun(job, log):
    task = asyncio.ensure_future(job)
    await until(lambda: notes(log))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("block", [spin, sleep])
@pytest.mark.parametrize("step", ["map", "map_partitions", "async"])
async def test_python_code_is_interrupted_and_its_worker_survives(single, tmp_path, block, step):
    pids, function = await worker_pids(single), blocked_in(block, tmp_path / "log")

    async def in_a_coroutine(record):
        function(record)

    numbers = single.range(1)
    rdd = numbers.map(in_a_coroutine, on="workers") if step == "async" else getattr(numbers, step)(function)
    await cancel_once_begun(rdd.collect(), tmp_path / "log")
    assert await worker_pids(single) == pids
    assert notes(tmp_path / "log") == ["began", "finally"]


@pytest.mark.parametrize("block", [long_c_call, stubborn])
async def test_what_cannot_be_interrupted_loses_its_worker_and_neighbours_rerun(single, tmp_path, block):
    (pid,) = await worker_pids(single)

    async def wait_for_new_worker(n):
        note(tmp_path / "neighbour", "began")
        while os.getpid() == pid:
            await asyncio.sleep(0.01)
        return n

    neighbour = asyncio.ensure_future(single.range(3).map(wait_for_new_worker, on="workers").collect())
    await until(lambda: notes(tmp_path / "neighbour"))
    await cancel_once_begun(
        single.range(1).map(blocked_in(block, tmp_path / "log")).collect(), tmp_path / "log"
    )
    assert await neighbour == [0, 1, 2]
    assert is_gone(pid)


async def test_timeouts_and_anyio_scopes_stop_the_work(single):
    spinning = single.range(1).map(lambda _: spin())
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.1):
            await spinning.collect()
    with anyio.move_on_after(0.1) as scope:
        await spinning.collect()
    assert scope.cancelled_caught
    assert await single.range(3).map(abs).sum() == 3


async def test_cancelling_a_waiting_task_spares_another_jobs_long_call(single, tmp_path):
    pids, log = await worker_pids(single), tmp_path / "log"

    def long_call(n):
        note(log, "began")
        while not (tmp_path / "over").exists():
            time.sleep(0.01)
        return n

    other = asyncio.ensure_future(single.range(1).map(long_call).collect())
    await until(lambda: notes(log))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            await single.range(1).map(abs).collect()
    await asyncio.sleep(0.6)  # Past the point at which a stuck worker is killed.
    (tmp_path / "over").touch()
    assert await other == [0]
    assert notes(log) == ["began"]
    assert await worker_pids(single) == pids


@pytest.mark.parametrize(
    "endless",
    [
        lambda ctx: ctx.range(10**15).map(abs).sum(),
        lambda ctx: ctx.range(10**15).count(),
        lambda ctx: ctx.range(1).flat_map(lambda _: itertools.count()).filter(lambda _: False).count(),
        lambda ctx: ctx.range(10**15).map_partitions(lambda ns: [sum(ns)]).collect(),
        lambda ctx: ctx.range(10**15).map(lambda n: (n % 5, n)).reduce_by_key(max).collect(),
        # Cheap at first, so that no batch size learned on the way can be trusted.
        lambda ctx: ctx.range(10**15).map(lambda n: n > 50_000 and time.sleep(0.01)).count(),
    ],
)
async def test_a_small_job_gets_past_an_endless_one_on_a_single_worker(single, endless):
    big = asyncio.ensure_future(endless(single))
    for _ in range(5):
        await asyncio.sleep(0.02)
        async with asyncio.timeout(10):
            assert await single.range(10).map(lambda n: (n % 2, n)).reduce_by_key(max).count() == 2
    assert not big.done()
    big.cancel()
    await asyncio.wait([big])


async def test_a_job_group_cancels_only_its_own_jobs(ctx):
    async def slowly(n):
        await asyncio.sleep(0.1)
        return n

    with ctx.job_group("doomed") as group:
        doomed = [asyncio.ensure_future(ctx.range(10**15).map(abs).sum()) for _ in range(2)]
    spared = asyncio.ensure_future(ctx.range(3).map(slowly).sum())
    await asyncio.sleep(0.02)
    group.cancel()
    for job in doomed:
        with pytest.raises(aiordd.JobCancelledError, match="doomed"):
            await job
    assert await spared == 3


async def test_closing_the_context_ends_its_jobs():
    async with aiordd.Context(workers=1) as ctx:
        pids = await worker_pids(ctx)
        job = asyncio.ensure_future(ctx.range(1).map(lambda _: long_c_call()).collect())
        await asyncio.sleep(0.1)
    with pytest.raises(aiordd.JobCancelledError, match="closed"):
        await job
    assert all(map(is_gone, pids))


async def test_independent_stages_run_at_the_same_time(pctx, tmp_path):
    def meet(mine, theirs):
        def function(n):
            (tmp_path / mine).touch()
            while not (tmp_path / theirs).exists():
                time.sleep(0.005)
            return n, mine

        return pctx.range(1, num_slices=1).map(function)

    assert await meet("a", "b").join(meet("b", "a")).collect() == [(0, ("a", "b"))]


async def test_a_piped_command_and_its_children_die_on_cancellation(ctx, tmp_path):
    pids = tmp_path / "pids"
    command = ["sh", "-c", 'sleep 60 & echo $$ $! > "$0.new"; mv "$0.new" "$0"; wait', pids]
    job = asyncio.create_task(ctx.range(1, num_slices=1).pipe(command).collect())
    await until(pids.exists)
    job.cancel()
    await asyncio.wait([job])
    await until(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))


async def test_a_piped_command_dies_once_take_has_enough(ctx):
    pid = await ctx.range(1, num_slices=1).pipe(["sh", "-c", "echo $$; exec sleep 60"]).first()
    await until(lambda: is_gone(int(pid)))


@pytest.mark.parametrize("on", ["loop", "workers"])
async def test_a_task_that_is_cancelled_as_it_ends_runs_all_its_callbacks(ctx, tmp_path, on):
    async def slow():
        (tmp_path / "ending").touch()
        await asyncio.sleep(100)

    def register(_):
        aiordd.TaskContext.get().on_complete((tmp_path / "ended").touch)
        aiordd.TaskContext.get().on_complete(slow)

    job = asyncio.create_task(ctx.range(1, num_slices=1).foreach(register, on=on))
    await until((tmp_path / "ending").exists)
    job.cancel()
    await asyncio.wait([job])
    await until((tmp_path / "ended").exists)
