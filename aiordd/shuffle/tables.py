"""The in-memory side of aggregation: a dict of combined values, or of groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

from aiordd.core.batches import BATCH_RECORDS
from aiordd.core.dependency import Aggregator
from aiordd.core.pairs import Pairs
from aiordd.core.task import TaskContext
from aiordd.fusion.loop import FusedLoop, Sink
from aiordd.shuffle.pieces import Piece
from aiordd.shuffle.scatter import exhaust

Columns = tuple[list[Any], list[Any]]

# The sides of a CombineTable.
COMBINERS, VALUES = 0, 1
MAX_HOT_KEYS = 256


def value_sink(aggregator: Aggregator, table: dict[Any, Any]) -> Sink:
    if aggregator.create_combiner is None:
        return Sink("combine_first", table, [aggregator.merge_value])
    return Sink("combine", table, [aggregator.merge_value, aggregator.create_combiner])


def columns_of(table: dict[Any, Any]) -> Iterator[Columns]:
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

    async def add(self, piece: Piece) -> int:
        """Returns roughly how much the table grew."""
        before, count = len(self._table), len(piece.keys)
        for _ in self._loops[piece.side].slices(Pairs(piece.keys, piece.values)):
            await self._task.pause()
        return piece.size * (len(self._table) - before) // count * 2

    def results(self) -> Iterator[Columns]:
        return columns_of(self._table)

    def can_spill(self) -> bool:
        return len(self._table) > 1

    def hot_keys(self) -> list[Any]:
        return []

    def contents(self) -> Iterator[Piece]:
        return (Piece(keys, values, 0, COMBINERS) for keys, values in self.results())

    def clear(self) -> None:
        self._table.clear()


class GroupTable:
    """Gives each key a list of values, or with several sides a tuple of lists."""

    def __init__(self, sides: int) -> None:
        self.sides = sides
        self.groups: list[defaultdict[Any, list[Any]]] = [defaultdict(list) for _ in range(sides)]
        self._records = 0

    async def add(self, piece: Piece) -> int:
        table = self.groups[piece.side]
        before = len(table)
        exhaust(map(list.append, map(table.__getitem__, piece.keys), piece.values))
        self._records += len(piece.keys)
        return piece.size + (len(table) - before) * 128

    def shape(self, groups: Sequence[Sequence[Any]]) -> Any:
        return groups[0] if self.sides == 1 else tuple(groups)

    def results(self) -> Iterator[Columns]:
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

    def contents(self) -> Iterator[Piece]:
        for side, table in enumerate(self.groups):
            keys = chain.from_iterable(map(repeat, table, map(len, table.values())))
            values = chain.from_iterable(table.values())
            while some := list(islice(keys, BATCH_RECORDS)):
                yield Piece(some, list(islice(values, BATCH_RECORDS)), 0, side)

    def clear(self) -> None:
        for table in self.groups:
            table.clear()
