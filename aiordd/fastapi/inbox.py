"""Notices that a client has left, and keeps its request's body for whoever reads it.

ASGI has one channel for both, and a disconnect comes after the body. So the body is read ahead, to a limit.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.types import Message, Receive, Scope

from aiordd.core.lifetimes import TaskOwner, stop

# The usual status for a request whose client closed it. Only logs and middleware see it.
CLIENT_LEFT = 499

_READ_AHEAD = 1 << 20


class Inbox:
    """The only caller of a request's `receive`. It owns the read in flight and the disconnect watcher."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._ahead: deque[Message] = deque()
        self._size = 0
        self._reading: asyncio.Task[None] | None = None
        self._room = asyncio.Event()
        self._failure: Exception | None = None
        self._has_reader = self._answered = self._left = self._body_ended = self._broken = False

    @classmethod
    def of(cls, scope: Scope, receive: Receive) -> "Inbox":
        """A request has one, which its handler and its response share."""
        inbox: Inbox = scope.setdefault("aiordd.inbox", cls(receive))
        return inbox

    async def receive(self) -> Message:
        """Takes the place of the server's `receive`."""
        self._has_reader = True
        while not self._ahead:
            if self._failure is not None:
                raise self._failure
            if self._left:
                return {"type": "http.disconnect"}
            await self._next_message()
        message = self._ahead.popleft()
        self._size -= len(message.get("body", b""))
        self._room.set()
        return message

    def answered(self) -> None:
        """The response has begun. It may be endless, so an ignored body must no longer hide a disconnect."""
        self._answered = True
        self._room.set()

    @asynccontextmanager
    async def on_disconnect(self, callback: Callable[[], object]) -> AsyncIterator[None]:
        tasks = TaskOwner()
        try:
            await tasks.open()
            tasks.start(self._watch, callback)
            yield
        finally:
            await tasks.close()
            if self._body_ended:  # The read could now only take the disconnect from the response.
                await self.aclose()

    async def aclose(self) -> None:
        """Ends the read in flight."""
        if self._reading is not None:
            await stop(self._reading)

    async def _watch(self, callback: Callable[[], object]) -> None:
        while not self._left:
            if self._broken:
                return
            if self._size < _READ_AHEAD:
                await self._next_message()
            elif self._answered and not self._has_reader:
                self._ahead.clear()
                self._size = 0
                self._failure = RuntimeError("a large body must be read from before the response begins")
            else:
                self._room.clear()
                await self._room.wait()
        callback()

    async def _next_message(self) -> None:
        """The read outlives a cancelled caller, since middleware drops a chunk whose read is cancelled."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.wait([self._reading])

    async def _read(self) -> None:
        try:
            message = await self._receive()
        except Exception as error:  # Such as middleware's refusal of a large body. It is the reader's.
            self._failure, self._broken = error, True
            return
        if message["type"] == "http.disconnect":
            self._left = True
            return
        self._body_ended = not message.get("more_body", False)
        if self._failure is None:
            self._ahead.append(message)
            self._size += len(message.get("body", b""))
