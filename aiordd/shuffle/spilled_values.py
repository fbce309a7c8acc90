"""The values of a key that had too many to keep in memory."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Any

from aiordd.storage.blocks import Extent
from aiordd.storage.codec import decode
from aiordd.storage.workspace import SpillFile


class SpilledValues(Sequence[Any]):
    """Reads like a list, from disk, as often as asked. It leaves its worker as a list."""

    def __init__(self, file: SpillFile, frames: Sequence[tuple[Extent, int]]) -> None:
        self._file = file
        self._extents = [extent for extent, _ in frames]
        self._starts = [0, *accumulate(count for _, count in frames)]

    def _values(self, extent: Extent) -> list[Any]:
        return decode(self._file.read(extent))[2::3]  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._values, self._extents))

    def __reversed__(self) -> Iterator[Any]:
        return chain.from_iterable(map(reversed, map(self._values, reversed(self._extents))))

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            if position.step > 0:
                return list(islice(self, position.start, position.stop, position.step))
            return list(self)[index]
        frame = bisect_right(self._starts, position) - 1
        return self._values(self._extents[frame])[position - self._starts[frame]]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SpilledValues):
            return NotImplemented
        return len(self) == len(other) and all(a is b or a == b for a, b in zip(self, other, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, islice(self, 5)))
        return f"[{shown}]" if len(self) <= 5 else f"[{shown}, ... {len(self):,} values]"
