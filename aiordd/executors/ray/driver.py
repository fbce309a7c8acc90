"""Ray's driver, in the gateway: it keeps an actor on each node, and carries mail to and from them."""

import asyncio
import contextlib
import logging
import os
from typing import Any

import anyio
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aiordd.core.lifetimes import TaskOwner, stop
from aiordd.executors import wire
from aiordd.executors.ray import messages
from aiordd.executors.ray.node import NodeActor

_WATCH_SECONDS = 1.0
# Before a node that Ray still lists is tried again: after its actor was lost, and after one did not start.
_RETRY_LOST_SECONDS, _RETRY_UNUSABLE_SECONDS = 1.0, 30.0
_CLOSE_SECONDS = 15.0


def _hosts(node: dict[str, Any], store: str) -> list[str]:
    name = node["NodeManagerHostname"]
    others = [node[key] for key in ("NodeManagerAddress", "NodeName", "NodeID")]
    return list(dict.fromkeys([name, name.partition(".")[0], *others, store]))


def _cores(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("CPU", 0)) if node["Alive"] else 0


class RayDriver:
    """Owns one task for each node, which keeps its actor. Only this and the actors call Ray."""

    def __init__(self, request: messages.Request, to_driver: asyncio.StreamWriter) -> None:
        self._request = request
        self._to_driver = to_driver
        self._tasks = TaskOwner()
        # By store.
        self._actors: dict[str, tuple[Any, messages.Outbox]] = {}
        # By Ray's node id.
        self._keepers: dict[str, asyncio.Future[None]] = {}
        self._resting: set[str] = set()
        self._starting = 0

    async def connect(self) -> None:
        await asyncio.to_thread(
            ray.init,
            self._request.address,
            runtime_env=self._request.runtime_env or None,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        # It reserves no CPUs: a context may idle for days, and Ray's other work must not wait for it.
        self._actor_class = ray.remote(num_cpus=0, enable_task_events=False)(NodeActor)
        await self._tasks.open()

    def forward(self, kind: str, store: str, *fields: Any) -> None:
        if store in self._actors:
            _, outbox = self._actors[store]
            outbox.send(kind, store, *fields)

    def _tell(self, *array: Any) -> None:
        self._write(wire.pack(array))

    def _write(self, mail: bytes) -> None:
        if not self._to_driver.is_closing():
            self._to_driver.write(mail)

    async def watch(self) -> None:
        """Follows the cluster's nodes as they come and go."""
        while True:
            nodes = {node["NodeID"]: node for node in await asyncio.to_thread(ray.nodes) if _cores(node)}
            await stop(*(self._keepers[node_id] for node_id in self._keepers.keys() - nodes.keys()))
            self._keepers = {node_id: task for node_id, task in self._keepers.items() if not task.done()}
            for node_id, node in nodes.items():
                wanted = len(self._keepers) < (self._request.settings.workers or len(nodes))
                if wanted and node_id not in self._keepers and node_id not in self._resting:
                    self._starting += 1
                    self._keepers[node_id] = self._tasks.start(self._keep, node)
            if not nodes:
                self._tell(messages.READY)
            await asyncio.sleep(_WATCH_SECONDS)

    def _rest(self, node_id: str, seconds: float) -> None:
        self._resting.add(node_id)
        asyncio.get_running_loop().call_later(seconds, self._resting.discard, node_id)

    async def _keep(self, node: dict[str, Any]) -> None:
        """The life of one actor. Its store is never used again."""
        store = f"ray-{os.urandom(6).hex()}"
        placement = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = self._actor_class.options(name=store, scheduling_strategy=placement).remote()
        try:
            if await self._start(actor, store, node):
                await self._relay(actor, store)
                self._rest(node["NodeID"], _RETRY_LOST_SECONDS)
        finally:
            ray.kill(actor)

    async def _start(self, actor: Any, store: str, node: dict[str, Any]) -> bool:
        try:
            follows_folder = "working_dir" not in self._request.runtime_env
            await actor.start.remote(store, self._request.settings, follows_folder)
        except ray.exceptions.RayError as error:
            self._rest(node["NodeID"], _RETRY_UNUSABLE_SECONDS)
            reason = f"node {node['NodeName']} cannot run workers ({messages.last_line(error)})"
            self._tell(messages.UNUSABLE, reason)
            return False
        else:
            self._tell(messages.NODE_UP, store, _hosts(node, store), _cores(node))
            return True
        finally:
            self._starting -= 1
            if not self._starting:
                self._tell(messages.READY)

    async def _relay(self, actor: Any, store: str) -> None:
        """Returns when a call fails. Its mail may be lost, so the node cannot go on."""

        async def deliver() -> None:
            while True:
                await actor.deliver.remote(await outbox.take())

        async def collect() -> None:
            while True:
                self._write(await actor.take.remote())
                # If the driver has died, the node must live on to remove its blocks.
                with contextlib.suppress(ConnectionError):
                    await self._to_driver.drain()

        _, outbox = self._actors[store] = actor, messages.Outbox()
        try:
            async with anyio.create_task_group() as directions:
                directions.start_soon(deliver)
                directions.start_soon(collect)
        except ExceptionGroup:
            return
        finally:
            del self._actors[store]
            self._tell(messages.NODE_DOWN, store)
            for _, other in self._actors.values():
                other.send(messages.NODE_DOWN, store)

    async def close(self) -> None:
        """Lets the nodes end their workers and remove their blocks. Ray ends the actors with this job."""
        closing = [actor.close.remote() for actor, _ in self._actors.values()]
        with anyio.move_on_after(_CLOSE_SECONDS):
            await asyncio.gather(*closing, return_exceptions=True)
            await self._tasks.close()
            await asyncio.to_thread(ray.shutdown)
