"""The threads of a step that blocks."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from aiordd.core.errors import as_failure
from aiordd.nodes.calls.limit import Permits


def without_stop(function: Callable[..., Any], *arguments: Any) -> Any:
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
        call = self._pool.submit(contextvars.copy_context().run, without_stop, function, *arguments)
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
