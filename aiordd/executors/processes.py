"""Worker processes on this machine, each behind one socket pair.

A cancelled task is stopped in three steps: the `Close` message; then a signal, which raises only inside
that task's own code; then, if it is stuck in a C call, the death of its worker, which is replaced.
"""

import asyncio
import contextlib
import contextvars
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container, Sequence
from typing import Any

import anyio

from aiordd.core.errors import PACKAGE_FOLDER, log
from aiordd.core.lifetimes import TaskOwner
from aiordd.executors import wire
from aiordd.executors.base import Link, Listener, Message, Settings
from aiordd.executors.local import LocalExecutor, hash_identity, usable_cores
from aiordd.executors.worker import FLAG_BYTES, READY, RUNNING, STOP_SIGNAL, stop_slot

_SIGNAL_AFTER = 0.03
_KILL_PLAIN_CODE_AFTER = 0.4
_KILL_ANYTHING_AFTER = 3.0
_CLOSE_SECONDS = 5.0
_LOOK_FOR_STOP_EVERY = 1.0
# Arrow's allocator keeps up to 200 MB that is not in use. These settings stop that, for a sixth of its speed.
_FRUGAL_ARROW, _FRUGAL_BELOW = {"MIMALLOC_ALLOW_THP": "0", "MIMALLOC_PURGE_DELAY": "10"}, 384 << 20
# Imports make little garbage, and are quicker without the collector. `main` turns it on.
WORKER_BOOT = "import gc; gc.disable(); from aiordd.executors.process_main import main; main()"


