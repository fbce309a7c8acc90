"""Makes a job's output appear whole or not at all, by one protocol on every file system.

Attempts write to `_temporary/<job>/new/`, each under its own name. The commit then
1. creates `_COMMITTING`, which shuts out other commits and lists the attempts that won;
2. moves `_SUCCESS`, and then the old files that it replaces, to `_temporary/<job>/old/`;
3. moves the new files into place, `_SUCCESS` last;
4. removes `_temporary`, and then `_COMMITTING`.
Nothing is deleted before step 4. So an error is undone by moving files back, and after a crash
`recover` can finish the steps from the list. An undoing that fails waits for this process's next save.
Of jobs that overlap, the first to commit wins: step 4
takes the others' files, and they fail.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiordd.core.errors import log
from aiordd.core.lifetimes import finish
from aiordd.formats.commit.earlier_output import KEEPING, EarlierOutput, folders_of
from aiordd.formats.commit.earlier_output import MANIFEST as MANIFEST
from aiordd.formats.commit.earlier_output import Mode as Mode
from aiordd.formats.commit.owners import owning
from aiordd.fs.file_errors import FileChangedError, UnfinishedOutputError
from aiordd.fs.filesystems import File, FileSystem, Location, join
from aiordd.fs.listing import COMMITTING, SAVE_JOB, SUCCESS, TEMPORARY, tables_above
from aiordd.fs.requests import for_each
from aiordd.fs.table_logs import STREAM_LOG, TABLE_LOGS

_LONGEST_NAME = 255
_STAGING_RETRIES = 2

_Moves = Sequence[tuple[str, str]]

# What is left to do of each commit that failed and could not be undone, by its id and its folder.
undoings: dict[tuple[str, str], Callable[[FileSystem], Awaitable[None]]] = {}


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
        typed_keys: Sequence[str] = (),
        remedy: str = "pass overwrite=True to replace it",
    ) -> None:
        self._system, self._folder = location
        self._path = location.path
        self._job = job
        self._mode, self._keys, self._extension = mode, keys, extension
        # Those of `keys` whose new values are not text. It must be set before the commit.
        self.typed_keys = typed_keys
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
            for name, kind in {**TABLE_LOGS, STREAM_LOG: "Spark stream's"}.items():
                with suppress(PermissionError):
                    if await self._system.entry(join(table, name)):
                        raise FileExistsError(
                            f"{self._path} is part of a {kind} table, whose {name} aiordd cannot update"
                        )
        if entry is not None:
            await self._earlier_output(set())
        self._made_folder, self._may_abort = entry is None, True
        for _ in range(_STAGING_RETRIES):
            with suppress(FileNotFoundError):  # Another save, as it ends, removes the folders being made.
                return await self._make_staging()
        await self._make_staging()

    async def _make_staging(self) -> None:
        await self._system.make_folder(self.staging.name)
        with suppress(FileExistsError):  # A resumed job has one.
            await self._system.create(join(self.staging.name, SUCCESS), b"")

    async def _earlier_output(self, written: set[str]) -> EarlierOutput:
        location = Location(self._system, self._folder)
        earlier = EarlierOutput(location, self._mode, self._keys, self._extension, self._remedy)
        await earlier.survey(written, self.typed_keys)
        spellings = {name.lower(): name for name in earlier.folders if self._mode in KEEPING}
        twins = [name for name in written if spellings.setdefault(name.lower(), name) != name]
        if twins and await self._system.entry(join(self.staging.name, SUCCESS.lower())):
            raise FileExistsError(
                f"{twins[0]} and {spellings[twins[0].lower()]} would be one folder in {self._path}, whose "
                "disk ignores letter case. Nothing was saved; spell such values one way, or use another disk."
            )
        return earlier

    async def earlier_file(self, names: Iterable[str]) -> File | None:
        """A file of the same format that will stay beside new ones of these names."""
        if self._mode not in KEEPING or not (kept := (await self._earlier_output(folders_of(names))).kept):
            return None
        return (await self._system.describe([kept]))[0]

    async def commit(self, files: Mapping[str, str]) -> None:
        """Publishes staged files, given as {final name: staged name}. Do not cancel it."""
        with owning() as owner:
            await self._commit(files, owner)

    async def _commit(self, files: Mapping[str, str], owner: Mapping[str, Any]) -> None:
        import json

        plan = {"job": self._job, **owner, "files": dict(files)}
        if self._mode in KEEPING:
            # Under another key, since a version that knows only "files" would replace what must stay.
            plan |= {"mode": self._mode, "keys": list(self._keys), "extension": self._extension}
            plan |= {"typed_keys": list(self.typed_keys), "added": plan.pop("files")}
        content, written = json.dumps(plan).encode(), folders_of(files)
        set_aside: list[_Moves] = []
        published: list[_Moves] = []
        try:
            await self._system.create(self._marker, content)
        except FileExistsError:
            raise busy(self._path) from None
        except OSError as error:
            await self._undo_or_say(owner["id"], partial(self._withdraw, content), error)
            raise
        self._may_abort = False
        try:
            earlier = await self._earlier_output(written)
            # Before any old output is touched, which a crash would leave with nothing to replace it.
            if not (await self._staged_names()).issuperset([SUCCESS, *files.values()]):
                raise _overtaken(self._path)
            await self._set_aside(earlier, set_aside)
            await self._publish(files, published)
        except Exception as error:
            await self._undo_or_say(owner["id"], partial(self._undo, set_aside, published, written), error)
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

    async def _undo_or_say(self, key: str, undo: Callable[[], Awaitable[None]], cause: Exception) -> None:
        def undo_later(system: FileSystem) -> Awaitable[None]:
            self._system = system  # This one's credentials may have expired by then.
            return undo()

        try:
            await undo()
        except OSError as error:
            self._may_abort, undoings[key, self._folder] = False, undo_later
            raise UnfinishedOutputError(
                f"the commit to {self._path} failed ({cause}), and could not be undone. This process's next "
                "save there will undo it first; or `await ctx.recover_output(path)` finishes it."
            ) from error
        self._may_abort = True

    async def _withdraw(self, content: bytes) -> None:
        """A marker whose writing failed may be there all the same, or on a full disk its first part."""
        stored = await self._system.content_of(self._marker)
        if stored is not None and content.startswith(stored):
            await self._system.remove(self._marker)

    async def _undo(self, set_aside: list[_Moves], published: list[_Moves], written: set[str]) -> None:
        """It can go on after a failure."""
        had_published = bool(published)
        await self._move_back(published)
        await self._prune(written if had_published else ())
        await self._move_back(set_aside)
        await self._system.remove(self._marker)

    async def _move_back(self, started: list[_Moves]) -> None:
        while started:
            moves = started[-1]
            targets = await self._system.entries([target for _, target in moves])
            arrived = [move for move, entry in zip(moves, targets, strict=True) if entry]
            sources = await self._system.entries([source for source, _ in arrived])
            states = list(zip(arrived, sources, strict=True))
            # An object store may have copied, but not deleted.
            await for_each(self._system.remove, [target for (_, target), remains in states if remains])
            await self._system.move_all(
                [(target, source) for (source, target), remains in states if not remains]
            )
            started.pop()  # Done again later, it would take old files for new ones of the same names.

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
        try:
            await self._system.remove(self._marker)
        except OSError as error:
            log.warning("the output in %s is whole, but %s remains: %s", self._path, COMMITTING, error)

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


def busy(path: str) -> UnfinishedOutputError:
    return UnfinishedOutputError(
        f"another save is committing to {path}. If it has died, `await ctx.recover_output(path)` finishes it."
    )


def _overtaken(path: str) -> FileExistsError:
    return FileExistsError(
        f"another save to {path} finished first, or {TEMPORARY} was removed, so this one saved nothing"
    )
