"""Folders in which a log, and not the listing, says which files or rows count."""

import json
import re
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from aiordd.core.errors import log
from aiordd.core.pacing import Pacer
from aiordd.fs.file_errors import FileFormatError
from aiordd.fs.filesystems import File, Location, join
from aiordd.fs.requests import for_each

Address = TypeVar("Address")

DELTA_LOG, STREAM_LOG = "_delta_log", "_spark_metadata"
# The logs of tables whose files also hold rows that were deleted or replaced.
TABLE_LOGS = {DELTA_LOG: "Delta Lake", ".hoodie": "Hudi"}

# Delta Lake may spread a table's files over folders with random names of two characters.
_UNDER_PREFIX = re.compile(r"(.*)/[0-9A-Za-z]{2}/part-[^/]*\.parquet")
_STREAM_BATCH = re.compile(r"([0-9]+)(\.compact)?")


class Logs:
    """What the listings of one source have found out. They share it, so a folder is checked only once."""

    def __init__(self) -> None:
        self.checked: set[str] = set()
        self.streams: dict[str, Location] = {}

    def note(self, folder: Location, names: Collection[str]) -> None:
        """`names` are some of those in `folder`."""
        for name, kind in TABLE_LOGS.items():
            if name in names:
                raise FileFormatError(
                    f"{folder.path} holds {name}, so it is a {kind} table, whose files keep rows that were "
                    f"deleted or replaced. Read it with a {kind} library, and pass the result to from_arrow."
                )
        if STREAM_LOG in names:
            self.streams[folder.path.rstrip("/")] = folder

    async def check_prefixed(self, files: Sequence[File]) -> None:
        async for some in Pacer().portions(files):
            for file in some:
                if file.name.endswith(".parquet") and (found := _UNDER_PREFIX.fullmatch(file.name)):
                    table = Location(file.system, found[1] or "/")
                    if "://" not in table.name and (path := join(table.path, DELTA_LOG)) not in self.checked:
                        self.checked.add(path)
                        with suppress(PermissionError):
                            if await table.system.entry(join(table.name, DELTA_LOG)):
                                self.note(table, [DELTA_LOG])


async def committed_files(
    list_one: Callable[[Logs, Address], Coroutine[Any, Any, list[File]]], addresses: Sequence[Address]
) -> list[File]:
    """The files that `list_one` finds, without the parts that a Spark stream has not committed."""

    async def listed() -> list[File]:
        return [file for found in await for_each(partial(list_one, logs), addresses) for file in found]

    logs = Logs()
    files = await listed()
    await logs.check_prefixed(files)
    if not logs.streams:
        return files
    committed = {path + "/": await _committed_names(folder) for path, folder in logs.streams.items()}
    files = await listed()  # Only a listing that follows the log is sure to have all its files, whole.
    for folder, names in committed.items():
        kept = []
        async for some in Pacer().portions(files):
            for file in some:
                base = file.name.rpartition("/")[2]
                if base in names or not (base.startswith("part-") and file.path.startswith(folder)):
                    kept.append(file)
        if left_out := len(files) - len(kept):
            log.warning("%s%s does not list %d parts, so they are not read", folder, STREAM_LOG, left_out)
        files = kept
    return files


async def _committed_names(folder: Location) -> set[str]:
    """The log has a file for each batch. Every so often, one is compact: it repeats all before it."""
    system, log_folder = folder.system, join(folder.name, STREAM_LOG)
    found = (_STREAM_BATCH.fullmatch(entry.base) for entry in await system.children(log_folder))
    batches = {int(batch[1]): batch[0] for batch in found if batch}
    first = max((number for number, name in batches.items() if name.endswith(".compact")), default=0)

    async def names_in(number: int) -> list[str]:
        name, names = join(log_folder, batches.get(number, str(number))), []
        version, *lines = (await system.content_of(name) or b"").splitlines() or [b""]
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            async for some in Pacer().portions(lines):
                names += [unquote(json.loads(line)["path"].rpartition("/")[2]) for line in some]
            if version == b"v1":
                return names
        raise FileFormatError(
            f"{system.path_of(name)} is missing or damaged, so it is unknown which files the Spark stream "
            f"has committed. To read all of them, copy them to a folder without {STREAM_LOG}."
        )

    logged = await for_each(names_in, range(first, max(batches, default=-1) + 1))
    return {name for names in logged for name in names}
