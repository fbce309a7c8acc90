"""Measurements made inside an engine's process. Jobs call `timed` and `note`."""

import asyncio
import statistics
import time
from contextlib import contextmanager

_sections: list[tuple[float, float]] = []
_notes: dict[str, float] = {}


@contextmanager
def timed():
    """Time only this part of the job. With several such parts, the job's time is their median."""
    start = time.perf_counter()
    yield
    _sections.append((start, time.perf_counter()))


def note(figure, value):
    """Add a figure to the table of details. Its name says its unit."""
    _notes[figure] = value


async def measure(job, tick):
    """Await `job()`. Return its result, and its figures: time, the loop's lag, and notes."""
    _sections.clear()
    _notes.clear()
    wakings = []
    running = True

    async def probe_loop():
        while running:
            due = time.perf_counter() + tick
            await asyncio.sleep(tick)
            wakings.append((due, time.perf_counter()))

    prober = asyncio.create_task(probe_loop())
    await asyncio.sleep(0)
    started = time.perf_counter()
    try:
        result = await job()
        sections = _sections or [(started, time.perf_counter())]
    finally:
        running = False
        await prober

    figures = {"seconds": statistics.median(end - start for start, end in sections)}
    lags = sorted(
        (min(woke, end) - max(due, start)) * 1000
        for due, woke in wakings
        for start, end in sections
        if due < end and woke > start
    )
    if lags:
        figures |= {"lag p99 ms": lags[int(len(lags) * 0.99)], "longest stall ms": lags[-1]}
    return result, figures | _notes
