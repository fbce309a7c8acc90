"""Decodes only some fields of JSON objects, one to a line, into columns."""

import functools
from typing import Any

import msgspec

from aiordd.core.batches.arrays import (
    ABSENT,
    Array,
    NeedsRowsError,
    Numbers,
    bytes_of,
    lists_of,
    np,
    offsets_of,
    pa,
    pc,
    require,
    struct_of,
)
from aiordd.core.batches.conversion import from_python


@functools.lru_cache(maxsize=64)
def _decoder(names: tuple[str, ...]) -> Any:
    fields: list[Any] = [(f"field{n}", Any, msgspec.UNSET) for n in range(len(names))]
    renamed = {f"field{n}": name for n, name in enumerate(names)}
    return msgspec.json.Decoder(msgspec.defstruct("Fields", fields, rename=renamed, gc=False))


@functools.cache
def _column_at(position: int) -> Any:
    """Three times as fast as `attrgetter`, since the interpreter learns where the slot is."""
    return eval(f"lambda records: [record.field{position} for record in records]")


def decode_lines(lines: Array, fields: frozenset[str]) -> Array:
    require(lines.type == pa.string() and not lines.null_count)
    joined = pc.binary_join(lists_of([len(lines)], lines), from_python(["\n"])[0])
    ends = offsets_of(lines)[1:-1] - offsets_of(lines)[0] + np.arange(len(lines) - 1)
    return decode_text(bytes_of(joined), fields, ends)


def decode_text(data: Any, fields: frozenset[str], ends: Numbers = None) -> Array:
    """`data` is UTF-8, without a line end after the last line. `ends` are where the others are, if known."""
    # msgspec takes any white space to part values. No value has a line end between "}" and "{", so with
    # as many values as lines, each line has one.
    codes = np.frombuffer(data, "uint8")
    ends = np.flatnonzero(codes == ord("\n")) if ends is None else ends
    require(codes[:1].tobytes() == b"{")
    before = codes[ends - 1 - (codes[ends - 1] == ord("\r"))]
    require((before == ord("}")).all() and (codes.take(ends + 1, mode="clip") == ord("{")).all())
    names = tuple(sorted(fields))
    try:
        records = _decoder(names).decode_lines(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise NeedsRowsError from None
    require(len(records) == len(ends) + 1)
    found = {}
    for position, name in enumerate(names):
        values = _column_at(position)(records)
        try:
            column, metadata = from_python(values), None
        except NeedsRowsError:
            require(None not in values)
            column, metadata = from_python([None if it is msgspec.UNSET else it for it in values]), ABSENT
        if metadata is None or column.null_count < len(column):
            found[pa.field(name, column.type, metadata=metadata)] = column
    return struct_of(list(found), list(found.values()), len(records))
