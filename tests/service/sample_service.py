"""The app that the tests run under uvicorn."""

import asyncio
import datetime
import hashlib
import time
from operator import add
from pathlib import Path
from typing import Annotated

from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from aiordd.fastapi import ContextDep, NDJSONResponse, dashboard, lifespan


class Order(BaseModel):
    name: str
    cents: list[int]


def spin(_):
    while True:
        pass


def make_app():
    app = FastAPI(lifespan=lifespan(workers=2))
    app.include_router(dashboard(), prefix="/jobs")
    kept = []

    @app.get("/sum")
    async def total(ctx: ContextDep):
        return await ctx.range(100).sum()

    @app.api_route("/spin/{name}", methods=["GET", "POST"])
    async def spinning(ctx: ContextDep, name: str):
        return await ctx.range(2).map(lambda n: (n, n)).reduce_by_key(add).map(spin).set_name(name).count()

    @app.post("/spin-model/{name}")
    async def spinning_after_a_body(ctx: ContextDep, order: Order, name: str):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(ctx.parallelize(order.cents).map(spin).set_name(name).count())

    @app.api_route("/endless/{name}", methods=["GET", "POST"])
    async def endless(ctx: ContextDep, name: str):
        return NDJSONResponse(ctx.range(10**15).set_name(name))

    @app.get("/silent/{name}")
    async def silent(ctx: ContextDep, name: str):
        return NDJSONResponse(ctx.range(1).map(spin).set_name(name))

    @app.get("/own-stream/{name}")
    async def own_stream(ctx: ContextDep, name: str):
        async def lines():
            async for n in ctx.range(10**15).set_name(name):
                yield f"{n:1000}\n"
                await asyncio.sleep(0)

        return StreamingResponse(lines())

    @app.post("/digest")
    async def digest(ctx: ContextDep, request: Request):
        await ctx.range(4).map(lambda n: time.sleep(0.02)).count()
        return hashlib.sha256(await request.body()).hexdigest()

    @app.post("/sizes")
    async def sizes(ctx: ContextDep, request: Request):
        return NDJSONResponse(ctx.from_generators([request.stream]).map(len))

    @app.get("/rows")
    async def rows(ctx: ContextDep, count: int):
        day = datetime.date(2027, 1, 4)
        return NDJSONResponse(ctx.range(count).map(lambda n: [Order(name="é\n", cents=[n]), day]))

    @app.get("/fail")
    async def fail(ctx: ContextDep):
        return await ctx.parallelize(["card 4111"] * 4).map(int).set_name("parse cards").collect()

    @app.get("/fail-stream")
    async def fail_stream(ctx: ContextDep, at: int):
        return NDJSONResponse(ctx.range(4, num_slices=4).map(lambda n: 1 / (n - at)))

    @app.post("/later/{name}")
    async def later(ctx: ContextDep, name: str, background: BackgroundTasks):
        slow = ctx.range(2).map(lambda n: time.sleep(0.1))
        background.add_task(slow.map(str).set_name(name).count)
        kept.append(asyncio.create_task(slow.map(str).set_name(f"{name} task").count()))

    async def numbers(ctx: ContextDep):
        yield ctx.range(5)

    @app.get("/through-dependency")
    async def through_dependency(rdd: Annotated[object, Depends(numbers)]):
        return await rdd.sum()

    @app.post("/detached")
    async def detached(request: Request):
        rdd = request.app.state.aiordd.range(4).cache()
        kept.append(asyncio.create_task(rdd.map(spin).set_name("detached").count()))

    @app.post("/own-job")
    async def own_job(request: Request):
        """Starts one endless job, named as the dashboard names this process."""
        ctx = request.app.state.aiordd
        if not kept:
            waiting = ctx.range(1).map(lambda _: asyncio.Event().wait(), concurrency=1)
            kept.append(asyncio.create_task(waiting.set_name(ctx._monitor.process).count()))
        return ctx._monitor.process

    @app.post("/report")
    async def report(ctx: ContextDep, name: str, gate: str):
        """A cache, a shuffle with one hot key, and calls that wait until the file `gate` exists."""

        def parse(n):
            return (n % 600 if n % 5 < 2 else 0), n

        def score(pair):
            time.sleep(len(pair[1]) / 400_000)
            return pair[0], sum(pair[1])

        async def add_profile(row):
            while row[0] > 300 and not Path(gate).exists():
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.03)
            return row

        orders = ctx.range(600_000, num_slices=12).map(parse).set_name("orders").cache()
        kept.append(orders)
        scores = orders.group_by_key(12).map(score)
        return await scores.map(add_profile, concurrency=24, ordered=False).set_name(name).count()

    return app


app = make_app()

behind_middleware = make_app()


@behind_middleware.middleware("http")
async def pass_through(request, call_next):
    return await call_next(request)
