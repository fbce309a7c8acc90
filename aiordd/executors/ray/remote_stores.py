"""The store actors, as the driver sees them: one on each node that has a worker or a block."""

import asyncio
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiordd.core.errors import WorkerLostError, log
from aiordd.core.lifetimes import TaskOwner
from aiordd.executors.ray.gateway import Actor, CallFailed, Gateway
from aiordd.executors.ray.mail import PIECE_BYTES
from aiordd.shipping.exceptions import unpack_error
from aiordd.storage.blocks import Block

_PUTS = 3


def name_prefix(node: str) -> str:
    """By which other contexts can tell where this one is. Every `Block` repeats it, so it is short."""
    return f"aiordd-{node[:6]}-"


@dataclass(eq=False)
class Store:
    node: str
    actor: Actor
    started: asyncio.Event = field(default_factory=asyncio.Event)
    failure: str | None = None
    folder: str = ""
    hosts: Sequence[str] = ()
    has_workers: bool = False
    # The blocks that came from the driver, and whether each is replaceable.
    put: dict[str, bool] = field(default_factory=dict)
    # False from when it is found to hold a task's block until one is removed.
    may_be_empty: bool = True


class RemoteStores:
    def __init__(
        self, tasks: TaskOwner, gateway: Callable[[], Gateway], on_gone: Callable[[Store], None]
    ) -> None:
        self.by_id: dict[str, Store] = {}
        self._tasks, self._gateway, self._on_gone = tasks, gateway, on_gone

    def on(self, node: str) -> Store:
        """With no node, a new store goes wherever Ray puts it."""
        for store in self.by_id.values():
            if store.node == node:
                return store
        store = Store(node, Actor(self._gateway(), name_prefix(node) + os.urandom(5).hex()))
        self.by_id[store.actor.name] = store
        self._tasks.start(self._keep, store)
        return store

    async def _keep(self, store: Store) -> None:
        try:
            store.node = await store.actor.create("store", {}, store.node or None)
            store.folder, store.hosts = await store.actor.call("start", store.actor.name)
            store.started.set()
            await store.actor.call("wait")
        except CallFailed as error:
            if store.failure is None and store.hosts:
                log.warning("node %s is lost; its tasks and blocks will be made again", store.hosts[0])
            self._drop(store, str(error))

    def _drop(self, store: Store, reason: str) -> None:
        if store.failure is None:
            store.failure = reason
            store.started.set()
            store.actor.end()
            del self.by_id[store.actor.name]
            self._on_gone(store)

    def drop_unused(
        self, with_workers: Container[Any], has_blocks: Callable[[str], bool], busy: bool
    ) -> None:
        for name, store in list(self.by_id.items()):
            store.has_workers = store in with_workers
            needed = store.has_workers or any(busy or not replaceable for replaceable in store.put.values())
            if store.may_be_empty and not needed:
                store.may_be_empty = False
                if not has_blocks(name):
                    self._drop(store, "it was empty")

    async def put(self, name: str, data: bytes, replaceable: bool) -> Block:
        """Beside a worker if there is one, so that other nodes can empty."""
        for _ in range(_PUTS):
            store = max(self.by_id.values(), key=lambda store: store.has_workers, default=None) or self.on("")
            store.put[name] = False
            try:
                await store.started.wait()
                for start in range(0, len(data), PIECE_BYTES):
                    await store.actor.call("append", name, data[start : start + PIECE_BYTES])
                block, error = await store.actor.call("seal", name)
                if error is not None:
                    raise unpack_error(error)
                store.put[name] = replaceable
                return Block(*block)
            except CallFailed as error:
                self._drop(store, str(error))
            except BaseException:
                self.remove(store.actor.name, [name])
                raise
        raise WorkerLostError(f"cannot store a block on the Ray cluster: {store.failure}")

    def remove(self, store_id: str, names: Sequence[str]) -> None:
        if (store := self.by_id.get(store_id)) is not None:
            for name in names:
                store.put.pop(name, None)
            store.may_be_empty = True
            store.actor.gateway.tell("call", store_id, "remove", names)
