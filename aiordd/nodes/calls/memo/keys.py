"""The canonical form of a record, which is the same in every process. Stored memos depend on it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from hashlib import sha256
from pathlib import PurePath
from typing import Any
from uuid import UUID

from aiordd.core.classes import by_class

KEY_BYTES = 16
# Such a mapping, as of a query or of headers, may show only one of a name's values in its `items`.
_OF_MULTIDICTS = ("getlist", "get_list", "getall")


def key_of(kind: str, record: object) -> bytes:
    """`kind` counts too, since a `filter` keeps less of a result than a `map` does."""
    return sha256(f"{kind}:{_text(record)}".encode()).digest()[:KEY_BYTES]


def _text(value: object) -> str:
    return _writer(type(value))(value)


def _fields(value: object, names: Iterable[str]) -> str:
    return _text({name: getattr(value, name) for name in names})


_EXACT: dict[type, Callable[[Any], str]] = {
    # Not `repr`, whose escapes follow the version of Unicode.
    **dict.fromkeys([str, bytes, float, complex, bool, type(None)], ascii),
    int: hex,
    bytearray: lambda value: ascii(bytes(value)),
    list: lambda value: f"[{','.join(map(_text, value))}]",
    tuple: lambda value: f"({','.join(map(_text, value))})",
}
_BY_BASE: list[tuple[type, Callable[[Any], str]]] = [
    (
        Mapping,
        lambda value: "{" + ",".join(sorted([f"{_text(k)}:{_text(v)}" for k, v in value.items()])) + "}",
    ),
    (Set, lambda value: f"set({','.join(sorted(map(_text, value)))})"),
    (datetime, lambda value: f"datetime({value.isoformat()},{_text(getattr(value.tzinfo, 'key', None))})"),
    (date, lambda value: f"date({value.isoformat()})"),
    (time, lambda value: f"time({value.isoformat()})"),
    (timedelta, lambda value: f"timedelta({value})"),
    (Decimal, lambda value: f"decimal({value})"),
    (Fraction, lambda value: f"fraction({value})"),
    (UUID, lambda value: f"uuid({value})"),
    (PurePath, lambda value: f"path({_text(str(value))})"),
]


@by_class
def _writer(kind: Any) -> Callable[[Any], str]:
    if kind in _EXACT:
        return _EXACT[kind]
    name = kind.__name__
    if issubclass(kind, Enum):
        # A new member may take the value that `auto()` gave to another.
        return lambda value: f"{name}({_text((value.name, value.value))})"
    if any(hasattr(kind, method) for method in _OF_MULTIDICTS):
        raise TypeError(f"a {name} may hold several values for one name")
    if hasattr(kind, "__pydantic_fields_set__"):
        # Which fields were given counts, since it decides what a partial update sends.
        return lambda value: (
            name + _text((dict(iter(value)), value.__pydantic_fields_set__, value.__pydantic_private__))
        )
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    else:
        names = getattr(kind, "_fields", []) if issubclass(kind, tuple) else []
    if names:
        return lambda value: name + _fields(value, names)
    for base, writer in _BY_BASE:
        if issubclass(kind, base):
            return writer
    raise TypeError(f"a {name} has no form that is the same in every run")
