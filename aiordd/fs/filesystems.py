"""Files, and what the engine asks of a file system.

A read is a request for one range, checked against the listing. No handle stays open between
reads, so a reader that fails or is cancelled has nothing to leak.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeAlias

from aiordd.core.lifetimes import stop
from aiordd.fs.requests import for_each

Blocks: TypeAlias = AsyncGenerator[bytes, None]

KB, MB = 1 << 10, 1 << 20
# Small enough that the records of one block take a few milliseconds downstream.
BUFFER_SIZE = 64 * KB
# Hadoop's block size for file systems that have none of their own.
BLOCK_SIZE = 32 * MB


class File(NamedTuple):
    """A file as it was when listed. `path` is its absolute path or URL, without credentials.

    A file that is not `seekable` can only be streamed from its start, and its `size` is 0 if unknown.
    """

    path: str
    size: int
    system: FileSystem
    name: str
    version: Any = None
    seekable: bool = True
    block_size: int = BLOCK_SIZE
    # The whole file, where it was fetched ahead.
    content: bytes | None = None

    def __repr__(self) -> str:
        return f"File({self.path!r}, size={self.size})"  # `name` may hold credentials.

    def reached(self, position: int) -> None:
        """For progress, from a reader that fetches much at once and decodes it bit by bit."""

    def holding(self, content: bytes) -> File:
        return File(*self[:-1], content)

    async def read(self, start: int = 0, end: int | None = None) -> bytes:
        """The stored bytes from `start` up to `end`, which stops at the listed size."""
        if self.content is not None:
            return self.content[start:end]
        if not self.seekable:
            return b"".join([block async for block in self.blocks(start, end)])
        end = self.size if end is None else min(end, self.size)
        return await self.system.read(self, start, end) if start < end else b""

    async def blocks(
        self,
        start: int = 0,
        end: int | None = None,
        *,
        likely_end: int | None = None,
        size: int = BUFFER_SIZE,
    ) -> Blocks:
        """As `read`, in blocks of at most `size` bytes. Reading ahead stops at `likely_end`."""
        source = self.system.stream(self, start, end, likely_end)
        async with aclosing(source):
            async for data in source:
                for offset in range(0, len(data), size):
                    yield data[offset : offset + size]


class Entry(NamedTuple):
    """A name in a folder. `details` is whatever the file system learnt about it for free."""

    name: str
    is_folder: bool
    details: Any = None
    is_link: bool = False

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]


class HostedRange(NamedTuple):
    start: int
    end: int
    hosts: Sequence[str]


class FileSystem(ABC):
    """Travels to workers inside splits. Names are the file system's own, with `/` between folders."""

    knows_hosts = False
    # Whether `children` learns each file's version, so that `describe` has nothing to ask.
    lists_versions = True
    # The largest request, and how many are made before their data is needed.
    request_size = 8 * MB
    read_ahead = 2

    @abstractmethod
    def path_of(self, name: str) -> str:
        """The path or URL to show for `name`."""

    @abstractmethod
    async def entry(self, name: str) -> Entry | None:
        """None if nothing has that name."""

    @abstractmethod
    async def children(self, folder: str) -> list[Entry]:
        """In order of name; none if there is no such folder."""

    @abstractmethod
    async def describe(self, entries: Sequence[Entry]) -> list[File]: ...

    @abstractmethod
    async def read(self, file: File, start: int, end: int) -> bytes:
        """Exactly that range of the file as it was listed, or an error."""

    @abstractmethod
    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None: ...

    @abstractmethod
    async def create(self, name: str, content: bytes) -> None:
        """Writes a small file, or raises FileExistsError."""

    @abstractmethod
    async def make_folder(self, name: str) -> None: ...

    @abstractmethod
    async def move(self, source: str, target: str) -> None: ...

    @abstractmethod
    async def remove(self, name: str) -> None:
        """Removes a file or a whole folder, if it exists."""

    @abstractmethod
    async def remove_if_empty(self, folder: str) -> None: ...

    async def content_of(self, name: str) -> bytes | None:
        """Of a small file, or None if there is none."""
        with suppress(FileNotFoundError):
            if (entry := await self.entry(name)) is not None:
                (file,) = await self.describe([entry])
                return await file.read()
        return None

    async def hosted_ranges(self, file: File) -> Sequence[HostedRange]:
        return ()

    async def entries(self, names: Sequence[str]) -> list[Entry | None]:
        return await for_each(self.entry, names)

    async def children_of(self, folders: Sequence[str]) -> list[list[Entry]]:
        return await for_each(self.children, folders)

    async def move_all(self, moves: Sequence[tuple[str, str]]) -> None:
        """Makes the folders that the targets need."""
        await for_each(self.make_folder, list({target.rpartition("/")[0] for _, target in moves}))
        await for_each(lambda move: self.move(*move), moves)

    async def prune(self, folders: Iterable[str]) -> None:
        """Removes those of `folders` that are empty, or hold only others that go."""
        for folder in sorted(folders, key=len, reverse=True):
            await self.remove_if_empty(folder)

    async def read_whole(self, files: Sequence[File]) -> list[bytes]:
        return await for_each(File.read, files)

    async def stream(self, file: File, start: int, end: int | None, likely_end: int | None) -> Blocks:
        if file.content is not None:
            yield file.content[start:end]
            return
        end = file.size if end is None else min(end, file.size)
        # A reader nearly always needs a little more, to finish its last record.
        likely_end = end if likely_end is None else min(end, likely_end + BUFFER_SIZE)
        size = 256 * KB
        requests: deque[asyncio.Task[bytes]] = deque()
        try:
            while requests or start < end:
                while start < (likely_end if requests else end) and len(requests) <= self.read_ahead:
                    until = min(start + size, likely_end if start < likely_end else end)
                    requests.append(asyncio.create_task(self.read(file, start, until)))
                    start, size = until, min(4 * size, self.request_size)
                yield await requests[0]
                requests.popleft()
        finally:
            await stop(*requests)


class Location(NamedTuple):
    """A path that the user gave, which may not exist, or may be a pattern."""

    system: FileSystem
    name: str

    @property
    def path(self) -> str:
        return self.system.path_of(self.name)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names] if folder else names)
