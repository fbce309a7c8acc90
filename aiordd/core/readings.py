"""How far a task has got through each partition that it opens. The driver turns this into progress."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import length_hint
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")


class _Counters(Protocol):
    records_processed: int


class Position(NamedTuple):
    """A `Reading` at one moment."""

    made: float | None
    given: int
    used: int
    latest: int
    queued_after: int | None = None


class Reading:
    """One partition of one node: how much of it the node has made, and how much its reader has used."""

    # The share of the partition that `given` is, from 0 to 1. Only a source knows it before the end.
    made: float | None = None
    # Records that the node has given, and how many of them were in its latest batch.
    given = latest = 0
    # Records that the reader has got, in all and the last time, and how many of the last a loop has taken.
    passed = held = looped = 0
    # Set by a reader that knows how many records it has got and not yet finished with.
    unused: Callable[[], int] | None = None
    # Set by a node that reads generators in turn: while others wait for theirs, how many have ended.
    queued_after: Callable[[], int | None] | None = None

    def each(self, batch: Sequence[T]) -> Iterator[T]:
        """Iterates over `batch`, at no cost for each record."""
        records = iter(batch)
        self.unused = partial(length_hint, records)
        return records

    def position(self) -> Position:
        # A reader that counts nothing takes a batch all at once.
        unused = self.unused() if self.unused else self.looped and max(self.held - self.looped, 0)
        queued_after = self.queued_after() if self.queued_after else None
        return Position(self.made, self.given, self.passed - unused, self.latest, queued_after)


class Readings(dict[tuple[int, int], Reading]):
    """A task's readings, by node id and partition index."""

    def __init__(self, counters: _Counters) -> None:
        self._counters = counters
        self._current: Reading | None = None
        self._processed = 0

    def __missing__(self, partition: tuple[int, int]) -> Reading:
        reading = self[partition] = Reading()
        return reading

    def hand_over(self, reading: Reading, count: int) -> Reading | None:
        """The reader gets `count` records. Returns what to `resume` when it comes back for more."""
        earlier = self.resume(reading)
        reading.passed += count
        reading.held, reading.looped = count, 0
        return earlier

    def resume(self, reading: Reading | None) -> Reading | None:
        """Fused loops count their records in one total. From now on, they are those of `reading`."""
        earlier, processed = self._current, self._counters.records_processed
        if earlier is not None:
            earlier.looped += processed - self._processed
        self._current, self._processed = reading, processed
        return earlier

    def positions(self) -> list[tuple[tuple[int, int], Position]]:
        self.resume(self._current)
        return [(partition, reading.position()) for partition, reading in self.items()]
