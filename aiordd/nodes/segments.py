"""Cuts the partitions of a large shuffle into segments, which a reducer takes one at a time.

A table or a sort that fits in the CPU's cache is up to three times as fast as one that does not, and
one segment seldom needs to spill. Equal keys share a segment, and sorted segments are in order.
"""

from collections.abc import Sequence

from aiordd.core.dependency import Dependency, KeyOrdering, ShuffleDependency
from aiordd.core.lineage import partitions_of
from aiordd.core.node import RunJob
from aiordd.core.partitioner import HashPartitioner, RangePartitioner
from aiordd.nodes.bounds import sample_bounds

_INPUT_BYTES_PER_SEGMENT = 256 * 1024
# Each map task writes a piece of each segment.
_INPUT_BYTES_PER_PIECE = 2048
_MOST_SEGMENTS = 256


async def choose_segments(links: Sequence[Dependency], run_job: RunJob, *, groups: bool = False) -> None:
    """Readies the shuffles among one node's dependencies, which all have the same partitioner."""
    shuffles = [link for link in links if isinstance(link, ShuffleDependency)]
    if not shuffles:
        return
    shuffle, partitioner = shuffles[0], shuffles[0].partitioner
    partitions, ordering = partitioner.num_partitions, shuffle.key_ordering
    size = sum(link.parent.ledger.size_hint for link in links)
    maps = sum(len(partitions_of(link.parent)) for link in shuffles)
    worthwhile = size // max(_INPUT_BYTES_PER_SEGMENT, maps * _INPUT_BYTES_PER_PIECE)
    each = max(1, min(worthwhile, _MOST_SEGMENTS) // partitions)

    if isinstance(partitioner, RangePartitioner) and partitioner.bounds is None:
        ascending, key = partitioner.ascending, partitioner.key
        if type(partitioner) is not RangePartitioner or ordering != KeyOrdering(ascending, key):
            each = 1
        bounds = await sample_bounds(shuffle, key, partitions * each, run_job)
        if partitioner.bounds is None:  # Or another shuffle that shares it got there first.
            partitioner.bounds = bounds[each - 1 :: each]
            if each > 1:
                shuffle.segmenter = RangePartitioner(partitions * each, bounds, ascending=ascending, key=key)
                shuffle.segments_are_adjacent = True
    elif partitioner == HashPartitioner(partitions) and len(shuffles) == len(links) and ordering is None:
        for link in shuffles if groups or shuffle.aggregator else ():
            link.segmenter = HashPartitioner(partitions * each)
