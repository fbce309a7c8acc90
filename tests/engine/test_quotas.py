import asyncio
import contextlib
import datetime
import email.utils
import pickle
import random
import time
from time import monotonic

import pytest
from probes import first_time, until

import aiordd


class Supplier:
    """Bans its callers at its tenth call, and counts the calls that come during the ban."""

    def __init__(self, seconds=0.1):
        self.seconds, self.times, self.banned_until, self.defied = seconds, [], 0, 0

    async def __call__(self, record):
        self.times.append(now := monotonic())
        self.defied += now < self.banned_until
        if len(self.times) == 10:
            self.banned_until = now + self.seconds
            raise aiordd.RetryAfter(self.seconds)
        await asyncio.sleep(0)
        return record


@pytest.mark.parametrize(
    "options",
    [{}, {"timeout": 2, "seconds": 2.1}, {"retries": 1, "retry_on": KeyError}, {"on_error": pytest.fail}],
    ids=["bare", "timeout", "retries", "on_error"],
)
async def test_a_ban_is_obeyed_and_loses_no_record(inline_ctx, options):
    supplier = Supplier(options.pop("seconds", 0.1))
    assert await inline_ctx.range(200, num_slices=4).map(supplier, **options).collect() == list(range(200))
    assert (supplier.defied, len(supplier.times)) == (0, 201)
    metrics = inline_ctx.jobs[-1].metrics
    assert (metrics.retries, metrics.calls_paused) == (0, 0)
    assert metrics.seconds_paused == pytest.approx(supplier.seconds)


async def test_steps_and_handlers_share_a_pause_and_no_burst_follows(ctx):
    async def handler(n):
        try:
            async with limit:
                return await supplier(n)
        except aiordd.RetryAfter:
            return await handler(n)

    supplier, limit = Supplier(), aiordd.Limit(concurrency=8, rate=500)
    jobs = [ctx.range(20).map(supplier, limit=limit).sum() for _ in range(2)]
    assert sum(await asyncio.gather(*jobs, *map(handler, range(20)))) == 3 * 190
    assert supplier.defied == 0
    assert supplier.times[-1] - supplier.banned_until > 49 / 500 - 0.005


async def test_a_handlers_refusal_pauses_the_steps(inline_ctx):
    limit = aiordd.Limit(concurrency=2)
    with pytest.raises(aiordd.RetryAfter):
        async with limit:
            raise aiordd.RetryAfter(100)
    assert 50 < limit.paused_for <= 100
    job = asyncio.create_task(inline_ctx.range(9).map(supplier := Supplier(), limit=limit).count())
    await until(lambda: any(job.metrics.calls_paused == 2 for job in inline_ctx.jobs))
    job.cancel()
    await asyncio.wait([job])
    assert not supplier.times


async def test_a_client_that_enters_the_limit_also_works_in_a_step(inline_ctx):
    async def get(n):
        async with limit:
            flying.append(n)
            peaks.append(len(flying))
            await asyncio.sleep(0.001)
            return flying.pop()

    async def both(n):
        await asyncio.gather(get(n), get(n))

    limit, flying, peaks = aiordd.Limit(concurrency=2), [], []
    await asyncio.gather(inline_ctx.range(10).foreach(both, limit=limit), *map(get, range(10)))
    assert (len(peaks), max(peaks)) == (30, 2)


@pytest.mark.parametrize("given_to_the_step", [False, True])
async def test_a_pause_met_inside_a_call_does_not_time_it_out(inline_ctx, given_to_the_step):
    async def two_requests(n):
        for _ in range(2):
            async with limit:
                await supplier(n)

    supplier, limit = Supplier(2.1), aiordd.Limit(concurrency=4)
    await inline_ctx.range(20).foreach(two_requests, timeout=2, limit=limit if given_to_the_step else None)
    assert supplier.defied == 0


async def test_a_handler_that_is_cancelled_while_it_waits_keeps_no_permit(monkeypatch):
    monkeypatch.setattr("aiordd.nodes.calls.limit.monotonic", lambda: 1.0)  # So that each has to wait.
    async with aiordd.Limit(concurrency=2, rate=20) as limit:
        waiting = asyncio.create_task(limit.__aenter__())
        await asyncio.sleep(0)
        waiting.cancel()
        async with asyncio.timeout(10), limit:
            assert waiting.cancelled()


@pytest.mark.parametrize("options", [{"on": "threads"}, {"retries": 1, "retry_on": KeyError}])
async def test_plain_functions_in_threads_and_workers(ctx, tmp_path, options):
    def call(n):
        if first_time(tmp_path / str(n)):
            raise aiordd.RetryAfter(0)
        return n

    assert await ctx.range(4).map(call, **options).collect() == [0, 1, 2, 3]


