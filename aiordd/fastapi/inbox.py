"""Notices that a client has left, and keeps its request's body for whoever reads it.

ASGI has one channel for both, and a disconnect comes after the body. So the body is read ahead, to a limit.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.types import Message, Receive, Scope

from aiordd.core.lifetimes import TaskOwner, abandon

# The usual status for a request whose client closed it. Only logs and middleware see it.
CLIENT_LEFT = 499

_READ_AHEAD = 1 << 20


class Inbox:
    """The only caller of a request's `receive`. It owns the task that watches for a disconnect."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._ahead: deque[Message] = deque()
        self._size = 0
        self._fetching = asyncio.Lock()
        self._room = asyncio.Event()
        self._failure: Exception | None = None
        self._has_reader = self._answered = self._left = False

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
            async with self._fetching:
                if not (self._ahead or self._failure or self._left):
                    await self._fetch()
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
            watching = tasks.start(self._watch, callback)
            try:
                yield
            finally:
                # At once, so that it begins no read: middleware drops a chunk whose read is cancelled.
                abandon(watching)
        finally:
            await tasks.close()

    async def _watch(self, callback: Callable[[], object]) -> None:
        while not self._left:
            if self._size < _READ_AHEAD:
                async with self._fetching:
                    if not (self._left or await self._fetch()):
                        return
            elif self._answered and not self._has_reader:
                self._ahead.clear()
                self._size = 0
                self._failure = RuntimeError("a large body must be read from before the response begins")
            else:
                self._room.clear()
                await self._room.wait()
        callback()

    async def _fetch(self) -> bool:
        """False if the channel has failed."""
        try:
            message = await self._receive()
        except Exception as error:  # Such as middleware's refusal of a large body. It is the reader's.
            self._failure = error
            return False
        if message["type"] == "http.disconnect":
            self._left = True
        elif self._failure is None:
            self._ahead.append(message)
            self._size += len(message.get("body", b""))
        return True
