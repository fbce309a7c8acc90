"""Holds a reducer's input while it finds out whether all of it fits in one array."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeAlias

from aiordd.core.batches.arrays import Array, end_to_end, require, tuple_of
from aiordd.core.batches.conversion import from_python
from aiordd.core.batches.pairs import Pairs, as_pairs
from aiordd.core.batches.vector import Vector
from aiordd.core.task import TaskContext
from aiordd.shuffle.columns.keys import pairs_in
from aiordd.storage.memory import MemoryReservation
from aiordd.storage.workspace import Workspace

AnyPairs: TypeAlias = AsyncIterator[Pairs | Vector]
Arrays: TypeAlias = AsyncGenerator[Array, None]
# Takes all the pairs of each input.
OnColumns: TypeAlias = Callable[[list[Array]], Awaitable[Array]]


def column_room(task: TaskContext) -> int:
    """The most bytes that one operator holds as arrays. Its kernels need a few times as much."""
    return Workspace.of(task).memory_pool.size // 8


class Gathered:
    """If its pairs turn out not to suit columns, `rows` gives them to the code for rows, which can spill."""

    def __init__(self, incoming: AnyPairs, reservation: MemoryReservation, side: int = 0) -> None:
        self._incoming, self._reservation, self._side = incoming, reservation, side
        self._held: deque[Pairs | Vector] = deque()
        self._size = 0
        self.is_whole = False
        # What came before the pairs that are held.
        self.spilled: Arrays | None = None

    async def fill(self, room: int) -> bool:
        """Reads until more than `room` bytes are held. Says whether that was all."""
        while not self.is_whole and self._size <= room:
            if (batch := await anext(self._incoming, None)) is None:
                self.is_whole = True
                break
            self._held.append(batch)
            size = batch.size if isinstance(batch, Pairs) else batch.array.nbytes
            self._size += size + 1
            if self._reservation.must_spill(size):
                break
        return self.is_whole

    async def has_columns(self) -> bool:
        await self.fill(0)
        return bool(self._held) and isinstance(self._held[0], Vector)

    def array(self) -> Array:
        """What is held. Rows among it are converted, if they can be."""
        seen: set[int] = set()
        arrays = [
            it.array
            if isinstance(it, Vector)
            else pairs_in(tuple_of([from_python(it.keys), from_python(it.values, seen)]))
            for it in self._held
        ]
        require(arrays and all(array.type == arrays[0].type for array in arrays))
        return end_to_end(arrays)

    def clear(self) -> None:
        self._held.clear()
        self._size = 0

    async def arrays(self, room: int) -> Arrays:
        """All its pairs, in arrays of one type. Each is held until the next is asked for."""
        kind = None
        while not await self.fill(room) or self._held:
            array = self.array()
            require(kind is None or kind == array.type)
            kind = array.type
            yield array
            del array
            self.clear()
            self._reservation.spilled()

    async def _batches(self) -> AsyncGenerator[Pairs | Vector, None]:
        if self.spilled is not None:
            async with aclosing(self.spilled):
                async for array in self.spilled:
                    yield Vector(array)
        while self._held:
            yield self._held.popleft()
        async for batch in self._incoming:
            yield batch

    async def rows(self) -> AsyncGenerator[Pairs, None]:
        self._reservation.release()
        async with aclosing(self._batches()) as batches:
            async for batch in batches:
                for pairs in as_pairs(batch):
                    pairs.side = self._side
                    yield pairs
