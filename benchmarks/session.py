"""Starts an engine in a process of its own, and watches its runs from outside."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.memory import Peaks, family
from benchmarks.model import Setting

ROOT = Path(__file__).parent.parent
SAMPLE_SECONDS = 0.1
START_LIMIT = 120
STOP_LIMIT = 10


class OverLimit(Exception):
    """A run took longer than it may."""


class Failed(Exception):
    """A job raised, or its engine ended."""


class Session:
    """One engine. It starts at the first run, and again after a run that had to be stopped."""

    def __init__(self, suite_name, engine, *, workers, cache, log):
        self.engine = engine
        self._suite_name = suite_name
        self._workers = workers
        self._cache = cache
        self._log = log
        self._process = None

    def run(self, workload, scale, limit):
        """Run the workload once. Return its answer and its figures."""
        fresh = workload.fresh or workload.cold
        if fresh:
            self.stop()
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            setting = Setting(scale, self._workers, self._cache, Path(scratch))
            arguments = [source.prepare(setting) for source in workload.inputs]
            try:
                if self._process is None:
                    self._start(workload.options)
                else:
                    self._ask((None, ()), START_LIMIT)  # Collects the last run's garbage.
                peaks = Peaks(self._process)
                reply = self._ask((workload.name, arguments), limit, peaks.sample)
            except BaseException:
                self.kill()
                raise
            since_start = time.perf_counter() - self._started
        if "error" in reply:
            raise Failed(reply["error"])
        figures = reply["figures"] | peaks.figures(only_run=fresh)
        if workload.cold:
            figures["seconds"] = since_start
        if fresh:
            self.stop()
        return reply["answer"], figures

    def _start(self, options):
        self._temporary = tempfile.mkdtemp(prefix="bench-")
        self._connection, theirs = multiprocessing.Pipe()
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._started = time.perf_counter()
        with theirs, open(self._log, "a") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", "benchmarks.host", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._temporary,
                env=os.environ | {"TMPDIR": self._temporary, "PYTHONPATH": search_path},
                start_new_session=True,
            )
        try:
            self._ask((self._suite_name, self.engine.name, self._workers, dict(options)), START_LIMIT)
        except OverLimit:
            raise Failed(f"did not start in {START_LIMIT} s; see {self._log}") from None

    def _ask(self, request, limit, meanwhile=lambda: None):
        deadline = time.monotonic() + limit
        try:
            self._connection.send(request)
            while not self._connection.poll(min(SAMPLE_SECONDS, limit)):
                if time.monotonic() > deadline:
                    raise OverLimit
                meanwhile()
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise Failed(f"the engine's process ended; see {self._log}") from None

    def stop(self):
        """Let the engine close, then end whatever it left."""
        if self._process is not None:
            members = family(self._process)
            with suppress(ConnectionError, psutil.TimeoutExpired):
                self._connection.send(None)
                self._process.wait(STOP_LIMIT)
            self.kill(members)

    def kill(self, members=None):
        if self._process is not None:
            for process in members or family(self._process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            self._process = None
            self._connection.close()
            shutil.rmtree(self._temporary, ignore_errors=True)