async def test_a_generator_is_retried_until_its_items_have_been_passed_on(inline_ctx, tmp_path):
    async def pages(refused):
        for page in range(3):
            if page == refused and first_time(tmp_path / str(page)):
                raise aiordd.RetryAfter(0)
            yield page

    assert await inline_ctx.parallelize([0]).flat_map(pages).collect() == [0, 1, 2]
    assert await inline_ctx.parallelize([1]).flat_map(pages, retries=1).collect() == [0, 1, 2]
    with pytest.raises(aiordd.RetryAfter, match="passed on"):
        await inline_ctx.parallelize([2]).flat_map(pages).collect()


async def test_open_generators_wait_out_a_ban(inline_ctx):
    async def pages(n):
        for page in range(5):
            yield await supplier((n, page))

    supplier = Supplier()
    assert await inline_ctx.range(4).flat_map(pages, retries=1, retry_on=KeyError).count() == 20
    assert supplier.defied == 0


async def test_the_bounds_on_waiting(inline_ctx):
    async def refuse(seconds):
        calls.append(seconds)
        raise aiordd.RetryAfter(seconds)

    calls, dead, limit = [], [], aiordd.Limit(concurrency=1)
    options = {"limit": limit, "retries": 5, "on_error": lambda record, _: dead.append(record)}
    await inline_ctx.parallelize([0]).foreach(refuse, **options)
    assert (len(calls), dead) == (101, [0])
    with pytest.raises(aiordd.RetryAfter, match="at most 3600 s"):
        await inline_ctx.parallelize([86400]).foreach(refuse, **options)
    assert (len(calls), dead) == (102, [0])
    assert limit.paused_for < 1


def test_the_forms_of_a_wait():
    later = email.utils.formatdate(time.time() + 600, usegmt=True)
    assert 500 < aiordd.RetryAfter(later).seconds <= 600
    assert aiordd.RetryAfter("Mon, 01 Jan 2001 00:00:00 GMT").seconds == 0
    assert pickle.loads(pickle.dumps(aiordd.RetryAfter(datetime.timedelta(minutes=1)))).seconds == 60
    for wrong in (None, "soon", "nan"):
        with pytest.raises(ValueError, match="needs seconds"):
            aiordd.RetryAfter(wrong)


@pytest.mark.parametrize("on", ["loop", "workers"])
async def test_retry_on_takes_a_predicate(ctx, tmp_path, on):
    async def call(status):
        if first_time(tmp_path / str(status)):
            raise OSError(status, "refused")
        return status

    options = {"on": on, "retries": 1, "retry_on": lambda error: error.errno >= 500}
    assert await ctx.parallelize([503]).map(call, **options).collect() == [503]
    with pytest.raises(OSError, match="404"):
        await ctx.parallelize([404]).map(call, **options).collect()


@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "max_errors": 30}])
@pytest.mark.parametrize("ban_first", [False, True])
async def test_a_refusal_in_a_task_group_is_obeyed(inline_ctx, options, ban_first):
    async def call(n):
        async with asyncio.TaskGroup() as group:
            group.create_task(supplier(n))
        return n

    supplier = Supplier(0.02)
    supplier.times += [0] * 9 * ban_first
    calls = inline_ctx.range(30, num_slices=1).map(call, concurrency=1, **options)
    assert (await calls.collect(), supplier.defied) == (list(range(30)), 0)


async def test_a_refusal_in_a_task_group_pauses_a_block_s_limit():
    with pytest.raises(ExceptionGroup):
        async with aiordd.Limit(rate=1000) as limit:
            raise ExceptionGroup("calls", [aiordd.RetryAfter(1), aiordd.RetryAfter(600)])
    assert limit.paused_for > 300


@pytest.mark.parametrize("same_limit", [False, True])
async def test_a_job_inside_a_call_shares_that_call_s_place(inline_ctx, same_limit):
    async def inner(n):
        async with limit:
            running.append(n)
            await asyncio.sleep(0.001)
            peaks.append(len(running))
            running.remove(n)
        return n

    async def outer(n):
        return await inline_ctx.parallelize([n] * 3).map(inner, limit=inner_limit).sum()

    limit, running, peaks = aiordd.Limit(concurrency=2), [], []
    inner_limit = limit if same_limit else aiordd.Limit(concurrency=9)
    async with asyncio.timeout(30):
        assert await inline_ctx.range(4).map(outer, limit=limit).collect() == [0, 3, 6, 9]
    assert max(peaks) <= 2


