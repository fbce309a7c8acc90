"""Files on web servers, which may ignore Range and may not tell a size.

fsspec supplies the session and its options. Its reads hide the reply's status and headers, which
are the only evidence that a range was honoured and that the file is still the same.
"""

from collections.abc import AsyncIterable, Sequence
from typing import Any

from aiordd.core.errors import redact
from aiordd.core.lifetimes import finish
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import MB, Blocks, Entry, File
from aiordd.fs.remote_files import RemoteFileSystem

_PARTIAL, _PAST_THE_END = 206, 416
_ERRORS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class HttpFileSystem(RemoteFileSystem):
    """Reads single URLs through the client's session. It has no folders, and refuses to write."""

    def path_of(self, name: str) -> str:
        return redact(name)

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
        unpack = not url.partition("?")[0].lower().endswith(".gz")
        reply = await session.get(self._client.encode_url(url), **{"auto_decompress": unpack, **options})
        if reply.status >= 400 and reply.status != _PAST_THE_END:
            reply.close()
            raise _ERRORS.get(reply.status, OSError)(f"the server answered {reply.status} {reply.reason}")
        return reply

    async def _probe(self, url: str) -> File:
        # Not HEAD, which a signed URL refuses, and which cannot show that Range works.
        async with await self._get(url, "0-0") as reply:
            total = reply.headers.get("Content-Range", "").rpartition("/")[2]
            encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
            seekable = reply.status in (_PARTIAL, _PAST_THE_END) and total.isdigit() and not encoded
            size = (
                int(total) if seekable else 0 if encoded or reply.status != 200 else reply.content_length or 0
            )
            return File(redact(url), size, self, url, _version(reply), seekable)

    async def entry(self, name: str) -> Entry | None:
        try:
            with self._explained(name):
                await self._connected()
                return Entry(name, False, await self._on_client_loop(self._probe(name)))
        except FileNotFoundError:
            return None

    async def children(self, folder: str) -> list[Entry]:
        return []

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        return [entry.details for entry in entries]

    async def _read(self, file: File, start: int, end: int) -> bytes:
        async with await self._get(file.name, f"{start}-{end - 1}") as reply:
            if reply.status == 200 and (start, end) != (0, file.size):
                raise OSError("the server has stopped honouring Range requests")
            total = reply.headers.get("Content-Range", "").rpartition("/")[2]
            data: bytes = await reply.read()
            if _version(reply) != file.version or len(data) != end - start or int(total or end) < file.size:
                raise changed(file.path)
            return data

    async def read(self, file: File, start: int, end: int) -> bytes:
        with self._explained(file.name):
            await self._connected()
            return await self._on_client_loop(self._read(file, start, end))

    def stream(self, file: File, start: int, end: int | None, likely_end: int | None) -> Blocks:
        if file.seekable or file.content is not None:
            return super().stream(file, start, end, likely_end)
        return self._download(file, start, end)

    async def _download(self, file: File, start: int, end: int | None) -> Blocks:
        with self._explained(file.name):
            await self._connected()
            reply = await self._on_client_loop(self._get(file.name, None))
            try:
                if _version(reply) != file.version or (file.size and reply.content_length != file.size):
                    raise changed(file.path)
                position = 0
                while (end is None or position < end) and (
                    data := await self._on_client_loop(reply.content.read(MB))
                ):
                    yield data[max(start - position, 0) : None if end is None else end - position]
                    position += len(data)
            finally:
                await finish(self._on_client_loop(_close(reply)))

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        await self.make_folder(name)

    async def make_folder(self, name: str) -> None:
        raise OSError(f"{self.path_of(name)}: HTTP is for reading only; save to a folder or an object store")


def _version(reply: Any) -> object:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified")


async def _close(reply: Any) -> None:
    reply.close()
