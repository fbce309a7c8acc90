import asyncio
import contextlib
import contextvars
import itertools
import os
import threading
import time
from collections import Counter
from operator import add

import pytest
from probes import first_time, note, notes, until

import aiordd


class Gauge:
    """An async function that records its calls, and the most that were in flight."""

    def __init__(self, seconds=0.001):
        self.seconds = seconds
        self.calls = []
        self.now = self.peak = self.finished = 0
        self.unpicklable = threading.Lock()

    async def __call__(self, record):
        self.calls.append(record)
        self.now += 1
        self.peak = max(self.peak, self.now)
        try:
            await asyncio.sleep(self.seconds)
            return record
        finally:
            self.now -= 1
            self.finished += 1


async def test_worker_loop_worker_in_one_stage(pctx):
    async def here(pair):
        return (*pair, os.getpid())

    rows = (
        await pctx.range(5000)
        .map(lambda n: (n, os.getpid()))
        .map(here)
        .map(lambda r: (*r, os.getpid()))
        .collect()
    )
    assert [row[0] for row in rows] == list(range(5000))
    assert all(before == after != between == os.getpid() for _, before, between, after in rows)


async def test_every_kind_of_step_may_be_async(ctx):
    async def double(n):
        return 2 * n

    async def odd(n):
        return n % 2

    async def twice(n):
        return [n, n]

    async def upto(n):
        for i in range(n):
            yield i

    async def totals(numbers):
        yield sum([n async for n in numbers])

    numbers, pairs = ctx.range(4, num_slices=2), ctx.parallelize([("a", 1), ("b", 2)])
    assert await numbers.map(double).collect() == [0, 2, 4, 6]
    assert await numbers.map(lambda n: double(n), concurrency=2).collect() == [0, 2, 4, 6]
    assert await numbers.filter(odd).collect() == [1, 3]
    assert await numbers.flat_map(twice).collect() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert await numbers.flat_map(upto).collect() == [0, 0, 1, 0, 1, 2]
    assert await pairs.map_values(double).collect() == [("a", 2), ("b", 4)]
    assert await pairs.flat_map_values(upto).collect() == [("a", 0), ("b", 0), ("b", 1)]
    assert await numbers.map_batches(twice, 2).collect() == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert await numbers.map_partitions(totals).collect() == [1, 5]
    assert await numbers.map_partitions(totals, on="workers").collect() == [1, 5]
    assert await numbers.map(double, on="workers", concurrency=3).collect() == [0, 2, 4, 6]
    assert await numbers.map_partitions(lambda ns: [sum(ns)], on="threads").collect() == [1, 5]
    assert await numbers.map_partitions(lambda ns: [sum(ns)], on="loop").collect() == [1, 5]
    assert await numbers.flat_map(lambda n: iter([n] * n), on="threads").collect() == [1, 2, 2, 3, 3, 3]
    await numbers.foreach(gauge := Gauge())
    assert sorted(gauge.calls) == [0, 1, 2, 3]


@pytest.mark.parametrize("slices", [1, 3, 60])
async def test_concurrency_counts_over_all_partitions(ctx, slices):
    gauge = Gauge(0.02)
    assert await ctx.range(60, num_slices=slices).map(gauge, concurrency=12).collect() == list(range(60))
    assert gauge.peak == 12


async def test_a_limit_is_shared_by_steps_and_jobs(ctx):
    gauge, limit = Gauge(), aiordd.Limit(concurrency=3)

    async def spread(n):
        for _ in range(100):
            yield n

    jobs = [ctx.range(20).map(gauge, limit=limit).map(gauge, limit=limit).sum() for _ in range(3)]
    assert await asyncio.gather(*jobs) == [190] * 3
    assert gauge.peak == 3
    one = aiordd.Limit(concurrency=1)
    assert await ctx.range(3).flat_map(spread, limit=one).map(Gauge(0), limit=one).count() == 300


async def test_rate_spaces_calls(ctx):
    times = []

    async def stamp(n):
        times.append(time.monotonic())

    await ctx.range(21).foreach(stamp, rate=200)
    assert times[-1] - times[0] >= 0.09


async def test_a_slow_first_call_leaves_the_other_slots_working_within_a_window(ctx):
    release, finished = asyncio.Event(), []

    async def call(n):
        await (release.wait() if n == 0 else asyncio.sleep(0))
        finished.append(n)
        return n

    job = asyncio.ensure_future(ctx.range(1000, num_slices=1).map(call, concurrency=4).collect())
    await until(lambda: len(finished) >= 31)
    await asyncio.sleep(0.05)
    assert len(finished) == 31
    release.set()
    assert await job == list(range(1000))


