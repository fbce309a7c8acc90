"""Who is making a commit or a recovery, and whether they have stopped.

A host's name and a process id are not enough: a container that restarts gets both again.
"""

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

_running: set[str] = set()


@contextmanager
def owning() -> Iterator[dict[str, Any]]:
    """Gives the fields for a note, whose owner is alive until the block ends."""
    _running.add(work := os.urandom(8).hex())
    try:
        process = {"host": os.uname().nodename, "namespace": _namespace(), "pid": os.getpid()}
        yield {**process, "id": work, "time": time.time()}
    finally:
        _running.discard(work)


def is_from_here(note: Mapping[str, Any]) -> bool:
    return note.get("host") == os.uname().nodename and note.get("namespace", _namespace()) == _namespace()


def has_stopped(note: Mapping[str, Any]) -> bool:
    """False if that cannot be known, as for another host."""
    import psutil

    if note.get("host") != os.uname().nodename:
        return False
    written = note.get("time", math.inf)
    try:
        if not is_from_here(note):
            # Its processes cannot be seen. A container that is newer than the note has replaced that one.
            return bool(_started(1) > written)
        if note["pid"] == os.getpid():
            # Version 0.1.0 gave a commit only its job, and a recovery nothing.
            return (work := note.get("id", note.get("job"))) is not None and work not in _running
        return not psutil.pid_exists(note["pid"]) or _started(note["pid"]) > written
    except psutil.Error:
        return False


def _namespace() -> str:
    """Tells apart containers that share a host's name, each of which numbers its processes from 1."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _started(pid: int) -> float:
    import psutil

    booted = psutil.boot_time()
    started = psutil.Process(pid).create_time()
    if sys.platform == "linux":  # Which gives its boot time in whole seconds.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - booted
    return started
