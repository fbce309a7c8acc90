"""A partition, and what the engine remembers about a node."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from aiordd.core.errors import CallSite
from aiordd.core.lifetimes import Once

StorageLevel: TypeAlias = Literal["memory", "memory_and_disk", "disk"]

new_id = itertools.count(1).__next__


@dataclass(frozen=True)
class Partition:
    """One piece of a dataset. Subclass it, as a frozen dataclass or a plain class, to say which."""

    index: int


def numbered(count: int) -> list[Partition]:
    return [Partition(index) for index in range(count)]


class NodeState:
    """What the engine remembers about a node. Only the driver writes it; only `id` and `origin` travel."""

    name: str | None = None
    # What the user asked for, by which a checkpoint knows the node. None for a node that the engine adds.
    arguments: tuple[Any, ...] | None = None
    # The nodes whose records it gives unchanged, so that their columns' types are its own.
    typed_like: tuple[Any, ...] = ()

    # Why its partitions are kept as blocks: the user's wish, running jobs, or so that all actions agree.
    level: StorageLevel | None = None
    holds = 0
    pinned = False

    # For a user's node: takes it, and gives an async context manager that is held while it is listed.
    around_listing: Callable[[Any], AbstractAsyncContextManager[None]] | None = None
    # Found by listing. The size is roughly the bytes of input behind the node, or 0 if that is unknown.
    listed = False
    prepared: Once[None] | None = None
    partitions: Sequence[Partition] | None = None
    locations: Sequence[Sequence[str]] | None = None
    size = 0
    # Whether a source behind it may give Arrow arrays, and whether the last plan expected them of this node.
    may_have_columns = gave_columns = False
    # Whether a stage that ends at this node has had an `OrderMattersError`.
    order_matters = False

    # Fixed at the first action: a `ShufflePlan` by dependency id, and the `SerializedNode`.
    shuffles: Mapping[int, Any] = MappingProxyType({})
    serialized: Any = None
    # The application's classes, modules and resources that functions in the lineage can reach.
    reach: frozenset[Any] | None = None

    def __init__(self, node_id: int, origin: CallSite) -> None:
        self.id = node_id
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeState, (self.id, self.origin)

    @property
    def stored(self) -> bool:
        return self.level is not None or self.holds > 0 or self.pinned

    @functools.cached_property
    def listing(self) -> asyncio.Lock:
        return asyncio.Lock()
