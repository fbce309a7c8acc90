"""A batch of records of any one shape, held as one Arrow array: what kernels take and give."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from aiordd.core.batches.arrays import Array, NeedsRowsError, has_union, np, pa, repeated, require
from aiordd.core.batches.batch import Batch
from aiordd.core.batches.conversion import to_python
from aiordd.core.batches.dictionaries import bytes_used, trimmed

# Few enough that the records are still in the CPU's cache when the next step reads them.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 2048, 256 * 1024
# Small enough for a step's kernels to stay within a time slice.
BATCH_BYTES = 2**20
MOST_ROWS = BATCH_BYTES // 8


class Vector(Batch[Any]):
    """Nothing changes `array`. Its rows become records only for a reader that needs them."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def array(self) -> Array:
        return self._array

    @property
    def size(self) -> int:
        """In bytes."""
        return bytes_used(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.as_lists())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Vector(self.array[index])
        return to_python(self.array.slice(range(len(self))[index], 1))[0]

    def in_batches(self, size: int = BATCH_BYTES, most_rows: int = MOST_ROWS) -> "Iterator[Vector]":
        rows = min(max(size * len(self) // max(self.size, 1), 1), most_rows)
        return (self[start : start + rows] for start in range(0, len(self), rows))

    def in_pieces(self) -> "Iterator[Vector]":
        """As many rows at a time as should be made into records."""
        array = self.array
        return Vector(array).in_batches(_BYTES_AT_ONCE, _ROWS_AT_ONCE * (1 if array.type.num_fields else 4))

    def as_lists(self, clock: object = None) -> Iterator[list[Any]]:
        for some in (piece.array for piece in self.in_pieces()):
            try:
                yield to_python(some)
            except ValueError:  # The reader may need only the rows before the one at fault.
                yield from (to_python(some.slice(row, 1)) for row in range(len(some)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (table_bytes(pa.Table.from_arrays([self.array], [""])),)


def table_bytes(table: Any) -> bytes:
    """A pickled slice would hold the whole of what it was cut from."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:
        writer.write_table(trimmed(table))
    data: bytes = sink.getvalue().to_pybytes()
    return data


def table_from(data: bytes) -> Any:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _unpacked(data: bytes) -> Vector:
    return Vector(in_one_piece(table_from(data).column(0)))


def in_one_piece(column: Any) -> Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def picked(batch: Sequence[Any], positions: list[int]) -> Sequence[Any]:
    """The records at `positions`, which may repeat. Those of a vector stay one if they can."""
    if isinstance(batch, Vector) and positions:
        with suppress(NeedsRowsError, pa.ArrowException):
            require(not has_union((rows := batch.array).type))
            return Vector(repeated(rows, np.array(positions)))
        batch = list(batch)
    return [batch[position] for position in positions]
