"""Finds out what the planner needs to know of a lineage: its partitions, their sizes and their hosts."""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from aiordd.core.builtin_node import BuiltinNode, traits
from aiordd.core.dependency import NarrowDependency
from aiordd.core.lifetimes import Once
from aiordd.core.lineage import dependencies_at, parents_first, parents_of
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.pacing import Pacer
from aiordd.core.scan import Scan


async def list_lineage(
    root: Node[Any], prepare: Callable[[Node[Any]], Coroutine[Any, Any, None]], pacer: Pacer
) -> None:
    """Goes from the sources down, so that no node's own call recurses."""
    for node in parents_first(root, lambda node: () if node.node_state.listed else parents_of(node)):
        state = node.node_state
        if state.listed:
            continue
        if node.on not in ("workers", "loop", "anywhere"):
            raise ValueError(f'{type(node).__name__}.on must be "workers" or "loop", not {node.on!r}')
        async with state.around_listing(node) if state.around_listing else nullcontext():
            if type(node).prepare is not Node.prepare:
                state.prepared = state.prepared or Once()
                await state.prepared.run(partial(prepare, node))
            partitions = await node.get_partitions()
            if not isinstance(node, BuiltinNode):
                _check_partitions(node, partitions)
            state.may_have_columns = (
                traits(node).takes_scans
                or traits(node).on_columns(Scan(), ()) is True
                or any(parent.node_state.may_have_columns for parent in parents_of(node))
            )
        if type(node).preferred_locations is not Node.preferred_locations:
            state.locations = [await node.preferred_locations(split) for split in partitions]
        state.size = traits(node).estimated_size([parent.node_state.size for parent in parents_of(node)])
        state.listed = True
        await pacer.pause()


def hosts_behind(node: Node[Any], index: int) -> list[str]:
    """The hosts that a listed partition prefers, or that those which it is made from do."""
    hosts: list[str] = []
    pending = [(node, index)]
    while pending:
        node, index = pending.pop()
        hosts += node.node_state.locations[index] if node.node_state.locations else ()
        for link in dependencies_at(node, index):
            if isinstance(link, NarrowDependency):
                pending += [(link.parent, parent_index) for parent_index in link.get_parents(index)]
    return list(dict.fromkeys(hosts))


def _check_partitions(node: Node[Any], partitions: Any) -> None:
    if not isinstance(partitions, Sequence) or not all(
        isinstance(split, Partition) and split.index == position for position, split in enumerate(partitions)
    ):
        raise ValueError(
            f"{type(node).__name__}.get_partitions must return a list of Partition, indexed from 0"
        )
