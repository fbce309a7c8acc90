import asyncio
import re

import httpx
import pytest
from fastapi import APIRouter, FastAPI
from probes import until

from aiordd.fastapi import ContextDep, dashboard, lifespan


@pytest.fixture
async def served():
    app = FastAPI()
    app.include_router(dashboard(), prefix="/admin/jobs")
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1/admin/jobs/")
    async with lifespan(app, executor="inline", workers=2), client:
        yield app.state.aiordd, client


async def test_pages_and_json_show_jobs_workers_and_caches(served):
    ctx, client = served
    assert "No job has run yet" in (await client.get("")).text
    pairs = ctx.range(100, num_slices=4).map(lambda n: (n % 3, n)).set_name("pairs").cache()
    await pairs.group_by_key(2).count()
    await ctx.empty_rdd().count()

    overview = (await client.get("index.json")).json()
    assert [(job["id"], job["finished"], job["partitions"]) for job in overview["jobs"]] == [
        (2, 0, 0),
        (1, 10, 10),
    ]
    assert sum(worker["ended_tasks"] for worker in overview["workers"]) == 10
    (cached,) = overview["cache"]["rdds"]
    assert (cached["name"], cached["finished"]) == ("pairs", 4)
    assert cached["bytes"] == overview["cache"]["memory_bytes"] > 0

    job = (await client.get("1.json")).json()
    assert [stage["kind"] for stage in job["stages"]] == ["cache", "shuffle", "result"]
    assert len(job["tasks"]) == (await client.get("1")).text.count('<rect class="succeeded"') == 10
    assert (await client.get("2")).status_code == 200
    assert (await client.get("3")).status_code == 404
    assert (await client.post("")).status_code == 405


async def test_no_record_credential_or_markup_gets_through(served):
    ctx, client = served
    name = "https://ann:hunter2@files.test/a?token=hunter2 <b>\udc80\n"
    cards = ctx.parallelize(["card 4111-1111"]).set_name(name).cache()
    with ctx.job_group(name), pytest.raises(ValueError, match="4111-1111"):
        await cards.map(lambda card, key="hunter2": int(card)).set_name(name).collect()

    for path in ("", "index.json", "1", "1.json"):
        text = (await client.get(path)).text
        assert "ValueError" in text
        assert "map at test_dashboard.py" in text
        assert "https://files.test/a" in text
        assert "4111-1111" not in text
        assert "hunter2" not in text
        assert path.endswith(".json") or "/a <b>" not in text


@pytest.mark.parametrize("root_path", ["", "/proxy"])
async def test_a_job_is_named_by_its_whole_route_and_no_part_of_the_path(root_path):
    app, mounted, router = FastAPI(), FastAPI(), APIRouter()

    @router.get("/report/{rest:path}")
    async def report(ctx: ContextDep):
        with ctx.job_group("nightly"):
            await ctx.range(1).count()

    app.include_router(router, prefix="/sales")
    app.include_router(router, prefix="/users/{user}")
    mounted.include_router(router, prefix="/v{version:int}")
    app.mount("/tenants/{tenant}", mounted)
    prefixes = {
        "/sales": "/sales",
        "/users/ann": "/users/{user}",
        "/tenants/a/v02": "/tenants/{tenant}/v{version:int}",
    }
    transport = httpx.ASGITransport(app, root_path=root_path)
    async with lifespan(app, executor="inline"), httpx.AsyncClient(transport=transport) as client:
        mounted.state.aiordd = ctx = app.state.aiordd
        for prefix, pattern in prefixes.items():
            await client.get(f"http://127.0.0.1{root_path}{prefix}/report/a/b")
            assert ctx.jobs[-1].groups == (f"GET {pattern}/report/{{rest:path}}", "nightly")


async def test_a_job_of_another_process_is_never_taken_for_this_one(served):
    ctx, client = served
    await ctx.range(1).count()
    own = (await client.get("index.json")).json()["process"]
    assert (await client.get(f"1@{own}.json")).json()["id"] == 1
    assert (await client.get("1@other.json")).json() == {"detail": "job 1 is gone"}
    page = await client.get('1@"><b>other')
    assert (page.status_code, "Job 1 is gone" in page.text, "<b>other" in page.text) == (404, True, False)


