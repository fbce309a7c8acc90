"""Reads a job's records, or a feed's windows, as they come."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from aiordd.core.errors import CallSite, JobCancelledError
from aiordd.core.lifetimes import abandon, stop
from aiordd.core.pacing import SLICE
from aiordd.driver.action import Action
from aiordd.driver.active_jobs import Outlet
from aiordd.driver.driver import Driver
from aiordd.driver.groups import active_groups

T_co = TypeVar("T_co", covariant=True)


class RecordStream(Generic[T_co]):
    """An async iterator, and an async context manager. The job stops when it is closed or dropped.

    It is not a generator and holds no cancel scope, so a generator of yours may `yield` inside it.
    """

    def __init__(
        self,
        driver: Driver,
        fill: Callable[[Action, Outlet], Coroutine[Any, Any, None]],
        origin: CallSite,
        name: str | None,
    ) -> None:
        self._driver, self._fill, self._origin, self._name = driver, fill, origin, name
        self._outlet = Outlet()
        self._records: Iterator[Any] = iter(())
        self._job: asyncio.Future[None] | None = None
        self._closed = False
        self._deadline = 0.0
        self._reader: weakref.ref[Any] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        # A reader that never waits for anything else would otherwise hold the loop for a whole batch.
        if perf_counter() > self._deadline:
            await asyncio.sleep(0)
            self._deadline = perf_counter() + SLICE
        while True:
            for record in self._records:
                return record  # type: ignore[no-any-return]
            self._records = iter(await self._next_batch())

    def _started(self) -> asyncio.Future[None]:
        outlet, fill = self._outlet, self._fill
        self._reader = weakref.ref(asyncio.current_task())
        if self._job is None:
            for group in active_groups.get():
                group._streams.add(self)
            self._job = self._driver.begin(
                lambda action: fill(action, outlet), origin=self._origin, name=self._name
            )
            self._job.add_done_callback(outlet.notify)
        return self._job

    async def _next_batch(self) -> Sequence[Any]:
        if self._closed:
            raise StopAsyncIteration
        outlet, job = self._outlet, self._started()
        while not outlet.batches:
            if job.done():
                if not self._closed:
                    self._closed = True
                    if job.cancelled():
                        raise JobCancelledError("the stream was stopped when its request ended")
                    job.result()
                raise StopAsyncIteration
            await outlet.ask()
        outlet.notify()
        return outlet.batches.popleft()

    async def aclose(self) -> None:
        """Stops the job, and waits until it has stopped."""
        self._closed, self._records = True, iter(())
        if self._job is not None:
            await stop(self._job)
        self._outlet.batches.clear()

    async def _stop_if_abandoned(self) -> None:
        """For the end of a request, whose response may have dropped a generator that is reading this."""
        reader = None if self._reader is None else self._reader()
        if self._job is not None and (reader is None or reader.done() or reader is asyncio.current_task()):
            await stop(self._job)

    def __del__(self) -> None:
        if self._job is not None:
            self._driver.env.soon(abandon, self._job)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class WindowStream(RecordStream[T_co]):
    """An async iterator of windows, and an async context manager. Entering it starts reading the source.

    The source is closed when this is closed or dropped. Windows that have been given stay usable.
    """

    async def __anext__(self) -> T_co:
        # It is not kept here, so that its blocks go when the reader drops it.
        window: T_co = (await self._next_batch())[0]
        return window

    async def __aenter__(self) -> Self:
        if not self._closed:
            self._started()
        return self
