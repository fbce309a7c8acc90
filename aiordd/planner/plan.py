"""The physical plan: what the scheduler runs, and what `explain()` and the dashboard show."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.node import Dependency, Node
from aiordd.core.partitioner import Partitioner, RangePartitioner

StageKind: TypeAlias = Literal["shuffle", "cache", "sample", "count", "schema", "result"]


@dataclass(frozen=True)
class Facts:
    """All that the planner knows beside the lineage."""

    # How many partitions of a stage exist, by its id.
    finished: Callable[[int], int]
    # Whether a node's function draws random numbers.
    draws: Callable[[Node[Any]], bool]
    # The plans of the shuffles that some living node reads, by dependency id.
    shuffles: Mapping[int, "ShufflePlan"]
    parallelism: int
    optimize: bool = True
    # Of the action: whether it may leave records unread, and the ids of nodes that it will ask for again.
    may_stop_early: bool = False
    read_again: Collection[int] = ()
    # How it merges the partitions' totals, if not as the root does.
    merge: Callable[[Any, Any], Any] | None = None


class ShuffleLayout(NamedTuple):
    """The rules' choices for one shuffle."""

    dependency: ShuffleDependency
    segments_each: int = 1
    # Whether its keys must be sampled before they can be placed.
    samples: bool = False
    # If not 0, map tasks only pack their pairs, and this many other tasks partition them.
    partitioning_tasks: int = 0
    # See `PhysicalStage`.
    unplaced: frozenset[int] = frozenset()


@dataclass(frozen=True)
class ShufflePlan:
    """The nodes that write one shuffle. Its readers keep it, and the blocks go when they do."""

    layout: ShuffleLayout
    writer: Node[Any]
    # Places keys in segments, of which there may be several to a partition.
    segmenter: Partitioner
    sample: Node[Any] | None

    def segments(self, index: int) -> range:
        """The segments of each map output that make up partition `index`."""
        each, total = self.layout.segments_each, self.segmenter.num_partitions
        if isinstance(self.segmenter, RangePartitioner):
            return range(index * each, (index + 1) * each)
        return range(index, total, total // each)


class Operator(NamedTuple):
    node: Node[Any]
    # "workers" or "loop".
    on: str
    # Whether it shares a loop with its neighbour.
    fused: bool
    # Whether it is expected to run on Arrow arrays; and the fields that it reads, or why it stays in Python.
    on_columns: bool
    note: str | None


@dataclass(frozen=True)
class PhysicalStage:
    """Operators that one task runs. A shuffle's stage has its writer's id, and a cache's its node's."""

    id: int
    kind: StageKind
    # What a task computes: for a shuffle or a cache, the node that writes the block.
    root: Node[Any]
    # None until the input has been listed.
    partitions: int | None
    finished: int
    operators: tuple[Operator, ...]
    # The ids of the stages that it needs.
    parents: tuple[int, ...]
    # What the driver does with the records of a sample or a count, before later stages can run.
    then: Callable[[list[list[Any]]], None] | None = None
    # The ids of joins that read their small side whole and shuffle nothing, and of the steps after them.
    unplaced: frozenset[int] = frozenset()

    @property
    def reused(self) -> bool:
        return 0 < self.finished == self.partitions


@dataclass(frozen=True)
class PhysicalPlan:
    """How one node is computed. Each rule takes one and returns another; none changes a node."""

    root: Node[Any]
    facts: Facts
    # The lineage that is still to compute, parents first, and for each node the dependencies to follow.
    nodes: tuple[Node[Any], ...] = ()
    links: Mapping[int, Sequence[Dependency]] = field(default_factory=dict)
    # Ids of nodes: those kept as blocks during the action, and those of them kept for as long as they live.
    kept: frozenset[int] = frozenset()
    pinned: frozenset[int] = frozenset()
    # By dependency id: choices for the shuffles that have never run, and then the plans of all.
    layouts: Mapping[int, ShuffleLayout] = field(default_factory=dict)
    shuffles: Mapping[int, ShufflePlan] = field(default_factory=dict)
    # The ids of the plain steps that join their reader's loop.
    fused: frozenset[int] = frozenset()
    # The ids of the nodes that are expected to give Arrow arrays, and what `explain()` says of some nodes.
    columnar: frozenset[int] = frozenset()
    notes: Mapping[int, str] = field(default_factory=dict)
    # For the root's stage.
    unplaced: frozenset[int] = frozenset()
    # Parents first. The last is the root's.
    stages: tuple[PhysicalStage, ...] = ()


def partition_count(node: Node[Any]) -> int | None:
    partitions = node.node_state.partitions
    return None if partitions is None else len(partitions)
