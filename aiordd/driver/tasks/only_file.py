"""Names a failed task's file where no reader can: after a cache, or once its worker has died."""

from typing import Any

from aiordd.core.dependency import NarrowDependency
from aiordd.core.lineage import dependencies_at, partitions_of
from aiordd.core.node import Node
from aiordd.formats.input import FileSplit
from aiordd.nodes.io.file_partitions import FilePartition


def only_file(root: Node[Any], index: int) -> str | None:
    """The file that all of a partition's records come from, if there is just one."""
    paths: set[str | None] = set()
    pending, seen = [(root, index)], set()
    while pending:
        node, index = pending.pop()
        if (node.node_state.id, index) in seen:
            continue
        seen.add((node.node_state.id, index))
        if not (links := dependencies_at(node, index)):
            partition = partitions_of(node)[index]
            splits = partition.splits if isinstance(partition, FilePartition) else [None]
            paths.update(split.path if isinstance(split, FileSplit) else None for split in splits)
        for link in links:
            if not isinstance(link, NarrowDependency):
                return None
            pending += [(link.parent, parent_index) for parent_index in link.get_parents(index)]
    return paths.pop() if len(paths) == 1 else None
