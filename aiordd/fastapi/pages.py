"""The dashboard's routes. Pages are rendered here; a few lines of script fetch them again each second."""

import functools
from base64 import b64encode
from hashlib import sha256
from time import time
from typing import Any

import jinja2
import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from aiordd.fastapi import reports
from aiordd.fastapi.lifetime import context_of
from aiordd.fastapi.timeline import timeline
from aiordd.watching.drawing import colour_of, stage_graph
from aiordd.watching.info import Failure, JobInfo

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def dashboard() -> APIRouter:
    """A read-only page of jobs, workers and caches. It has no login: include it behind your own.

    >>> from fastapi import Depends, FastAPI
    >>> from aiordd.fastapi import dashboard, lifespan
    >>> def require_admin(): ...
    >>> app = FastAPI(lifespan=lifespan)
    >>> app.include_router(dashboard(), prefix="/jobs", dependencies=[Depends(require_admin)])
    """
    # All in one folder, so that relative links work under any prefix and behind any proxy.
    router = APIRouter(include_in_schema=False)
    router.add_api_route("/", _overview_page)
    router.add_api_route("/index.json", _overview_json)
    router.add_api_route("/{job_id:int}", _job_page)
    router.add_api_route("/{job_id:int}.json", _job_json)
    return router


async def _overview_page(request: Request) -> Response:
    return await _page(request, "overview.html", **await reports.overview(context_of(request)))


async def _overview_json(request: Request) -> Response:
    return _json(await reports.overview(context_of(request)))


async def _job_page(request: Request, job_id: int) -> Response:
    job = _find(request, job_id)
    report = await reports.details(context_of(request), job)
    graph = stage_graph(job.stages, of_job=True)
    return await _page(request, "job.html", job=report, graph=graph, timeline=timeline(report))


async def _job_json(request: Request, job_id: int) -> Response:
    return _json(await reports.details(context_of(request), _find(request, job_id)))


def _find(request: Request, job_id: int) -> JobInfo:
    for job in context_of(request).jobs:
        if job.id == job_id:
            return job
    raise HTTPException(404, f"job {job_id} is not among the recent jobs of this process")


def _json(report: reports.Report) -> Response:
    return Response(msgspec.json.encode(report), media_type="application/json", headers=_HEADERS)


async def _page(request: Request, template: str, **values: Any) -> Response:
    templates, policy = _templates()
    pacer, pieces = context_of(request)._driver.env.pacer, []
    for piece in templates.get_template(template).generate(values, now=time()):
        pieces.append(piece)
        if pacer.due:
            await pacer.pause()
    return HTMLResponse("".join(pieces), headers={**_HEADERS, "content-security-policy": policy})


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@functools.cache
def _templates() -> tuple[jinja2.Environment, str]:
    """With a content security policy that allows the page's own style and script, and nothing else."""
    loader = jinja2.PackageLoader("aiordd.fastapi")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, auto_reload=False, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(
        duration=_duration,
        number="{:,}".format,
        colour=colour_of,
        failure=lambda fields: str(Failure(**fields)),
    )
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
    for kind, file in {"style": "page.css", "script": "live.js"}.items():
        source = templates.globals[kind] = loader.get_source(templates, file)[0]
        policy += f"; {kind}-src 'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
    return templates, policy
