"""Tells the tasks of one worker when to spill.

Two things count. What is read from frames is known by its size, which makes spilling prompt and testable.
What functions build is not, so the process's resident memory is watched as well.
"""

import contextlib
import functools
import gc
import resource
from collections.abc import Callable
from time import perf_counter
from typing import Any, Self

# A record's cost in Python objects, beyond its pickled bytes.
RECORD_OVERHEAD = 72
WATCH_SECONDS = 0.004


@functools.cache
def _process() -> Any:
    import psutil

    return psutil.Process()


def resident() -> int:
    return int(_process().memory_info().rss)


def resident_at_most() -> int:
    """A tenth of the cost of `resident`, as long as no page has been faulted in."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return _resident_after(usage.ru_minflt + usage.ru_majflt)


@functools.lru_cache(maxsize=1)
def _resident_after(faults: int) -> int:
    return resident()


@functools.cache
def _trimmer() -> Callable[[int], object]:
    import ctypes

    # glibc keeps freed memory unless asked; other allocators have no such call, and less need.
    return getattr(ctypes.CDLL(None), "malloc_trim", int)


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.known = 0
        self.holders = 0
        self._ceiling = 0
        self._base = 0
        self._next_look = 0.0

    def resident_is_over(self) -> bool:
        if (now := perf_counter()) < self._next_look:
            return False
        self._next_look = now + WATCH_SECONDS
        if not self._base:
            self._base = resident()
            self._ceiling = self._base + self.size
        return resident_at_most() > self._ceiling and resident() > self._ceiling

    def freed(self) -> None:
        """After a spill. What is still resident is not ours to free, so leave some room above it."""
        if self._base and resident() > self._base + self.size // 2:
            gc.collect(1)
            _trimmer()(0)
            self._ceiling = max(self._base + self.size, resident() + max(self.size // 8, 4 << 20))
        else:
            self._ceiling = self._base + self.size


class Holding(contextlib.AbstractContextManager["Holding"]):
    """One task's share of the budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0
        # A task that has only just begun holds little, and a tiny one should not pay for a look.
        self._watch_from = perf_counter() + WATCH_SECONDS

    def __enter__(self) -> Self:
        self.budget.holders += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.budget.holders -= 1
        self.release()

    def must_spill(self, added: int) -> bool:
        """Counts `added` more bytes as held, and says whether this task should now let go of them."""
        budget = self.budget
        self.size += added
        budget.known += added
        if budget.known > budget.size and self.size > budget.size // (4 * budget.holders):
            return True
        return perf_counter() > self._watch_from and budget.resident_is_over()

    def release(self) -> None:
        self.budget.known -= self.size
        self.size = 0

    def spilled(self) -> None:
        self.release()
        self.budget.freed()
