"""Which file the records that a step has in hand came from, for the note on its error.

That is not always the file being read, since a step may read ahead in an asyncio task of its own. So each
asyncio task has its own answer. Where there is none, the file is known only if there has been just one.
"""

from contextvars import ContextVar
from typing import TypeVar

from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import close_quietly

T = TypeVar("T")

_in_hand: ContextVar[tuple[object, str | None]] = ContextVar("aiordd_record_file", default=(None, None))


class RecordFiles:
    """Each `TaskContext` has one."""

    _only: str | None = None
    _has_begun = False

    def arrive(self, path: str | None) -> None:
        """Records of `path` come into the task; None if they may be of any file."""
        self._only = None if self._has_begun and path != self._only else path
        self._has_begun = True
        self.in_hand = path

    @property
    def in_hand(self) -> str | None:
        owner, path = _in_hand.get()
        # A job that a step starts inherits that step's variables.
        return path if owner is self and path else self._only

    @in_hand.setter
    def in_hand(self, path: str | None) -> None:
        _in_hand.set((self, path))

    async def mixed(self, batches: Batches[T]) -> Batches[T]:
        """For a node that holds records, so that what it gives or raises may be of an earlier file."""
        try:
            async for batch in batches:
                reading, self.in_hand = self.in_hand, None
                yield batch
                del batch
                self.in_hand = reading
        finally:
            self.in_hand = None
            await close_quietly(batches)
