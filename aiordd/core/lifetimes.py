"""Ending tasks and generators. The engine owns its tasks, so no cancel scope is open at a `yield`."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from aiordd.core.errors import log

T = TypeVar("T")

_abandoned: WeakSet[asyncio.Task[Any]] = WeakSet()


async def close_quietly(source: object) -> None:
    """Closes an async generator. A failure is logged, so it cannot hide the job's own outcome."""
    close = getattr(source, "aclose", None)
    if close is not None:
        try:
            await close()
        except Exception:
            log.exception("closing a reader failed")


async def wait_shielded(*futures: asyncio.Future[Any]) -> None:
    """Waits for `futures` even in a cancelled anyio scope, and leaves their outcomes to the caller."""
    if pending := [future for future in futures if not future.done()]:
        import anyio  # Workers start faster without it.

        with anyio.CancelScope(shield=True):
            await asyncio.wait(pending)


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancels `tasks` and waits until their `finally` blocks have run."""
    for task in tasks:
        abandon(task)
    await wait_shielded(*tasks)


def abandon(task: asyncio.Task[Any]) -> None:
    """Cancels a task whose outcome nobody wants. Only once, or its `finally` blocks would be cut short."""
    if task.done():
        _discard_outcome(task)
    elif task not in _abandoned:
        _abandoned.add(task)
        task.cancel()
        task.add_done_callback(_discard_outcome)


def _discard_outcome(task: asyncio.Task[Any]) -> None:
    if not task.cancelled():
        task.exception()


async def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` to its end even if the caller is cancelled meanwhile; for clean-ups and commits."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        task.add_done_callback(_discard_outcome)
        await wait_shielded(task)


class Once(Generic[T]):
    """Work that all callers share. It stops only when none is left, and runs again only if it failed."""

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None
        self._callers = 0

    @property
    def done(self) -> bool:
        task = self._task
        return task is not None and task.done() and not task.cancelled() and task.exception() is None

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._task is None:
            self._task = asyncio.ensure_future(work())
        task = self._task
        self._callers += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._callers -= 1
            if not self._callers and not self.done:
                self._task = None
                await stop(task)
