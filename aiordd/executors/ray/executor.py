"""The executor that users see. Nothing here imports Ray."""

import asyncio
import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from aiordd.core.arguments import positive_number
from aiordd.core.builtin_node import traits
from aiordd.core.errors import ContextError, redact
from aiordd.executors.base import Executor, Listener, Settings
from aiordd.executors.local import hash_identity
from aiordd.executors.ray import paths
from aiordd.executors.ray.cluster import Member, NodeLost, RayCluster
from aiordd.executors.ray.messages import Request
from aiordd.storage.blocks import Block

# Small enough to copy within a slice of the loop.
_PIECE_BYTES = 1 << 19
# A sample will do: it makes the error prompt, and the readers check every file again.
_PATHS_CHECKED = 64


def _checked(address: object, name: str) -> str:
    if not isinstance(address, str):
        raise TypeError(f"{name} must be a string such as '10.0.0.5:6379', not {type(address).__name__}")
    if not re.fullmatch(r"auto|[^/@\s]+:\d{1,5}", address):
        raise ValueError(
            f"{name} must be 'auto' or the HOST:PORT that `ray start --head` printed, not "
            f"{redact(address)!r}. RayExecutor starts no cluster, and does not use Ray Client."
        )
    return address


def _path_of(module: Any) -> Any:
    if not isinstance(module, ModuleType):
        return module
    return next(iter(getattr(module, "__path__", ())), module.__file__)


class RayExecutor(Executor):
    """Runs a Context's tasks on a Ray cluster that is already up, with a worker for each of its CPUs.

    - `address`: the head's HOST:PORT. By default, the cluster that this process has joined with
      `ray.init`, or else `RAY_ADDRESS`, or else the one that `ray start` began on this machine.
    - `runtime_env`: Ray's way to send code and packages to the nodes.
    - `timeout`: the seconds to wait for a first worker: on entry, and after the last one is lost.

    >>> executor = aiordd.RayExecutor("10.0.0.5:6379", runtime_env={"py_modules": ["shop"]})
    >>> on_cluster = aiordd.Context(executor=executor)
    """

    def __init__(
        self, address: str | None = None, *, runtime_env: Mapping[str, Any] | None = None, timeout: float = 60
    ) -> None:
        if not (runtime_env is None or isinstance(runtime_env, Mapping)):
            raise TypeError(f"runtime_env must be a dict, not {type(runtime_env).__name__}")
        self._address = None if address is None else _checked(address, "address")
        self._runtime_env = dict(runtime_env or {})
        if isinstance(modules := self._runtime_env.get("py_modules"), list):
            # The gateway is told where they are, so that it need not import them.
            self._runtime_env["py_modules"] = [_path_of(module) for module in modules]
        self._timeout = positive_number("timeout", timeout)
        self._contexts = 0
        self._cluster: RayCluster

    def _request(self, settings: Settings) -> Request:
        ray = sys.modules.get("ray")
        if ray is None and importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError("RayExecutor needs Ray: pip install 'aiordd[ray]'", name="ray")
        if self._address is None and ray is not None and ray.is_initialized():
            joined = ray.get_runtime_context()
            return Request(joined.gcs_address, {**joined.runtime_env, **self._runtime_env}, settings)
        address = self._address or "auto"
        if address == "auto":
            address = _checked(os.environ.get("RAY_ADDRESS") or "auto", "RAY_ADDRESS")
        return Request(address, self._runtime_env, settings)

    async def start(self, settings: Settings, listener: Listener) -> None:
        self._contexts += 1
        if self._contexts > 1:
            raise ContextError("this RayExecutor is in use by another Context; make one for each")
        # Ray admits only nodes with the driver's version of Python.
        self.hash_identity = f"{hash_identity()}/{settings.hash_seed}"
        self._cluster = RayCluster(self._request(settings), self._timeout, listener)
        await self._cluster.start()

    async def close(self) -> None:
        self._contexts -= 1
        if not self._contexts and hasattr(self, "_cluster"):
            await self._cluster.close()

    async def put(self, name: str, data: bytes) -> Block:
        while True:
            member = await self._cluster.any_member()
            try:
                for start in range(0, len(data), _PIECE_BYTES):
                    await self._cluster.call(member, "append", name, data[start : start + _PIECE_BYTES])
                return Block(*await self._cluster.call(member, "seal", name))
            except NodeLost:
                continue
            except BaseException:
                self.remove(member.store, [name])
                raise

    def remove(self, store: str, names: Sequence[str]) -> None:
        if (member := self._cluster.members.get(store)) is not None:
            self._cluster.tell(member, "discard", names)

    async def admit(self, node: Any) -> None:
        if node.on == "loop" or not (local := traits(node).local_paths):
            return
        expected = await asyncio.to_thread(paths.landmarks, local[:: 1 + len(local) // _PATHS_CHECKED])
        asking = (self._check_sees(member, expected) for member in self._cluster.members.values())
        for error in await asyncio.gather(*asking, return_exceptions=True):
            if error is not None and not isinstance(error, NodeLost):
                raise error

    async def _check_sees(self, member: Member, expected: dict[str, int]) -> None:
        found = await self._cluster.call(member, "identify", list(expected))
        for path, seen in zip(expected, found, strict=True):
            if seen != expected[path]:
                raise FileNotFoundError(
                    f"{path} is on this machine, and node {member.hosts[0]} does not see it (a copy "
                    "does not count). Use a URL such as s3://, or a folder that every node mounts there."
                )
