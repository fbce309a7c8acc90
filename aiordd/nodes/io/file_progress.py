"""How far a task has read through its files, whatever their format."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from aiordd.formats.input import FileSplit
from aiordd.fs.filesystems import BUFFER_SIZE, Blocks, File


class _Followed(File):
    """A file that remembers where it was last read."""

    position = 0

    def reached(self, position: int) -> None:
        self.position = position

    async def blocks(self, start: int = 0, end: int | None = None, **options: Any) -> Blocks:
        async with aclosing(super().blocks(start, end, **options)) as blocks:
            async for block in blocks:
                self.position = start = start + len(block)
                yield block


def _length(split: Any) -> int:
    return split.length if isinstance(split, FileSplit) else 0


class SplitsProgress:
    """The share of a partition's bytes that has been read. It stays 0 if their number is unknown."""

    def __init__(self, splits: Sequence[Any]) -> None:
        self._total = sum(map(_length, splits)) or 1
        self._end = 0
        self._followed: Any = None

    def begin(self, split: Any) -> Any:
        """Returns the split to read in place of `split`."""
        self._end += (length := _length(split))
        self._followed = None
        if length > BUFFER_SIZE:
            self._followed = split = split._replace(file=_Followed(*split.file))
        return split

    def share(self) -> float:
        split = self._followed
        unread = 0 if split is None else min(max(split.end - split.file.position, 0), split.length)
        return (self._end - unread) / self._total
