"""Puts broadcasts and large functions where workers can read them, and removes them when dropped."""

import weakref
from collections.abc import Callable

from aiordd.core.lifetimes import Once
from aiordd.core.node_state import new_id
from aiordd.executors.base import Executor
from aiordd.shipping.serialized_node import BroadcastBlock
from aiordd.storage.blocks import Block


class BroadcastBlocks:
    def __init__(self, executor: Executor, soon: Callable[..., None], forget: Callable[[int], None]) -> None:
        self._executor = executor
        self._soon = soon
        self._forget = forget
        self._placing: dict[int, Once[Block]] = {}
        self._blocks: dict[int, Block] = {}

    async def place(self, broadcast: BroadcastBlock) -> Block:
        if broadcast.id not in self._placing:
            self._placing[broadcast.id] = Once()
            weakref.finalize(broadcast, self._soon, self._drop, broadcast.id).atexit = False
        if broadcast.id not in self._blocks:
            put = self._placing[broadcast.id].run(
                lambda: self._executor.put(f"blob-{new_id()}", broadcast.data, replaceable=True)
            )
            self._blocks[broadcast.id] = await put
        return self._blocks[broadcast.id]

    def lose(self, name: str) -> None:
        for broadcast_id, block in list(self._blocks.items()):
            if block.name == name:
                self._remove(broadcast_id)
                self._placing[broadcast_id] = Once()

    def lose_store(self, store: str) -> None:
        for block in [block for block in self._blocks.values() if block.store == store]:
            self.lose(block.name)

    def _remove(self, broadcast_id: int) -> None:
        if (block := self._blocks.pop(broadcast_id, None)) is not None:
            self._executor.remove(block.store, [block.name])

    def _drop(self, broadcast_id: int) -> None:
        del self._placing[broadcast_id]
        self._remove(broadcast_id)
        self._forget(broadcast_id)
