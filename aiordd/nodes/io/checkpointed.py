"""A dataset read back from a checkpoint."""

from collections.abc import Sequence
from typing import Any, TypeVar

from aiordd.core.node_state import Partition
from aiordd.formats.checkpoints import CheckpointInputFormat, part_files, read_manifest
from aiordd.formats.input import FileSplit
from aiordd.fs.addresses import Address
from aiordd.fs.filesystems import File, Location
from aiordd.nodes.io.file_partitions import FilePartition
from aiordd.nodes.io.files import SplitsNode

T = TypeVar("T")


class CheckpointNode(SplitsNode[T]):
    """A partition for each part file. It has no parents, so the lineage ends here."""

    def __init__(self, address: Address, classes: Sequence[type]) -> None:
        records = CheckpointInputFormat(classes)
        super().__init__([address], records)
        self.classes = list(records.classes.values())

    async def get_partitions(self) -> Sequence[Partition]:
        location = await self._addresses[0].locate()
        return await self.partitions_in(location, await read_manifest(location))

    @staticmethod
    async def partitions_in(location: Location, manifest: Any) -> list[Partition]:
        files = await part_files(location, manifest)
        return [FilePartition(index, [FileSplit(file, 0, file.size)]) for index, file in enumerate(files)]

    async def files_read(self) -> Sequence[File]:
        partitions: Sequence[Any] | None = self.node_state.partitions
        return await self.files_now() if partitions is None else [p.splits[0].file for p in partitions]
