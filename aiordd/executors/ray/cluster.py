"""Asks Ray for workers, and gives them back.

Policy:
- A worker is asked for with each task that could run, up to `workers`. With no such limit, up to twice as
  many as have joined, so that a large job does not flood Ray with requests.
- A worker goes when it has been idle for `idle_timeout`, and a request soon after its task has.
- If other contexts hold every CPU, one worker shares a CPU of theirs until Ray has placed one of ours.
"""

import asyncio
import contextlib
import contextvars
import random
from time import monotonic
from typing import NamedTuple

from aiordd.core.errors import WorkerLostError, log
from aiordd.core.lifetimes import TaskOwner
from aiordd.executors.base import ElasticListener
from aiordd.executors.ray import mail
from aiordd.executors.ray.gateway import CallFailed, Gateway, Request
from aiordd.executors.ray.remote_stores import RemoteStores, Store, name_prefix
from aiordd.executors.ray.remote_worker import LOST, RemoteWorker

_TICK_SECONDS = 0.25
_WITHDRAW_AFTER = 5.0
_SHARE_AFTER = 2.0
_WARN_AFTER = 15.0
_TOGETHER_SECONDS = 0.5
_CLOSE_SECONDS = 10.0
# A request that fails to start so many times rests, if other workers can do its tasks.
_STARTS, _REST_SECONDS = 3, 30.0
# How Ray says that a client's server did not start. The last two come if it dies just as Ray looks at it.
_SERVER_DIED = ("Starting Ray client server failed", "psutil.ZombieProcess", "psutil.NoSuchProcess")


class Policy(NamedTuple):
    resources: dict[str, float]
    timeout: float
    idle_timeout: float


