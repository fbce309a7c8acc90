"""Summaries of numbers, histograms, and approximate counts of distinct records."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from operator import eq, mul, sub
from typing import Any

from aiordd.actions.collecting import collect, merge_all
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.errors import other_records
from aiordd.core.keys import has_nan, is_nan, telling_hashes
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.driver.action import Action
from aiordd.nodes.unary import Unary


class _Summarised(Unary[Any]):
    """Folds chunks of a fixed size, so that rounding does not depend on how batches happened to fall."""

    def __init__(
        self, parent: Node[Any], summarise: Callable[[list[Any]], Any], merge: Callable[[Any, Any], Any]
    ) -> None:
        super().__init__(parent)
        self.summarise, self.merge = summarise, merge

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        total = self.summarise([])
        pending: list[Any] = []
        async with self.read(split, task) as batches:
            async for batch in batches:
                pending += batch
                while len(pending) >= BATCH_RECORDS:
                    total = self.merge(total, self.summarise(pending[:BATCH_RECORDS]))
                    del pending[:BATCH_RECORDS]
        yield [self.merge(total, self.summarise(pending))]


async def _summary(
    action: Action, node: Node[Any], summarise: Callable[[list[Any]], Any], merge: Callable[[Any, Any], Any]
) -> Any:
    partials = await collect(action, _Summarised(node, summarise, merge))
    return await merge_all(action, merge, partials or [summarise([])])


@dataclass(frozen=True)
class Stats:
    """What `rdd.stats()` gives. With no records, all but `count` and `sum` are NaN."""

    count: int = 0
    sum: float = 0.0
    mean: float = math.nan
    min: float = math.nan
    max: float = math.nan
    # The sum of squared distances from the mean.
    squares: float = math.nan

    @property
    def variance(self) -> float:
        return self.squares / self.count if self.count else math.nan

    @property
    def sample_variance(self) -> float:
        return self.squares / (self.count - 1) if self.count > 1 else math.nan

    @property
    def stdev(self) -> float:
        return math.sqrt(self.variance)

    @property
    def sample_stdev(self) -> float:
        return math.sqrt(self.sample_variance)


def _stats_of(records: list[Any]) -> Stats:
    if not records:
        return Stats()
    if not all(hasattr(kind, "__float__") for kind in set(map(type, records))):
        stray = next(record for record in records if not hasattr(record, "__float__"))
        raise TypeError(f"statistics need numbers, but a record is a {type(stray).__name__}")
    numbers = list(map(float, records))
    total = sum(numbers)
    if math.isfinite(total):
        total = math.fsum(numbers)
    elif not all(map(eq, numbers, numbers)):
        return Stats(len(numbers), math.nan)
    mean = total / len(numbers)
    distances = list(map(sub, numbers, repeat(mean)))
    return Stats(len(numbers), total, mean, min(numbers), max(numbers), sum(map(mul, distances, distances)))


def _merge_stats(a: Stats, b: Stats) -> Stats:
    if not a.count or not b.count:
        return a if a.count else b
    count, total, gap = a.count + b.count, a.sum + b.sum, b.mean - a.mean
    if math.isnan(a.min) or math.isnan(b.min):
        return Stats(count, math.nan)
    mean = a.mean + gap * b.count / count if math.isfinite(gap) else total / count
    squares = a.squares + b.squares + gap * gap * a.count * b.count / count
    return Stats(count, total, mean, min(a.min, b.min), max(a.max, b.max), squares)


async def stats(action: Action, node: Node[Any]) -> Stats:
    result: Stats = await _summary(action, node, _stats_of, _merge_stats)
    return result


def _comparable(records: list[Any]) -> list[Any]:
    kinds = set(map(type, records))
    if len(kinds) == 1 and records[0] is not None and not has_nan(kinds.pop(), records):
        return records
    return [record for record in records if record is not None and not is_nan(record)]


def _span(records: list[Any]) -> list[Any]:
    """How many can be compared and, if any can, the least and the greatest."""
    return [len(records), min(records), max(records)] if (records := _comparable(records)) else [0]


def _merge_spans(a: list[Any], b: list[Any]) -> list[Any]:
    return [a[0] + b[0], *_span(a[1:] + b[1:])[1:]]


def check_buckets(buckets: Sequence[Any]) -> None:
    if len(buckets) < 2 or len(_comparable(list(buckets))) < len(buckets):
        raise ValueError("buckets must be a count, or at least two edges with no None or NaN among them")
    if not all(low < high for low, high in pairwise(buckets)):
        raise ValueError("the edges of the buckets must rise, with none repeated")


def _even_edges(low: Any, high: Any, count: int) -> list[Any]:
    if low == high or count == 1:
        return [low, high]
    try:
        step = (high - low) / count
    except TypeError:
        raise TypeError("even buckets need numbers; give the edges as a list instead") from None
    if isinstance(step, float):
        if math.isinf(step):
            raise ValueError("even buckets cannot reach infinity; give the edges as a list instead")
        step = int(step) if int(step) * count == high - low else step
    return [low + step * n for n in range(count)] + [high]


async def histogram(
    action: Action, node: Node[Any], buckets: int | Sequence[Any]
) -> tuple[list[Any], list[int]]:
    expected = None
    if isinstance(buckets, int):
        action.expect(read_again=[node.node_state.id])
        expected, *extremes = await _summary(action, node, _span, _merge_spans)
        if not expected:
            raise ValueError("even buckets need at least one number, and this RDD has none")
        edges = _even_edges(extremes[0], extremes[1], buckets)
    else:
        edges = list(buckets)
    low, high, inner = edges[0], edges[-1], edges[1:-1]

    def count(records: list[Any]) -> Counter[int]:
        within = [record for record in _comparable(records) if low <= record <= high]
        return Counter(map(bisect_right, repeat(inner), within))

    def merge(total: Counter[int], more: Counter[int]) -> Counter[int]:
        total.update(more)
        return total

    counts = await _summary(action, node, count, merge)
    if expected not in (None, counts.total()):
        raise other_records("histogram")
    return edges, [counts[bucket] for bucket in range(len(edges) - 1)]


class _Sketch(Unary[bytearray]):
    """HyperLogLog: each register keeps the longest run of leading zeros among the hashes that it gets."""

    def __init__(self, parent: Node[Any], bits: int) -> None:
        super().__init__(parent)
        self.bits = bits

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[bytearray]:
        registers, width = bytearray(1 << self.bits), 64 - self.bits
        async with self.read(split, task) as batches:
            async for batch in batches:
                for code in set(telling_hashes(batch)):
                    # The built-in hash of a number is too regular to count zeros in.
                    code = (code ^ code >> 31) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
                    rank = width + 1 - ((code ^ code >> 29) & ~(-1 << width)).bit_length()
                    if rank > registers[code >> width]:
                        registers[code >> width] = rank
        yield [registers]


async def count_approx_distinct(action: Action, node: Node[Any], relative_sd: float) -> int:
    bits = max(4, math.ceil(2 * math.log2(1.054 / relative_sd)))
    sketches = await collect(action, _Sketch(node, bits))
    registers = await merge_all(action, lambda a, b: bytes(map(max, a, b)), sketches or [bytes(1 << bits)])
    size, empty = len(registers), registers.count(0)
    weight = sum(registers.count(rank) * 2.0**-rank for rank in range(66))
    estimate = 0.7213 / (1 + 1.079 / size) * size * size / weight
    return round(size * math.log(size / empty) if empty and estimate < 2.5 * size else estimate)
