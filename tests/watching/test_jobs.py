import asyncio
import gc
import logging
import os
import time
import weakref
from collections import Counter
from operator import add

import pytest
from probes import until

import aiordd


async def test_a_job_reports_its_stages_tasks_and_counts(ctx):
    sums = ctx.range(100, num_slices=4).map(lambda n: (n % 5, n)).reduce_by_key(add, 2).set_name("sums")
    with ctx.job_group("nightly"):
        await sums.collect()
    job = ctx.jobs[-1]
    assert (job.name, job.group, job.state, job.progress) == ("sums", "nightly", "succeeded", (6, 6))
    assert (job.origin.name, job.origin.file) == ("collect", __file__)
    writing, reading = job.stages
    assert (writing.metrics.records_read, writing.metrics.records_written) == (100, 20)
    assert (reading.metrics.records_read, reading.parents) == (20, (writing.id,))
    assert writing.metrics.bytes_written == reading.metrics.bytes_read > 0
    assert Counter(task.stage_id for task in job.tasks) == {writing.id: 4, reading.id: 2}
    assert job.started <= writing.started < writing.ended <= reading.started < reading.ended <= job.ended

    await sums.count()
    assert [stage.state for stage in ctx.jobs[-1].stages] == ["reused", "succeeded"]
    assert ctx.jobs[-1].progress == (2, 2)


async def test_calls_in_flight_retries_and_skips_are_counted(ctx):
    gate = asyncio.Event()

    async def call(n):
        await gate.wait()
        return 1 / n

    rdd = ctx.range(10, num_slices=1).map(call, concurrency=3, retries=1, on_error="skip", max_errors=1)
    counting = asyncio.create_task(rdd.count())
    await until(lambda: ctx.jobs and ctx.jobs[-1].metrics.calls_in_flight == 3)
    job = ctx.jobs[-1]
    assert (job.state, job.ended, [task.state for task in job.tasks]) == ("running", None, ["running"])
    gate.set()
    assert await counting == 9
    assert (job.metrics.calls_in_flight, job.metrics.retries, job.metrics.skipped) == (0, 1, 1)


async def test_a_failure_is_described_without_its_message(ctx, tmp_path, caplog):
    (path := tmp_path / "cards.txt").write_text("card 4111\n")
    with caplog.at_level(logging.DEBUG, "aiordd"), pytest.raises(ValueError, match="card 4111"):
        await ctx.text_file(path).map(int).collect()
    job = ctx.jobs[-1]
    assert (job.state, job.stages[0].state, job.tasks[0].state) == ("failed",) * 3
    assert job.failure._replace(step=None) == aiordd.Failure("ValueError", None, 0, str(path))
    assert job.failure.step.startswith("map at test_jobs.py:")
    assert caplog.messages[0].endswith("started")
    assert "failed after" in caplog.messages[-1]
    assert "card 4111" not in caplog.text + repr(job)


async def test_a_cancelled_job_is_not_a_failure(ctx):
    with ctx.job_group("doomed") as group:
        waiting = asyncio.create_task(
            ctx.range(1).map(lambda n: asyncio.sleep(60), concurrency=1).repartition(1).count()
        )
    await until(lambda: ctx.jobs and ctx.jobs[-1].metrics.calls_in_flight)
    group.cancel()
    with pytest.raises(aiordd.JobCancelledError):
        await waiting
    job = ctx.jobs[-1]
    assert (job.state, job.failure) == ("cancelled", None)
    assert [stage.state for stage in job.stages] == ["cancelled", "cancelled"]


async def test_a_lost_worker_and_a_recomputed_stage_are_shown(tmp_path):
    def die_once(n):
        if not aiordd.TaskContext.get().attempt:
            os._exit(1)
        return n

    async with aiordd.Context(workers=1, scratch_dir=tmp_path) as ctx:
        events = ctx.events()
        assert await ctx.range(3).map(die_once).count() == 3
        job = ctx.jobs[-1]
        assert [(task.attempt, task.state) for task in job.tasks] == [(0, "lost"), (1, "succeeded")]
        assert (job.tasks[0].failure.type, job.failure, job.metrics.records_read) == (
            "WorkerLostError",
            None,
            3,
        )

        twice = ctx.range(3).repartition(1).repartition(1)
        await twice.count()
        for block in tmp_path.rglob("[0-9]*"):
            block.unlink()
        assert await twice.count() == 3
        assert [stage.state for stage in ctx.jobs[-1].stages] == ["succeeded"] * 3
    kinds = [event.kind async for event in events if event.worker]
    assert kinds == ["worker_left", "worker_joined"]


async def test_history_is_bounded_and_keeps_failures_and_the_slowest_task():
    async with aiordd.Context(workers=1, executor="inline") as ctx:
        with pytest.raises(ZeroDivisionError):
            await ctx.range(1).map(lambda n: 1 / n).count()
        for _ in range(120):
            await ctx.range(1).count()
        assert [job.id for job in ctx.jobs] == [1, *range(22, 122)]

        await ctx.range(1100, num_slices=1100).foreach(lambda n: n or time.sleep(0.4))
        job = ctx.jobs[-1]
        assert (len(job.tasks), job.tasks[0].partition, job.metrics.records_read) == (1001, 0, 1100)


async def test_watching_keeps_no_node_or_exception_alive(ctx):
    class Refusal(Exception):
        pass

    async def refuse(record):
        raise Refusal

    events = ctx.events()
    rdd = ctx.range(10).repartition(2).cache()
    await rdd.count()
    try:
        await rdd.map(refuse).count()
    except Refusal as error:
        alive = [weakref.ref(error), weakref.ref(rdd.node)]
    del rdd
    await until(lambda: gc.collect() is not None and not any(reference() for reference in alive))
    assert (await anext(events)).job.stages[0].finished == 2


async def test_events_come_in_order_and_end_with_the_context():
    async def listen(events):
        return [event async for event in events]

    async with aiordd.Context(workers=1, executor="inline") as ctx:
        listening = asyncio.create_task(listen(ctx.events()))
        await ctx.range(4).repartition(1).count()
    events = await listening
    stage = ["stage_started", "task_started", "task_ended", "stage_ended"]
    assert [event.kind for event in events] == ["job_started", *stage, *stage, "job_ended"]
    assert {event.job for event in events} == set(ctx.jobs)
    assert events[3].task.metrics.records_read == 4
    assert await listen(ctx.events()) == []


async def test_a_listener_that_falls_behind_is_told_what_it_missed(ctx):
    slow, complete = ctx.events(buffer=3), ctx.events()
    await ctx.range(10, num_slices=10).count()
    slow.close()
    complete.close()
    await ctx.range(1).count()
    everything = [event async for event in complete]
    notice, *rest = [event async for event in slow]
    assert (notice.kind, notice.dropped, rest) == ("events_dropped", len(everything) - 3, everything[-3:])
    with pytest.raises(ValueError, match="buffer"):
        ctx.events(0)