@pytest.mark.parametrize("waits_first", [False, True])
async def test_tasks_that_outlive_a_call_keep_to_its_limit(inline_ctx, waits_first):
    async def later():
        if waits_first:
            await go.wait()
        async with limit:
            running.append(None)
            await asyncio.sleep(0.002)
            peaks.append(len(running))
            running.pop()

    async def start(_):
        tasks.extend(asyncio.create_task(later()) for _ in range(2))
        await asyncio.sleep(0)

    limit, go, tasks, running, peaks = aiordd.Limit(concurrency=1), asyncio.Event(), [], [], []
    for _ in range(3):
        await inline_ctx.range(3, num_slices=3).foreach(start, limit=limit)
    go.set()
    await asyncio.gather(*tasks, later(), later())
    assert peaks == [1] * 20


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("failure", [ConnectionError, asyncio.CancelledError])
async def test_a_failed_call_frees_its_permit_before_its_error_is_read(inline_ctx, tmp_path, keeps, failure):
    async def fetch(n):
        await asyncio.sleep(0.002)
        if n >= 100:
            raise failure
        return n

    memo = aiordd.Memo(tmp_path / "memo.db", "v1") if keeps else None
    fetched, read = inline_ctx.range(200, num_slices=2).map(fetch, concurrency=2, memo=memo), []
    with pytest.raises(ConnectionError if failure is ConnectionError else RuntimeError):
        async with asyncio.timeout(30), fetched.stream() as records:
            async for record in records:
                read.append(record)
    assert read == list(range(len(read)))


async def test_a_ban_on_a_job_inside_a_call_does_not_time_the_call_out(inline_ctx):
    limit, supplier = aiordd.Limit(concurrency=4), Supplier(2.1)

    async def total(n):
        return await inline_ctx.range(n).map(supplier, limit=limit).sum()

    assert await inline_ctx.parallelize([5] * 8).map(total, limit=limit, timeout=2).collect() == [10] * 8


async def test_a_ban_puts_off_the_timeouts_of_all_the_calls_around_it(inline_ctx):
    supplier = Supplier(2.1)

    def nested(function, **options):
        async def call(_):
            return await inline_ctx.range(10 if function is supplier else 1).map(function, **options).sum()

        return call

    assert await nested(nested(nested(supplier), timeout=60), timeout=2)(None) == 45


async def test_one_step_may_run_inside_and_outside_a_call_under_its_limit(inline_ctx):
    limit = aiordd.Limit(concurrency=2)
    rates = inline_ctx.range(8, num_slices=2).map(Supplier(), limit=limit)
    inside = asyncio.Event()

    async def order(_):
        inside.set()
        await asyncio.sleep(0.05)
        return await rates.sum()

    async def request():
        await inside.wait()
        return await rates.sum()

    async with asyncio.timeout(30):
        answers = await asyncio.gather(inline_ctx.range(4).map(order, limit=limit).collect(), request())
    assert answers == [[28] * 4, 28]


@pytest.mark.parametrize("seed", range(30))
async def test_random_jobs_under_one_limit_end_and_leave_it_whole(inline_ctx, tmp_path, seed):
    rng = random.Random(seed)
    limit = aiordd.Limit(concurrency=(most := rng.choice([1, 2, 4])))
    running, counts = set(), [0]

    async def call(n):
        running.add(mark := object())
        counts.append(len(running))
        try:
            await asyncio.sleep(n % 2 / 1000)
        finally:
            running.remove(mark)
        if n == 25:
            raise ConnectionError
        return n

    async def block(n):
        async with limit:
            return await call(n)

    async def nested(n):
        return await inline_ctx.parallelize([n], 2).map(call, limit=limit).sum()

    async def job(name, count, streams):
        numbers = inline_ctx.range(count, num_slices=rng.choice([1, 3]))
        for step in range(rng.randint(1, 3)):
            memo = aiordd.Memo(tmp_path / "memo.db", f"{name}-{step}") if rng.random() < 0.4 else None
            options = {"concurrency": rng.choice([1, 2, 5]), "memo": memo}
            numbers = numbers.map(rng.choice([call, block, nested]), limit=limit, **options)
        with pytest.raises(ConnectionError) if count > 25 else contextlib.nullcontext():
            assert ([n async for n in numbers] if streams else await numbers.collect()) == list(range(count))

    async with asyncio.timeout(60):
        await asyncio.gather(*(job(name, rng.choice([8, 30]), rng.random() < 0.5) for name in range(3)))
        assert max(counts) <= most
        async with contextlib.AsyncExitStack() as places:
            for _ in range(most):
                await places.enter_async_context(limit)
