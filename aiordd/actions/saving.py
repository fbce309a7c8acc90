"""Saving a dataset as a folder of part files, all or nothing."""

from __future__ import annotations

from typing import Any

from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.driver.driver import Driver
from aiordd.formats.commit.committer import Committer, unique_name
from aiordd.formats.commit.recovery import recover
from aiordd.formats.output import OutputFormat
from aiordd.fs.addresses import Address
from aiordd.fs.compression import codec_named, codec_of
from aiordd.nodes.io.saving import SaveNode


async def save(
    driver: Driver,
    node: Node[Any],
    address: Address,
    output_format: OutputFormat[Any],
    compression: str | None,
    overwrite: bool,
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
    # Inputs are listed before the staging folder appears, since it may be among them.
    await driver.partitions(node)
    location = await address.locate()
    await finish(recover(location, only_if_dead=True))
    committer = Committer(location, unique_name(), overwrite)
    async with committer.staged():
        written = await driver.run(SaveNode(node, address, committer.staging, output_format, codec))
        await finish(committer.commit(dict(file for files in written for file in files)))
