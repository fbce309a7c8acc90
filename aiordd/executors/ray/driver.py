"""Ray's driver, in the gateway. It makes the calls that it is asked for, and decides nothing."""

import asyncio
import contextlib
import logging
import os
from functools import partial
from typing import Any

import anyio
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from aiordd.executors.ray.actors import StoreActor, WorkerActor
from aiordd.executors.ray.gateway import Request

_CLOSE_SECONDS, _SHUTDOWN_SECONDS = 7.0, 3.0
_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
# Results up to this size come in the reply. Through the object store they cost twice the CPU time.
_DIRECT = {"RAY_max_direct_call_object_size": str(10 << 20)}
# Or glibc would return each answer's memory to the system, and fault it in again for the next.
_KEEP_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class RayDriver:
    # Any other error means that the connection is broken.
    actor_errors = ray.exceptions.RayError

    def __init__(self, request: Request) -> None:
        # Under `ray job submit`, Ray would refuse a runtime_env that repeats a field of the job's.
        os.environ.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")
        environment = request.runtime_env or None
        ray.init(request.address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
        self._settings = request.settings
        remote = partial(ray.remote, num_cpus=0, enable_task_events=False)
        self._classes = {
            "worker": remote(runtime_env={"env_vars": _DIRECT})(WorkerActor),
            "store": remote(runtime_env={"env_vars": _DIRECT | _KEEP_BUFFERS})(StoreActor),
        }
        self._actors: dict[str, Any] = {}
        # The kind of each actor that has answered. The rest may wait for a node for ever.
        self._placed: dict[str, str] = {}

    async def resources(self) -> Any:
        return await asyncio.to_thread(ray.cluster_resources)

    async def contention(self) -> Any:
        """The free CPUs, the nodes, and the names of all jobs' actors."""
        free = await asyncio.to_thread(ray.available_resources)
        nodes = [node["NodeID"] for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
        named = await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True)
        return free.get("CPU", 0), nodes, [actor["name"] for actor in named]

    async def create(self, name: str, kind: str, resources: dict[str, float], node: str | None) -> str:
        """Returns the id of the actor's node, once Ray has found it one."""
        options: dict[str, Any] = {_OPTIONS[key]: resources.pop(key) for key in resources.keys() & _OPTIONS}
        if node is not None:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
        asked = self._classes[kind].options(name=name, resources=resources, **options)
        self._actors[name] = asked.remote(self._settings)
        node_id: str = await self.call(name, "node")
        self._placed[name] = kind
        return node_id

    async def call(self, name: str, method: str, *arguments: Any) -> Any:
        if name not in self._actors:
            raise ray.exceptions.RayError("the actor has been ended")
        answer = getattr(self._actors[name], method).remote(*arguments).future()
        answer.cancel = lambda: False  # Ray Client's thread dies if it answers a cancelled future.
        return await asyncio.wrap_future(answer)

    async def _close(self, name: str) -> None:
        with contextlib.suppress(Exception), anyio.move_on_after(_CLOSE_SECONDS):
            await self.call(name, "close")

    async def end(self, name: str) -> None:
        if name in self._placed:
            await self._close(name)
            self._placed.pop(name, None)
        if name in self._actors:
            await asyncio.to_thread(ray.kill, self._actors.pop(name))

    async def close(self) -> None:
        """Workers go first, so that none writes to a removed folder. Ray ends the actors with this job."""
        for kind in self._classes:
            await asyncio.gather(*(self._close(name) for name, its in self._placed.items() if its == kind))
        with anyio.move_on_after(_SHUTDOWN_SECONDS):
            await asyncio.to_thread(ray.shutdown)
