"""A dataset, as its five properties."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, Generic, Protocol, Self, TypeVar

from aiordd.core.batches.streams import Batches, batched_from, unbatched
from aiordd.core.errors import CallSite
from aiordd.core.node_state import NodeState, Partition, new_id
from aiordd.core.partitioner import Partitioner
from aiordd.core.readings import Reading
from aiordd.core.task import TaskContext

T_co = TypeVar("T_co", covariant=True)


class RunJob(Protocol):
    """Gives `function(records)` for each partition of `node`, or else each one's records as a list."""

    def __call__(
        self,
        node: Node[Any],
        /,
        function: Callable[[Iterator[Any]], Any] | None = None,
        partitions: Sequence[int] | None = None,
    ) -> Awaitable[list[Any]]: ...


class Dependency:
    """A link to `parent`."""

    def __init__(self, parent: Node[Any]) -> None:
        if not isinstance(parent, Node):
            raise TypeError(f"a parent must be a Node, not {type(parent).__name__}; an RDD's is rdd.node")
        self.parent = parent


class Node(Generic[T_co]):
    """A dataset. Subclasses define `get_partitions`, and `compute` or `compute_batches`.

    They may also set `dependencies` and `partitioner`, and define `preferred_locations` and `prepare`.
    `compute` runs in a worker, on a copy of the node, unless `on` is "loop".
    """

    dependencies: Sequence[Dependency] = ()
    partitioner: Partitioner | None = None
    # "anywhere" is for cheap sources, which run beside whatever reads them.
    on: str = "workers"
    # Whether a partition may be computed again after a fault.
    replayable = True
    # How many partitions should run at once because they mostly wait; 0 for one a worker.
    width = 0

    node_state: NodeState

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        node = super().__new__(cls)
        vars(node)["node_state"] = NodeState(new_id(), CallSite.of_caller(cls.__name__))
        return node

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "get_partitions" in vars(cls):
            cls.get_partitions = _evaluated_once(cls.get_partitions)  # type: ignore[method-assign]

    @property
    def indeterminate(self) -> bool:
        """Whether computing a partition again may give other records, or repeat paid calls."""
        return self.on == "loop"

    async def get_partitions(self) -> Sequence[Partition]:
        """The partitions, with indexes 0, 1, 2 and so on. Evaluated once, on the loop."""
        raise NotImplementedError(f"{type(self).__name__} must define get_partitions")

    def compute(self, split: Any, task: TaskContext) -> AsyncIterator[T_co]:
        """An async generator of one partition's records."""
        return unbatched(self.compute_batches(split, task))

    def compute_batches(self, split: Any, task: TaskContext) -> Batches[T_co]:
        """An async generator of lists of records; faster than `compute`, which it replaces."""
        if type(self).compute is Node.compute:
            raise NotImplementedError(f"{type(self).__name__} must define compute or compute_batches")
        return batched_from(f"{type(self).__name__}.compute", self.compute(split, task), task.stalls)

    async def preferred_locations(self, split: Any) -> Sequence[str]:
        """The hosts that hold a partition's data."""
        return ()

    async def prepare(self, run_job: RunJob) -> None:
        """Runs once, on the loop, before the node's first job; for nodes that need a job of their own."""

    def iterator(self, split: Partition, task: TaskContext) -> AsyncGenerator[T_co, None]:
        """One partition's records, from the cache if they are there. Children read parents this way."""
        return task.own(_records_of(task.open(self, split), task.reading(self, split)))

    def batches(self, split: Partition, task: TaskContext) -> Batches[T_co]:
        """As `iterator`, in batches."""
        return task.open(self, split)


async def _records_of(batches: Batches[T_co], reading: Reading) -> AsyncGenerator[T_co, None]:
    async with aclosing(batches):
        async for batch in batches:
            for record in reading.each(batch):
                yield record


def _evaluated_once(get_partitions: Callable[[Any], Awaitable[Sequence[Partition]]]) -> Any:
    @functools.wraps(get_partitions)
    async def once(node: Node[Any]) -> Sequence[Partition]:
        if type(node).get_partitions is not once:  # Reached through super().
            return await get_partitions(node)
        node_state = node.node_state
        if node_state.partitions is None:
            async with node_state.listing:
                if node_state.partitions is None:
                    node_state.partitions = await get_partitions(node)
        return node_state.partitions

    return once
