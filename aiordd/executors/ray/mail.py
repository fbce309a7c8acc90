"""What passes between the driver and a worker actor: msgpack arrays, one batch at a time each way."""

import asyncio
from typing import Any

from aiordd.executors import wire

# Either way: [MESSAGE, pid, a tagged message].
MESSAGE = "message"
# To the actor: [STORE_LOST, store], and [LEAVE], after which its mail ends with an empty batch.
STORE_LOST, LEAVE = "store lost", "leave"
# From it, as its process starts and dies: [JOINED, pid] and [LEFT, reason, culprit].
JOINED, LEFT = "joined", "left"

# Small enough to copy within a slice of the driver's loop.
PIECE_BYTES = 1 << 20


class Outbox:
    """What comes while a batch is on its way makes the next batch."""

    def __init__(self) -> None:
        self.waiting = bytearray()
        self._changed = asyncio.Event()
        self._closed = False

    def send(self, *array: Any) -> None:
        self.waiting += wire.pack(array)
        self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def take(self) -> bytes:
        while not (self.waiting or self._closed):
            self._changed.clear()
            await self._changed.wait()
        batch = bytes(self.waiting[:PIECE_BYTES])
        del self.waiting[:PIECE_BYTES]
        return batch
