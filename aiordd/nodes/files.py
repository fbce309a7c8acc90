"""A dataset read from files through an InputFormat: the job of Spark's HadoopRDD."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeVar

from aiordd.core.batches import Batches
from aiordd.core.errors import log
from aiordd.core.lifetimes import close_quietly
from aiordd.core.lineage import partitions_of
from aiordd.core.node import Node, Partition
from aiordd.core.pacing import Pacer
from aiordd.core.task import InputFile, TaskContext
from aiordd.formats.input import FileSplit, InputFormat
from aiordd.storage.addresses import Address
from aiordd.storage.filesystems import BLOCK_SIZE, KB, File, for_each
from aiordd.storage.listing import list_files

T = TypeVar("T")

# Less input than this does not pay for another task.
_WORTH_A_TASK = 128 * KB
# Up to this many splits, each is a partition, as in Spark.
_FEW_SPLITS = 64
# What opening a file costs, as a number of bytes read.
_OPENING = 16 * KB
_SMALL_FILE, _FETCHED_TOGETHER = 128 * KB, 64


@dataclass(frozen=True)
class FilePartition(Partition):
    splits: Sequence[Any]


class SplitsNode(Node[T]):
    """Reads FilePartitions. Subclasses say what they are."""

    def __init__(self, addresses: Sequence[Address], input_format: InputFormat[Any], with_path: bool = False):
        self.input_format = input_format
        self.with_path = with_path
        self.local_paths: Sequence[str] = [str(address) for address in addresses if address.is_local]
        if any(address.in_process for address in addresses):
            self.on = "loop"

    @property
    def indeterminate(self) -> bool:
        return False

    def size_hint(self, parents: Sequence[int]) -> int:
        return sum(
            piece.length for p in partitions_of(self) for piece in p.splits if isinstance(piece, FileSplit)
        )

    async def preferred_locations(self, split: FilePartition) -> Sequence[str]:
        hosts = Counter(host for piece in split.splits for host in getattr(piece, "hosts", ()))
        return [host for host, _ in hosts.most_common(3)]

    async def compute_batches(self, split: FilePartition, task: TaskContext) -> Batches[T]:
        async with aclosing(_with_small_files_fetched(split.splits)) as pieces:
            async for piece in pieces:
                if isinstance(piece, FileSplit):
                    task.input_file = InputFile(piece.path, piece.start, piece.length)
                batches = self.input_format.read_batches(piece, task)
                try:
                    async for batch in batches:
                        task.metrics.records_read += len(batch)
                        yield list(zip(repeat(piece.path), batch)) if self.with_path else batch  # type: ignore[arg-type]
                finally:
                    await close_quietly(batches)
                if isinstance(piece, FileSplit):
                    task.metrics.bytes_read += piece.length


class FilesNode(SplitsNode[T]):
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
        self._addresses = addresses
        self._min_partitions = min_partitions
        self._parallelism = parallelism
        self._recursive = recursive
        self._ignore_missing = ignore_missing
        self._drops_empty = ignore_empty_splits and not input_format.reads_empty_files

    async def get_partitions(self) -> Sequence[Partition]:
        files = [file for found in await for_each(self._list, self._addresses) for file in found]
        wanted = self._min_partitions or _default_partitions(sum(f.size for f in files), self._parallelism)
        splits = await self.input_format.get_splits(files, wanted)
        if self.with_path and not all(hasattr(split, "path") for split in splits):
            raise TypeError("with_path=True needs splits that have a path, as FileSplits do")
        if self._drops_empty:
            splits = [s for s in splits if not isinstance(s, FileSplit) or s.length or not s.file.seekable]
        few = max(wanted, 4 * self._parallelism)
        if len(splits) > max(few, _FEW_SPLITS) and all(isinstance(split, FileSplit) for split in splits):
            groups = await _packed(splits, few)
        else:
            groups = [[split] for split in splits]
        return [FilePartition(index, group) for index, group in enumerate(groups)]

    async def _list(self, address: Address) -> list[File]:
        files = await list_files(await address.locate(), recursive=self._recursive)
        if files is None:
            if not self._ignore_missing:
                raise FileNotFoundError(
                    f"no file matches {address}. Give several paths as a list; if this one may be absent, "
                    "pass ignore_missing=True."
                )
            log.warning("no file matches %s, so nothing is read from it", address)
        return files or []


def _default_partitions(size: int, parallelism: int) -> int:
    # Whole rounds, so that no worker is left alone with a last split.
    rounds = -(-size // (parallelism * BLOCK_SIZE))
    return max(1, min(rounds * parallelism, size // _WORTH_A_TASK))


async def _packed(splits: Sequence[FileSplit], count: int) -> list[list[FileSplit]]:
    """Groups neighbouring small files, keeping the order. The splits of a larger file stay apart."""
    capacity = min(BLOCK_SIZE, sum(split.length + _OPENING for split in splits) // count)
    groups: list[list[FileSplit]] = []
    room, pacer = 0, Pacer()
    for split in splits:
        cost = split.length + _OPENING if split.is_whole_file else capacity
        if cost > room:
            groups.append([])
            room = capacity
        groups[-1].append(split)
        room -= cost
        await pacer.pause()
    return groups


async def _with_small_files_fetched(splits: Sequence[Any]) -> AsyncGenerator[Any, None]:
    """Fetches a packed partition's small files many at a time, since waiting for each would dominate."""
    for start in range(0, len(splits), _FETCHED_TOGETHER):
        group = list(splits[start : start + _FETCHED_TOGETHER])
        if len(group) > 1:
            system = group[0].file.system
            small = [
                i for i, s in enumerate(group) if s.file.system is system and 0 < s.file.size <= _SMALL_FILE
            ]
            contents = await system.read_whole([group[i].file for i in small])
            for i, content in zip(small, contents, strict=True):
                group[i] = _copy(group[i], file=_copy(group[i].file, content=content))
        for split in group:
            yield split


def _copy(original: T, **changes: Any) -> T:
    """`dataclasses.replace` would cost as much as reading a small file."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy
