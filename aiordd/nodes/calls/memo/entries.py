"""A memo as calls see it. Their reads and writes go to the file's thread together, and equal keys wait."""

import asyncio
import contextvars
import io
import pickle
import zlib
from collections.abc import Callable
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
        self.in_flight: dict[bytes, Entry] = {}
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
            return Entry(self._file, key_of(self._kind, known_by))
        except (TypeError, RecursionError) as error:
            raise MemoError(
                f"a memo cannot tell its records apart: {error}. Give the Memo a key= that returns plain "
                "data, such as an id."
            ) from None


class Entry:
    """One record's place in a memo. From `find` to the end of its `with` block, equal records wait for it."""

    __slots__ = ("_done", "_file", "_key", "_value")

    def __init__(self, file: SharedFile, key: bytes) -> None:
        self._file, self._key = file, key
        self._value: bytes | None = None
        self._done: asyncio.Event | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._file.in_flight.get(self._key) is self:
            del self._file.in_flight[self._key]
            if self._done is not None:
                self._done.set()

    async def find(self) -> bool:
        """Whether there is a result. If an equal record's call fails, the next that waits makes its own."""
        while (first := self._file.in_flight.setdefault(self._key, self)) is not self:
            first._done = first._done or asyncio.Event()
            await first._done.wait()
            if first._value is not None:
                self._value = first._value
                return True
        self._value = await self._file.request(self._key)
        return self._value is not None

    async def store(self, result: object) -> None:
        try:
            _ResultPickler(file := io.BytesIO(), 5).dump(result)
        except Exception as error:
            raise MemoError(f"a memo cannot keep a call's result: {error}. Return plain data.") from error
        value = self._checksum(data := file.getvalue()) + data
        await self._file.request(self._key, value)
        self._value = value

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


class _ResultPickler(pickle.Pickler):
    """Classes go by name, so that a later run gets objects of its own."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is object:
            raise TypeError("a bare object() would come back as another one")
        return NotImplemented
