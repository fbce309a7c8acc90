"""Makes a job's output appear whole or not at all, by one protocol on every file system.

Attempts write to `_temporary/<job>/new/`, each under its own name. The commit then
1. creates `_COMMITTING`, which shuts out other commits and lists the attempts that won;
2. moves any old output to `_temporary/<job>/old/`, `_SUCCESS` first;
3. moves the new files into place, `_SUCCESS` last;
4. removes `_temporary`, and then `_COMMITTING`.
Nothing is deleted before step 4. So an error is undone by moving files back, and after a crash
`recover` can finish the steps from the list. Of jobs that overlap, the first to commit wins: step 4
takes the others' files, and they fail.
"""

import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, TypeAlias

from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.fs.file_errors import UnfinishedOutputError
from aiordd.fs.filesystems import Location, join
from aiordd.fs.listing import COMMITTING, SUCCESS, TEMPORARY
from aiordd.fs.requests import for_each

MANIFEST = "_checkpoint.json"

# What a job of ours or of Hadoop's leaves, with Hadoop's checksum files.
_OUTPUT = re.compile(rf"\.?(?:part-(?:[mr]-)?\d{{5,}}(?:[-.].*)?|{SUCCESS}(?:\.crc)?|{re.escape(MANIFEST)})")
_NOT_CONTENT = frozenset({TEMPORARY, COMMITTING, ".DS_Store"})

# What becomes of earlier output: it is refused, replaced, kept, or replaced only in the folders written.
Mode: TypeAlias = Literal["create", "overwrite", "append", "partitions"]

_Moves = Sequence[tuple[str, str]]


def part_name(index: int) -> str:
    return f"part-{index:05}"


def unique_name() -> str:
    return os.urandom(8).hex()


