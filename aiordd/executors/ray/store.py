"""A worker's view of the cluster's blocks. Its node's actor fetches those that are on other nodes."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import islice
from typing import Any

import msgpack

from aiordd.core.errors import BlockLostError
from aiordd.executors import wire
from aiordd.executors.ray.messages import END_OF_BLOCK, FETCH, LOST
from aiordd.storage.blocks import Block, BlockStore

# A reader holds at most two answers from each of these many nodes, which share the bytes between them.
# Ray charges mostly by the answer, so large ones are cheaper.
_STORES_AT_ONCE = 8
_BYTES_AT_ONCE = 4 << 20
_BLOCKS_PER_FETCH = 512


def answer_fetch(store: BlockStore, blocks: list[Any], segment: int, first_frame: int, enough: int) -> bytes:
    """The blocks' frames, in order, until there are `enough` bytes."""
    items: list[bytes | int] = []
    size = 0
    try:
        for block in blocks:
            for frame in store.read_local(Block(*block), segment, first_frame):
                if size >= enough:
                    return bytes(msgpack.packb(items))
                items.append(frame)
                size += len(frame)
            items.append(END_OF_BLOCK)
            first_frame = 0
    except BlockLostError:
        items.append(LOST)
    return bytes(msgpack.packb(items))


class _Feed:
    """The frames of some blocks of one other node, fetched one answer ahead of the reader."""

    def __init__(self, peer: wire.Peer, blocks: list[Block], segment: int, enough: int) -> None:
        self._peer = peer
        self._unfetched = deque(blocks)
        self._segment = segment
        self._enough = enough
        self._first_frame = 0
        self._items: deque[bytes | int] = deque()
        self._ask()

    def _ask(self) -> None:
        blocks = list(islice(self._unfetched, _BLOCKS_PER_FETCH))
        request = [FETCH, blocks[0].store, blocks, self._segment, self._first_frame, self._enough]
        self._asked = wire.Incoming(self._peer, request, 1)

    async def _receive(self) -> None:
        await asyncio.shield(self._asked.ended)
        answer, self._asked.report = self._asked.report, None
        self._items += msgpack.unpackb(answer) if answer else [LOST]
        for item in self._items:
            self._first_frame += 1
            if item == END_OF_BLOCK:
                self._unfetched.popleft()
                self._first_frame = 0
        if self._unfetched and self._items[-1] != LOST:
            self._ask()

    async def next_frame(self, block: Block) -> bytes | None:
        """None at the end of `block`."""
        if not self._items:
            await self._receive()
        item = self._items.popleft()
        if item == LOST:
            raise BlockLostError(block.name)
        return item if isinstance(item, bytes) else None


def _groups(blocks: Iterable[Block]) -> Iterator[tuple[list[Block], dict[str, list[Block]]]]:
    """Runs of blocks that are in few stores, in order and by store."""
    group: list[Block] = []
    by_store: dict[str, list[Block]] = {}
    for block in blocks:
        if block.store not in by_store and len(by_store) == _STORES_AT_ONCE:
            yield group, by_store
            group, by_store = [], {}
        group.append(block)
        by_store.setdefault(block.store, []).append(block)
    yield group, by_store


class ClusterStore(BlockStore):
    def attach(self, worker: wire.Peer) -> None:
        self._peer = worker

    def read(self, block: Block, segment: int) -> AsyncGenerator[bytes, None]:
        return self.read_all([block], segment)

    async def read_all(self, blocks: Iterable[Block], segment: int) -> AsyncGenerator[bytes, None]:
        for group, by_store in _groups(blocks):
            by_store.pop(self.id, None)
            share = _BYTES_AT_ONCE // (len(by_store) or 1)
            feeds = {store: _Feed(self._peer, some, segment, share) for store, some in by_store.items()}
            for block in group:
                if block.store == self.id:
                    for frame in self.read_local(block, segment):
                        yield frame
                else:
                    while (fetched := await feeds[block.store].next_frame(block)) is not None:
                        yield fetched
