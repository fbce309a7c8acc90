import asyncio
import contextvars
import gc
import weakref

import httpx
import numpy
import pytest
from fastapi import FastAPI
from probes import until

import aiordd
from aiordd.fastapi import ContextDep, lifespan


@pytest.fixture
async def own():
    async with aiordd.Context(workers=1, executor="inline", max_result_size="1MB") as context:
        yield context


@pytest.fixture
async def skip_time(monkeypatch):
    """Moves the loop's clock on."""
    loop = asyncio.get_running_loop()

    async def skip(seconds):
        now = loop.time
        with monkeypatch.context() as patch:
            patch.setattr(loop, "time", lambda: now() + seconds)
            await asyncio.sleep(0.001)

    return skip


async def fail():
    raise KeyError("lost")


async def test_submit_then_poll():
    app, gate = FastAPI(), asyncio.Event()

    async def held_at_900(n):
        if n >= 900:
            await gate.wait()
        return n

    @app.post("/")
    async def start(ctx: ContextDep):
        return ctx.submit(ctx.range(1000, num_slices=1).map(held_at_900).sum(), "total").id

    @app.get("/{ticket}")
    async def poll(ctx: ContextDep, ticket: str):
        work = ctx.submission(ticket)
        return work.state, work.progress, await work if work.state == "succeeded" else None

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    async with lifespan(app, workers=1), client:
        ticket = (await client.post("/")).json()
        (work,) = app.state.aiordd.submissions
        await until(lambda: work.progress > 0.85)
        assert (await client.get(f"/{ticket}")).json() == ["running", pytest.approx(0.9, abs=0.05), None]
        gate.set()
        await work
        (job,) = app.state.aiordd.jobs
        assert (job.group, job.origin[:2], work.job_ids) == ("total", ("sum", __file__), [job.id])
        for _ in range(110):
            await app.state.aiordd.range(1, num_slices=1).count()
        assert (await client.get(f"/{ticket}")).json() == ["succeeded", 1, 499500]
        assert len(ticket) == 32


async def test_it_has_the_callers_variables_but_outlives_its_group_and_its_waiters(own):
    async def work():
        await gate.wait()
        return user.get(), await own.range(3).count()

    user, gate = contextvars.ContextVar("user"), asyncio.Event()
    user.set("ann")
    with own.job_group("request") as group:
        submission = own.submit(work())
    group.cancel()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(submission, 0.01)
    gate.set()
    assert await submission == ("ann", 3)
    submission.cancel()
    assert (submission.name, submission.state) == ("work", "succeeded")


@pytest.mark.parametrize("begun", [False, True])
async def test_cancelling_stops_its_job(own, begun):
    submission = own.submit(own.range(1).map(lambda _: asyncio.sleep(100), concurrency=1).count())
    await until(lambda: own.jobs or not begun)
    submission.cancel()
    with pytest.raises(aiordd.JobCancelledError):
        await submission
    assert {submission.state, *(job.state for job in own.jobs)} == {"cancelled"}


async def test_an_error_is_logged_once_unless_it_is_fetched(own, caplog, skip_time):
    fetched, forgotten = own.submit(fail(), "fetched"), own.submit(fail(), "forgotten")
    for _ in range(2):
        with pytest.raises(KeyError, match="lost"):
            await fetched
    assert (forgotten.state, caplog.messages) == ("failed", [])
    await skip_time(61)
    assert own.submission(forgotten.id) is forgotten
    await skip_time(3601)
    (record,) = caplog.records
    assert "'forgotten'" in record.message
    assert forgotten.id not in caplog.text
    assert record.exc_info[0] is KeyError
    with pytest.raises(KeyError, match="expired"):
        own.submission(forgotten.id)


async def test_closing_cancels_what_runs_and_logs_what_failed(caplog):
    async with aiordd.Context(executor="inline") as ctx:
        failed, running = ctx.submit(fail()), ctx.submit(asyncio.sleep(100))
        await until(lambda: failed.ended)
    assert running.state == "cancelled"
    assert [record.levelname for record in caplog.records] == ["WARNING", "ERROR"]
    with pytest.raises(aiordd.ContextError):
        ctx.submit(fail())


async def test_the_oldest_go_past_the_bounds(own):
    for size in (400_000, 400_000, 400_000):
        await own.submit(asyncio.sleep(0, {"rows": [(n, bytes(size // 100)) for n in range(100)]}))
    assert len(own.submissions) == 2
    await (large := own.submit(asyncio.sleep(0, bytes(2_000_000))))
    assert own.submissions == [large]
    running = own.submit(asyncio.Event().wait())
    small = [own.submit(asyncio.sleep(0)) for _ in range(10_001)]
    await until(lambda: small[-1].ended)
    assert own.submissions == [running, *small[1:]]


async def test_a_kept_error_keeps_no_rdd(own):
    async def work():
        rdd = own.range(1).map(lambda n: 1 / n)
        nodes.add(rdd.node)
        await rdd.count()

    nodes = weakref.WeakSet()
    submission = own.submit(work())
    await until(lambda: submission.ended)
    gc.collect()
    assert (submission.state, len(nodes)) == ("failed", 0)


async def test_only_an_awaitable_can_be_submitted(own):
    with pytest.raises(TypeError, match=r"such as rdd\.count\(\), not RDD"):
        own.submit(own.range(1))


async def test_what_rows_share_is_counted_once(own):
    await (earlier := own.submit(asyncio.sleep(0)))
    document = bytes(100_000)
    await own.submit(asyncio.sleep(0, [{"document": document, "n": n} for n in range(1000)]))
    assert earlier in own.submissions


async def test_rows_that_share_many_objects_do_not_push_other_results_out(own):
    products = [{"name": f"{n:1000}"} for n in range(199)]
    earlier = own.submit(asyncio.sleep(0))
    await own.submit(asyncio.sleep(0, [(n, products[n % 199]) for n in range(3000)]))
    await own.submit(asyncio.sleep(0))
    assert own.submission(earlier.id) is earlier


async def test_a_view_counts_as_its_array_and_what_cannot_be_sized_still_expires(own):
    class Odd:
        def __sizeof__(self):
            raise RuntimeError

    await own.submit(asyncio.sleep(0, Odd()))
    await (view := own.submit(asyncio.sleep(0, numpy.zeros(1_000_000).reshape(2, -1))))
    assert own.submissions == [view]
