"""Arrow arrays whose type says which Python value each row is. A struct is a dict, or a tuple.

Arrays are made from buffers, since `pyarrow.array` imports pandas, which takes 0.4 s and 45 MiB.
"""

import asyncio
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

# A `pyarrow.Array`, and a `numpy.ndarray` of one dimension.
Array: TypeAlias = Any
Numbers: TypeAlias = Any

_MEMBER = "aiordd.tuple."
ABSENT = {b"aiordd.null": b"absent"}
# Python's records share a repeated value, where an array copies it.
MOST_REPEATED_BYTES = 16 * 2**20


class _ImportedLate:
    """pyarrow takes 0.2 s and 55 MiB to import, and many jobs never need it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(importlib.import_module(self._module), name)
        return value


pa: Any = _ImportedLate("pyarrow")
pc: Any = _ImportedLate("pyarrow.compute")
np: Any = _ImportedLate("numpy")


_import_once = functools.cache(importlib.import_module)


async def load_arrow() -> None:
    """The first import takes long enough to hold up other tasks."""
    if not _import_once.cache_info().currsize:
        await asyncio.to_thread(_import_once, "pyarrow.compute")


class NeedsRowsError(Exception):
    """Columns would not be sure to give Python's answer, so the records must take the Python loop."""


def require(condition: object) -> None:
    if not condition:
        raise NeedsRowsError


def tuple_of(members: Sequence[Array]) -> Array:
    return pa.StructArray.from_arrays(members, [f"{_MEMBER}{n}" for n in range(len(members))])


def struct_of(fields: list[Any], members: list[Array], count: int) -> Array:
    """Unlike `StructArray.from_arrays`, it gives `count` rows even with no fields."""
    return pa.Array.from_buffers(pa.struct(fields), count, [None], children=members)


def dict_of(members: dict[Any, Array]) -> Array:
    require(
        members and all(type(k) is str and k.isprintable() and not k.startswith(_MEMBER) for k in members)
    )
    return pa.StructArray.from_arrays(list(members.values()), list(members))


def lists_of(lengths: Numbers, items: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, "int32")
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(from_numpy(offsets), items)


def is_tuple(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) and kind.num_fields and kind.field(0).name == _MEMBER + "0")


def is_dict(kind: Any) -> bool:
    return pa.types.is_struct(kind) and not is_tuple(kind)


def may_be_absent(field: Any) -> bool:
    """Whether a null in this field of a struct stands for a key that the dict does not have."""
    return bool(field.metadata == ABSENT)


def types_in(kind: Any) -> Iterator[Any]:
    yield kind
    for index in range(kind.num_fields):
        yield from types_in(kind.field(index).type)


def with_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """`kind`, with what `change` makes of each type that its structs and lists hold."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(with_leaves(field.type, change)) for field in kind])
    return with_member(kind, with_leaves(kind.value_type, change)) if is_list(kind) else change(kind)


def is_list(kind: Any) -> bool:
    """A map is not one, though its class is a list's."""
    return type(kind) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def with_member(kind: Any, member: Any) -> Any:
    """The same kind of list, of another type of item."""
    field = kind.value_field.with_type(member)
    return (
        pa.large_list(field)
        if pa.types.is_large_list(kind)
        else pa.list_(field, getattr(kind, "list_size", -1))
    )


def has_union(kind: Any) -> bool:
    """Arrow aborts the process if rows are picked from a struct that holds one, and then flattened."""
    return any(map(pa.types.is_union, types_in(kind)))


def as_numpy(array: Array) -> Numbers:
    """Of a type with a fixed width; dates and times give their counts. Under a null is any value."""
    kind, data, end = array.type, array.buffers()[1] or b"", array.offset + len(array)
    if pa.types.is_boolean(kind):
        return np.unpackbits(np.frombuffer(data, "uint8"), count=end, bitorder="little")[array.offset :].view(
            bool
        )
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.frombuffer(data, f"{letter}{kind.byte_width}", end)[array.offset :]


def from_numpy(values: Numbers) -> Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def offsets_of(array: Array) -> Numbers:
    """Where each string or list starts, and the last one ends."""
    return np.frombuffer(array.buffers()[1], "int32", array.offset + len(array) + 1)[array.offset :]


def bytes_of(strings: Array) -> Numbers:
    offsets = offsets_of(strings)
    return np.frombuffer(strings.buffers()[2] or b"", "uint8")[offsets[0] : offsets[-1]]


def split_text(data: bytes, separator: bytes) -> Array:
    """`data` must be valid UTF-8."""
    buffers = [None, pa.py_buffer(np.array([0, len(data)], "int32")), pa.py_buffer(data)]
    return pc.split_pattern(pa.Array.from_buffers(pa.string(), 1, buffers), separator).values


def take(array: Array, positions: Numbers, present: Numbers = None) -> Array:
    """Null wherever a row is not `present`."""
    indices = from_numpy(positions)
    if present is not None:
        indices = pc.if_else(from_numpy(present), indices, pa.nulls(len(indices), indices.type))
    return array.take(indices)


def end_to_end(arrays: Sequence[Array]) -> Array:
    """A lone array is not copied."""
    return pa.concat_arrays(arrays) if arrays[1:] else arrays[0]


def spread(array: Array, present: Numbers) -> Array:
    """The rows of `array` in the places that are `present`, and null in the others."""
    return take(array, np.cumsum(present) - 1, present)


def row_bytes(array: Array) -> Numbers:
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(row_bytes, array.flatten()), np.zeros(len(array), "int64"))
    if pa.types.is_list(kind):
        offsets = offsets_of(array)
        items = array.values[offsets[0] : offsets[-1]]
        return np.diff(np.concatenate([[0], np.cumsum(row_bytes(items))])[offsets - offsets[0]])
    if kind in (pa.string(), pa.binary()):
        return np.diff(offsets_of(array)) + 4
    return np.full(len(array), array.nbytes // max(len(array), 1))


def repeated(array: Array, positions: Numbers) -> Array:
    """`take`, where a row may come many times."""
    if not pa.types.is_primitive(array.type):
        require(row_bytes(array)[positions].sum() <= MOST_REPEATED_BYTES)
    return take(array, positions)


def widened(array: Array) -> Array:
    """The same Python values, in the one type that kernels know for their kind."""
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        return widened(array.dictionary_decode())
    if types.is_integer(kind) and kind != pa.uint64():
        return array if kind == pa.int64() else array.cast(pa.int64())
    if kind == pa.float32():
        return array.cast(pa.float64())
    if kind in (pa.large_string(), pa.string_view()):
        return array.cast(pa.string())
    if types.is_large_list(kind):
        return array.cast(pa.list_(kind.value_field))
    return array


def widened_throughout(array: Array) -> Array:
    kind = (array := widened(array)).type
    if pa.types.is_struct(kind) and kind.num_fields:
        absent = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(
            list(map(widened_throughout, array.flatten())), kind.names, mask=absent
        )
    if pa.types.is_list(kind) and not array.null_count:
        return lists_of(np.diff(offsets_of(array)), widened_throughout(array.flatten()))
    return array
