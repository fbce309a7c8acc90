"""A memo as calls see it. Their reads and writes go to the file's thread together, and equal keys wait."""

import asyncio
import contextvars
import io
import pickle
import zlib
from collections.abc import Awaitable, Callable
from concurrent import futures
from typing import Any, ClassVar, Self, TypeVar

from aiordd.core.lifetimes import finish
from aiordd.core.pacing import SLICE
from aiordd.nodes.calls.memo.database import Database
from aiordd.nodes.calls.memo.errors import MemoError
from aiordd.nodes.calls.memo.functions import Identity
from aiordd.nodes.calls.memo.keys import key_of

T = TypeVar("T")

# The callers of one exchange all wake in one turn of the loop.
_AT_ONCE = 64
_CHECKSUM_BYTES = 4


class SharedFile:
    """One name in one file, open while a task on this loop uses it. It owns a thread and a task."""

    _open: ClassVar[dict[object, "SharedFile"]] = {}

    def __init__(self, identifier: object, database: Database) -> None:
        self._loop = asyncio.get_running_loop()
        self._id, self.database = identifier, database
        self.in_hand: dict[bytes, Entry] = {}
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="aiordd-memo")
        self._users = 0
        # Keys, each with a value to write or with None to be read.
        self._requests: list[tuple[bytes, bytes | None, asyncio.Future[bytes | None]]] = []
        self._serving: asyncio.Task[None] | None = None

    @classmethod
    def acquire(cls, path: str, name: str, function: Identity, adopts: bool) -> "SharedFile":
        identifier = asyncio.get_running_loop(), path, name, *function.items()
        if (file := cls._open.get(identifier)) is None:
            file = cls._open[identifier] = cls(identifier, Database(path, name, function, adopts))
        file._users += 1
        return file

    async def release(self) -> None:
        await finish(self._release())

    async def _release(self) -> None:
        while self._users == 1 and self._serving is not None:
            await asyncio.wait([self._serving])  # A cancelled call's result is written all the same.
        self._users -= 1
        if not self._users:
            del self._open[self._id]
            await self._in_thread(self.database.close)
            self._thread.shutdown(wait=False)

    def request(self, key: bytes, value: bytes | None = None) -> asyncio.Future[bytes | None]:
        answer = self._loop.create_future()
        self._requests.append((key, value, answer))
        if self._serving is None:
            self._serving = self._loop.create_task(self._serve(), context=contextvars.Context())
        return answer

    async def _serve(self) -> None:
        while requests := self._requests[:_AT_ONCE]:
            del self._requests[:_AT_ONCE]
            writes = [(key, value) for key, value, _ in requests if value is not None]
            reads = [key for key, value, _ in requests if value is None]
            try:
                found = await self._in_thread(self.database.exchange, writes, reads)
            except Exception as error:
                for _, _, answer in requests:
                    if not answer.done():  # An error each, since each job adds its own note.
                        answer.set_exception(MemoError(str(error)))
            else:
                for key, _, answer in requests:
                    if not answer.done():
                        answer.set_result(found.get(key))
        self._serving = None

    async def _in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        outcome = asyncio.wrap_future(call := self._thread.submit(function, *arguments))
        while not (await asyncio.wait([outcome], timeout=2 * SLICE))[0]:
            # A loop that is never idle lets go of the GIL too briefly for the thread ever to get it.
            futures.wait([call], SLICE / 2)
        return outcome.result()


class Entries:
    """What one kind of step finds in a file."""

    def __init__(self, file: SharedFile, kind: str, key: Callable[[Any], object] | None) -> None:
        self._file, self._kind, self._key = file, kind, key

    def entry(self, record: object) -> "Entry":
        known_by = record if self._key is None else self._key(record)
        try:
            key = key_of(self._kind, known_by)
        except (TypeError, RecursionError) as error:
            raise MemoError(
                f"a memo cannot tell its records apart: {error}. Give the Memo a key= that returns plain "
                "data, such as an id."
            ) from None
        return self._file.in_hand.get(key) or Entry(self._file, key)


class Entry:
    """One key's place in a memo. Equal records share it in `with` blocks, and one at a time works on it."""

    __slots__ = ("_file", "_idle", "_is_busy", "_key", "_users", "_value", "needs_a_call")

    def __init__(self, file: SharedFile, key: bytes) -> None:
        self._file, self._key = file, key
        self._users = 0
        self._value: bytes | None = None
        self._is_busy = False
        self._idle: asyncio.Event | None = None
        # Whether the file had no result, and no call has begun since.
        self.needs_a_call = False

    def __enter__(self) -> Self:
        self._file.in_hand[self._key] = self
        self._users += 1
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            del self._file.in_hand[self._key]

    async def find(self) -> bool:
        """Whether there is a result. It waits for an equal record's call, which may fail."""
        while self._is_busy:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()
        if self._value is None and not self.needs_a_call:
            self._is_busy = True
            try:
                self._value = await self._file.request(self._key)
                self.needs_a_call = self._value is None
            finally:
                self._wake_others()
        return self._value is not None

    async def store(self, call: Awaitable[object]) -> None:
        self.needs_a_call, self._is_busy = False, True
        try:
            value = self._checksum(data := _pickled(await call)) + data
            await self._file.request(self._key, value)
            self._value = value
        finally:
            self._wake_others()

    def _wake_others(self) -> None:
        if self._idle is not None:
            self._idle.set()
        self._is_busy, self._idle = False, None

    def result(self) -> Any:
        """A new copy, so that the first run gives just what later ones do."""
        assert self._value is not None
        data, database = memoryview(self._value)[_CHECKSUM_BYTES:], self._file.database
        if not self._value.startswith(self._checksum(data)):
            raise database.damaged("a result does not match its checksum")
        try:
            return pickle.loads(data)
        except Exception as error:
            raise MemoError(
                f"a result in {database.path} cannot be loaded: {error!r}. If its class has moved, import it "
                "in its old place; or give the Memo a new name, to make the calls again."
            ) from error

    def _checksum(self, data: bytes | memoryview) -> bytes:
        return zlib.crc32(data, zlib.crc32(self._key)).to_bytes(_CHECKSUM_BYTES)


def _pickled(result: object) -> bytes:
    try:
        _ResultPickler(file := io.BytesIO(), 5).dump(result)
    except Exception as error:
        raise MemoError(f"a memo cannot keep a call's result: {error}. Return plain data.") from error
    return file.getvalue()


class _ResultPickler(pickle.Pickler):
    """Classes go by name, so that a later run gets objects of its own."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is object:
            raise TypeError("a bare object() would come back as another one")
        return NotImplemented
