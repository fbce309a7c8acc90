"""PySpark's pickle file: a SequenceFile whose values are Java arrays of pickled lists of records."""

import pickle
import struct
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import cloudpickle

from aiordd.core.arguments import whole_number
from aiordd.core.batches.streams import Batches
from aiordd.core.task import TaskContext
from aiordd.formats.hadoop.sequence_reader import SequenceInputFormat
from aiordd.formats.hadoop.sequence_writer import SequenceOutputFormat
from aiordd.formats.hadoop.writables import INT
from aiordd.formats.input import FileSplit
from aiordd.fs.file_errors import malformed
from aiordd.fs.filesystems import MB

# Java serialisation of a byte[][]: what precedes its length, its first element's, and each later one's.
_ARRAYS = bytes.fromhex("aced0005 7572 0003 5b5b42 4bfd19156767db37 020000 7870")
_FIRST = bytes.fromhex("7572 0002 5b42 acf317f8060854e0 020000 7870")
_LATER = bytes.fromhex("7571 007e0002")


def _elements(array: object) -> Iterator[bytes]:
    if not isinstance(array, bytes) or not array.startswith(_ARRAYS):
        raise ValueError("its values are not pickles; read it with sequence_file")
    position = len(_ARRAYS) + INT.size
    for index in range(INT.unpack_from(array, len(_ARRAYS))[0]):
        prefix = _LATER if index else _FIRST
        start = position + len(prefix) + INT.size
        if not array.startswith(prefix, position):
            raise ValueError("an array of pickles is damaged")
        position = start + max(INT.unpack_from(array, start - INT.size)[0], 0)
        yield array[start:position]
    if position != len(array):
        raise ValueError("an array of pickles has the wrong length")


def _pickles(pairs: Sequence[tuple[Any, Any]], split: FileSplit) -> Iterator[bytes]:
    try:
        for _, array in pairs:
            yield from _elements(array)
    except (ValueError, struct.error) as error:
        raise malformed(split.path, split.start, f"this is not a pickle file: {error}") from None


class PickleInputFormat(SequenceInputFormat):
    """Unpickles the values of a SequenceFile, which runs the user's code."""

    def loads(self, data: bytes) -> Any:
        return pickle.loads(data)

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        async with aclosing(super().read_batches(split, task)) as batches:
            async for pairs in batches:
                records: list[Any] = []
                try:
                    with task.user_code:
                        for data in _pickles(pairs, split):
                            records += self.loads(data)
                except Exception as error:
                    yield records
                    if isinstance(error, pickle.UnpicklingError | EOFError | UnicodeDecodeError):
                        problem = f"a later pickle is damaged: {error}"
                        raise malformed(split.path, split.start, problem) from None
                    raise
                yield records


class PickleOutputFormat(SequenceOutputFormat):
    def __init__(self, batch_size: int = 1024, compression: str | None = None) -> None:
        super().__init__(compression)
        self._batch_size = whole_number("batch_size", batch_size)

    def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        return super().write(self._pairs(batches))

    async def _pairs(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[Sequence[Any]]:
        async for batch in batches:
            yield [
                (None, b"".join((_ARRAYS, INT.pack(1), _FIRST, INT.pack(len(data)), data)))
                for start in range(0, len(batch), self._batch_size)
                for data in self._pickled(list(batch[start : start + self._batch_size]))
            ]

    def dumps_by_value(self, records: list[Any]) -> bytes:
        """For records with what cannot be imported: classes of `__main__`, and lambdas."""
        return bytes(cloudpickle.dumps(records, 5))

    def _pickled(self, records: list[Any]) -> list[bytes]:
        try:
            data = pickle.dumps(records, 5)
        except (pickle.PicklingError, AttributeError, TypeError):
            data = self.dumps_by_value(records)
        if len(data) <= 16 * MB or len(records) == 1:
            return [data]
        # A reader holds one pickle at a time, and refuses one past its max_record_size.
        middle = len(records) // 2
        return self._pickled(records[:middle]) + self._pickled(records[middle:])
