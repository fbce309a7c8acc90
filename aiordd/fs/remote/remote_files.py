"""Every file system that fsspec knows.

Async ones run on fsspec's own I/O loop, so their connections outlive a task and belong to no
context's loop; waiting for them holds no thread, and can be cancelled. The others run in threads.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from aiordd.core.errors import AiorddError, redact
from aiordd.core.lifetimes import finish
from aiordd.core.pacing import Pacer
from aiordd.core.urls import links_of, secrets_of, without_secrets
from aiordd.fs.file_errors import changed
from aiordd.fs.filesystems import BLOCK_SIZE, MB, Entry, File, FileSystem
from aiordd.fs.listing import SUCCESS
from aiordd.fs.remote.client_options import options_for, secrets_in
from aiordd.fs.requests import for_each, retried

T = TypeVar("T")

# What changes when a file is replaced, best first. HDFS keeps `fileId` through an append.
_VERSION_KEYS = ("ETag", "etag", "generation", "CRC", "fileId", "modificationTime", "mtime", "created")
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}
# fsspec reads all the members of a tar archive through one file position.
_TAR_LOCK = threading.Lock()
# A part is at least this share of what came before, so 5 TiB takes fewer than the 10,000 that S3 allows.
_PART_SHARE = 1 / 1500
# A copy that is still running after this long has failed.
_COPY_SECONDS, _SLOWEST_COPY = 120, 5 * MB


def _alone(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with _TAR_LOCK:
        return function(*args, **kwargs)


class RemoteFileSystem(FileSystem):
    """One URL's file system. Its client is not pickled: each process connects on first use."""

    _removes_folder = "rmdir"

    def __init__(self, url: str, option_layers: Sequence[Mapping[str, Any]]) -> None:
        self._url = url
        self._option_layers = option_layers
        self._shown_url = without_secrets(url)
        self._protocols = [
            link.partition("://")[0] for link in links_of(url) if "://" in link or link.isalpha()
        ]
        self._client: Any = None
        self._prefix = self._suffix = ""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_client": None}

    async def resolve(self) -> str:
        """Connects, and returns the file system's own name for the URL."""
        with self._explained(None):
            self._client, name = await self._connect()
            if hasattr(self._client, "dir_cache"):
                await asyncio.to_thread(_refuse_unlisted_members, self._client, name)
        link, *chained = links_of(self._url)
        scheme, _, tail = link.partition("://")
        host = tail.partition("/")[0]
        # A host is not part of the name, though a bucket is.
        has_host = name.startswith("/") and not name.startswith(f"/{host}")
        self._prefix = without_secrets(f"{scheme}://{host}/") if has_host else f"{scheme}://"
        self._suffix = "".join(f"::{without_secrets(link)}" for link in chained)
        return name

    async def _connect(self) -> tuple[Any, str]:
        try:
            # Opening an archive reads from the store that holds it.
            return await retried(lambda: asyncio.to_thread(self._open_client))
        except ImportError as error:
            if extra := _EXTRAS.get(self._protocols[-1]):
                raise ImportError(f"this URL needs: pip install '/path/to/aiordd[{extra}]'") from error
            raise

    def _open_client(self) -> tuple[Any, str]:
        import fsspec

        client, name = fsspec.core.url_to_fs(self._url, **options_for(self._protocols, self._option_layers))
        return client, str(name)

    async def _connected(self) -> Any:
        if self._client is None:
            self._client, _ = await self._connect()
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
            path = self._shown_url if name is None else self.path_of(name)
            message = f"{type(error).__name__}: {error}"
            # A client may quote a part of the URL, or an option, where no URL can be recognised.
            for link in links_of(self._url):
                for secret, shown in secrets_of(link).items():
                    path, message = path.replace(secret, shown), message.replace(secret, shown)
            for secret in (secret for layer in self._option_layers for secret in secrets_in(layer)):
                message = message.replace(secret, "...")
            raise kind(f"{path}: {redact(message)}") from None

    async def _on_client_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._client.loop))

    async def _attempt(self, request: Callable[[], Awaitable[T]]) -> T:
        return await retried(request)

    async def _call(self, method: str, name: str, *args: Any, **kwargs: Any) -> Any:
        def request() -> Awaitable[Any]:
            if client.async_impl:
                return self._on_client_loop(getattr(client, f"_{method}")(name, *args, **kwargs))
            if "tar" in self._protocols:
                return asyncio.to_thread(_alone, getattr(client, method), name, *args, **kwargs)
            return asyncio.to_thread(getattr(client, method), name, *args, **kwargs)

        with self._explained(name):
            client = await self._connected()
            return await self._attempt(request)

    async def _in_thread(self, name: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        with self._explained(name):
            return await finish(asyncio.to_thread(function, *args, **kwargs))

    def path_of(self, name: str) -> str:
        return self._prefix + name.lstrip("/") + self._suffix

    async def entry(self, name: str) -> Entry | None:
        try:
            details = await self._call("info", name)
        except FileNotFoundError:
            return None
        is_folder = details["type"] == "directory"
        if not (is_folder or details["size"] or name.endswith(f"/{SUCCESS}")) and self._client.async_impl:
            with suppress(PermissionError):  # Some tools mark a folder with an empty object of its name.
                is_folder = bool(await self.children(name))
        return Entry(name, is_folder, details)

    async def _list(self, folder: str) -> list[dict[str, Any]]:
        return list(await self._call("ls", folder, detail=True))

    async def children(self, folder: str) -> list[Entry]:
        try:
            found = await self._list(folder)
        except FileNotFoundError:
            return []
        # Object stores list a folder's placeholder among its children, or beside it.
        folders = {details["name"].rstrip("/") for details in found if details["type"] == "directory"}
        entries, pacer = [], Pacer()
        for details in found:
            name, is_folder = details["name"].rstrip("/"), details["type"] == "directory"
            if name != folder.rstrip("/") and (is_folder or details["size"] or name not in folders):
                entries.append(Entry(name, is_folder, details))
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
            data = await self._fetch(file.name, start, end)
        except OSError:
            await self._check_unchanged(file)  # A range past a new, earlier end is refused.
            raise
        await self._check_unchanged(file)
        if len(data) != end - start:
            raise changed(file.path)
        return data

    async def _fetch(self, name: str, start: int, end: int) -> bytes:
        return bytes(await self._call("cat_file", name, start=start, end=end))

    async def _check_unchanged(self, file: File) -> None:
        details = await self._call("info", file.name)
        key, listed = file.version or ("", "")
        if details["size"] < file.size or _comparable(details.get(key, listed)) != listed:
            raise changed(file.path)

    async def write(self, name: str, blocks: AsyncIterable[bytes]) -> None:
        with self._explained(name):
            client = await self._connected()
        handle = await self._in_thread(name, client.open, name, "wb", block_size=2 * self.request_size)
        try:
            async for block in blocks:
                await self._in_thread(name, handle.write, block)
                # Cloudflare's R2 needs equal parts.
                if hasattr(handle, "blocksize") and not getattr(client, "fixed_upload_size", False):
                    handle.blocksize = max(handle.blocksize, int(handle.tell() * _PART_SHARE))
            await self._in_thread(name, handle.close)
        except BaseException:
            with suppress(Exception):  # Parts of an unfinished upload are billed until it is aborted.
                await self._in_thread(name, _abandon, handle)
            raise

    async def create(self, name: str, content: bytes) -> None:
        # Not every file system honours the mode, and those that do make the check atomic.
        if await self.entry(name) is not None:
            raise FileExistsError(self.path_of(name))
        try:
            await self._put_new(name, content)
        except OSError:
            # If only the reply was lost, the client's retry has found this very file in its way.
            if (stored := await self.content_of(name)) is None:
                raise
            if stored != content:
                raise FileExistsError(self.path_of(name)) from None

    async def _put_new(self, name: str, content: bytes) -> None:
        await self._call("pipe_file", name, content, mode="create")

    async def make_folder(self, name: str) -> None:
        # Object stores have no folders, and would take this as a request for a new bucket.
        if not (await self._connected()).async_impl:
            await self._call("makedirs", name, exist_ok=True)

    async def move(self, source: str, target: str) -> None:
        if (await self._connected()).async_impl or self._protocols == ["memory"]:
            await self._copy(source, target)
            with suppress(FileNotFoundError):  # The reply to an earlier try was lost.
                await self._call("rm_file", source)
            return
        await self._call("mv", source, target)
        if await self.entry(source) is not None:  # HDFS reports a refused rename only in its reply's body.
            raise OSError(f"{self.path_of(source)} could not be renamed to {self.path_of(target)}")

    async def _copy(self, source: str, target: str) -> None:
        """Azure may answer before it has copied anything. Until it has finished, the target is empty."""
        size = (await self._call("info", source))["size"]
        await self._call("cp_file", source, target)
        deadline, pause = time.monotonic() + _COPY_SECONDS + size / _SLOWEST_COPY, 0.01
        while (await self._call("info", target))["size"] != size:
            if time.monotonic() > deadline:
                raise OSError(
                    f"the store did not finish copying {self.path_of(source)} to {self.path_of(target)}"
                )
            await asyncio.sleep(pause := min(2 * pause, 2))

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
                await self._call(self._removes_folder, folder)


def _refuse_unlisted_members(archive: Any, wanted: str) -> None:
    """fsspec's listings pass over names such as `/data/a`, `data//a` and `../a`."""
    if archive.isfile(wanted):  # It also fills `dir_cache`.
        return
    for name, details in archive.dir_cache.items():
        if details["type"] == "file" and not {"", ".."}.isdisjoint(name.split("/")):
            raise ValueError(
                f"the archive holds {name!r}, which is not a plain relative path. Unpack it first."
            )


def _comparable(version: Any) -> str:
    """Some file systems spell a version one way in a listing, and another when asked about one file."""
    return str(version.timestamp() if hasattr(version, "timestamp") else version).strip('"')


def _abandon(handle: Any) -> None:
    try:
        handle.discard()
    finally:
        handle.closed = True  # Or collecting it would upload what it holds.
