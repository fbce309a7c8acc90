"""Progress bars for jobs that last. One timer serves them all, so a short job costs almost nothing."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import islice
from typing import Any

from aiordd.core.imports import if_imported
from aiordd.watching.info import JobInfo

_SHOW_AFTER = 1.0
_REFRESH_SECONDS = 0.2
_MOST_BARS = 4
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {unit} [{elapsed}{postfix}]"


def _in_notebook() -> bool:
    shell = getattr(if_imported("IPython"), "get_ipython", bool)()
    return hasattr(shell, "kernel")


def wants_bars(progress: bool | None) -> bool:
    if progress is None:
        watched = _in_notebook() or getattr(sys.stderr, "isatty", bool)()
        return watched and find_spec("tqdm") is not None
    if progress and find_spec("tqdm") is None:
        raise ImportError("progress=True needs the progress extra: pip install '/path/to/aiordd[progress]'")
    return progress


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # Left alone, tqdm starts a thread and makes a multiprocessing lock, which both outlast the Context.
    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    return bar_class


class Bars:
    def __init__(self, running: Mapping[int, JobInfo]) -> None:
        self._running = running
        self._bars: dict[JobInfo, Any] = {}
        self._timer: asyncio.TimerHandle | None = None
        # A notebook cannot move its cursor up.
        self._most = 1 if _in_notebook() else _MOST_BARS

    def wake(self) -> None:
        if self._timer is None:
            later = asyncio.get_running_loop().call_later
            self._timer = later(_REFRESH_SECONDS, self._refresh, context=contextvars.Context())

    def remove(self, job: JobInfo) -> None:
        if (bar := self._bars.pop(job, None)) is not None:
            with contextlib.suppress(OSError):  # A closed terminal must not fail the job.
                bar.close()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _refresh(self) -> None:
        self._timer = None
        for job in islice(self._running.values(), self._most):
            if job.seconds >= _SHOW_AFTER:
                self._draw(job)
        if self._running:
            self.wake()

    def _draw(self, job: JobInfo) -> None:
        unit = f"{job.finished:,}/{job.partitions:,} partitions"
        if (bar := self._bars.get(job)) is None:
            options = {"bar_format": _FORMAT, "leave": False, "dynamic_ncols": True}
            bar = self._bars[job] = _bar_class()(
                desc=job.title, total=1, initial=job.progress, unit=unit, **options
            )
            bar.start_t = job.started
        bar.n, bar.unit = job.progress, unit
        counts = dataclasses.asdict(job.metrics)
        shown = [(count, name) for name, count in counts.items() if count and not name.startswith("bytes")]
        labels = (f"{count:,.0f} {name.removeprefix('records_').replace('_', ' ')}" for count, name in shown)
        bar.set_postfix_str(", ".join(labels))
