"""Reads a lazy group, such as one of `itertools.groupby`, before its maker moves on and empties it."""

import gc
import itertools
from types import CellType, FrameType, FunctionType
from typing import Any

_GROUP = type(next(itertools.groupby([0]))[1])
# Each gives a stretch of another iterator, and so must be read before that one goes on.
_STRETCHES = (_GROUP, itertools.islice, itertools.takewhile)
_DEEPEST = 6


def read_now(record: Any, source: object, depth: int = 3) -> Any:
    """`record`, with each iterator in it that draws on such a stretch, or on `source`, read to its end."""
    if hasattr(record, "__next__"):
        return iter(list(record)) if _draws_on(record, source) else record
    if not depth:
        return record
    if isinstance(record, tuple):
        return tuple.__new__(type(record), [read_now(member, source, depth - 1) for member in record])
    holder = record if isinstance(record, dict | list) else getattr(record, "__dict__", None)
    if isinstance(holder, dict | list):
        for place, member in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            holder[place] = read_now(member, source, depth - 1)
    return record


def _draws_on(iterator: object, source: object) -> bool:
    level = [iterator]
    for _ in range(_DEEPEST):
        if any(isinstance(held, _STRETCHES) or (source is not None and held is source) for held in level):
            return True
        level = [
            held
            for held in gc.get_referents(*level)
            if hasattr(type(held), "__next__")
            or isinstance(held, CellType | FrameType | FunctionType)
            or (type(held) is tuple and len(held) < 16)
        ]
    return False