async def test_submissions_are_listed_without_their_ids_results_or_messages(served):
    ctx, client = served
    done = [ctx.submit(asyncio.sleep(0, "card 4111")) for _ in range(12)]
    failed = ctx.submit(ctx.parallelize(["card 4111"]).map(int).collect(), name="<b>cards")
    with pytest.raises(ValueError, match="4111"):
        await failed
    listed = (await client.get("index.json")).json()["submissions"]
    assert (listed["running"], listed["ended"], len(listed["shown"])) == (0, 13, 10)
    assert (listed["shown"][0]["error"], listed["shown"][0]["job_ids"]) == ("ValueError", [1])
    for path in ("", "index.json"):
        text = (await client.get(path)).text
        assert not [secret for secret in ("card 4111", failed.id, done[-1].id) if secret in text]
    assert "<b>cards" not in (await client.get("")).text


@pytest.mark.parametrize(
    ("seconds", "is_skewed"), [([0.4, 0.4, 0, 0, 0, 0], False), ([0, 0, 0, 0, 1.5, 0], True)]
)
async def test_a_slow_start_on_every_worker_is_no_skew(served, seconds, is_skewed):
    ctx, client = served
    await ctx.parallelize(seconds, len(seconds)).foreach(asyncio.sleep, on="workers")
    (stage,) = (await client.get("1.json")).json()["stages"]
    assert (stage["skew"] is not None) == is_skewed
    assert seconds[stage["slowest_partition"]] == max(seconds)


async def held_until_slow(ctx, partition):
    """Until that partition's task has run for longer than any warm-up, and far longer than the others."""

    def is_slow():
        tasks = ctx.jobs[-1].tasks
        others = [task.seconds for task in tasks if task.state == "succeeded"]
        return any(
            task.partition == partition and task.seconds > max(1.1, 4 * max(others, default=60))
            for task in tasks
        )

    await until(is_slow)


async def test_a_stage_keeps_its_median_and_skew_after_its_tasks_are_forgotten(served):
    ctx, client = served

    async def work(n):
        if n == 4:
            await held_until_slow(ctx, 4)

    await ctx.range(5, num_slices=5).map(work).repartition(1001).count()
    stage, _ = (await client.get("1.json")).json()["stages"]
    assert stage["skew"] > 3
    assert stage["median_task_seconds"] < stage["slowest_task_seconds"] / 3
    assert "Only the last 1,000" in (await client.get("1")).text


async def test_waiting_for_the_reader_of_a_stream_is_no_skew(served):
    ctx, client = served
    async with ctx.parallelize([1, 10**12], 2).flat_map(range).stream() as records:
        await anext(records), await anext(records)
        await held_until_slow(ctx, 1)
        (stage,) = (await client.get("1.json")).json()["stages"]
    assert (stage["slowest_partition"], stage["skew"]) == (1, None)


async def test_the_page_lists_the_oldest_running_jobs_and_counts_them_all(served):
    ctx, client = served
    gate = asyncio.Event()
    waiting = ctx.range(1, num_slices=1).map(lambda _: gate.wait(), concurrency=200)
    jobs = asyncio.gather(*(waiting.count() for _ in range(103)))
    await until(lambda: sum(job.metrics.calls_in_flight for job in ctx.jobs) == 103)
    page, data = (await client.get("")).text, (await client.get("index.json")).json()
    gate.set()
    await jobs
    assert re.findall(r'<tr id="job-(\d+)', page) == [str(n) for n in range(1, 101)]
    assert "The oldest 100 are shown" in page
    assert page.count("<dd>103</dd>") == 3
    assert len(data["jobs"]) == data["running"]["jobs"] == 103


async def test_the_page_of_a_job_is_live_while_a_task_outlasts_it(served):
    ctx, client = served
    gate = asyncio.Event()
    shared = (
        ctx.range(2, num_slices=2)
        .map(lambda n: asyncio.sleep(0) if n else gate.wait(), concurrency=2)
        .cache()
    )
    first = asyncio.create_task(ctx.run_job(shared, list, [0]))
    await until(lambda: ctx.jobs and ctx.jobs[0].metrics.calls_in_flight)
    second = asyncio.create_task(shared.count())
    await until(lambda: ctx.jobs[1:] and ctx.jobs[1].finished)
    first.cancel()
    await until(lambda: ctx.jobs[0].state == "cancelled")
    assert "data-live=" in (await client.get("1")).text
    gate.set()
    assert await second == 2
    assert "data-live=" not in (await client.get("1")).text