def interpreter_options() -> list[str]:
    """This Python's options, such as -O, but for those that would ignore PYTHONHASHSEED."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    options = ["-s" if option == "-I" else option for option in options if option != "-E"]
    extra = [f"-Xutf8={sys.flags.utf8_mode}", f"-Xint_max_str_digits={sys.get_int_max_str_digits()}"]
    return [*extra, *options]


def _environment() -> dict[str, str]:
    ignored = "PYTHON" if sys.flags.ignore_environment else ()
    return {name: value for name, value in os.environ.items() if not name.startswith(ignored)}


class ChildProcess(asyncio.Protocol):
    """A Python process that runs `boot`, and the socket over which it sends and takes msgpack arrays."""

    def __init__(self, folder: str, settings: Settings, boot: str, options: Sequence[str] = ()) -> None:
        self._loop = asyncio.get_running_loop()
        self._unpacker = wire.unpacker()
        self._closing = False
        self._stopped_by: int | None = None
        self._disconnected = asyncio.Event()
        self._transport: Any = None
        self._next_look: asyncio.TimerHandle | None = None
        self._socket, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        defaults = _FRUGAL_ARROW if settings.memory < _FRUGAL_BELOW else {}
        boot = f"import sys; sys.path[:] = sys.argv[6:]; {boot}"
        try:
            with tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else None) as flags:
                flags.truncate(FLAG_BYTES)
                self._flags = memoryview(mmap.mmap(flags.fileno(), FLAG_BYTES)).cast("q")
                shared = [theirs.fileno(), watched, flags.fileno()]
                path = [*map(str, sys.path), os.path.dirname(os.path.dirname(PACKAGE_FOLDER))]
                # Not asyncio's subprocesses, whose child watcher may take the host's SIGCHLD.
                python = [sys.executable, *(options or interpreter_options())]
                self._process = subprocess.Popen(
                    [*python, "-c", boot, *map(str, [*shared, settings.memory, folder]), *path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=shared,
                    process_group=0,
                    env={**defaults, **_environment(), "PYTHONHASHSEED": str(settings.hash_seed)},
                )
        except BaseException:
            self._socket.close()
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(watched)

    async def connect(self, receive: Callable[[list[Any]], None]) -> None:
        self._receive = receive
        await self._loop.create_unix_connection(lambda: self, sock=self._socket)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        if hasattr(os, "waitid"):  # macOS has it from Python 3.13 on.
            self._next_look = self._loop.call_later(_LOOK_FOR_STOP_EVERY, self._kill_if_stopped)

    def _kill_if_stopped(self) -> None:
        """Only at the second look, since the driver may have been stopped and continued with it."""
        with contextlib.suppress(ChildProcessError):
            stop = os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            if stop and self._stopped_by:
                self.kill()
            else:
                self._stopped_by = stop and stop.si_status
                self._next_look = self._loop.call_later(_LOOK_FOR_STOP_EVERY, self._kill_if_stopped)

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for message in self._unpacker:
            self._receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._disconnected.set()
        if self._next_look:
            self._next_look.cancel()

    def write(self, array: Sequence[Any]) -> None:
        if not (self._closing or self._transport.is_closing()):
            self._transport.write(wire.pack(array))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def departure(self) -> str:
        """Waits for the process to die, and says how it did."""
        await self._disconnected.wait()
        self.kill()
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.001)
        if self._stopped_by:
            return f"was stopped by {signal.Signals(self._stopped_by).name}"
        return (
            f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        )

    async def close(self, seconds: float) -> None:
        """Gives the process `seconds` to clean up, and then makes sure that it is gone."""
        self._closing = True
        try:
            if self._transport is not None and not self._transport.is_closing():
                self._transport.write_eof()
                with anyio.move_on_after(seconds, shield=True):
                    await self._disconnected.wait()
        finally:
            if self._process.returncode is None:
                self.kill()
                self._process.wait()
            self._socket.close() if self._transport is None else self._transport.abort()
            os.close(self._lifeline)
            if os.getpid() == 1:
                self._reap_orphans()

    def _reap_orphans(self) -> None:
        """Process 1 inherits whatever the process had started, which died with it."""
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self._process.pid, os.WNOHANG)[0]:
                pass
            self._loop.call_later(_SIGNAL_AFTER, self._reap_orphans)


class WorkerProcess(ChildProcess, Link):
    """A worker in a child process. It signals or kills that process if a closed stream does not end."""

    def __init__(
        self, folder: str, settings: Settings, boot: str = WORKER_BOOT, options: Sequence[str] = ()
    ) -> None:
        super().__init__(folder, settings, boot, options)
        self.pid = self._process.pid
        self.id = f"process-{self.pid}"
        self._streams: set[int] = set()
        self._used = False
        self._killed_for: int | None = None

    async def serve(self, listener: Listener, joined: asyncio.Future[None]) -> None:
        """Returns once the process is gone."""
        try:
            await self.connect(self._received)
            self._tell = listener.joined(self)
            if not joined.done():
                joined.set_result(None)
            listener.left(self, await self.departure(), self._killed_for or self._flags[RUNNING] or None)
        finally:
            await self.close(_CLOSE_SECONDS if self._used else 0)

    def _received(self, array: list[Any]) -> None:
        if isinstance(message := wire.named(array), wire.End):
            self._streams.discard(message.stream)
        self._tell(message)

    def send(self, message: Message) -> None:
        self.write(wire.tagged(message))
        if isinstance(message, wire.Open):
            self._used = True
            self._streams.add(message.stream)
        elif isinstance(message, wire.Close):
            self._loop.call_later(_SIGNAL_AFTER, self._interrupt, message.stream, 0.0)

    def _interrupt(self, stream_id: int, stuck: float) -> None:
        if stream_id not in self._streams or self._disconnected.is_set():
            return
        running = self._flags[RUNNING]
        if self.busy_elsewhere([stream_id]):
            stuck = 0.0  # Another job's call is in the way, and may finish.
        elif stuck > (_KILL_PLAIN_CODE_AFTER if running else _KILL_ANYTHING_AFTER):
            self._killed_for = stream_id
            self.kill()
            return
        else:
            self._flags[stop_slot(stream_id)] = stream_id
            self._process.send_signal(STOP_SIGNAL)
            stuck += _SIGNAL_AFTER
        self._loop.call_later(_SIGNAL_AFTER, self._interrupt, stream_id, stuck)

    def busy_elsewhere(self, stream_ids: Container[int]) -> bool:
        running = self._flags[RUNNING]
        return not self.started or (running != 0 and running not in stream_ids)

    @property
    def started(self) -> bool:
        return bool(self._flags[READY])


class ProcessExecutor(LocalExecutor):
    """Owns one task for each worker process, which replaces the process when it dies."""

    def __init__(self) -> None:
        self.tasks = TaskOwner()
        self._unkept: list[WorkerProcess] = []

    async def start(self, settings: Settings, listener: Listener) -> None:
        self.hash_identity = f"{hash_identity()}/{settings.hash_seed}"
        self.open_scratch(settings)
        # First, so that they start up while this process imports anyio.
        for _ in range(settings.workers or usable_cores()):
            self._unkept.append(self.spawn(settings))
            await asyncio.sleep(0)
        await self.tasks.open()
        while self._unkept:
            await self.add_worker(settings, listener)

    async def add_worker(self, settings: Settings, listener: Listener) -> None:
        joined = asyncio.get_running_loop().create_future()
        contextvars.Context().run(self.tasks.start, self._keep, settings, listener, joined)
        await joined

    def spawn(self, settings: Settings) -> WorkerProcess:
        return WorkerProcess(self.store.folder, settings)

    async def _keep(self, settings: Settings, listener: Listener, joined: asyncio.Future[None]) -> None:
        delay = 0.0
        while True:
            started = False
            try:
                worker = self._unkept.pop(0) if self._unkept else self.spawn(settings)
                worker.hosts = self.hosts
                await worker.serve(listener, joined)
                started = worker.started
            except OSError as error:
                if not joined.done():
                    joined.set_exception(error)
                    return
                log.error("cannot start a worker: %s", error)
            delay = 0.0 if started else min(2 * delay + 0.05, 2.0)
            await asyncio.sleep(delay)

    async def close(self) -> None:
        await self.tasks.close()
        while self._unkept:
            await self._unkept.pop().close(0)
        await super().close()
