"""How records become the bytes of a part file."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from aiordd.core.batches.streams import Batches
from aiordd.core.task import TaskContext
from aiordd.fs.filesystems import File

T_contra = TypeVar("T_contra", contravariant=True)
Overwrite: TypeAlias = bool | Literal["partitions"]


class OutputFormat(Generic[T_contra]):
    """A way to write files. Subclasses define `encode`, or `write` if a file has a header or a footer.

    Pass one to `rdd.save_as_hadoop_file`, which compresses, stores and commits the bytes. It runs in
    a worker, on a copy of the format.
    """

    # Ends the names of the part files, before the extension of their compression.
    extension = ""
    # False if the format compresses inside its files, so that they must not be compressed again.
    compressible = True
    # False if a partition for which `write` gives no bytes should have no file.
    writes_empty_files = True

    def encode(self, records: Sequence[T_contra]) -> bytes:
        """The bytes of a batch of records, which is never empty."""
        raise NotImplementedError(f"{type(self).__name__} must define encode or write")

    async def write(self, batches: AsyncIterator[Sequence[T_contra]]) -> AsyncIterator[bytes]:
        """An async generator of one file's bytes, given one partition's batches."""
        async for batch in batches:
            yield self.encode(batch)


class TableOutputFormat(OutputFormat[Any]):
    """A format whose part files must all have one schema. `write` may be given `Columns` batches.

    Each file is written by a copy of the format. If the parts' schemas differ, the save finds the `widest`,
    and writes those that lack it again from `read_back`.
    """

    writes_empty_files = False
    # Whether it writes through Arrow, and so gains from any source that can give columns.
    is_columnar = False
    # In the format's own encoding. Before `write`, the one to use, or None to go by the records. After it,
    # the one that was used. With a schema and no records, `write` gives a file of no rows.
    schema: bytes | None = None
    # Set by a `write` that stopped early, since these batches and the rest need a file of a wider schema.
    unwritten: Sequence[Sequence[Any]] = ()
    # The packed Arrow schemas of the sources, where the records still have their columns.
    source_schemas: Sequence[bytes] = ()
    # The columns that the file's folders stand for, which its batches no longer have.
    folder_keys: Sequence[str] = ()
    # A one-row batch of them for each way that they were typed, since 1 and "1" name the same folder.
    folder_rows: Sequence[Sequence[Any]] = ()

    def widest(self, schemas: Sequence[bytes], existing: bytes | None) -> bytes:
        """One schema for all of these, beside earlier output with the schema `existing`."""
        raise NotImplementedError

    def schema_of_nothing(self) -> bytes | None:
        """The schema of an empty result, if one is known."""
        raise NotImplementedError

    async def schema_in(self, file: File) -> bytes | None:
        """The schema of a file of earlier output."""
        raise NotImplementedError

    def read_back(self, file: File, task: TaskContext) -> Batches[Any]:
        raise NotImplementedError
