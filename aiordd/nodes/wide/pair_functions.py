"""The small functions from which the keyed and set operations are put together."""

import copy
from collections.abc import Callable, Sequence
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


def starting_from(zero: Any, add: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """A function that adds a value to a fresh copy of `zero`."""
    kept = copy.deepcopy(zero)
    if kept is zero:
        return lambda value: add(kept, value)
    if type(kept) in (list, set, dict) and not kept:
        empty = type(kept)
        return lambda value: add(empty(), value)
    return lambda value: add(copy.deepcopy(kept), value)
