"""The dashboard under real servers: restarted, in two processes, and behind nginx."""

import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest

pytestmark = pytest.mark.heavy

HTML_NAME = "<img src=x onerror=\"document.title='broken'\"></title></svg><b>Q1</b> & co"
NEW_CONNECTION = {"connection": "close"}

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    upstream service {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location /api/ {{
            proxy_pass http://service/;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
        }}
    }}
}}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@asynccontextmanager
async def behind_nginx(folder, *servers):
    """Serves `servers` in turn under /api/, a prefix that nginx takes off."""
    nginx, port = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"), free_port()
    assert nginx, "these tests need nginx"
    upstream = " ".join(f"server 127.0.0.1:{server.port};" for server in servers)
    (folder / "nginx.conf").write_text(NGINX.format(servers=upstream, port=port))
    url = f"http://127.0.0.1:{port}/api"
    process = subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    try:
        transport = httpx.AsyncHTTPTransport(retries=6)  # Until nginx listens.
        async with httpx.AsyncClient(
            base_url=url, transport=transport, timeout=30, trust_env=False
        ) as client:
            await client.get("/")
            yield SimpleNamespace(url=url, client=client)
    finally:
        process.kill()
        process.wait()


async def follow_a_job(page, expect, server, gate):
    """From the list of jobs to a running job's page, and on to that job's end."""
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{server.url}/jobs")
    await expect(page.locator("#running")).to_contain_text("No job has run yet")

    await server.client.get("/fail", headers=NEW_CONNECTION)
    report = asyncio.create_task(server.client.post("/report", params={"name": HTML_NAME, "gate": str(gate)}))
    await expect(page.locator("#running tr", has_text=HTML_NAME)).to_contain_text("POST /report")
    await expect(page.locator("#failures")).to_contain_text("ValueError in map")
    await expect(page.locator("#cache")).to_contain_text("orders")
    assert await page.locator("main img, main b").count() == 0

    await page.get_by_role("link", name=HTML_NAME).click()
    await expect(page.locator("h1")).to_have_text(f"#2 {HTML_NAME} running")
    await expect(page.locator("#graph")).to_contain_text("Stage 3 · result")
    await expect(page.locator(".tiles")).to_contain_text("Calls in flight")
    await expect(page.locator("#timeline rect.running").first).to_be_visible()

    gate.touch()
    assert (await report).json() == 240
    await expect(page.locator("h1 .state")).to_have_text("succeeded")
    await expect(page.locator("#timeline rect.succeeded")).to_have_count(36)
    assert await page.title() == f"#2 {HTML_NAME} · aiordd"
    assert await page.locator("main img, main b").count() == 0

    address = page.url
    await page.goto(f"{server.url}/jobs/2")
    assert page.url == address
    await page.get_by_role("link", name="JSON").click()
    assert json.loads(await page.inner_text("pre"))["name"] == HTML_NAME
    assert all(url.startswith(server.url) for url in requested)


async def test_the_pages_follow_a_job(page, expect, serve, tmp_path):
    async with serve("sample_service:app") as server:
        await follow_a_job(page, expect, server, tmp_path / "gate")


async def test_the_pages_follow_a_job_behind_nginx(page, expect, serve, tmp_path):
    async with (
        serve("sample_service:app", "--root-path", "/api") as server,
        behind_nginx(tmp_path, server) as proxy,
    ):
        await follow_a_job(page, expect, proxy, tmp_path / "gate")


async def test_a_client_that_leaves_nginx_stops_its_job(serve, job_in_state, tmp_path):
    async with serve("sample_service:app") as server, behind_nginx(tmp_path, server) as proxy:
        waiting = asyncio.create_task(proxy.client.get("/spin/awaited"))
        await job_in_state(proxy, "awaited", "running")
        waiting.cancel()
        await job_in_state(proxy, "awaited", "cancelled")

        async with proxy.client.stream("GET", "/endless/streamed") as response:
            chunks = response.aiter_bytes()
            assert (await anext(chunks)).startswith(b"0\n1\n")
            await chunks.aclose()
        await job_in_state(proxy, "streamed", "cancelled")


async def test_after_a_restart_the_job_is_gone_and_no_link_leads_to_another(page, expect, serve):
    async with serve("sample_service:app", port=(port := free_port())) as server:
        await server.client.post("/detached")
        await page.goto(f"{server.url}/jobs/1")
        await expect(page.locator("h1")).to_have_text("#1 detached running")
        data = await page.get_by_role("link", name="JSON").evaluate("link => link.href")
    await expect(page.locator("#status")).to_contain_text("not updating")
    async with serve("sample_service:app", port=port) as server:
        await server.client.get("/sum")
        await expect(page.locator("h1")).to_have_text("Job 1 is gone")
        assert (await page.reload()).status == (await server.client.get(data)).status_code == 404
        await page.get_by_role("link", name="Back to all jobs").click()
        await expect(page.locator("#ended a")).to_have_text("#1 sum")


async def stays_with_its_process(page, expect, server):
    """Each process gets a job 1, and each link must keep to its own."""
    processes = set()
    async with asyncio.timeout(60):
        while len(processes) < 2:
            asked = [server.client.post("/own-job", headers=NEW_CONNECTION) for _ in range(4)]
            processes.update(answer.json() for answer in await asyncio.gather(*asked))
    for process in processes:
        await page.goto(f"{server.url}/jobs/1@{process}")
        await expect(page.locator("h1")).to_have_text(f"#1 {process} running")
        for _ in range(3):
            await expect(page.locator("#tile-time")).not_to_have_text(await page.text_content("#tile-time"))
            assert await page.inner_text("h1") == f"#1 {process} running"

    await page.goto(f"{server.url}/jobs/")
    shown = await page.inner_text("#running a")
    for _ in range(3):
        await expect(page.locator("#running")).not_to_have_text(await page.text_content("#running"))
        assert await page.inner_text("#running a") == shown


async def test_two_processes_on_one_port(page, expect, serve):
    async with serve("sample_service:app", "--workers", "2") as server:
        await stays_with_its_process(page, expect, server)


async def test_two_processes_that_nginx_takes_in_turn(page, expect, serve, tmp_path):
    async with (
        serve("sample_service:app") as one,
        serve("sample_service:app") as other,
        behind_nginx(tmp_path, one, other) as proxy,
    ):
        await stays_with_its_process(page, expect, proxy)
