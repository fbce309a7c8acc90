"""Notices generators that wait for their turn behind endless ones, which would leave every window short.

No generator says whether it will end. So a queue of them is an error once it has not moved for a while.
"""

from collections.abc import Iterable
from typing import NamedTuple

from aiordd.core.errors import CallSite
from aiordd.nodes.windows.times import SECOND

# Where generators have ended before, a delay is more likely a slow supplier than a subscription.
_MORE_PATIENCE = 30


class Queue(NamedTuple):
    """The generators of one step that wait, in one partition or in all."""

    step: CallSite
    node_id: int
    partition: int | None
    # How many have ended before them.
    ended: int


class Starvation:
    """Times are in microseconds."""

    def __init__(self, idle: int) -> None:
        self._idle = idle
        self._since: dict[Queue, int] = {}

    def check(self, queues: Iterable[Queue], now: int) -> None:
        self._since = {queue: self._since.get(queue, now) for queue in queues}
        for queue, since in self._since.items():
            if now - since >= self._idle * (_MORE_PATIENCE if queue.ended else 1):
                way_out = "ordered=False and " * (queue.partition is not None)
                raise ValueError(
                    f"{queue.step} has kept generators waiting for {(now - since) / SECOND:.3g} s behind "
                    f"others that have not ended, so the windows lack their records. Give it {way_out}a "
                    "concurrency= that covers them all. If they do end, raise the idle= of windows."
                )
