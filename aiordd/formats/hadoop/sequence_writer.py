"""Writes Hadoop's SequenceFile."""

import os
import struct
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate, repeat
from operator import add
from typing import Any

from aiordd.formats.hadoop.sequence_reader import LENGTHS, MAGIC, SYNC_ESCAPE, SYNC_SIZE
from aiordd.formats.hadoop.writables import INT, NULL, Writable, vint, with_length, writable_for
from aiordd.formats.output import OutputFormat
from aiordd.fs.compression import CODECS, HADOOP_CODECS, codec_named
from aiordd.fs.filesystems import KB

# Between sync marks, which are where a file can be split.
_SECTION_SIZE = 128 * KB


class SequenceOutputFormat(OutputFormat[Any]):
    """The Writables follow the types of a partition's first pair."""

    compressible = False

    def __init__(self, compression: str | None = None, compression_type: str = "block") -> None:
        if compression_type not in ("block", "record"):
            raise ValueError(f'compression_type must be "block" or "record", not {compression_type!r}')
        if compression is not None and codec_named(compression).hadoop_class is None:
            usable = ", ".join(codec.name for codec in CODECS if codec.hadoop_class)
            raise ValueError(f"a SequenceFile's compression must be one of {usable}, not {compression!r}")
        self._compression = compression
        self._in_blocks = compression is not None and compression_type == "block"

    async def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        mark = os.urandom(SYNC_SIZE)
        key: Writable | None = None
        value: Writable | None = None
        keys: list[bytes] = []
        values: list[bytes] = []
        size = 0
        async for batch in batches:
            key_column, value_column = _columns(batch)
            first = key is None
            key, value = writable_for(key_column, key), writable_for(value_column, value)
            if first:
                yield self._header(key, value, mark)
            new_keys, new_values = _encoded(key, key_column), _encoded(value, value_column)
            # The running size after each record; the extra byte is for records that are empty.
            sizes = map(add, map(len, new_keys), map(len, new_values))
            ends = list(accumulate(map(add, sizes, repeat(1)), initial=size))
            start = taken = 0
            while (end := bisect_left(ends, taken + _SECTION_SIZE, start)) < len(ends):
                yield self._section(mark, keys + new_keys[start:end], values + new_values[start:end])
                keys, values, start, taken = [], [], end, ends[end]
            keys += new_keys[start:]
            values += new_values[start:]
            size = ends[-1] - taken
        if key is None:
            yield self._header(NULL, NULL, mark)
        if keys:
            yield self._section(mark, keys, values)

    def _header(self, key: Writable, value: Writable, mark: bytes) -> bytes:
        header = MAGIC + with_length(key.java_class.encode()) + with_length(value.java_class.encode())
        header += bytes([self._compression is not None, self._in_blocks])
        if self._compression is not None:
            header += with_length(f"{HADOOP_CODECS}{codec_named(self._compression).hadoop_class}".encode())
        return header + INT.pack(0) + mark

    def _section(self, mark: bytes, keys: Sequence[bytes], values: Sequence[bytes]) -> bytes:
        parts = [SYNC_ESCAPE, mark]
        if self._compression is not None:
            compress = codec_named(self._compression).compress
            if self._in_blocks:
                buffers = _lengths(keys), b"".join(keys), _lengths(values), b"".join(values)
                return b"".join([*parts, vint(len(keys)), *map(with_length, map(compress, buffers))])
            values = list(map(compress, values))
        pack = LENGTHS.pack
        parts += [pack(len(k) + len(v), len(k)) + k + v for k, v in zip(keys, values, strict=True)]
        return b"".join(parts)


def _lengths(column: Sequence[bytes]) -> bytes:
    lengths = list(map(len, column))
    return bytes(lengths) if max(lengths) < 128 else b"".join(map(vint, lengths))


def _columns(batch: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    are_sequences = all(issubclass(kind, tuple | list) for kind in set(map(type, batch)))
    if not are_sequences or set(map(len, batch)) != {2}:
        raise TypeError("a SequenceFile holds (key, value) pairs; map the records to pairs first")
    return [pair[0] for pair in batch], [pair[1] for pair in batch]


def _encoded(writable: Writable, column: Sequence[Any]) -> list[bytes]:
    assert writable.encode is not None
    try:
        return writable.encode(column)
    except struct.error:
        raise OverflowError(
            "a SequenceFile cannot hold an int past 64 bits; use save_as_pickle_file"
        ) from None
