"""Blocks: what a task leaves for later tasks. A block is a file of checksummed frames in segments.

A shuffle's map task writes one block with a segment for each reducer, so files number M, not M x R.
The frames come first, then each segment's msgpack index, then a table of fixed-size slots that point to them.
"""

import contextlib
import errno
import os
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeAlias

import msgpack

from aiordd.core.errors import BlockLostError

# The offset, length and checksum of some bytes in a file.
Extent: TypeAlias = tuple[int, int, int]
# Whether it points to an index or straight to a lone frame, and the extent. An index's checksum is inverted.
_SLOT = struct.Struct("<?QQI")
_EMPTY_SLOT = bytes(_SLOT.size)


class Block(NamedTuple):
    """Enough to find a block from any worker."""

    store: str
    name: str
    table_offset: int


Segment: TypeAlias = tuple[Block, int]


class MapStatus(NamedTuple):
    """A task's block, its size, and a byte for each segment that is 1 if the segment has records."""

    block: Block
    size: int
    filled: bytes
    # What tells whether a second run gave the same: a sum over all frames, and the packed `Workspace.cuts`.
    checksum: int
    cuts: bytes


@contextlib.contextmanager
def writing_scratch(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unwritable(error, folder) from error


def _unwritable(error: OSError, folder: str) -> OSError:
    reason = f"cannot write to the scratch folder ({error.strerror}); free space or set scratch_dir="
    return OSError(error.errno or errno.EIO, reason, folder)


class FrameFile:
    """Appends frames to a file and reads them back."""

    def __init__(self, file: IO[bytes], folder: str) -> None:
        self.file = file
        self.folder = folder
        self.size = 0

    def append(self, frame: bytes) -> Extent:
        try:
            self.file.write(frame)
        except OSError as error:
            raise _unwritable(error, self.folder) from error
        self.size += len(frame)
        return self.size - len(frame), len(frame), zlib.crc32(frame)

    def read(self, extent: Extent) -> bytes:
        with writing_scratch(self.folder):
            self.file.flush()
        try:
            return _read_extent(self.file.fileno(), extent)
        except ValueError as error:
            raise OSError(errno.EIO, "a spill file in the scratch folder is damaged", self.folder) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only what nobody will read is still unflushed.
            self.file.close()


def _read_extent(descriptor: int, extent: Extent) -> bytes:
    offset, length, checksum = extent
    data = os.pread(descriptor, length, offset)
    if not length or len(data) != length or zlib.crc32(data) != checksum:
        raise ValueError("wrong checksum")
    return data


class BlockWriter:
    """Writes one block. As a context manager it removes the file unless `finish` was reached."""

    def __init__(self, store: "BlockStore", name: str, segments: int) -> None:
        self._store = store
        self._name = name
        self._segments = segments
        self._indexes: dict[int, list[Extent]] = {}
        self._finished = False
        with writing_scratch(store.folder):
            if not os.path.isdir(store.folder):
                os.makedirs(store.folder, 0o700, exist_ok=True)
            self._frames = FrameFile(open(store.path(name), "wb", buffering=1 << 16), store.folder)  # noqa: SIM115

    def __enter__(self) -> "BlockWriter":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._frames.close()
        if not self._finished:
            self._store.remove([self._name])

    def write(self, segment: int, frame: bytes) -> None:
        self._indexes.setdefault(segment, []).append(self._frames.append(frame))

    def finish(self, cuts: bytes = b"") -> MapStatus:
        frames = self._frames
        slots, filled = [_EMPTY_SLOT] * self._segments, bytearray(self._segments)
        for segment, index in self._indexes.items():
            filled[segment] = 1
            if len(index) == 1:
                slots[segment] = _SLOT.pack(False, *index[0])
            else:
                offset, length, checksum = frames.append(msgpack.packb(index))
                slots[segment] = _SLOT.pack(True, offset, length, checksum ^ 0xFFFFFFFF)
        table_offset, _, _ = frames.append(b"".join(slots))
        with writing_scratch(frames.folder):
            frames.file.close()
        self._finished = True
        block = Block(self._store.id, self._name, table_offset)
        sums = [
            (segment, [extent[2] for extent in index]) for segment, index in sorted(self._indexes.items())
        ]
        return MapStatus(block, frames.size, bytes(filled), zlib.crc32(msgpack.packb(sums)), cuts)


class BlockStore(ABC):
    """A worker's view of all blocks: it writes to `folder`, and reads from wherever a block is."""

    def __init__(self, store_id: str, folder: str) -> None:
        self.id = store_id
        self.folder = folder

    @abstractmethod
    def read_all(self, segments: Iterable[Segment]) -> AsyncGenerator[bytes | None, None]:
        """The frames of each segment, which has some, and then None. Raises BlockLostError(name)."""

    def attach(self, worker: Any) -> None:  # noqa: B027
        """Gives a store in a worker process the connection to that process's parent."""

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def create(self, name: str, segments: int) -> BlockWriter:
        return BlockWriter(self, name, segments)

    def put(self, name: str, data: bytes) -> Block:
        with self.create(name, 1) as writer:
            view = memoryview(data)
            for start in range(0, len(data), 1 << 20):
                writer.write(0, bytes(view[start : start + (1 << 20)]))
            return writer.finish().block

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self.path(name))

    def read_local(self, block: Block, segment: int, first_frame: int = 0) -> Iterator[bytes]:
        try:
            descriptor = os.open(self.path(block.name), os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise BlockLostError(block.name) from None
        try:
            slot = os.pread(descriptor, _SLOT.size, block.table_offset + segment * _SLOT.size)
            indexed, offset, length, checksum = _SLOT.unpack(slot)
            if offset + length > block.table_offset:
                raise ValueError("the slot points outside the block")
            index = [(offset, length, checksum)]
            if indexed:
                index = msgpack.unpackb(_read_extent(descriptor, (offset, length, checksum ^ 0xFFFFFFFF)))
            for extent in index[first_frame:]:
                yield _read_extent(descriptor, extent)
        except (ValueError, struct.error):
            raise BlockLostError(block.name) from None
        finally:
            os.close(descriptor)


class LocalStore(BlockStore):
    """For workers that share one disk."""

    def __init__(self, folder: str) -> None:
        super().__init__("", folder)

    async def read_all(self, segments: Iterable[Segment]) -> AsyncGenerator[bytes | None, None]:
        for segment in segments:
            for frame in self.read_local(*segment):
                yield frame
            yield None
