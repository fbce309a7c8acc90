"""What the executors on this machine share: a scratch folder, and a count of cores."""

import asyncio
import contextlib
import math
import os
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiordd.executors.base import Executor, Settings
from aiordd.storage.blocks import Block, LocalStore
from aiordd.storage.scratch import Scratch

_REMOVE_AFTER = 0.05


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"]]
    with contextlib.suppress(OSError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        quotas += [[f"{folder}/cpu.max"] for folder in (group, *group.parents[:-3])]
    for files in quotas:
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = (int(word) for file in files for word in Path(file).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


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

    async def put(self, name: str, data: bytes) -> Block:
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
