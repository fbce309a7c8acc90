"""Limits on calls in flight and calls a second."""

import asyncio
from collections import Counter, deque
from time import monotonic

from aiordd.core.arguments import positive_number, whole_number

# Timers fire late by about this much, which must not lower the rate.
_TIMER_SLACK = 0.004


class Permits:
    """A first-come, first-served semaphore that shows its queue and belongs to no one loop."""

    def __init__(self, count: int) -> None:
        self._free = count
        self.waiters: deque[asyncio.Future[None]] = deque()
        # How many of the waiters each job has.
        self.waiting_jobs: Counter[object] = Counter()

    async def acquire(self, job: object = None) -> None:
        if self._free > 0:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self.waiters.append(turn)
        self.waiting_jobs[job] += 1
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            elif turn in self.waiters:
                self.waiters.remove(turn)
            raise
        finally:
            self.waiting_jobs[job] -= 1
            if not self.waiting_jobs[job]:
                del self.waiting_jobs[job]

    def overdraw(self) -> None:
        """Takes a permit without waiting, for a call that is already running."""
        self._free -= 1

    def release(self) -> None:
        while self.waiters and self._free >= 0:
            if not (turn := self.waiters.popleft()).done():
                turn.set_result(None)
                return
        self._free += 1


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
        self._permits = None if self.concurrency is None else Permits(self.concurrency)
        self._queue = Permits(1)
        self._next_call = 0.0

    async def _pace(self) -> None:
        """Waits until the rate allows one more call. Calls are spaced evenly, with no burst."""
        if self.rate is None:
            return
        await self._queue.acquire()
        try:
            if (delay := self._next_call - monotonic()) > 0:
                await asyncio.sleep(delay)
            now = monotonic()
            self._next_call = (
                self._next_call if now < self._next_call + _TIMER_SLACK else now
            ) + 1 / self.rate
        finally:
            self._queue.release()

    def __repr__(self) -> str:
        return f"Limit(concurrency={self.concurrency}, rate={self.rate})"
