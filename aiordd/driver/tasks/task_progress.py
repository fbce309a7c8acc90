"""Estimates how much of a task is done, from its readings in the driver and in its worker.

A source knows what share of its partition it has read. Sources read ahead, so each step after it scales that
by the share of its input that the step has finished with.
"""

from collections.abc import Iterable, Sequence

from aiordd.core.readings import Position
from aiordd.core.task import Metrics
from aiordd.driver.tasks.task_spec import PartitionId, TaskSpec
from aiordd.executors.worker import TaskReport

# Only a segment's last batch has fewer keys than this, unless they come from a merge of sorted runs.
_FULL_BATCH = 1024
_UNOPENED = Position(None, 0, 0, 0)


def task_progress(
    spec: TaskSpec, own: Iterable[tuple[PartitionId, Position]], reports: Sequence[TaskReport]
) -> float:
    positions = dict(own)
    for report in reports:
        for (node_id, index), fields in report.positions:
            partition, position = (node_id, index), Position(*fields)
            if position.made is None and (partition in spec.shuffles or partition in spec.cached):
                position = position._replace(made=_made_from_blocks(spec, partition, position, report))
            positions[partition] = _both_ends(position, positions.get(partition, position))
    done: dict[PartitionId, float] = {}
    for partition in spec.parents_first:
        made, given, used, *_ = positions.get(partition, _UNOPENED)
        if made is None:
            parents = spec.reads[partition]
            made = sum(done[parent] for parent in parents) / (len(parents) or 1)
        done[partition] = made * used / given if given else made
    return done[partition]


def _both_ends(one: Position, other: Position) -> Position:
    """A partition that crosses the wire is read on each side of it."""
    maker = max(one, other, key=lambda end: (end.given, end.made or 0))
    return maker._replace(used=min(one.used, other.used))


def _made_from_blocks(
    spec: TaskSpec, partition: PartitionId, position: Position, report: TaskReport
) -> float:
    """A shuffle's segment is read whole before a key comes out, and has at most a key for each pair."""
    (finished, read), metrics = report.blocks_read, Metrics(*report.counts)
    if not position.given:
        return finished
    links = spec.nodes[partition[0]].dependencies
    merges_runs = metrics.bytes_spilled or any(getattr(link, "key_ordering", None) for link in links)
    if partition in spec.cached or (position.latest < _FULL_BATCH and not merges_runs):
        return read
    return finished + (read - finished) * position.given / max(metrics.records_read, position.given)
