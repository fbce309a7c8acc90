"""What the engine's own nodes can tell the planner, beyond what a user's node says."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from aiordd.core.node import Dependency, Node

T_co = TypeVar("T_co", covariant=True)

# When a node's partitions are kept while it lives, so that every action sees the same records: always; if
# a step before it may differ; or likewise, unless the action may stop before an endless source does.
Pinning: TypeAlias = Literal["always", "if_differing", "if_differing_and_finite"]


class FirstPass(NamedTuple):
    """A stage that must run before a node can: `then` gets each of its partitions' records."""

    # The id of the node that it serves. Stages with the same one are the same.
    owner: int
    kind: Literal["count", "schema"]
    node: Node[Any]
    then: Callable[[list[list[Any]]], None]


class BuiltinNode(Node[T_co]):
    """The base of the engine's nodes. Ask any node these things through `traits`."""

    # The user's function, if the node has one, and where it is called if that is not where the node runs.
    function: Any = None
    place: str | None = None
    # The most partitions that may run at once; 0 for no limit.
    max_width = 0
    pins: Pinning | None = None
    # False while `partitioner` rests on a user's word, which a reader that relies on it then checks.
    surely_placed = False
    # Whether it reads its narrow parents through a fused loop, which their plain steps can join.
    fuses = False
    # Whether it may read each partition of its shuffles as several segments, in turn.
    takes_segments = False
    # Paths on the driver's machine, which a cluster's workers must see too.
    local_paths: Sequence[str] = ()

    def estimated_size(self, parents: Sequence[int]) -> int:
        """Roughly how many bytes of input lie behind this node, given the same for its parents."""
        return max(parents, default=0)

    def first_passes(self) -> Sequence[FirstPass]:
        return ()

    def dependency_at(self, index: int) -> Dependency | None:
        """The one dependency that a partition uses, for a node with many parents."""
        return None


_DEFAULTS: BuiltinNode[Any] = BuiltinNode()


def traits(node: Node[Any]) -> BuiltinNode[Any]:
    return node if isinstance(node, BuiltinNode) else _DEFAULTS
