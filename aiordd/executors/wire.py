"""The protocol between the driver and a worker: remote async generators, in either direction.

The reader sends `Open` with a request and a window, `Credit` as it uses frames up, and `Close` if it leaves
early. The server sends a `Frame` for each credit, and always one `End`, with an error or without.
Between processes, a message is a msgpack array: the name of its class, and then its fields.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar

import msgpack

from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import abandon
from aiordd.core.node_state import new_id
from aiordd.core.task import InputFile, TaskContext
from aiordd.executors.base import Message
from aiordd.shipping.exceptions import unpack_error
from aiordd.storage.codec import Framer, decode

T = TypeVar("T")


class InputFailedError(Exception):
    """Stands for an error on the loop while it passes through a worker. The driver keeps the original."""


class Open(NamedTuple):
    stream: int
    # To a worker, a `TaskDescription`. From one, a `Read` or a `Skip`, tagged.
    request: Any
    window: int


class Frame(NamedTuple):
    stream: int
    data: bytes
    input_file: Any
    # The path that its records are from, if they are known to share one.
    record_file: str | None


class Credit(NamedTuple):
    stream: int
    frames: int


class Close(NamedTuple):
    stream: int


class Progress(NamedTuple):
    stream: int
    report: Any


class End(NamedTuple):
    stream: int
    report: Any
    # A packed error; None once all has been sent; empty if it was stopped before that.
    error: list[Any] | None
    # The stream's only `Frame`, if it was held back.
    frame: Any = None


# To a worker: what it follows as the driver changes it, a broadcast or resource to release, and module state.
class Configure(NamedTuple):
    path: list[str]
    folder: str | None
    log_levels: dict[str, int]


class Forget(NamedTuple):
    id: int


class State(NamedTuple):
    stream: int
    pickled: bytes


# From a worker: what its functions print and log, and what the task on the stream `task` asks of the driver.
class Print(NamedTuple):
    file: str
    text: str


class Log(NamedTuple):
    record: dict[str, Any]


class Read(NamedTuple):
    task: int
    node_id: int
    split_index: int


class Skip(NamedTuple):
    task: int
    policy_id: int
    record: bytes
    error: list[Any]


_KINDS: dict[str, Callable[..., Message]] = {
    kind.__name__: kind
    for kind in (Open, Frame, Credit, Close, Progress, End, Configure, Forget, State, Print, Log, Read, Skip)
}


def tagged(message: Message) -> Sequence[Any]:
    return (type(message).__name__, *message)


def named(array: Sequence[Any]) -> Any:
    kind, *fields = array
    return _KINDS[kind](*fields)


def pack(array: Sequence[Any]) -> bytes:
    # File names and printed text may hold lone surrogates.
    return msgpack.packb(array, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def unpacker() -> Any:
    return msgpack.Unpacker(max_buffer_size=0, unicode_errors="surrogatepass", read_size=1 << 16)


class Incoming:
    """A stream that this side reads."""

    def __init__(self, peer: "Peer", request: Any, window: int) -> None:
        self.id = new_id()
        self._peer = peer
        self._window = window
        self._frames: deque[Frame] = deque()
        self._arrived = asyncio.Event()
        self._closed = False
        self.error: BaseException | None = None
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # What the server last said about its work.
        self.report: Any = None
        # The frame that the latest batch came in.
        self.frame = b""
        peer.incoming[self.id] = self
        peer.send(Open(self.id, request, window))

    def deliver(self, frame: Frame) -> None:
        if not self._closed:
            self._frames.append(frame)
            self._arrived.set()

    def end(self, error: BaseException | None) -> None:
        del self._peer.incoming[self.id]
        self.error = error
        self.ended.set_result(None)
        self._arrived.set()

    def close(self) -> None:
        if not self._closed and not self.ended.done():
            self._peer.send(Close(self.id))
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
                _, self.frame, input_file, record_file = self._frames.popleft()
                if input_file:
                    task.input_file = InputFile(*input_file)
                task.record_files.arrive(record_file)
                yield decode(self.frame)
                used += 1
                if 2 * used >= self._window and not self.ended.done():
                    self._peer.send(Credit(self.id, used))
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
        self.error: list[Any] | None = []
        self._held: Frame | None = None

    def start(self, work: Coroutine[Any, Any, T], context: contextvars.Context) -> asyncio.Task[T]:
        self.task = task = asyncio.get_running_loop().create_task(work, context=context)
        task.add_done_callback(self.end)
        return task

    def end(self, _: object = None) -> None:
        # The task's context leads back here, and that cycle would keep its functions and records.
        self.task = None
        self._peer.outgoing.pop(self.id, None)
        self._peer.send(End(self.id, self.report, self.error, self._held))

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

    async def send_all(
        self, batches: Batches[Any], task: TaskContext, framer: Framer, *, may_hold: bool = False
    ) -> None:
        """With `may_hold`, the reader has no use for a frame before the end, so a lone one goes with that."""
        async with aclosing(framer.all_frames(batches)) as frames:
            async for data, _ in frames:
                if self._held is not None:
                    self._peer.send(self._held)
                frame = Frame(self.id, data, task.input_file, task.record_files.in_hand)
                if may_hold:
                    self._held, may_hold = frame, False
                else:
                    self._held = None
                    self._peer.send(frame)
                self._credit -= 1
                # Before the next batch is made, not after: its calls may cost money.
                while not self._credit:
                    self._granted.clear()
                    await self._granted.wait()
                await task.pause()


class Peer:
    """One end of a connection. It passes each message to its stream, and the rest to `on_other`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self.send = send
        self.incoming: dict[int, Incoming] = {}
        self.outgoing: dict[int, Outgoing] = {}

    def serve(self, stream: Outgoing, request: Any) -> None:
        """Calls `stream.start` or `stream.end`."""
        raise NotImplementedError

    def on_other(self, message: Message) -> None:
        """Also gets what comes for a stream that has ended."""
        raise NotImplementedError

    def receive(self, message: Message) -> None:
        match message:
            case Open(stream, request, window):
                self.outgoing[stream] = Outgoing(self, stream, window)
                self.serve(self.outgoing[stream], request)
            case Frame(stream) if stream in self.incoming:
                self.incoming[stream].deliver(message)
            case End(stream, report, error, frame) if stream in self.incoming:
                if frame is not None:
                    self.incoming[stream].deliver(Frame(*frame))
                self.incoming[stream].report = report
                stopped = None if error is None else asyncio.CancelledError()
                self.incoming[stream].end(unpack_error(error) if error else stopped)
            case Progress(stream, report) if stream in self.incoming:
                self.incoming[stream].report = report
            case Credit(stream, frames) if stream in self.outgoing:
                self.outgoing[stream].grant(frames)
            case Close(stream) if stream in self.outgoing:
                self.outgoing[stream].close()
            case _:
                self.on_other(message)
