"""A refresh must not undo what someone is doing."""

import asyncio
import re

import pytest
from probes import until

pytestmark = pytest.mark.heavy


async def start_waiting(site, name, shuffles=0):
    """Starts a job that runs until the event that is returned is set."""
    gate, rdd = asyncio.Event(), site.ctx.range(1, num_slices=1)
    for _ in range(shuffles):
        rdd = rdd.repartition(1)
    site.start(rdd.map(lambda _: gate.wait(), concurrency=1).set_name(name).count())
    await until(lambda: any(job.name == name and job.metrics.calls_in_flight for job in site.ctx.jobs))
    return gate


async def test_a_focused_link_keeps_its_focus_while_the_page_goes_on(page, site, expect):
    gate = await start_waiting(site, "first")
    await page.goto(site.url)
    for _ in range(2):
        await page.keyboard.press("Tab")
    await expect(page.get_by_role("link", name="first")).to_be_focused()
    await start_waiting(site, "second")
    gate.set()
    await expect(page.locator("#running")).to_contain_text("second")
    await expect(page.locator("#ended").get_by_role("link", name="first")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("#1 first succeeded")


async def test_a_slow_click_lands_on_its_own_link(page, site, expect):
    await site.ctx.range(1).set_name("wanted").count()
    await page.goto(site.url)
    await page.get_by_role("link", name="wanted").hover()
    await page.mouse.down()
    await site.ctx.range(1).set_name("newer").count()
    for _ in range(2):
        await page.wait_for_event("requestfinished")
    await page.mouse.up()
    await expect(page.locator("h1")).to_have_text("#1 wanted succeeded")


async def test_the_link_under_the_pointer_stays_there(page, site, expect):
    for number in range(40):
        await site.ctx.range(1).set_name(f"job {number}.").count()
    await page.goto(site.url)
    link = page.get_by_role("link", name="job 38.")
    await link.hover()
    before = await link.bounding_box()
    await start_waiting(site, "running")
    await site.ctx.range(10**6).set_name("newer").count()
    await expect(page.locator("#ended")).to_contain_text("newer")
    assert await link.bounding_box() == pytest.approx(before, abs=1)


async def test_a_selection_and_an_open_list_outlast_updates(page, site, expect):
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            await site.ctx.range(1).map(lambda n: 1 / n).count()
    await start_waiting(site, "first")
    await page.goto(site.url)
    await page.get_by_text("2 older").click()
    await page.locator("#running td.n:not(.wide)").click(click_count=3)  # A time, which keeps changing.
    selected = await page.evaluate("getSelection().toString()")
    assert re.match(r"\d", selected)
    await start_waiting(site, "second")
    await expect(page.locator("#running")).to_contain_text("second")
    assert await page.evaluate("getSelection().toString()") == selected
    await expect(page.locator("#older-failures a").first).to_be_visible()


async def test_a_swipe_goes_on_through_an_update(page, site, expect):
    await start_waiting(site, "wide", shuffles=6)
    await page.set_viewport_size({"width": 400, "height": 800})
    await page.goto(f"{site.url}1")
    screen, box = await page.context.new_cdp_session(page), await page.locator("#drawing").bounding_box()

    async def touch(kind, *xs):
        points = [{"x": x, "y": box["y"] + 30} for x in xs]
        await screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    await touch("touchStart", 350)
    for x in (330, 300):
        await touch("touchMove", x)
    await expect(page.locator("#tile-time")).not_to_have_text(await page.text_content("#tile-time"))
    for x in (200, 100, 50):
        await touch("touchMove", x)
    await touch("touchEnd")
    async with asyncio.timeout(20):
        while await page.locator("#drawing").evaluate("box => box.scrollLeft") < 250:
            await asyncio.sleep(0.05)
