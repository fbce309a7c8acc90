"""The local disk. It does without fsspec, whose import takes longer than a small job."""

import asyncio
import errno
import os
import stat
import zlib
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import BinaryIO, TypeVar

from aiordd.core.lifetimes import finish
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import KB, MB, Entry, File, FileSystem

T = TypeVar("T")
U = TypeVar("U")

# A file up to this size is known by a checksum of all of it, which costs less than its status.
_TINY = 8 * KB
# Opening a pipe would otherwise wait for a writer.
_READING = os.O_RDONLY | os.O_NONBLOCK
_FILES_PER_CALL = 1024


class LocalFileSystem(FileSystem):
    """Every call runs in a thread. It has no state, so one instance serves all paths."""

    lists_versions = False
    request_size = 4 * MB
    read_ahead = 0  # The kernel does it.

    def path_of(self, name: str) -> str:
        return name

    async def entry(self, name: str) -> Entry | None:
        return await asyncio.to_thread(_entry, name)

    async def entries(self, names: Sequence[str]) -> list[Entry | None]:
        return await _in_batches(_entry, names)

    async def children(self, folder: str) -> list[Entry]:
        return await asyncio.to_thread(_children, folder)

    async def children_of(self, folders: Sequence[str]) -> list[list[Entry]]:
        return await _in_batches(_children, folders)

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        return await _in_batches(self._describe, entries)

    def _describe(self, entry: Entry) -> File:
        descriptor = os.open(entry.name, _READING)
        try:
            size, version = _size_and_version(descriptor, entry.name)
        finally:
            os.close(descriptor)
        return File(entry.name, size, self, entry.name, version)

    async def read(self, file: File, start: int, end: int) -> bytes:
        return await asyncio.to_thread(_read, file, start, end)

    async def read_whole(self, files: Sequence[File]) -> list[bytes]:
        return await asyncio.to_thread(lambda: [_read(file, 0, file.size) for file in files])

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        handle: BinaryIO | None = None

        def write(block: bytes, is_last: bool) -> None:
            nonlocal handle
            try:
                handle = handle or open(name, "wb")  # noqa: SIM115
            except FileNotFoundError:
                raise _not_here(os.path.dirname(name)) from None
            handle.write(block)
            if is_last:
                handle.flush()
                os.fsync(
                    handle.fileno()
                )  # The commit deletes the old output, so the new must be on the disk.
                handle.close()

        try:
            # One block behind, so that a small file takes one call of a thread.
            held = b""
            async for block in blocks:
                if held:
                    await finish(asyncio.to_thread(write, held, False))
                held = block
            await finish(asyncio.to_thread(write, held, True))
        finally:
            if handle and not handle.closed:
                await finish(asyncio.to_thread(handle.close))

    async def create(self, name: str, content: bytes) -> None:
        await asyncio.to_thread(_create, name, content)

    async def make_folder(self, name: str) -> None:
        await asyncio.to_thread(os.makedirs, name, exist_ok=True)

    async def move(self, source: str, target: str) -> None:
        await asyncio.to_thread(os.replace, source, target)

    async def move_all(self, moves: Sequence[tuple[str, str]]) -> None:
        made = set()

        def move(names: tuple[str, str]) -> None:
            if (folder := os.path.dirname(names[1])) not in made:
                os.makedirs(folder, exist_ok=True)
                made.add(folder)
            os.replace(*names)

        await _in_batches(move, moves)

    async def remove(self, name: str) -> None:
        await asyncio.to_thread(_remove, name)

    async def remove_if_empty(self, folder: str) -> None:
        await self.prune([folder])

    async def prune(self, folders: Iterable[str]) -> None:
        await _in_batches(_remove_if_empty, sorted(folders, key=len, reverse=True))


async def _in_batches(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Handing a call to a thread costs more than the call."""
    results: list[U] = []
    for start in range(0, len(items), _FILES_PER_CALL):
        results += await asyncio.to_thread(list, map(function, items[start : start + _FILES_PER_CALL]))
    return results


def _entry(name: str) -> Entry | None:
    try:
        return Entry(name, stat.S_ISDIR(os.stat(name).st_mode))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):  # A pattern may be long.
            return None
        raise


def _children(folder: str) -> list[Entry]:
    try:
        with os.scandir(folder) as found:
            items = [item for item in found if not (item.is_symlink() and _leads_back(item, folder))]
        items.sort(key=attrgetter("name"))
        return [Entry(item.path, item.is_dir(), None, item.is_symlink()) for item in items]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _leads_back(item: os.DirEntry[str], folder: str) -> bool:
    """Whether `item` links to a folder on the way to it, whose files would be read again and again."""
    if not item.is_dir():
        return False
    while not os.path.samefile(item, folder):
        if folder == (folder := os.path.dirname(folder)):
            return False
    return True


def _size_and_version(descriptor: int, name: str) -> tuple[int, object]:
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
    except OSError:
        size = 0
    if 0 < size <= _TINY:
        return size, zlib.crc32(os.pread(descriptor, size, 0))
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{name} is a pipe or a device; copy its data to a file first")
    if not status.st_size and os.pread(descriptor, 1, 0) and not os.fstat(descriptor).st_size:
        raise OSError(f"{name} has data but no size, as files under /proc do; copy its data to a file first")
    return status.st_size, (status.st_ino, status.st_mtime_ns, _checksum_of_ends(descriptor, status.st_size))


def _checksum_of_ends(descriptor: int, size: int) -> int:
    """Tells a file that was appended to from one that was rewritten, longer, in place."""
    length = min(size, KB)
    return zlib.crc32(os.pread(descriptor, length, 0) + os.pread(descriptor, length, size - length))


def _is_as_listed(descriptor: int, file: File) -> bool:
    status = os.fstat(descriptor)
    inode, modified, checksum = file.version
    return bool(
        status.st_ino == inode
        and (status.st_size > file.size or (status.st_size, status.st_mtime_ns) == (file.size, modified))
        and _checksum_of_ends(descriptor, file.size) == checksum
    )


def _read(file: File, start: int, end: int) -> bytes:
    try:
        descriptor = os.open(file.name, _READING)
    except FileNotFoundError:
        raise _not_here(file.name) from None
    try:
        if type(file.version) is int:
            whole = _read_range(descriptor, 0, file.size)
            data, intact = whole[start:end], zlib.crc32(whole) == file.version
        else:
            data, intact = _read_range(descriptor, start, end), _is_as_listed(descriptor, file)
    finally:
        os.close(descriptor)
    if not intact or len(data) != end - start:
        raise changed(file.path)
    return data


def _read_range(descriptor: int, start: int, end: int) -> bytes:
    data, length = b"", end - start
    while len(data) < length and (more := os.pread(descriptor, length - len(data), start + len(data))):
        data += more
    return data


def _not_here(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{name} is not there for the task that needs it. Either it has been removed, or the task is "
        "on another machine: on a cluster, every node must see the path."
    )


def _create(name: str, content: bytes) -> None:
    with open(name, "xb") as handle:
        handle.write(content)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _remove(name: str) -> None:
    import shutil

    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name).st_mode):
            shutil.rmtree(name)
        else:
            os.remove(name)
