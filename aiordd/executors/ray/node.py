"""The actor on each node. It keeps the node's workers, relays their messages and serves their blocks."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import ray

from aiordd.core.errors import log
from aiordd.executors import wire
from aiordd.executors.base import Link, Message, Settings
from aiordd.executors.processes import ProcessExecutor, WorkerProcess
from aiordd.executors.ray import messages, paths
from aiordd.executors.ray.store import answer_fetch
from aiordd.shipping.exceptions import pack_error
from aiordd.storage.blocks import Block

_BOOT = """import functools
from aiordd.executors.process_main import main
from aiordd.executors.ray.store import ClusterStore
main(functools.partial(ClusterStore, {store!r}))
"""
# Frames are bounded by credits, but what a function prints or logs is not.
_OUTBOX_BYTES = 8 << 20


class _NodeWorker(WorkerProcess):
    def __init__(self, node: "_Node", settings: Settings) -> None:
        super().__init__(node.store.folder, settings, _BOOT.format(store=node.store.id))
        self.id = f"{node.store.id}-{self.pid}"
        self._node = node

    def relay(self, message: Message) -> None:
        match message:
            case wire.Open(stream, [messages.FETCH, store, *request]):
                self._node.fetch(lambda data: self.send(wire.End(stream, data, None)), store, request)
            case _:
                self._node.outbox.send(messages.SAID, self.id, wire.tagged(message))
                if len(self._node.outbox.waiting) > _OUTBOX_BYTES:
                    self._transport.pause_reading()

    def resume(self) -> None:
        self._transport.resume_reading()


class _Node(ProcessExecutor):
    """The process executor, with the driver's listener at the other end of a relay."""

    def __init__(self, store: str, settings: Settings, follows_folder: bool) -> None:
        super().__init__()
        self.open_scratch(settings)
        self.store.id = store
        self.outbox = messages.Outbox()
        self._settings = settings
        self._follows_folder = follows_folder
        self._workers: dict[str, _NodeWorker] = {}
        self._arriving: dict[str, list[bytes]] = {}
        self._actors: dict[str, Any] = {}
        # By the store that they wait for.
        self._fetches: dict[str, set[asyncio.Future[Any]]] = {}

    def spawn(self, settings: Settings) -> WorkerProcess:
        return _NodeWorker(self, settings)

    def joined(self, link: Link) -> Callable[[Message], None]:
        assert isinstance(link, _NodeWorker)
        self._workers[link.id] = link
        self.outbox.send(messages.JOINED, self.store.id, link.id, link.pid)
        return link.relay

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        del self._workers[link.id]
        self.outbox.send(messages.LEFT, link.id, reason, culprit)

    def store_lost(self, store: str) -> None:
        self._actors.pop(store, None)
        # Ray itself can take many seconds to give up on an answer that was on that node.
        for task in self._fetches.pop(store, ()):
            task.cancel()

    async def take(self) -> bytes:
        mail = await self.outbox.take()
        for worker in self._workers.values():
            worker.resume()
        return mail

    def receive(self, array: list[Any]) -> None:
        match array:
            case [messages.NODE_DOWN, store]:
                self.store_lost(store)
            case [messages.CALL, _, call_id, method, arguments]:
                self.tasks.start(self._answer, call_id, method, arguments)
            case [messages.SEND, _, worker_id, sent] if worker_id in self._workers:
                if isinstance(message := wire.named(sent), wire.Configure):
                    # The node's own path leads, since what a runtime_env brings is on it.
                    path = list(dict.fromkeys([*sys.path, *message.path]))
                    folder = message.folder if self._follows_folder else None
                    message = message._replace(path=path, folder=folder)
                self._workers[worker_id].send(message)

    def fetch(self, reply: Callable[[bytes | None], None], store: str, request: list[Any]) -> None:
        task, fetches = self.tasks.start(self._fetch, store, request), self._fetches.setdefault(store, set())
        fetches.add(task)
        task.add_done_callback(fetches.discard)
        task.add_done_callback(lambda _: reply(None if task.cancelled() else task.result()))

    async def _fetch(self, store: str, request: list[Any]) -> bytes | None:
        try:
            if store not in self._actors:
                self._actors[store] = await asyncio.to_thread(ray.get_actor, store)
            answer: bytes = await self._actors[store].read.remote(*request)
        except Exception as error:
            log.warning("cannot fetch blocks from %s: %s", store, error)
            return None
        return answer

    # What the driver calls.

    async def _answer(self, call_id: int | None, method: str, arguments: list[Any]) -> None:
        result = failure = None
        try:
            result = await getattr(self, method)(*arguments)
        except Exception as error:
            log.exception("%s failed", method)
            failure = pack_error(error)
        if call_id is not None:
            self.outbox.send(messages.ANSWER, self.store.id, call_id, result, failure)

    async def grow(self) -> None:
        await self.add_worker(self._settings, self)

    async def append(self, name: str, piece: bytes) -> None:
        self._arriving.setdefault(name, []).append(piece)

    async def seal(self, name: str) -> Block:
        return await self.put(name, b"".join(self._arriving.pop(name, ())))

    async def discard(self, names: list[str]) -> None:
        for name in names:
            self._arriving.pop(name, None)
        self.remove(self.store.id, names)

    async def identify(self, names: list[str]) -> list[int | None]:
        return await asyncio.to_thread(paths.identities, names)


class NodeActor:
    """All that Ray calls. Ray keeps no order between calls, so mail goes one batch at a time each way."""

    async def start(self, store: str, settings: Settings, follows_folder: bool) -> None:
        self._node = _Node(store, settings, follows_folder)
        self._unpacker = wire.unpacker()
        await self._node.tasks.open()

    async def deliver(self, mail: bytes) -> None:
        self._unpacker.feed(mail)
        for message in self._unpacker:
            self._node.receive(message)

    async def take(self) -> bytes:
        return await self._node.take()

    async def read(self, *request: Any) -> bytes:
        return await asyncio.to_thread(answer_fetch, self._node.store, *request)

    async def close(self) -> None:
        await self._node.close()
