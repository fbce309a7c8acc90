"""The actor on each node. It keeps the node's workers, relays their messages and serves their blocks."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from aiordd.core.errors import log
from aiordd.executors import wire
from aiordd.executors.base import Link, Message, Settings
from aiordd.executors.processes import ProcessExecutor, WorkerProcess, pack, unpacker
from aiordd.executors.ray import messages, paths
from aiordd.executors.ray.store import answer_fetch
from aiordd.shipping.exceptions import pack_error
from aiordd.storage.blocks import Block

_BOOT = """
import functools, sys
sys.path[:] = sys.argv[6:]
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
        self._ended: dict[int, asyncio.Future[None]] = {}
        self._closing = False

    def send(self, message: Message) -> None:
        # Mail can arrive after the call that closes the node.
        if not self._closing:
            super().send(message)

    async def close(self) -> None:
        self._closing = True
        await super().close()

    def surroundings(self) -> list[Any]:
        return self._node.surroundings

    def forward(self, message: Message) -> None:
        kind, stream_id = message[:2]
        self.send(message)
        if kind == wire.OPEN:
            self._ended[stream_id] = self._loop.create_future()
        elif kind == wire.CLOSE and stream_id in self._ended:
            self.interrupt(stream_id, self._ended[stream_id])

    def relay(self, message: Message) -> None:
        kind, stream_id = message[:2]
        if kind == wire.OPEN and message[2][0] == messages.FETCH:
            self._node.fetch(lambda data: self.send([wire.END, stream_id, data, None]), *message[2][1:])
            return
        if kind == wire.END:
            self._ended.pop(stream_id).set_result(None)
        self._node.tell([messages.SAID, self.id, message])
        if len(self._node.outbox) > _OUTBOX_BYTES:
            self._transport.pause_reading()

    def resume(self) -> None:
        self._transport.resume_reading()


class _Node(ProcessExecutor):
    """The process executor, with the driver's listener at the other end of a relay."""

    def __init__(self, store: str, settings: Settings, follows_folder: bool) -> None:
        super().__init__()
        self.open_scratch(settings)
        self.store.id = store
        self.surroundings: list[Any] = []
        self.outbox = bytearray()
        self._has_mail = asyncio.Event()
        self._settings = settings
        self._follows_folder = follows_folder
        self._workers: dict[str, _NodeWorker] = {}
        self._arriving: dict[str, list[bytes]] = {}
        self._actors: dict[str, Any] = {}
        # By the store that they wait for; None for the driver's calls.
        self._tasks: dict[str | None, set[asyncio.Task[Any]]] = {}

    def spawn(self, settings: Settings) -> WorkerProcess:
        return _NodeWorker(self, settings)

    def joined(self, link: Link) -> Callable[[Message], None]:
        assert isinstance(link, _NodeWorker)
        self._workers[link.id] = link
        self.tell([messages.JOINED, self.store.id, link.id, link.pid])
        return link.relay

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        del self._workers[link.id]
        self.tell([messages.LEFT, link.id, reason, culprit])

    def store_lost(self, store: str) -> None:
        self._actors.pop(store, None)
        # Ray itself can take many seconds to give up on an answer that was on that node.
        for task in self._tasks.pop(store, ()):
            task.cancel()

    def tell(self, message: Message) -> None:
        self.outbox += pack(message)
        self._has_mail.set()

    async def take(self) -> bytes:
        await self._has_mail.wait()
        self._has_mail.clear()
        mail, self.outbox = bytes(self.outbox), bytearray()
        for worker in self._workers.values():
            worker.resume()
        return mail

    def receive(self, kind: str, store: str, *fields: Any) -> None:
        if kind == messages.NODE_DOWN:
            self.store_lost(store)
        elif kind == messages.CALL:
            self._start(None, self._answer(*fields))
        elif fields[1][0] == wire.CONFIGURE:
            self._configure(*fields[1][1:])
        elif (worker := self._workers.get(fields[0])) is not None:
            worker.forward(fields[1])

    def _configure(self, path: list[str], folder: str, levels: dict[str, int]) -> None:
        # The node's own path leads, since what a runtime_env brings is on it.
        path = list(dict.fromkeys([*sys.path, *path]))
        self.surroundings = [path, folder if self._follows_folder else None, levels]

    def _start(self, store: str | None, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.ensure_future(work)
        tasks = self._tasks.setdefault(store, set())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    def fetch(self, reply: Callable[[bytes | None], None], store: str, *request: Any) -> None:
        task = self._start(store, self._fetch(store, request))
        task.add_done_callback(lambda _: reply(None if task.cancelled() else task.result()))

    async def _fetch(self, store: str, request: tuple[Any, ...]) -> bytes | None:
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
            self.tell([messages.ANSWER, call_id, result, failure])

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
        self._unpacker = unpacker()

    async def deliver(self, mail: bytes) -> None:
        self._unpacker.feed(mail)
        for message in self._unpacker:
            self._node.receive(*message)

    async def take(self) -> bytes:
        return await self._node.take()

    async def read(self, *request: Any) -> bytes:
        return await asyncio.to_thread(answer_fetch, self._node.store, *request)

    async def close(self) -> None:
        await self._node.close()
