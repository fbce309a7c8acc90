"""Records that hold one mutable object still share it if they are pickled together, and not if they are not.

So an edit would reach more or fewer records, depending on where frames end. In a task that may edit, each
record gets a copy of a small object. A large one, such as a lookup table, stays shared and must not change.
"""

import gc
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import compress
from typing import Any

from aiordd.core.batches.refill import can_be_edited
from aiordd.core.batches.sharing import SCALARS, any_mutable, own_copy
from aiordd.shipping.pickling import dumps

_LARGEST_COPIED = 16 * 1024


def _containers(values: list[Any]) -> Iterable[Any]:
    kinds = set(filter(can_be_edited, set(map(type, values)) - SCALARS))
    return compress(values, map(kinds.__contains__, map(type, values))) if kinds else ()


def _repeated(records: list[Any]) -> dict[int, Any]:
    """By id, the mutable objects that are held more than once. It takes a whole level at a time."""
    seen: set[int] = set()
    repeated: dict[int, Any] = {}
    level = records
    while level := list(_containers(level)):
        ids = set(map(id, level))
        if len(ids) < len(level) or not seen.isdisjoint(ids):
            counts, by_id = Counter(map(id, level)), dict(zip(map(id, level), level, strict=True))
            repeated |= {key: by_id[key] for key, count in counts.items() if count > 1 or key in seen}
            level = [part for key, part in by_id.items() if key not in seen]
        seen |= ids
        level = gc.get_referents(*level)
    return {key: part for key, part in repeated.items() if any_mutable([part])}


def _held_by(record: Any, skipped: set[int]) -> set[int]:
    held: set[int] = set()
    level = [record]
    while level := [part for part in _containers(level) if id(part) not in held]:
        held.update(map(id, level))
        level = gc.get_referents(*(part for part in level if id(part) not in skipped))
    return held


class SharedObjects:
    """One task's."""

    def __init__(self) -> None:
        # Large objects, each with its checksum.
        self._watched: list[tuple[Any, int]] = []
        self._next_sweep = 0

    def part(self, records: list[Any]) -> list[Any]:
        if not (repeated := _repeated(records)):
            return records
        large = {key for key, part in repeated.items() if len(dumps(part)) > _LARGEST_COPIED}
        held = [_held_by(record, large).intersection(repeated) for record in records]
        shared = {key for key, count in Counter(key for keys in held for key in keys).items() if count > 1}
        if large.isdisjoint(shared):
            return [
                it if shared.isdisjoint(keys) else own_copy(it)
                for it, keys in zip(records, held, strict=True)
            ]
        if len(self._watched) > self._next_sweep:
            self.verify()
        self._watched += [(repeated[key], zlib.crc32(dumps(repeated[key]))) for key in shared]
        return records

    def verify(self) -> None:
        """It then forgets the objects that no record holds any more."""
        for part, checksum in self._watched:
            if zlib.crc32(dumps(part)) != checksum:
                raise ValueError(
                    f"a function edited a large {type(part).__name__} that several records hold, so only "
                    "some would show the edit. Edit a copy, or give each record its own."
                )
        alone = (object(), 0)
        unheld = sys.getrefcount(alone[0])
        self._watched = [entry for entry in self._watched if sys.getrefcount(entry[0]) > unheld]
        self._next_sweep = 2 * len(self._watched)
