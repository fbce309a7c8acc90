"""What the executors on this machine share: a scratch folder, and the limits of its container."""

import asyncio
import contextlib
import math
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePath

from aiordd.executors.base import Executor, Settings
from aiordd.storage.blocks import Block, LocalStore
from aiordd.storage.scratch import Scratch

_REMOVE_AFTER = 0.05
DEFAULT_MEMORY = 512 << 20
# What a worker holds beside its budget: Python, pyarrow and pandas.
_WORKER_OVERHEAD = 128 << 20
# Below the first, fewer workers do better. The second is for a container that has room for less than one.
_SMALL_MEMORY, _LEAST_MEMORY = 128 << 20, 16 << 20


def _cgroup_limits(
    controller: str, version_1: Sequence[str], version_2: Sequence[str]
) -> Iterator[list[int]]:
    """The numbers in these files, for each group that holds this process and has such a limit."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            root, files = (controller, version_1) if controllers else ("", version_2)
            for folder in (group, *PurePath(group).parents):
                with contextlib.suppress(OSError, ValueError):  # No such file, or a limit of "max".
                    texts = [Path(f"/sys/fs/cgroup/{root}{folder}/{file}").read_text() for file in files]
                    yield [int(word) for text in texts for word in text.split()]


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def fitted_to_container(workers: int | None) -> tuple[int, int]:
    """The workers, and the default memory of each, that leave the driver a quarter of its memory limit."""
    limits = _cgroup_limits("memory", ["memory.limit_in_bytes"], ["memory.max"])
    room = min([sys.maxsize, *(limit for (limit,) in limits)]) * 3 // 4
    workers = workers or max(1, min(usable_cores(), room // (_WORKER_OVERHEAD + _SMALL_MEMORY)))
    return workers, max(_LEAST_MEMORY, min(DEFAULT_MEMORY, room // workers - _WORKER_OVERHEAD))


def hash_identity() -> str:
    """Names the hash function that a seed gives, short of the seed."""
    return f"{sys.implementation.cache_tag}/{sys.hash_info.algorithm}/{sys.hash_info.width}"


class LocalExecutor(Executor):
    """Keeps blocks in a scratch folder, which it writes and empties in a thread of its own."""

    _scratch: Scratch | None = None

    def open_scratch(self, settings: Settings) -> None:
        self._scratch = Scratch(settings.scratch_dir)
        self.store = LocalStore(self._scratch.folder)
        self._doomed: list[str] = []
        self.hosts = [socket.gethostname()]
        # Writing and deleting large files would stall the loop.
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="aiordd-disk")
        self._disk.submit(self._scratch.sweep_dead)

    async def put(self, name: str, data: bytes, *, replaceable: bool = False) -> Block:
        return await asyncio.wrap_future(self._disk.submit(self.store.put, name, data))

    def remove(self, store: str, names: Sequence[str]) -> None:
        # A few at a time, since waking the thread takes the GIL from the loop.
        if not self._doomed:
            asyncio.get_running_loop().call_later(_REMOVE_AFTER, self._remove_doomed)
        self._doomed += names

    def _remove_doomed(self) -> None:
        names, self._doomed = self._doomed, []
        if self._scratch is not None:
            self._disk.submit(self.store.remove, names)

    async def close(self) -> None:
        if (scratch := self._scratch) is not None:
            self._scratch = None
            await asyncio.wrap_future(self._disk.submit(scratch.remove))
            self._disk.shutdown()
