"""The file sources as a checkpoint sees them: each can say which files it reads, and which it would now."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from aiordd.core.node_state import Partition
from aiordd.formats.checkpoints import CheckpointInputFormat, part_files, read_manifest
from aiordd.formats.input import FileSplit
from aiordd.fs.addresses import Address
from aiordd.fs.filesystems import File, Location
from aiordd.fs.listing import list_files
from aiordd.fs.requests import for_each
from aiordd.nodes.io.file_partitions import FilePartition
from aiordd.nodes.io.files import FilesNode, SplitsNode

T = TypeVar("T")


class InputFiles(FilesNode[T]):
    """Remembers its listing, since a format's splits need not name their files."""

    @cached_property
    def _listed(self) -> dict[Address, list[File]]:
        return {}

    async def _list(self, address: Address) -> list[File]:
        self._listed[address] = files = await super()._list(address)
        return files

    async def files_read(self) -> list[File]:
        if not self._listed:  # A function holds this RDD, and has yet to use it.
            return await self.files_now()
        await self.get_partitions()
        return [file for address in self._addresses for file in self._listed[address]]

    async def files_now(self) -> list[File]:
        async def existing(address: Address) -> list[File]:
            with suppress(FileNotFoundError):
                return await list_files(await address.locate(), recursive=self._recursive) or []
            return []

        return [file for found in await for_each(existing, self._addresses) for file in found]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_listed"}


class CheckpointNode(SplitsNode[T]):
    """A dataset read back from a checkpoint. It has no parents, so the lineage ends here."""

    def __init__(self, address: Address, classes: Sequence[type]) -> None:
        records = CheckpointInputFormat(classes)
        super().__init__([address], records)
        self._address = address
        self.classes = list(records.classes.values())

    async def get_partitions(self) -> Sequence[Partition]:
        location = await self._address.locate()
        return await self.partitions_in(location, await read_manifest(location))

    @staticmethod
    async def partitions_in(location: Location, manifest: Any) -> list[Partition]:
        files = await part_files(location, manifest)
        return [FilePartition(index, [FileSplit(file, 0, file.size)]) for index, file in enumerate(files)]

    async def files_read(self) -> Sequence[File]:
        partitions: Sequence[Any] | None = self.node_state.partitions
        return await self.files_now() if partitions is None else [p.splits[0].file for p in partitions]

    async def files_now(self) -> Sequence[File]:
        with suppress(FileNotFoundError):
            return await list_files(await self._address.locate()) or []
        return []
