"""Equality and order of keys in arrays, for the types in which Arrow's are Python's."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from aiordd.compiler.columns.evaluation import unpacked_members
from aiordd.core.batches.arrays import (
    Array,
    NeedsRowsError,
    Numbers,
    as_numpy,
    from_numpy,
    is_tuple,
    np,
    pa,
    pc,
    require,
    take,
    tuple_of,
    types_in,
    widened,
    widened_throughout,
)
from aiordd.core.batches.conversion import from_python

T = TypeVar("T")

# A kernel on more rows than this would outlast a time slice.
_ROWS_IN_A_SLICE = 100_000
# Whole numbers this close together index a table, which is quicker than hashing them.
_SLOTS_A_ROW = 8
_SHUFFLED = (
    *(
        "primitive",
        "null",
        "string",
        "large_string",
        "binary",
        "large_binary",
        "fixed_size_binary",
        "decimal",
    ),
    *("struct", "list", "large_list", "fixed_size_list", "map"),
)


async def in_a_slice(rows: int, work: Callable[..., T], *arguments: Any) -> T:
    """Long work goes to a thread, so that other tasks run and this one can be cancelled."""
    return await asyncio.to_thread(work, *arguments) if rows > _ROWS_IN_A_SLICE else work(*arguments)


def uniform(array: Array) -> Array:
    """So that batches from different files have one type."""
    require(all(map(_can_be_shuffled, types_in((array := widened_throughout(array)).type))))
    return array


def _can_be_shuffled(kind: Any) -> bool:
    """Arrow cannot take from or join some types, and writes a slice of a dictionary with all its values."""
    return any(getattr(pa.types, f"is_{name}")(kind) for name in _SHUFFLED)


def pairs_in(rows: Array) -> Array:
    """Uniform tuples of a key and a value."""
    try:
        keys, values = map(uniform, unpacked_members(widened(rows), 2))
    except pa.ArrowException as error:
        raise NeedsRowsError from error
    leaves_of(keys)
    return tuple_of([keys, values])


def leaves_of(keys: Array) -> list[Array]:
    if is_tuple(keys.type):
        require(not keys.null_count)
        return [leaf for member in keys.flatten() for leaf in leaves_of(member)]
    if keys.type == pa.float64():
        require(not np.isnan(as_numpy(keys.drop_null())).any())
        return [pc.add(keys, from_python([0.0])[0])]  # Which makes -0.0 the same as 0.0.
    require(
        keys.type
        in (pa.string(), pa.int64(), pa.bool_(), pa.date32(), pa.timestamp("us"), pa.binary(), pa.null())
    )
    return [keys]


def codes_of(keys: Array) -> tuple[Numbers, Array]:
    """Numbers the distinct keys in the order in which they first come, and gives the first of each."""
    codes, count = None, 1
    for leaf in (leaf for leaf in leaves_of(keys) if leaf.type != pa.null()):
        own, distinct = _encoded(leaf)
        if leaf is keys:
            return own, distinct
        if codes is not None:
            own, distinct = _encoded(from_numpy(codes.astype("int64") * len(distinct) + own))
        codes, count = own, len(distinct)
    codes = np.zeros(len(keys), "int32") if codes is None else codes
    return codes, take(keys, row_of_each(codes, count))


def _encoded(leaf: Array) -> tuple[Numbers, Array]:
    if leaf.type == pa.int64() and len(leaf) and not leaf.null_count:
        numbers = as_numpy(leaf)
        least = int(numbers.min())
        if (span := int(numbers.max()) - least + 1) <= _SLOTS_A_ROW * len(numbers):
            slots = numbers - least
            table = row_of_each(slots, span)
            firsts = np.flatnonzero(table[slots] == np.arange(len(slots), dtype="int32"))
            table[slots[firsts]] = np.arange(len(firsts), dtype="int32")
            return table[slots], from_numpy(numbers[firsts])
    encoded = leaf.dictionary_encode(null_encoding="encode")
    return as_numpy(encoded.indices), encoded.dictionary


def row_of_each(codes: Numbers, count: int, last: bool = False) -> Numbers:
    """The first row with each code, or the last."""
    if count == 1:
        return np.array([len(codes) - 1 if last else 0])
    rows, step = np.empty(count, "int32"), 1 if last else -1
    rows[codes[::step]] = np.arange(len(codes), dtype="int32")[::step]  # Of several, the last assigned stays.
    return rows


def grouped_rows(codes: Numbers, count: int) -> tuple[Numbers, Numbers]:
    """The rows in a stable order of their codes, and how many have each."""
    narrow = codes.astype("uint16") if count <= 2**16 else codes  # Which NumPy sorts by radix.
    return np.argsort(narrow, kind="stable"), np.bincount(codes, minlength=count)


def orders_as_numbers(keys: Array) -> bool:
    return keys.type in (pa.int64(), pa.float64(), pa.date32(), pa.timestamp("us"))


def sortable(keys: Array) -> list[Array]:
    leaves = leaves_of(keys)
    require(not any(leaf.null_count for leaf in leaves))
    return leaves


def sorted_rows(keys: Array, descending: bool) -> Numbers:
    """It is stable."""
    leaves = sortable(keys)
    names = [f"key{n}" for n in range(len(leaves))]
    order = [(name, "descending" if descending else "ascending") for name in names]
    return as_numpy(pc.sort_indices(pa.RecordBatch.from_arrays(leaves, names), sort_keys=order))


def best_rows(keys: Array, count: int, largest: bool) -> Numbers:
    """The first `count` of `sorted_rows`."""
    leading = sortable(keys)[0]
    if count >= len(keys) or not orders_as_numbers(leading):
        return sorted_rows(keys, largest)[:count]
    numbers, rank = as_numpy(leading), -count if largest else count - 1
    bound = np.partition(numbers, rank)[rank]
    rows = np.flatnonzero(numbers >= bound if largest else numbers <= bound)
    return rows[sorted_rows(take(keys, rows), largest)[:count]]
