"""Hadoop's Writable types, converted a column at a time."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_PACKAGE = "org.apache.hadoop.io."

INT = struct.Struct(">i")


def vint(number: int) -> bytes:
    """Hadoop's variable-length integer."""
    if -112 <= number <= 127:
        return bytes([number & 0xFF])
    magnitude = ~number if number < 0 else number
    length = (magnitude.bit_length() + 7) // 8
    return bytes([(136 if number < 0 else 144) - length]) + magnitude.to_bytes(length)


def vint_size(first: int) -> int:
    return 1 if not 128 <= first < 144 else (137 if first < 136 else 145) - first


def read_vint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    first = data[position]
    if not 128 <= first < 144:
        return first if first < 128 else first - 256, position + 1
    end = position + vint_size(first)
    if end > len(data):
        raise ValueError("a number is cut short")
    magnitude = int.from_bytes(data[position + 1 : end])
    return ~magnitude if first < 136 else magnitude, end


def with_length(data: bytes) -> bytes:
    return vint(len(data)) + data


class Writable(NamedTuple):
    name: str
    decode: Callable[[Sequence[bytes]], Sequence[Any]]
    encode: Callable[[Sequence[Any]], list[bytes]] | None = None

    @property
    def java_class(self) -> str:
        return _PACKAGE + self.name


def _fixed(name: str, code: str) -> Writable:
    layout = struct.Struct(">" + code)

    def decode(items: Sequence[bytes]) -> Sequence[Any]:
        if set(map(len, items)) - {layout.size}:
            raise ValueError(f"a {name} has the wrong size")
        return struct.unpack(f">{len(items)}{code}", b"".join(items))

    return Writable(name, decode, lambda values: list(map(layout.pack, values)))


def _whole_vint(item: bytes) -> int:
    number, end = read_vint(item, 0)
    if end != len(item):
        raise ValueError("a number has the wrong size")
    return number


def _text(item: bytes) -> str:
    length, start = read_vint(item, 0)
    if start + length != len(item):
        raise ValueError("a Text has the wrong length")
    return item[start:].decode()


def _decode_texts(items: Sequence[bytes]) -> list[str]:
    return [item[1:].decode() if item[0] == len(item) - 1 < 128 else _text(item) for item in items]


_SHORT_LENGTHS = [bytes([length]) for length in range(128)]


def _encode_texts(values: Sequence[str]) -> list[bytes]:
    return [
        _SHORT_LENGTHS[len(data)] + data if len(data) < 128 else with_length(data)
        for data in map(str.encode, values)
    ]


def _decode_bytes(items: Sequence[bytes]) -> list[bytes]:
    if any(INT.unpack_from(item)[0] != len(item) - INT.size for item in items):
        raise ValueError("a BytesWritable has the wrong length")
    return [item[INT.size :] for item in items]


def _decode_nulls(items: Sequence[bytes]) -> list[None]:
    if any(items):
        raise ValueError("a NullWritable is not empty")
    return [None] * len(items)


NULL = Writable("NullWritable", _decode_nulls, lambda values: [b""] * len(values))
BYTES = Writable("BytesWritable", _decode_bytes, lambda values: [INT.pack(len(v)) + v for v in values])
# By Python type; bool before int, of which it is a subclass.
_WRITTEN: dict[type | tuple[type, ...], Writable] = {
    type(None): NULL,
    (bytes, bytearray): BYTES,
    str: Writable("Text", _decode_texts, _encode_texts),
    bool: _fixed("BooleanWritable", "?"),
    int: _fixed("LongWritable", "q"),
    float: _fixed("DoubleWritable", "d"),
}
_READ = {
    writable.java_class: writable
    for writable in (
        *_WRITTEN.values(),
        _fixed("IntWritable", "i"),
        _fixed("ShortWritable", "h"),
        _fixed("ByteWritable", "b"),
        _fixed("FloatWritable", "f"),
        Writable("VIntWritable", lambda items: list(map(_whole_vint, items))),
        Writable("VLongWritable", lambda items: list(map(_whole_vint, items))),
    )
}


def writable_named(java_class: str) -> Writable:
    if java_class not in _READ:
        known = ", ".join(sorted(writable.name for writable in _READ.values()))
        raise ValueError(f"the class {java_class!r} is not one of the Writables that can be read: {known}")
    return _READ[java_class]


def writable_for(values: Sequence[Any], so_far: Writable | None) -> Writable:
    """The one Writable that holds all of `values`, and the column's earlier ones."""
    for kind in set(map(type, values)):
        found = next((writable for base, writable in _WRITTEN.items() if issubclass(kind, base)), None)
        if found is None or found is not (so_far := so_far or found):
            beside = f" beside a {so_far.name}" if found and so_far else ""
            raise TypeError(
                f"a SequenceFile cannot hold a {kind.__name__}{beside}. Its keys must be of one type, "
                "and its values too: str, bytes, int, float, bool or None. Or use save_as_pickle_file."
            )
    return so_far or NULL
