"""Reads Hadoop's SequenceFile. No length in a file is believed until its bytes have arrived."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from aiordd.core.arguments import byte_size
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.task import TaskContext
from aiordd.formats.hadoop.codecs import expander
from aiordd.formats.hadoop.writables import INT, Writable, read_vint, vint_size, writable_named
from aiordd.formats.input import MAX_RECORD_SIZE, FileInputFormat, FileSplit, converted
from aiordd.fs.file_errors import FileFormatError, malformed, too_large
from aiordd.fs.filesystems import Blocks

MAGIC = b"SEQ\x06"
SYNC_ESCAPE = INT.pack(-1)
SYNC_SIZE = 16
LENGTHS = struct.Struct(">ii")


class _Cursor:
    """A position in a stream of blocks. `data[at:]` is what has arrived and is unread."""

    def __init__(self, blocks: Blocks, split: FileSplit, limit: int) -> None:
        self.blocks = blocks
        self._base = split.start
        self.path = split.path
        self.limit = limit
        self.data = b""
        self.at = 0

    @property
    def position(self) -> int:
        return self._base + self.at

    async def has(self, count: int) -> bool:
        if (missing := count - (len(self.data) - self.at)) > 0:
            pieces = [self.data[self.at :]]
            while missing > 0 and (block := await anext(self.blocks, None)) is not None:
                pieces.append(block)
                missing -= len(block)
            self._base, self.data, self.at = self.position, b"".join(pieces), 0
        return missing <= 0

    async def need(self, count: int) -> None:
        if count < 0:
            raise ValueError("a length is negative")
        if count > self.limit:
            raise too_large(self.path, self.position, self.limit)
        if not await self.has(count):
            raise ValueError("the file is truncated")

    async def take(self, count: int) -> bytes:
        await self.need(count)
        self.at += count
        return self.data[self.at - count : self.at]

    async def vint(self) -> int:
        await self.need(1)
        return read_vint(await self.take(vint_size(self.data[self.at])), 0)[0]

    async def sized(self) -> bytes:
        return await self.take(await self.vint())

    async def find(self, mark: bytes, before: int) -> bool:
        """Moves to the first `mark`, if one starts before the position `before`."""
        while self.position < before and await self.has(len(mark)):
            if (found := self.data.find(mark, self.at)) >= 0:
                self.at = found
                return self.position < before
            self.at = len(self.data) - len(mark) + 1
        return False


class _Header(NamedTuple):
    key: Writable
    value: Writable
    expand: Callable[[bytes, int], Iterator[bytes]] | None
    in_blocks: bool
    sync: bytes


async def _read_header(cursor: _Cursor) -> _Header:
    if not await cursor.has(len(MAGIC)) or await cursor.take(len(MAGIC)) != MAGIC:
        raise ValueError("it does not begin as a SequenceFile of version 6 does")
    key, value = [writable_named((await cursor.sized())[:200].decode()) for _ in range(2)]
    compressed, in_blocks = await cursor.take(2)
    if not in_blocks <= compressed <= 1:
        raise ValueError("the header's compression flags are wrong")
    expand = expander((await cursor.sized())[:200].decode()) if compressed else None
    for _ in range(2 * INT.unpack(await cursor.take(INT.size))[0]):  # Metadata.
        await cursor.sized()
    return _Header(key, value, expand, bool(in_blocks), SYNC_ESCAPE + await cursor.take(SYNC_SIZE))


class SequenceInputFormat(FileInputFormat[tuple[Any, Any]]):
    """A split runs from the first sync mark at or after its start to the first at or after its end."""

    def __init__(self, max_record_size: int | str = MAX_RECORD_SIZE) -> None:
        self._limit = byte_size("max_record_size", max_record_size)

    def _cursor(self, split: FileSplit) -> _Cursor:
        return _Cursor(self.blocks(split), split, self._limit)

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[tuple[Any, Any]]:
        cursor = self._cursor(split if split.start == 0 else FileSplit(split.file, 0, 0))
        try:
            header = await _read_header(cursor)
            if split.start > 0:
                await cursor.blocks.aclose()
                start = max(split.start, cursor.position)
                cursor = self._cursor(FileSplit(split.file, start, max(split.end - start, 0)))
                if not await cursor.find(header.sync, split.end):
                    return
            while await cursor.has(1):
                await cursor.need(INT.size)
                if cursor.data.startswith(SYNC_ESCAPE, cursor.at):
                    position = cursor.position
                    # Checked even if it is the next split's, which would pass over a damaged one.
                    if await cursor.take(len(header.sync)) != header.sync:
                        raise ValueError("a sync mark is wrong")
                    if position >= split.end and not split.is_whole_file:
                        return
                    if not header.in_blocks:
                        continue
                    keys, values = await _read_block(cursor, header)
                elif header.in_blocks:
                    raise ValueError("a block does not begin with a sync mark")
                else:
                    keys, values = await _read_records(cursor)
                decode = partial(_pairs, keys, values, header, cursor)
                for first in range(0, len(keys), BATCH_RECORDS):
                    for pairs in converted(decode, first, min(first + BATCH_RECORDS, len(keys))):
                        yield pairs
        except FileFormatError:
            raise
        except (ValueError, IndexError, struct.error) as error:
            raise malformed(
                split.path, cursor.position, f"this cannot be read as a SequenceFile: {error}"
            ) from None
        finally:
            await cursor.blocks.aclose()


def _expanded(data: bytes, header: _Header, cursor: _Cursor) -> bytes:
    assert header.expand is not None
    whole = bytearray()
    for piece in header.expand(data, cursor.limit):
        whole += piece
        if len(whole) > cursor.limit:
            raise too_large(cursor.path, cursor.position, cursor.limit)
    return bytes(whole)


def _pairs(
    keys: list[bytes], values: list[bytes], header: _Header, cursor: _Cursor, some: slice
) -> list[tuple[Any, Any]]:
    keys, values = keys[some], values[some]
    if header.expand is not None and not header.in_blocks:
        values = [_expanded(value, header, cursor) for value in values]
    return list(zip(header.key.decode(keys), header.value.decode(values), strict=True))


async def _read_records(cursor: _Cursor) -> tuple[list[bytes], list[bytes]]:
    """At least one record, and then those that have already arrived, up to a sync mark."""
    await cursor.need(LENGTHS.size)
    length, key_length = LENGTHS.unpack_from(cursor.data, cursor.at)
    if not 0 <= key_length <= length:
        raise ValueError("a record's lengths are wrong")
    await cursor.need(LENGTHS.size + length)
    data, at, size, limit = cursor.data, cursor.at, len(cursor.data), cursor.limit
    keys, values, unpack = [], [], LENGTHS.unpack_from
    while (start := at + 8) <= size:
        length, key_length = unpack(data, at)
        if not 0 <= key_length <= length <= limit or start + length > size:
            break
        at = start + length
        keys.append(data[start : start + key_length])
        values.append(data[start + key_length : at])
    cursor.at = at
    return keys, values


async def _read_block(cursor: _Cursor, header: _Header) -> tuple[list[bytes], list[bytes]]:
    count = await cursor.vint()
    buffers = [_expanded(await cursor.sized(), header, cursor) for _ in range(4)]
    return _cut(count, *buffers[:2]), _cut(count, *buffers[2:])


def _cut(count: int, encoded_lengths: bytes, data: bytes) -> list[bytes]:
    lengths, position = [], 0
    if encoded_lengths.isascii():  # Each is then one byte.
        lengths, position = list(encoded_lengths), len(encoded_lengths)
    while position < len(encoded_lengths):
        length, position = read_vint(encoded_lengths, position)
        lengths.append(length)
    if len(lengths) != count or sum(lengths) != len(data) or min(lengths, default=0) < 0:
        raise ValueError("a block's lengths are wrong")
    return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
