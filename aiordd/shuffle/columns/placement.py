"""Splits an array of pairs by their keys. A key has one place, whatever form it comes in."""

from collections.abc import AsyncIterator
from contextlib import suppress

from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    Numbers,
    as_numpy,
    end_to_end,
    np,
    pa,
    require,
    take,
)
from aiordd.core.batches.conversion import from_python
from aiordd.core.batches.vector import Vector
from aiordd.core.keys import portable_hashes
from aiordd.core.partitioner import HashPartitioner, Partitioner, RangePartitioner
from aiordd.core.task import TaskContext
from aiordd.shuffle.columns.keys import codes_of, grouped_rows, leaves_of, orders_as_numbers

_PROBED = 1024
# The constants of CPython's hash of a tuple.
_PRIME_1, _PRIME_2, _PRIME_5, _LENGTH_SALT = (
    11400714785074694791,
    14029467366897019727,
    2870177450012600261,
    3527539,
)


async def split_up(
    pairs: Array, partitioner: Partitioner, task: TaskContext
) -> AsyncIterator[tuple[int, Array]]:
    """Each partition that has pairs, and those in their order."""
    parts: list[list[Array]] = [[] for _ in range(partitioner.num_partitions)]
    # A batch at a time, since picking rows from all over memory takes several times as long.
    for batch in (vector.array for vector in Vector(pairs).in_batches()):
        order, sizes = grouped_rows(await _partitions_of(batch.field(0), partitioner, task), len(parts))
        placed, ends = take(batch, order), np.cumsum(sizes).tolist()
        for own, start, end in zip(parts, [0, *ends], ends, strict=False):
            if end > start:
                own.append(placed.slice(start, end - start))
        await task.pause()
    for index, own in enumerate(parts):
        if own:
            yield index, end_to_end(own)


async def _partitions_of(keys: Array, partitioner: Partitioner, task: TaskContext) -> Numbers:
    count = partitioner.num_partitions
    is_hashed = partitioner == HashPartitioner(count)
    if is_hashed and count == 1:
        return np.zeros(len(keys), "int32")
    with suppress(NeedsRowsError):
        require(not keys.null_count)
        return _hashes(keys) % count if is_hashed else _ranges(keys, partitioner)
    plain = all(not it.null_count and it.type in (pa.string(), pa.int64()) for it in leaves_of(keys))
    if is_hashed and plain and _repeat_often(keys):
        codes, distinct = codes_of(keys)
        return (await _in_python(distinct, partitioner, task, plain))[codes]
    return await _in_python(keys, partitioner, task, plain)


def _repeat_often(keys: Array) -> bool:
    """Numbering the distinct keys is wasted on keys that mostly differ."""
    return len(keys) > 4 * _PROBED and len(codes_of(keys[:_PROBED])[1]) < _PROBED * 3 // 4


async def _in_python(keys: Array, partitioner: Partitioner, task: TaskContext, plain: bool) -> Numbers:
    count = partitioner.num_partitions
    is_hashed, found = partitioner == HashPartitioner(count), []
    for some in Vector(keys).as_lists():
        with task.user_code:
            places = portable_hashes(some, plain) if is_hashed else partitioner.get_partitions(some)
            found.append(np.fromiter(places, "int64", len(some)))
        await task.pause()
    return np.concatenate(found) % count


def _hashes(keys: Array) -> Numbers:
    """`portable_hashes` of whole numbers that are their own hash, checked against it on the first."""
    require(keys.type == pa.int64())
    numbers = as_numpy(keys)
    require(numbers.min() >= 0 and numbers.max() < 2**61 - 1)
    mixed = numbers.view("uint64") * np.uint64(_PRIME_2) + np.uint64(_PRIME_5)
    mixed = (mixed << 31 | mixed >> 33) * np.uint64(_PRIME_1) + np.uint64(1 ^ _PRIME_5 ^ _LENGTH_SALT)
    hashes = mixed.view("int64")
    # Python keeps -1 for errors.
    require(hashes[:1].tolist() == list(portable_hashes(numbers[:1].tolist())) and (hashes != -1).all())
    return hashes


def _ranges(keys: Array, partitioner: Partitioner) -> Numbers:
    require(type(partitioner) is RangePartitioner and orders_as_numbers(keys))
    assert isinstance(partitioner, RangePartitioner)
    bounds = from_python(partitioner.bounds or [])
    require(partitioner.key is None and bounds.type == keys.type and not bounds.null_count)
    below = np.searchsorted(as_numpy(bounds), as_numpy(keys))
    return below if partitioner.ascending else len(bounds) - below
