"""How files are cut into splits, and how a split becomes records."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from aiordd.core.batches.streams import Batches, batched_from, unbatched
from aiordd.core.pacing import Pacer
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext
from aiordd.formats.key_value_folders import FolderColumns
from aiordd.fs.compression import codec_of, decompressed
from aiordd.fs.filesystems import BUFFER_SIZE, Blocks, File, HostedRange
from aiordd.fs.requests import for_each

T_co = TypeVar("T_co", covariant=True)

MAX_RECORD_SIZE = "256MB"
# A file's last split may be this much larger than the rest, rather than leave a sliver.
_SLOP = 1.1


class FileSplit(NamedTuple):
    """`length` stored bytes of `file` from `start`, and the hosts that hold them."""

    file: File
    start: int
    length: int
    hosts: Sequence[str] = ()

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def is_whole_file(self) -> bool:
        return self.length == self.file.size


class InputFormat(Generic[T_co]):
    """A way to read files. Subclasses define `get_splits`, and `read` or `read_batches`.

    Pass one to `ctx.hadoop_file`. Reading runs in a worker, on copies of the format and the split.
    """

    # Whether a file of no bytes still gives a record.
    reads_empty_files = False
    # Whether it reads inside `key=value` folders, whose names then give each dict those columns.
    reads_folder_columns = False
    # For aiordd's own formats: the least input at which one gains from a `Scan`. A task's copy is given
    # its scan, and what the folders add to a file's rows.
    scans_from: int | None = None
    has_fields = False
    scan = Scan()
    folder_columns = FolderColumns()

    def gives_columns(self, scan: Scan) -> bool:
        return bool(scan.as_columns)

    async def get_splits(self, files: Sequence[File], min_partitions: int) -> Sequence[Any]:
        """The pieces to read, in order: FileSplits, or anything that can be pickled. It runs on the loop."""
        raise NotImplementedError(f"{type(self).__name__} must define get_splits")

    def read(self, split: Any, task: TaskContext) -> AsyncIterator[T_co]:
        """An async generator of one split's records."""
        return unbatched(self.read_batches(split, task))

    def read_batches(self, split: Any, task: TaskContext) -> Batches[T_co]:
        """An async generator of lists of records; faster than `read`, which it replaces."""
        if type(self).read is InputFormat.read:
            raise NotImplementedError(f"{type(self).__name__} must define read or read_batches")
        return batched_from(f"{type(self).__name__}.read", self.read(split, task))


class FileInputFormat(InputFormat[T_co]):
    """Cuts files into FileSplits by Hadoop's rule. Subclasses define `read` or `read_batches`.

    A split may begin and end inside a record. Set `splittable` to False to get each file whole.
    """

    splittable = True
    min_split_size = 1
    buffer_size = BUFFER_SIZE

    def is_splittable(self, file: File) -> bool:
        return self.splittable and file.seekable and codec_of(file.path) is None

    async def get_splits(self, files: Sequence[File], min_partitions: int) -> Sequence[FileSplit]:
        goal = sum(file.size for file in files) // min_partitions
        splits, pacer = [], Pacer()
        hosted = [file for file in files if file.system.knows_hosts]
        ranges = await for_each(lambda file: file.system.hosted_ranges(file), hosted) if hosted else []
        ranges_by_path = {file.path: found for file, found in zip(hosted, ranges, strict=True)}
        async for some in pacer.portions(files):
            for file in some:
                hosts = ranges_by_path.get(file.path, ())
                size = max(self.min_split_size, min(goal, file.block_size))
                if file.size <= size or not self.is_splittable(file):
                    splits.append(FileSplit(file, 0, file.size, _main_hosts(hosts, 0, file.size)))
                    continue
                for start, length in _cut(file.size, size):
                    splits.append(FileSplit(file, start, length, _main_hosts(hosts, start, start + length)))
                    await pacer.pause()
        return splits

    def blocks(self, split: FileSplit) -> Blocks:
        """The file's bytes from the split's start to the file's end, decompressed by its extension.

        A reader stops once it has finished the last record that belongs to its split.
        """
        file = split.file
        stored = file.blocks(split.start, likely_end=split.end, size=self.buffer_size)
        return stored if (codec := codec_of(file.path)) is None else decompressed(stored, codec, file.path)


def converted(convert: Callable[[slice], list[T_co]], start: int, end: int) -> Iterator[list[T_co]]:
    """Records converted in bulk. If that fails, those before the first bad one, and then its error."""
    try:
        records = convert(slice(start, end))
    except Exception:
        if end - start <= 1:
            raise
    else:
        yield records
        return
    middle = (start + end) // 2
    yield from converted(convert, start, middle)
    yield from converted(convert, middle, end)


def _cut(total: int, size: int) -> Iterator[tuple[int, int]]:
    start = 0
    while (total - start) / size > _SLOP:
        yield start, size
        start += size
    yield start, total - start


def _main_hosts(ranges: Sequence[HostedRange], start: int, end: int) -> tuple[str, ...]:
    """The hosts of the block that holds most of a split."""
    if not ranges:
        return ()
    best = max(ranges, key=lambda block: min(block.end, end) - max(block.start, start))
    return tuple(host for host in best.hosts if host != "localhost")
