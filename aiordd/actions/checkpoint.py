"""Checkpoints: a dataset saved as a pickle file with a manifest, and read back in its place.

A checkpoint that fails keeps its finished partitions staged, in a folder named after the fingerprint
of its work. Only a run with that fingerprint writes there or takes from there, so partitions of
different work cannot meet, whether the runs follow each other or overlap.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, TypeVar

from aiordd.actions import fingerprints
from aiordd.actions.digests import Digest
from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.core.partitioner import HashPartitioner
from aiordd.driver.driver import Driver
from aiordd.formats.checkpoints import VERSION, CheckpointOutputFormat, read_manifest
from aiordd.formats.commit.committer import Committer, part_name, unique_name
from aiordd.formats.commit.earlier_output import MANIFEST
from aiordd.formats.commit.recovery import recover
from aiordd.fs.addresses import Address
from aiordd.fs.filesystems import Location, join
from aiordd.fs.listing import TEMPORARY
from aiordd.nodes.io.checkpointed import CheckpointNode
from aiordd.nodes.io.saving import FINISHED, PartWriter, SaveNode, placed_at

T = TypeVar("T")

# Stands for the fingerprint where the values that made the records can no longer be seen.
_OUTDATED = "outdated"


async def checkpoint(driver: Driver, node: Node[T], address: Address, resume: bool) -> Node[T]:
    work = await fingerprints.of_work(node)
    location = await address.locate()
    await finish(recover(location, only_if_dead=True))
    if (manifest := await read_manifest(location)) is not None:
        if not resume:
            raise FileExistsError(f"{address} holds a checkpoint; pass resume=True to read it, or remove it")
        if other := await _difference(work, manifest):
            raise FileExistsError(
                f"{address} holds a checkpoint {other}. Remove it or choose another path; "
                "or read it as it is with ctx.checkpoint_file(path)."
            )
        same_placement = manifest["hashing"] is not None and manifest["hashing"] == _hashing(driver, node)
    else:
        manifest = await _write(driver, node, work, address, location, resume)
        same_placement = True
    saved: CheckpointNode[T] = CheckpointNode(address, work.classes)
    saved.node_state.partitions = await saved.partitions_in(location, manifest)
    saved.node_state.arguments = str(address), work.hex
    saved.partitioner = node.partitioner if same_placement else None
    return saved


async def _difference(work: Digest, manifest: Any) -> str | None:
    if manifest["version"] != VERSION:
        return f"of format version {manifest['version']}, which says too little to tell if it is of this work"
    if manifest["work"] == _OUTDATED:
        return "of steps whose values were changed between their first action and the checkpoint"
    if manifest["work"] != work.hex or len(manifest["files"]) != len(work.sources):
        return "of other steps, code or values"
    for source, written in zip(work.sources, manifest["files"], strict=True):
        # A checkpoint may outlive its input.
        if (files := await source.files_now()) and await fingerprints.of_files(files) != written:
            return f"of other input files than {source.node_state.origin} has now"
    return None


async def _write(
    driver: Driver, node: Node[Any], work: Digest, address: Address, location: Location, resume: bool
) -> Any:
    import json

    outdated = fingerprints.outdated_nodes(node, work.classes)
    placed = await fingerprints.of_partitions(driver, node, work.hex, outdated)
    count = len(await driver.partitions(node))
    manifest: dict[str, Any] = {
        "version": VERSION,
        "partitions": count,
        "hashing": _hashing(driver, node),
        "work": _OUTDATED if outdated else work.hex,
        "files": [await fingerprints.of_files(await source.files_read()) for source in work.sources],
        "run": unique_name(),
    }
    job = await _job_to_resume(location, placed) if resume else None
    committer = Committer(
        location,
        job or f"checkpoint-{placed}-{time.time_ns():020}-{unique_name()}",
        remedy="choose another path for the checkpoint",
    )
    system, staging = committer.staging
    async with committer.staged(keep=placed is not None):
        names = (entry.base for entry in await system.children(staging))
        staged = {name.partition(".")[0]: name for name in names if name.endswith(FINISHED)}
        if missing := [index for index in range(count) if part_name(index) not in staged]:
            writer = PartWriter(committer.staging, CheckpointOutputFormat())
            saving = placed_at(SaveNode(node, writer, marks_finished=True), address)
            staged.update(file[:2] for files in await driver.run(saving, missing) for file in files)
        entries = {entry.base: entry for entry in await system.children(staging)}
        with suppress(KeyError, FileNotFoundError):  # Another run has finished first, as the commit will say.
            parts = await system.describe([entries[staged[part_name(index)]] for index in range(count)])
            manifest["sizes"] = [file.size for file in parts]
        staged[MANIFEST] = f"{MANIFEST}.{manifest['run']}"
        await finish(system.create(join(staging, staged[MANIFEST]), json.dumps(manifest, indent=2).encode()))
        await finish(committer.commit(staged))
    return manifest


async def _job_to_resume(location: Location, work: str | None) -> str | None:
    """The latest, since a run without `resume` means that earlier ones are not wanted."""
    jobs = [entry.base for entry in await location.system.children(join(location.name, TEMPORARY))]
    same = [job for job in jobs if work and job.startswith(f"checkpoint-{work}-")]
    if jobs and not same:
        log.warning(
            "the checkpoint in %s starts again: its input, its code or a value that the code uses differs, "
            "or it follows a shuffle that may place records differently now. Context(seed=) fixes where "
            "keys go.",
            location.path,
        )
    return max(same, default=None)


def _hashing(driver: Driver, node: Node[Any]) -> str | None:
    """Names the placement of keys, for the one partitioner that can be compared between processes."""
    partitioner = node.partitioner
    if type(partitioner) is HashPartitioner and partitioner.function is None:
        return f"{partitioner.num_partitions}:{driver.hash_identity}"
    return None
