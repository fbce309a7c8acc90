"""Finds a RangePartitioner's bounds from a sample of a shuffle's input."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.node import Node, Partition, RunJob
from aiordd.core.pairs import as_pair
from aiordd.core.partitioner import Partitioner, RangePartitioner, ordering_keys, refuse_nan
from aiordd.core.task import TaskContext
from aiordd.nodes.cached import Snapshot
from aiordd.nodes.sampling import generator
from aiordd.nodes.unary import Unary
from aiordd.shuffle.runs import first

_SAMPLES_PER_RANGE = 20
_FEWEST_SAMPLES = 1000


def sampled(parent: Node[Any], partitioner: Partitioner) -> Node[Any]:
    """What to shuffle. An input that must be sampled first is kept, and so computed only once."""
    unbounded = isinstance(partitioner, RangePartitioner) and partitioner.bounds is None
    return Snapshot(parent) if unbounded else parent


class _KeySample(Unary[tuple[Any, float]]):
    """Keys, each with the number of records that it stands for."""

    def __init__(self, parent: Node[Any], key: Callable[[Any], Any] | None, size: int) -> None:
        super().__init__(parent)
        self.key, self.size = key, size

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, float]]:
        # Random gaps, since the data may repeat with the period of any fixed one.
        gap = generator(0, split.index).randrange
        keys: list[Any] = []
        seen, position, stride = 0, 0, 1
        async with self.read(split, task) as batches:
            async for batch in batches:
                while position < seen + len(batch):
                    key, _ = as_pair(batch[position - seen])
                    keys.append(key)
                    if len(keys) >= 2 * self.size:
                        keys, stride = keys[::2], 2 * stride
                    position += gap(1, 2 * stride)
                seen += len(batch)
        with task.user_code:
            keys = keys if self.key is None else [self.key(key) for key in keys]
        refuse_nan(keys)
        yield [(key, seen / len(keys)) for key in keys]


async def sample_bounds(
    parent: Node[Any], key: Callable[[Any], Any] | None, ranges: int, run_job: RunJob
) -> list[Any]:
    """The keys that cut `parent` into `ranges` even parts; none if it is empty."""
    inputs = len(await parent.get_partitions())
    size = max(_SAMPLES_PER_RANGE * ranges, _FEWEST_SAMPLES) // max(inputs, 1) + 4
    parts = await run_job(_KeySample(parent, key, size))
    with ordering_keys():
        sample = sorted((weighted for part in parts for weighted in part), key=first)
    totals = list(accumulate(weight for _, weight in sample))
    return [sample[bisect_left(totals, totals[-1] * n / ranges)][0] for n in range(1, ranges) if sample]
