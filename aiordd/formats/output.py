"""How records become the bytes of a part file."""

from collections.abc import AsyncIterator, Sequence
from typing import Generic, TypeVar

T_contra = TypeVar("T_contra", contravariant=True)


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
