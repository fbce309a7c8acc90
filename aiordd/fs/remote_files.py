"""Every file system that fsspec knows.

Async ones run on fsspec's own I/O loop, so their connections outlive a task and belong to no
context's loop; waiting for them holds no thread, and can be cancelled. The others run in threads.
"""

import asyncio
import threading
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from aiordd.core.errors import AiorddError, redact
from aiordd.core.lifetimes import finish
from aiordd.core.pacing import Pacer
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import BLOCK_SIZE, Entry, File, FileSystem, HostedRange
from aiordd.fs.requests import for_each

T = TypeVar("T")

# What changes when a file is replaced, best first. HDFS keeps `fileId` through an append.
_VERSION_KEYS = ("ETag", "etag", "generation", "fileId", "modificationTime", "mtime", "created")
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
# fsspec reads all the members of a tar archive through one file position.
_TAR_LOCK = threading.Lock()


def _alone(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with _TAR_LOCK:
        return function(*args, **kwargs)


def protocols_of(url: str) -> list[str]:
    """More than one in a chain such as `zip://*.csv::s3://bucket/all.zip`."""
    if url.startswith(("http://", "https://")):
        return [url.partition("://")[0]]
    return [link.partition("://")[0] for link in url.split("::") if "://" in link or link.isalpha()]


class RemoteFileSystem(FileSystem):
    """One URL's file system. Its client is not pickled: each process connects on first use."""

    def __init__(self, url: str, option_layers: Sequence[Mapping[str, Any]]) -> None:
        self._url = url
        self._option_layers = option_layers
        self._protocols = protocols_of(url)
        self._is_hdfs = self.knows_hosts = self._protocols[0].lower() == "webhdfs"
        self._client: Any = None
        self._prefix = self._suffix = ""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    async def resolve(self) -> str:
        """Connects, and returns the file system's own name for the URL."""
        with self._explained(None):
            self._client, name = await asyncio.to_thread(self._connect)
        link, chained, rest = self._url.partition("::")
        scheme, _, tail = link.partition("://")
        host = tail.partition("/")[0]
        # A host is not part of the name, though a bucket is.
        has_host = name.startswith("/") and not name.startswith(f"/{host}")
        self._prefix = f"{scheme}://{host}/" if has_host else f"{scheme}://"
        self._suffix = chained + rest
        return str(name)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        known = fsspec.available_protocols()
        options: dict[str, Any] = {"use_listings_cache": False}
        for layer in self._option_layers:
            for key, value in layer.items():
                if not (key in known and isinstance(value, Mapping)):
                    options[key] = value
                elif key in self._protocols[1:]:
                    options[key] = {**options.get(key, {}), **value}
            options.update(layer.get(self._protocols[0], {}))
        try:
            client, name = fsspec.core.url_to_fs(self._url, **options)
        except ImportError as error:
            if extra := _EXTRAS.get(self._protocols[-1]):
                raise ImportError(f"this URL needs: pip install 'aiordd[{extra}]'") from error
            raise
        return client, name

    async def _connected(self) -> Any:
        if self._client is None:
            self._client, _ = await asyncio.to_thread(self._connect)
        return self._client

    @contextmanager
    def _explained(self, name: str | None) -> Iterator[None]:
        """Names the path in a client's error, and keeps out the credentials that its URLs may hold."""
        try:
            yield
        except AiorddError:
            raise
        except Exception as error:
            kinds = (FileNotFoundError, FileExistsError, PermissionError, ImportError, ValueError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            path = redact(self._url) if name is None else self.path_of(name)
            raise kind(redact(f"{path}: {type(error).__name__}: {error}")) from None

    async def _on_client_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._client.loop))

    async def _call(self, method: str, name: str, *args: Any, **kwargs: Any) -> Any:
        with self._explained(name):
            client = await self._connected()
            if client.async_impl:
                return await self._on_client_loop(getattr(client, f"_{method}")(name, *args, **kwargs))
            if "tar" in self._protocols:
                return await asyncio.to_thread(_alone, getattr(client, method), name, *args, **kwargs)
            return await asyncio.to_thread(getattr(client, method), name, *args, **kwargs)

    async def _in_thread(self, name: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with self._explained(name):
            return await finish(asyncio.to_thread(function, *args, **kwargs))

    def path_of(self, name: str) -> str:
        return redact(self._prefix + name.lstrip("/") + self._suffix)

    async def entry(self, name: str) -> Entry | None:
        try:
            details = await self._call("info", name)
        except FileNotFoundError:
            return None
        return Entry(name, details["type"] == "directory", details)

    async def children(self, folder: str) -> list[Entry]:
        try:
            found = await self._call("ls", folder, detail=True)
        except FileNotFoundError:
            return []
        entries, pacer = [], Pacer()
        for details in found:
            # Object stores list a folder's placeholder among its children.
            if (name := details["name"].rstrip("/")) != folder.rstrip("/"):
                entries.append(Entry(name, details["type"] == "directory", details))
            await pacer.pause()
        return sorted(entries, key=lambda entry: entry.name)

    async def describe(self, entries: Sequence[Entry]) -> list[File]:
        files, pacer = [], Pacer()
        for name, _, details, _ in entries:
            version = next(
                ((key, _comparable(details[key])) for key in _VERSION_KEYS if details.get(key)), None
            )
            block_size = details.get("blockSize") or BLOCK_SIZE
            files.append(File(self.path_of(name), details["size"], self, name, version, True, block_size))
            await pacer.pause()
        return files

    async def read(self, file: File, start: int, end: int) -> bytes:
        try:
            data: bytes = await self._call("cat_file", file.name, start=start, end=end)
        except OSError:
            await self._check_unchanged(file)  # A range past a new, earlier end is refused.
            raise
        await self._check_unchanged(file)
        if len(data) != end - start:
            raise changed(file.path)
        return data

    async def _check_unchanged(self, file: File) -> None:
        details = await self._call("info", file.name)
        key, listed = file.version or ("", "")
        if details["size"] < file.size or _comparable(details.get(key, listed)) != listed:
            raise changed(file.path)

    async def hosted_ranges(self, file: File) -> Sequence[HostedRange]:
        client = await self._connected()
        try:
            reply = await self._in_thread(file.name, client._call, "GETFILEBLOCKLOCATIONS", path=file.name)
        except ValueError:  # Older name nodes lack the operation, and locality is only a preference.
            return ()
        return [
            HostedRange(block["offset"], block["offset"] + block["length"], block["hosts"])
            for block in reply.json()["BlockLocations"]["BlockLocation"]
        ]

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        with self._explained(name):
            client = await self._connected()
        handle = await self._in_thread(name, client.open, name, "wb", block_size=2 * self.request_size)
        try:
            async for block in blocks:
                await self._in_thread(name, handle.write, block)
            await self._in_thread(name, handle.close)
        except BaseException:
            with suppress(Exception):  # Parts of an unfinished upload are billed until it is aborted.
                await self._in_thread(name, _abandon, handle)
            raise

    async def create(self, name: str, content: bytes) -> None:
        # Not every file system honours the mode, and those that do make the check atomic.
        if await self.entry(name) is not None:
            raise FileExistsError(self.path_of(name))
        await self._call("pipe_file", name, content, mode="create")

    async def make_folder(self, name: str) -> None:
        # Object stores have no folders, and would take this as a request for a new bucket.
        if not (await self._connected()).async_impl:
            await self._call("makedirs", name, exist_ok=True)

    async def move(self, source: str, target: str) -> None:
        if (await self._connected()).async_impl or self._protocols == ["memory"]:
            await self._call("cp_file", source, target)
            await self._call("rm_file", source)
            return
        await self._call("mv", source, target)
        if await self.entry(source) is not None:  # HDFS reports a refused rename only in its reply's body.
            raise OSError(f"{self.path_of(source)} could not be renamed to {self.path_of(target)}")

    async def remove(self, name: str) -> None:
        # Entry by entry, since fsspec's `rm` would take a name such as `out[1]` for a pattern.
        if (entry := await self.entry(name)) is not None:
            await self._remove(entry)

    async def _remove(self, entry: Entry) -> None:
        if entry.is_folder:
            await for_each(self._remove, await self.children(entry.name))
            await self.remove_if_empty(entry.name)
        else:
            with suppress(FileNotFoundError):
                await self._call("rm_file", entry.name)

    async def remove_if_empty(self, folder: str) -> None:
        if not (await self._connected()).async_impl and not await self.children(folder):
            with suppress(OSError):
                await self._call("rm_file" if self._is_hdfs else "rmdir", folder)


def _comparable(version: Any) -> str:
    """Some file systems spell a version one way in a listing, and another when asked about one file."""
    return str(version.timestamp() if hasattr(version, "timestamp") else version).strip('"')


def _abandon(handle: Any) -> None:
    try:
        handle.discard()
    finally:
        handle.closed = True  # Or collecting it would upload what it holds.
