"""The small functions from which the keyed and set operations are put together."""

from collections.abc import Sequence
from typing import Any

Groups = tuple[Sequence[Any], Sequence[Any]]


def as_both(record: Any) -> tuple[Any, Any]:
    return (record, record)


def as_key(record: Any) -> tuple[Any, None]:
    return (record, None)


def with_one(record: Any) -> tuple[Any, int]:
    return (record, 1)


def first_of(first: Any, second: Any) -> Any:
    return first


def only_left(groups: Groups) -> Sequence[Any]:
    return () if groups[1] else groups[0]


def in_both(row: tuple[Any, Groups]) -> bool:
    return len(row[1][0]) > 0 and len(row[1][1]) > 0
