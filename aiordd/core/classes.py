"""Remembers what has been found out about a class, since records of one class come by the million."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=256)(function)
