"""The base of nodes that turn each partition of one parent into one partition."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import BuiltinNode, traits
from aiordd.core.dependency import OneToOneDependency
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext

T = TypeVar("T")


def beside(*parents: Node[Any]) -> str:
    """Where to run a node that does little, so that records do not travel for its sake."""
    return "loop" if parents and all(parent.on == "loop" for parent in parents) else "workers"


class Unary(BuiltinNode[T]):
    def __init__(self, parent: Node[Any], *, keeps_keys: bool = False, on: str = "workers") -> None:
        if not isinstance(keeps_keys, bool):  # A stray number would claim that keys are in place.
            raise TypeError(f"preserves_partitioning must be True or False, not {keeps_keys!r}")
        self.parent = parent
        self.dependencies = [OneToOneDependency(parent)]
        self.partitioner = parent.partitioner if keeps_keys else None
        self.surely_placed = traits(parent).surely_placed
        self.on = on

    async def get_partitions(self) -> Sequence[Partition]:
        return await self.parent.get_partitions()

    def read(self, split: Partition, task: TaskContext) -> "aclosing[Batches[Any]]":
        return aclosing(self.parent.batches(split, task))

    def read_with_vectors(self, split: Partition, task: TaskContext) -> "aclosing[Batches[Any]]":
        """As `read`, but a batch may be a `Vector`."""
        return aclosing(task.open(self.parent, split, any_form=task.optimize and Vector))

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("dependencies", "partitioner")
        }
