"""The watermark: the time that a feed has reached, by which its windows close.

Policy:
- It is the least of the partitions' greatest times. One that has not begun holds it back, and one that has
  ended does not.
- Nor does a quiet one, which has given nothing for `idle`.
- While all are quiet, it runs on with the clock from the greatest time of all.
"""

import heapq
from collections.abc import Callable
from time import monotonic_ns

from aiordd.nodes.windows.times import FOREVER, SECOND


class Watermarks:
    """Times are in microseconds. Call `tick` at least once in each `interval`."""

    def __init__(self, partitions: int, idle: int, may_be_quiet: Callable[[int], bool]) -> None:
        self.interval = min(max(idle // 10, 1000), SECOND // 4)
        self._idle = idle
        self._may_be_quiet = may_be_quiet
        # Of the partitions that have not ended: the greatest time, and when it last gave something.
        self._newest = dict.fromkeys(range(partitions), -FOREVER)
        self._heard: dict[int, int] = {}
        # A heap of those not known to be quiet, by a time that is updated when it comes to the top.
        self._least = [(-FOREVER, partition) for partition in range(partitions)]
        self._quiet: set[int] = set()
        self._greatest = -FOREVER
        self._last_heard = self._listened = 0
        self._ticked = monotonic_ns() // 1000

    def tick(self) -> None:
        """A longer gap means that the feed or the loop was held up, when a partition could not be heard."""
        before, self._ticked = self._ticked, monotonic_ns() // 1000
        self._listened += min(self._ticked - before, 2 * self.interval)

    def report(self, partition: int, newest: int) -> None:
        if newest == FOREVER:
            del self._newest[partition]
            return
        self._newest[partition], self._greatest = newest, max(self._greatest, newest)
        self._heard[partition] = self._last_heard = self._listened
        if partition in self._quiet:
            self._quiet.remove(partition)
            heapq.heappush(self._least, (newest, partition))

    def current(self) -> int:
        now, least = self._listened, self._least
        while least:
            time, partition = least[0]
            if partition not in self._newest:
                heapq.heappop(least)
            elif now - self._heard.get(partition, now) >= self._idle and self._may_be_quiet(partition):
                self._quiet.add(heapq.heappop(least)[1])
            elif time < self._newest[partition]:
                heapq.heapreplace(least, (self._newest[partition], partition))
            else:
                return time
        if not self._newest:
            return 8 * FOREVER
        return self._greatest + max(now - self._last_heard - self._idle, 0)
