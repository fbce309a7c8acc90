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

from aiordd.core.imports import if_imported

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


class MemoryPool:
    """One worker's `memory`. It only counts, and each task spills for itself when told to."""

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
            if pyarrow := if_imported("pyarrow"):
                pyarrow.default_memory_pool().release_unused()
            self._ceiling = max(self._base + self.size, resident() + max(self.size // 8, 4 << 20))
        else:
            self._ceiling = self._base + self.size


class MemoryReservation(contextlib.AbstractContextManager["MemoryReservation"]):
    """One task's share of the pool."""

    def __init__(self, memory_pool: MemoryPool) -> None:
        self.memory_pool = memory_pool
        self.size = 0
        # A task that has only just begun holds little, and a tiny one should not pay for a look.
        self._watch_from = perf_counter() + WATCH_SECONDS

    def __enter__(self) -> Self:
        self.memory_pool.holders += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.memory_pool.holders -= 1
        self.release()

    def must_spill(self, added: int) -> bool:
        """Counts `added` more bytes as held, and says whether this task should now let go of them."""
        memory_pool = self.memory_pool
        self.size += added
        memory_pool.known += added
        if memory_pool.known > memory_pool.size and self.size > memory_pool.size // (4 * memory_pool.holders):
            return True
        return perf_counter() > self._watch_from and memory_pool.resident_is_over()

    def release(self) -> None:
        self.memory_pool.known -= self.size
        self.size = 0

    def spilled(self) -> None:
        self.release()
        self.memory_pool.freed()
