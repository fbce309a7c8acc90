"""How many partitions files make, and which splits go in each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiordd.core.node_state import Partition
from aiordd.core.pacing import Pacer
from aiordd.formats.input import FileSplit
from aiordd.fs.filesystems import BLOCK_SIZE, KB, File

# Less input than this does not pay for another task.
_WORTH_A_TASK = 128 * KB
# Up to this many splits, each is a partition, as in Spark.
_FEW_SPLITS = 64
# What opening a file costs, as a number of bytes read.
_OPENING = 16 * KB


@dataclass(frozen=True)
class FilePartition(Partition):
    """The splits that one task reads, in order."""

    splits: Sequence[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        # As tuples, since the pickler of nodes makes three Python calls for every other object.
        if all(type(split) is FileSplit for split in self.splits):
            rows = [(split.file[:], split[1:]) for split in self.splits]
            return _from_rows, (self.index, rows)
        return FilePartition, (self.index, self.splits)


def _from_rows(index: int, rows: Sequence[Any]) -> FilePartition:
    return FilePartition(index, [FileSplit(File(*file), *rest) for file, rest in rows])


def default_count(size: int, parallelism: int) -> int:
    # Whole rounds, so that no worker is left alone with a last split.
    rounds = -(-size // (parallelism * BLOCK_SIZE))
    return max(1, min(rounds * parallelism, size // _WORTH_A_TASK))


async def partitions_for(splits: Sequence[Any], wanted: int, parallelism: int) -> list[FilePartition]:
    if len(splits) > max(wanted, 4 * parallelism, _FEW_SPLITS) and set(map(type, splits)) == {FileSplit}:
        groups = await _packed(splits, wanted, parallelism)
    else:
        groups = [[split] for split in splits]
    return [FilePartition(index, group) for index, group in enumerate(groups)]


async def _packed(splits: Sequence[FileSplit], wanted: int, parallelism: int) -> list[list[FileSplit]]:
    """Groups neighbouring small files, keeping the order. The splits of a larger file stay apart."""
    costs = [split.length + _OPENING for split in splits]
    count = max(wanted, default_count(sum(costs), parallelism))
    # With room for the file that straddles each boundary, or a last few would need a task of their own.
    capacity = min(BLOCK_SIZE, sum(costs) // count + sum(costs) // len(costs))
    groups: list[list[FileSplit]] = []
    room, pacer = 0, Pacer()
    for split, whole_cost in zip(splits, costs, strict=True):
        cost = whole_cost if split.is_whole_file else capacity
        if cost > room:
            groups.append([])
            room = capacity
            await pacer.pause()
        groups[-1].append(split)
        room -= cost
    return groups
