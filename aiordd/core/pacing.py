"""Time slices: how the engine shares an event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

SLICE = 0.001
_IDLE_TICKS = 50
_PORTION = 256


class Pacer:
    """Gives all of the engine's tasks on one loop a single slice between turns of that loop."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self.deadline = 0.0

    def restart(self) -> None:
        self.deadline = time.perf_counter() + SLICE

    @property
    def due(self) -> bool:
        return time.perf_counter() > self.deadline

    @due.setter
    def due(self, _: bool) -> None:
        """Only a pause starts the next slice."""

    async def pause(self) -> None:
        if self.due:
            async with self._turn:
                # A message needs one turn to be read and another for the task that it wakes.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            self.restart()

    async def portions(self, items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
        """For light work on many items, where a look at the clock for each would cost as much."""
        for start in range(0, len(items), _PORTION):
            yield items[start : start + _PORTION]
            await self.pause()


class Ticker:
    """Sets `due` every few milliseconds, for loops too tight to read the clock on each record."""

    __slots__ = ("_busy", "_closed", "_tasks", "due")

    def __init__(self) -> None:
        self.due = False
        self._tasks = 0
        self._closed = False
        self._busy = threading.Event()
        threading.Thread(target=self._tick, name="aiordd-ticker", daemon=True).start()

    def _tick(self) -> None:
        idle = 0
        while self._busy.wait() and not self._closed:
            time.sleep(2 * SLICE)
            self.due = True
            # Waking a thread costs a small task much of its time, so it lingers for the next.
            idle = 0 if self._tasks else idle + 1
            if idle > _IDLE_TICKS:
                self._busy.clear()
                if self._tasks or self._closed:
                    self._busy.set()

    @contextmanager
    def ticking(self) -> Iterator[None]:
        self._tasks += 1
        if not self._busy.is_set():
            self._busy.set()
        try:
            yield
        finally:
            self._tasks -= 1

    def close(self) -> None:
        self._closed = True
        self._busy.set()


def in_slices(rows: Iterable[T], clock: Pacer | Ticker) -> Iterator[list[T]]:
    """For rows that are made as they are read, and may be large. A time slice bounds each batch."""
    batch = []
    for row in rows:
        batch.append(row)
        if clock.due or len(batch) >= 4 * _PORTION:
            clock.due = False
            yield batch
            batch = []
    if batch:
        yield batch
