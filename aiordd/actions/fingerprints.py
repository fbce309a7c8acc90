"""Names for the work behind a dataset, by which a checkpoint is known to be of the same work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiordd.actions import own_nodes
from aiordd.actions.digests import Digest, is_engines
from aiordd.core.dependency import NarrowDependency, ShuffleDependency
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Node
from aiordd.driver.driver import Driver
from aiordd.fs.filesystems import File
from aiordd.nodes.narrow.reshaping import Numbered
from aiordd.nodes.narrow.sampling import Band, Resample, SampleByKey
from aiordd.planner.rules.keep_unrepeatable import step_may_differ
from aiordd.shipping.serialized_node import SerializedNode


async def of_work(root: Node[Any]) -> Digest:
    """What the user asked for: the steps, their code and their values. It runs no job and lists no file."""
    import decimal

    context = decimal.getcontext()
    traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    settings = context.prec, context.rounding, context.Emin, context.Emax, context.clamp, *traps
    own = [node for node in parents_first(root) if not is_engines(type(node))]
    refreshed: set[int] = set()
    while True:  # Again only if a function has captured an RDD with more of the user's own nodes.
        for node in own:
            await own_nodes.refresh(node)
            refreshed.add(id(node))
        digest = Digest()
        await digest.add(root, *settings)
        if not (own := [node for node in digest.own_nodes if id(node) not in refreshed]):
            return digest


async def of_files(files: Sequence[File]) -> str:
    digest = Digest()
    await digest.add(*files)
    return digest.hex


def outdated_nodes(root: Node[Any], classes: Sequence[type]) -> list[bytes]:
    """Workers get the values that a step had at its first action. These steps' have since changed."""

    def differs(node: Node[Any], data: bytes, uncached: Sequence[type] = ()) -> bool:
        for kind in uncached:
            if "__slotnames__" in vars(kind):  # Pickle adds it to a class on meeting the first instance.
                delattr(kind, "__slotnames__")
        return data != SerializedNode.of(node, node.node_state.origin).data

    sent = [(node, node.node_state.serialized) for node in parents_first(root)]
    suspects = [(node, first.data) for node, first in sent if first and differs(node, first.data)]
    return [data for node, data in suspects if differs(node, data, classes)]


async def of_partitions(driver: Driver, root: Node[Any], work: str, outdated: list[bytes]) -> str | None:
    """All that is known to decide each partition's records. None if another run may divide them otherwise."""
    nodes = parents_first(root)
    # Only then is every node in the state that it will run in.
    await driver.submit(lambda action: action.plan(root), is_job=False)
    digest = Digest(nodes)
    await digest.add(work, *outdated)
    uncertain: set[int] = set()
    for node in nodes:
        if step_may_differ(node, driver.env.facts()):
            uncertain.add(node.node_state.id)
        for link in dependencies_of(node):
            if link.parent.node_state.id in uncertain:
                # Each of these lets one partition's records bear on several.
                prepares = type(node).prepare is not Node.prepare or isinstance(node, Numbered)
                if not isinstance(link, NarrowDependency) or link.overlaps or prepares:
                    return None
                uncertain.add(node.node_state.id)
            if isinstance(link, ShuffleDependency):
                await digest.add(
                    driver.hash_identity, link.partitioner, node.node_state.shuffles[link.id].segmenter
                )
        if isinstance(node, Band | Resample | SampleByKey):
            await digest.add(node.seed)
        elif not is_engines(type(node)):
            await digest.add(own_nodes.attributes(node))
        await digest.add(*node.node_state.partitions or ())
    return digest.hex
