"""Checkpoints: a dataset saved as a pickle file with a manifest, and read back in its place.

A checkpoint that fails keeps its finished partitions staged, in a folder named after the fingerprint
of its work. Only a run with that fingerprint writes there or takes from there, so partitions of
different work cannot meet, whether the runs follow each other or overlap.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from aiordd.actions import fingerprints
from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.core.partitioner import HashPartitioner
from aiordd.formats.checkpoints import CheckpointOutputFormat
from aiordd.formats.committer import MANIFEST, Committer, part_name, unique_name
from aiordd.formats.recovery import recover
from aiordd.nodes.checkpointed import CheckpointNode
from aiordd.nodes.saving import FINISHED, SaveNode
from aiordd.storage.addresses import Address
from aiordd.storage.file_errors import FileFormatError, UnfinishedOutputError, changed
from aiordd.storage.filesystems import File, Location, join
from aiordd.storage.listing import SUCCESS, TEMPORARY

if TYPE_CHECKING:
    from aiordd.scheduler.runner import Runner

T = TypeVar("T")

VERSION = 1
_FIELDS = {"partitions", "hashing", "code", "files", "run"}


async def checkpoint(runner: Runner, node: Node[T], address: Address, resume: bool) -> Node[T]:
    code, classes = await fingerprints.of_code(node)
    location = await address.locate()
    await finish(recover(location, only_if_dead=True))
    if (manifest := await _read_manifest(location)) is not None:
        if not resume:
            raise FileExistsError(f"{address} holds a checkpoint; pass resume=True to read it, or remove it")
        await _refuse_other_work(node, code, address, manifest)
        same_placement = manifest["hashing"] is not None and manifest["hashing"] == _hashing(runner, node)
    else:
        manifest = await _write(runner, node, code, address, location, resume)
        same_placement = True
    files = await _part_files(location, manifest["partitions"])
    if await _read_manifest(location) != manifest:
        raise changed(location.path)
    return CheckpointNode(address, files, node.partitioner if same_placement else None, classes)


async def _refuse_other_work(node: Node[Any], code: str, address: Address, manifest: Any) -> None:
    other = "other steps or code" if code != manifest["code"] else None
    with suppress(FileNotFoundError):  # A checkpoint may outlive its input.
        if not other and await fingerprints.of_files(node) != manifest["files"]:
            other = "other input files"
    if other:
        raise FileExistsError(
            f"{address} holds a checkpoint of {other}. Remove it or choose another path; "
            "or read it as it is with ctx.pickle_file."
        )


async def _write(
    runner: Runner, node: Node[Any], code: str, address: Address, location: Location, resume: bool
) -> Any:
    import json

    work = await fingerprints.of_partitions(runner, node)
    count = len(await runner.partitions(node))
    manifest = {
        "version": VERSION,
        "partitions": count,
        "hashing": _hashing(runner, node),
        "code": code,
        "files": await fingerprints.of_files(node),
        "run": unique_name(),
    }
    job = await _job_to_resume(location, work) if resume else None
    committer = Committer(
        location,
        job or f"checkpoint-{work}-{time.time_ns():020}-{unique_name()}",
        remedy="choose another path for the checkpoint",
    )
    system, staging = committer.staging
    async with committer.staged(keep=work is not None):
        names = (entry.base for entry in await system.children(staging))
        staged = {name.partition(".")[0]: name for name in names if name.endswith(FINISHED)}
        if missing := [index for index in range(count) if part_name(index) not in staged]:
            saving = SaveNode(node, address, committer.staging, CheckpointOutputFormat(), marks_finished=True)
            staged.update(file for files in await runner.run(saving, missing) for file in files)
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


def _hashing(runner: Runner, node: Node[Any]) -> str | None:
    """Names the placement of keys, for the one partitioner that can be compared between processes."""
    partitioner = node.partitioner
    if type(partitioner) is HashPartitioner and partitioner.function is None:
        return f"{partitioner.num_partitions}:{runner.hash_identity}"
    return None


async def _read_manifest(location: Location) -> Any:
    import json

    system, folder = location
    if (entry := await system.entry(join(folder, MANIFEST))) is None:
        return None
    (file,) = await system.describe([entry])
    try:
        manifest = json.loads(await file.read())
        if manifest["version"] != VERSION:
            raise ValueError(f"it has version {manifest['version']}, and this aiordd reads version {VERSION}")
        if not isinstance(manifest["partitions"], int) or not manifest.keys() >= _FIELDS:
            raise ValueError("it lacks a field")
    except (ValueError, KeyError, TypeError) as error:
        raise FileFormatError(f"{file.path} cannot be read as a checkpoint's manifest: {error}") from None
    return manifest


async def _part_files(location: Location, count: int) -> Sequence[File]:
    entries = {entry.base: entry for entry in await location.system.children(location.name)}
    lacking = next((part_name(index) for index in range(count) if part_name(index) not in entries), None)
    if lacking or SUCCESS not in entries:
        raise UnfinishedOutputError(f"the checkpoint {location.path} lacks {lacking or SUCCESS}; remove it")
    return await location.system.describe([entries[part_name(index)] for index in range(count)])
