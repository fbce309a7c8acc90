"""Work that outlives whoever starts it, and the bounded store of its outcomes."""

import asyncio
import contextvars
import gc
import inspect
import os
import sys
from collections import deque
from collections.abc import Awaitable, Generator
from contextlib import suppress
from itertools import islice
from math import isqrt
from time import time
from types import FrameType, FunctionType, ModuleType
from typing import Any, Generic, Literal, TypeVar

from aiordd.core.errors import CallSite, JobCancelledError, action_origin, log
from aiordd.core.lifetimes import abandon
from aiordd.driver.groups import JobGroup, active_groups
from aiordd.nodes.calls.limit import current_loans
from aiordd.watching.info import JobInfo, presentable
from aiordd.watching.monitor import submitted_jobs

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_KEPT_SECONDS = 3600
# At most this many references to a value are those of the code that sizes it.
_OWN_REFERENCES = 6
_MOST_KEPT = 10_000
_JOBS_KEPT = 20
# How long a poller has to fetch an error before it is logged.
_FETCH_SECONDS = 60
_NEARLY_DONE = 0.99


class Submission(Generic[T_co]):
    """Made by `ctx.submit`. Await it for the result; a waiter that is cancelled leaves it running.

    It has `id`, `name`, the times `started` and `ended`, and `state`: "running", "succeeded", "failed" or
    "cancelled". Treat `id` as a secret, since it gives the result.
    """

    def __init__(self, awaitable: Awaitable[T_co], name: str | None) -> None:
        call = getattr(awaitable, "__name__", "submit")
        self.id = os.urandom(16).hex()
        self.name = presentable(call if name is None else str(name))
        self.state: Literal["running", "succeeded", "failed", "cancelled"] = "running"
        self.started = time()
        self.ended: float | None = None
        self._origin = CallSite.of_caller(call)._replace(name=call)
        self._jobs: deque[JobInfo] = deque(maxlen=_JOBS_KEPT)
        self._progress = 0.0
        self._job_ids: list[int] = []
        self._has_ended = asyncio.Event()
        # The result, or the error.
        self._outcome: Any = None
        self._is_reported = False
        # The caller's variables, but not its groups, which may be cancelled when its request ends.
        context = contextvars.copy_context()
        context.run(active_groups.set, (JobGroup(self.name),))
        context.run(submitted_jobs.set, self._jobs)
        context.run(current_loans.set, {})
        context.run(action_origin.set, self._origin)
        self._task: asyncio.Future[T_co] = context.run(asyncio.ensure_future, awaitable)

    @property
    def progress(self) -> float:
        """From 0 to 1: that of its running jobs, or else of its latest. It is 1 once it has succeeded."""
        if jobs := list(self._jobs):
            current = [job for job in jobs if job.state == "running"] or jobs[-1:]
            self._progress = min(sum(job.progress for job in current) / len(current), _NEARLY_DONE)
        return 1.0 if self.state == "succeeded" else self._progress

    @property
    def job_ids(self) -> list[int]:
        """The ids of its last 20 jobs."""
        return self._job_ids or [job.id for job in self._jobs]

    def cancel(self) -> None:
        """Stops it, unless it has ended. Awaiting it then raises JobCancelledError."""
        if self.state == "running":
            abandon(self._task)

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._fetch().__await__()

    async def _fetch(self) -> Any:
        await self._has_ended.wait()
        if self.state == "cancelled":
            raise JobCancelledError(f"the submission {self.name!r} was cancelled")
        self._is_reported = True
        if self.state == "failed":
            raise self._outcome.with_traceback(self._traceback)
        return self._outcome

    def _end(self) -> None:
        """Keeps only the outcome: not the task, its variables or its jobs."""
        if self._task.cancelled():
            self.state = "cancelled"
        elif (error := self._task.exception()) is None:
            self.state, self._outcome = "succeeded", self._task.result()
        else:
            _drop_frames(error)
            self.state, self._outcome, self._traceback = "failed", error, error.__traceback__
        self.ended, self._progress, self._job_ids = time(), self.progress, self.job_ids
        self._jobs.clear()
        del self._task
        self._has_ended.set()

    def _report(self) -> None:
        if self.state == "failed" and not self._is_reported:
            self._is_reported = True
            message = "the submission %r (%s) failed, and its error has not been fetched"
            log.error(message, self.name, self._origin, exc_info=self._outcome)

    def __repr__(self) -> str:
        return f"<Submission {self.name!r}, {self.state}>"


