"""A service that adds up access logs by customer, asks another service who each one is, and streams the rows.

Each line of a log is like {"customer": 7, "status": 200, "bytes": 5120}. From this folder:

    LOGS='/var/log/shop/*.jsonl*' PROFILES_URL=http://127.0.0.1:9000 ADMIN_PASSWORD=... \\
        uvicorn log_service:app --timeout-graceful-shutdown 10
"""

import os
import secrets
from contextlib import asynccontextmanager
from typing import Annotated
from urllib.parse import quote

import httpx
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.security import HTTPBasic, HTTPBasicCredentials

import aiordd
import aiordd.fastapi
from aiordd.fastapi import ContextDep, NDJSONResponse

LOGS = os.environ["LOGS"]
PROFILES_URL = os.environ["PROFILES_URL"]
ADMIN_PASSWORD = os.environ["ADMIN_PASSWORD"]

# One budget for all requests together, as large as the client's pool.
PROFILE_CALLS = aiordd.Limit(concurrency=32)


@asynccontextmanager
async def lifespan(app):
    pool = httpx.Limits(max_connections=32, max_keepalive_connections=32)
    # The client first, so that it closes only after the jobs that use it have stopped.
    async with httpx.AsyncClient(base_url=PROFILES_URL, limits=pool) as client, aiordd.fastapi.lifespan(app):
        app.state.profiles = client
        yield


def require_admin(credentials: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]):
    if not secrets.compare_digest(credentials.password.encode(), ADMIN_PASSWORD.encode()):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})


app = FastAPI(lifespan=lifespan)
app.include_router(aiordd.fastapi.dashboard(), prefix="/jobs", dependencies=[Depends(require_admin)])


def usage_of(entry):
    return entry["customer"], (1, int(entry["status"] >= 500), entry["bytes"])


def add_usage(left, right):
    return left[0] + right[0], left[1] + right[1], left[2] + right[2]


def as_row(pair):
    customer, (requests, errors, sent) = pair
    return {"customer": customer, "requests": requests, "errors": errors, "bytes": sent}


def usage(ctx):
    """Plain functions, so all of this runs in the worker processes."""
    return ctx.json_lines(LOGS).map(usage_of).reduce_by_key(add_usage).map(as_row)


def with_names(rows, client):
    async def add_name(row):
        """Async, so it runs on the service's loop and can use the service's client."""
        response = await client.get(f"/customers/{quote(str(row['customer']), safe='')}")
        return {**row, "name": response.raise_for_status().json()["name"]}

    return rows.map(add_name, limit=PROFILE_CALLS, retries=2, retry_on=httpx.TransportError)


@app.get("/usage")
async def every_customer(ctx: ContextDep, request: Request):
    return NDJSONResponse(with_names(usage(ctx), request.app.state.profiles).set_name("usage"))


@app.get("/usage/top")
async def top_customers(ctx: ContextDep, request: Request, count: Annotated[int, Query(ge=1, le=1000)] = 10):
    heaviest = await usage(ctx).top(count, key=lambda row: row["bytes"])
    return await with_names(ctx.parallelize(heaviest), request.app.state.profiles).collect()
