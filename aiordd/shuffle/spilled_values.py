"""The values of a key that had too many to keep in memory."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from operator import gt
from typing import Any

from aiordd.core.batches.refill import mutable_parts
from aiordd.core.batches.sharing import any_mutable
from aiordd.shipping.pickling import dumps
from aiordd.storage.blocks import Extent
from aiordd.storage.codec import decode
from aiordd.storage.workspace import SpillFile

# Enough for a loop that walks from both ends, or looks back.
_OPEN_FRAMES = 4


def _references(values: dict[int, Any]) -> dict[int, list[int]]:
    """How often each value, and each mutable part of it, is referred to."""
    return {
        offset: [sys.getrefcount(value), *map(sys.getrefcount, mutable_parts(value))]
        for offset, value in values.items()
    }


def _any_more(counts: list[int], unheld: list[int]) -> bool:
    """An edit may have added parts, which one holder each does not make held."""
    return any(map(gt, counts, chain(unheld, repeat(min(unheld[2:], default=unheld[-1])))))


class SpilledValues(Sequence[Any]):
    """Reads like a list, from disk, as often as asked. It leaves its worker as a list.

    Edits to its values are kept. A mutable value stays in memory while a reader holds it, and is then
    written back if it has changed.
    """

    def __init__(self, file: SpillFile, frames: Sequence[tuple[Extent, int]]) -> None:
        self._file = file
        self._extents = [extent for extent, _ in frames]
        self._starts = [0, *accumulate(count for _, count in frames)]
        self._open: dict[int, list[Any]] = {}
        # By frame and offset: the mutable values that a reader may hold, and their references before it did.
        self._lent: dict[int, dict[int, Any]] = {}
        self._unheld: dict[int, dict[int, list[int]]] = {}
        self._most_lent = 2 * _OPEN_FRAMES

    def _values(self, frame: int) -> list[Any]:
        if frame not in self._open:
            if len(self._open) >= _OPEN_FRAMES:
                del self._open[next(iter(self._open))]
            if len(self._lent) > self._most_lent:
                self._write_back()
            self._open[frame] = self._read(frame)
        return self._open[frame]

    def _read(self, frame: int) -> list[Any]:
        values: list[Any] = decode(self._file.read(self._extents[frame]))[2::3]
        if not any_mutable(values):
            return values
        fresh = dict(enumerate(values))
        del values
        self._unheld[frame] = _references(fresh) | self._unheld.get(frame, {})
        self._lent[frame] = fresh | self._lent.get(frame, {})
        return list(self._lent[frame].values())

    def _write_back(self) -> None:
        for frame in self._lent.keys() - self._open.keys():
            lent, unheld = self._lent.pop(frame), self._unheld.pop(frame)
            if held := [n for n, counts in _references(lent).items() if _any_more(counts, unheld[n])]:
                self._lent[frame] = {offset: lent[offset] for offset in held}
                self._unheld[frame] = {offset: unheld[offset] for offset in held}
            rows = decode(self._file.read(self._extents[frame]))
            before = dumps(rows)
            for offset in lent:
                rows[3 * offset + 2] = lent[offset]
            if (after := dumps(rows)) != before:
                self._extents[frame] = self._file.append(after)
        self._most_lent = 2 * max(len(self._lent), _OPEN_FRAMES)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._values, range(len(self._extents))))

    def __reversed__(self) -> Iterator[Any]:
        return chain.from_iterable(map(reversed, map(self._values, reversed(range(len(self._extents))))))

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return list(map(self.__getitem__, position))
        frame = bisect_right(self._starts, position) - 1
        return self._values(frame)[position - self._starts[frame]]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError(_not_a_list("assigned to"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_not_a_list(f"used with .{name}"))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SpilledValues):
            return NotImplemented
        return len(self) == len(other) and all(a is b or a == b for a, b in zip(self, other, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, islice(self, 5)))
        return f"[{shown}]" if len(self) <= 5 else f"[{shown}, ... {len(self):,} values]"


def _not_a_list(use: str) -> str:
    return f"this group has spilled to disk, so it cannot be {use}. Take list(group), if that fits in memory."
