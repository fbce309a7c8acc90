"""What an operator reads on the pages."""

import asyncio
import os
import re
import time

import pytest
from fastapi import APIRouter, FastAPI
from probes import until

import aiordd
from aiordd.fastapi import ContextDep

pytestmark = pytest.mark.heavy


def as_number(text):
    return int(text)


def parse(line):
    return as_number(line)


def crash(line):
    return os._exit(3) if line == "bad" else line


async def parse_later(line):
    await asyncio.sleep(0.01)
    return as_number(line)


async def forever(_):
    await asyncio.Event().wait()


RAISED_IN = f"as_number at test_what_pages_say.py:{as_number.__code__.co_firstlineno + 1}"


def write_files(folder, count, bad):
    for number in range(count):
        (folder / f"{number:02}.txt").write_text(f"1\n{'bad' if number == bad else 2}\n3\n")


async def open_latest(page, site):
    await page.goto(f"{site.url}{site.ctx.jobs[-1].id}")


async def failure_facts(page):
    labels, facts = [await page.locator(f"#failure {tag}").all_inner_texts() for tag in ("dt", "dd")]
    return dict(zip(labels, facts, strict=True))


@pytest.mark.parametrize(
    "chain",
    [
        lambda lines: lines.map(parse_later),
        lambda lines: lines.map(parse, on="threads"),
        lambda lines: lines.map(str.strip, on="threads").map(parse),
    ],
    ids=["async", "thread", "after a thread"],
)
async def test_a_failure_never_names_another_file(page, site, tmp_path, chain):
    write_files(tmp_path, 70, bad=13)
    with pytest.raises(ValueError, match="bad") as caught:
        await chain(site.ctx.text_file(tmp_path)).count()
    await open_latest(page, site)
    assert (await failure_facts(page))["Raised in"] == RAISED_IN
    for text in (await page.inner_text("main"), *caught.value.__notes__):
        assert set(re.findall(r"\d\d\.txt", text)) <= {"13.txt"}


@pytest.mark.parametrize(
    ("chain", "stage", "step", "function"),
    [
        (lambda lines: lines.sort_by(parse), "1", "sort_by", "parse"),
        (lambda lines: lines.cache().map(parse), "2", "map", "parse"),
        (lambda lines: lines.cache().sort_by(parse), "2", "sort_by", "parse"),
        (lambda lines: lines.map(crash), "1", "map", "crash"),
    ],
    ids=["sort_by", "cache", "both", "crash"],
)
async def test_one_failure_says_all_that_is_known(page, site, expect, tmp_path, chain, stage, step, function):
    write_files(tmp_path, 5, bad=3)
    with pytest.raises(Exception, match=r"bad|worker"):
        await chain(site.ctx.text_file(tmp_path)).collect()
    await page.goto(site.url)
    await expect(page.locator("#failures a")).to_have_count(1)
    await page.locator("#failures a").click()
    await expect(page.locator(f"#stage-{stage} .state")).to_have_text("failed")
    facts = await failure_facts(page)
    assert facts.pop("Step").startswith(f"{step} at test_what_pages_say.py:")
    assert facts.pop("Raised in", None) == (None if function == "crash" else RAISED_IN)
    assert facts == {
        "Stage": stage,
        "Function": function,
        "Partition": "3",
        "Input file": str(tmp_path / "03.txt"),
    }


async def test_a_job_shows_its_whole_route_beside_its_group(page, site, expect):
    router, mounted = APIRouter(), FastAPI()

    @router.get("/report")
    async def report(ctx: ContextDep):
        with ctx.job_group("nightly"):
            await ctx.range(1).count()

    mounted.state.aiordd = site.ctx
    site.app.include_router(router, prefix="/sales")
    site.app.include_router(router, prefix="/users/{user}")
    mounted.include_router(router, prefix="/v1")
    site.app.mount("/tenants/{tenant}", mounted)
    for path in ("/sales", "/users/ann", "/tenants/acme/v1"):
        (await site.client.get(f"{path}/report")).raise_for_status()
    await page.goto(site.url)
    await expect(page.locator("#ended .line")).to_have_text(
        [f"GET {prefix}/report › nightly" for prefix in ("/tenants/{tenant}/v1", "/users/{user}", "/sales")]  # noqa: RUF001
    )


