"""What runs on the cluster's nodes. Ray keeps no order between the calls of these async methods."""

import asyncio
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from aiordd.core.errors import log
from aiordd.executors import wire
from aiordd.executors.base import Link, Message, Settings
from aiordd.executors.processes import ProcessExecutor, WorkerProcess
from aiordd.executors.ray import mail, paths
from aiordd.executors.ray.store import FETCH, answer_fetch
from aiordd.shipping.exceptions import pack_error
from aiordd.storage.blocks import LocalStore, writing_scratch
from aiordd.storage.scratch import Scratch

_BOOT = """import functools
from aiordd.executors.process_main import main
from aiordd.executors.ray.store import ClusterStore
main(functools.partial(ClusterStore, {store!r}, {memory}))
"""
# Frames are bounded by credits, but what a function prints or logs is not.
_OUTBOX_BYTES = 8 << 20


class _Actor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())


class StoreActor(_Actor):
    """Holds one node's scratch folder, and serves the blocks in it."""

    _scratch: Scratch | None = None

    async def start(self, store: str) -> tuple[str, list[str]]:
        """Returns the folder, and what a preferred location may call this node."""
        self._scratch = Scratch(self._settings.scratch_dir)
        self._store = LocalStore(self._scratch.folder)
        self._store.id = store
        self._arriving: dict[str, list[bytes]] = {}
        asyncio.get_running_loop().run_in_executor(None, self._scratch.sweep_dead)
        node_id = await self.node()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
        host = node["NodeManagerHostname"]
        hosts = [host, host.partition(".")[0], node["NodeManagerAddress"], node["NodeName"], node_id, store]
        return self._store.folder, list(dict.fromkeys(hosts))

    async def wait(self) -> None:
        """Never returns, so its failure tells the caller that this actor is lost."""
        await asyncio.Event().wait()

    async def read(self, *request: Any) -> bytes:
        return await asyncio.to_thread(answer_fetch, self._store, *request)

    async def append(self, name: str, piece: bytes) -> None:
        self._arriving.setdefault(name, []).append(piece)

    async def seal(self, name: str) -> list[Any]:
        """Returns the block and a packed error, one of which is None."""
        try:
            return [
                await asyncio.to_thread(self._store.put, name, b"".join(self._arriving.pop(name, ()))),
                None,
            ]
        except OSError as error:
            return [None, pack_error(error)]

    async def remove(self, names: list[str]) -> None:
        for name in names:
            self._arriving.pop(name, None)
        await asyncio.to_thread(self._store.remove, names)

    async def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch is not None:
            scratch.remove()


class _Process(WorkerProcess):
    def pause(self, paused: bool) -> None:
        self._transport.pause_reading() if paused else self._transport.resume_reading()


class WorkerActor(_Actor, ProcessExecutor):
    """A process executor of one worker. It relays that worker's messages, and fetches blocks for it."""

    def __init__(self, settings: Settings) -> None:
        _Actor.__init__(self, settings)
        ProcessExecutor.__init__(self)
        self.hosts = []
        self._process: _Process | None = None
        self._outbox, self._inbox = mail.Outbox(), wire.unpacker()
        self._has_working_dir = "working_dir" in ray.get_runtime_context().runtime_env
        # Both by store.
        self._stores: dict[str, Any] = {}
        self._fetches: dict[str, set[asyncio.Future[Any]]] = {}

    async def begin(self, store: str, folder: str, options: list[str]) -> None:
        self._folder, self._options = folder, options
        self._boot = _BOOT.format(store=store, memory=self._settings.memory)
        await self.tasks.open()
        await self.add_worker(self._settings, self)

    async def identify(self, names: list[str]) -> list[int | None]:
        return await asyncio.to_thread(paths.identities, names)

    async def take(self) -> bytes:
        batch = await self._outbox.take()
        if self._process is not None:
            self._process.pause(len(self._outbox.waiting) > _OUTBOX_BYTES)
        return batch

    async def deliver(self, batch: bytes) -> None:
        self._inbox.feed(batch)
        for array in self._inbox:
            match array:
                case [mail.MESSAGE, pid, message] if self._process and self._process.pid == pid:
                    self._process.send(self._adapted(wire.named(message)))
                case [mail.STORE_LOST, store]:
                    self._stores.pop(store, None)
                    # Ray itself can take many seconds to give up on an answer from a lost node.
                    for task in self._fetches.pop(store, ()):
                        task.cancel()
                case [mail.LEAVE]:
                    await self.close()
                    self._outbox.close()

    def _adapted(self, message: Message) -> Message:
        if not isinstance(message, wire.Configure):
            return message
        # The node's own path leads, since what a runtime_env brings is on it.
        path = list(dict.fromkeys([*sys.path, *message.path]))
        return message._replace(path=path, folder=None if self._has_working_dir else message.folder)

    def spawn(self, settings: Settings) -> WorkerProcess:
        return _Process(self._folder, settings, self._boot, self._options)

    def joined(self, link: Link) -> Callable[[Message], None]:
        assert isinstance(link, _Process)
        self._process = link
        self._outbox.send(mail.JOINED, link.pid)
        return lambda message: self._relay(link, message)

    def left(self, link: Link, reason: str, culprit: int | None) -> None:
        self._process = None
        self._outbox.send(mail.LEFT, reason, culprit)

    def _relay(self, process: _Process, message: Message) -> None:
        if isinstance(message, wire.Open) and message.request[0] == FETCH:
            _, store, *request = message.request
            fetches = self._fetches.setdefault(store, set())
            fetches.add(task := self.tasks.start(self._fetch, store, request))
            task.add_done_callback(fetches.discard)
            task.add_done_callback(partial(self._reply, process, message.stream))
        else:
            self._outbox.send(mail.MESSAGE, process.pid, wire.tagged(message))
            process.pause(len(self._outbox.waiting) > _OUTBOX_BYTES)

    async def _fetch(self, store: str, request: list[Any]) -> Any:
        try:
            if store not in self._stores:
                self._stores[store] = await asyncio.to_thread(ray.get_actor, store)
            return await self._stores[store].read.remote(*request)
        except Exception as error:
            log.warning("cannot fetch blocks from %s: %s", store, error)
            return None

    def _reply(self, process: _Process, stream: int, fetched: asyncio.Future[bytes | None]) -> None:
        if process is not self._process or fetched.cancelled() or (answer := fetched.result()) is None:
            return process.send(wire.End(stream, None, None))
        path = f"{self._folder}/fetched-{process.pid}-{stream}"
        try:
            with writing_scratch(self._folder), open(path, "wb") as file:
                file.write(answer)
        except OSError as error:
            LocalStore(self._folder).remove([os.path.basename(path)])
            return process.send(wire.End(stream, None, pack_error(error)))
        process.send(wire.End(stream, path, None))
