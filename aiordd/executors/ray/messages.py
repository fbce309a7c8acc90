"""What passes between the driver, the gateway and the nodes. A node goes by the id of its store."""

import asyncio
from typing import Any, NamedTuple

from aiordd.core.errors import redact
from aiordd.executors import wire
from aiordd.executors.base import Settings

# The driver to the gateway, first: [a pickled Request].
# The driver to a node: [SEND, store, worker, message], [CALL, store, call id or None, method, arguments].
SEND, CALL = "send", "call"
# The gateway to the driver: [NODE_UP, store, hosts, cores], [NODE_DOWN, store], which nodes also hear,
# [UNUSABLE, reason] for a node, [READY] once all have been tried, and [FAILED, reason] if it cannot connect.
NODE_UP, NODE_DOWN, UNUSABLE, READY, FAILED = "up", "down", "unusable", "ready", "failed"
# A node to the driver: [JOINED, store, worker, pid], [SAID, worker, message],
# [LEFT, worker, reason, culprit], [ANSWER, store, call id, result, packed error].
JOINED, SAID, LEFT, ANSWER = "joined", "said", "left", "answer"

# The tag of a worker's request to its node for blocks: [FETCH, store, segments, first frame, enough bytes].
FETCH = "fetch"
# What the answer holds besides frames.
END_OF_SEGMENT, LOST = 0, 1


class Request(NamedTuple):
    address: str
    runtime_env: dict[str, Any]
    settings: Settings


class Outbox:
    """Packed mail. What comes while a batch is on its way makes the next batch."""

    def __init__(self) -> None:
        self.waiting = bytearray()
        self._has_mail = asyncio.Event()

    def send(self, *array: Any) -> None:
        self.waiting += wire.pack(array)
        self._has_mail.set()

    async def take(self) -> bytes:
        await self._has_mail.wait()
        self._has_mail.clear()
        mail, self.waiting = bytes(self.waiting), bytearray()
        return mail


def last_line(error: BaseException) -> str:
    """Ray's errors hold whole tracebacks, which end with the cause."""
    return redact(str(error).strip().rpartition("\n")[2]).rstrip(".") or type(error).__name__