class RayCluster:
    """Owns a task for the gateway, and one for each worker and store."""

    def __init__(self, request: Request, policy: Policy, listener: ElasticListener) -> None:
        self._request, self._policy, self._listener = request, policy, listener
        self._tasks = TaskOwner()
        self.stores = RemoteStores(self._tasks, self._gateway, self._store_gone)
        self._connection: Gateway | None = None
        # Each with the task that keeps it; and those of them that reserve resources and are to stay.
        self._workers: dict[RemoteWorker, asyncio.Future[None]] = {}
        self._asked: set[RemoteWorker] = set()
        self._most = self._demand = 0
        self._all_needed_at = 0.0
        self._together = asyncio.Event()

    async def start(self) -> int:
        """Returns `workers`, or else how many the cluster's nodes have room for, or 2 if none."""
        await self._tasks.open()
        try:
            async with asyncio.timeout(self._policy.timeout):
                totals = await self._resources()
        except (CallFailed, TimeoutError) as error:
            reason = str(error) or f"no answer within timeout={self._policy.timeout:g} seconds"
            raise ConnectionError(
                f"cannot join the Ray cluster at {self._request.address!r}: {reason}. Start one with "
                "`ray start --head`. From a machine that is not one of its nodes, use ray://HOST:10001."
            ) from None
        wanted = self._policy.resources.items()
        room = int(min(totals.get(name, 0) / amount for name, amount in wanted)) or 2
        self._most = self._request.settings.workers or room
        contextvars.Context().run(self._tasks.start, self._watch)
        return self._most

    async def _resources(self) -> dict[str, float]:
        """Ray starts a server for each ray:// client. Now and then that fails, and the next one works."""
        for _ in range(_STARTS - 1):
            try:
                return dict(await self._gateway().call("resources"))
            except CallFailed as error:
                if not any(sign in str(error) for sign in _SERVER_DIED):
                    raise
                log.info("Ray could not start a server for this client, and is asked again")
        return dict(await self._gateway().call("resources"))

    async def close(self) -> None:
        self._most = self._demand = 0
        for worker in self._workers:
            self._dismiss(worker, "was closed")
        if self._workers:
            await asyncio.wait(self._workers.values(), timeout=_CLOSE_SECONDS)
        await self._tasks.close()

    def _gateway(self) -> Gateway:
        if self._connection is None or self._connection.failure is not None:
            self._connection = Gateway(self._request)
            contextvars.Context().run(self._tasks.start, self._connection.run)
        return self._connection

    def _joined(self) -> list[RemoteWorker]:
        return [worker for worker in self._workers if worker.link is not None]

    # Growing.

    def demand(self, tasks: int) -> None:
        before, self._demand = self._demand, tasks
        if tasks > before:
            self._grow()
        if tasks >= len(self._asked):
            self._all_needed_at = monotonic()

    def _grow(self) -> None:
        while len(self._asked) < min(self._demand, self._most):
            self._asked.add(self._ask(None))

    def _ask(self, shared_node: str | None) -> RemoteWorker:
        def forget(_: object) -> None:
            del self._workers[worker]
            if worker in self._asked and self._tasks.is_open:
                self._asked.remove(worker)
                self._grow()

        worker = RemoteWorker(self._listener, shared_node)
        self._workers[worker] = contextvars.Context().run(self._tasks.start, self._keep, worker)
        self._workers[worker].add_done_callback(forget)
        return worker

    async def _keep(self, worker: RemoteWorker) -> None:
        for pause in range(_STARTS):
            await asyncio.sleep(pause)
            try:
                await worker.start(gateway := self._gateway(), self._policy.resources, self.stores)
            except CallFailed as error:
                reason = f"a Ray worker cannot start: {error}. Every node needs aiordd, installed or sent "
                reason += "with RayExecutor(runtime_env=...), and a writable scratch_dir"
                if gateway.failure is not None:
                    reason = f"the connection to the Ray cluster is lost ({error})"
            else:
                return await worker.serve(self._join_together)
        log.warning("%s", reason)
        if self._joined():
            await asyncio.sleep(_REST_SECONDS)
        elif worker.shared_node is None:
            self._listener.no_workers(WorkerLostError(reason))

    async def _join_together(self) -> None:
        """Tasks with async steps need no free worker, so the first to join alone would get them all."""
        if self._joined():
            return
        if all(worker.has_process for worker in self._asked):
            self._release_joiners()
        else:
            asyncio.get_running_loop().call_later(_TOGETHER_SECONDS, self._release_joiners)
            await self._together.wait()

    def _release_joiners(self) -> None:
        self._together.set()
        self._together.clear()

    async def _share(self) -> None:
        with contextlib.suppress(CallFailed):
            free, nodes, names = await self._gateway().call("contention")
            others = set(names) - self.stores.by_id.keys()
            theirs = [node for node in nodes if any(name.startswith(name_prefix(node)) for name in others)]
            starting = any(worker.store or worker.shared_node for worker in self._workers)
            if theirs and free < self._policy.resources["CPU"] and self._demand and not starting:
                self._ask(random.Random().choice(theirs))
        await asyncio.sleep(_SHARE_AFTER)

    async def _watch(self) -> None:
        waiting_since, warned, sharing, most = monotonic(), False, None, self._most
        wanted, timeout = self._policy.resources, self._policy.timeout
        while self._most:
            self._shrink(now := monotonic())
            joined = self._joined()
            before, self._most = self._most, self._request.settings.workers or max(most, 2 * len(joined))
            if self._most > before or not joined:
                self._grow()
            if joined or not self._demand:
                waiting_since, warned = now, False
            elif (waited := now - waiting_since) > timeout:
                waiting_since = now
                reason = f"Ray has placed no worker with {wanted} within timeout={timeout:g} seconds"
                self._listener.no_workers(WorkerLostError(f"{reason}; add a node that has room for one"))
            elif waited > _WARN_AFTER and not warned:
                warned = True
                log.warning("jobs are waiting for Ray to place a worker with %s", wanted)
            elif waited > _SHARE_AFTER and wanted.keys() == {"CPU"} and (sharing is None or sharing.done()):
                sharing = self._tasks.start(self._share)
            await asyncio.sleep(_TICK_SECONDS)

    # Shrinking.

    def _shrink(self, now: float) -> None:
        if (surplus := len(self._asked) - self._demand) <= 0:
            self._all_needed_at = now
        elif now - self._all_needed_at > min(_WITHDRAW_AFTER, self._policy.idle_timeout):
            for worker in [worker for worker in self._asked if worker.store is None][:surplus]:
                self._dismiss(worker, "was not needed")
        has_its_own = any(worker.link is not None for worker in self._asked)
        for worker in self._joined():
            assert worker.link is not None
            if replaced := has_its_own and worker.shared_node is not None:
                self._listener.drain(worker.link)
            if not self._listener.was_idle(worker.link):
                worker.used_at = now
            elif replaced or now - worker.used_at >= self._policy.idle_timeout:
                self._dismiss(worker, "was idle, and given back to Ray")
        in_use = {worker.store for worker in self._workers}
        self.stores.drop_unused(in_use, self._listener.has_blocks, busy=self._demand > 0)

    def _dismiss(self, worker: RemoteWorker, reason: str) -> None:
        self._asked.discard(worker)
        worker.leave(reason)
        if not worker.has_process:
            self._workers[worker].cancel()

    def _store_gone(self, store: Store) -> None:
        for worker in self._workers:
            if worker.store is store and worker.has_process:
                worker.leave(LOST, None)
            elif worker.has_process:
                worker.outbox.send(mail.STORE_LOST, store.actor.name)
        self._listener.store_lost(store.actor.name)
