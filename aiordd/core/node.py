"""A dataset, as its five properties."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Self, TypeAlias, TypeVar

from aiordd.core.batches import Batches, batched_from, unbatched
from aiordd.core.errors import Origin
from aiordd.core.lifetimes import Once

if TYPE_CHECKING:
    from aiordd.core.dependency import Dependency
    from aiordd.core.partitioner import Partitioner
    from aiordd.core.task import TaskContext
    from aiordd.shipping.parcel import Parcel

T_co = TypeVar("T_co", covariant=True)

StorageLevel: TypeAlias = Literal["memory", "memory_and_disk", "disk"]
# When a node's partitions are kept while it lives, so that every action sees the same records: always; if
# a step before it may differ; or likewise, unless the action may stop before an endless source does.
Pinning: TypeAlias = Literal["always", "if_differing", "if_differing_and_finite"]

new_id = itertools.count(1).__next__


@dataclass(frozen=True)
class Partition:
    """One piece of a dataset. Subclass it, as a frozen dataclass or a plain class, to say which."""

    index: int


def numbered(count: int) -> list[Partition]:
    return [Partition(index) for index in range(count)]


class RunJob(Protocol):
    """Gives `function(records)` for each partition of `node`, or else each one's records as a list."""

    def __call__(
        self,
        node: Node[Any],
        /,
        function: Callable[[Iterator[Any]], Any] | None = None,
        partitions: Sequence[int] | None = None,
    ) -> Awaitable[list[Any]]: ...


class Ledger:
    """What the engine remembers about a node. Only `id` and `origin` travel to workers."""

    name: str | None = None
    level: StorageLevel | None = None
    # How many running jobs keep this node's blocks, with or without a level.
    holds = 0
    pinned = False
    # The application's classes and modules that functions in the lineage can reach.
    reach: frozenset[Any] = frozenset()
    partitions: Sequence[Partition] | None = None
    locations: Sequence[Sequence[str]] | None = None
    prepared: Once[None] | None = None
    parcel: Parcel | None = None
    arguments: tuple[Any, ...] | None = None
    # Roughly the bytes of input behind the node; 0 if unknown.
    size_hint = 0
    ready = False

    def __init__(self, node_id: int, origin: Origin) -> None:
        self.id = node_id
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.id, self.origin)

    @property
    def stored(self) -> bool:
        return self.level is not None or self.holds > 0 or self.pinned

    @functools.cached_property
    def listing(self) -> asyncio.Lock:
        return asyncio.Lock()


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
    # The most partitions that may run at once; 0 for no limit.
    max_width = 0
    # False if the node may stop before its parent's end, so that accumulators saw only a part.
    reads_all = True
    # False if `get_partitions` does not need what `prepare` finds.
    prepares_partitions = True
    pins: Pinning | None = None
    # False while `partitioner` rests on a user's word, which a reader that relies on it then checks.
    surely_placed = False

    ledger: Ledger

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        node = super().__new__(cls)
        vars(node)["ledger"] = Ledger(new_id(), Origin.of_caller(cls.__name__))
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

    def size_hint(self, parents: Sequence[int]) -> int:
        """Roughly how many bytes of input lie behind this node, given the same for its parents."""
        return max(parents, default=0)

    async def prepare(self, run_job: RunJob) -> None:
        """Runs once, on the loop, before the node's first job; for nodes that need a job of their own."""

    def iterator(self, split: Partition, task: TaskContext) -> AsyncGenerator[T_co, None]:
        """One partition's records, from the cache if they are there. Children read parents this way."""
        return task.own(unbatched(task.open(self, split)))

    def batches(self, split: Partition, task: TaskContext) -> Batches[T_co]:
        """As `iterator`, in batches."""
        return task.open(self, split)


def _evaluated_once(get_partitions: Callable[[Any], Awaitable[Sequence[Partition]]]) -> Any:
    @functools.wraps(get_partitions)
    async def once(node: Node[Any]) -> Sequence[Partition]:
        if type(node).get_partitions is not once:  # Reached through super().
            return await get_partitions(node)
        ledger = node.ledger
        if ledger.partitions is None:
            async with ledger.listing:
                if ledger.partitions is None:
                    ledger.partitions = await get_partitions(node)
        return ledger.partitions

    return once
