"""What all the parts of one driver share."""

import asyncio
import contextlib
import contextvars
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from aiordd.core.errors import ShippingError
from aiordd.core.node import Node
from aiordd.core.pacing import Pacer
from aiordd.driver.broadcast_blocks import BroadcastBlocks
from aiordd.driver.connection import Connection
from aiordd.driver.stages import StageRegistry
from aiordd.executors import wire
from aiordd.executors.base import Executor, Settings
from aiordd.executors.local import usable_cores
from aiordd.planner.plan import Facts, ShufflePlan
from aiordd.scheduler.state import SchedulerState
from aiordd.shipping.resource import Resources
from aiordd.shipping.serialized_node import SerializedNode, serialize_node
from aiordd.watching.monitor import Monitor


class DriverEnv:
    """One context's settings, workers and blocks. It starts no work; `DAGScheduler` does."""

    def __init__(self, executor: Executor, settings: Settings, monitor: Monitor) -> None:
        self.executor = executor
        self.settings = settings
        self.monitor = monitor
        self.default_parallelism = settings.workers or usable_cores()
        self.state = SchedulerState()
        self.stages = StageRegistry(self.state, settings.memory // 2, self.soon)
        self.shuffles = weakref.WeakValueDictionary[int, ShufflePlan]()
        self.broadcasts = BroadcastBlocks(executor, self.soon, self._forget)
        self.connections: dict[str, Connection] = {}
        self.pacer = Pacer()
        self.resources = Resources(partial(self.soon, self._forget_resource))
        self.loop: asyncio.AbstractEventLoop | None = None
        self.closed = False
        # Carries out what the state has decided. `DAGScheduler` sets it.
        self.advance: Callable[[], None] = lambda: None

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls `function` on the loop. Safe from any thread, and from the garbage collector."""

        def call() -> None:
            if not self.closed:
                function(*arguments)
                self.advance()

        if self.loop is not None and not self.closed:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(call, context=contextvars.Context())

    def facts(self, *, for_running: bool = True) -> Facts:
        """Only an action fixes the values that a step's function has captured."""
        draws = (lambda node: serialize_node(node).draws) if for_running else _would_draw
        return Facts(
            self.stages.finished, draws, self.shuffles, self.default_parallelism, self.settings.optimize
        )

    def _forget_resource(self, resource_id: int) -> None:
        self.resources.release(resource_id)
        self._forget(resource_id)

    def _forget(self, object_id: int) -> None:
        for connection in self.connections.values():
            connection.send(wire.Forget(object_id))


def _would_draw(node: Node[Any]) -> bool:
    try:
        return bool((node.node_state.serialized or SerializedNode.of(node, node.node_state.origin)).draws)
    except ShippingError:
        return False
