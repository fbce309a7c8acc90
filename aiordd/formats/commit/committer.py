"""Makes a job's output appear whole or not at all, by one protocol on every file system.

Attempts write to `_temporary/<job>/new/`, each under its own name. The commit then
1. creates `_COMMITTING`, which shuts out other commits and lists the attempts that won;
2. moves `_SUCCESS`, and then the old files that it replaces, to `_temporary/<job>/old/`;
3. moves the new files into place, `_SUCCESS` last;
4. removes `_temporary`, and then `_COMMITTING`.
Nothing is deleted before step 4. So an error is undone by moving files back, and after a crash
`recover` can finish the steps from the list. Of jobs that overlap, the first to commit wins: step 4
takes the others' files, and they fail.
"""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.formats.commit.earlier_output import KEEPING, EarlierOutput, folders_of
from aiordd.formats.commit.earlier_output import MANIFEST as MANIFEST
from aiordd.formats.commit.earlier_output import Mode as Mode
from aiordd.fs.file_errors import FileChangedError, UnfinishedOutputError
from aiordd.fs.filesystems import Location, join
from aiordd.fs.listing import COMMITTING, DELTA_LOG, SAVE_JOB, SUCCESS, TEMPORARY, tables_above
from aiordd.fs.requests import for_each

_LONGEST_NAME = 255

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
        extension: str = "",
        remedy: str = "pass overwrite=True to replace it",
    ) -> None:
        self._system, self._folder = location
        self._path = location.path
        self._job = job
        self._mode, self._keys, self._extension = mode, keys, extension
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
            # How a job finds that its staged files, or the output beside them, have gone.
            lost_files = isinstance(error, FileNotFoundError | FileChangedError | KeyError)
            if await finish(self._give_up(keep)) and begun and lost_files:
                raise _overtaken(self._path) from error
            raise

    async def _begin(self) -> None:
        """Refuses a destination that the commit would refuse, before any work is done."""
        entry = await self._system.entry(self._folder)
        if entry is not None and not entry.is_folder:
            raise FileExistsError(f"{self._path} is a file; output goes to a folder, so choose another path")
        for table in tables_above(self._folder) if self._mode != "create" else ():
            with suppress(PermissionError):
                if await self._system.entry(join(table, DELTA_LOG)):
                    raise FileExistsError(
                        f"{self._path} is part of a Delta Lake table, whose {DELTA_LOG} aiordd cannot update"
                    )
        if entry is not None:
            await self._earlier_output(set())
        self._made_folder, self._may_abort = entry is None, True
        await self._system.make_folder(self.staging.name)
        with suppress(FileExistsError):  # A resumed job has one.
            await self._system.create(join(self.staging.name, SUCCESS), b"")

    async def _earlier_output(self, written: set[str]) -> EarlierOutput:
        location = Location(self._system, self._folder)
        earlier = EarlierOutput(location, self._mode, self._keys, self._extension, self._remedy)
        await earlier.survey(written)
        spellings = {name.lower(): name for name in earlier.folders if self._mode in KEEPING}
        twins = [name for name in written if spellings.setdefault(name.lower(), name) != name]
        if twins and await self._system.entry(join(self.staging.name, SUCCESS.lower())):
            raise FileExistsError(
                f"{twins[0]} and {spellings[twins[0].lower()]} would be one folder in {self._path}, whose "
                "disk ignores letter case. Nothing was saved; spell such values one way, or use another disk."
            )
        return earlier

    async def commit(self, files: Mapping[str, str]) -> None:
        """Publishes staged files, given as {final name: staged name}. Do not cancel it."""
        import json

        plan = {"job": self._job, **this_process(), "files": dict(files)}
        if self._mode in KEEPING:
            # Under another key, since a version that knows only "files" would replace what must stay.
            plan |= {"mode": self._mode, "keys": list(self._keys), "extension": self._extension}
            plan["added"] = plan.pop("files")
        try:
            await self._system.create(self._marker, json.dumps(plan).encode())
        except FileExistsError:
            raise busy(self._path) from None
        self._may_abort = False
        set_aside: list[_Moves] = []
        published: list[_Moves] = []
        written = folders_of(files)
        try:
            earlier = await self._earlier_output(written)
            # Before any old output is touched, which a crash would leave with nothing to replace it.
            if not (await self._staged_names()).issuperset([SUCCESS, *files.values()]):
                raise _overtaken(self._path)
            await self._set_aside(earlier, set_aside)
            await self._publish(files, published)
        except Exception:
            await self._undo(set_aside, published, written)
            raise
        await self._clean_up()

    async def _staged_names(self) -> set[str]:
        return {entry.base for entry in await self._system.children(self.staging.name)}

    async def _set_aside(self, earlier: EarlierOutput, started: list[_Moves]) -> None:
        def place_of(name: str) -> str:
            # One folder is quicker to make and to remove than thousands.
            flat = name.replace("%", "%25").replace("/", "%2F")
            return join(self._old, flat if len(os.fsencode(flat)) <= _LONGEST_NAME else name)

        for names in (
            {SUCCESS}.intersection(earlier.replaced),
            [n for n in earlier.replaced if n != SUCCESS],
        ):
            started.append([(join(self._folder, name), place_of(name)) for name in names])
            await self._system.move_all(started[-1])
        if self._mode == "overwrite":
            # Now, or on a disk that ignores case, a new folder would keep an old one's spelling.
            await self._prune(earlier.folders)

    async def _publish(self, files: Mapping[str, str], started: list[_Moves]) -> None:
        for group in (files, {SUCCESS: SUCCESS}):
            started.append([(join(self.staging.name, s), join(self._folder, n)) for n, s in group.items()])
            await self._system.move_all(started[-1])

    async def _prune(self, folders: Iterable[str]) -> None:
        await self._system.prune(join(self._folder, folder) for folder in folders)

    async def _undo(self, set_aside: list[_Moves], published: list[_Moves], written: set[str]) -> None:
        try:
            await self._move_back(published)
            await self._prune(written if published else ())
            await self._move_back(set_aside)
            await self._system.remove(self._marker)
            self._may_abort = True
        except OSError as error:
            log.error(
                "the commit to %s failed and was not undone (%s); see ctx.recover_output", self._path, error
            )

    async def _move_back(self, started: Sequence[_Moves]) -> None:
        for moves in reversed(started):
            targets = await self._system.entries([target for _, target in moves])
            arrived = [move for move, entry in zip(moves, targets, strict=True) if entry]
            sources = await self._system.entries([source for source, _ in arrived])
            states = list(zip(arrived, sources, strict=True))
            # An object store may have copied, but not deleted.
            await for_each(self._system.remove, [target for (_, target), remains in states if remains])
            await self._system.move_all(
                [(target, source) for (source, target), remains in states if not remains]
            )

    async def resume_commit(self, files: Mapping[str, str]) -> None:
        staged = await self._staged_names()
        waiting = {name: source for name, source in files.items() if source in staged}
        moved = [name for name, source in {**files, SUCCESS: SUCCESS}.items() if source not in staged]
        if not all(await self._system.entries([join(self._folder, name) for name in moved])):
            raise UnfinishedOutputError(
                f"the commit to {self._path} cannot be finished, since files of it have been removed. Any "
                f"earlier output is there or under {TEMPORARY}; copy what you need, and remove the folder "
                "to save to it again."
            )
        if SUCCESS in staged:
            # Once any new file is in place, the old ones have all been set aside.
            if len(waiting) == len(files):
                await self._set_aside(await self._earlier_output(folders_of(files)), [])
            await self._publish(waiting, [])
        await self._clean_up()

    async def _clean_up(self) -> None:
        try:
            if self._mode in KEEPING:  # Spark may be adding to the folder too.
                jobs = await self._system.children(self._temporary)
                await for_each(
                    self._system.remove, [job.name for job in jobs if SAVE_JOB.fullmatch(job.base)]
                )
                await self._system.remove_if_empty(self._temporary)
            else:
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
