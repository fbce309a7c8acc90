"""One call of a step's function: on the loop or in a thread, with its timeout, rate and retries."""

import asyncio
import contextvars
import inspect
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

from aiordd.compiler.fused_loop import NOTHING, refuse_awaitable
from aiordd.core.batches.lazy_groups import read_now
from aiordd.core.errors import as_failure
from aiordd.core.lifetimes import close_quietly
from aiordd.core.task import TaskContext
from aiordd.nodes.calls.limit import Permits
from aiordd.nodes.calls.step_options import CallPlan

_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 10.0


def _without_stop(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (StopIteration, SystemExit) as error:  # A future cannot hold the one, nor survive the other.
        raise as_failure(error) from error


class Threads:
    """A step's own threads, which last while any of its tasks runs."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._users = 0

    def __enter__(self) -> None:
        if not self._users:
            self._pool = ThreadPoolExecutor(self._count, thread_name_prefix="aiordd-step")
        self._users += 1

    def __exit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            self._pool.shutdown(wait=False, cancel_futures=True)

    async def run(
        self, function: Callable[..., Any], *arguments: Any, permits: Sequence[Permits] = ()
    ) -> Any:
        """A thread cannot be stopped, so a call that is cancelled counts against `permits` until it ends."""
        call = self._pool.submit(contextvars.copy_context().run, _without_stop, function, *arguments)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            if not call.cancel():
                for some in permits:
                    some.overdraw()
                    call.add_done_callback(partial(_release, some, asyncio.get_running_loop()))
            raise


def _release(permits: Permits, loop: asyncio.AbstractEventLoop, _: object) -> None:
    try:
        loop.call_soon_threadsafe(permits.release)
    except RuntimeError:  # The loop has closed, but a Limit may outlive it.
        permits.release()


class Caller:
    """Makes single calls for a `CallPool`, which holds the permits for it. It starts no task."""

    def __init__(
        self, function: Callable[[Any], Any], plan: CallPlan, task: TaskContext, threads: Threads | None
    ) -> None:
        self._function = function
        self._plan = plan
        self._task = task
        self._threads = threads
        self.permits = [limit._permits for limit in plan.limits if limit._permits is not None]
        self._paced = [limit for limit in plan.limits if limit.rate is not None]
        self.call: Callable[[Any], Awaitable[Any]] = self._call
        if inspect.iscoroutinefunction(function):
            self.call = function
        if plan.timeout is not None or self._paced:
            self._untimed, self.call = self.call, self._paced_call

    async def _call(self, argument: Any) -> Any:
        if self._threads is not None:
            return await self._threads.run(self._plain_call, argument, permits=self.permits)
        if self._plan.awaits == "never":
            with self._task.user_code:
                return _without_stop(self._plain_call, argument)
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

    async def _paced_call(self, argument: Any) -> Any:
        for limit in self._paced:
            await limit._pace()
        return await self._in_time(self._untimed(argument))

    async def _in_time(self, work: Awaitable[Any]) -> Any:
        if self._plan.timeout is None:
            return await work
        deadline = asyncio.timeout(self._plan.timeout)
        try:
            async with deadline:
                return await work
        except TimeoutError as error:
            if deadline.expired():
                raise TimeoutError(f"a call took longer than timeout={self._plan.timeout:g}") from error
            raise

    async def items(self, result: Any) -> AsyncGenerator[Any, None]:
        """What a `flat_map` function returned, be it lazy, async or endless."""
        if not hasattr(result, "__aiter__"):
            iterator = (read_now(item, None) for item in result) if self._threads else iter(result)
            while True:
                if self._threads is not None:
                    pulling = self._threads.run(list, islice(iterator, 1), permits=self.permits)
                    some = await self._in_time(pulling)
                else:
                    with self._task.user_code:
                        some = list(islice(iterator, 1))
                if not some:
                    return
                yield some[0]
        source = aiter(result)
        try:
            while (item := await self._in_time(anext(source, NOTHING))) is not NOTHING:
                yield item
        finally:
            await close_quietly(source)

    async def backs_off(self, error: Exception, failures: int) -> bool:
        """Waits and returns True if the call should be made again."""
        if failures > self._plan.retries or not isinstance(error, self._plan.retry_on):
            return False
        self._task.metrics.retries += 1
        longest = min(_FIRST_BACKOFF * 2 ** min(failures - 1, 16), _LONGEST_BACKOFF)
        await asyncio.sleep(random.SystemRandom().uniform(longest / 2, longest))
        return True


class MixUpError(TypeError):
    """A step's function and options do not fit together. No retry or skip hides it."""
