"""Finds a RangePartitioner's bounds from a sample of a shuffle's input."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from aiordd.core.batches import Batches
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.node import Partition, RunJob
from aiordd.core.partitioner import ordering_keys, refuse_nan
from aiordd.core.task import TaskContext
from aiordd.nodes.packed import Packed, Sample
from aiordd.nodes.unary import Unary
from aiordd.shuffle.runs import first

_SAMPLES_PER_RANGE = 20
_FEWEST_SAMPLES = 1000


class _KeySample(Unary[tuple[Any, float]]):
    """Keys, each with the number of records that it stands for."""

    def __init__(self, packed: Packed, key: Callable[[Any], Any] | None) -> None:
        super().__init__(packed)
        self.key = key

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[tuple[Any, float]]:
        async with self.read(split, task) as batches:
            async for batch in batches:
                if isinstance(sample := batch[-1], Sample):
                    with task.user_code:
                        keys = sample.keys if self.key is None else [self.key(key) for key in sample.keys]
                    refuse_nan(keys)
                    yield [(key, sample.weight) for key in keys]


async def sample_bounds(
    shuffle: ShuffleDependency, key: Callable[[Any], Any] | None, ranges: int, run_job: RunJob
) -> list[Any]:
    """The keys that cut the input into `ranges` even parts; none if it is empty. It is computed only once."""
    inputs = len(await shuffle.parent.get_partitions())
    size = max(_SAMPLES_PER_RANGE * ranges, _FEWEST_SAMPLES) // max(inputs, 1) + 4
    shuffle.packed = packed = Packed(shuffle, size)
    parts = await run_job(_KeySample(packed, key))
    with ordering_keys():
        sample = sorted((weighted for part in parts for weighted in part), key=first)
    totals = list(accumulate(weight for _, weight in sample))
    return [sample[bisect_left(totals, totals[-1] * n / ranges)][0] for n in range(1, ranges) if sample]
