"""Owning and ending tasks and generators, with no cancel scope open at a `yield`."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from aiordd.core.errors import log
from aiordd.core.imports import if_imported

T = TypeVar("T")

_abandoned: WeakSet[asyncio.Future[Any]] = WeakSet()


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
        anyio = if_imported("anyio")  # Workers run without it, and then there is no scope.
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            await asyncio.wait(pending)


async def stop(*tasks: asyncio.Future[Any]) -> None:
    """Cancels `tasks` and waits until their `finally` blocks have run."""
    for task in tasks:
        abandon(task)
    await wait_shielded(*tasks)


def abandon(task: asyncio.Future[Any]) -> None:
    """Cancels a task whose outcome nobody wants. Only once, or its `finally` blocks would be cut short."""
    if task.done():
        _discard_outcome(task)
    elif task not in _abandoned:
        _abandoned.add(task)
        task.cancel()
        task.add_done_callback(_discard_outcome)


def _discard_outcome(task: asyncio.Future[Any]) -> None:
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


class _Child(asyncio.Future[T]):
    """The outcome of an owned task. As with a task, `cancel` only asks, and it is done when the work ends."""

    _task: asyncio.Task[Any] | None = None
    _wanted = True

    def cancel(self, msg: Any = None) -> bool:
        self._wanted = False
        return not self.done() and (self._task is None or self._task.cancel(msg))

    async def run(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> None:
        """Never raises, since that would end the group."""
        self._task = asyncio.current_task()
        try:
            if self._wanted:
                self.set_result(await work(*arguments))
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            self.set_exception(error)
        finally:
            asyncio.Future.cancel(self)
            del self._task, self, work, arguments  # A failure's traceback holds this frame.


class TaskOwner:
    """An anyio task group, held in a task of its own, so that any task may open, use or close it.

    Closing cancels every `await` of its children, so one that awaits in its clean-up needs a shield.
    """

    def __init__(self) -> None:
        self._holder: asyncio.Task[None] | None = None
        self._children: set[asyncio.Future[Any]] = set()
        self.is_open = False

    async def open(self) -> None:
        opened = asyncio.Event()
        self._holder = asyncio.create_task(self._hold(opened), context=contextvars.Context())
        await opened.wait()

    async def _hold(self, opened: asyncio.Event) -> None:
        import anyio  # Workers start faster without it.

        try:
            async with anyio.create_task_group() as self._group:
                self.is_open = True
                opened.set()
                await anyio.sleep_forever()
        finally:
            self.is_open = False
            for child in self._children:  # A loop that shuts down cancels tasks that have not begun.
                asyncio.Future.cancel(child)

    def start(self, work: Callable[..., Awaitable[T]], *arguments: Any) -> asyncio.Future[T]:
        """The future reports the result or the error. It is cancelled at once if this is not open."""
        child: _Child[T] = _Child()
        if self.is_open:
            self._group.start_soon(child.run, work, *arguments)
            self._children.add(child)
            child.add_done_callback(self._children.discard)
        else:
            asyncio.Future.cancel(child)
        return child

    async def close(self) -> None:
        """Cancels the children, and waits for them."""
        if self._holder is not None:
            await stop(self._holder)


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
