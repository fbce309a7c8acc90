import asyncio
import shutil

import httpx
import pytest
from fastapi import FastAPI

from aiordd.fastapi import dashboard, lifespan

HTML_NAME = "<img src=x onerror=\"document.title='broken'\"></title></svg><b>Q1</b> & co"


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


@pytest.mark.heavy
async def test_the_page_follows_a_running_job_in_chromium(serve, job_in_state, tmp_path):
    from playwright.async_api import async_playwright, expect

    chromium = shutil.which("chromium")
    assert chromium, "this test needs chromium on PATH"
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    gate, requested, complaints = tmp_path / "gate", [], []
    expect.set_options(timeout=20_000)
    async with serve("sample_service:app") as server, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=offline)
        page = await browser.new_page(viewport={"width": 1200, "height": 800})
        page.on("request", lambda request: requested.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        await page.goto(f"{server.url}/jobs")
        await expect(page.locator("#jobs")).to_contain_text("No job has run yet")

        await server.client.get("/fail", headers={"connection": "close"})
        report = asyncio.create_task(
            server.client.post("/report", params={"name": HTML_NAME, "gate": str(gate)})
        )
        await expect(page.locator("#jobs tr", has_text=HTML_NAME)).to_contain_text("running")
        await expect(page.locator("#failures")).to_contain_text("ValueError in map")
        await expect(page.locator("#cache")).to_contain_text("orders")
        assert await page.locator("main img, main b").count() == 0

        await page.get_by_role("link", name=HTML_NAME).click()
        await expect(page.locator("h1")).to_have_text(f"#2 {HTML_NAME} running")
        await expect(page.locator("#graph")).to_contain_text("Stage 3 · result")
        await expect(page.locator(".tiles")).to_contain_text("Calls in flight")
        await expect(page.locator("#timeline rect.running").first).to_be_visible()
        await page.screenshot(path=tmp_path / "job.png", full_page=True)

        gate.touch()
        assert (await report).json() == 240
        await expect(page.locator("h1 .state")).to_have_text("succeeded")
        await expect(page.locator("#timeline rect.succeeded")).to_have_count(36)
        assert await page.title() == f"#2 {HTML_NAME} · aiordd"
        assert await page.locator("main img, main b").count() == 0
        await browser.close()
    assert all(url.startswith(server.url) for url in requested)
    assert not complaints
