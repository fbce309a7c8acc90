"""Lays a job's tasks out against time: a band for each worker, with a lane for each task that overlaps."""

import heapq
from collections import defaultdict

from aiordd.fastapi.reports import Report


def timeline(job: Report) -> Report:
    """The bands, and ticks in seconds from the job's start."""
    tasks = job["tasks"]
    start = min((task["started"] for task in tasks), default=job["started"])
    span = max((task["started"] + task["seconds"] - start for task in tasks), default=0) or 1
    by_worker: defaultdict[str, list[Report]] = defaultdict(list)
    for task in tasks:
        by_worker[task["worker"]].append(task)
    bands = [_band(worker, by_worker[worker], start, span) for worker in sorted(by_worker)]
    return {"bands": bands, "ticks": [start - job["started"] + span * quarter / 4 for quarter in range(5)]}


def _band(worker: str, tasks: list[Report], start: float, span: float) -> Report:
    """Each bar is a task, its lane, and its left edge and width in percent of the time shown."""
    busy_until: list[tuple[float, int]] = []
    bars = []
    for task in tasks:
        is_free = busy_until and busy_until[0][0] <= task["started"]
        lane = heapq.heappop(busy_until)[1] if is_free else len(busy_until)
        heapq.heappush(busy_until, (task["started"] + task["seconds"], lane))
        bars.append((task, lane, 100 * (task["started"] - start) / span, 100 * task["seconds"] / span))
    return {"worker": worker, "lanes": len(busy_until), "bars": bars}
