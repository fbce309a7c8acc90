"""Makes keys that are equal meet, in whichever process they were made.

All workers share one hash seed, so the built-in `hash` serves for most keys. The rest get a stand-in
whose hash is the same everywhere. Keys are handled a column at a time, so their types are checked once.
"""

import dataclasses
import enum
import numbers
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter, ne
from typing import Any

_PLAIN = frozenset({str, int, bytes, bool})
# Whose `__hash__` depends on nothing but the value and the seed.
_TRUSTED_MODULES = frozenset({"collections", "datetime", "uuid", "ipaddress", "pathlib", "pandas"})
_TRUSTED_HASHES = (str.__hash__, bytes.__hash__, int.__hash__, enum.Enum.__hash__)
# The source of `portable_hashes` for one plain key, for generated loops.
PLAIN_HASH = "hash(({0},))"
_NONE, _NAN, _UNTRUSTED = 0x6E6F6E65, 0x6E616E, 0x6F746872


def unusable_key(kind: type, reason: str) -> TypeError:
    return TypeError(
        f"a {kind.__qualname__} cannot be a key: it {reason}. "
        "Use a string, a number, a tuple or a frozen dataclass."
    )


def _compared_fields(kind: type) -> list[str] | None:
    """The fields that decide equality, if `kind` is a dataclass that did not write its own `__eq__`."""
    owner = next(base for base in kind.__mro__ if "__eq__" in vars(base))
    code = getattr(kind.__eq__, "__code__", None)
    if dataclasses.is_dataclass(owner) and code is not None and code.co_filename == "<string>":
        return [field.name for field in dataclasses.fields(owner) if field.compare]
    return None


class _StandIns:
    saw_nan = False
    untrusted: type | None = None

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
        if kind.__hash__ in _TRUSTED_HASHES or issubclass(kind, str | bytes):
            return keys
        if kind.__eq__ in (tuple.__eq__, frozenset.__eq__):
            members = list(chain.from_iterable(keys))
            if (stand_ins := self.of(members)) is members:
                return keys
            rebuild, remaining = tuple if issubclass(kind, tuple) else frozenset, iter(stand_ins)
            return [rebuild(islice(remaining, len(key))) for key in keys]
        if (fields := _compared_fields(kind)) is not None:
            columns = [self.of(list(map(attrgetter(name), keys))) for name in fields]
            return list(zip(*columns, strict=True)) if columns else [()] * len(keys)
        if kind.__eq__ is object.__eq__:
            raise unusable_key(kind, "compares by identity, so its copies in two workers would never meet")
        hashed_by = next(base for base in kind.__mro__ if "__hash__" in vars(base))
        library = hashed_by.__module__.partition(".")[0]
        if not (issubclass(kind, numbers.Number) or library == "numpy" or library in _TRUSTED_MODULES):
            # Its hash may hold an address. One partition for all costs balance, not answers.
            self.untrusted = kind
            return [_UNTRUSTED] * len(keys)
        if not any(map(ne, keys, keys)):
            return keys
        self.saw_nan = True
        return [_NAN if key != key else key for key in keys]


def portable_hashes(keys: Sequence[Any]) -> Iterable[int]:
    """Hashes that all workers agree on. The tuple mixes the bits, or round ids would share a partition."""
    return map(hash, zip(_StandIns().of(keys)))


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
    elif (fields := _compared_fields(type(key))) is not None:
        members, rebuild = [type(key), *(getattr(key, name) for name in fields)], tuple
    else:
        return NanKey if key != key else key
    forms = [_without_nan(member) for member in members]
    return key if all(a is b for a, b in zip(forms, members, strict=True)) else rebuild(forms)


def dict_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """Checks `keys`, and wraps those that hold a NaN. Returns `keys` itself if there is none."""
    stand_ins = _StandIns()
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
