"""Limits on calls in flight and calls a second."""

import asyncio
from collections import Counter
from functools import cached_property
from time import monotonic
from typing import Any

from aiordd.core.arguments import positive_number, whole_number

# Timers fire late by about this much, which must not lower the rate.
_TIMER_SLACK = 0.004


def _semaphore(count: int) -> Any:
    """First come, first served, and bound to no one loop."""
    import anyio  # On first use, since a worker may import a module that makes a Limit.

    return anyio.Semaphore(count, fast_acquire=True)


class Limit:
    """Caps calls in flight and calls a second, over all the steps, jobs and requests that share it.

    >>> api = aiordd.Limit(concurrency=2, rate=1000)
    >>> async def double(n):
    ...     return 2 * n
    >>> await ctx.range(3).map(double, limit=api).collect()
    [0, 2, 4]
    """

    def __init__(self, concurrency: int | None = None, rate: float | None = None) -> None:
        if concurrency is None and rate is None:
            raise ValueError("a Limit needs concurrency=, rate= or both")
        self.concurrency = None if concurrency is None else whole_number("concurrency", concurrency)
        self.rate = None if rate is None else positive_number("rate", rate)
        # How many callers each job has in `_acquire`.
        self._waiting_jobs: Counter[object] = Counter()
        # Releases to pass over, one for each cancelled call whose thread runs on and will release in turn.
        self._owed = 0
        self._next_call = 0.0

    @cached_property
    def _permits(self) -> Any:
        return _semaphore(self.concurrency or 0)

    @cached_property
    def _queue(self) -> Any:
        return _semaphore(1)

    async def _acquire(self, job: object) -> None:
        self._waiting_jobs[job] += 1
        try:
            await self._permits.acquire()
        finally:
            self._waiting_jobs[job] -= 1
            if not self._waiting_jobs[job]:
                del self._waiting_jobs[job]

    def _release(self) -> None:
        if self._owed:
            self._owed -= 1
        else:
            self._permits.release()

    def _has_queue(self) -> bool:
        return bool(self._waiting_jobs and self._permits.statistics().tasks_waiting)

    async def _pace(self) -> None:
        """Waits until the rate allows one more call. Calls are spaced evenly, with no burst."""
        if self.rate is None:
            return
        async with self._queue:
            if (delay := self._next_call - monotonic()) > 0:
                await asyncio.sleep(delay)
            now = monotonic()
            self._next_call = (
                self._next_call if now < self._next_call + _TIMER_SLACK else now
            ) + 1 / self.rate

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.concurrency, self.rate)

    def __repr__(self) -> str:
        return f"Limit(concurrency={self.concurrency}, rate={self.rate})"
