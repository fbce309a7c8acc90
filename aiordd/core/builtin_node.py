"""What the engine's own nodes can tell the planner, beyond what a user's node says."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from aiordd.core.dependency import Aggregator
from aiordd.core.node import Dependency, Node
from aiordd.core.scan import Scan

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
    # Whether a batch that it gives may hold records from before its parent's latest batch.
    mixes_files = False
    # Whether it gives Arrow arrays whenever it gets them.
    passes_columns = False
    # Whether it reads generators of the user's, which may be endless.
    may_subscribe = False
    # Whether it needs every record that came before a failure.
    drains = False
    # Paths on the driver's machine, which a cluster's workers must see too.
    local_paths: Sequence[str] = ()
    # For the records of a window, the id of the job that closed it.
    feed_id = 0
    # Whether this source would gain from a `Scan`, and the one that its reader in this task has given it.
    takes_scans = False
    scan = Scan()
    # Whether it is a source whose records have fields that it can leave unread.
    has_fields = False
    # How it merges a partition's records, or its pairs, for an action.
    totals: Aggregator | None = None
    # Of a join with one small side: what it reads instead of its shuffles, if its stage says so.
    unshuffled: Sequence[Dependency] = ()

    def estimated_size(self, parents: Sequence[int]) -> int:
        """Roughly how many bytes of input lie behind this node, given the same for its parents."""
        return max(parents, default=0)

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool | str:
        """Whether it gives Arrow arrays, given which of its parents do. A text says why it cannot."""
        return self.passes_columns and any(inputs)

    def first_passes(self) -> Sequence[FirstPass]:
        return ()

    def dependency_at(self, index: int) -> Dependency | None:
        """The one dependency that a partition uses, for a node with many parents."""
        return None


_DEFAULTS: BuiltinNode[Any] = BuiltinNode()


def traits(node: Node[Any]) -> BuiltinNode[Any]:
    return node if isinstance(node, BuiltinNode) else _DEFAULTS


def scanned(node: Node[T_co], scan: Scan) -> Node[T_co]:
    """The same node for one reader, since others in the task may need other fields."""
    if not isinstance(node, BuiltinNode):
        return node
    twin = object.__new__(type(node))
    vars(twin).update(vars(node), scan=scan)
    return twin
