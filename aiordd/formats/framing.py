"""Regroups a stream of bytes into blocks of whole records, without looking at each record."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Protocol, TypeAlias

from aiordd.fs.file_errors import too_large
from aiordd.fs.filesystems import Blocks

# Blocks of whole records, each with its offset.
Frames: TypeAlias = AsyncGenerator[tuple[int, bytes], None]

_LINE_END = re.compile(rb"\r\n?|\n")


class Framing(Protocol):
    """Where records end. `data` always begins at the start of one."""

    def last_end(self, data: bytes | bytearray, seen: int) -> int:
        """The end of the last record that is surely whole, or 0. The first `seen` bytes held none."""

    def next_end(self, data: bytes, position: int) -> int | None:
        """The end of the first terminator that begins at or after `position`."""

    def split(self, data: bytes) -> list[bytes]:
        """The records."""


class Lines:
    """Records that end at LF, CR or CRLF."""

    def last_end(self, data: bytes | bytearray, seen: int) -> int:
        start = max(seen - 1, 0)
        end = data.rfind(b"\n", start) + 1
        # A CR at the very end may be half of a CRLF.
        return max(end, data.rfind(b"\r", max(start, end), -1) + 1)

    def next_end(self, data: bytes, position: int) -> int | None:
        found = _LINE_END.search(data, position)
        return found.end() if found else None

    def split(self, data: bytes) -> list[bytes]:
        return data.splitlines()


class Delimited:
    """Records that end at `delimiter`."""

    def __init__(self, delimiter: bytes) -> None:
        self.delimiter = delimiter
        # In `;;;`, only a reading from the start can tell where `;;` lies.
        self.overlaps_itself = any(delimiter.endswith(delimiter[:n]) for n in range(1, len(delimiter)))

    def last_end(self, data: bytes | bytearray, seen: int) -> int:
        start = max(seen - len(self.delimiter) + 1, 0)
        found = data.rfind(self.delimiter, start)
        if found >= 0 and self.overlaps_itself:
            return len(data) - len(data[start:].split(self.delimiter)[-1])
        return 0 if found < 0 else found + len(self.delimiter)

    def next_end(self, data: bytes, position: int) -> int | None:
        found = data.find(self.delimiter, position)
        return None if found < 0 else found + len(self.delimiter)

    def split(self, data: bytes) -> list[bytes]:
        return data.split(self.delimiter)


def end_of_whole(data: bytes, framing: Framing) -> int:
    """The end of the last whole record in `data`, to which nothing more will be added."""
    return framing.next_end(data, max(len(data) - 1, 0)) or framing.last_end(data, 0)


async def gathered(blocks: Blocks, size: int) -> Blocks:
    """Joins small blocks. An error comes after the bytes before it."""
    pending = bytearray()
    try:
        async with aclosing(blocks):
            async for block in blocks:
                pending += block
                if len(pending) >= size:
                    yield bytes(pending)
                    pending.clear()
    except Exception:
        yield bytes(pending)
        raise
    yield bytes(pending)


async def framed(blocks: Blocks, offset: int, framing: Framing, path: str, limit: int) -> Frames:
    """Only the last frame may lack a terminator. A record of more than `limit` bytes is refused.

    An error comes after all the records before it.
    """
    pending = bytearray()

    def take(length: int) -> Iterator[tuple[int, bytes]]:
        nonlocal offset
        frame = bytes(memoryview(pending)[:length])
        del pending[:length]
        large = length > limit and next((r for r in framing.split(frame) if len(r) > limit), None)
        if good := frame[: end_of_whole(frame[: frame.index(large)], framing)] if large else frame:
            yield offset, good
            offset += len(good)
        if large:
            raise too_large(path, offset, limit)

    async with aclosing(blocks):
        while True:
            try:
                block = await anext(blocks, None)
            except Exception:
                for found in take(end_of_whole(bytes(pending), framing)):
                    yield found
                raise
            if block is None:
                break
            # Past the limit, a framing must not put off looking for an end.
            seen = len(pending) if len(pending) <= limit else 0
            pending += block
            for found in take(framing.last_end(pending, seen)):
                yield found
            # The margin is for a terminator that has only partly arrived.
            if len(pending) > limit + len(block) + 256:
                raise too_large(path, offset, limit)
    for found in take(len(pending)):
        yield found


async def owned(frames: Frames, start: int, end: int, framing: Framing) -> Frames:
    """Hadoop's rule: a split skips its first record unless it starts at 0, and reads one past its end."""
    skipping = start > 0
    async with aclosing(frames):
        async for offset, frame in frames:
            first = (framing.next_end(frame, 0) or len(frame)) if skipping else 0
            skipping = False
            last = framing.next_end(frame, max(end - offset, 0)) if offset + len(frame) > end else None
            if records := frame[first:last]:
                yield offset + first, records
            if last is not None:
                return
