"""Saving a dataset as a folder of part files, all or nothing."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.driver.driver import Driver
from aiordd.formats.commit.committer import Committer, unique_name
from aiordd.formats.commit.earlier_output import Mode
from aiordd.formats.commit.recovery import recover
from aiordd.formats.key_value_folders import check_keys
from aiordd.formats.output import OutputFormat, Overwrite, TableOutputFormat
from aiordd.fs.addresses import Address
from aiordd.fs.compression import codec_named, codec_of
from aiordd.fs.filesystems import File
from aiordd.nodes.io.saving import PartWriter, RewriteNode, SaveNode, SchemaNode, StagedFile, placed_at


def _mode(overwrite: Overwrite, append: bool, keys: Sequence[str]) -> Mode:
    if overwrite not in (True, False, "partitions"):
        raise ValueError(f'overwrite must be True, False or "partitions", not {overwrite!r}')
    if overwrite and append:
        raise ValueError("give append= or overwrite=, not both")
    if overwrite == "partitions" and not keys:
        raise ValueError('overwrite="partitions" replaces key=value folders, so it needs partition_by=')
    if overwrite:
        return "partitions" if overwrite == "partitions" else "overwrite"
    return "append" if append else "create"


async def save(
    driver: Driver,
    node: Node[Any],
    address: Address,
    output_format: OutputFormat[Any],
    compression: str | None,
    overwrite: Overwrite,
    append: bool = False,
    partition_by: Sequence[str] | None = None,
) -> None:
    if not isinstance(output_format, OutputFormat):
        raise TypeError(f"output_format must be an instance of an OutputFormat, not {output_format!r}")
    if compression is not None and not output_format.compressible:
        raise ValueError(
            f"{type(output_format).__name__} compresses inside its files; leave compression= out"
        )
    codec = None
    if output_format.compressible:
        codec = codec_of(str(address)) if compression is None else codec_named(compression)
    keys = check_keys(partition_by)
    mode, job = _mode(overwrite, append, keys), unique_name()
    if isinstance(output_format, TableOutputFormat):
        output_format.folder_keys = keys
    # Inputs are listed before the staging folder appears, since it may be among them.
    await driver.partitions(node)
    location = await address.locate()
    await finish(recover(location, only_if_dead=True))
    committer = Committer(location, job, mode, keys, output_format.extension)
    writer = PartWriter(committer.staging, output_format, codec and codec.name, f"-{job}" if append else "")
    async with committer.staged():
        saving = SaveNode(node, writer, keys)
        files = list(chain.from_iterable(await driver.run(placed_at(saving, address))))
        committer.typed_keys = [key for key in keys if not any(key in file.text_keys for file in files)]
        if isinstance(output_format, TableOutputFormat):
            output_format.source_schemas = saving.source_schemas
            earlier = await committer.earlier_file(file.name for file in files)
            # A file of no rows has no place beside other output, or among folders.
            if files or not (keys or earlier):
                files += await _in_one_schema(driver, address, writer, output_format, files, earlier)
        await finish(committer.commit({file.name: file.staged for file in files}))


async def _in_one_schema(
    driver: Driver,
    address: Address,
    writer: PartWriter,
    output_format: TableOutputFormat,
    files: Sequence[StagedFile],
    earlier: File | None,
) -> list[StagedFile]:
    """Files to take the place of the parts whose schema is not the widest; or, for no rows, an empty part."""
    schemas = list(dict.fromkeys(file.schema for file in files if file.schema is not None))
    if len(schemas) == 1 and earlier is None and len({file.name for file in files}) == len(files):
        return []
    ((schema,),) = await driver.run(placed_at(SchemaNode(output_format, schemas, earlier), address))
    if schema is None:
        return []
    counts = Counter(file.name for file in files)
    unfit = [file for file in files if file.schema != schema or counts[file.name] > 1]
    system, staging = writer.staging
    entries = {entry.base: entry for entry in await system.children(staging)}
    parts: dict[str, list[File]] = {} if files else {writer.name_of(0): []}
    for file, stored in zip(
        unfit, await system.describe([entries[file.staged] for file in unfit]), strict=True
    ):
        parts.setdefault(file.name, []).append(stored)
    rewriting = RewriteNode(writer, parts, schema, 4 * driver.env.default_parallelism)
    return list(chain.from_iterable(await driver.run(placed_at(rewriting, address))))