class Committer:
    def __init__(
        self,
        location: Location,
        job: str,
        mode: Mode = "create",
        keys: Sequence[str] = (),
        remedy: str = "pass overwrite=True to replace it",
    ) -> None:
        self._system, self._folder = location
        self._path = location.path
        self._job = job
        self._overwrite = mode == "overwrite"
        self._remedy = remedy
        self._marker = join(self._folder, COMMITTING)
        self._temporary = join(self._folder, TEMPORARY)
        self._old = join(self._temporary, job, "old")
        self._made_folder = False
        # False before anything is staged, and while the staged files are needed to recover.
        self._may_abort = False
        self.staging = Location(self._system, join(self._temporary, job, "new"))

    @asynccontextmanager
    async def staged(self, *, keep: bool = False) -> AsyncIterator[None]:
        """Surrounds the writing and the commit. After a failure the staged files go, unless `keep`."""
        begun = False
        try:
            await finish(self._begin())
            begun = True
            yield
        except BaseException as error:
            if await finish(self._give_up(keep)) and begun and isinstance(error, FileNotFoundError):
                raise _overtaken(self._path) from error
            raise

    async def _begin(self) -> None:
        """Refuses a destination that the commit would refuse, before any work is done."""
        entry = await self._system.entry(self._folder)
        if entry is not None and not entry.is_folder:
            raise FileExistsError(f"{self._path} is a file; output goes to a folder, so choose another path")
        await self._replaceable_output()
        self._made_folder, self._may_abort = entry is None, True
        await self._system.make_folder(self.staging.name)
        with suppress(FileExistsError):  # A resumed job has one.
            await self._system.create(join(self.staging.name, SUCCESS), b"")

    async def _replaceable_output(self) -> list[str]:
        entries = [e for e in await self._system.children(self._folder) if e.base not in _NOT_CONTENT]
        if entries and not self._overwrite:
            raise FileExistsError(f"{self._path} exists and is not empty; {self._remedy}")
        for entry in entries:
            if entry.is_folder or not _OUTPUT.fullmatch(entry.base):
                raise FileExistsError(
                    f"{self._path} holds {entry.base}, which is not a job's output, so overwrite=True "
                    "will not replace it. Choose another path, or empty the folder yourself."
                )
        return [entry.base for entry in entries]

    async def commit(self, files: Mapping[str, str]) -> None:
        """Publishes staged files, given as {final name: staged name}. Do not cancel it."""
        import json

        plan = {"job": self._job, **this_process(), "files": dict(files)}
        try:
            await self._system.create(self._marker, json.dumps(plan).encode())
        except FileExistsError:
            raise busy(self._path) from None
        self._may_abort = False
        started: list[_Moves] = []
        try:
            old = await self._replaceable_output()
            # Before any old output is touched, which a crash would leave with nothing to replace it.
            staged = {entry.base for entry in await self._system.children(self.staging.name)}
            if not staged.issuperset([SUCCESS, *files.values()]):
                raise _overtaken(self._path)
            for moves in await self._setting_aside(old) + self._publishing(files):
                started.append(moves)
                await self._move(moves)
        except Exception:
            await self._undo(started)
            raise
        await self._clean_up()

    async def _setting_aside(self, names: Sequence[str]) -> list[_Moves]:
        if names:
            await self._system.make_folder(self._old)
        groups = [name for name in names if name == SUCCESS], [name for name in names if name != SUCCESS]
        return [[(join(self._folder, name), join(self._old, name)) for name in group] for group in groups]

    def _publishing(self, files: Mapping[str, str]) -> list[_Moves]:
        return [
            [(join(self.staging.name, staged), join(self._folder, name)) for name, staged in group.items()]
            for group in (files, {SUCCESS: SUCCESS})
        ]

    async def _move(self, moves: _Moves) -> None:
        await for_each(lambda move: self._system.move(*move), moves)

    async def _undo(self, started: Sequence[_Moves]) -> None:
        async def undo(move: tuple[str, str]) -> None:
            source, target = move
            if await self._system.entry(source) is not None:
                await self._system.remove(target)  # An object store may have copied, but not deleted.
            elif await self._system.entry(target) is not None:
                await self._system.move(target, source)

        try:
            for moves in reversed(started):
                await for_each(undo, moves)
            await self._system.remove(self._marker)
            self._may_abort = True
        except OSError as error:
            log.error(
                "the commit to %s failed and was not undone (%s); see ctx.recover_output", self._path, error
            )

    async def resume_commit(self, files: Mapping[str, str]) -> None:
        staged = {entry.base for entry in await self._system.children(self.staging.name)}
        present = {entry.base for entry in await self._system.children(self._folder)}
        waiting = {name: source for name, source in files.items() if source in staged}
        if SUCCESS not in staged | present or not (files.keys() - waiting.keys()) <= present:
            raise UnfinishedOutputError(
                f"the commit to {self._path} cannot be finished, since files of it have been removed. Any "
                f"earlier output is there or under {TEMPORARY}; remove the folder to save to it again."
            )
        if SUCCESS in staged:
            # Once any new file is in place, the old ones have all been set aside.
            old = await self._replaceable_output() if len(waiting) == len(files) else []
            for moves in await self._setting_aside(old) + self._publishing(waiting):
                await self._move(moves)
        await self._clean_up()

    async def _clean_up(self) -> None:
        try:
            await self._system.remove(self._temporary)  # With whatever dead jobs left there.
        except OSError as error:
            log.warning("the output in %s is whole, but %s remains: %s", self._path, TEMPORARY, error)
        await self._system.remove(self._marker)

    async def _give_up(self, keep: bool) -> bool:
        """Says whether the job was overtaken. A failure is logged, so that it cannot hide the job's own."""
        if not self._may_abort:
            return False
        overtaken = False
        try:
            overtaken = await self._system.entry(join(self.staging.name, SUCCESS)) is None
            if overtaken or not keep:
                await self._system.remove(join(self._temporary, self._job))
                await self._system.remove_if_empty(self._temporary)
                if self._made_folder:
                    await self._system.remove_if_empty(self._folder)
        except OSError as error:
            log.warning("temporary files remain in %s: %s", self._path, error)
        return overtaken


def this_process() -> dict[str, Any]:
    return {"host": os.uname().nodename, "pid": os.getpid()}


def busy(path: str) -> UnfinishedOutputError:
    return UnfinishedOutputError(
        f"another save is committing to {path}. If it has died, `await ctx.recover_output(path)` finishes it."
    )


def _overtaken(path: str) -> FileExistsError:
    return FileExistsError(
        f"another save to {path} finished first, or {TEMPORARY} was removed, so this one saved nothing"
    )
