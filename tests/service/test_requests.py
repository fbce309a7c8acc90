"""Requests to a real uvicorn: results, failures, and clients that leave."""

import asyncio
import hashlib
import json
import random
import signal

import httpx
import psutil
import pytest
from fastapi import FastAPI, Request

from aiordd.fastapi import ContextDep, NDJSONResponse, lifespan


@pytest.fixture(
    scope="module", params=[("app", "asyncio"), ("behind_middleware", "uvloop")], ids=lambda pair: pair[0]
)
async def server(request, serve):
    app, loop = request.param
    async with serve(f"sample_service:{app}", "--loop", loop) as running:
        yield running


async def begin_request(server, method, path, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = f"{method} {path} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    return reader, writer


@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        pytest.param("GET", "spin", b"", id="ordinary"),
        pytest.param("POST", "spin", b"x" * 200_000, id="unread body"),
        pytest.param("POST", "spin-model", b'{"name": "a", "cents": [1]}', id="parsed body, task group"),
        pytest.param("GET", "silent", b"", id="stream before its first record"),
        pytest.param("GET", "endless", b"", id="stream"),
        pytest.param("POST", "endless", b"x" * 3_000_000, id="stream with a large unread body"),
        pytest.param("GET", "own-stream", b"", id="StreamingResponse"),
    ],
)
async def test_a_client_that_leaves_stops_its_job(server, job_in_state, method, route, body):
    name, logged = f"{route}-{len(body)}", len(server.log.read_text())
    reader, writer = await begin_request(server, method, f"/{route}/{name}", body)
    await job_in_state(server, name, "running")
    if route in ("endless", "own-stream"):
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        await reader.readexactly(100_000)
    writer.transport.abort()

    job = await job_in_state(server, name, "cancelled")
    assert job["group"] == f"{method} /{route}/{{name}}"
    assert (await server.client.get("/sum")).json() == 4950
    workers = (await server.client.get("/jobs/index.json")).json()["workers"]
    assert [worker["running_tasks"] for worker in workers] == [0] * len(workers)
    assert "Traceback" not in server.log.read_text()[logged:]


async def test_one_client_leaving_does_not_touch_another(server, job_in_state):
    _, leaver = await begin_request(server, "GET", "/endless/leaver")
    _, stayer = await begin_request(server, "GET", "/endless/stayer")
    for name in ("leaver", "stayer"):
        await job_in_state(server, name, "running")
    leaver.transport.abort()
    await job_in_state(server, "leaver", "cancelled")
    await job_in_state(server, "stayer", "running")
    stayer.transport.abort()
    await job_in_state(server, "stayer", "cancelled")


@pytest.mark.parametrize("size", [0, 10, 5_000_000])
async def test_the_body_can_be_read_after_a_job(server, size):
    body = random.Random(size).randbytes(size)
    assert (await server.client.post("/digest", content=body)).json() == hashlib.sha256(body).hexdigest()


async def test_a_streamed_response_can_read_the_body(server):
    response = await server.client.post("/sizes", content=b"x" * 5_000_000)
    assert sum(map(int, response.text.split())) == 5_000_000


@pytest.mark.parametrize("count", [0, 3000])
async def test_ndjson_has_a_line_for_each_record(server, count):
    response = await server.client.get("/rows", params={"count": count})
    assert response.headers["content-type"] == "application/x-ndjson"
    expected = [[{"name": "é\n", "cents": [n]}, "2027-01-04"] for n in range(count)]
    assert [json.loads(line) for line in response.content.splitlines()] == expected


@pytest.mark.parametrize(
    ("path", "error"), [("/fail", "ValueError: invalid literal"), ("/fail-stream?at=0", "ZeroDivisionError")]
)
async def test_a_failing_job_gives_one_500(server, path, error):
    logged = len(server.log.read_text())
    # uvicorn closes a connection after an exception.
    assert (await server.client.get(path, headers={"connection": "close"})).status_code == 500
    assert (await server.client.get("/sum")).json() == 4950
    log = server.log.read_text()[logged:]
    assert log.count("Exception in ASGI application") == 1
    assert error in log


async def test_a_failure_in_mid_stream_does_not_look_like_the_end(server):
    lines, broken = [], False
    try:
        async with server.client.stream(
            "GET", "/fail-stream?at=2", headers={"connection": "close"}
        ) as response:
            async for line in response.aiter_lines():
                lines.append(line)
    except httpx.RemoteProtocolError:
        broken = True
    assert lines[-1] == "error: the job failed, and this response is incomplete"
    assert lines[:-1] in (["-0.5"], ["-0.5", "-1.0"])
    # Starlette's own middleware hides the break.
    assert broken or "sample_service:behind_middleware" in server.process.args


async def test_jobs_outlive_a_response_that_was_sent(server, job_in_state):
    await server.client.post("/later/afterwards", headers={"connection": "close"})
    await job_in_state(server, "afterwards", "succeeded")
    await job_in_state(server, "afterwards task", "succeeded")


async def test_a_yield_dependency_can_use_the_context(server):
    assert (await server.client.get("/through-dependency")).json() == 10


async def test_sigterm_leaves_no_process_or_file(serve, job_in_state):
    async with serve("sample_service:app") as server:
        await server.client.post("/detached")
        clients = [await begin_request(server, "GET", f"/{route}/{route}") for route in ("spin", "endless")]
        for name in ("detached", "spin", "endless"):
            await job_in_state(server, name, "running")
        while not any(path.is_file() and path.stat().st_size for path in server.scratch.rglob("*")):
            await asyncio.sleep(0.02)
        workers = psutil.Process(server.process.pid).children(recursive=True)
        assert len(workers) == 2

        server.process.send_signal(signal.SIGTERM)
        await asyncio.to_thread(server.process.wait, 20)
        for _, writer in clients:
            writer.transport.abort()
        assert "Application shutdown complete" in server.log.read_text()
        assert not [worker for worker in workers if worker.is_running()]
        assert not list(server.scratch.iterdir())


async def test_a_body_is_whole_behind_middleware_whenever_the_handler_returns():
    app = FastAPI()

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    @app.post("/{turns}")
    async def sizes(turns: int, request: Request, ctx: ContextDep):
        for _ in range(turns):
            await asyncio.sleep(0)
        return NDJSONResponse(ctx.from_generators([request.stream]).map(len))

    async def body():
        for _ in range(10):
            yield b"x" * 100

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    async with lifespan(app, executor="inline"), client:
        for turns in range(20):
            response = await client.post(f"/{turns}", content=body())
            assert sum(map(int, response.text.split())) == 1000, turns
