"""Rows that share an object, as those of a join do, each get their own copy before anything can edit it."""

import copy
import datetime
import enum
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from types import BuiltinFunctionType, FunctionType
from typing import Any

from aiordd.core.batches.batch import Batch
from aiordd.core.classes import by_class
from aiordd.core.pacing import Pacer, Ticker, in_slices

SCALARS = frozenset({str, bytes, int, float, bool, type(None)})

_UNCHANGING = (
    *(str, bytes, range, frozenset, numbers.Number, enum.Enum, type, FunctionType, BuiltinFunctionType),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)


@dataclass(slots=True, eq=False)
class SharedRows(Batch[Any]):
    """`rows` share mutable objects, with each other or with later rows. Its records are copies of them."""

    rows: Sequence[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return map(own_copy, self.rows)

    def __getitem__(self, index: Any) -> Any:
        return (SharedRows if isinstance(index, slice) else own_copy)(self.rows[index])

    def as_lists(self, clock: Pacer | Ticker) -> Iterable[list[Any]]:
        return in_slices(self, clock)


@by_class
def is_unchanging(kind: type) -> bool:
    return (
        kind in (type(None), object)
        or issubclass(kind, _UNCHANGING)
        or kind.__module__.partition(".")[0] in ("uuid", "pathlib", "ipaddress")
    )


def any_mutable(values: Sequence[Any]) -> bool:
    level = values
    while kinds := {kind for kind in set(map(type, level)) - SCALARS if not is_unchanging(kind)}:
        if not all(issubclass(kind, tuple) for kind in kinds):
            return True
        level = list(chain.from_iterable(compress(level, map(kinds.__contains__, map(type, level)))))
    return False


def shared(rows: list[Any]) -> Sequence[Any]:
    """For a batch in which a record may come more than once."""
    return SharedRows(rows) if any_mutable(rows) else rows


def own_copy(record: Any) -> Any:
    try:
        return _copy(record)
    except RecursionError:  # It holds a cycle.
        return copy.deepcopy(record)


def _copy(value: Any) -> Any:
    """`copy.deepcopy` for the usual kinds of record, in a tenth of its time."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is tuple:
        return value if SCALARS.issuperset(map(type, value)) else tuple(map(_copy, value))
    if kind is list:
        return value.copy() if SCALARS.issuperset(map(type, value)) else list(map(_copy, value))
    if kind is dict:
        if SCALARS.issuperset(map(type, value.values())):
            return value.copy()
        return dict(zip(value, map(_copy, value.values()), strict=True))
    if is_unchanging(kind):
        return value
    if _is_only_attributes(kind):
        if not vars(value):  # It may be a sentinel.
            return value
        twin = object.__new__(kind)
        vars(twin).update(_copy(vars(value)))
        return twin
    try:
        return copy.deepcopy(value)
    except TypeError:  # A lock or a connection is a live thing, and not data.
        return value


@by_class
def _is_only_attributes(kind: Any) -> bool:
    special = ("__new__", "__slots__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__")
    return not any(vars(base).get(name) for base in kind.__mro__[:-1] for name in special) and bool(
        kind.__dictoffset__
    )
