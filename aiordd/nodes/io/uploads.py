"""A binary file object as a file source. Workers read a copy of it, which lasts as long as its RDD."""

import asyncio
import io
import os
import re
import stat
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any, Protocol

from aiordd.core.arguments import is_async
from aiordd.core.lifetimes import finish
from aiordd.fs.addresses import Address
from aiordd.fs.filesystems import MB, Entry, File, Location
from aiordd.fs.local_files import LocalFileSystem
from aiordd.shipping.resource import Resources, resource
from aiordd.storage.blocks import writing_scratch
from aiordd.storage.scratch import Scratch

_LONGEST_NAME = 200
# By the id of their file, which has one position however many sources read it.
_lent: "weakref.WeakValueDictionary[int, _Content]" = weakref.WeakValueDictionary()


class Readable(Protocol):
    """A binary file object, or an `UploadFile`."""

    def read(self, size: int = ..., /) -> Any: ...


def plain_name(name: str) -> str:
    """A file name that a stranger may have chosen, without its folders and control characters."""
    return "".join(filter(str.isprintable, re.split(r"[/\\]", name)[-1]))[-_LONGEST_NAME:].strip()


class Upload(Address):
    """It shows as the object's own name, which also says how it is compressed, and is never a path."""

    def __init__(self, source: Any, resources: Resources, scratch_dir: str | None, *, on_loop: bool) -> None:
        self.is_local, self.in_process = False, on_loop
        self._resources = resources
        file = getattr(source, "file", source)
        inner = file._file if isinstance(file, SpooledTemporaryFile) else file
        if (content := _Content(inner)).is_lent:
            content = _lent.setdefault(id(inner), content)
        if file is not source and hasattr(source, "filename"):
            name = source.filename
        else:  # A file that decompresses, as `gzip.open` gives, has the name of the compressed one.
            name = None if content.is_lent else getattr(source, "name", None)
        self._name = (plain_name(name) if isinstance(name, str) else "") or "upload"
        self._copy = resource(partial(_copied, content.read, scratch_dir))

    def __str__(self) -> str:
        return self._name

    def __getstate__(self) -> dict[str, str]:
        return {"_name": self._name}

    async def locate(self) -> Location:
        await self._resources.enter(self._copy)
        return Location(_Renamed(self._name), self._resources.values[self._copy.id])


class _Renamed(LocalFileSystem):
    def __init__(self, shown: str) -> None:
        self._shown = shown

    def path_of(self, name: str) -> str:
        return self._shown

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        return [file._replace(path=self._shown) for file in await super().describe(entries)]


class _Content:
    """Takes hold of a file's bytes at once where that costs nothing, since a request's end closes it."""

    def __init__(self, file: Any) -> None:
        if isinstance(file, io.TextIOBase) or is_async(file.read):
            raise TypeError(
                'a file source reads bytes from a file object, as open(path, "rb") gives, and not from '
                f"a {type(file).__name__}"
            )
        self._descriptor: int | None = None
        self._file, self._turn = file, threading.Lock()
        # Whether the owner must keep it open until the first action.
        self.is_lent = False
        if isinstance(file, io.BytesIO):
            self._file = io.BytesIO(file.getvalue())
        elif type(getattr(file, "raw", file)) is io.FileIO and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.flush()
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        else:
            self.is_lent = True

    def read(self, position: int) -> bytes:
        """The block there, which is empty at the end. It blocks, and may be called from several threads."""
        if self._descriptor is not None:
            return os.pread(self._descriptor, MB, position)
        if getattr(self._file, "seekable", bool)():
            with self._turn:
                self._file.seek(position)
                block: bytes | None = self._file.read(MB)
        elif position or self._turn.acquire(blocking=False):  # For good, since a stream has one reader.
            block = self._file.read(MB)
        else:
            raise OSError("another source or action has read from this stream, and it cannot start again")
        if block is None:
            raise BlockingIOError("this stream is non-blocking, so its end cannot be waited for")
        from http.client import HTTPResponse

        if not block and isinstance(self._file, HTTPResponse) and self._file.length:  # It would not raise.
            raise ConnectionError(f"this response was cut off {self._file.length:,} bytes before its end")
        return block


@asynccontextmanager
async def _copied(read: Callable[[int], bytes], scratch_dir: str | None) -> AsyncIterator[str]:
    made: list[Scratch] = []

    def append(block: bytes) -> int:
        with writing_scratch(made[0].parent), open(path, "ab") as file:
            return file.write(block)

    try:
        await finish(asyncio.to_thread(lambda: made.append(Scratch(scratch_dir))))
        path, position = os.path.join(made[0].folder, "upload"), 0
        # A cancelled job does not wait for a read, which may never return.
        while size := await finish(asyncio.to_thread(append, await asyncio.to_thread(read, position))):
            position += size
        yield path
    finally:
        for scratch in made:
            await finish(asyncio.to_thread(scratch.remove))
