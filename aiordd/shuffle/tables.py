"""The in-memory side of aggregation: a dict of combined values, or of groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

from aiordd.compiler.fused_loop import FusedLoop, Sink
from aiordd.core.batches.pairs import Pairs
from aiordd.core.batches.streams import BATCH_RECORDS
from aiordd.core.dependency import Aggregator
from aiordd.core.task import TaskContext
from aiordd.shuffle.bucket_writer import exhaust

KeysAndValues = tuple[list[Any], list[Any]]

# The sides of a CombineTable.
COMBINERS, VALUES = 0, 1
MAX_HOT_KEYS = 256


def value_sink(aggregator: Aggregator, table: dict[Any, Any]) -> Sink:
    if aggregator.create_combiner is None:
        return Sink("combine_first", table, [aggregator.merge_value])
    return Sink("combine", table, [aggregator.merge_value, aggregator.create_combiner])


def columns_of(table: dict[Any, Any]) -> Iterator[KeysAndValues]:
    keys, values = iter(table), iter(table.values())
    while some := list(islice(keys, BATCH_RECORDS)):
        yield some, list(islice(values, BATCH_RECORDS))


class CombineTable:
    sides = 2

    def __init__(self, aggregator: Aggregator, task: TaskContext, index: int) -> None:
        self._table: dict[Any, Any] = {}
        self._task = task
        merging = Sink("combine_first", self._table, [aggregator.merge_combiners])
        self._loops = [FusedLoop((), s, task, index) for s in (merging, value_sink(aggregator, self._table))]

    async def add(self, pairs: Pairs) -> int:
        """Returns roughly how much the table grew."""
        before, count = len(self._table), len(pairs.keys)
        for _ in self._loops[pairs.side].slices(pairs):
            await self._task.pause()
        return pairs.size * (len(self._table) - before) // count * 2

    def results(self) -> Iterator[KeysAndValues]:
        return columns_of(self._table)

    def can_spill(self) -> bool:
        return len(self._table) > 1

    def hot_keys(self) -> list[Any]:
        return []

    def contents(self) -> Iterator[Pairs]:
        return (Pairs(keys, values, 0, COMBINERS) for keys, values in self.results())

    def clear(self) -> None:
        self._table.clear()


class GroupTable:
    """Gives each key a list of values, or with several sides a tuple of lists."""

    def __init__(self, sides: int) -> None:
        self.sides = sides
        self.groups: list[defaultdict[Any, list[Any]]] = [defaultdict(list) for _ in range(sides)]
        self._records = 0

    async def add(self, pairs: Pairs) -> int:
        table = self.groups[pairs.side]
        before = len(table)
        exhaust(map(list.append, map(table.__getitem__, pairs.keys), pairs.values))
        self._records += len(pairs.keys)
        return pairs.size + (len(table) - before) * 128

    def shape(self, groups: Sequence[Sequence[Any]]) -> Any:
        return groups[0] if self.sides == 1 else tuple(groups)

    def results(self) -> Iterator[KeysAndValues]:
        if self.sides == 1:
            yield from columns_of(self.groups[0])
            return
        for side, table in enumerate(self.groups):
            # A key leaves the later tables when it is given out, so that it is given once.
            for keys, own in columns_of(table):
                earlier: list[list[Any]] = [[[] for _ in keys] for _ in range(side)]
                later = [map(other.pop, keys, iter(list, None)) for other in self.groups[side + 1 :]]
                yield keys, list(zip(*earlier, own, *later, strict=True))

    def can_spill(self) -> bool:
        return True

    def hot_keys(self) -> list[Any]:
        least = self._records / MAX_HOT_KEYS
        groups = chain.from_iterable(table.items() for table in self.groups)
        return list(dict.fromkeys(key for key, group in groups if len(group) >= least))

    def contents(self) -> Iterator[Pairs]:
        for side, table in enumerate(self.groups):
            keys = chain.from_iterable(map(repeat, table, map(len, table.values())))
            values = chain.from_iterable(table.values())
            while some := list(islice(keys, BATCH_RECORDS)):
                yield Pairs(some, list(islice(values, BATCH_RECORDS)), 0, side)

    def clear(self) -> None:
        for table in self.groups:
            table.clear()
