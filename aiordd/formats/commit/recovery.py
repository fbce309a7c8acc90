"""Finishes a commit whose process died, from the list that it left."""

import asyncio
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from aiordd.formats.commit.committer import Committer, busy, this_process
from aiordd.formats.commit.earlier_output import KEEPING
from aiordd.fs.file_errors import FileChangedError, UnfinishedOutputError
from aiordd.fs.filesystems import FileSystem, Location, join
from aiordd.fs.listing import COMMITTING, TEMPORARY

_WRITING_LOOKS, _LOOK_SECONDS = 100, 0.02
_NAME = re.compile(r"\w[^/]*")
_PART = re.compile(rf"(?:[^/=]+=[^/]*/)*{_NAME.pattern}")


async def recover(location: Location, *, only_if_dead: bool = False) -> bool:
    """Finishes an interrupted commit, and says whether there was one."""
    import json

    system, marker = location.system, join(location.name, COMMITTING)
    if (plan := await _read_note(system, marker)) is None:
        return False
    if only_if_dead and not _has_died(plan):
        raise busy(location.path)
    if not plan:  # It died while writing the list, before moving anything.
        await system.remove(marker)
        return True
    if "mode" in plan and plan["mode"] not in KEEPING:
        raise UnfinishedOutputError(f"{system.path_of(marker)} was left by a later version of aiordd")
    files = plan["added" if "mode" in plan else "files"]
    if not (all(map(_PART.fullmatch, files)) and all(map(_NAME.fullmatch, [plan["job"], *files.values()]))):
        raise UnfinishedOutputError(f"{system.path_of(marker)} names files outside its folder")
    # Of two recoveries at once, one would take the other's new files for old output. So each takes
    # the next number, which only one can create.
    folder = join(location.name, TEMPORARY, plan["job"])
    for number in itertools.count():
        claim = join(folder, f"recovery-{number}")
        if (rival := await _read_note(system, claim)) is None:
            break
        if not _has_died(rival) and (only_if_dead or rival.get("host") == os.uname().nodename):
            raise busy(location.path)
    try:
        await system.make_folder(folder)
        await system.create(claim, json.dumps(this_process()).encode())
    except (FileExistsError, FileNotFoundError):
        raise busy(location.path) from None
    try:
        if await _read_note(system, marker) == plan:
            layout = plan.get("mode", "overwrite"), plan.get("keys", ()), plan.get("extension", "")
            await Committer(location, plan["job"], *layout).resume_commit(files)
    finally:
        await system.remove(claim)
        await system.remove_if_empty(folder)
        await system.remove_if_empty(join(location.name, TEMPORARY))
    return True


async def _read_note(system: FileSystem, name: str) -> dict[str, Any] | None:
    """None if there is no such file, and empty if its writer died before finishing it."""
    import json

    for _ in range(_WRITING_LOOKS):
        try:
            if (entry := await system.entry(name)) is None:
                return None
            (file,) = await system.describe([entry])
            return dict(json.loads(await file.read()))
        except FileNotFoundError:
            return None
        except (ValueError, FileChangedError):
            # A local file exists a moment before its content does, and its writer may be alive.
            await asyncio.sleep(_LOOK_SECONDS)
    return {}


def _has_died(plan: Mapping[str, Any]) -> bool:
    import psutil

    return plan.get("host") == os.uname().nodename and not psutil.pid_exists(plan["pid"])
