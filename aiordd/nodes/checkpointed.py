"""A dataset read back from a checkpoint. It has no parents, so the lineage ends here."""

from collections.abc import Sequence
from typing import TypeVar

from aiordd.core.node import Partition
from aiordd.core.partitioner import Partitioner
from aiordd.formats.input import FileSplit
from aiordd.formats.pickles import PickleInputFormat
from aiordd.nodes.files import FilePartition, SplitsNode
from aiordd.storage.addresses import Address
from aiordd.storage.filesystems import File

T = TypeVar("T")

# The largest record that a SequenceFile can hold: what could be saved can be read back.
_ANY_RECORD = 1 << 31


class CheckpointNode(SplitsNode[T]):
    def __init__(self, address: Address, files: Sequence[File], partitioner: Partitioner | None) -> None:
        super().__init__([address], PickleInputFormat(_ANY_RECORD))
        self.partitioner = partitioner
        # In the ledger, which stays in the service, so that each task is sent only its own file.
        self.ledger.partitions = [
            FilePartition(index, [FileSplit(file, 0, file.size)]) for index, file in enumerate(files)
        ]

    async def get_partitions(self) -> Sequence[Partition]:
        return self.ledger.partitions or ()
