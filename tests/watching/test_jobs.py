import asyncio
import gc
import logging
import os
import re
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
    assert (job.name, job.group, job.state, job.progress) == ("sums", "nightly", "succeeded", 1)
    assert (job.finished, job.partitions) == (6, 6)
    assert (job.origin.name, job.origin.file) == ("collect", __file__)
    writing, reading = job.stages
    assert (writing.metrics.records_read, writing.metrics.records_written) == (100, 20)
    assert (reading.metrics.records_read, reading.parents) == (20, (writing.id,))
    assert writing.metrics.bytes_written == reading.metrics.bytes_read > 0
    assert Counter(task.stage_id for task in job.tasks) == {writing.id: 4, reading.id: 2}
    assert job.started <= writing.started < writing.ended <= reading.started < reading.ended <= job.ended

    await sums.count()
    assert [stage.state for stage in ctx.jobs[-1].stages] == ["reused", "succeeded"]
    assert (ctx.jobs[-1].finished, ctx.jobs[-1].partitions) == (2, 2)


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
    assert job.failure._replace(step=None) == aiordd.Failure(
        "ValueError", None, 0, str(path), job.stages[0].id, "int"
    )
    assert job.failure.step.startswith("map at test_jobs.py:")
    assert caplog.messages[0].endswith("started")
    assert "failed after" in caplog.messages[-1]
    assert "card 4111" not in caplog.text + repr(job)


async def test_jobs_that_share_a_failed_task_both_say_where(ctx):
    gate = asyncio.Event()

    async def divide(n):
        await gate.wait()
        return 1 / n

    shared = ctx.range(1, num_slices=1).map(divide).cache()
    both = asyncio.gather(shared.count(), shared.map(str).count(), return_exceptions=True)
    await until(lambda: [job.state for job in ctx.jobs[-2:] if job.stages] == ["running"] * 2)
    gate.set()
    await both
    one, other = ctx.jobs[-2:]
    assert one.failure == other.failure
    assert (one.failure.function, one.failure.stage_id) == ("divide", one.stages[0].id)
    assert one.stages[0].state == other.stages[0].state == "failed"


async def test_after_a_cache_a_file_is_named_only_if_it_must_be_the_one(ctx, tmp_path):
    for name, text in {"a": "1", "b": "bad"}.items():
        (tmp_path / name).write_text(text)
    cached = ctx.text_file(tmp_path).cache()
    for rdd, named in [
        (cached, str(tmp_path / "b")),
        (cached.coalesce(1), None),
        (cached.repartition(2), None),
    ]:
        with pytest.raises(ValueError, match="bad") as caught:
            await rdd.map(int).count()
        assert ctx.jobs[-1].failure.input_file == named
        assert re.findall("input file (.*)", caught.value.__notes__[-1]) == ([named] if named else [])


async def test_a_task_that_waits_in_its_worker_is_not_running(pctx):
    events = pctx.events(10_000)
    await pctx.range(500, num_slices=500).foreach(lambda n: n == 300 and time.sleep(1))
    events.close()
    job = pctx.jobs[-1]
    assert [task.partition for task in job.tasks if task.seconds >= 1 and task.partition >= 300] == [300]
    kinds = Counter([event.kind async for event in events])
    assert kinds["task_started"] == kinds["task_ended"] == len(job.tasks)


async def test_only_the_task_that_holds_its_worker_shows_as_running(pctx, tmp_path):
    def work(n):
        while n % 100 == 99 and not (tmp_path / f"{n} may end").exists():
            (tmp_path / f"{n} began").touch()
            time.sleep(0.005)

    for slow in (99, 199, 299, 399):
        counting = asyncio.create_task(pctx.range(slow - 90, slow + 90, num_slices=180).foreach(work))
        try:
            await until((tmp_path / f"{slow} began").exists)
            await until(lambda: [t.partition for t in pctx.jobs[-1].tasks if t.state == "running"] == [90])
        finally:
            (tmp_path / f"{slow} may end").touch()
            await counting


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
        assert job.metrics.records_read == 1100
        assert len(job.tasks) <= 1001
        assert max(task.seconds for task in job.tasks) >= 0.4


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


