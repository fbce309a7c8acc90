"""A dataset read back from a checkpoint. It has no parents, so the lineage ends here."""

from collections.abc import Sequence
from typing import TypeVar

from aiordd.core.node import Partition
from aiordd.core.partitioner import Partitioner
from aiordd.formats.checkpoints import CheckpointInputFormat
from aiordd.formats.input import FileSplit
from aiordd.nodes.file_partitions import FilePartition
from aiordd.nodes.files import SplitsNode
from aiordd.storage.addresses import Address
from aiordd.storage.filesystems import File

T = TypeVar("T")


class CheckpointNode(SplitsNode[T]):
    def __init__(
        self,
        address: Address,
        files: Sequence[File],
        partitioner: Partitioner | None,
        classes: Sequence[type],
    ) -> None:
        super().__init__([address], CheckpointInputFormat(classes))
        self.partitioner = partitioner
        # In the ledger, which stays in the service, so that each task is sent only its own file.
        self.ledger.partitions = [
            FilePartition(index, [FileSplit(file, 0, file.size)]) for index, file in enumerate(files)
        ]

    async def get_partitions(self) -> Sequence[Partition]:
        return self.ledger.partitions or ()
