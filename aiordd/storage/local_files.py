"""The local disk. It does without fsspec, whose import takes longer than a small job."""

import asyncio
import os
import stat
import zlib
from collections.abc import AsyncIterable, Sequence
from contextlib import AsyncExitStack, suppress

from aiordd.core.lifetimes import finish
from aiordd.storage.file_errors import changed
from aiordd.storage.filesystems import KB, MB, Entry, File, FileSystem

_SAMPLE, _ONE_READ = 2 * KB, 16 * KB
# Opening a pipe would otherwise wait for a writer.
_READING = os.O_RDONLY | os.O_NONBLOCK
_FILES_PER_CALL = 256


class LocalFileSystem(FileSystem):
    lists_versions = False
    request_size = 4 * MB
    read_ahead = 0  # The kernel does it.

    def path_of(self, name: str) -> str:
        return name

    async def entry(self, name: str) -> Entry | None:
        try:
            return Entry(name, stat.S_ISDIR((await asyncio.to_thread(os.stat, name)).st_mode))
        except (FileNotFoundError, NotADirectoryError):
            return None

    async def children(self, folder: str) -> list[Entry]:
        return await asyncio.to_thread(_children, folder)

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        files: list[File] = []
        for start in range(0, len(entries), _FILES_PER_CALL):
            files += await asyncio.to_thread(
                list, map(self._describe, entries[start : start + _FILES_PER_CALL])
            )
        return files

    def _describe(self, entry: Entry) -> File:
        descriptor = os.open(entry.name, _READING)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(f"{entry.name} is a pipe or a device; copy its data to a file first")
            version = (status.st_ino, status.st_mtime_ns, _checksum_of_ends(descriptor, status.st_size))
        finally:
            os.close(descriptor)
        return File(entry.name, status.st_size, self, entry.name, version)

    async def read(self, file: File, start: int, end: int) -> bytes:
        return await asyncio.to_thread(_read, file, start, end)

    async def read_whole(self, files: Sequence[File]) -> list[bytes]:
        return await asyncio.to_thread(lambda: [_read(file, 0, file.size) for file in files])

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        import aiofiles

        stack = AsyncExitStack()
        try:
            try:
                handle = await finish(stack.enter_async_context(aiofiles.open(name, "wb")))
            except FileNotFoundError:
                raise _not_here(os.path.dirname(name)) from None
            async for block in blocks:
                await handle.write(block)
            await handle.flush()
            # The commit deletes the old output, so the new must be on the disk by then.
            await asyncio.to_thread(os.fsync, handle.fileno())
        finally:
            await finish(stack.aclose())

    async def create(self, name: str, content: bytes) -> None:
        await asyncio.to_thread(_create, name, content)

    async def make_folder(self, name: str) -> None:
        await asyncio.to_thread(os.makedirs, name, exist_ok=True)

    async def move(self, source: str, target: str) -> None:
        await asyncio.to_thread(os.replace, source, target)

    async def remove(self, name: str) -> None:
        await asyncio.to_thread(_remove, name)

    async def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            await asyncio.to_thread(os.rmdir, folder)


def _children(folder: str) -> list[Entry]:
    try:
        with os.scandir(folder) as found:
            return sorted(Entry(item.path, item.is_dir()) for item in found if not _leads_back(item, folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _leads_back(item: os.DirEntry[str], folder: str) -> bool:
    """Whether `item` links to a folder on the way to it, whose files would be read again and again."""
    if not (item.is_symlink() and item.is_dir()):
        return False
    while not os.path.samefile(item, folder):
        if folder == (folder := os.path.dirname(folder)):
            return False
    return True


def _checksum_of_ends(descriptor: int, size: int) -> int:
    """Tells a file that was appended to from one that was rewritten, longer, in place."""
    if size <= _ONE_READ:
        return _checksum(os.pread(descriptor, size, 0))
    half = _SAMPLE // 2
    return _checksum(os.pread(descriptor, half, 0) + os.pread(descriptor, half, size - half))


def _checksum(content: bytes) -> int:
    """As `_checksum_of_ends`, for a file that has been read."""
    half = _SAMPLE // 2
    return zlib.crc32(content if len(content) <= _SAMPLE else content[:half] + content[-half:])


def _read(file: File, start: int, end: int) -> bytes:
    try:
        descriptor = os.open(file.name, _READING)
    except FileNotFoundError:
        raise _not_here(file.name) from None
    try:
        data, length = b"", end - start
        while len(data) < length and (more := os.pread(descriptor, length - len(data), start + len(data))):
            data += more
        status = os.fstat(descriptor)
        inode, modified, checksum = file.version
        found = _checksum(data) if length == file.size else _checksum_of_ends(descriptor, file.size)
        if (
            status.st_ino != inode
            or status.st_size < file.size
            or (status.st_size == file.size and status.st_mtime_ns != modified)
            or len(data) != length
            or found != checksum
        ):
            raise changed(file.path)
    finally:
        os.close(descriptor)
    return data


def _not_here(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{name} is not there for the task that needs it. Either it has been removed, or the task is "
        "on another machine: on a cluster, every node must see the path."
    )


def _create(name: str, content: bytes) -> None:
    with open(name, "xb") as handle:
        handle.write(content)


def _remove(name: str) -> None:
    import shutil

    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name).st_mode):
            shutil.rmtree(name)
        else:
            os.remove(name)
