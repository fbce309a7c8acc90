"""A hash join of any size.

The right side goes into a table, and the left side streams past it. Rows come in the order of the left
side, and then come the right side's unmatched pairs. If the right side does not fit, both sides are
grouped on disk and sorted back into that order, so that spilling changes nothing.
"""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import chain, compress, count, islice, repeat
from math import inf
from operator import is_not
from typing import Any

from aiordd.compiler.fused_loop import NOTHING
from aiordd.core.batches.pairs import RECORD_OVERHEAD, Pairs
from aiordd.core.batches.sharing import SharedRows, any_mutable, shared
from aiordd.core.batches.streams import Batches
from aiordd.core.dependency import KeyOrdering
from aiordd.core.keys import dict_keys, original_keys
from aiordd.core.pacing import in_slices
from aiordd.core.task import TaskContext
from aiordd.shipping.pickling import dumps
from aiordd.shuffle.aggregate import aggregate
from aiordd.shuffle.bucket_writer import exhaust
from aiordd.shuffle.sort import sort
from aiordd.shuffle.tables import GroupTable, columns_of
from aiordd.storage.codec import decode
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import SpillFile, Workspace

PairBatches = AsyncIterator[Pairs]

# The right side is read first, as side 0.
_LEFT = 1
_ENTRY_BYTES = 128
_MOST_CARRIED_BYTES = 1024
# Few enough to be still in the CPU's cache when the next step reads them.
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Join:
    """Says which sides keep their unmatched pairs."""

    keeps_left: bool = False
    keeps_right: bool = False

    async def rows(self, left: PairBatches, right: PairBatches, task: TaskContext) -> Batches[Any]:
        held: deque[Pairs] = deque()
        with MemoryReservation(Workspace.of(task).memory_pool) as reservation:
            source = self._in_memory(left, held, task)
            async for pairs in right:
                held.append(pairs)
                if reservation.must_spill(pairs.size + len(pairs.keys) * _ENTRY_BYTES):
                    reservation.release()
                    source = self._on_disk(task.own(_both_sides(left, held, right)), task)
                    break
            async with aclosing(source):
                async for batch in source:
                    yield batch

    async def _in_memory(self, left: PairBatches, right: deque[Pairs], task: TaskContext) -> Batches[Any]:
        right_is_mutable = any(any_mutable(pairs.values) for pairs in right)
        table, is_unique = await _table_of(right, task)
        unseen = table.copy() if self.keeps_right else {}
        absent: object = None if self.keeps_left else NOTHING
        if not is_unique:
            absent = [None] if self.keeps_left else ()
        async for pairs in left:
            keys = dict_keys(pairs.keys)
            if unseen:
                exhaust(map(unseen.pop, keys, repeat(None)))
            found = list(map(table.get, keys, repeat(absent)))
            batches = [_matched(pairs, found)] if is_unique else _expanded(pairs.keys, pairs.values, found)
            shares = right_is_mutable or (not is_unique and any_mutable(pairs.values))
            for batch in batches:
                yield SharedRows(batch) if shares else batch
        for keys, values in columns_of(unseen):
            partners = zip(values) if is_unique else values
            for batch in _expanded(original_keys(keys), [None] * len(keys), partners):
                yield batch

    async def _on_disk(self, both: PairBatches, task: TaskContext) -> Batches[Any]:
        shelf = _Shelf(Workspace.of(task).spill_file())

        def by_position(key: Any, rights: Sequence[Any], lefts: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
            if not lefts:
                return [(inf, (key, None, shelf.put(rights, 1)))] if self.keeps_right else ()
            if not (rights or self.keeps_left):
                return ()
            ticket = shelf.put(rights or [None], len(lefts))
            return ((position, (own_key, value, ticket)) for position, own_key, value in lefts)

        async def numbered(groups: Batches[Any]) -> PairBatches:
            async for batch in groups:
                found = chain.from_iterable(by_position(key, *sides) for key, sides in batch)
                for some in in_slices(found, task.clock):
                    yield Pairs.of_flat(list(chain.from_iterable(some)), 2 * len(some) * RECORD_OVERHEAD)
                    await task.pause()

        async with (
            aclosing(aggregate(both, lambda: GroupTable(2), task)) as groups,
            aclosing(sort(task.own(numbered(groups)), KeyOrdering(), task)) as batches,
        ):
            async for batch in batches:
                rows = (
                    (key, (left, right)) for _, (key, left, ticket) in batch for right in shelf.get(ticket)
                )
                for some in in_slices(rows, task.clock):
                    yield shared(some)


class _Shelf:
    """Keeps a key's right values while its left ones are sorted, so that each need not carry a copy."""

    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._spilled: list[Sequence[Any]] = []

    def put(self, values: Sequence[Any], readers: int) -> Any:
        """A ticket for `get`: an index, an extent, or the values themselves if that costs less."""
        if not isinstance(values, list):
            self._spilled.append(values)
            return len(self._spilled) - 1
        if readers > 1 and len(frame := dumps(values)) > _MOST_CARRIED_BYTES:
            return self._file.append(frame)
        return values

    def get(self, ticket: Any) -> Any:
        if isinstance(ticket, tuple):
            return decode(self._file.read(ticket))
        return self._spilled[ticket] if isinstance(ticket, int) else ticket


async def _table_of(incoming: deque[Pairs], task: TaskContext) -> tuple[dict[Any, Any], bool]:
    """Each key's value, and True, if no key has two; or else each key's list of values, and False."""
    single: dict[Any, Any] = {}
    records = 0
    for pairs in incoming:
        single.update(zip(dict_keys(pairs.keys), pairs.values, strict=True))
        if len(single) < (records := records + len(pairs.keys)):
            break
        await task.pause()
    else:
        incoming.clear()
        return single, True
    single.clear()
    table = GroupTable(1)
    while incoming:
        pairs = incoming.popleft()
        await table.add(replace(pairs, keys=dict_keys(pairs.keys)))
        await task.pause()
    return table.groups[0], False


def _matched(pairs: Pairs, partners: list[Any]) -> Pairs:
    found = list(map(is_not, partners, repeat(NOTHING)))
    rows = zip(pairs.values, partners, strict=True)
    return Pairs(list(compress(pairs.keys, found)), list(compress(rows, found)))


def _expanded(keys: Iterable[Any], values: Iterable[Any], partners: Iterable[Any]) -> Iterator[list[Any]]:
    """A row for each of each value's partners. The last batch may be empty, so that a task can pause."""
    matches = zip(keys, values, partners, strict=True)
    rows = ((key, (value, partner)) for key, value, some in matches for partner in some)
    while len(batch := list(islice(rows, _ROWS_AT_ONCE))) == _ROWS_AT_ONCE:
        yield batch
    yield batch


async def _both_sides(left: PairBatches, held: deque[Pairs], right: PairBatches) -> PairBatches:
    """The right side from its start, and then the left, each value with its position and its own key."""
    while held:
        yield held.popleft()
    async for pairs in right:
        yield pairs
    positions = count()
    async for pairs in left:
        values = list(zip(islice(positions, len(pairs.keys)), pairs.keys, pairs.values, strict=True))
        yield Pairs(pairs.keys, values, pairs.size + len(values) * RECORD_OVERHEAD, _LEFT)
