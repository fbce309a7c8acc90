"""Whole files, and records of a fixed length."""

from contextlib import aclosing

from aiordd.core.arguments import byte_size, whole_number
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.task import TaskContext
from aiordd.formats.encoded import EncodedInputFormat
from aiordd.formats.input import FileInputFormat, FileSplit
from aiordd.fs.compression import codec_of
from aiordd.fs.file_errors import malformed, too_large
from aiordd.fs.filesystems import MB, Blocks, File


async def _whole(file: File, limit: int, decoded: Blocks | None) -> bytes:
    """All of `decoded`, or else the file as it is stored."""
    if decoded is None and file.seekable and file.size <= limit:
        return await file.read()
    pieces, size = [], 0
    async with aclosing(decoded or file.blocks(size=8 * MB)) as blocks:
        if file.size > limit:
            raise too_large(file.path, 0, limit)
        async for block in blocks:
            pieces.append(block)
            if (size := size + len(block)) > limit:
                raise too_large(file.path, 0, limit)
    return b"".join(pieces)


class BinaryFilesInputFormat(FileInputFormat[tuple[str, bytes]]):
    splittable = False
    reads_empty_files = True
    buffer_size = 8 * MB

    def __init__(self, decompress: bool, max_record_size: int | str) -> None:
        self._decompress = decompress
        self._limit = byte_size("max_record_size", max_record_size)

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[tuple[str, bytes]]:
        decoded = self.blocks(split) if self._decompress else None
        yield [(split.path, await _whole(split.file, self._limit, decoded))]


class WholeTextInputFormat(EncodedInputFormat[tuple[str, str]]):
    splittable = False
    reads_empty_files = True
    buffer_size = MB

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[tuple[str, str]]:
        decoded = self.blocks(split) if self.recodes or codec_of(split.path) else None
        offset, data = self.opening(split.path, await _whole(split.file, self.max_record_size, decoded))
        yield [(split.path, self.decode(split.path, offset, data))]


class FixedLengthInputFormat(FileInputFormat[bytes]):
    """A record belongs to the split in which it starts."""

    def __init__(self, record_length: int, max_record_size: int | str) -> None:
        self._length = self.min_split_size = whole_number("record_length", record_length)
        if self._length > byte_size("max_record_size", max_record_size):
            raise ValueError(
                f"record_length is {record_length:,}; if that is intended, raise max_record_size="
            )
        self.buffer_size = min(self.buffer_size, self._length * BATCH_RECORDS)

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[bytes]:
        length = self._length
        if split.is_whole_file:
            offset, blocks = 0, self.blocks(split)
        else:
            offset, end = split.start + -split.start % length, split.end + -split.end % length
            blocks = split.file.blocks(offset, end, size=self.buffer_size)
        pending = bytearray()
        async with aclosing(blocks):
            async for block in blocks:
                pending += block
                if whole := len(pending) - len(pending) % length:
                    data = bytes(memoryview(pending)[:whole])
                    del pending[:whole]
                    offset += whole
                    yield [data[start : start + length] for start in range(0, whole, length)]
        if pending:
            problem = f"the last record has {len(pending)} bytes, not {length}"
            raise malformed(
                split.path, offset, f"{problem}. The file is truncated, or record_length is wrong."
            )
