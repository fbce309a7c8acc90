"""The executor that users see. Nothing here imports Ray."""

import asyncio
import importlib.util
import math
import os
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from aiordd.core.arguments import positive_number
from aiordd.core.builtin_node import traits
from aiordd.core.errors import ContextError, redact
from aiordd.core.imports import if_imported
from aiordd.executors.base import ElasticListener, Executor, Link, Settings
from aiordd.executors.local import hash_identity
from aiordd.executors.ray import paths
from aiordd.executors.ray.cluster import Policy, RayCluster
from aiordd.executors.ray.gateway import CallFailed, Request
from aiordd.executors.ray.remote_worker import LOST, RemoteLink
from aiordd.storage.blocks import Block

# A sample will do: it makes the error prompt, and the readers check every file again.
_PATHS_CHECKED = 64


def _checked(address: object, name: str) -> str:
    if not isinstance(address, str):
        raise TypeError(f"{name} must be a string such as '10.0.0.5:6379', not {type(address).__name__}")
    if not re.fullmatch(r"auto|(ray://)?[^/@\s]+:\d{1,5}", address):
        raise ValueError(
            f"{name} must be 'auto', the HOST:PORT that `ray start --head` printed, or ray://HOST:PORT, "
            f"not {redact(address)!r}. RayExecutor starts no cluster."
        )
    return address


def _path_of(module: Any) -> Any:
    if not isinstance(module, ModuleType):
        return module
    return next(iter(getattr(module, "__path__", ())), module.__file__)


def _resources(given: object) -> dict[str, float]:
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise TypeError(f"resources must be a dict such as {{'GPU': 1}}, not {given!r}")
    amounts = {"CPU": 1, **given}.items()
    checked = {name: positive_number(f"resources[{name!r}]", n) for name, n in amounts if n != 0}
    if not checked or math.inf in checked.values():
        raise ValueError(f"resources must reserve a finite amount of something, not {given!r}")
    return checked


class RayExecutor(Executor):
    """Runs a Context's tasks on a Ray cluster, with workers that come as tasks queue and go when idle.

    - `address`: the head's HOST:PORT, or ray://HOST:PORT from outside the cluster. By default, the cluster
      that this process has joined with `ray.init`, or else `RAY_ADDRESS`, or else the one on this machine.
    - `resources`: what each worker reserves, by Ray's names. That is one "CPU" unless you say otherwise.
    - `runtime_env`: Ray's way to send code and packages to the nodes.
    - `timeout`: the seconds that entering waits for Ray, and that a job waits while there is no worker.
    - `idle_timeout`: the seconds for which a worker is kept after its last task.

    >>> executor = aiordd.RayExecutor("10.0.0.5:6379", resources={"GPU": 1})
    >>> on_cluster = aiordd.Context(executor=executor, workers=8)
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        resources: Mapping[str, float] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        timeout: float = 600,
        idle_timeout: float = 30,
    ) -> None:
        if not (runtime_env is None or isinstance(runtime_env, Mapping)):
            raise TypeError(f"runtime_env must be a dict, not {type(runtime_env).__name__}")
        self._address = None if address is None else _checked(address, "address")
        self._runtime_env = dict(runtime_env or {})
        if isinstance(modules := self._runtime_env.get("py_modules"), list):
            # The gateway is told where they are, so that it need not import them.
            self._runtime_env["py_modules"] = [_path_of(module) for module in modules]
        self._policy = Policy(
            _resources({} if resources is None else resources),
            positive_number("timeout", timeout),
            positive_number("idle_timeout", idle_timeout),
        )
        self._contexts = 0
        self._cluster: RayCluster

    def _request(self, settings: Settings) -> Request:
        ray = if_imported("ray")
        if ray is None and importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError("RayExecutor needs Ray: pip install '/path/to/aiordd[ray]'", name="ray")
        if self._address is None and ray is not None and ray.is_initialized():
            if ray.util.client.ray.is_connected():
                raise ValueError(
                    "this process has joined Ray through ray://; give RayExecutor that address too"
                )
            joined = ray.get_runtime_context()
            return Request(joined.gcs_address, {**joined.runtime_env, **self._runtime_env}, settings)
        address = self._address or "auto"
        if address == "auto":
            address = _checked(os.environ.get("RAY_ADDRESS") or "auto", "RAY_ADDRESS")
        if address.startswith("ray://") and importlib.util.find_spec("grpc") is None:
            raise ModuleNotFoundError(
                "a ray:// address needs grpcio: pip install '/path/to/aiordd[ray]'", name="grpc"
            )
        return Request(address, self._runtime_env, settings)

    async def start(self, settings: Settings, listener: ElasticListener) -> None:
        self._contexts += 1
        if self._contexts > 1:
            raise ContextError("this RayExecutor is in use by another Context; make one for each")
        # Ray admits only nodes with the driver's version of Python.
        self.hash_identity = f"{hash_identity()}/{settings.hash_seed}"
        self._cluster = RayCluster(self._request(settings), self._policy, listener)
        self.room = await self._cluster.start()

    async def close(self) -> None:
        self._contexts -= 1
        if not self._contexts and hasattr(self, "_cluster"):
            await self._cluster.close()

    def demand(self, tasks: int) -> None:
        self._cluster.demand(tasks)

    async def put(self, name: str, data: bytes, *, replaceable: bool = False) -> Block:
        return await self._cluster.stores.put(name, data, replaceable)

    def remove(self, store: str, names: Sequence[str]) -> None:
        self._cluster.stores.remove(store, names)

    async def admit(self, node: Any, link: Link) -> None:
        assert isinstance(link, RemoteLink)
        if not (local := traits(node).local_paths) or node.node_state in link.admitted:
            return
        expected = await asyncio.to_thread(paths.landmarks, local[:: 1 + len(local) // _PATHS_CHECKED])
        try:
            found = await link.worker.actor.call("identify", list(expected))
        except CallFailed:
            return link.worker.leave(LOST, None)
        for path, seen in zip(expected, found, strict=True):
            if seen != expected[path]:
                raise FileNotFoundError(
                    f"{path} is on this machine, and node {link.hosts[0]} does not see it (a copy "
                    "does not count). Use a URL such as s3://, or a folder that every node mounts there."
                )
        link.admitted.add(node.node_state)
