"""One call of a step's function, through a chain of wrappers. From the outside in:

memo -> retries -> a generator's first items -> rate and pauses -> timeout -> the function

A step with nothing to keep, retry or skip leaves out the first three, until a call raises RetryAfter.
"""

import asyncio
import inspect
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from aiordd.compiler.fused_loop import NOTHING, refuse_awaitable
from aiordd.core.batches.columns import items_of
from aiordd.core.batches.lazy_groups import read_now
from aiordd.core.batches.refill import RefillGuard
from aiordd.core.lifetimes import close_quietly
from aiordd.core.task import Metrics, TaskContext
from aiordd.nodes.calls.limit import (
    LONGEST_PAUSE,
    Limit,
    Loan,
    Permits,
    RetryAfter,
    current_deadlines,
    current_loans,
    refusal_in,
    take_turn,
    wait_out_pauses,
)
from aiordd.nodes.calls.memo.errors import MemoError
from aiordd.nodes.calls.step_options import CallPlan
from aiordd.nodes.calls.threads import Threads, without_stop

Call: TypeAlias = Callable[[Any], Awaitable[Any]]

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 10.0
_MOST_PAUSES = 100
# How many of a generator's items wait for its end: if it may be retried or skipped, and for a memo.
_HELD_BACK, _MOST_IN_MEMO = 1024, 1_000_000


class MixUpError(TypeError):
    """A step's function and options do not fit together."""


def ends_the_job(error: Exception) -> bool:
    """Whether it is no fault of one record, so that no retry or skip may hide it."""
    is_ban = (refusal := refusal_in(error)) is not None and refusal.seconds > LONGEST_PAUSE
    return is_ban or isinstance(error, MixUpError | MemoError)


class Generated(NamedTuple):
    """The first items of a generator, and the rest if it has not ended."""

    first: list[Any]
    rest: AsyncGenerator[Any, None] | None


@dataclass
class GeneratorCounts:
    """Of one step, for a feed to tell whether its generators are getting their turns."""

    any_seen: bool
    ended: int = 0


class HeldPermits:
    """What one partition holds: for each call, a permit from each of `sources`."""

    def __init__(self, sources: Sequence[Permits], job: object, metrics: Metrics) -> None:
        self.sources = sources
        self._job, self._metrics = job, metrics
        self._held = 0

    async def acquire(self) -> None:
        for taken, permits in enumerate(self.sources):
            try:
                await permits.acquire(self._job)
            except asyncio.CancelledError:
                for earlier in self.sources[:taken]:
                    earlier.release()
                raise
        self._held += 1
        self._metrics.calls_in_flight += 1

    def release(self) -> None:
        if self._held:  # A call may be cancelled while it waits to take its permit again.
            self._held -= 1
            self._metrics.calls_in_flight -= 1
            for permits in self.sources:
                permits.release()

    def release_all(self) -> None:
        while self._held:
            self.release()


