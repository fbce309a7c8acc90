"""Catches a function that changes a record after giving it, as one that refills a dict does.

Records wait in batches, so such a function would silently give copies of its last record. So each mutable
part of a record is pictured when it is given, and compared when its batch is passed on.
"""

import array
import dataclasses
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

from aiordd.core.application import is_application_class
from aiordd.core.classes import by_class
from aiordd.core.lazy_groups import read_now
from aiordd.core.sharing import SCALARS, is_unchanging

T = TypeVar("T")

# A mutable object, and its members at some moment.
Picture = tuple[Any, list[Any]]

_DEEPEST = 6
# A larger part is pictured once for a batch, and once for all if it turns out to be a shared table.
_SMALL = 128


def _of_dict(value: dict[Any, Any]) -> list[Any]:
    return [*value, *value.values()]


def _of_buffer(value: Any) -> list[Any]:
    try:
        return [zlib.crc32(value)]
    except (ValueError, BufferError):  # An array that is not in one piece.
        return [zlib.crc32(value.tobytes())]


def _of_object(value: object) -> list[Any]:
    state = getattr(value, "__dict__", None) or {
        name: getattr(value, name, None) for name in getattr(value, "__slots__", ())
    }
    # Private attributes beside public ones are mostly caches.
    return [member for name, member in state.items() if name[0] != "_"] or [*state.values()]


@by_class
def _members_of(kind: type) -> Callable[[Any], list[Any]] | None:
    """How to picture an object. None if it cannot change, or is a library's and may change by itself."""
    if issubclass(kind, dict):
        return _of_dict
    if issubclass(kind, list | tuple | set | deque):
        return list
    if issubclass(kind, bytearray | array.array) or kind.__name__ == "ndarray":
        return _of_buffer
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda value: [getattr(value, name, None) for name in names]
    is_record = kind is SimpleNamespace or hasattr(kind, "__pydantic_fields_set__")
    if is_record or (is_application_class(kind, "") and not is_unchanging(kind)):
        return None if issubclass(kind, Iterator) else _of_object
    return None


def _has_changed(part: Any, members: list[Any]) -> bool:
    try:
        return _members_of(type(part))(part) != members  # type: ignore[misc]
    except Exception:  # A member was replaced by one that does not compare, such as an array.
        return True


def _refuse_changes(pictures: Iterable[Picture]) -> None:
    for part, members in pictures:
        if _has_changed(part, members):
            raise ValueError(
                f"a function reuses one {type(part).__name__}: it changed a record that it had already "
                "given. Give a new object, or a copy, each time."
            )


def mutable_parts(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if (members_of := _members_of(type(value))) is not None:
        if not isinstance(value, tuple):
            yield value
        for member in members_of(value) if depth else ():
            if type(member) not in SCALARS:
                yield from mutable_parts(member, depth - 1)


class RefillGuard:
    """Pass each record through `note`. Call `verify` before a batch leaves, and `finish` after the last."""

    def __init__(self, source: object = None) -> None:
        # The iterator that the function reads, if it has one.
        self.source = source
        self._pictures: list[Picture] = []
        self._large: set[int] = set()
        self._tables: dict[int, list[Picture]] = {}
        self._last: object = None
        self._carried: dict[int, Picture] = {}
        self._saw_iterator = False

    def note(self, record: T) -> T:
        if type(record) not in SCALARS:
            self._picture(record, _DEEPEST)
            if self._saw_iterator:
                self._saw_iterator = False
                record = read_now(record, self.source)
            self._last = record
        return record

    def _picture(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind is tuple:
            members = value
        elif (members_of := _members_of(kind)) is None:
            self._saw_iterator |= hasattr(kind, "__next__")
            return
        elif id(value) in self._large or id(value) in self._tables:
            return
        else:
            if self._carried and (before := self._carried.pop(id(value), None)) is not None:
                _refuse_changes([before])
                if len(before[1]) > _SMALL or members_of is _of_buffer:
                    table = RefillGuard()
                    table._picture(value, depth)
                    self._tables[id(value)] = table._pictures
                    return
            self._pictures.append((value, members := members_of(value)))
            if len(members) > _SMALL:
                self._large.add(id(value))
        if depth and not SCALARS.issuperset(map(type, members)):
            for member in members:
                if type(member) not in SCALARS:
                    self._picture(member, depth - 1)

    def verify(self) -> None:
        if self._pictures:
            _refuse_changes(self._pictures)
            self.forget()

    def forget(self) -> None:
        self._pictures.clear()
        self._large.clear()

    def resume(self) -> None:
        """The batch is its reader's now, to edit. But its last record must not come again, changed."""
        if self._last is not None:
            waiting, self._pictures, self._carried = self._pictures, [], {}
            self._picture(self._last, _DEEPEST)
            self._carried = {id(picture[0]): picture for picture in self._pictures}
            self._pictures, self._last, self._saw_iterator = waiting, None, False
            self._large.clear()

    def finish(self) -> None:
        self.verify()
        _refuse_changes(itertools.chain.from_iterable(self._tables.values()))


def all_records(records: Iterable[T]) -> list[T]:
    """`list`, for a user's iterator."""
    guard, found = RefillGuard(), []
    noted = map(guard.note, records)
    while some := list(itertools.islice(noted, 4096)):
        found += some
        guard.verify()
        guard.resume()
    guard.finish()
    return found
