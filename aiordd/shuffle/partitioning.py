"""Sends a map task's pairs to their segments, and decides whether to combine them first."""

from typing import Any

from aiordd.compiler.fused_loop import Sink
from aiordd.core.batches.pairs import Pairs
from aiordd.core.keys import is_plain
from aiordd.core.partitioner import HashPartitioner, Partitioner
from aiordd.core.task import TaskContext
from aiordd.shuffle.bucket_writer import BucketWriter

# The buckets are counted after each time slice, which must stay cheap.
_MOST_DIRECT_BUCKETS = 256

# A table this large has outgrown a CPU's own cache.
_LARGE_TABLE = 65_536
_FEWEST_SEGMENTS = 8
_STEADY_SHARE = 0.75
# How often keys of a type may repeat before the table pays. Looking up an int reads less memory.
_ROWS_A_KEY: dict[type | None, float] = {str: 4, bytes: 4, int: 1.5}
_MOST_SAMPLED = 1 << 16
# After this many rows in a bucket with no new key, all the keys have probably come.
_QUIET_ROWS = 256
# Floats are not here: their sum would depend, in its last digits, on when the choice was made.
_EXACT_VALUES = frozenset({int, bool, type(None)})


class ShufflePartitioner:
    """Takes batches of pairs, or is the state of a "buckets" sink.

    There, a fused loop puts a pair whose key has the type `key_type` straight into its bucket. From the first
    other key on, pairs wait in `others`, and so stay in order.
    """

    def __init__(self, writer: BucketWriter, partitioner: Partitioner, task: TaskContext) -> None:
        self.writer = writer
        self.partitioner = partitioner
        self._task = task
        self.buckets = writer.buckets
        self.others: list[Any] = []
        self.key_type: type | None = None
        count = len(self.buckets)
        self.is_direct = (
            task.optimize and partitioner == HashPartitioner(count) and count <= _MOST_DIRECT_BUCKETS
        )

    async def add(self, pairs: Pairs) -> None:
        if self.is_direct and is_plain(kind := type(pairs.keys[-1])):
            self.key_type = kind
        with self._task.user_code:
            targets = self.partitioner.get_partitions(pairs.keys)
        await self.writer.add(targets, pairs.keys, pairs.values)
        await self._task.pause()

    async def catch_up(self) -> None:
        """Places what the loop has left."""
        if self.key_type is not None:
            await self.writer.recount()
        if self.others:
            pairs = Pairs.of_flat(self.others)
            self.others.clear()
            await self.add(pairs)


class SkipAggregationProbe:
    """Lets pairs skip the map side's table while that would be large and save little.

    A lookup in a dict that has outgrown the CPU's cache costs more than shuffling the pair to a segment,
    whose table is small. One segment's keys tell how many there are in all. Once each has come a few
    times the table takes over for good, so the shuffle is never many times larger than it could be.
    """

    def __init__(self, partitioner: ShufflePartitioner, task: TaskContext) -> None:
        self.partitioner = partitioner
        self._metrics = task.metrics
        self._sink: Sink | None = None
        self.may_skip = partitioner.is_direct and len(partitioner.buckets) >= _FEWEST_SEGMENTS
        self._over = not self.may_skip
        self._sample: set[Any] = set()
        # The rows that had been written when the sample began, and when it last grew.
        self._sampled_from = self._last_new = 0
        # The table's entries and the records read, a little after the start.
        self._early = 0, 0

    def detour(self, table: dict[Any, Any]) -> Sink | None:
        """Where the next pairs should go, if not to `table`."""
        if self._over:
            return None
        if self._sink is not None:
            self._over = not self._keys_are_rare()
        elif len(table) >= _LARGE_TABLE:
            self._over = not self._may_pay(table)
            self._sink = None if self._over else Sink("buckets", self.partitioner)
        elif self._early[0] < _LARGE_TABLE // 4:
            self._early = len(table), self._metrics.records_read
        return None if self._over else self._sink

    def _may_pay(self, table: dict[Any, Any]) -> bool:
        entries, read = self._early
        # New keys come about as often as at the start, so few pairs find theirs in the table.
        steady = (len(table) - entries) * read >= _STEADY_SHARE * entries * (
            self._metrics.records_read - read
        )
        is_simple = type(next(reversed(table))) in _ROWS_A_KEY
        return steady and is_simple and _EXACT_VALUES.issuperset(map(type, table.values()))

    def _keys_are_rare(self) -> bool:
        buckets, written = self.partitioner.buckets, self._metrics.records_written
        if (known := len(self._sample)) > _MOST_SAMPLED:
            self._sample, self._sampled_from = set(), written
        self._sample.update(buckets[0][::2])
        if len(self._sample) != known:
            self._last_new = written
        keys = max(len(self._sample) * len(buckets), _LARGE_TABLE)
        return (
            not self.partitioner.others
            and written - self._sampled_from < keys * _ROWS_A_KEY.get(self.partitioner.key_type, 0)
            and written - self._last_new < _QUIET_ROWS * len(buckets)
        )
