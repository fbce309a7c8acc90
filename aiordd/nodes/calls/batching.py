"""The batches that `map_batches` and `foreach_batch` call their function with."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import Any

from aiordd.core.arguments import positive_number, whole_number
from aiordd.core.batches.streams import Batches
from aiordd.core.lifetimes import stop
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.conversion import table_of
from aiordd.formats.arrow.schemas import known_types
from aiordd.nodes.io.tables import RecordBatches, TableReader, in_one_piece
from aiordd.nodes.narrow.reshaping import Chunks
from aiordd.nodes.unary import beside


def batches_of(parent: Node[Any], size: int, format: str, max_wait: float | None) -> Node[Any]:
    if format not in ("list", "arrow"):
        raise ValueError(f'format must be "list" or "arrow", not {format!r}')
    size = whole_number("size", size)
    if max_wait is not None:
        return TimedBatches(parent, size, positive_number("max_wait", max_wait), format == "arrow")
    return (RecordBatches if format == "arrow" else Chunks)(parent, size)


class TimedBatches(TableReader[Any]):
    """Each record is a batch, which goes when it has `size` records or its first has waited `max_wait`."""

    # Where a batch ends depends on timing.
    indeterminate = True
    mixes_files = True
    drains = True

    def __init__(self, parent: Node[Any], size: int, max_wait: float, as_arrow: bool) -> None:
        super().__init__(parent, beside(parent), needs_types=as_arrow)
        self.size, self.max_wait, self.as_arrow = size, max_wait, as_arrow

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        size, deadline = self.size, 0.0
        pending: list[Any] = []
        # The read is a task that outlives a deadline, since to cancel it would be to cancel the source.
        reading: asyncio.Future[Sequence[Any] | None] | None = None
        async with self.read(split, task) as batches:
            try:
                while True:
                    reading = reading or asyncio.ensure_future(anext(batches, None))
                    await asyncio.wait([reading], timeout=deadline - monotonic() if pending else None)
                    if reading.done():
                        if pending and reading.exception():  # A live source cannot give these again.
                            yield [self._formed(pending)]
                        if (batch := reading.result()) is None:
                            break
                        if not pending or len(pending) + len(batch) >= size:
                            deadline = monotonic() + self.max_wait
                        pending += batch
                        reading = None
                    due = len(pending) - (len(pending) % size if monotonic() < deadline else 0)
                    if due:
                        yield [self._formed(pending[start : start + size]) for start in range(0, due, size)]
                        del pending[:due]
            finally:
                if reading is not None:
                    await stop(reading)
        if pending:
            yield [self._formed(pending)]

    def _formed(self, records: list[Any]) -> Any:
        if not self.as_arrow:
            return records
        return in_one_piece(table_of(records, None, known_types(*self.source_schemas)))
