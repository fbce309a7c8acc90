import asyncio
import shutil
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from aiordd.fastapi import dashboard, lifespan

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def expect():
    from playwright.async_api import expect

    expect.set_options(timeout=20_000)
    return expect


@pytest.fixture(scope="module")
async def browser():
    from playwright.async_api import async_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """A page whose scripts must not fail, nor break its content security policy."""
    page, complaints = await browser.new_page(viewport={"width": 1200, "height": 800}, has_touch=True), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    yield page
    await page.close()
    assert not [text for text in complaints if not text.startswith("Failed to load resource")]


@pytest.fixture
async def site():
    """A service on the test's own loop, so that the test can start jobs in its Context."""
    app = FastAPI()
    app.include_router(dashboard(), prefix="/jobs")
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with lifespan(app, workers=2), httpx.AsyncClient(base_url=url, trust_env=False) as client:
            serving, started = asyncio.create_task(server.serve([listener])), []

            def start(work):
                started.append(asyncio.ensure_future(work))
                return started[-1]

            yield SimpleNamespace(
                app=app, ctx=app.state.aiordd, url=f"{url}/jobs/", client=client, start=start
            )
            for task in started:
                task.cancel()
            server.should_exit = True
            await asyncio.gather(serving, *started, return_exceptions=True)
