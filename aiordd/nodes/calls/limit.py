"""Limits on calls in flight and calls a second, and the pauses that a supplier asks for."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, timedelta
from math import isnan
from operator import attrgetter
from time import monotonic, time
from types import MappingProxyType
from typing import Self

from aiordd.core.arguments import positive_number, whole_number

# Timers fire late by about this much, which must not lower the rate.
_TIMER_SLACK = 0.004
_SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 3600
_PAUSE_TICK = 0.25
_resumes = attrgetter("_resumes")


class RetryAfter(Exception):
    """Raise it in a step when a supplier says "slow down": the step's calls wait, and this one is retried.

    `seconds` is a number, a timedelta, or the text of a Retry-After header.

    >>> aiordd.RetryAfter("5").seconds
    5.0
    """

    def __init__(self, seconds: float | timedelta | str) -> None:
        self.seconds = max(_seconds_in(seconds), 0.0)
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"the supplier asks for a pause of {self.seconds:g} s"


def refusal_in(error: BaseException | None) -> RetryAfter | None:
    """The error, or the longest pause in it: a call that uses a TaskGroup raises a group."""
    if isinstance(error, BaseExceptionGroup):
        return max(filter(None, map(refusal_in, error.exceptions)), key=attrgetter("seconds"), default=None)
    return error if isinstance(error, RetryAfter) else None


def _seconds_in(wait: float | timedelta | str) -> float:
    if isinstance(wait, timedelta):
        return wait.total_seconds()
    with suppress(TypeError, ValueError):
        if not isnan(seconds := float(wait)):
            return seconds
    with suppress(ValueError):
        from email.utils import parsedate_to_datetime

        until = parsedate_to_datetime(str(wait))
        return until.replace(tzinfo=until.tzinfo or UTC).timestamp() - time()
    raise ValueError(f"RetryAfter needs seconds, a timedelta or an HTTP date, not {wait!r}")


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

    Outside a step, make a call inside `async with limit:`. A RetryAfter raised there pauses the limit too.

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
        # When its pause ends; 0 once that is known to have passed.
        self._resumes = 0.0
        # The timeouts of the steps' calls that wait for a block or a job under it, which a pause puts off.
        self._deadlines: Counter[asyncio.Timeout] = Counter()

    @property
    def paused_for(self) -> float:
        """The seconds left of a pause that a RetryAfter began, or 0."""
        if self._resumes and (left := self._resumes - monotonic()) > 0:
            return left
        self._resumes = 0.0
        return 0.0

    def _pause(self, seconds: float) -> float:
        """Returns by how much the pause has grown."""
        added = max(max(seconds, _SHORTEST_PAUSE) - self.paused_for, 0.0)
        self._resumes = (self._resumes or monotonic()) + added
        for deadline in self._deadlines:
            _put_off(deadline, added)
        return added

    def _add_deadlines(self, deadlines: Sequence[asyncio.Timeout]) -> None:
        for deadline in deadlines:
            if deadline not in self._deadlines:
                _put_off(deadline, self.paused_for)
            self._deadlines[deadline] += 1

    def _drop_deadlines(self, deadlines: Sequence[asyncio.Timeout]) -> None:
        for deadline in deadlines:
            self._deadlines[deadline] -= 1
            if not self._deadlines[deadline]:
                del self._deadlines[deadline]

    async def __aenter__(self) -> Self:
        self._add_deadlines(deadlines := current_deadlines.get())
        try:
            await self._enter()
        finally:
            self._drop_deadlines(deadlines)
        return self

    async def _enter(self) -> None:
        permits = self._permits_here()
        if permits is not None:
            await permits.acquire()
        try:
            if (loan := current_loans.get().get(self)) is not None and loan.has_turn:
                loan.has_turn = False
                await wait_out_pauses([self])
            else:
                await take_turn([self])
        except BaseException:
            if permits is not None:
                permits.release()
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (refusal := refusal_in(error)) and refusal.seconds <= LONGEST_PAUSE:
            self._pause(refusal.seconds)
        if (permits := self._permits_here()) is not None:
            permits.release()

    def _permits_here(self) -> Permits | None:
        """Inside a step's call, that call's own permit. To wait for a second could be to wait for ever."""
        return self._permits and current_loans.get().get(self, self._permits)

    async def _pace(self, rate: float) -> None:
        """Waits until the rate allows one more call. Calls are spaced evenly, with no burst."""
        await self._queue.acquire()
        try:
            if (delay := self._next_call - monotonic()) > 0:
                await asyncio.sleep(delay)
            now = monotonic()
            self._next_call = (self._next_call if now < self._next_call + _TIMER_SLACK else now) + 1 / rate
        finally:
            self._queue.release()

    def __repr__(self) -> str:
        return f"Limit(concurrency={self.concurrency}, rate={self.rate})"


class Loan(Permits):
    """The permit that a step has taken for a call, for the blocks and jobs inside that call to share.

    A task that the call has started may outlive it. Once the loan has ended, it stands for its lender.
    """

    def __init__(self, lender: Permits) -> None:
        super().__init__(1)
        while isinstance(lender, Loan) and lender._has_ended:
            lender = lender._lender
        self._lender: Permits = lender
        self._has_ended: bool = False
        # Whether the step has waited for a turn of the rate that no block has used.
        self.has_turn = False

    def end(self) -> None:
        for _ in range(1 - self._free):
            self._lender.overdraw()
        self._free, self._has_ended, self.has_turn = 0, True, False

    async def acquire(self, job: object = None) -> None:
        await (self._lender.acquire(job) if self._has_ended else super().acquire(job))

    def overdraw(self) -> None:
        if self._has_ended:
            self._lender.overdraw()
        else:
            super().overdraw()

    def release(self) -> None:
        super().release()
        if self._has_ended and self._free:
            self._free = 0
            self._lender.release()


current_loans: ContextVar[Mapping[Limit, Loan]] = ContextVar("aiordd_loans", default=MappingProxyType({}))
# Of the call that is running, and of those whose jobs it is in.
current_deadlines: ContextVar[tuple[asyncio.Timeout, ...]] = ContextVar("aiordd_deadlines", default=())


def _put_off(deadline: asyncio.Timeout, seconds: float) -> None:
    if seconds:
        with suppress(RuntimeError):  # Its call has ended.
            deadline.reschedule((deadline.when() or 0) + seconds)


async def wait_out_pauses(limits: Sequence[Limit], tick: Callable[[], object] = bool) -> None:
    while left := max(limit.paused_for for limit in limits):
        await asyncio.sleep(min(left, _PAUSE_TICK))
        tick()


async def take_turn(
    limits: Sequence[Limit], wait: Callable[[Sequence[Limit]], Awaitable[None]] = wait_out_pauses
) -> None:
    """Waits until all the limits allow a call. A turn that comes in a pause is lost, so no burst follows."""
    while True:
        if not _any_paused(limits):
            for limit in limits:
                if limit.rate is not None:
                    await limit._pace(limit.rate)
            if not _any_paused(limits):
                return
        await wait(limits)


def _any_paused(limits: Sequence[Limit]) -> bool:
    return any(map(_resumes, limits)) and any(limit.paused_for for limit in limits)
