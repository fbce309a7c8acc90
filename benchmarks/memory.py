"""Resident memory of a process tree, sampled from outside it."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 2**20
# Finding children reads every process of the machine, so it is done less often than sampling.
RESCAN_SECONDS = 1.0


def family(root):
    """The process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return []


def resident_mib(process):
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss / MIB
    return 0.0


def lifetime_peak_mib(process):
    """The kernel's exact high-water mark, which only Linux keeps; otherwise 0."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0.0


def is_python(process):
    with suppress(psutil.NoSuchProcess):
        return process.name().lower().startswith(("python", "ray::"))
    return False


class Peaks:
    """The highest memory seen in one run: of the tree, of its root, and of any one Python worker."""

    def __init__(self, root):
        self._root = root
        self._tree = 0.0
        self._each = {}
        self._scan()

    def _scan(self):
        self._members = family(self._root)
        self._scanned = time.monotonic()

    def sample(self):
        if time.monotonic() - self._scanned > RESCAN_SECONDS:
            self._scan()
        sizes = {process: resident_mib(process) for process in self._members}
        self._tree = max(self._tree, sum(sizes.values()))
        for process, size in sizes.items():
            self._each[process] = max(size, self._each.get(process, 0))

    def figures(self, *, only_run):
        """`only_run` says that the processes have run nothing else, so their lifetime peaks count."""
        self._scan()
        self.sample()
        each = {
            process: max(size, lifetime_peak_mib(process) if only_run else 0)
            for process, size in self._each.items()
        }
        figures = {"tree MiB": self._tree, "driver MiB": each.pop(self._root, 0)}
        if workers := [size for process, size in each.items() if is_python(process)]:
            figures["largest worker MiB"] = max(workers)
        return figures
