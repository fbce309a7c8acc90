"""Skips the shuffle of a parent whose keys are already in place.

It applies as the lineage is built, since partitioners are known by then and `rdd.dependencies` shows it.
"""

from typing import Any

from aiordd.core.dependency import Aggregator, OneToOneDependency, Serializer, ShuffleDependency
from aiordd.core.node import Dependency, Node
from aiordd.core.partitioner import Partitioner
from aiordd.nodes.io.cache import Snapshot
from aiordd.nodes.wide.shuffled import CombinedInPlace, Shuffled


def link_by_key(
    parent: Node[Any], partitioner: Partitioner, serializer: Serializer | None, optimize: bool
) -> Dependency:
    if optimize and parent.partitioner == partitioner:
        return OneToOneDependency(parent)
    return ShuffleDependency(parent, partitioner, serializer=serializer)


def placed_by_key(
    parent: Node[Any],
    partitioner: Partitioner,
    aggregator: Aggregator | None,
    serializer: Serializer | None,
    optimize: bool,
) -> Node[Any]:
    if not (optimize and parent.partitioner == partitioner):
        return Shuffled(parent, partitioner, aggregator, serializer=serializer)
    # A node even where nothing moves, so that a checkpoint sees the same steps either way.
    return Snapshot(parent) if aggregator is None else CombinedInPlace(parent, aggregator)
