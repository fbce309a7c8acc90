"""Which files a path, folder or pattern stands for."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import translate

from aiordd.core.pacing import Pacer
from aiordd.fs.file_errors import UnfinishedOutputError, changed
from aiordd.fs.filesystems import Entry, File, Location, join
from aiordd.fs.table_logs import STREAM_LOG, TABLE_LOGS, Logs

SUCCESS, TEMPORARY, COMMITTING = "_SUCCESS", "_temporary", "_COMMITTING"
HIDDEN = ("_", ".")
# The folder of one of our saves in `_temporary`. Hadoop's jobs have other names.
SAVE_JOB = re.compile(r"[0-9a-f]{16}")

_WILDCARD = re.compile(r"[*?\[]")
_PATTERN = re.compile(r"[*?\[{]")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


async def list_files(
    location: Location, logs: Logs, *, recursive: bool = False, key_value_folders: bool = False
) -> list[File] | None:
    """The files in order of name, or None if nothing matches. A name that exists is never a pattern."""
    return await _Listing(location, logs, recursive, key_value_folders).files()


def is_key_value(name: str) -> bool:
    base = name.rpartition("/")[2]
    return base.find("=") > 0 and not base.startswith(".")


def is_hidden(entry: Entry) -> bool:
    # An archive that was made of "." has a folder of that name.
    base = entry.base
    return base.startswith(HIDDEN) and not (entry.is_folder and (base == "." or is_key_value(base)))


def tables_above(name: str) -> Iterator[str]:
    """The folders of which `name` may be a partition."""
    name = name.rstrip("/")
    while "://" not in name and is_key_value(name) and (name := name.rpartition("/")[0]):
        yield name


async def refuse_unfinished(folder: Location, hidden: Collection[str], *, has_data: bool) -> None:
    """Until it commits, a save of ours leaves the data beside it whole. Hadoop's does not."""
    if SUCCESS in hidden:
        return
    if COMMITTING in hidden:
        raise _unfinished(folder.path, True)
    if TEMPORARY in hidden:
        jobs = await folder.system.children(join(folder.name, TEMPORARY))
        if not (has_data and all(SAVE_JOB.fullmatch(job.base) for job in jobs)):
            raise _unfinished(folder.path, False)


def _choices(pattern: str) -> Iterator[str]:
    if (choice := _CHOICE.search(pattern)) is None:
        yield pattern
        return
    for option in choice[1].split(","):
        yield from _choices(pattern[: choice.start()] + option + pattern[choice.end() :])


