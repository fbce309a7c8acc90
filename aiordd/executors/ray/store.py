"""A worker's view of the cluster's blocks. Its actor fetches those that are on other nodes."""

import asyncio
import functools
import io
import mmap
import os
import struct
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import islice
from typing import Any

from aiordd.core.errors import BlockLostError
from aiordd.executors import wire
from aiordd.storage.blocks import Block, BlockStore, Segment

# The tag of a worker's request to its actor for blocks: [FETCH, store, segments, first frame, enough bytes].
FETCH = "fetch"
# In the answer, each frame follows its length. In place of a length there may be one of the two marks.
_HEAD = struct.Struct("<q")
END_OF_SEGMENT, LOST = -1, -2

# A reader holds at most two answers from each of these many nodes, which share the bytes between them.
# Ray charges mostly by the answer, so large ones are cheaper.
_STORES_AT_ONCE = 8
_MOST_BYTES_AT_ONCE = 8 << 20
_SEGMENTS_PER_FETCH = 512
_LONGEST_GROUP = _STORES_AT_ONCE * _SEGMENTS_PER_FETCH


def answer_fetch(store: BlockStore, segments: list[Any], first_frame: int, enough: int) -> bytes:
    """The segments' frames, in order, until there are `enough` bytes."""
    answer = io.BytesIO()
    try:
        for block, segment in segments:
            for frame in store.read_local(Block(*block), segment, first_frame):
                if answer.tell() > enough:
                    return answer.getvalue()
                answer.writelines([_HEAD.pack(len(frame)), frame])
            answer.write(_HEAD.pack(END_OF_SEGMENT))
            first_frame = 0
    except BlockLostError:
        answer.write(_HEAD.pack(LOST))
    return answer.getvalue()


def _items(path: str | None) -> list[memoryview | int]:
    """The actor leaves each answer in a file, which costs less than its socket would."""
    if path is None:
        return [LOST]
    with open(path, "rb") as file:
        os.unlink(path)
        answer = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    items: list[memoryview | int] = []
    start = 0
    while start < len(answer):
        (head,) = _HEAD.unpack_from(answer, start)
        start += _HEAD.size + max(head, 0)
        items.append(head if head < 0 else answer[start - head : start])
    return items


class _Feed:
    """The frames of some segments on one other node, fetched one answer ahead of the reader."""

    def __init__(self, peer: wire.Peer, segments: list[Segment], enough: int) -> None:
        self._peer = peer
        self._unfetched = deque(segments)
        self._enough = enough
        self._first_frame = 0
        self._items: deque[memoryview | int] = deque()
        self._ask()

    def _ask(self) -> None:
        segments = list(islice(self._unfetched, _SEGMENTS_PER_FETCH))
        request = [FETCH, segments[0][0].store, segments, self._first_frame, self._enough]
        asked = self._asked = wire.Incoming(self._peer, request, 1)
        answer = self._answer = functools.cache(lambda: _items(asked.report))
        asked.ended.add_done_callback(lambda _: answer())  # The file must go even if the reader has.

    async def _receive(self) -> None:
        await asyncio.shield(self._asked.ended)
        if self._asked.error is not None:
            raise self._asked.error
        self._items += self._answer()
        for item in self._items:
            self._first_frame += 1
            if item == END_OF_SEGMENT:
                self._unfetched.popleft()
                self._first_frame = 0
        if self._unfetched and self._items[-1] != LOST:
            self._ask()

    async def next_frame(self, block: Block) -> bytes | None:
        """None at the end of the segment, which is in `block`."""
        if not self._items:
            await self._receive()
        item = self._items.popleft()
        if item == LOST:
            raise BlockLostError(block.name)
        return None if isinstance(item, int) else bytes(item)


def _groups(segments: Iterable[Segment]) -> Iterator[tuple[list[Segment], dict[str, list[Segment]]]]:
    """Runs of segments that are in few stores, in order and by store."""
    group: list[Segment] = []
    by_store: dict[str, list[Segment]] = {}
    for segment in segments:
        store = segment[0].store
        if (store not in by_store and len(by_store) == _STORES_AT_ONCE) or len(group) == _LONGEST_GROUP:
            yield group, by_store
            group, by_store = [], {}
        group.append(segment)
        by_store.setdefault(store, []).append(segment)
    yield group, by_store


class ClusterStore(BlockStore):
    """Reads this node's blocks from disk, and asks the worker's actor for the others."""

    def __init__(self, store_id: str, memory: int, folder: str) -> None:
        super().__init__(store_id, folder)
        self._bytes_at_once = min(memory // 32, _MOST_BYTES_AT_ONCE)

    def attach(self, worker: wire.Peer) -> None:
        self._peer = worker

    async def read_all(self, segments: Iterable[Segment]) -> AsyncGenerator[bytes | None, None]:
        for group, by_store in _groups(segments):
            by_store.pop(self.id, None)
            share = self._bytes_at_once // (len(by_store) or 1)
            feeds = {store: _Feed(self._peer, some, share) for store, some in by_store.items()}
            for block, segment in group:
                if block.store == self.id:
                    for frame in self.read_local(block, segment):
                        yield frame
                else:
                    while (fetched := await feeds[block.store].next_frame(block)) is not None:
                        yield fetched
                yield None
