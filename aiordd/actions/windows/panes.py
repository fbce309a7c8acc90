"""Where the records of open windows are kept: in memory up to a bound, and then in blocks.

A pane is the records that belong to the same run of windows. Sliding windows share panes, so each record is
stored once.
"""

import heapq
import weakref
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

import msgpack

from aiordd.core.lifetimes import finish
from aiordd.core.node_state import new_id
from aiordd.driver.env import DriverEnv
from aiordd.nodes.windows.records import PaneBlock

_BLOCK_BYTES = 1 << 20
# What Python spends on holding a frame.
_FRAME_OVERHEAD = 128


@dataclass(eq=False, slots=True)
class _Pane:
    last: int
    blocks: list[PaneBlock] = field(default_factory=list)
    # Not yet in a block, each with its partition.
    frames: list[tuple[int, bytes]] = field(default_factory=list)
    buffered: int = 0


class Panes:
    """One feed's panes. Only one task may use it."""

    def __init__(self, env: DriverEnv) -> None:
        self._env = env
        self._budget = env.settings.memory // 8
        self._buffered = 0
        # By first and last window, with a heap of those keys: panes of which no window has been taken.
        self._open: dict[tuple[int, int], _Pane] = {}
        self._order: list[tuple[int, int]] = []
        # Panes of the window that was taken last, which the one after it has too.
        self._shared: list[_Pane] = []
        self._taken = 0

    @property
    def next_window(self) -> int | None:
        """The first window that has records and has not been taken."""
        return self._taken + 1 if self._shared else self._order[0][0] if self._order else None

    async def add(self, first: int, last: int, partition: int, frame: bytes) -> None:
        if (pane := self._open.get((first, last))) is None:
            pane = self._open[first, last] = _Pane(last)
            heapq.heappush(self._order, (first, last))
        pane.frames.append((partition, frame))
        pane.buffered += len(frame) + _FRAME_OVERHEAD
        self._buffered += len(frame) + _FRAME_OVERHEAD
        if pane.buffered >= _BLOCK_BYTES:
            await self._write(pane)
        if self._buffered > self._budget:
            largest_last = sorted(self._open.values(), key=attrgetter("buffered"))
            while self._buffered > self._budget // 2:
                await self._write(largest_last.pop())

    async def take(self, window: int) -> list[PaneBlock]:
        """The blocks of `next_window`, which must have closed."""
        while self._order and self._order[0][0] <= window:
            self._shared.append(self._open.pop(heapq.heappop(self._order)))
            await self._write(self._shared[-1])
        blocks = [block for pane in self._shared for block in pane.blocks]
        self._shared, self._taken = [pane for pane in self._shared if pane.last > window], window
        return blocks

    def clear(self) -> None:
        self._open, self._order, self._shared = {}, [], []

    async def _write(self, pane: _Pane) -> None:
        if pane.frames:
            data = msgpack.packb([frame for _, frame in sorted(pane.frames, key=itemgetter(0))])
            self._buffered -= pane.buffered
            pane.frames, pane.buffered = [], 0
            pane.blocks.append(await finish(_put(self._env, data)))


async def _put(env: DriverEnv, data: bytes) -> PaneBlock:
    block = await env.executor.put(f"pane-{new_id()}", data)
    owner = PaneBlock(block, len(data))
    weakref.finalize(owner, env.soon, env.executor.remove, block.store, [block.name]).atexit = False
    return owner
