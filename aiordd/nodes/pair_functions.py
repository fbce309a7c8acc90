"""The small functions from which the keyed and set operations are put together."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

Groups = tuple[Sequence[Any], Sequence[Any]]

_NOBODY = [None]


def as_both(record: Any) -> tuple[Any, Any]:
    return (record, record)


def as_key(record: Any) -> tuple[Any, None]:
    return (record, None)


def first_of(first: Any, second: Any) -> Any:
    return first


def inner(groups: Groups) -> Iterable[tuple[Any, Any]]:
    left, right = groups
    return product(left, right) if type(left) is type(right) is list else _lazy_product(left, right)


def _lazy_product(left: Sequence[Any], right: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    # `product` would read spilled values into memory.
    return ((a, b) for a in left for b in right)


def left_outer(groups: Groups) -> Iterable[tuple[Any, Any]]:
    return inner((groups[0], groups[1] or _NOBODY))


def right_outer(groups: Groups) -> Iterable[tuple[Any, Any]]:
    return inner((groups[0] or _NOBODY, groups[1]))


def full_outer(groups: Groups) -> Iterable[tuple[Any, Any]]:
    return inner((groups[0] or _NOBODY, groups[1] or _NOBODY))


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
