"""A worker actor, as the driver sees it: first a request that Ray has yet to place, and then a link."""

import os
from collections.abc import Awaitable, Callable
from weakref import WeakSet

import anyio

from aiordd.core.node_state import NodeState
from aiordd.executors import wire
from aiordd.executors.base import Link, Listener, Message
from aiordd.executors.processes import interpreter_options
from aiordd.executors.ray import mail
from aiordd.executors.ray.gateway import Actor, CallFailed, Gateway
from aiordd.executors.ray.remote_stores import RemoteStores, Store
from aiordd.shipping.exceptions import pack_error, unpack_error

LOST = "was lost with its Ray actor or node"
_ADVICE = "aiordd: install the module on every node, or send it with RayExecutor(runtime_env=...)"


class RemoteLink(Link):
    """One life of the actor's worker process."""

    receive: Callable[[Message], None]

    def __init__(self, worker: "RemoteWorker", store: Store, pid: int) -> None:
        self.store, self.pid, self.hosts = store.actor.name, pid, store.hosts
        self.id = f"{self.store}-{pid}"
        self.worker = worker
        # The nodes whose local paths it is known to see.
        self.admitted: WeakSet[NodeState] = WeakSet()

    def send(self, message: Message) -> None:
        self.worker.outbox.send(mail.MESSAGE, self.pid, wire.tagged(message))


def _with_advice(message: Message) -> Message:
    """A record's class, or an import inside a function, can also find a module missing."""
    if not (isinstance(message, wire.End) and message.error):
        return message
    if not isinstance(error := unpack_error(message.error), ModuleNotFoundError):
        return message
    error.add_note(_ADVICE)
    return message._replace(error=pack_error(error))


class RemoteWorker:
    actor: Actor

    def __init__(self, listener: Listener, shared_node: str | None) -> None:
        # The node on which it shares another context's CPU, if it reserves none.
        self.shared_node = shared_node
        self.store: Store | None = None
        self.link: RemoteLink | None = None
        self.outbox = mail.Outbox()
        self.has_process = self.leaving = False
        self.used_at = 0.0
        self._listener = listener

    async def start(self, gateway: Gateway, resources: dict[str, float], stores: RemoteStores) -> None:
        """Waits for Ray to place the actor, for however long."""
        self.actor = Actor(gateway, f"aiordd-worker-{os.urandom(8).hex()}")
        try:
            node = await self.actor.create("worker", {} if self.shared_node else resources, self.shared_node)
            store = self.store = stores.on(node)
            await store.started.wait()
            if store.failure is None:
                await self.actor.call("begin", store.actor.name, store.folder, interpreter_options())
            if store.failure is not None:
                raise CallFailed(store.failure)
        except BaseException:
            self.store = None
            self.actor.end()
            raise

    async def serve(self, before_joining: Callable[[], Awaitable[None]]) -> None:
        """Returns when the actor has left, or when a call has failed, since mail may then be lost."""
        try:
            async with anyio.create_task_group() as directions:
                directions.start_soon(self._deliver)
                await self._collect(before_joining)
                directions.cancel_scope.cancel()
        except* CallFailed:
            self.leave(LOST, None)
        finally:
            self.actor.end()

    async def _deliver(self) -> None:
        while True:
            await self.actor.call("deliver", await self.outbox.take())

    async def _collect(self, before_joining: Callable[[], Awaitable[None]]) -> None:
        inbox, link = wire.unpacker(), None
        while batch := await self.actor.call("take"):
            inbox.feed(batch)
            for array in inbox:
                match array:
                    case [mail.MESSAGE, _, message] if link is not None:
                        # Also after it has left, since a resource may print or log as it closes.
                        link.receive(_with_advice(wire.named(message)))
                    case [mail.JOINED, pid]:
                        self.has_process = True
                        await before_joining()
                        if self.store is None or self.store.failure is not None:
                            self.leave(LOST)
                        elif not self.leaving:
                            link = self.link = RemoteLink(self, self.store, pid)
                            link.receive = self._listener.joined(link)
                    case [mail.LEFT, reason, culprit]:
                        self._unlink(reason, culprit)

    def _unlink(self, reason: str, culprit: int | None) -> None:
        link, self.link = self.link, None
        if link is not None:
            self._listener.left(link, reason, culprit)

    def leave(self, reason: str, culprit: int | None = 0) -> None:
        self._unlink(reason, culprit)
        if not self.leaving:
            self.leaving = True
            self.outbox.send(mail.LEAVE)
