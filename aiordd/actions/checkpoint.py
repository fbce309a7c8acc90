"""Checkpoints: a dataset saved as a pickle file with a manifest, and read back in its place.

A checkpoint that fails keeps its finished partitions staged. They are reused only if the missing
ones would come out as they would have the first time; a key that moved between partitions would
otherwise be lost or repeated.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from aiordd.core.dependency import ShuffleDependency
from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.core.lineage import dependencies_of, parents_first
from aiordd.core.node import Node
from aiordd.core.pacing import Pacer
from aiordd.core.partitioner import HashPartitioner
from aiordd.formats.committer import MANIFEST, Committer, part_name, recover
from aiordd.formats.input import FileSplit
from aiordd.formats.pickles import PickleOutputFormat
from aiordd.nodes.checkpointed import CheckpointNode
from aiordd.nodes.saving import FINISHED, SaveNode
from aiordd.storage.addresses import Address
from aiordd.storage.file_errors import FileFormatError, UnfinishedOutputError
from aiordd.storage.filesystems import File, Location, join
from aiordd.storage.listing import SUCCESS

if TYPE_CHECKING:
    from aiordd.scheduler.runner import Runner

T = TypeVar("T")

VERSION = 1


async def checkpoint(runner: Runner, node: Node[T], address: Address, resume: bool) -> Node[T]:
    location = await address.locate()
    await finish(recover(location, only_if_dead=True))
    if (manifest := await _read_manifest(location)) is not None:
        if not resume:
            raise FileExistsError(f"{address} holds a checkpoint; pass resume=True to read it, or remove it")
        same_placement = manifest["hashing"] is not None and manifest["hashing"] == _hashing(runner, node)
    else:
        manifest = await _write(runner, node, address, location, resume)
        same_placement = True
    files = await _part_files(location, manifest["partitions"])
    return CheckpointNode(address, files, node.partitioner if same_placement else None)


async def _write(runner: Runner, node: Node[Any], address: Address, location: Location, resume: bool) -> Any:
    import json

    count = len(await runner.partitions(node))
    manifest = {
        "version": VERSION,
        "partitions": count,
        "hashing": _hashing(runner, node),
        "lineage": await _fingerprint(runner, node),
    }
    committer = Committer(location, "checkpoint", remedy="choose another path for the checkpoint")
    system, staging = committer.staging
    await finish(committer.begin())
    staged: dict[str, str] = {}
    earlier = await _read_manifest(committer.staging, whole=False)
    if resume and earlier == manifest and manifest["lineage"] is not None:
        names = (entry.base for entry in await system.children(staging))
        staged = {name.partition(".")[0]: name for name in names if name.endswith(FINISHED)}
    else:
        if resume and earlier is not None:
            log.warning(
                "the checkpoint in %s starts again: its input or steps differ, or it follows a shuffle that "
                "may place records differently now. Context(seed=) fixes where keys go.",
                address,
            )
        await system.remove(staging)
        await system.make_folder(staging)
    await system.remove(join(staging, MANIFEST))
    await finish(system.create(join(staging, MANIFEST), json.dumps(manifest, indent=2).encode()))
    if missing := [index for index in range(count) if part_name(index) not in staged]:
        saving = SaveNode(node, address, committer.staging, PickleOutputFormat(), marks_finished=True)
        staged.update(file for files in await runner.run(saving, missing) for file in files)
    await finish(committer.commit({**staged, MANIFEST: MANIFEST}))
    return manifest


def _hashing(runner: Runner, node: Node[Any]) -> str | None:
    """Names the placement of keys, for the one partitioner that can be compared between processes."""
    partitioner = node.partitioner
    if type(partitioner) is HashPartitioner and partitioner.function is None:
        return f"{partitioner.num_partitions}:{runner.hash_identity}"
    return None


async def _fingerprint(runner: Runner, root: Node[Any]) -> str | None:
    """Sums up the steps and the input files. None if another run may divide the records differently."""
    checksum, pacer = 0, Pacer()
    uncertain: set[int] = set()
    for node in parents_first(root):
        facts: list[object] = [type(node).__qualname__, node.ledger.origin.name]
        for link in dependencies_of(node):
            if isinstance(link, ShuffleDependency):
                if link.parent.ledger.id in uncertain:
                    return None
                facts += [
                    runner.hash_identity,
                    link.partitioner.num_partitions,
                    getattr(link.partitioner, "bounds", 0),
                ]
            elif link.parent.ledger.id in uncertain:
                uncertain.add(node.ledger.id)
        if node.indeterminate:
            uncertain.add(node.ledger.id)
        checksum = zlib.crc32(ascii(facts).encode(), checksum)
        for partition in node.ledger.partitions or () if not dependencies_of(node) else ():
            splits = [split for split in getattr(partition, "splits", ()) if isinstance(split, FileSplit)]
            for split in splits:
                facts = [partition.index, split.path, split.start, split.length, split.file.version]
                checksum = zlib.crc32(ascii(facts).encode(), checksum)
                await pacer.pause()
        await pacer.pause()
    return f"{checksum:08x}"


async def _read_manifest(location: Location, whole: bool = True) -> Any:
    import json

    system, folder = location
    if (entry := await system.entry(join(folder, MANIFEST))) is None:
        return None
    (file,) = await system.describe([entry])
    try:
        manifest = json.loads(await file.read())
        if manifest["version"] != VERSION:
            raise ValueError(f"it has version {manifest['version']}, and this aiordd reads version {VERSION}")
        if not isinstance(manifest["partitions"], int) or "hashing" not in manifest:
            raise ValueError("it lacks a field")
    except (ValueError, KeyError, TypeError) as error:
        if not whole:
            return None
        raise FileFormatError(f"{file.path} cannot be read as a checkpoint's manifest: {error}") from None
    return manifest


async def _part_files(location: Location, count: int) -> Sequence[File]:
    entries = {entry.base: entry for entry in await location.system.children(location.name)}
    lacking = next((part_name(index) for index in range(count) if part_name(index) not in entries), None)
    if lacking or SUCCESS not in entries:
        raise UnfinishedOutputError(f"the checkpoint {location.path} lacks {lacking or SUCCESS}; remove it")
    return await location.system.describe([entries[part_name(index)] for index in range(count)])