async def test_one_slow_partition_of_many_is_the_one_long_bar(page, site, expect, tmp_path):
    gate = tmp_path / "gate"

    def work(n):
        while n == 300 and not gate.exists():
            time.sleep(0.01)

    await site.ctx.range(2).count()
    counting = site.start(site.ctx.range(501, num_slices=501).map(work).count())
    await until(lambda: any(task.partition == 300 and task.seconds > 2 for task in site.ctx.jobs[-1].tasks))
    await open_latest(page, site)
    await expect(page.locator("#timeline rect.running")).to_have_count(1)
    await expect(page.locator(".slowest")).to_contain_text("partition 300")
    gate.touch()
    await counting
    await expect(page.locator("h1 .state")).to_have_text("succeeded")
    await expect(page.locator(".slowest")).to_contain_text(re.compile("skew.*partition 300", re.DOTALL))
    widths = await page.locator("#timeline rect").evaluate_all("all => all.map(bar => bar.getBBox().width)")
    assert len([width for width in widths if width > max(widths) / 2]) == 1


async def test_a_stage_of_two_partitions_shows_its_skew_without_a_tooltip(page, site, expect):
    site.start(site.ctx.range(2).map(lambda n: time.sleep(600 * n)).count())
    await until(lambda: site.ctx.jobs)
    await page.set_viewport_size({"width": 360, "height": 700})
    await open_latest(page, site)
    await expect(page.locator(".slowest .skew")).to_be_visible()
    await expect(page.locator(".slowest").get_by_text("partition 1")).to_be_visible()


async def test_every_stage_of_a_long_job_can_be_reached(page, site, expect):
    rdd = site.ctx.parallelize(["bad"], 1)
    for number in range(1, 49):
        rdd = rdd.map(parse if number == 3 else str).set_name(f"step {number}").repartition(1)
    with pytest.raises(ValueError, match="bad"):
        await rdd.count()
    await open_latest(page, site)
    await expect(page.locator("#drawing")).to_contain_text("Stages 1 to 40 of 49")
    await expect(page.locator("#drawing")).to_contain_text("Stage 3 · shuffle0/1 done, failed")
    await expect(page.locator("#stage-3")).to_contain_text('map(parse) "step 3"')
    await page.get_by_role("link", name="41 to 49").click()
    await expect(page.locator("#drawing")).to_contain_text("Stage 49 · result")
    await expect(page.locator("#stage-48")).to_contain_text('map(str) "step 48"')
    await page.locator("#failure a").click()
    await expect(page.locator("#stage-3")).to_be_in_viewport()


async def test_a_stage_is_drawn_just_before_the_one_that_reads_it(page, site):
    pairs = site.ctx.parallelize([(1, 2)])
    await pairs.repartition(1).repartition(1).join(pairs).count()
    await open_latest(page, site)
    lefts = await page.locator("#drawing text[font-weight]").evaluate_all(
        "all => all.map(it => it.getBBox().x)"
    )
    assert [lefts.count(left) for left in sorted(set(lefts))] == [1, 1, 2, 1]


async def test_a_missing_job_gets_a_page_that_says_why(page, site, expect):
    for _ in range(101):
        await site.ctx.range(1).count()
    for job_id, heading in {1: "Job 1 is no longer kept", 102: "Job 102 does not exist"}.items():
        assert (await page.goto(f"{site.url}{job_id}")).status == 404
        await expect(page.locator("h1")).to_have_text(heading)
        await page.get_by_role("link", name="Back to all jobs").click()
        await expect(page.locator("#ended a")).to_have_count(100)


