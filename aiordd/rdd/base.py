"""What every RDD has: its five properties, a name, and caching."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast, get_args

from aiordd.core.errors import as_failure
from aiordd.core.lineage import dependencies_of
from aiordd.core.node import Dependency, Node
from aiordd.core.node_state import Partition, StorageLevel
from aiordd.core.partitioner import Partitioner
from aiordd.core.task import TaskContext
from aiordd.driver.driver import Driver

if TYPE_CHECKING:
    from aiordd.rdd import RDD

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class Base(Generic[T_co]):
    def __init__(self, driver: Driver, node: Node[T_co]) -> None:
        self._driver = driver
        self.node = node

    def _wrap(self, node: Node[Any], *arguments: object) -> RDD[Any]:
        """The RDD of a new node. A checkpoint knows it by the method's name, this RDD and `arguments`.

        Give all that shapes the records, other parents included, as the user gave it: no default that
        depends on the context, and none of the engine's own objects. Stored checkpoints depend on the order.
        """
        node.node_state.arguments = (self.node, *arguments)
        return self._rdd_of(node)

    def _typed_like(self, *parents: Base[Any]) -> Self:
        """Says that this new RDD only selects or moves its parents' records."""
        self.node.node_state.typed_like = tuple(parent.node for parent in parents)
        return self

    def _rdd_of(self, node: Node[Any]) -> RDD[Any]:
        return cast("RDD[Any]", type(self)(self._driver, node))

    def _node_of(self, other: object) -> Node[Any]:
        return node_of(other, self._driver)

    async def _act(self, action: Callable[..., Coroutine[Any, Any, U]], node: Node[Any], *args: Any) -> U:
        try:
            return await self._driver.submit(lambda job: action(job, node, *args), name=self.name)
        except StopAsyncIteration as error:  # From a last merge; it would quietly end the caller's iterator.
            raise as_failure(error) from error

    def __iter__(self) -> Any:
        raise TypeError("an RDD is read with `async for`, or with `await rdd.collect()`")

    async def get_partitions(self) -> Sequence[Partition]:
        """The partitions. This lists files if it must, but computes no records.

        >>> await ctx.range(10, num_slices=2).get_partitions()
        [Partition(index=0), Partition(index=1)]
        """
        return await self._driver.partitions(self.node)

    async def get_num_partitions(self) -> int:
        """The number of partitions.

        >>> await ctx.range(10, num_slices=3).get_num_partitions()
        3
        """
        return len(await self.get_partitions())

    def compute(self, split: Partition, task: TaskContext) -> AsyncIterator[T_co]:
        """One partition's records, inside a task. A node that runs in workers keeps `rdd.node` instead."""
        return self.node.iterator(split, task)

    @property
    def dependencies(self) -> Sequence[Dependency]:
        """How this RDD's partitions come from its parents'."""
        return dependencies_of(self.node)

    @property
    def partitioner(self) -> Partitioner | None:
        """How the keys are placed, if that is known. RDDs with equal partitioners join without a shuffle."""
        return self.node.partitioner

    async def preferred_locations(self, split: Partition) -> Sequence[str]:
        """The hosts that hold the data of a partition, or of the partitions that it is made from."""
        return await self._driver.submit(lambda job: job.locations(self.node, split.index), is_job=False)

    @property
    def name(self) -> str | None:
        """The name given with `set_name`."""
        return self.node.node_state.name

    def set_name(self, name: str) -> Self:
        """Names this RDD in plans, jobs and the dashboard.

        >>> ctx.range(3).set_name("ids").name
        'ids'
        """
        self.node.node_state.name = str(name)
        return self

    @property
    def storage_level(self) -> StorageLevel | None:
        """The level given to `persist`, or None."""
        return self.node.node_state.level

    def cache(self) -> Self:
        """`persist("memory")`.

        >>> squares = ctx.range(4).map(lambda n: n * n).cache()
        >>> await squares.sum(), await squares.max()
        (14, 9)
        """
        return self.persist()

    def persist(self, level: StorageLevel = "memory") -> Self:
        """Keeps each partition once it has been computed, until `unpersist` or until the RDD is dropped.

        At "memory", the least recently used partitions go when the cache passes half of the workers'
        memory, and are computed again when needed. At "memory_and_disk" and "disk" they all stay.

        >>> ctx.range(4).persist("disk").storage_level
        'disk'
        """
        if level not in get_args(StorageLevel):
            raise ValueError(f'level must be "memory", "memory_and_disk" or "disk", not {level!r}')
        self.node.node_state.level = level
        return self

    def unpersist(self) -> Self:
        """Drops the cached partitions, once the jobs that are reading them have ended.

        >>> ctx.range(4).cache().unpersist().storage_level is None
        True
        """
        self.node.node_state.level = None
        self._driver.release(self.node.node_state)
        return self


def node_of(rdd: object, driver: Driver) -> Node[Any]:
    if not isinstance(rdd, Base):
        raise TypeError(
            f"expected an RDD, not {type(rdd).__name__}; ctx.parallelize makes one from a collection"
        )
    if rdd._driver is not driver:
        raise ValueError("these RDDs belong to different contexts")
    return rdd.node
