"""The protocol between the driver and a worker: remote async generators, in either direction.

The reader sends OPEN with a request and a window, CREDIT as it uses frames up, and CLOSE if it leaves
early. The server sends a FRAME for each credit, and always one END, with an error or without.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import abandon
from aiordd.core.node_state import new_id
from aiordd.core.task import InputFile, TaskContext
from aiordd.executors.base import Message
from aiordd.shipping.exceptions import unpack_error
from aiordd.storage.codec import Framer, decode

T = TypeVar("T")

# Streams, in both directions.
OPEN, FRAME, CREDIT, CLOSE, END, PROGRESS = range(6)
# To a worker: the driver's surroundings, a broadcast or resource to let go of, and a task's module state.
CONFIGURE, FORGET, STATE = range(6, 9)
# From a worker: what its functions print and log.
PRINT, LOG = range(9, 11)


def _error_of(packed: list[Any] | None) -> BaseException | None:
    if packed is None:
        return None
    return unpack_error(packed) if packed else asyncio.CancelledError()


class Incoming:
    """A stream that this side reads."""

    def __init__(self, peer: "Peer", request: Any, window: int) -> None:
        self.id = new_id()
        self._peer = peer
        self._window = window
        self._frames: deque[tuple[bytes, Any]] = deque()
        self._arrived = asyncio.Event()
        self._closed = False
        self.error: BaseException | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # What the server last said about its work.
        self.report: Any = None
        # The frame that the latest batch came in.
        self.frame = b""
        peer.incoming[self.id] = self
        peer.send([OPEN, self.id, request, window])

    def deliver(self, frame: bytes, input_file: Any) -> None:
        if not self._closed:
            self._frames.append((frame, input_file))
            self._arrived.set()

    def end(self, error: BaseException | None) -> None:
        del self._peer.incoming[self.id]
        self.error = error
        self.ended.set_result(None)
        self._arrived.set()

    def close(self) -> None:
        if not self._closed and not self.ended.done():
            self._peer.send([CLOSE, self.id])
            self._peer.on_close(self)
        self._closed = True
        self._frames.clear()

    async def batches(self, task: TaskContext) -> Batches[Any]:
        used = 0
        try:
            while self._frames or not self.ended.done():
                if not self._frames:
                    self._arrived.clear()
                    await self._arrived.wait()
                    continue
                await task.pause()
                frame, input_file = self._frames.popleft()
                if input_file:
                    task.input_file = InputFile(*input_file)
                self.frame = frame
                yield decode(frame)
                used += 1
                if 2 * used >= self._window and not self.ended.done():
                    self._peer.send([CREDIT, self.id, used])
                    used = 0
            if self.error is not None:
                error, self.error = self.error, None
                raise error
        finally:
            self.close()


class Outgoing:
    """A stream that this side serves."""

    def __init__(self, peer: "Peer", stream_id: int, credit: int) -> None:
        self.id = stream_id
        self._peer = peer
        self._credit = credit
        self._granted = asyncio.Event()
        self.closed = False
        self.task: asyncio.Task[Any] | None = None
        self.report: Any = None
        # A packed error; None once all has been sent; empty if it was stopped before that.
        self.error: list[Any] | None = []

    def start(self, work: Coroutine[Any, Any, T], context: contextvars.Context) -> asyncio.Task[T]:
        self.task = task = asyncio.get_running_loop().create_task(work, context=context)
        task.add_done_callback(self.end)
        return task

    def end(self, _: object = None) -> None:
        # The task's context leads back here, and that cycle would keep its functions and records.
        self.task = None
        self._peer.outgoing.pop(self.id, None)
        self._peer.send([END, self.id, self.report, self.error])

    def grant(self, credit: int) -> None:
        self._credit += credit
        self._granted.set()

    def close(self) -> None:
        if not self.closed and self.task is not None:
            self.closed = True
            abandon(self.task)

    @property
    def is_wanted(self) -> bool:
        return self._credit > 0

    async def send_all(self, batches: Batches[Any], task: TaskContext, framer: Framer) -> None:
        async with aclosing(framer.all_frames(batches)) as frames:
            async for frame, _ in frames:
                self._peer.send([FRAME, self.id, frame, task.input_file and list(task.input_file)])
                self._credit -= 1
                # Before the next batch is made, not after: its calls may cost money.
                while not self._credit:
                    self._granted.clear()
                    await self._granted.wait()
                await task.pause()


class Peer:
    """One end of a connection."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.incoming: dict[int, Incoming] = {}
        self.outgoing: dict[int, Outgoing] = {}

    def serve(self, stream: Outgoing, request: Any) -> None:
        """Calls `stream.start` or `stream.end`."""
        raise NotImplementedError

    def on_close(self, stream: Incoming) -> None:
        """This side has left a stream early."""

    def on_other(self, kind: int, *fields: Any) -> None:
        raise NotImplementedError

    def receive(self, message: Message) -> None:
        kind, stream_id, *fields = message
        if kind == OPEN:
            self.outgoing[stream_id] = Outgoing(self, stream_id, fields[1])
            self.serve(self.outgoing[stream_id], fields[0])
        elif kind in (CREDIT, CLOSE):
            if (served := self.outgoing.get(stream_id)) is not None:
                served.grant(*fields) if kind == CREDIT else served.close()
        elif kind in (FRAME, END, PROGRESS):
            if (stream := self.incoming.get(stream_id)) is None:
                return
            if kind == FRAME:
                stream.deliver(*fields)
            else:
                stream.report = fields[0]
                if kind == END:
                    stream.end(_error_of(fields[1]))
        else:
            self.on_other(*message)
