"""Walks over lineage. None recurses, so depth is no limit."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiordd.core.builtin_node import traits
from aiordd.core.dependency import NarrowDependency
from aiordd.core.node import Dependency, Node


class _UndeclaredDependency(NarrowDependency):
    """A parent kept in an attribute but not declared, of which any partition may be read."""

    overlaps = False

    def get_parents(self, index: int) -> Sequence[int]:
        return range(len(partitions_of(self.parent)))


def partitions_of(node: Node[Any]) -> Sequence[Any]:
    """The partitions of a node whose `get_partitions` has run."""
    assert node.node_state.partitions is not None
    return node.node_state.partitions


def dependencies_of(node: Node[Any]) -> Sequence[Dependency]:
    if declared := node.dependencies:
        return declared
    found: list[Dependency] = []
    for value in vars(node).values():
        holds_nodes = isinstance(value, list | tuple) and value and isinstance(value[0], Node)
        found += [
            _UndeclaredDependency(v) for v in (value if holds_nodes else [value]) if isinstance(v, Node)
        ]
    return found


def dependencies_at(node: Node[Any], index: int) -> Sequence[Dependency]:
    """The dependencies that one partition may use. A node of many parents can narrow them down."""
    only = traits(node).dependency_at(index)
    return dependencies_of(node) if only is None else [only]


def parents_of(node: Node[Any]) -> list[Node[Any]]:
    return [dependency.parent for dependency in dependencies_of(node)]


def narrow_parents_of(node: Node[Any]) -> list[Node[Any]]:
    return [link.parent for link in dependencies_of(node) if isinstance(link, NarrowDependency)]


def parents_first(
    root: Node[Any], parents: Callable[[Node[Any]], Iterable[Node[Any]]] = parents_of
) -> list[Node[Any]]:
    """`root` and the nodes that `parents` leads to, each once and after its own parents."""
    order = []
    seen = {root.node_state.id}
    stack = [(root, iter(parents(root)))]
    while stack:
        for parent in stack[-1][1]:
            if parent.node_state.id not in seen:
                seen.add(parent.node_state.id)
                stack.append((parent, iter(parents(parent))))
                break
        else:
            order.append(stack.pop()[0])
    return order
