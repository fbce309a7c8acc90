"""The dashboard's data, as plain dicts. The pages and the JSON are made from the same ones."""

from collections.abc import Iterable
from dataclasses import asdict
from operator import attrgetter
from statistics import median
from time import time
from typing import Any

from aiordd.context import Context
from aiordd.driver.submissions import Submission
from aiordd.watching.info import Failure, JobInfo, StageInfo, StepInfo, TaskInfo, line_of, presentable

Report = dict[str, Any]

_RUNNING_SUBMISSIONS, _ENDED_SUBMISSIONS = 50, 10
_FEED_FACTS = ("size", "every", "records", "late", "windows", "waiting", "watermark")
# A stage is skewed if its slowest task takes this long, and this many times as long as the others.
_SKEW_SECONDS, _SKEW_RATIO = 0.25, 3
# A worker's first task may spend this long on imports, so it is compared with the other workers' first.
_WARM_UP_SECONDS = 1


async def overview(context: Context, most_running: int | None = None) -> Report:
    """Of the running jobs, it lists the oldest `most_running`, and counts all."""
    monitor, pause, known = context._monitor, context._driver.env.pacer.pause, context.jobs
    running = [job for job in known if job.state == "running"]
    left_out = set(running[most_running:] if most_running else ())
    jobs, calls, paused = [], 0, 0
    for job in reversed(known):
        if job not in left_out:
            jobs.append(_job(job))
        if job.state == "running":
            metrics = job.metrics
            calls, paused = calls + metrics.calls_in_flight, paused + metrics.calls_paused
        await pause()
    return {
        "process": monitor.process,
        "running": {"jobs": len(running), "calls_in_flight": calls, "calls_paused": paused},
        "jobs": jobs,
        "submissions": await _submissions(context),
        "workers": [asdict(worker) for worker in (*monitor.workers.values(), *monitor.departed)],
        "cache": _cache(context),
    }


async def details(context: Context, job: JobInfo) -> Report:
    report, pause = _job(job), context._driver.env.pacer.pause
    stages, tasks = list(job.stages), job.tasks
    by_stage: dict[int, list[TaskInfo]] = {stage.id: [] for stage in stages}
    report.update(process=context._monitor.process, stages=[], tasks=[])
    for task in tasks:
        report["tasks"].append(_task(task))
        by_stage[task.stage_id].append(task)
        await pause()
    for number, stage in enumerate(stages, 1):
        report["stages"].append({"number": number, **_stage(job, stage, by_stage[stage.id])})
        await pause()
    return report


def _work(work: JobInfo | StageInfo | TaskInfo, names: Iterable[str]) -> Report:
    fields = {
        name: getattr(work, name) for name in (*names, "state", "progress", "started", "ended", "seconds")
    }
    return {**fields, "metrics": asdict(work.metrics)}


def _job(job: JobInfo) -> Report:
    return {
        **_work(job, ["id", "name", "group", "groups", "window_of", "finished", "partitions"]),
        "action": job.origin.name,
        "line": line_of(job.origin),
        "failure": job.failure and _failure(job, job.failure),
        "feed": job.feed and {name: getattr(job.feed, name) for name in _FEED_FACTS},
    }


def _failure(job: JobInfo, failure: Failure) -> Report:
    numbers = (number for number, stage in enumerate(job.stages, 1) if stage.id == failure.stage_id)
    return {**failure._asdict(), "stage": next(numbers, None)}


def _stage(job: JobInfo, stage: StageInfo, tasks: list[TaskInfo]) -> Report:
    slowest = max(tasks, key=attrgetter("seconds"), default=None)  # It may still be running.
    waits_for_reader = job._streamed and stage.kind == "result"
    return {
        **_work(stage, ["id", "kind", "parents", "finished", "partitions"]),
        "steps": list(map(_step, stage.steps)),
        "median_task_seconds": median(stage._times) if stage._times else None,
        "slowest_task_seconds": slowest and slowest.seconds,
        "slowest_partition": slowest and slowest.partition,
        "skew": _skew(stage, slowest, tasks)
        if slowest and not (waits_for_reader or slowest.state == "lost")
        else None,
    }


def _step(step: StepInfo) -> Report:
    marks = {name: getattr(step, name) for name in ("on", "fused", "on_columns")}
    note = step.note and presentable(step.note)
    return {"call": str(step), "line": line_of(step.origin), **marks, "note": note}


def _skew(stage: StageInfo, slowest: TaskInfo, tasks: list[TaskInfo]) -> float | None:
    """How many times as long as the others `slowest` takes, if that is worth a mark."""
    seconds = [each for each in stage._times if each != slowest.seconds]
    firsts = {task.worker: task for task in reversed(tasks) if task.state == "succeeded"}
    if slowest.seconds < _WARM_UP_SECONDS and firsts.get(slowest.worker, slowest) is slowest:
        seconds = [task.seconds for task in firsts.values() if task is not slowest]
    ratio = slowest.seconds / median(seconds) if seconds and slowest.seconds > _SKEW_SECONDS else 0
    return ratio if ratio > _SKEW_RATIO else None


def _task(task: TaskInfo) -> Report:
    failure = task.failure and task.failure._asdict()
    return {**_work(task, ["stage_id", "partition", "attempt", "worker"]), "failure": failure}


async def _submissions(context: Context) -> Report:
    """The oldest that run, and the newest of the rest. Never an id, which would give away the result."""
    running: list[Submission[Any]] = []
    ended: list[Submission[Any]] = []
    async for some in context._driver.env.pacer.portions(context.submissions):
        for submission in some:
            (running if submission.ended is None else ended).append(submission)
    shown = [*running[:_RUNNING_SUBMISSIONS], *ended[: -_ENDED_SUBMISSIONS - 1 : -1]]
    return {"running": len(running), "ended": len(ended), "shown": list(map(_submission, shown))}


def _submission(submission: Submission[Any]) -> Report:
    failed = submission.state == "failed"
    return {
        **{name: getattr(submission, name) for name in ("name", "state", "progress", "started", "job_ids")},
        "seconds": (submission.ended or time()) - submission.started,
        "error": presentable(type(submission._outcome).__name__) if failed else None,
    }


def _cache(context: Context) -> Report:
    stages = context._driver.env.stages
    rdds: list[Report] = []
    for stage_id, node_state in stages.caches.items():
        stage = stages.by_id[stage_id]
        if stage.finished:
            rdds.append(
                {
                    "name": presentable(node_state.name or node_state.origin.name),
                    "line": line_of(node_state.origin),
                    "level": node_state.level,
                    "finished": stage.finished,
                    "partitions": stage.size,
                    "progress": stage.finished / stage.size,
                    "bytes": sum(task.output.size for task in stage.tasks.values() if task.output),
                }
            )
    used = sum(rdd["bytes"] for rdd in rdds if rdd["level"] == "memory")
    return {"memory_bytes": used, "memory_limit_bytes": stages.cache_bytes, "rdds": rdds}
