"""The dashboard's data, as plain dicts. The pages and the JSON are made from the same ones."""

from collections.abc import Iterable
from dataclasses import asdict
from statistics import median
from typing import Any

from aiordd.context import Context
from aiordd.watching.info import JobInfo, StageInfo, TaskInfo, line_of, presentable

Report = dict[str, Any]


async def overview(context: Context) -> Report:
    monitor, jobs = context._monitor, []
    for job in reversed(context.jobs):
        jobs.append(_job(job))
        await context._driver.env.pacer.pause()
    return {
        "jobs": jobs,
        "workers": [asdict(worker) for worker in (*monitor.workers.values(), *monitor.departed)],
        "cache": _cache(context),
    }


async def details(context: Context, job: JobInfo) -> Report:
    report, pause = _job(job), context._driver.env.pacer.pause
    stages, tasks = list(job.stages), job.tasks
    durations: dict[int, list[float]] = {stage.id: [] for stage in stages}
    report.update(stages=[], tasks=[])
    for task in tasks:
        report["tasks"].append(_task(task))
        durations[task.stage_id].append(task.seconds)
        await pause()
    for number, stage in enumerate(stages, 1):
        report["stages"].append({"number": number, **_stage(stage, durations[stage.id])})
        await pause()
    return report


def _work(work: JobInfo | StageInfo | TaskInfo, names: Iterable[str]) -> Report:
    fields = {name: getattr(work, name) for name in (*names, "state", "started", "seconds")}
    return {**fields, "metrics": asdict(work.metrics)}


def _job(job: JobInfo) -> Report:
    finished, partitions = job.progress
    return {
        **_work(job, ["id", "name", "group"]),
        "action": job.origin.name,
        "line": line_of(job.origin),
        "finished": finished,
        "partitions": partitions,
        "failure": job.failure and job.failure._asdict(),
    }


def _stage(stage: StageInfo, durations: list[float]) -> Report:
    return {
        **_work(stage, ["id", "kind", "parents", "finished", "partitions"]),
        "steps": [
            {"call": str(step), "line": line_of(step.origin), "on": step.on, "fused": step.fused}
            for step in stage.steps
        ],
        "median_task_seconds": median(durations) if durations else None,
        "slowest_task_seconds": max(durations, default=None),
    }


def _task(task: TaskInfo) -> Report:
    failure = task.failure and task.failure._asdict()
    return {**_work(task, ["stage_id", "partition", "attempt", "worker"]), "failure": failure}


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
                    "bytes": sum(task.output.size for task in stage.tasks.values() if task.output),
                }
            )
    used = sum(rdd["bytes"] for rdd in rdds if rdd["level"] == "memory")
    return {"memory_bytes": used, "memory_limit_bytes": stages.cache_bytes, "rdds": rdds}
