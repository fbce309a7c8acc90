"""Makes keys that are equal meet, in whichever process they were made.

All workers share one hash seed, but a hash may still hold an address, as those of None and of classes do.
So only the hashes listed here are trusted. Any other key gets a stand-in made of trusted values, or else
shares one partition with its like. Keys are handled a column at a time, so their types are checked once.
"""

import contextlib
import dataclasses
import enum
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter, ne
from types import FunctionType
from typing import Any

from aiordd.core.classes import by_class

_PLAIN = frozenset({str, int, bytes, bool})
# Classes whose hash holds only the value and the seed. By name, so that no library need be imported.
_PORTABLE = {
    "builtins": {"str", "bytes", "int", "float", "complex"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "numpy": {"number", "bool", "bool_", "character", "datetime64"},
    "pandas": {"_Timestamp", "_Timedelta", "_Period", "Interval", "_NaT", "NAType"},
    "pathlib": {"PurePath"},
    "uuid": {"UUID"},
}
# The source of `portable_hashes` for one plain key, for generated loops.
PLAIN_HASH = "hash(({0},))"
_NONE, _NAN, _UNTRUSTED = 0x6E6F6E65, 0x6E616E, 0x6F746872


def unusable_key(kind: type, reason: str) -> TypeError:
    return TypeError(
        f"a {kind.__qualname__} cannot be a key: it {reason}. "
        "Use a string, a number, a tuple or a frozen dataclass."
    )


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _definer(kind: type, method: str) -> Any:
    return next(base for base in kind.__mro__ if method in vars(base))


@by_class
def _has_portable_hash(kind: type) -> bool:
    """Whether the class that hashes `kind` is listed, or is its own library's subclass of one that is."""
    definer = _definer(kind, "__hash__")
    names = _PORTABLE.get(_library(definer), ())
    return any(base.__name__ in names and _library(base) == _library(definer) for base in definer.__mro__)


@by_class
def compared_fields(kind: type) -> list[str] | None:
    """The fields that decide equality, if dataclasses, attrs or pydantic wrote the `__eq__` of `kind`."""
    definer: Any = _definer(kind, "__eq__")
    source = getattr(getattr(kind.__eq__, "__code__", None), "co_filename", "")
    if dataclasses.is_dataclass(definer) and source == "<string>":
        return [field.name for field in dataclasses.fields(definer) if field.compare]
    if source.startswith("<attrs generated"):
        return [field.name for field in definer.__attrs_attrs__ if field.eq and field.eq_key is None]
    if _library(definer) == "pydantic" and definer.__name__ == "BaseModel":
        return list(getattr(kind, "model_fields", ())) or None
    return None


def has_nan(kind: type, values: Sequence[Any]) -> bool:
    """Whether any of `values`, all of one type, is NaN or a relative of it: NaT, or pandas' NA."""
    if kind.__name__ == "NAType":  # It has no truth value.
        return True
    inexact = issubclass(kind, numbers.Number) and not issubclass(kind, numbers.Rational)
    return (inexact or kind.__name__ in ("NaTType", "datetime64", "timedelta64")) and any(
        map(ne, values, values)
    )


def is_nan(value: Any) -> bool:
    return has_nan(type(value), [value])


class _StandIns:
    saw_nan = False
    untrusted: type | None = None

    def __init__(self, *, places: bool = True) -> None:
        # False where keys are only checked, which spares the search for an equal built-in value.
        self._places = places

    def of(self, keys: Sequence[Any]) -> Sequence[Any]:
        """Returns `keys` itself if none needs a stand-in."""
        kinds = set(map(type, keys))
        if kinds <= _PLAIN:
            return keys
        if len(kinds) == 1:
            return self._of_kind(kinds.pop(), keys)
        replaced = {}
        for kind in kinds - _PLAIN:
            some = [key for key in keys if type(key) is kind]
            if (stand_ins := self._of_kind(kind, some)) is not some:
                replaced[kind] = iter(stand_ins)
        if not replaced:
            return keys
        return [next(replaced[type(key)]) if type(key) in replaced else key for key in keys]

    def _of_kind(self, kind: Any, keys: Sequence[Any]) -> Sequence[Any]:
        if kind is type(None):
            return [_NONE] * len(keys)
        if issubclass(kind, type):
            return [key.__qualname__ for key in keys]
        if kind.__hash__ is None:
            raise unusable_key(kind, "is not hashable")
        if has_nan(kind, keys):
            self.saw_nan = True
            return [_NAN if is_nan(key) else self._of_kind(kind, [key])[0] for key in keys]
        if _has_portable_hash(kind):
            return keys
        if kind.__eq__ in (tuple.__eq__, frozenset.__eq__):
            members = list(chain.from_iterable(keys))
            stand_ins = self.of(members)
            if stand_ins is members and kind.__hash__ in (tuple.__hash__, frozenset.__hash__):
                return keys
            rebuild, remaining = tuple if issubclass(kind, tuple) else frozenset, iter(stand_ins)
            return [rebuild(islice(remaining, len(key))) for key in keys]
        if (fields := compared_fields(kind)) is not None:
            return self._of_fields(fields, keys)
        if kind.__eq__ is object.__eq__:
            if issubclass(kind, enum.Enum):
                return self.of(list(map(attrgetter("_name_"), keys)))
            raise unusable_key(kind, "compares by identity, so its copies in two workers would never meet")
        # Keys that a class finds equal are equal in that class's hash too, whatever a subclass hashes.
        if (definer := _definer(kind, "__eq__")).__hash__ and _has_portable_hash(definer):
            return list(map(_Hash, map(definer.__hash__, keys)))
        if _library(definer) == "ipaddress":  # An IPv6 address hashes its scope, which may be None.
            return list(map(str, keys))
        return list(map(self._of_unknown, keys)) if self._places else keys

    def _of_fields(self, fields: list[str], keys: Sequence[Any]) -> Sequence[Any]:
        columns = []
        for name in fields:
            column = list(map(attrgetter(name), keys))
            try:
                columns.append(self.of(column))
            except TypeError:
                columns.append(list(map(self._of_field, keys, column)))
        return list(zip(*columns, strict=True)) if columns else [()] * len(keys)

    def _of_field(self, key: Any, value: Any) -> Any:
        if type(value).__hash__ is None:
            with contextlib.suppress(TypeError):
                hash(key)  # A `__hash__` of its own may leave out a list.
                return _UNTRUSTED
        return self.of([value])[0]

    def _of_unknown(self, key: Any) -> Any:
        code = hash(key)
        for value in _possible_equals(key, code):
            if type(value) in (tuple, frozenset) or _has_portable_hash(type(value)) or value is None:
                with contextlib.suppress(Exception):  # Many an `__eq__` expects only its own class.
                    if hash(value) == code and key == value:
                        return self.of([value])[0]
        # One partition for all such keys costs balance, not answers.
        self.untrusted = type(key)
        return _UNTRUSTED


class _Hash(int):
    """A stand-in with a given hash; a plain int would be reduced again."""

    def __hash__(self) -> int:
        return int(self)


def _possible_equals(key: Any, code: int) -> Iterator[Any]:
    """A key that equals a built-in value has that value's hash, and so nearly always has hashed it."""
    yield code
    method = type(key).__hash__
    if type(method) is FunctionType:
        hashed: list[Any] = []

        def noting_hash(value: object) -> int:
            hashed.append(value)
            return hash(value)

        names = {**method.__globals__, "hash": noting_hash}
        FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)(key)
        yield from hashed
    yield from getattr(key, "__dict__", {}).values()
    yield from (getattr(key, name, None) for name in getattr(key, "__slots__", ()))
    for convert in (str, float):
        with contextlib.suppress(Exception):
            yield convert(key)
    if isinstance(key, str):  # The usual reason for a subclass with an `__eq__` of its own.
        yield from (str.lower(key), str.casefold(key), str.upper(key))


