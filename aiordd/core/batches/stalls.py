"""Lets a generator run on into a spill file when waiting for its reader may be waiting for ever.

A generator that waits holds its permit, and perhaps a pool's connection, which its reader may need. The
engine cannot see the pool, but it can see that a job is wanted and that nothing in it moves. If something
then moves by itself, the reader was only slow, and the next wait is twice as long. So an endless source
is not drained to disk because of a slow step.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from aiordd.core.errors import ShippingError

_FIRST_PATIENCE = 1.0
# Once a stall has proved real, more are likely.
_SHORTEST_PATIENCE = 0.02
_FRAME_RECORDS = 1024


class Spill(Protocol):
    def put(self, records: list[Any]) -> Callable[[], list[Any]]:
        """Writes records to disk, and returns what reads them back."""


class Stalls:
    """Watches all the generators of one job, or of one task in a worker."""

    def __init__(self, new_spill: Callable[[], Spill], is_wanted: Callable[[], bool] = lambda: True) -> None:
        self.new_spill = new_spill
        # False while the job waits for its own reader, who may be as slow as it likes.
        self.is_wanted = is_wanted
        self._patience = _FIRST_PATIENCE
        self._moved = monotonic()
        self._stalled = False

    def progress(self) -> None:
        if self._stalled:
            self._stalled = False
            self._patience *= 2
        self._moved = monotonic()

    def generator_finished(self) -> None:
        if self._stalled:
            self._patience = _SHORTEST_PATIENCE / 2

    async def wait(self, taken: asyncio.Event, holds_others_up: Callable[[], bool] = bool) -> bool:
        """Waits until a generator's records are `taken`. False if it should go on without that."""
        began = monotonic()
        while not taken.is_set():
            if holds_others_up():
                idle = monotonic() - self._moved
            elif self.is_wanted():
                idle = monotonic() - (self._moved if self._stalled else max(self._moved, began))
            else:
                idle, began = 0, monotonic()
            if idle >= self._patience:
                self._stalled = True
                await asyncio.sleep(0)
                return False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(self._patience - idle, _FIRST_PATIENCE)):
                    await taken.wait()
        return True


class Overflow:
    """A generator's records that its reader has not taken, oldest first."""

    def __init__(self, stalls: Stalls) -> None:
        self._stalls = stalls
        self._spill: Spill | None = None
        self._frames: deque[Callable[[], list[Any]]] = deque()
        self._newest: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._frames or self._newest)

    def add(self, records: list[Any]) -> None:
        self._newest += records
        if len(self._newest) >= _FRAME_RECORDS:
            records, self._newest = self._newest, []
            self._spill = self._spill or self._stalls.new_spill()
            try:
                self._frames.append(self._spill.put(records))
            except ShippingError:  # A database driver's own rows, say.
                self._frames.append(records.copy)

    def take(self) -> list[Any]:
        if self._frames:
            return self._frames.popleft()()
        records, self._newest, self._spill = self._newest, [], None
        return records
