"""Ways for a test to see into workers, and to wait for what it expects without sleeping and hoping."""

import asyncio
import os
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


def first_time(marker):
    """True in exactly one call, over all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def note(path, text):
    with open(path, "a") as file:
        print(text, file=file)


def notes(path):
    return Path(path).read_text().split() if os.path.exists(path) else []


def blocks(scratch):
    return sorted(Path(scratch).glob("aiordd-scratch-*/*"), key=lambda path: (len(path.name), path.name))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def worker_pids(ctx):
    return set(await ctx.range(ctx.default_parallelism).map(lambda _: os.getpid()).collect())


async def start_script(folder, source, *options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-W", "error", *options, script]
    return await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=pipe, stderr=pipe)


async def run_script(folder, source):
    process = await start_script(folder, source)
    output, errors = await process.communicate()
    assert (process.returncode, errors.decode()) == (0, "")
    return output.decode()


def spend():
    """One unit of work. It takes at least 2 µs, which caps how many fit in a time slice on any machine."""
    end = time.perf_counter() + 2e-6
    while time.perf_counter() < end:
        pass
    thread = threading.current_thread()
    thread.work_done = work_done() + 1


def work_done():
    """By this thread."""
    return getattr(threading.current_thread(), "work_done", 0)


class Counted:
    """A record that costs a unit of work to pickle, and another to unpickle."""

    def __getstate__(self):
        spend()
        return 1

    def __setstate__(self, state):
        spend()