async def test_a_crash_that_cannot_be_retried_keeps_its_place():
    async def once():
        yield 1

    async with aiordd.Context(workers=1) as ctx:
        with pytest.raises(aiordd.DataLostError):
            await ctx.from_generators([once]).map(os._exit).count()
    failure = ctx.jobs[-1].failure
    assert (failure.type, failure.function, failure.partition) == ("DataLostError", "_exit", 0)


async def test_a_sort_counts_records_and_not_their_frames(ctx):
    await ctx.range(1000).sort_by(lambda n: -n, num_partitions=2).count()
    packing, _, writing, _ = (stage.metrics for stage in ctx.jobs[-1].stages)
    assert packing.records_written == writing.records_read == writing.records_written == 1000


async def test_records_from_generators_count_as_read(ctx):
    async def rows():
        for n in range(5):
            yield n

    await ctx.from_generators([rows, rows]).count()
    assert ctx.jobs[-1].metrics.records_read == 10


async def test_a_crash_is_not_blamed_on_the_tasks_queued_behind_it():
    async with aiordd.Context(workers=1) as ctx:
        with pytest.raises(aiordd.WorkerLostError):
            await ctx.range(200, num_slices=200).foreach(lambda n: n == 150 and os._exit(1))
    blamed = [task.partition for task in ctx.jobs[-1].tasks if task.failure and task.failure.step]
    assert blamed == [150] * 4


async def test_a_stage_ends_when_another_job_has_run_its_last_task(ctx):
    gate = asyncio.Event()

    async def work(n):
        return n or await gate.wait()

    shared = ctx.range(2, num_slices=2).map(work).cache()
    taking = asyncio.create_task(ctx.run_job(shared, list, [0]))
    await until(lambda: ctx.jobs and ctx.jobs[-1].metrics.calls_in_flight)
    failing = asyncio.create_task(shared.coalesce(1).map(lambda n: n / 0).count())
    await until(lambda: ctx.jobs[-1].finished == 1)
    gate.set()
    await asyncio.gather(taking, failing, return_exceptions=True)
    assert [stage.state for stage in ctx.jobs[-1].stages] == ["succeeded", "failed"]


async def test_a_partly_filled_cache_that_a_failed_job_never_reached_is_not_reused(ctx):
    gate = asyncio.Event()

    async def work(n):
        return n and await gate.wait()

    shared = ctx.range(2, num_slices=2).map(work).cache()
    filling = asyncio.create_task(shared.count())
    await until(lambda: ctx.jobs and ctx.jobs[-1].state == "running" and ctx.jobs[-1].finished == 2)
    with pytest.raises(ZeroDivisionError):
        await shared.map(lambda n: 1 / n).count()
    gate.set()
    await filling
    assert [(stage.state, stage.progress) for stage in ctx.jobs[-1].stages] == [
        ("cancelled", 0.5),
        ("failed", 0),
    ]


@pytest.mark.parametrize("on", ["workers", "loop", "threads"])
async def test_too_many_errors_name_their_step(ctx, on):
    with pytest.raises(aiordd.TooManyErrorsError) as caught:
        await ctx.parallelize("ab").map(int, on=on, on_error="skip", max_errors=1).count()
    assert ctx.jobs[-1].failure.function == "int"
    assert caught.value.__notes__[-1].startswith("aiordd: in map at ")


async def test_a_job_counts_the_partitions_that_it_kept_for_itself(inline_ctx):
    async def same(n):
        return n

    called = inline_ctx.range(30, num_slices=3).map(same)
    assert await called.union(called).count() == 60
    assert (inline_ctx.jobs[-1].finished, inline_ctx.jobs[-1].partitions) == (9, 9)
