"""Finishes a commit whose process died, from the list that it left."""

import asyncio
import itertools
import re
from contextlib import suppress
from typing import Any

from aiordd.formats.commit.committer import Committer, busy, undoings
from aiordd.formats.commit.earlier_output import KEEPING
from aiordd.formats.commit.owners import has_stopped, is_from_here, owning
from aiordd.fs.file_errors import FileChangedError, UnfinishedOutputError
from aiordd.fs.filesystems import FileSystem, Location, join
from aiordd.fs.listing import COMMITTING, TEMPORARY

_WRITING_LOOKS, _LOOK_SECONDS = 100, 0.02
_NAME = re.compile(r"\w[^/]*")
_PART = re.compile(rf"(?:[^/=]+=[^/]*/)*{_NAME.pattern}")


async def recover(location: Location, *, only_if_dead: bool = False) -> bool:
    """Finishes an interrupted commit, and says whether there was one.

    With `only_if_dead`, as before a save, it undoes a commit that this process has reported as failed.
    """
    import json

    system, marker = location.system, join(location.name, COMMITTING)
    if (plan := await _read_note(system, marker)) is None:
        return False
    if only_if_dead and not has_stopped(plan):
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
        if not has_stopped(rival) and (only_if_dead or is_from_here(rival)):
            raise busy(location.path)
    with owning() as owner:
        try:
            await system.make_folder(folder)
            await system.create(claim, json.dumps(owner).encode())
        except (FileExistsError, FileNotFoundError):
            raise busy(location.path) from None
        try:
            if await _read_note(system, marker) == plan:
                await _undo_or_finish(location, plan, files, only_if_dead)
        finally:
            await system.remove(claim)
            await system.remove_if_empty(folder)
            await system.remove_if_empty(join(location.name, TEMPORARY))
    return True


async def _undo_or_finish(location: Location, plan: dict[str, Any], files: Any, may_undo: bool) -> None:
    # Once anyone has begun to finish the commit, the list of what to undo is out of date.
    finishing = join(location.name, TEMPORARY, plan["job"], "finishing")
    key = plan.get("id", ""), location.name
    if may_undo and key in undoings and not await location.system.entry(finishing):
        await undoings[key](location.system)
    else:
        with suppress(FileExistsError):
            await location.system.create(finishing, b"")
        layout = plan.get("mode", "overwrite"), plan.get("keys", ()), plan.get("extension", "")
        await Committer(location, plan["job"], *layout, plan.get("typed_keys", ())).resume_commit(files)
    undoings.pop(key, None)


async def _read_note(system: FileSystem, name: str) -> dict[str, Any] | None:
    """None if there is no such file, and empty if its writer died before finishing it."""
    import json

    for _ in range(_WRITING_LOOKS):
        try:
            content = await system.content_of(name)
            return None if content is None else dict(json.loads(content))
        except (ValueError, FileChangedError):
            # A local file exists a moment before its content does, and its writer may be alive.
            await asyncio.sleep(_LOOK_SECONDS)
    return {}
