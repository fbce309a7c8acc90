"""The dashboard's routes. Pages are rendered here; a few lines of script fetch them again each second."""

import functools
import os
from base64 import b64encode
from hashlib import sha256
from time import gmtime, strftime, time
from typing import Any

import jinja2
import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from aiordd.fastapi import reports
from aiordd.fastapi.lifetime import context_of
from aiordd.fastapi.timeline import timeline
from aiordd.watching.drawing import MOST_STAGES, colour_of, stage_graph
from aiordd.watching.info import TASKS_KEPT, Failure, JobInfo
from aiordd.watching.plan_text import counted

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_MOST_RUNNING = 100


def dashboard() -> APIRouter:
    """A read-only page of jobs, workers and caches. It has no login: include it behind your own.

    >>> from fastapi import Depends, FastAPI
    >>> from aiordd.fastapi import dashboard, lifespan
    >>> def require_admin(): ...
    >>> app = FastAPI(lifespan=lifespan)
    >>> app.include_router(dashboard(), prefix="/jobs", dependencies=[Depends(require_admin)])
    """
    # All in one folder, so that relative links work under any prefix and behind any proxy.
    router = APIRouter(include_in_schema=False, dependencies=[Depends(_insist_on_the_process)])
    router.add_api_route("/", _overview_page)
    router.add_api_route("/index.json", _overview_json)
    for path in ("/{job_id:int}", "/{job_id:int}@{process}"):
        router.add_api_route(f"{path}.json", _job_json)
        router.add_api_route(path, _job_page)
    return router


async def _insist_on_the_process(request: Request) -> None:
    """A page asks for the process that it shows. Another one sends it off to try a new connection."""
    if request.headers.get("aiordd-process") not in (None, context_of(request)._monitor.process):
        raise HTTPException(204, headers={**_HEADERS, "connection": "close"})


async def _overview_page(request: Request) -> Response:
    return await _page(request, "overview.html", **await reports.overview(context_of(request), _MOST_RUNNING))


async def _overview_json(request: Request) -> Response:
    return _json(await reports.overview(context_of(request)))


async def _job_page(request: Request, job_id: int, stage: int | None = None) -> Response:
    context, wanted = context_of(request), request.path_params.get("process")
    if isinstance(job := _find(request, job_id), str):
        return await _page(request, "missing.html", 404, job_id=job_id, reason=job, wanted=wanted)
    report = await reports.details(context, job)
    first = _first_shown(job, stage)
    return await _page(
        request,
        "job.html",
        job=report,
        pages=range(1, len(report["stages"]) + 1, MOST_STAGES),
        shown=report["stages"][first : first + MOST_STAGES],
        graph=stage_graph(job.stages, of_job=True, first=first),
        timeline=timeline(report),
    )


def _first_shown(job: JobInfo, number: int | None) -> int:
    """The start of the page of stages that holds stage `number`, or else the one that failed or runs."""
    if number is None:
        states = [stage.state for stage in job.stages]
        number = next((states.index(state) + 1 for state in ("failed", "running") if state in states), 1)
    return max(min(number, len(job.stages)) - 1, 0) // MOST_STAGES * MOST_STAGES


async def _job_json(request: Request, job_id: int) -> Response:
    if isinstance(job := _find(request, job_id), str):
        raise HTTPException(404, f"job {job_id} {job}", _HEADERS)
    return _json(await reports.details(context_of(request), job))


def _find(request: Request, job_id: int) -> JobInfo | str:
    """The job, or else what has become of it."""
    monitor = context_of(request)._monitor
    if request.path_params.get("process") not in (None, monitor.process):
        return "is gone"
    missing = "is no longer kept" if 0 < job_id <= monitor.last_job_id else "does not exist"
    return next((job for job in monitor.jobs if job.id == job_id), missing)


def _json(report: reports.Report) -> Response:
    return Response(msgspec.json.encode(report), media_type="application/json", headers=_HEADERS)


async def _page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    templates, policy = _templates()
    context, pieces = context_of(request), []
    values.update(now=time(), process=context._monitor.process, pid=os.getpid())
    pacer = context._driver.env.pacer
    for piece in templates.get_template(template).generate(values):
        pieces.append(piece)
        if pacer.due:
            await pacer.pause()
    return HTMLResponse("".join(pieces), status, {**_HEADERS, "content-security-policy": policy})


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.3g} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _clock(seconds: float | None) -> str:
    """A feed's time is whatever its records say, so it may be no date at all."""
    if seconds is None:
        return "none yet"
    return strftime("%Y-%m-%d %H:%M:%S UTC", gmtime(seconds)) if 0 <= seconds < 2**37 else f"{seconds:g} s"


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
        clock=_clock,
        colour=colour_of,
        failure=lambda fields: str(Failure(*map(fields.get, Failure._fields))),
    )
    templates.globals.update(counted=counted, most_running=_MOST_RUNNING, tasks_kept=TASKS_KEPT)
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
    for kind, files in {"style": ["page.css"], "script": ["idiomorph/idiomorph.min.js", "live.js"]}.items():
        source = templates.globals[kind] = "\n".join(loader.get_source(templates, file)[0] for file in files)
        policy += f"; {kind}-src 'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
    return templates, policy
