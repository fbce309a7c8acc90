"""Amazon S3, and stores that speak its protocol.

s3fs supplies the client, and writes. Listings and reads are S3's own requests, since s3fs hides some
keys, and cannot make a read conditional. botocore retries each request.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from aiordd.core.errors import log
from aiordd.core.pacing import Pacer
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import MB, Entry, File
from aiordd.fs.remote.remote_files import RemoteFileSystem
from aiordd.fs.requests import Backoff, for_each

T = TypeVar("T")

_PRECONDITION_FAILED, _PAST_THE_END, _NOT_IMPLEMENTED = 412, 416, 501
# The largest object, of 5 TiB, is then copied in fewer than the 10,000 parts that S3 allows.
_COPIED_PART = 640 * MB


class S3FileSystem(RemoteFileSystem):
    async def resolve(self) -> str:
        if "@" in self._url.split("/")[2]:
            raise ValueError(
                f"{self._shown_url}: an S3 URL takes no credentials. Leave them to the environment, or pass "
                'storage_options={"key": ..., "secret": ...}.'
            )
        return await super().resolve()

    def path_of(self, name: str) -> str:
        return super().path_of(name.partition("?versionId=")[0])

    async def _attempt(self, request: Callable[[], Awaitable[T]]) -> T:
        return await request()

    async def _request(self, operation: str, **arguments: Any) -> Any:
        return await self._client._call_s3(operation, **self._client.req_kw, **arguments)

    def _object(self, name: str) -> dict[str, str]:
        bucket, key, version = self._client.split_path(name)
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}

    async def _list(self, folder: str) -> list[dict[str, Any]]:
        if not folder:
            return await super()._list(folder)  # The buckets.
        with self._explained(folder):
            await self._connected()
            bucket, key, _ = self._client.split_path(folder.rstrip("/"))
            return await self._on_client_loop(self._keys(folder.rstrip("/"), bucket, key and f"{key}/"))

    async def _keys(self, folder: str, bucket: str, prefix: str) -> list[dict[str, Any]]:
        found, pacer, page = [], Pacer(), dict[str, str]()
        while True:
            reply = await self._request(
                "list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **page
            )
            for item in reply.get("CommonPrefixes", ()):
                if base := item["Prefix"][len(prefix) : -1]:
                    found.append({"name": f"{folder}/{base}", "type": "directory", "size": 0})
                else:  # As on a disk, `dir//b.txt` is in `dir`.
                    found += await self._keys(f"{folder}/", bucket, item["Prefix"])
            for item in reply.get("Contents", ()):
                if base := item["Key"][len(prefix) :]:
                    found.append({**item, "name": f"{folder}/{base}", "type": "file", "size": item["Size"]})
                elif item["Size"]:
                    log.warning("%s/ marks a folder, so its own bytes are not read", self.path_of(folder))
                await pacer.pause()
            if not reply.get("IsTruncated"):
                return found
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    async def read(self, file: File, start: int, end: int) -> bytes:
        if not file.version or file.version[0] != "ETag":
            return await super().read(file, start, end)
        with self._explained(file.name):
            await self._connected()
            return await self._on_client_loop(self._read(file, start, end))

    async def _read(self, file: File, start: int, end: int) -> bytes:
        wanted = {**self._object(file.name), "Range": f"bytes={start}-{end - 1}"}
        backoff, (_, tag) = Backoff(), file.version
        while True:
            try:
                reply = await self._request("get_object", IfMatch=f'"{tag}"', **wanted)
            except OSError as error:
                if _status_of(error) in (_PRECONDITION_FAILED, _PAST_THE_END):
                    raise changed(file.path) from None
                raise
            try:
                data: bytes = await reply["Body"].read()
            except Exception as error:  # botocore's part ends with the headers.
                await backoff.wait_or_raise(error)
                continue
            finally:
                reply["Body"].close()
            # Not every store honours the condition.
            if reply.get("ETag", tag).strip('"') != tag or len(data) != end - start:
                raise changed(file.path)
            return data

    async def _put_new(self, name: str, content: bytes) -> None:
        with self._explained(name):
            try:
                await self._on_client_loop(self._client._pipe_file(name, content, mode="create"))
            except OSError as error:
                if _status_of(error) != _NOT_IMPLEMENTED:
                    raise
                await self._on_client_loop(self._client._pipe_file(name, content))

    async def prune(self, folders: Iterable[str]) -> None:
        """Other programs mark a folder with an empty object, which would keep it there with no file in it."""
        await for_each(self._unmark, [folder + end for folder in folders for end in ("", "/")])

    async def _unmark(self, name: str) -> None:
        bucket, _, key = name.partition("/")
        with self._explained(name):
            await self._connected()
            first = self._request("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
            for item in (await self._on_client_loop(first)).get("Contents", ()):
                if item["Key"] == key and not item["Size"]:
                    await self._on_client_loop(self._request("delete_object", Bucket=bucket, Key=key))

    # Completing a multipart upload ends it. So if the reply is lost, the retry finds no such upload.

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        size = None

        async def counted() -> AsyncIterable[bytes]:
            nonlocal size
            total = 0
            async for block in blocks:
                total += len(block)
                yield block
            size = total

        try:
            await super().write(name, counted())
        except FileNotFoundError:
            if size is None or _size_of(await self.entry(name)) != size:
                raise

    async def _copy(self, source: str, target: str) -> None:
        try:
            await self._call("cp_file", source, target, block=_COPIED_PART)
        except FileNotFoundError:
            sizes = set(map(_size_of, await self.entries([source, target])))
            if None in sizes or len(sizes) > 1:
                raise


def _size_of(entry: Entry | None) -> int | None:
    return entry and entry.details["size"]


def _status_of(error: OSError) -> int | None:
    with suppress(AttributeError, KeyError, TypeError):
        return int(error.__cause__.response["ResponseMetadata"]["HTTPStatusCode"])  # type: ignore[union-attr]
    return None
