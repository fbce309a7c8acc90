"""Names for the work behind a dataset, by which a checkpoint is known to be of the same work."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiordd.actions.digests import Digest
from aiordd.core.dependency import ShuffleDependency
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Node
from aiordd.nodes.files import SplitsNode
from aiordd.shipping.parcel import Parcel

if TYPE_CHECKING:
    from aiordd.scheduler.runner import Runner


async def of_code(root: Node[Any]) -> tuple[str, list[type]]:
    """The kinds of step and their code; and the application's classes in them. It runs no job."""
    nodes = parents_first(root)
    visited, digest = Digest(nodes), Digest()
    for node in nodes:
        await visited.add_node(node)
        await digest.add(node.ledger.origin.name, *sorted(visited.code))
        visited.code.clear()
    return digest.hex, visited.classes


async def of_files(root: Node[Any]) -> str:
    """The input files as listed, however they are split."""
    digest, last = Digest(), None
    for node in parents_first(root):
        if isinstance(node, SplitsNode):
            for partition in await node.get_partitions():
                for split in getattr(partition, "splits", ()):
                    if (file := getattr(split, "file", last)) is not last:
                        await digest.add(last := file)
    return digest.hex


async def of_partitions(runner: Runner, root: Node[Any]) -> str | None:
    """All that is known to decide each partition's records. None if another run may divide them otherwise."""
    nodes = parents_first(root)
    packed_earlier = {node.ledger.id: node.ledger.parcel for node in nodes}
    # Only then is every node in the state that it will run in.
    await runner.submit(lambda action: action.partitions(root, for_running=True), is_job=False)
    digest = Digest(nodes)
    uncertain: set[int] = set()
    for node in nodes:
        links = dependencies_of(node)
        if node.indeterminate:
            uncertain.add(node.ledger.id)
        for link in links:
            shuffles = isinstance(link, ShuffleDependency)
            if link.parent.ledger.id in uncertain:
                # Each of these lets one partition's records bear on several.
                if shuffles or getattr(link, "overlaps", False) or type(node).prepare is not Node.prepare:
                    return None
                uncertain.add(node.ledger.id)
            if shuffles:
                await digest.add(runner.hash_identity)
        await digest.add_node(node)
        await digest.add(node.ledger.partitions)
        # Workers get the values that a step had at its first action, which may since have changed.
        parcel = packed_earlier[node.ledger.id]
        if parcel is not None and parcel.data != Parcel.of(node, node.ledger.origin).data:
            await digest.add(parcel.data)
    return digest.hex
