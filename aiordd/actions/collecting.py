"""Actions that bring records, or what they reduce to, into the driver."""

import asyncio
import copy
import heapq
import math
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any

from aiordd.actions.partials import Best, Folded, Head
from aiordd.core.batches.arrays import load_arrow
from aiordd.core.batches.pairs import as_pair
from aiordd.core.batches.sharing import shared
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import picked
from aiordd.core.builtin_node import traits
from aiordd.core.errors import DataLostError, ResultTooLargeError, WorkerLostError, other_records
from aiordd.core.keys import dict_keys, original_keys
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.partitioner import Partitioner, ordering_keys
from aiordd.core.task import TaskContext
from aiordd.driver.action import Action, per_partition
from aiordd.formats.arrow.schemas import concatenated, known_types
from aiordd.nodes.io.sources import Range
from aiordd.nodes.io.tables import Tables
from aiordd.nodes.narrow.reshaping import Count
from aiordd.nodes.narrow.sampling import generator
from aiordd.nodes.narrow.steps import Step
from aiordd.nodes.narrow.union import Coalesce
from aiordd.nodes.unary import Unary
from aiordd.planner.rules.keep_unrepeatable import may_differ

Merge = Callable[[Any, Any], Any]

_MERGED_AT_ONCE = 1024


async def collect(action: Action, node: Node[Any], partitions: Sequence[int] | None = None) -> list[Any]:
    return await action.flatten(await action.batches(node, partitions))


async def to_arrow(action: Action, node: Node[Any], schema: Any) -> Any:
    await load_arrow()
    tables = Tables(node, schema)
    if parts := await collect(action, tables):
        return await asyncio.to_thread(concatenated, [part.table for part in parts])
    return (known_types(*tables.source_schemas) if schema is None else schema).empty_table()


async def count(action: Action, node: Node[Any]) -> int:
    return sum(await collect(action, Count(node, by_partition=False)))


async def take(action: Action, node: Node[Any], wanted: int) -> list[Any]:
    taken: list[Any] = []
    action.expect(may_stop_early=True)
    total, scanned = len(await action.partitions(node)), 0
    # Partitions that turn out not to be needed would have made their calls for nothing.
    one_by_one = may_differ(node, action.scope.facts)
    while len(taken) < wanted and scanned < total:
        likely = math.ceil((wanted - len(taken)) * scanned / len(taken)) if taken else 3 * scanned
        more = 1 if one_by_one else max(1, min(likely, 3 * scanned))
        partitions = range(scanned, min(scanned + more, total))
        missing = wanted - len(taken)
        rollbacks = action.env.state.rollbacks
        try:
            taken += await action.flatten(await action.batches(Head(node, missing), partitions, missing))
        except Exception as error:
            if len(partitions) == 1 or type(error) in (WorkerLostError, DataLostError, ResultTooLargeError):
                raise
            one_by_one = True  # The partition that failed may not be needed.
            continue
        if scanned and action.env.state.rollbacks != rollbacks:  # Earlier rounds may be void.
            taken, scanned = [], 0
        else:
            scanned += more
    return taken[:wanted]


async def merge_all(action: Action, merge: Merge, values: Iterable[Any]) -> Any:
    rest = iter(values)
    total = next(rest)
    for value in rest:
        total = merge(total, value)
        await action.env.pacer.pause()
    return total


async def _partials(action: Action, folded: Node[Any], merge: Merge, depth: int) -> list[Any]:
    """Each round but the last merges neighbouring partitions' values in workers."""
    remaining = len(await action.partitions(folded)) if depth > 1 else 0
    fan_in = max(2, math.ceil(remaining ** (1 / depth)))
    while remaining > fan_in:
        remaining = math.ceil(remaining / fan_in)
        action.scope.hold(folded.node_state)
        folded = Folded(Coalesce(folded, remaining), merge)
    return await collect(action, folded)


async def reduce(action: Action, node: Node[Any], merge: Merge, depth: int) -> Any:
    if not (partials := await _partials(action, Folded(node, merge), merge, depth)):
        raise ValueError(f"{action.scope.origin.name}() needs at least one record, and this RDD is empty")
    return await merge_all(action, merge, partials)


async def aggregate(action: Action, node: Node[Any], zero: Any, add: Merge, merge: Merge, depth: int) -> Any:
    start = copy.deepcopy(zero)
    action.expect(merge=merge)
    return await merge_all(
        action, merge, [start, *await _partials(action, Folded(node, add, zero), merge, depth)]
    )


