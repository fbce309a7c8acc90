"""What passes between the driver, the gateway and the nodes. A node goes by the id of its store."""

from typing import Any, NamedTuple

from aiordd.core.errors import redact
from aiordd.executors.base import Settings

# The driver to the gateway: [CONNECT, a pickled Request], [DISCONNECT].
CONNECT, DISCONNECT = "connect", "disconnect"
# The driver to a node: [SEND, store, worker, message], [CALL, store, call id or None, method, arguments].
SEND, CALL = "send", "call"
# The gateway to the driver: [NODE_UP, store, hosts, cores], [NODE_DOWN, store], which nodes also hear,
# [UNUSABLE, reason] for a node, [READY] once all have been tried, and [FAILED, reason] if it cannot connect.
NODE_UP, NODE_DOWN, UNUSABLE, READY, FAILED = "up", "down", "unusable", "ready", "failed"
# A node to the driver: [JOINED, store, worker, pid], [SAID, worker, message],
# [LEFT, worker, reason, culprit], [ANSWER, call id, result, packed error].
JOINED, SAID, LEFT, ANSWER = "joined", "said", "left", "answer"

# Stands where a worker's request has its task's stream, and makes it a request to the node for blocks.
FETCH = "fetch"
# What the answer holds besides frames.
END_OF_SEGMENT, LOST = 0, 1


class Request(NamedTuple):
    address: str
    runtime_env: dict[str, Any]
    settings: Settings


def last_line(error: BaseException) -> str:
    """Ray's errors hold whole tracebacks, which end with the cause."""
    return redact(str(error).strip().rpartition("\n")[2]).rstrip(".") or type(error).__name__
