"""The driver's picture of the cluster: its nodes and their workers, as the gateway reports them."""

import asyncio
import contextvars
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiordd.core.errors import WorkerLostError, log
from aiordd.core.lifetimes import TaskOwner
from aiordd.core.node_state import new_id
from aiordd.executors import wire
from aiordd.executors.base import Link, Listener, Message
from aiordd.executors.processes import ChildProcess
from aiordd.executors.ray import messages
from aiordd.shipping.exceptions import pack_error, unpack_error

_BOOT = "from aiordd.executors.ray.gateway_main import main; main()"
_CLOSE_SECONDS = 20.0
_RECONNECT_SECONDS = 5.0


class NodeLost(Exception):
    """A node went before it answered."""


@dataclass(eq=False)
class Member:
    """One node."""

    store: str
    hosts: list[str]
    cores: int
    workers: int = 0
    # Each gets a result and a packed error, or None if the node is lost.
    calls: dict[int, asyncio.Future[Any]] = field(default_factory=dict)


class _RemoteWorker(Link):
    receive: Callable[[Message], None]

    def __init__(self, gateway: ChildProcess, member: Member, worker_id: str, pid: int) -> None:
        self.id, self.pid, self.store, self.hosts = worker_id, pid, member.store, member.hosts
        self._gateway = gateway

    def send(self, message: Message) -> None:
        self._gateway.write([messages.SEND, self.store, self.id, wire.tagged(message)])


class _Refusal(Link):
    """Takes the workers' place while there are none, so that jobs fail rather than wait for ever."""

    id = "no-worker"

    def __init__(self, reason: str, listener: Listener) -> None:
        self.reason = reason
        self._receive = listener.joined(self)

    def send(self, message: Message) -> None:
        if isinstance(message, wire.Open):
            end = wire.End(message.stream, None, pack_error(WorkerLostError(self.reason)))
            asyncio.get_running_loop().call_soon(self._receive, end)


def _with_advice(packed: list[Any]) -> list[Any]:
    """A record's class, or an import inside a function, can also find a module missing."""
    error = unpack_error(packed)
    if not isinstance(error, ModuleNotFoundError):
        return packed
    error.add_note("aiordd: install the module on every node, or send it with RayExecutor(runtime_env=...)")
    return pack_error(error)