def _updated(table: dict[Any, Any], pairs: Sequence[Any]) -> bool:
    """Adds tuples at once, and checks only the new keys. False, with none of those kept, if in doubt."""
    size = len(table)
    with suppress(TypeError, ValueError):
        if set(map(type, pairs)) == {tuple}:
            table.update(pairs)
            if dict_keys(new := list(islice(reversed(table), len(table) - size))) is new:
                return True
    while len(table) > size:
        table.popitem()
    return False


async def as_dict(action: Action, node: Node[Any], merge: Merge | None) -> dict[Any, Any]:
    """Merges the values of equal keys; with no `merge`, the last one wins."""
    table: dict[Any, Any] = {}
    has_nan = False
    for batch in (batch for batches in await action.batches(node) for batch in batches):
        for start in range(0, len(batch), _MERGED_AT_ONCE):
            pairs = batch[start : start + _MERGED_AT_ONCE]
            if merge or not _updated(table, pairs):
                originals = [key for key, _ in map(as_pair, pairs)]
                keys = dict_keys(originals)
                has_nan |= keys is not originals
                for key, (_, value) in zip(keys, pairs, strict=True):
                    table[key] = merge(table[key], value) if merge and key in table else value
            await action.env.pacer.pause()
    return dict(zip(original_keys(table), table.values(), strict=True)) if has_nan else table


async def ranked(
    action: Action, node: Node[Any], wanted: int, key: Callable[[Any], Any] | None, largest: bool
) -> list[Any]:
    # Records travel with their keys, so that the driver need not call the user's function.
    source, order = (node, None) if key is None else (Step(node, "key_by", key), itemgetter(0))
    parts = await action.gather(Best(source, wanted, order, largest)) if wanted else []
    merged = islice(heapq.merge(*parts, key=order, reverse=largest), wanted)
    result: list[Any] = []
    with ordering_keys():
        while some := list(islice(merged, _MERGED_AT_ONCE)):
            result += some if key is None else map(itemgetter(1), some)
            await action.env.pacer.pause()
    return result


class _Picks(Unary[Any]):
    def __init__(self, parent: Node[Any], positions: Sequence[Sequence[int]], sizes: list[int]) -> None:
        super().__init__(parent)
        self.sizes = sizes
        self.positions = positions

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        pending, seen = sorted(self.positions[split.index], reverse=True), 0
        async with self.read_with_vectors(split, task) as batches:
            async for batch in batches:
                chosen = []
                while pending and pending[-1] < seen + len(batch):
                    chosen.append(pending.pop() - seen)
                seen += len(batch)
                yield shared(list(picked(batch, chosen)))
        if seen != self.sizes[split.index]:
            raise other_records("take_sample")


async def take_sample(action: Action, node: Node[Any], replace: bool, wanted: int, seed: int) -> list[Any]:
    action.expect(read_again=[node.node_state.id])
    sizes = await collect(action, Count(node)) if wanted else []
    if not (total := sum(sizes)):
        return []
    if (count := wanted if replace else min(wanted, total)) > action.env.settings.max_result_size:
        raise ResultTooLargeError(
            f"a sample of {count:,} records would be over max_result_size. Stream or save rdd.sample(...)."
        )
    rng, starts = generator(seed, -1), [0, *accumulate(sizes)]
    distinct = [] if replace else await asyncio.to_thread(rng.sample, range(total), count)
    positions = [array("q") for _ in sizes]
    async for some in action.env.pacer.portions(distinct or range(count)):
        for position in rng.choices(range(total), k=len(some)) if replace else some:
            partition = bisect_right(starts, position) - 1
            positions[partition].append(position - starts[partition])
    picks = _Picks(node, positions, sizes)
    sample = await collect(action, picks, [n for n, some in enumerate(positions) if some])
    await asyncio.to_thread(rng.shuffle, sample)
    return sample


async def lookup(action: Action, node: Node[Any], key: Any) -> list[Any]:
    partitions = None
    if (partitioner := node.partitioner) is not None and traits(node).surely_placed:
        await action.plan(node, 0)
        # Only a worker has the seed that keys are hashed under.
        partitions = await collect(action, per_partition(Range(range(0), 1), _placing(partitioner, key)))
    form = dict_keys([key])[0] if isinstance(key, Hashable) else key

    def matches(pair: Any) -> tuple[Any, ...]:
        found, value = as_pair(pair)
        return (value,) if (found == key if form is key else dict_keys([found])[0] == form) else ()

    return await collect(action, Step(node, "flat_map", matches), partitions)


def _placing(partitioner: Partitioner, key: Any) -> Callable[[Any], int]:
    return lambda _: next(iter(partitioner.get_partitions([key])))