def portable_hashes(keys: Sequence[Any], are_plain: bool = False) -> Iterable[int]:
    """Hashes that all workers agree on. The tuple mixes the bits, or round ids would share a partition."""
    return map(hash, zip(keys if are_plain else _StandIns().of(keys)))


def is_plain(kind: type) -> bool:
    """Whether keys of exactly this type need no check, and have `PLAIN_HASH` as their portable hash."""
    return kind in _PLAIN


def telling_hashes(keys: Sequence[Any]) -> Iterable[int]:
    """`portable_hashes`, for a caller that takes equal hashes for equal keys."""
    stand_ins = _StandIns()
    hashes = map(hash, zip(stand_ins.of(keys)))
    if stand_ins.untrusted is not None:
        raise TypeError(
            f"the hash of a {stand_ins.untrusted.__qualname__} may differ between workers, so it cannot be "
            "counted approximately. Map the records to strings, numbers or tuples, or use distinct().count()."
        )
    return hashes


class NanKey:
    """Holds a key with a NaN in it while it is in a dict, where NaN would not equal itself."""

    __slots__ = ("_form", "key")

    def __init__(self, key: object, form: object) -> None:
        self.key = key
        self._form = form

    def __hash__(self) -> int:
        return hash(self._form)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NanKey) and self._form == other._form


def _without_nan(key: Any) -> Any:
    """Returns `key` itself if it holds no NaN."""
    if isinstance(key, tuple | frozenset):
        members, rebuild = list(key), tuple if isinstance(key, tuple) else frozenset
    elif (fields := compared_fields(type(key))) is not None:
        members, rebuild = [type(key), *(getattr(key, name) for name in fields)], tuple
    else:
        return NanKey if is_nan(key) else key
    forms = [_without_nan(member) for member in members]
    return key if all(a is b for a, b in zip(forms, members, strict=True)) else rebuild(forms)


def dict_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """Checks `keys`, and wraps those that hold a NaN. Returns `keys` itself if there is none."""
    stand_ins = _StandIns(places=False)
    stand_ins.of(keys)
    if not stand_ins.saw_nan:
        return keys
    return [key if (form := _without_nan(key)) is key else NanKey(key, form) for key in keys]


def count_keys(counts: Any, keys: list[Any]) -> None:
    """Adds to a dict of counts, and empties `keys`."""
    try:
        Counter.update(counts, keys)
    except TypeError:
        dict_keys(keys)
        raise
    keys.clear()


def original_keys(keys: Iterable[Any]) -> list[Any]:
    return [key.key if type(key) is NanKey else key for key in keys]
