"""Files on web servers, which may ignore Range and may not tell a size.

fsspec supplies the session and its options. Its reads hide the reply's status and headers, which
are the only evidence that a range was honoured and that the file is still the same.
"""

import re
import zlib
from collections.abc import AsyncIterable, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.lifetimes import finish
from aiordd.core.urls import without_secrets
from aiordd.fs.compression import codec_named
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import MB, Blocks, Entry, File
from aiordd.fs.remote.client_options import options_for
from aiordd.fs.remote.remote_files import RemoteFileSystem
from aiordd.fs.requests import Backoff, retried

_PARTIAL, _PAST_THE_END = 206, 416
# Not 202, which says that the file is still being made.
_WHOLE = (200, 203, 204)
_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class HttpFileSystem(RemoteFileSystem):
    """Reads single URLs through the client's session. It has no folders, and refuses to write."""

    def _open_client(self) -> tuple[Any, str]:
        import fsspec

        # Not `url_to_fs`, which would take a `::` in the URL for a chain.
        options = options_for(self._protocols, self._option_layers)
        return fsspec.filesystem(self._protocols[0], **options), self._url

    def path_of(self, name: str) -> str:
        return without_secrets(name)

    async def _get(self, url: str, byte_range: str | None) -> Any:
        import aiohttp

        # aiohttp's default limits the whole download, which a slow consumer would run into.
        options = {"timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=300), **self._client.kwargs}
        if "timeout" in self._client.client_kwargs and "timeout" not in self._client.kwargs:
            del options["timeout"]
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if byte_range is not None:
            options["headers"]["Range"] = f"bytes={byte_range}"
        session = await self._client.set_session()
        # A server may call a stored .gz file "Content-Encoding: gzip"; its extension already says so.
        unpack = not self.path_of(url).lower().endswith(codec_named("gzip").extensions)
        reply = await session.get(self._client.encode_url(url), **{"auto_decompress": unpack, **options})
        if not (reply.status in _WHOLE or (byte_range and reply.status in (_PARTIAL, _PAST_THE_END))):
            reply.close()
            error = _ERRORS.get(reply.status, OSError)(f"the server answered {reply.status} {reply.reason}")
            vars(error)["response"] = reply  # For `Backoff`.
            raise error
        return reply

    async def _probe(self, url: str) -> File:
        # Not HEAD, which a signed URL refuses, and which cannot show that Range works.
        async with await self._get(url, "0-0") as reply:
            _, total = _range_of(reply)
            encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
            seekable = total is not None and not encoded
            size = 0 if encoded else reply.content_length if reply.status in _WHOLE else total
            return File(self.path_of(url), size or 0, self, url, _version(reply), seekable)

    async def entry(self, name: str) -> Entry | None:
        try:
            with self._explained(name):
                await self._connected()
                return Entry(name, False, await self._on_client_loop(retried(lambda: self._probe(name))))
        except FileNotFoundError:
            return None

    async def children(self, folder: str) -> list[Entry]:
        return []

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        return [entry.details for entry in entries]

    async def read(self, file: File, start: int, end: int) -> bytes:
        with self._explained(file.name):
            await self._connected()
            return await self._on_client_loop(self._read(file, start, end))

    async def _read(self, file: File, start: int, end: int) -> bytes:
        """A reply may hold less than was asked for, or be cut. The next request asks for the rest."""
        blocks, backoff = [], Backoff()
        while (asked := start) < end:
            try:
                async with await self._get(file.name, f"{start}-{end - 1}") as reply:
                    first, total = _range_of(reply)
                    is_shorter = reply.status == _PAST_THE_END or (total is not None and total < file.size)
                    if is_shorter or _version(reply) != file.version:
                        raise changed(file.path)
                    while first == asked and start < end and (block := await reply.content.read(end - start)):
                        blocks.append(block)
                        start, backoff = start + len(block), Backoff()
                if start == asked:  # A cache that lacks the file may answer so, until it has fetched it.
                    raise ConnectionError("the server has stopped honouring Range requests")
            except Exception as error:
                await backoff.wait_or_raise(error)
        return b"".join(blocks)

    def stream(self, file: File, start: int, end: int | None, likely_end: int | None) -> Blocks:
        if file.seekable or file.content is not None:
            return super().stream(file, start, end, likely_end)
        return self._download(file, start, end)

    async def _download(self, file: File, start: int, end: int | None) -> Blocks:
        """After a cut it starts again, and passes over the bytes that it had if they are the same."""
        had, checksum, backoff = 0, 0, Backoff()
        with self._explained(file.name):
            await self._connected()
            while True:
                position = again = 0
                try:
                    async with aclosing(self._body(file)) as blocks:
                        async for block in blocks:
                            repeated, block = block[: had - position], block[had - position :]
                            position, again = position + len(repeated), zlib.crc32(repeated, again)
                            if not block:
                                continue
                            if again != checksum:
                                raise changed(file.path)
                            yield block[max(start - had, 0) : None if end is None else end - had]
                            position = had = had + len(block)
                            again = checksum = zlib.crc32(block, checksum)
                            backoff = Backoff()
                            if end is not None and had >= end:
                                return
                    if (position, again) != (had, checksum):
                        raise changed(file.path)
                    return
                except Exception as error:
                    await backoff.wait_or_raise(error)

    async def _body(self, file: File) -> Blocks:
        reply = await self._on_client_loop(self._get(file.name, None))
        try:
            if _version(reply) != file.version or (file.size and reply.content_length != file.size):
                raise changed(file.path)
            while block := await self._on_client_loop(reply.content.read(MB)):
                yield block
        finally:
            await finish(self._on_client_loop(_close(reply)))

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        await self.make_folder(name)

    async def make_folder(self, name: str) -> None:
        raise OSError(f"{self.path_of(name)}: HTTP is for reading only; save to a folder or an object store")


def _range_of(reply: Any) -> tuple[int, int | None]:
    """Where the reply's body starts in the file, and the file's size if Content-Range gives it."""
    given = reply.headers.get("Content-Range", "") if reply.status in (_PARTIAL, _PAST_THE_END) else ""
    first, total = re.search(r"(\d+)-", given), given.rpartition("/")[2]
    return int(first[1]) if first else 0, int(total) if total.isdigit() else None


def _version(reply: Any) -> object:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified")


async def _close(reply: Any) -> None:
    reply.close()
