"""Estimates how much of a task is done, from its readings in the driver and in its worker.

A source knows what share of its partition it has read. Sources read ahead, so each step after it scales that
by the share of its input that the step has finished with.
"""

from collections.abc import Iterable, Sequence

from aiordd.core.readings import Position
from aiordd.core.task import Metrics
from aiordd.driver.tasks.task_spec import PartitionId, TaskSpec
from aiordd.executors.worker import TaskReport

# A shuffle's keys come in batches of at least this many, but for the last of each segment.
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
                position = position._replace(
                    made=_made_from_blocks(position, report, partition in spec.cached)
                )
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


def _made_from_blocks(position: Position, report: TaskReport, cached: bool) -> float:
    """A shuffle's segment is read whole before a key comes out, and has at most a key for each pair."""
    finished, read = report.blocks_read
    if not position.given:
        return finished
    if cached or position.latest < _FULL_BATCH:
        return read
    return finished + (read - finished) * position.given / max(
        Metrics(*report.counts).records_read, position.given
    )
