"""HDFS, through its web interface."""

import asyncio
from collections.abc import AsyncIterable, Callable, Sequence
from typing import TypeVar

from aiordd.core.lifetimes import finish
from aiordd.fs.filesystems import File, HostedRange
from aiordd.fs.remote.remote_files import RemoteFileSystem
from aiordd.fs.requests import retried

T = TypeVar("T")


class WebHdfsFileSystem(RemoteFileSystem):
    """fsspec's files would take a data node's error page for data, and cannot go on after an error."""

    knows_hosts = True
    _removes_folder = "rm_file"

    async def _ask(self, name: str, request: Callable[[], T]) -> T:
        with self._explained(name):
            await self._connected()
            return await retried(lambda: finish(asyncio.to_thread(request)))

    def _transfer(self, method: str, operation: str, name: str, data: bytes = b"", **options: int) -> bytes:
        """The name node redirects to a data node."""
        reply = self._client._call(operation, method, name, redirect=False, **options)
        if "Location" in reply.headers:
            url = self._client._apply_proxy(reply.headers["Location"])
            headers = {"Content-Type": "application/octet-stream"}
            reply = self._client.session.request(method, url, data=data, headers=headers)
            reply.raise_for_status()
        return bytes(reply.content)

    async def _fetch(self, name: str, start: int, end: int) -> bytes:
        return await self._ask(
            name, lambda: self._transfer("GET", "OPEN", name, offset=start, length=end - start)
        )

    async def hosted_ranges(self, file: File) -> Sequence[HostedRange]:
        try:
            reply = await self._ask(
                file.name, lambda: self._client._call("GETFILEBLOCKLOCATIONS", path=file.name)
            )
        except ValueError:  # Older name nodes lack the operation, and locality is only a preference.
            return ()
        return [
            HostedRange(block["offset"], block["offset"] + block["length"], block["hosts"])
            for block in reply.json()["BlockLocations"]["BlockLocation"]
        ]

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        size, pending = 0, bytearray()

        def append() -> None:
            # An earlier try may have added some of it, or all.
            if rest := pending[self._client.size(name) - size :]:
                self._transfer("POST", "APPEND", name, bytes(rest))

        await finish(self._put_new(name, b""))
        async for block in blocks:
            pending += block
            if len(pending) >= 2 * self.request_size:
                await self._ask(name, append)
                size += len(pending)
                pending.clear()
        await self._ask(name, append)
        if (stored := (await self._call("info", name))["size"]) != size + len(pending):
            raise OSError(
                f"{self.path_of(name)} has {stored:,} bytes, not the {size + len(pending):,} written"
            )

    async def _put_new(self, name: str, content: bytes) -> None:
        # Its mode "create" only looks again, and on a retry would find the empty file of the first try.
        await self._call("pipe_file", name, content)
