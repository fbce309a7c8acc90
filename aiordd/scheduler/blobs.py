"""Puts broadcasts and large functions where workers can read them, and removes them when dropped."""

import weakref
from collections.abc import Callable

from aiordd.core.lifetimes import Once
from aiordd.core.node import new_id
from aiordd.executors.base import Executor
from aiordd.shipping.parcel import Blob
from aiordd.storage.blocks import Block


class Blobs:
    def __init__(self, executor: Executor, soon: Callable[..., None], forget: Callable[[int], None]) -> None:
        self._executor = executor
        self._soon = soon
        self._forget = forget
        self._placing: dict[int, Once[Block]] = {}
        self._blocks: dict[int, Block] = {}

    async def place(self, blob: Blob) -> Block:
        if blob.id not in self._placing:
            self._placing[blob.id] = Once()
            weakref.finalize(blob, self._soon, self._drop, blob.id).atexit = False
        if blob.id not in self._blocks:
            put = self._placing[blob.id].run(lambda: self._executor.put(f"blob-{new_id()}", blob.data))
            self._blocks[blob.id] = await put
        return self._blocks[blob.id]

    def lose(self, name: str) -> None:
        for blob_id, block in list(self._blocks.items()):
            if block.name == name:
                self._remove(blob_id)
                self._placing[blob_id] = Once()

    def _remove(self, blob_id: int) -> None:
        if (block := self._blocks.pop(blob_id, None)) is not None:
            self._executor.remove(block.store, [block.name])

    def _drop(self, blob_id: int) -> None:
        del self._placing[blob_id]
        self._remove(blob_id)
        self._forget(blob_id)
