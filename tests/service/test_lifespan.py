import asyncio
import contextlib
import inspect
import subprocess
import sys
import warnings
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, WebSocket
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse

import aiordd
from aiordd.fastapi import ContextDep, NDJSONResponse, lifespan

# Newer Starlettes prefer another HTTP client here, and say so on import.
with warnings.catch_warnings(action="ignore"):
    from fastapi.testclient import TestClient


@asynccontextmanager
async def own_lifespan(app):
    async with lifespan(app, executor="inline"):
        yield {"greeting": "hello"}


def with_routes(app):
    @app.get("/")
    async def total(ctx: ContextDep):
        return await ctx.range(5).sum()

    @app.websocket("/socket")
    async def socket(ctx: ContextDep, websocket: WebSocket):
        await websocket.accept()
        await websocket.send_json(await ctx.range(await websocket.receive_json()).sum())

    return app


@pytest.mark.parametrize("form", [lifespan, lifespan(workers=1, executor="inline"), own_lifespan])
def test_each_form_of_lifespan_gives_a_context_and_closes_it(form):
    app = with_routes(FastAPI(lifespan=form))
    with TestClient(app) as client:
        assert client.get("/").json() == 10
        context = app.state.aiordd
    with pytest.raises(aiordd.ContextError, match="closed"):
        context.range(1).count().send(None)


def test_mounted_apps_and_websockets_share_the_context():
    app = FastAPI(lifespan=lifespan(executor="inline"))
    app.mount("/inner", with_routes(FastAPI()))
    with TestClient(app) as client, client.websocket_connect("/inner/socket") as socket:
        assert client.get("/inner/").json() == 10
        socket.send_json(4)
        assert socket.receive_json() == 6


def test_a_missing_lifespan_is_named():
    with pytest.raises(aiordd.ContextError, match=r"lifespan=aiordd\.fastapi\.lifespan"):
        TestClient(with_routes(FastAPI())).get("/")


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="keyword options"):
        lifespan(2)
    with pytest.raises(TypeError, match="takes an RDD"):
        NDJSONResponse([1, 2])


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['fastapi'] = None; import aiordd.fastapi"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError" in failure
    assert "aiordd[fastapi]" in failure


@pytest.mark.parametrize("asgi", ["2.3", "2.4"])
async def test_a_response_of_ones_own_stops_its_job_without_the_garbage_collector(asgi, caplog):
    app, closed, sent = FastAPI(), asyncio.Event(), asyncio.Event()

    async def cursor():
        try:
            while True:
                yield "row"
        finally:
            closed.set()

    @app.get("/")
    async def download(ctx: ContextDep):
        async def lines():
            async for row in ctx.from_generators([cursor]):
                yield row

        kept.append(generator := lines())  # As a reference cycle would keep it.
        return StreamingResponse(generator)

    async def receive():
        await sent.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if message["type"] == "http.response.body":
            sent.set()
            if asgi == "2.4":
                raise OSError("the client left")
            await asyncio.Event().wait()

    kept = []
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    async with lifespan(app, workers=1):
        with contextlib.suppress(ClientDisconnect, OSError):
            await app({**scope, "asgi": {"spec_version": asgi}}, receive, send)
        assert closed.is_set()
        assert app.state.aiordd.jobs[-1].state == "cancelled"
    await kept.pop().aclose()
    assert not caplog.messages


def test_the_lifespan_takes_the_contexts_options_and_no_others():
    with pytest.raises(TypeError, match="wrkers= is not an option") as refusal:
        lifespan(wrkers=2)
    assert str(refusal.value).endswith(", ".join(inspect.signature(aiordd.Context).parameters))