async def test_unordered_results_come_as_they_finish(ctx):
    release = asyncio.Event()

    async def call(n):
        if n == 0:
            await release.wait()
        return n

    seen = []
    async for n in ctx.range(100, num_slices=1).map(call, ordered=False):
        seen.append(n)
        if len(seen) == 99:
            release.set()
    assert (sorted(seen[:-1]), seen[-1]) == (list(range(1, 100)), 0)


async def test_cancelling_leaves_no_task_and_runs_every_finally(ctx):
    gauge, before = Gauge(5), asyncio.all_tasks()
    job = asyncio.ensure_future(ctx.range(100).map(abs).map(gauge, concurrency=4).map(abs).collect())
    await until(lambda: gauge.now == 4)
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert (gauge.now, gauge.finished) == (0, 4)
    assert asyncio.all_tasks() <= before


async def test_a_failure_is_the_very_exception_and_leaves_no_task(ctx):
    error, gauge, before = KeyError("mine"), Gauge(5), asyncio.all_tasks()

    async def call(n):
        if n == 3:
            raise error
        await gauge(n)

    with pytest.raises(KeyError) as caught:
        await ctx.range(10).map(call).map(str).count()
    assert caught.value is error
    assert "test_async_steps.py" in error.__notes__[0]
    assert gauge.now == 0
    assert asyncio.all_tasks() <= before


async def test_take_from_an_endless_async_generator_closes_it(ctx):
    closed = []

    async def endless(n):
        try:
            for i in itertools.count():
                yield i
        finally:
            closed.append(n)

    assert await ctx.range(1).flat_map(endless).take(3) == [0, 1, 2]
    assert await ctx.range(1).flat_map(endless).map(str).take(3) == ["0", "1", "2"]
    assert closed == [0, 0]


async def test_timeout_retries_and_on_error(ctx):
    tries = Counter()

    async def flaky(n):
        tries[n] += 1
        if n == 1 and tries[n] < 3:
            raise ConnectionError
        if n == 2:
            await asyncio.sleep(5)
        if n == 3:
            raise ValueError(n)
        return n

    failures = []
    options = {"timeout": 0.05, "retries": 2, "retry_on": ConnectionError}
    step = ctx.range(5).map(flaky, on_error=lambda n, error: failures.append((n, type(error))), **options)
    assert await step.collect() == [0, 1, 4]
    assert sorted(failures) == [(2, TimeoutError), (3, ValueError)]
    assert tries == {0: 1, 1: 3, 2: 1, 3: 1, 4: 1}


async def test_a_retried_generator_repeats_nothing(ctx):
    tries = Counter()

    async def pages(n):
        tries[n] += 1
        yield n
        if tries[n] == 1:
            raise ConnectionError
        yield -n

    assert await ctx.range(1, 3).flat_map(pages, retries=1).collect() == [1, -1, 2, -2]


async def test_plain_steps_retry_and_skip(ctx, tmp_path, caplog):
    def flaky(n):
        if first_time(tmp_path / str(n)):
            raise OSError
        return n

    assert await ctx.range(3).map(flaky, retries=1).collect() == [0, 1, 2]
    texts = ctx.parallelize(["1", "x", "3", "y"])
    assert await texts.map(int, on_error="skip", max_errors=2).collect() == [1, 3]
    assert "skipped 2 records" in caplog.text
    with pytest.raises(aiordd.TooManyErrorsError) as caught:
        await texts.map(int, on_error="skip", max_errors=1).collect()
    assert isinstance(caught.value.__cause__, ValueError)
    failed = {}

    async def keep(record, error):
        failed[record] = type(error)

    assert await texts.map(int, on_error=keep).sum() == 4
    assert failed == {"x": ValueError, "y": ValueError}


async def test_threads_overlap_and_see_the_awaiters_contextvars(ctx):
    request, barrier = contextvars.ContextVar("request"), threading.Barrier(4, timeout=10)

    def blocking(n):
        barrier.wait()
        return request.get(), aiordd.TaskContext.get().partition_id

    async def waiting(n):
        return request.get()

    request.set("r1")
    rows = await ctx.range(4, num_slices=2).map(blocking, on="threads", concurrency=4).collect()
    assert rows == [("r1", 0), ("r1", 0), ("r1", 1), ("r1", 1)]
    assert await ctx.range(2).map(abs).map(waiting).map(str).collect() == ["r1", "r1"]