class Caller:
    """Makes single calls for a `CallPool`. It starts no task, and takes `permits` itself only for a memo."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        kind: str,
        plan: CallPlan,
        task: TaskContext,
        threads: Threads | None,
        generators: GeneratorCounts,
    ) -> None:
        self._function, self._kind, self._plan = function, kind, plan
        self._task, self._threads = task, threads
        self.guard = RefillGuard()
        self._generators = generators
        # How many generators have items that wait for their end.
        self.holding_back = 0
        # The step's own, and any that it shares. In a worker, each task has its own.
        self._limits = plan.limits or [Limit(plan.concurrency)]
        self.own_limit, self.shared_limit = self._limits[0], self._limits[-1]
        self._has_rate = any(limit.rate for limit in self._limits)
        sources = [permits for limit in self._limits if (permits := limit._permits_here())]
        if isinstance(sources[-1], Loan) and (self.shared_limit.concurrency or 0) <= plan.concurrency:
            # The loan bounds the step enough, and jobs that wait for that permit may hold the step's own.
            del sources[:-1]
        self.permits = HeldPermits(sources, task.stalls, task.metrics)
        # If this job runs inside another step's call, a pause must not time that call out.
        self._outer_deadlines = current_deadlines.get()
        self.shared_limit._add_deadlines(self._outer_deadlines)
        # Set when the partition has failed, for a memo's calls that have yet to begin.
        self.has_failed = False

        call: Call = function if inspect.iscoroutinefunction(function) else self._invoke
        if plan.timeout is not None:
            call = partial(self._timed, call)
        paced = partial(self._paced, call)
        # One attempt, with as few wrappers as will do while no limit is paused.
        self.attempt = paced if self._has_rate else call
        self.is_simple = not (plan.retries or plan.memo or kind == "map_batches") and plan.policy.raises
        call = partial(self._held_back, paced) if kind in ("flat_map", "map_batches") else paced
        self.call = self.retried = partial(self._retried, call)
        if plan.memo is not None:
            self._memo = plan.memo._open(kind, task)
            self.call = partial(self._memoized, self.call)

    def close(self) -> None:
        """The wrappers lead back here, and that cycle would keep the function."""
        self.shared_limit._drop_deadlines(self._outer_deadlines)
        del self.attempt, self.call, self.retried

    def lend_permit(self) -> Loan | None:
        """Lets the calls of this asyncio task use the shared limit themselves."""
        if self.shared_limit is self.own_limit:
            return None
        loan = Loan(self.shared_limit._permits_here() or Permits(0))
        current_loans.set({**current_loans.get(), self.shared_limit: loan})
        return loan

    async def _memoized(self, call: Call, argument: Any) -> Any:
        with self._memo.entry(argument) as entry:
            while not await entry.find():
                # Taken before the key, since those who would wait for the key may hold every permit.
                # Held until the result is stored, so that a crash loses no more than the calls in flight.
                await self.permits.acquire()
                loan = self.lend_permit()
                try:
                    if self.has_failed:
                        raise asyncio.CancelledError
                    if entry.needs_a_call:
                        await entry.store(self._what_is_used(call, argument))
                        return entry.result()
                finally:
                    if loan is not None:
                        loan.end()
                    self.permits.release()
            self._task.metrics.memo_hits += 1
            return entry.result()

    async def _what_is_used(self, call: Call, argument: Any) -> Any:
        result = await call(argument)
        if self._kind == "flat_map":
            return result.first if type(result) is Generated else result
        refuse_stream(result)
        return None if self._kind == "foreach" else bool(result) if self._kind == "filter" else result

    async def _retried(self, call: Call, argument: Any, pauses: int = 0) -> Any:
        failures = 0
        while True:
            try:
                return await call(argument)
            except Exception as error:
                if refusal := refusal_in(error):
                    self.pause(refusal)
                    if (pauses := pauses + 1) > _MOST_PAUSES:
                        error.add_note(f"aiordd: one record is retried at most {_MOST_PAUSES} times for this")
                        raise
                    continue
                failures += 1
                if failures > self._plan.retries or ends_the_job(error) or not self._plan.is_retryable(error):
                    raise
                self._task.metrics.retries += 1
                longest = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF)
                await asyncio.sleep(random.SystemRandom().uniform(longest / 2, longest))

    def pause(self, refusal: RetryAfter) -> None:
        if ends_the_job(refusal):
            refusal.add_note(f"aiordd: a step waits at most {LONGEST_PAUSE} s; run the job again later")
            raise refusal
        self._task.metrics.seconds_paused += max([limit._pause(refusal.seconds) for limit in self._limits])

    async def _held_back(self, call: Call, argument: Any) -> Any:
        """Reads a generator for as long as the attempt may yet be taken back."""
        plan, result = self._plan, await call(argument)
        if self._kind == "map_batches":
            result = items_of(result)
        if type(result) in (list, tuple):
            return result
        guard, most = self.guard, _HELD_BACK if plan.retries or not plan.policy.raises else 1
        if plan.memo is not None:
            guard, most = RefillGuard(), _MOST_IN_MEMO + 1
        first, items = [], self.items(result)
        try:
            async for item in items:
                first.append(guard.note(item))
                self.holding_back += len(first) == 1
                if len(first) == most:
                    if plan.memo is None:
                        return Generated(first, items)
                    raise MixUpError(f"a memo keeps at most {_MOST_IN_MEMO:,} items of one call; drop memo=")
                await self._task.pause()
        except BaseException:
            await items.aclose()
            raise
        finally:
            self.holding_back -= bool(first)
        if plan.memo is not None:
            guard.finish()
        return Generated(first, None)

    def _paced(self, call: Call, argument: Any) -> Awaitable[Any]:
        waits = self._has_rate or self.own_limit._resumes or self.shared_limit._resumes
        return self._in_turn(call, argument) if waits else call(argument)

    async def _in_turn(self, call: Call, argument: Any) -> Any:
        await take_turn(self._limits, self._wait_out)
        if loan := current_loans.get().get(self.shared_limit):
            loan.has_turn = True
        return await call(argument)

    async def _wait_out(self, limits: Sequence[Limit]) -> None:
        self._task.metrics.calls_paused += 1
        try:
            # A pause is no stall, for which the job's generators would run on into files.
            await wait_out_pauses(limits, self._task.stalls.progress)
        finally:
            self._task.metrics.calls_paused -= 1

    def _timed(self, call: Call, argument: Any) -> Awaitable[Any]:
        return self._in_time(call(argument))

    async def _in_time(self, work: Awaitable[Any]) -> Any:
        if self._plan.timeout is None:
            return await work
        deadline = asyncio.timeout(self._plan.timeout)
        token = current_deadlines.set((*self._outer_deadlines, deadline))
        try:
            async with deadline:
                return await work
        except TimeoutError as error:
            if not deadline.expired():
                raise
            plan = self._plan
            if self._threads is not None and (plan.retries or not plan.policy.raises):
                # The thread that runs on has taken over this call's permit.
                self.permits.release()
                await self.permits.acquire()
            raise TimeoutError(f"a call took longer than timeout={plan.timeout:g}") from error
        finally:
            current_deadlines.reset(token)

    async def _invoke(self, argument: Any) -> Any:
        if self._threads is not None:
            return await self._threads.run(self._plain_call, argument, permits=self.permits.sources)
        if self._plan.awaits == "never":
            with self._task.user_code:
                return without_stop(self._plain_call, argument)
        result = self._function(argument)
        if inspect.isawaitable(result):
            return await result
        if self._plan.awaits == "must" and not hasattr(result, "__aiter__"):
            raise MixUpError(
                f"a step given concurrency= returned {type(result).__name__!r}, not an awaitable, so it "
                'would freeze the loop. Drop concurrency= for CPU work, or add on="threads" if it blocks.'
            )
        return result

    def _plain_call(self, argument: Any) -> Any:
        result = self._function(argument)
        try:
            refuse_awaitable(result)
        except TypeError as error:
            raise MixUpError(*error.args) from None
        return result

    async def items(self, result: Any) -> AsyncGenerator[Any, None]:
        """What a `flat_map` function returned, be it lazy, async or endless."""
        self._generators.any_seen |= hasattr(result, "__aiter__") or isinstance(result, Iterator)
        if not hasattr(result, "__aiter__"):
            iterator = (read_now(item, None) for item in result) if self._threads else iter(result)
            while True:
                if self._threads is not None:
                    pulling = self._threads.run(list, islice(iterator, 1), permits=self.permits.sources)
                    some = await self._in_time(pulling)
                else:
                    with self._task.user_code:
                        some = list(islice(iterator, 1))
                if not some:
                    return
                yield some[0]
                if self.own_limit._resumes or self.shared_limit._resumes:
                    await self._wait_out(self._limits)
        source = aiter(result)
        try:
            while (item := await self._in_time(anext(source, NOTHING))) is not NOTHING:
                yield item
                if self.own_limit._resumes or self.shared_limit._resumes:  # The next may take a request.
                    await self._wait_out(self._limits)
        finally:
            await close_quietly(source)


def refuse_stream(result: object) -> None:
    try:
        refuse_awaitable(result)
    except TypeError:
        raise MixUpError(
            f"the step's function gave {type(result).__name__!r}. Await it in the function; "
            "or, if it yields several records, use flat_map."
        ) from None
