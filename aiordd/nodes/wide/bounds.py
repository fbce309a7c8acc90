"""Finds a RangePartitioner's bounds from a sample of a shuffle's input."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import RangePartitioner, ordering_keys, refuse_nan
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary
from aiordd.nodes.wide.packed import Packed, Sample
from aiordd.shuffle.runs import first

_SAMPLES_PER_RANGE = 20
_FEWEST_SAMPLES = 1000


class KeySample(Unary[tuple[Any, float]]):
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


def sample_size(ranges: int, inputs: int) -> int:
    """How many keys each of `inputs` partitions should give."""
    return max(_SAMPLES_PER_RANGE * ranges, _FEWEST_SAMPLES) // max(inputs, 1) + 4


def set_bounds(partitioner: RangePartitioner, segmenter: RangePartitioner, parts: list[list[Any]]) -> None:
    """Cuts the sampled keys evenly. `segmenter` is `partitioner`, or splits each of its ranges."""
    if segmenter.bounds is not None:
        return
    ranges = segmenter.num_partitions
    each = ranges // partitioner.num_partitions
    if partitioner.bounds:  # Another shuffle that shares it got there first.
        segmenter.bounds = [bound for bound in partitioner.bounds for _ in range(each)]
        return
    with ordering_keys():
        sample = sorted((weighted for part in parts for weighted in part), key=first)
    totals = list(accumulate(weight for _, weight in sample))
    bounds = [sample[bisect_left(totals, totals[-1] * n / ranges)][0] for n in range(1, ranges) if sample]
    if partitioner.bounds is None:
        partitioner.bounds = bounds[each - 1 :: each]
    segmenter.bounds = bounds if partitioner.bounds or partitioner.num_partitions == 1 else []