async def test_mix_ups_fail_with_the_fix_even_if_errors_are_skipped(ctx):
    async def is_ok(n):
        return False

    numbers = ctx.range(10_000)
    for rdd in [
        numbers.filter(lambda n: is_ok(n)),
        numbers.filter(lambda n: n > 9000 and is_ok(n)),
        numbers.filter(lambda n: n == 9999).map(lambda n: is_ok(n)),
        numbers.flat_map(lambda n: is_ok(n)),
        numbers.map_partitions(lambda n: is_ok(n)),
        numbers.map(lambda n: is_ok(n), on="threads"),
        numbers.map(lambda n: is_ok(n), on_error="skip", max_errors=10**6),
    ]:
        with pytest.raises(TypeError, match="concurrency="):
            await rdd.count()
    with pytest.raises(TypeError, match='on="threads"'):
        await numbers.map(abs, concurrency=4, on_error="skip", max_errors=10**6).count()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 5}, "applies to async and thread steps"),
        ({"timeout": 5}, "applies to async and thread steps"),
        ({"ordered": False}, "applies to async and thread steps"),
        ({"on": "workers", "concurrency": 2, "rate": 5}, "cannot be shared"),
        ({"on": "gpu"}, "on must be"),
        ({"concurrency": 0}, "at least 1"),
        ({"on_error": "skip"}, "max_errors"),
        ({"max_errors": 3}, "on_error"),
        ({"retry_on": OSError}, "retries="),
        ({"concurency": 3}, "not a step option"),
        ({"on": "threads", "limit": 3}, "aiordd.Limit"),
    ],
)
async def test_options_that_do_not_apply_fail_where_they_are_written(pctx, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pctx.range(3).map(abs, **options)


@pytest.mark.parametrize(
    "action",
    [
        lambda rdd: rdd.sort_by(lambda n: -n).collect(),
        lambda rdd: rdd.zip_with_index().collect(),
        lambda rdd: rdd.histogram(4),
        lambda rdd: rdd.take_sample(True, 5),
        lambda rdd: rdd.zip(rdd).collect(),
        lambda rdd: rdd.cartesian(rdd).count(),
        lambda rdd: (rdd.filter(bool) + rdd.map(str)).count(),
        lambda rdd: (rdd.sort_by(abs) + rdd).count(),
        lambda rdd: rdd.key_by(str).join(rdd.key_by(repr)).count(),
        lambda rdd: rdd.map(lambda n: (n % 3, n)).reduce_by_key(add).lookup(1),
        lambda rdd: rdd.tree_reduce(add, 3),
    ],
)
async def test_one_action_makes_each_paid_call_once(ctx, action):
    gauge = Gauge(0)
    await action(ctx.range(40, num_slices=5).map(gauge).map(abs))
    assert sorted(gauge.calls) == list(range(40))


async def test_take_calls_ahead_by_at_most_one_window(ctx):
    for downstream in (lambda rdd: rdd, lambda rdd: rdd.map(abs)):
        gauge = Gauge(0)
        assert await downstream(ctx.range(10**6, num_slices=8).map(gauge, concurrency=4)).take(2) == [0, 1]
        assert len(gauge.calls) <= 2 + 32


async def test_a_step_may_await_a_job_even_with_one_worker():
    async with aiordd.Context(workers=1) as ctx:

        async def inner(n):
            return await ctx.range(n).map(lambda i: (0, i)).reduce_by_key(add).values().sum()

        assert await ctx.range(6).map(abs).map(inner).map(abs).collect() == [0, 0, 1, 3, 6, 10]


async def test_plain_functions_may_run_a_loop_of_their_own(ctx):
    async def double(n):
        await asyncio.sleep(0)
        return 2 * n

    numbers = ctx.range(3).map(Gauge(0))
    assert await numbers.map(lambda n: asyncio.run(double(n))).collect() == [0, 2, 4]
    assert await numbers.map_partitions(lambda ns: [asyncio.run(double(n)) for n in ns]).collect() == [
        0,
        2,
        4,
    ]


async def test_each_worker_enters_a_resource_once_and_leaves_it_at_shutdown(tmp_path):
    log = tmp_path / "log"

    @contextlib.asynccontextmanager
    async def client():
        note(log, "in")
        yield os.getpid()
        note(log, "out")

    shared = aiordd.resource(client)

    async def use(n):
        return await shared.get()

    async with aiordd.Context(workers=2) as ctx:
        for _ in range(2):
            assert all(await ctx.range(8, num_slices=8).map(lambda _: shared.value == os.getpid()).collect())
        assert len(set(await ctx.range(8).map(use, on="workers").collect())) == 2
        assert await ctx.range(2).map(use).collect() == [os.getpid()] * 2
        assert notes(log) == ["in"] * 3
    assert notes(log) == ["in"] * 3 + ["out"] * 3