class Submissions:
    """A context's submissions. It owns their tasks, and keeps those that have ended within its bounds."""

    def __init__(self, most_bytes: int) -> None:
        self.by_id: dict[str, Submission[Any]] = {}
        self._most_bytes, self._bytes = most_bytes, 0
        # In order of ending, each with its size and timers.
        self._ended: dict[Submission[Any], tuple[int, list[asyncio.TimerHandle]]] = {}

    def start(self, awaitable: Awaitable[T], name: str | None) -> Submission[T]:
        if not inspect.isawaitable(awaitable):
            raise TypeError(
                f"submit takes something to await, such as rdd.count(), not {type(awaitable).__name__}"
            )
        submission = Submission(awaitable, name)
        self.by_id[submission.id] = submission
        # The timers keep their context alive, and a new traceback its callers' arguments. So a turn later.
        soon, empty = asyncio.get_running_loop().call_soon, contextvars.Context()
        submission._task.add_done_callback(lambda _: soon(self._keep, submission), context=empty)
        return submission

    def _keep(self, submission: Submission[Any]) -> None:
        submission._end()
        later, size = asyncio.get_running_loop().call_later, 0
        with suppress(Exception):  # Sizing calls the outcome's own methods.
            size = int(_size_of(submission._outcome, set()))
        timers = [later(_KEPT_SECONDS, self._drop, submission)]
        if submission.state == "failed":
            timers.append(later(_FETCH_SECONDS, submission._report))
        self._ended[submission] = size, timers
        self._bytes += size
        while len(self._ended) > (1 if self._bytes > self._most_bytes else _MOST_KEPT):
            self._drop(next(iter(self._ended)))

    def _drop(self, submission: Submission[Any]) -> None:
        size, timers = self._ended.pop(submission)
        self._bytes -= size
        for timer in timers:
            timer.cancel()
        del self.by_id[submission.id]
        submission._report()

    async def close(self) -> None:
        while running := [each for each in self.by_id.values() if each.state == "running"]:
            for submission in running:
                if not submission._task.done():
                    log.warning("the submission %r is cancelled, since its Context closes", submission.name)
                submission.cancel()
            for submission in running:
                await submission._has_ended.wait()
        for submission in list(self._ended):
            self._drop(submission)


def _drop_frames(error: BaseException | None) -> None:
    """Leaves tracebacks that only show lines. Real frames would keep RDDs, and so their files."""
    from tblib import Traceback

    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            if error.__traceback__ is not None:
                error.with_traceback(Traceback(error.__traceback__).as_traceback())
            pending += [error.__cause__, error.__context__]
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _size_of(value: Any, seen: set[int], looks: int = 1024, copies: float = 1) -> float:
    """About the memory that `value` holds, from a sample of about `looks` of its parts.

    It stands for `copies` references to values like it. Those that share one value count it once.
    """
    if isinstance(value, type | ModuleType | FunctionType | FrameType) or id(value) in seen:
        return 0
    seen.add(id(value))
    copies = max(copies / max(sys.getrefcount(value) - _OWN_REFERENCES, 1), 1)
    own = sys.getsizeof(value) * copies
    if type(value).__name__ == "ndarray":  # A view does not show the collector what it holds.
        return own + _size_of(value.base, seen, looks, copies)
    parts = value if isinstance(value, list | tuple | set | frozenset | dict) else gc.get_referents(value)
    if not (count := min(len(parts), 2 * isqrt(looks))):
        return own
    items = parts.items() if isinstance(parts, dict) else zip(parts)
    step = len(parts) // count
    sample = islice(
        zip(parts[::step]) if isinstance(parts, list | tuple) else islice(items, 0, None, step), count
    )
    # The first is often unlike the rest, so only they stand for those that were not looked at.
    weights = [copies, *[copies * (len(parts) - 1) / max(count - 1, 1)] * (count - 1)]
    weighted = zip(sample, weights, strict=True)
    return own + sum(_size_of(part, seen, looks // (count + 1), n) for item, n in weighted for part in item)
