"""Worker processes on this machine, each behind one socket pair.

A cancelled task is stopped in three steps: the CLOSE message; then a signal, which raises only inside
that task's own code; then, if it is stuck in a C call, the death of its worker, which is replaced.
"""

import asyncio
import contextlib
import contextvars
import logging
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container
from typing import Any

import msgpack

from aiordd.core.errors import PACKAGE_FOLDER, log
from aiordd.core.lifetimes import stop
from aiordd.executors import wire
from aiordd.executors.base import Link, Listener, Message, Settings
from aiordd.executors.local import LocalExecutor, hash_identity, usable_cores
from aiordd.executors.worker import RUNNING

# The flags are 64-bit slots that both processes map: RUNNING, READY, then streams to stop.
FLAG_BYTES = 4096
READY = 1
# Ignored by default, so it cannot kill a worker that is still starting.
STOP_SIGNAL = signal.SIGURG

_SIGNAL_AFTER = 0.03
_KILL_PLAIN_CODE_AFTER = 0.4
_KILL_ANYTHING_AFTER = 3.0
_CLOSE_SECONDS = 5.0
_BOOT = "import sys; sys.path[:] = sys.argv[6:]; from aiordd.executors.process_main import main; main()"


def stop_slot(stream_id: int) -> int:
    return 2 + stream_id % (FLAG_BYTES // 8 - 2)


def pack(message: Message) -> bytes:
    # File names and printed text may hold lone surrogates.
    return msgpack.packb(message, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def unpacker() -> Any:
    return msgpack.Unpacker(max_buffer_size=0, unicode_errors="surrogatepass", read_size=1 << 16)


def log_levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    return {"": logging.root.level} | {
        name: level for name, it in loggers if (level := getattr(it, "level", 0))
    }


class WorkerProcess(Link, asyncio.Protocol):
    def __init__(self, folder: str, settings: Settings, boot: str = _BOOT) -> None:
        self._loop = asyncio.get_running_loop()
        self._unpacker = unpacker()
        self._surroundings: object = None
        self._killed_for: int | None = None
        self._disconnected = asyncio.Event()
        self._transport: Any = None
        self._socket, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        try:
            with tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else None) as flags:
                flags.truncate(FLAG_BYTES)
                self._flags = memoryview(mmap.mmap(flags.fileno(), FLAG_BYTES)).cast("q")
                shared = [theirs.fileno(), watched, flags.fileno()]
                path = [*map(str, sys.path), os.path.dirname(os.path.dirname(PACKAGE_FOLDER))]
                # Not asyncio's subprocesses, whose child watcher may take the host's SIGCHLD.
                self._process = subprocess.Popen(
                    [sys.executable, "-c", boot, *map(str, [*shared, settings.memory, folder]), *path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=shared,
                    process_group=0,
                    env={**os.environ, "PYTHONHASHSEED": str(settings.hash_seed)},
                )
        except BaseException:
            self._socket.close()
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(watched)
        self.pid = self._process.pid
        self.id = f"process-{self.pid}"

    async def connect(self, joined: Callable[[Link], Callable[[Message], None]]) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=self._socket)
        self._receive = joined(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for message in self._unpacker:
            self._receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._disconnected.set()

    def send(self, message: Message) -> None:
        if self._transport.is_closing():
            return
        if message[0] == wire.OPEN and (now := self.surroundings()) != self._surroundings:
            self._surroundings = now
            self._transport.write(pack([wire.CONFIGURE, *now]))
        self._transport.write(pack(message))

    def surroundings(self) -> list[Any]:
        """What a worker follows as the driver changes it: the import path, folder and log levels."""
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = "/"
        return [[*map(str, sys.path)], folder, log_levels()]

    def interrupt(self, stream_id: int, ended: asyncio.Future[Any], stuck: float = 0.0) -> None:
        def look() -> None:
            if ended.done() or self._disconnected.is_set():
                return
            running = self._flags[RUNNING]
            if self.busy_elsewhere([stream_id]):
                self.interrupt(stream_id, ended)  # Another job's call is in the way, and may finish.
            elif stuck > (_KILL_PLAIN_CODE_AFTER if running else _KILL_ANYTHING_AFTER):
                self._killed_for = stream_id
                self.kill()
            else:
                self._flags[stop_slot(stream_id)] = stream_id
                self._process.send_signal(STOP_SIGNAL)
                self.interrupt(stream_id, ended, stuck + _SIGNAL_AFTER)

        self._loop.call_later(_SIGNAL_AFTER, look)

    def busy_elsewhere(self, stream_ids: Container[int]) -> bool:
        running = self._flags[RUNNING]
        return not self.started or (running != 0 and running not in stream_ids)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def started(self) -> bool:
        return bool(self._flags[READY])

    async def departure(self) -> tuple[str, int | None]:
        """Waits for the worker to die. Returns why, and the stream that is to blame if that is known."""
        await self._disconnected.wait()
        status = await self._reap()
        reason = f"exited with status {status}"
        if status < 0:
            reason = f"was killed by {signal.Signals(-status).name}"
        return reason, self._killed_for or self._flags[RUNNING] or None

    async def _reap(self) -> int:
        self.kill()
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.001)
        return status

    async def close(self) -> None:
        """Lets the worker leave its resources, and then makes sure that it is gone."""
        try:
            if self._transport is not None and not self._transport.is_closing():
                self._transport.write_eof()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS if self._surroundings else 0):
                        await self._disconnected.wait()
        finally:
            if self._process.returncode is None:
                self.kill()
                self._process.wait()
            self._socket.close() if self._transport is None else self._transport.abort()
            os.close(self._lifeline)


class ProcessExecutor(LocalExecutor):
    def __init__(self) -> None:
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, settings: Settings, listener: Listener) -> None:
        self.hash_identity = f"{hash_identity()}/{settings.hash_seed}"
        self.open_scratch(settings)
        for _ in range(settings.workers or usable_cores()):
            await self.add_worker(settings, listener)

    async def add_worker(self, settings: Settings, listener: Listener) -> None:
        loop = asyncio.get_running_loop()
        joined = loop.create_future()
        keeper = loop.create_task(self._keep(settings, listener, joined), context=contextvars.Context())
        self._keepers.append(keeper)
        await joined

    def spawn(self, settings: Settings) -> WorkerProcess:
        return WorkerProcess(self.store.folder, settings)

    async def _keep(self, settings: Settings, listener: Listener, joined: asyncio.Future[None]) -> None:
        """Keeps one worker alive."""
        delay = 0.0
        while True:
            started = False
            try:
                worker = self.spawn(settings)
                try:
                    worker.hosts = self.hosts
                    await worker.connect(listener.joined)
                    if not joined.done():
                        joined.set_result(None)
                    listener.left(worker, *await worker.departure())
                    started = worker.started
                finally:
                    await worker.close()
            except OSError as error:
                if not joined.done():
                    joined.set_exception(error)
                    return
                log.error("cannot start a worker: %s", error)
            delay = 0.0 if started else min(2 * delay + 0.05, 2.0)
            await asyncio.sleep(delay)

    async def close(self) -> None:
        await stop(*self._keepers)
        await super().close()