class RayCluster:
    """Owns the task that keeps the gateway alive, and tells the listener of workers. It never calls Ray."""

    def __init__(self, request: messages.Request, timeout: float, listener: Listener) -> None:
        self.members: dict[str, Member] = {}
        self._request = request
        self._greeting = [pickle.dumps(request)]
        self._timeout = timeout
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._workers: dict[str, _RemoteWorker] = {}
        self._ready = asyncio.Event()
        self._changed = asyncio.Event()
        self._started = self._closing = False
        self._failure: str | None = None
        self._unusable: str | None = None
        self._refusal: _Refusal | None = None
        self._patience: asyncio.TimerHandle | None = None
        self._tasks = TaskOwner()

    # Lifetime.

    async def start(self) -> None:
        await self._tasks.open()
        contextvars.Context().run(self._tasks.start, self._keep_gateway)
        try:
            async with asyncio.timeout(self._timeout):
                await self._ready.wait()
        except TimeoutError:
            if not self.members:
                self._failure = f"no node was ready within timeout={self._timeout:g} seconds"
        self._started = True
        growing = [self.call(member, "grow") for member in self._vacancies()]
        outcomes = await asyncio.gather(*growing, return_exceptions=True)
        if not self._workers:
            raise self._why_no_workers(outcomes)

    def _why_no_workers(self, outcomes: list[Any]) -> ConnectionError:
        cluster = f"the Ray cluster at {self._request.address!r}"
        if self._failure is not None:
            return ConnectionError(
                f"cannot join {cluster}: {self._failure}. Start one with `ray start --head`, and run "
                "`ray start --address=HOST:PORT` on each other machine, this one included."
            )
        if reason := self._unusable or next(filter(None, outcomes), None):
            return ConnectionError(
                f"in {cluster}, {reason}. Every node needs a writable scratch_dir, and aiordd: "
                "install it there, or send it with RayExecutor(runtime_env=...)."
            )
        return ConnectionError(f"no node of {cluster} has a CPU; add one with `ray start --num-cpus=N`")

    async def _keep_gateway(self) -> None:
        while True:
            self._failure = None
            try:
                await self._run_gateway()
            except OSError as error:
                self._failure = str(error)
            for store in list(self.members):
                self._node_down(store)
            self._ready.set()
            if self._started and self._refusal is None:
                self._refuse(f"the connection to the Ray cluster is lost ({self._failure})")
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _run_gateway(self) -> None:
        gateway = self._gateway = ChildProcess("", self._request.settings, _BOOT)
        try:
            await gateway.connect(self._receive)
            gateway.write(self._greeting)
            reason = await gateway.departure()
            self._failure = self._failure or f"Ray's driver {reason}"
        finally:
            await gateway.close(_CLOSE_SECONDS if self.members else 0)

    async def close(self) -> None:
        self._closing = True
        if self._patience is not None:
            self._patience.cancel()
        await self._tasks.close()

    # Calls to nodes.

    def tell(self, member: Member, method: str, *arguments: Any) -> None:
        self._gateway.write([messages.CALL, member.store, None, method, arguments])

    async def call(self, member: Member, method: str, *arguments: Any) -> Any:
        outcome = None
        if member.store in self.members:
            call_id = new_id()
            answer = member.calls[call_id] = self._loop.create_future()
            self._gateway.write([messages.CALL, member.store, call_id, method, arguments])
            outcome = await answer
        if outcome is None:
            raise NodeLost(f"node {member.hosts[0]} was lost")
        result, error = outcome
        if error is not None:
            raise unpack_error(error)
        return result

    async def any_member(self) -> Member:
        """Each in turn."""
        while not self.members:
            if self._refusal is not None:
                raise WorkerLostError(self._refusal.reason)
            self._changed.clear()
            await self._changed.wait()
        store = next(iter(self.members))
        self.members[store] = self.members.pop(store)
        return self.members[store]

    # What the gateway says.

    def _receive(self, array: list[Any]) -> None:
        match array:
            case [messages.SAID, worker_id, said]:
                if isinstance(message := wire.named(said), wire.End) and message.error:
                    message = message._replace(error=_with_advice(message.error))
                self._workers[worker_id].receive(message)
            case [messages.ANSWER, store, call_id, result, error]:
                if not (answer := self.members[store].calls.pop(call_id)).cancelled():
                    answer.set_result((result, error))
            case _ if self._closing:
                pass
            case [messages.JOINED, store, worker_id, pid]:
                self._joined(_RemoteWorker(self._gateway, self.members[store], worker_id, pid))
            case [messages.LEFT, worker_id, reason, culprit]:
                self._left(worker_id, reason, culprit)
            case [messages.NODE_UP, store, hosts, cores]:
                self.members[store] = Member(store, hosts, cores)
                self._changed.set()
                self._fill()
            case [messages.NODE_DOWN, store]:
                self._node_down(store)
                self._fill()
            case [messages.UNUSABLE, reason]:
                log.warning("%s", reason)
                self._unusable = reason
            case [messages.FAILED, reason]:
                self._failure = reason
            case [messages.READY]:
                self._ready.set()

    def _vacancies(self) -> list[Member]:
        """A node for each worker that is to be added: spread evenly, and one to a core."""
        members = self.members.values()
        seats = [(seat, member) for member in members for seat in range(member.workers, member.cores)]
        seats.sort(key=lambda pair: pair[0])
        if (wanted := self._request.settings.workers) is not None:
            del seats[wanted - sum(member.workers for member in members) :]
        for _, member in seats:
            member.workers += 1
        return [member for _, member in seats]

    def _fill(self) -> None:
        for member in self._vacancies() if self._started else ():
            self.tell(member, "grow")

    def _joined(self, worker: _RemoteWorker) -> None:
        if self._patience is not None:
            self._patience.cancel()
        if (refusal := self._refusal) is not None:
            self._refusal = None
            self._listener.left(refusal, "gave way to a worker", 0)
        self._workers[worker.id] = worker
        worker.receive = self._listener.joined(worker)

    def _left(self, worker_id: str, reason: str, culprit: int | None) -> None:
        self._listener.left(self._workers.pop(worker_id), reason, culprit)
        if not self._workers:
            reason = f"the Ray cluster has had no worker for {self._timeout:g} seconds"
            self._patience = self._loop.call_later(self._timeout, self._refuse, reason)

    def _node_down(self, store: str) -> None:
        member = self.members.pop(store)
        log.warning("node %s is lost; its tasks and blocks will be made again", member.hosts[0])
        for worker in [worker for worker in self._workers.values() if worker.store == store]:
            self._left(worker.id, "was lost with its node", None)
        self._listener.store_lost(store)
        for answer in member.calls.values():
            if not answer.cancelled():
                answer.set_result(None)

    def _refuse(self, reason: str) -> None:
        if self._refusal is None:
            self._refusal = _Refusal(f"{reason}; jobs can run again once a node is back", self._listener)
            self._changed.set()