@pytest.mark.parametrize("width", [360, 1200])
async def test_what_matters_is_on_the_first_screen(page, site, expect, tmp_path, width):
    (folder := tmp_path / ("long-" * 40)).mkdir()
    write_files(folder, 1, bad=0)
    for _ in range(35):
        with pytest.raises(ValueError, match="bad"):
            await site.ctx.text_file(folder).map(parse).count()
    with site.ctx.job_group("a group with a long name " * 3):
        site.start(site.ctx.range(1).map(forever).set_name("n" * 150).count())
    await page.set_viewport_size({"width": width, "height": 700})
    await page.goto(site.url)
    for part in ("a", ".state", "progress", "td.n:not(.wide)"):
        await expect(page.locator(f"#running {part}")).to_be_in_viewport(ratio=1)
    await expect(page.locator("#failures .error").first).to_contain_text("long-/00.txt")
    for address in ("", "35", "36"):
        await page.goto(site.url + address)
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_a_take_that_had_enough_is_finished(page, site, expect):
    def keep(n):
        time.sleep(0.5 * (n > 11))
        return n in (3, 4, 5)

    assert await site.ctx.range(64, num_slices=64).filter(keep).take(3) == [3, 4, 5]
    await open_latest(page, site)
    await expect(page.locator("#tile-progress dd")).to_have_text("100%")
    await expect(page.locator("#tile-partitions dd")).to_have_text(re.compile(r"^(\d+)/\1$"))


async def test_a_submission_with_memo_hits_and_a_paused_limit(page, site, expect, tmp_path):
    async def geocode(n):
        if n == 20:
            raise aiordd.RetryAfter(600)
        return n

    memo = aiordd.Memo(tmp_path / "memo", "geocode")
    await site.ctx.range(20).map(geocode, memo=memo).count()
    backfill = site.ctx.range(40, num_slices=1).map(geocode, memo=memo, concurrency=1)
    submission = site.ctx.submit(backfill.count(), name="backfill")
    await page.goto(site.url)
    await expect(page.locator("#running")).to_contain_text("20 memo hits")
    await expect(page.locator("#running")).to_contain_text("1 call paused by a RetryAfter")
    await expect(page.locator("#submissions tr", has_text="backfill")).to_contain_text("50%")
    await page.locator("#submissions a").click()
    await expect(page.locator("#tile-memo-hits dd")).to_have_text("20")
    await expect(page.locator("#tile-pauses-asked-for dd")).to_have_text("10 min")
    submission.cancel()
    await expect(page.locator("h1 .state")).to_have_text("cancelled")
    await expect(page.locator("main")).not_to_contain_text("paused")


async def test_a_live_feed_and_the_jobs_on_its_windows(page, site, expect):
    async def views():
        for at in (1, 2, 61, 3):
            yield at
        await forever(None)

    late = []
    feed = site.ctx.from_generators([views]).set_name("views")
    async with feed.windows(60, time=lambda at: at, on_late=late.append) as windows:
        assert await (await anext(windows)).records.count() == 2
        await page.goto(site.url)
        await expect(page.locator("#running")).to_contain_text("live feed · 1 window · 1 late")
        await page.locator("#ended a").click()
        await page.locator("#origin").get_by_role("link", name="#1").click()
        await expect(page.locator("h1")).to_have_text("#1 views running")
        await expect(page.locator("#tile-feed-records dd")).to_have_text("4")
        await expect(page.locator("#tile-time-reached dd")).to_have_text("1970-01-01 00:01:01 UTC")


async def test_steps_on_columns_are_marked_and_the_others_say_why_not(page, site, expect, tmp_path):
    await (
        site.ctx.range(1000).map(lambda n: {"cents": n, "card": "x"}).save_as_parquet_file(tmp_path / "sales")
    )
    large = site.ctx.parquet_file(tmp_path / "sales").filter(lambda row: row["cents"] > 4111 - 4000)
    assert await large.map(lambda row: crash(row["cents"])).count() == 888
    await open_latest(page, site)
    filtering, mapping = (page.locator(".steps > span", has_text=call) for call in ("filter(", "map("))
    await expect(filtering.locator(".columns")).to_be_visible()
    await expect(page.locator("#stages")).to_contain_text("reads 'cents'")
    await expect(mapping).to_contain_text("Python: ")
    await expect(mapping.locator(".columns")).to_have_count(0)
    await expect(page.locator("#drawing")).to_contain_text("columns")
    await expect(page.locator("#stages")).not_to_contain_text("4111")
