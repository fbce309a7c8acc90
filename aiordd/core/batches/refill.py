"""Catches a function that changes a record after giving it, as one that refills a dict does.

Records wait in batches, so such a function would silently give copies of its last record. So each mutable
part of a record is pictured when it is given, and compared when its batch is passed on.
"""

import array
import contextlib
import dataclasses
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, call
from types import SimpleNamespace
from typing import Any, TypeVar

from aiordd.core.application import is_application_class
from aiordd.core.batches.lazy_groups import read_now
from aiordd.core.batches.sharing import SCALARS, is_unchanging
from aiordd.core.classes import by_class

T = TypeVar("T")

# Gives an object's members as they are now: in a dict, a list or a tuple.
Camera = Callable[[Any], Any]

_DEEPEST = 6
# A larger part is pictured once for a batch, and once for all if it turns out to be a shared table.
_SMALL = 128
_all_scalars = SCALARS.issuperset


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
def _camera(kind: type) -> Camera | None:
    """None if an object cannot change, or is a library's and may change by itself."""
    if issubclass(kind, dict):
        return dict.copy
    if issubclass(kind, list | tuple | set | deque):
        return list
    if issubclass(kind, bytearray | array.array) or kind.__name__ == "ndarray":
        return _of_buffer
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        is_whole = all(field.init for field in dataclasses.fields(kind))
        return attrgetter(*names) if len(names) > 1 and is_whole else _of_object
    is_record = kind is SimpleNamespace or hasattr(kind, "__pydantic_fields_set__")
    if is_record or (is_application_class(kind, "") and not is_unchanging(kind)):
        return None if issubclass(kind, Iterator) else _of_object
    return None


def can_be_edited(kind: type) -> bool:
    """Whether it, or a member of it, is data that a function could change."""
    return _camera(kind) is not None


def _members(picture: Any) -> Any:
    return picture.values() if type(picture) is dict else picture


def mutable_parts(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if (camera := _camera(type(value))) is not None:
        if not isinstance(value, tuple):
            yield value
        for member in _members(camera(value)) if depth else ():
            if type(member) not in SCALARS:
                yield from mutable_parts(member, depth - 1)


def _refuse_changes(album: list[Any]) -> None:
    """`album` has three items for each part: its camera, the part, and its picture."""
    with contextlib.suppress(Exception):  # A member may now be one that does not compare, such as an array.
        if list(map(call, album[::3], album[1::3])) == album[2::3]:
            return
    for start in range(0, len(album) - 3, 3):
        _refuse_changes(album[start : start + 3])
    raise _reused(album[-2])


def _are_equal(parts: list[Any], pictures: list[Any]) -> bool:
    try:
        return parts == pictures
    except Exception:  # A member is now one that does not compare, such as an array.
        return False


def _reused(part: object) -> ValueError:
    return ValueError(
        f"a function reuses one {type(part).__name__}: it changed a record that it had already given. "
        "Give a new object, or a copy, each time."
    )


class RefillGuard:
    """Pass each record through `note`. Call `verify` before a batch leaves, and `finish` after the last."""

    def __init__(self) -> None:
        # The iterator that the function reads, if it has one.
        self.source: object = None
        self._album: list[Any] = []
        # The usual records, small dicts, which compare with their pictures as they are.
        self._dicts: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        # By id, the parts that `_picture` must think twice about: large ones in this batch (None), shared
        # tables (their albums), and those of the last batch's last record (as tuples).
        self._known: dict[int, list[Any] | tuple[Any, ...] | None] = {}
        self._last: object = None
        self._saw_iterator = False

    def note(self, record: Any) -> Any:
        if (kind := type(record)) in SCALARS:
            return record
        start = len(self._album)
        if kind is dict and len(record) <= _SMALL and id(record) not in self._known:
            self._dicts.append(record)
            self._copies.append(record.copy())
            for member in record.values():
                if type(member) not in SCALARS:
                    self._picture(member, _DEEPEST - 1)
        else:
            self._picture(record, _DEEPEST)
        if self._saw_iterator:
            self._saw_iterator = False
            record = read_now(record, self.source)
            # That may have put a new iterator in a part, which is no refill.
            album = self._album
            album[start + 2 :: 3] = map(call, album[start::3], album[start + 1 :: 3])
            if self._dicts and self._dicts[-1] is record:
                self._copies[-1] = record.copy()
        self._last = record
        return record

    def _picture(self, value: Any, depth: int) -> None:
        if (kind := type(value)) is tuple:
            members = value
        elif (camera := _camera(kind)) is None:
            self._saw_iterator |= hasattr(kind, "__next__")
            return
        elif id(value) in self._known and self._is_covered(value, depth):
            return
        else:
            self._album += camera, value, (members := camera(value))
            if len(members) > _SMALL:
                self._known[id(value)] = None
            if type(members) is dict:
                members = members.values()
        if not _all_scalars(map(type, members)) and depth:
            for member in members:
                if type(member) not in SCALARS:
                    self._picture(member, depth - 1)

    def _is_covered(self, part: Any, depth: int) -> bool:
        if not isinstance(before := self._known[id(part)], tuple):
            return True
        _refuse_changes(list(before))
        del self._known[id(part)]
        if is_table := len(before[2]) > _SMALL or before[0] is _of_buffer:
            (table := RefillGuard())._picture(part, depth)
            self._known[id(part)] = table._album
        return is_table

    def verify(self) -> None:
        if self._album or self._dicts:
            if not _are_equal(self._dicts, self._copies):
                raise _reused(self._dicts[0])
            _refuse_changes(self._album)
            self.forget()

    def forget(self) -> None:
        self._album, self._dicts, self._copies = [], [], []
        if self._known:
            self._known = {key: it for key, it in self._known.items() if type(it) is list}

    def resume(self) -> None:
        """The batch is its reader's now, to edit. But its last record must not come again, changed."""
        if self._last is not None:
            waiting, self._album = self._album, []
            self._picture(self._last, _DEEPEST)
            parts = iter(self._album)
            self._known.update({id(entry[1]): entry for entry in zip(parts, parts, parts, strict=True)})
            self._album, self._last, self._saw_iterator = waiting, None, False

    def finish(self) -> None:
        self.verify()
        for album in self._known.values():
            if type(album) is list:
                _refuse_changes(album)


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