class _Listing:
    """One walk of a location. It only reads, and refuses output that a save has not finished."""

    def __init__(self, location: Location, logs: Logs, recursive: bool, key_value_folders: bool) -> None:
        self._logs = logs
        self._key_value_folders = key_value_folders
        self._system, self._name = location
        self._recursive = recursive
        self._pacer = Pacer()
        self._stamps: dict[str, object] = {}
        # The same for folders of `key=value` folders, whose commits change what is below them.
        self._tables: dict[str, object] = {}

    async def files(self) -> list[File] | None:
        await self._watch(tables_above(self._name))
        exact = await self._system.entry(self._name)
        if not (exact.is_folder if exact else _PATTERN.search(self._name)):
            await self._watch_folders_of([self._name])
        matches = [exact] if exact else await self._expand_pattern()
        if not matches:
            await self._check_unchanged()
            return None
        found: dict[str, Entry] = {}
        folders = await self._gather(matches, found)
        while folders:
            inside = await self._inside(folders)
            folders = await self._gather(inside, found)
            strays = [name for name in folders if not (self._key_value_folders and is_key_value(name))]
            if strays and not self._recursive and "**" not in self._name:
                raise IsADirectoryError(
                    f"{self._system.path_of(strays[0])} is a folder inside the folder being read. "
                    "Pass recursive=True to read it too, or a pattern that leaves it out."
                )
        files = await self._system.describe([found[name] for name in sorted(found)])
        await self._check_unchanged()
        return files

    async def _check_unchanged(self) -> None:
        """A commit between listing the names and the versions would give some of each output."""
        committed = [folder for folder, stamp in self._stamps.items() if stamp is not None]
        for before, now in (
            (self._tables, await self._table_stamps(list(self._tables))),
            (self._stamps, await self._stamps_of(committed)),
        ):
            for folder, stamp in now.items():
                if stamp != before[folder]:
                    raise changed(self._system.path_of(folder))

    async def _stamps_of(self, folders: Sequence[str]) -> dict[str, object]:
        """Each differs after a commit to its folder."""
        entries = await self._system.entries([join(folder, SUCCESS) for folder in folders])
        marks = {folder: e for folder, e in zip(folders, entries, strict=True) if e and not e.is_folder}
        stamps: dict[str, object] = dict.fromkeys(folders)
        try:
            files = await self._system.describe(list(marks.values()))
        except FileNotFoundError:  # A commit has just set one aside.
            raise changed(self._system.path_of(self._name)) from None
        for folder, file in zip(marks, files, strict=True):
            # All empty S3 objects have one ETag.
            stamps[folder] = file.version, (marks[folder].details or {}).get("LastModified")
        return stamps

    async def _watch(self, tables: Iterable[str]) -> None:
        if new := [table for table in dict.fromkeys(tables) if table not in self._tables]:
            # Access may have been granted to one partition alone.
            with suppress(PermissionError):
                for table, logs in (await self._names_in(new, [*TABLE_LOGS, STREAM_LOG])).items():
                    self._logs.note(Location(self._system, table), logs)
                self._tables |= await self._table_stamps(new)

    async def _watch_folders_of(self, names: Iterable[str]) -> None:
        """A list of a folder's parts, as `glob.glob` makes, must not be a way round that folder's checks."""
        folders = []
        for name in names:
            folder, slash, base = name.rpartition("/")
            is_part = base.startswith("part-") or base.endswith(".parquet") or is_key_value(folder)
            if is_part and "://" not in name and not base.startswith(HIDDEN):
                for table in (folder or slash, *tables_above(folder)):
                    if (path := self._system.path_of(table)) not in self._logs.checked:
                        self._logs.checked.add(path)
                        folders.append(table)
        await self._watch(folders)

    async def _names_in(self, folders: Sequence[str], names: Collection[str]) -> dict[str, list[str]]:
        """Those of `names` that each folder has."""
        found = iter(await self._system.entries([join(folder, name) for folder in folders for name in names]))
        return {folder: [name for name in names if next(found)] for folder in folders}

    async def _table_stamps(self, tables: Sequence[str]) -> dict[str, object]:
        stamps = await self._stamps_of(tables)
        bare = [table for table in tables if stamps[table] is None]
        for table, markers in (await self._names_in(bare, (COMMITTING, TEMPORARY))).items():
            await refuse_unfinished(Location(self._system, table), markers, has_data=True)
        return stamps

    async def _gather(self, entries: Sequence[Entry], files: dict[str, Entry]) -> list[str]:
        """Adds the files among `entries` to `files`, and returns the folders."""
        folders: dict[str, None] = {}
        async for some in self._pacer.portions(entries):
            folders |= {entry.name: None for entry in some if entry.is_folder}
            files |= {entry.name: entry for entry in some if not entry.is_folder}
        return list(folders)

    async def _expand_pattern(self) -> list[Entry]:
        parts = self._name.split("/")
        fixed = next((i for i, part in enumerate(parts) if _PATTERN.search(part)), None)
        if fixed is None:
            return []
        while fixed < len(parts) - 1 and await self._system.entry("/".join(parts[: fixed + 1])):
            fixed += 1
        root = "/".join(parts[:fixed]) or ("/" if fixed else "")
        await self._watch(tables_above(root))
        matches = []
        for pattern in _choices("/".join(parts[fixed:])):
            matches += await self._match(root, [part for part in pattern.split("/") if part])
        return matches

    async def _match(self, root: str, parts: list[str]) -> list[Entry]:
        matches = [Entry(root, True)]
        for depth, part in enumerate(parts, 1):
            folders = await self._gather(matches, {})
            if part == "**":
                matches = []
                while folders:
                    matches += [Entry(folder, True) for folder in folders]
                    folders = await self._gather(await self._inside(folders, whole=False), {})
            elif _WILDCARD.search(part) and "://" not in root:
                matches = await self._inside(folders, part, whole=depth == len(parts))
            else:
                if is_key_value(part) and "://" not in root:
                    await self._watch(folder for folder in folders if not is_key_value(folder))
                names = [join(folder, part) for folder in folders]
                await self._watch_folders_of(names if depth == len(parts) else ())
                matches = [entry for entry in await self._system.entries(names) if entry]
        return matches

    async def _inside(self, folders: Sequence[str], pattern: str = "*", whole: bool = True) -> list[Entry]:
        """The children that match. With `whole`, they are about to be read, so must be finished output."""
        if whole and not self._system.lists_versions:
            self._stamps |= await self._stamps_of(folders)
        matches, tables, fits = [], [], re.compile(translate(pattern)).match
        for folder, children in zip(folders, await self._system.children_of(folders), strict=True):
            hidden, has_partitions = set(), False
            async for some in self._pacer.portions(children):
                for child in some:
                    has_partitions = has_partitions or (child.is_folder and is_key_value(child.name))
                    if (name := child.base).startswith(HIDDEN) and is_hidden(child):
                        hidden.add(name)
                        if not pattern.startswith(HIDDEN):
                            continue
                    if pattern in ("*", name) or fits(name):
                        matches.append(child)
            if pattern.startswith(HIDDEN) and not is_key_value(pattern):
                has_partitions = False
            else:
                self._logs.note(Location(self._system, folder), hidden)
            if whole or has_partitions or COMMITTING in hidden:
                location = Location(self._system, folder)
                await refuse_unfinished(location, hidden, has_data=len(children) > len(hidden))
            if has_partitions and (SUCCESS in hidden or not is_key_value(folder)):
                tables.append(folder)
        await self._watch(tables)
        return matches


def _unfinished(path: str, committing: bool) -> UnfinishedOutputError:
    remedy = "`await ctx.recover_output(path)` finishes it" if committing else "run it again"
    return UnfinishedOutputError(
        f"{path} is not whole: it has {COMMITTING if committing else TEMPORARY} but no {SUCCESS}, so a save "
        f"to it has not finished. If that save has died, {remedy}."
    )
