"""The life of a worker process."""

import asyncio
import contextlib
import fcntl
import gc
import io
import logging
import mmap
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, MutableSequence
from types import FrameType
from typing import Any

from aiordd.core.errors import PACKAGE_FOLDER
from aiordd.core.pacing import SLICE, Ticker
from aiordd.core.task import current_task
from aiordd.executors import wire
from aiordd.executors.base import Message
from aiordd.executors.worker import FLAG_BYTES, READY, RUNNING, STOP_SIGNAL, Worker, WorkerTask, stop_slot
from aiordd.storage.blocks import BlockStore, LocalStore

_ASYNCIO_FOLDER = os.path.dirname(asyncio.__file__)


class _Printed(io.TextIOBase):
    """Passes whole lines to the driver's own `sys.stdout` or `sys.stderr`, wherever they lead."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[Message], None], name: str) -> None:
        self._send, self._name, self._pending = send, name, ""
        self.buffer = getattr(sys, name).buffer

    def write(self, text: str) -> int:
        self._pending += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._pending:
            text, self._pending = self._pending, ""
            self._send(wire.Print(self._name, text))

    def fileno(self) -> int:
        return int(self.buffer.fileno())


class _Logged(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)
            plain = {
                name: value for name, value in vars(record).items() if type(value) in (str, int, float, bool)
            }
            self._send(wire.Log({**plain, "msg": record.message}))
        except Exception:
            self.handleError(record)


def _interrupt(flags: MutableSequence[int], frame: FrameType | None) -> None:
    task = current_task.get()
    if not isinstance(task, WorkerTask) or task.interrupted or task.stream.closed or frame is None:
        return
    if flags[stop_slot(task.stream.id)] != task.stream.id:
        return
    # The engine soon reads the `Close` message by itself, and a half-imported module would stay broken.
    protected = PACKAGE_FOLDER if flags[RUNNING] else (PACKAGE_FOLDER, _ASYNCIO_FOLDER)
    importing = any(outer.f_code.co_name == "_find_and_load" for outer, _ in traceback.walk_stack(frame))
    if not importing and not frame.f_code.co_filename.startswith(protected):
        task.interrupted = True
        raise asyncio.CancelledError


def _die_with_parent(lifeline: int) -> None:
    # When the parent's end closes, Linux sends SIGIO, which kills even a C call that holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    # For macOS, and for a parent whose forked children keep its end open.
    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


def _tick_by_cpu_time(ticker: Ticker) -> None:
    """The ticker's thread can wait long for the GIL behind code that drops it and takes it straight back."""
    signal.signal(signal.SIGVTALRM, lambda *_: setattr(ticker, "due", True))
    signal.siginterrupt(signal.SIGVTALRM, False)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * SLICE, 2 * SLICE)


async def _serve(connection: socket.socket, store: BlockStore, memory: int, flags: Any) -> None:
    sending = threading.RLock()

    def send(message: Message) -> None:
        # It blocks, so that nothing waits in a buffer while a long call holds the loop.
        data = wire.pack(wire.tagged(message))
        with sending, contextlib.suppress(OSError):
            connection.sendall(data)

    worker = Worker(send, store, memory, flags)
    store.attach(worker)
    _tick_by_cpu_time(worker.ticker)
    sys.stdout, sys.stderr = _Printed(send, "stdout"), _Printed(send, "stderr")
    logging.root.addHandler(_Logged(send))
    loop, messages, closed = asyncio.get_running_loop(), wire.unpacker(), asyncio.Event()

    def read() -> None:
        try:
            data = connection.recv(1 << 18)
        except OSError:
            data = b""
        if not data:
            loop.remove_reader(connection)
            closed.set()
        messages.feed(data)
        for message in messages:
            worker.receive(wire.named(message))

    loop.add_reader(connection, read)
    flags[READY] = 1
    await closed.wait()
    await worker.close()
    sys.stdout.flush()
    sys.stderr.flush()


def main(make_store: Callable[[str], BlockStore] = LocalStore) -> None:
    socket_fd, lifeline, flags_fd, memory = map(int, sys.argv[1:5])
    for descriptor in (socket_fd, lifeline, flags_fd):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    connection = socket.socket(fileno=socket_fd)
    connection.setblocking(True)
    # A forked child that kept it open would hide this worker's death.
    os.register_at_fork(after_in_child=connection.close)
    flags: Any = memoryview(mmap.mmap(flags_fd, FLAG_BYTES)).cast("q")
    signal.signal(STOP_SIGNAL, lambda _, frame: _interrupt(flags, frame))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The driver's loop goes first when the cores are full.
    os.nice(5)
    sys.setswitchinterval(SLICE)
    # Records are rarely cyclic, and by default the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()
    store = make_store(sys.argv[5])
    del sys.argv[1:]
    asyncio.new_event_loop().run_until_complete(_serve(connection, store, memory, flags))
    os._exit(0)
