"""Finds each record's windows beside the step that makes it, so that the driver handles only frames."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from aiordd.core.batches.streams import Batches
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.pacing import SLICE
from aiordd.core.task import TaskContext
from aiordd.nodes.unary import Unary, beside
from aiordd.nodes.windows.times import FOREVER, TimeKind, Windowing, in_microseconds, kind_of
from aiordd.storage.codec import Framer

_PORTION = 512


class Assigned(NamedTuple):
    """Records of one partition that belong to the windows `first` to `last`."""

    partition: int
    # The partition's greatest time so far. One with no records says that it has begun, or ended.
    newest: int
    kind: TimeKind = "numbers"
    first: int = 0
    last: int = 0
    frame: bytes = b""
    records: int = 0


class AssignWindows(Unary[Assigned]):
    """Without a function, it only makes frames, and the driver gives them the time of their arrival."""

    # What it gives depends on where batches end.
    indeterminate = True
    drains = True

    def __init__(self, parent: Node[Any], windowing: Windowing, time: Callable[[Any], Any] | None) -> None:
        super().__init__(parent, on=beside(parent))
        self.windowing = windowing
        self.function = time

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Assigned]:
        framer, time, newest = Framer(seconds=SLICE / 2), self.function, -FOREVER
        kind: TimeKind | None = None
        yield [Assigned(split.index, newest)]
        async with self.read(split, task) as batches:
            async for batch in batches:
                times: list[int] = []
                for start in range(0, len(batch) if time else 0, _PORTION):
                    with task.user_code:
                        given = [time(record) for record in batch[start : start + _PORTION]]
                    kind = kind or kind_of(given[0])
                    times += in_microseconds(given, kind, self.node_state.origin)
                    await task.pause()
                assigned = []
                groups = _groups(batch, times, newest, self.windowing) if time else [(newest, 0, 0, batch)]
                for newest, first, last, records in groups:
                    for frame in framer.frames(records):
                        assigned.append(Assigned(split.index, newest, kind or "numbers", first, last, *frame))
                        await task.pause()
                yield assigned
        yield [Assigned(split.index, FOREVER)]


def _groups(
    records: Sequence[Any], times: list[int], newest: int, windowing: Windowing
) -> Iterator[tuple[int, int, int, Sequence[Any]]]:
    """Groups records by their first and last window, and gives each group after the greatest time so far.

    All groups end before a record that may close a window. So whether a record is late does not depend on
    where a batch ends.
    """
    groups: dict[tuple[int, int], list[Any]] = {}
    closing = windowing.end(windowing.first_open(newest)) + windowing.lateness
    low = high = 0
    for record, time in zip(records, times, strict=True):
        if not low <= time < high:
            if time >= closing:
                yield from ((newest, *span, group) for span, group in groups.items())
                groups, closing = {}, windowing.end(windowing.first_open(time)) + windowing.lateness
            first, last = windowing.first(time), windowing.last(time)
            low = max(windowing.start(last), windowing.end(first - 1))
            high = min(windowing.start(last + 1), windowing.end(first), closing)
            append = groups.setdefault((first, last), []).append
        append(record)
        if time > newest:
            newest = time
    yield from ((newest, *span, group) for span, group in groups.items())
