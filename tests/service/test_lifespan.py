import subprocess
import sys
import warnings
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI, WebSocket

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
