"""A dataset read from files through an InputFormat: the job of Spark's HadoopRDD."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any, TypeVar

from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode
from aiordd.core.errors import log
from aiordd.core.lifetimes import close_quietly
from aiordd.core.lineage import partitions_of
from aiordd.core.node_state import Partition
from aiordd.core.scan import Scan
from aiordd.core.task import InputFile, TaskContext
from aiordd.formats.input import FileSplit, InputFormat
from aiordd.formats.key_value_folders import FolderColumns
from aiordd.fs.addresses import Address
from aiordd.fs.filesystems import KB, MB, File, Location
from aiordd.fs.listing import list_files
from aiordd.fs.table_logs import Logs, committed_files
from aiordd.nodes.io.file_partitions import FilePartition, default_count, partitions_for
from aiordd.nodes.io.file_progress import SplitsProgress

T = TypeVar("T")

SMALL_FILE, _FETCHED_BYTES = 128 * KB, 4 * MB


class SplitsNode(BuiltinNode[T]):
    """Reads FilePartitions in tasks, through an InputFormat. Subclasses say what the partitions are."""

    _recursive = False

    def __init__(self, addresses: Sequence[Address], input_format: InputFormat[Any], with_path: bool = False):
        self._addresses = addresses
        self.input_format = input_format
        self.with_path = with_path
        self.has_fields = input_format.reads_folder_columns or input_format.has_fields
        self._folder_columns = FolderColumns()
        self.local_paths = [str(address) for address in addresses if address.is_local]
        if any(address.in_process for address in addresses):
            self.on = "loop"

    @property
    def indeterminate(self) -> bool:
        return False

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool:
        return self.takes_scans and self.input_format.gives_columns(scan)

    def estimated_size(self, parents: Sequence[int]) -> int:
        return sum(
            piece.length for p in partitions_of(self) for piece in p.splits if isinstance(piece, FileSplit)
        )

    async def _files_at(self, location: Location, logs: Logs) -> list[File] | None:
        descends = self.input_format.reads_folder_columns
        return await list_files(location, logs, recursive=self._recursive, key_value_folders=descends)

    def _completed(self, batch: Sequence[Any], file: File) -> Sequence[Any]:
        return self._folder_columns.added(batch, file)

    async def files_now(self) -> Sequence[File]:
        """What a new listing finds, for a checkpoint to compare with the files that it was made from."""

        async def existing(logs: Logs, address: Address) -> list[File]:
            with suppress(FileNotFoundError):
                return await self._files_at(await address.locate(), logs) or []
            return []

        return await committed_files(existing, self._addresses)

    async def preferred_locations(self, split: FilePartition) -> Sequence[str]:
        hosts = Counter(host for piece in split.splits for host in getattr(piece, "hosts", ()))
        return [host for host, _ in hosts.most_common(3)]

    async def compute_batches(self, split: FilePartition, task: TaskContext) -> Batches[T]:
        reading, progress = task.reading(self, split), SplitsProgress(split.splits)
        input_format = self.input_format
        if self.scan != Scan() and "scans_from" in vars(type(input_format)) and not self.with_path:
            input_format = copy.copy(input_format)
            input_format.scan, input_format.folder_columns = self.scan, self._folder_columns
        for pieces in _fetched_together(split.splits):
            for piece in map(progress.begin, await _with_small_files_fetched(pieces)):
                if isinstance(piece, FileSplit):
                    task.input_file = InputFile(piece.file.path, piece.start, piece.length)
                batches = input_format.read_batches(piece, task)
                try:
                    async for batch in batches:
                        task.metrics.records_read += len(batch)
                        reading.made = progress.share()
                        if self.input_format.reads_folder_columns:
                            batch = self._completed(batch, piece.file)
                        yield list(zip(repeat(piece.path), batch)) if self.with_path else batch  # type: ignore[arg-type]
                        del batch
                finally:
                    await close_quietly(batches)
                if isinstance(piece, FileSplit):
                    task.metrics.bytes_read += piece.length


class FilesNode(SplitsNode[T]):
    """The files at `addresses`, listed once by the driver. It tells a checkpoint which they were."""

    def __init__(
        self,
        addresses: Sequence[Address],
        input_format: InputFormat[Any],
        min_partitions: int | None,
        parallelism: int,
        *,
        recursive: bool = False,
        ignore_missing: bool = False,
        ignore_empty_splits: bool = True,
        with_path: bool = False,
    ) -> None:
        super().__init__(addresses, input_format, with_path)
        self._min_partitions = min_partitions
        self._parallelism = parallelism
        self._recursive = recursive
        self._ignore_missing = ignore_missing
        self._drops_empty = ignore_empty_splits and not input_format.reads_empty_files
        # Kept, since a format's splits need not name their files. It stays in the driver.
        self._listed: list[File] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listed": None}

    async def get_partitions(self) -> Sequence[Partition]:
        self._listed = files = await committed_files(self._list, self._addresses)
        size = sum(file.size for file in files)
        # Not inherited: a subclass expects lists of whole records from its base.
        least = vars(type(self.input_format)).get("scans_from")
        self.takes_scans = least is not None and size >= least and not self.with_path
        wanted = self._min_partitions or default_count(size, self._parallelism)
        splits = await self.input_format.get_splits(files, wanted)
        if self.with_path and not all(hasattr(split, "path") for split in splits):
            raise TypeError("with_path=True needs splits that have a path, as FileSplits do")
        if self._drops_empty:
            splits = [s for s in splits if not isinstance(s, FileSplit) or s.length or not s.file.seekable]
        return await partitions_for(splits, wanted, self._parallelism)

    async def _list(self, logs: Logs, address: Address) -> list[File]:
        files = await self._files_at(location := await address.locate(), logs)
        if files and self.input_format.reads_folder_columns:
            self._folder_columns.add(location.name, files)
        if files is None:
            if not self._ignore_missing:
                raise FileNotFoundError(
                    f"no file matches {address}. Give several paths as a list; if this one may be absent, "
                    "pass ignore_missing=True."
                )
            log.warning("no file matches %s, so nothing is read from it", address)
        return files or []

    async def files_read(self) -> Sequence[File]:
        if self._listed is None:  # A function holds this RDD, and has yet to use it.
            return await self.files_now()
        await self.get_partitions()
        return self._listed


def _fetched_together(splits: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Few at first, for a reader that wants only some records."""
    largest = min(max(split.length for split in splits), SMALL_FILE) if len(splits) > 1 else 0
    start, count = 0, 16
    while start < len(splits):
        yield splits[start : start + count]
        start, count = start + count, min(8 * count, _FETCHED_BYTES // (largest + KB))


async def _with_small_files_fetched(splits: Sequence[Any]) -> Sequence[Any]:
    """Fetches small files whole and together, since waiting for each piece of each would dominate."""
    if type(splits[0]) is not FileSplit:
        return splits
    system, fetched = splits[0].file.system, list(splits)
    # By kind, since each URL of a list has a file system of its own.
    small = {
        i: file
        for i, (file, *_) in enumerate(splits)
        if type(file.system) is type(system) and file.content is None and 0 < file.size <= SMALL_FILE
    }
    if not small:
        return splits
    try:
        contents = await system.read_whole(list(small.values()))
    except Exception:  # Read one by one, the file at fault fails in its turn.
        return splits
    for (i, file), content in zip(small.items(), contents, strict=True):
        fetched[i] = FileSplit(file.holding(content), *splits[i][1:])
    return fetched
