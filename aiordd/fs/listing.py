"""Which files a path, folder or pattern stands for."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import translate

from aiordd.core.pacing import Pacer
from aiordd.fs.file_errors import UnfinishedOutputError, changed
from aiordd.fs.filesystems import Entry, File, Location, join
from aiordd.fs.requests import for_each

SUCCESS, TEMPORARY, COMMITTING = "_SUCCESS", "_temporary", "_COMMITTING"

_HIDDEN = ("_", ".")
_WILDCARD = re.compile(r"[*?\[]")
_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


async def list_files(
    location: Location, *, recursive: bool = False, key_value_folders: bool = False
) -> list[File] | None:
    """The files in order of name, or None if nothing matches. A name that exists is never a pattern."""
    return await _Listing(location, recursive, key_value_folders).files()


def _choices(pattern: str) -> Iterator[str]:
    if (choice := _CHOICE.search(pattern)) is None:
        yield pattern
        return
    for option in choice[1].split(","):
        yield from _choices(pattern[: choice.start()] + option + pattern[choice.end() :])


class _Listing:
    """One walk of a location. It only reads, and refuses output that a save has not finished."""

    def __init__(self, location: Location, recursive: bool, key_value_folders: bool) -> None:
        self._key_value_folders = key_value_folders
        self._system, self._name = location
        self._recursive = recursive
        self._pacer = Pacer()
        self._stamps: dict[str, object] = {}

    async def files(self) -> list[File] | None:
        exact = await self._system.entry(self._name)
        matches = [exact] if exact else await self._expand_pattern()
        if not matches:
            return None
        found: dict[str, Entry] = {}
        folders = await self._gather(matches, found)
        while folders:
            inside = await self._inside(folders)
            folders = await self._gather(inside, found)
            strays = [
                name
                for name in folders
                if not (self._key_value_folders and name.rpartition("/")[2].find("=") > 0)
            ]
            if strays and not self._recursive and "**" not in self._name:
                raise IsADirectoryError(
                    f"{self._system.path_of(strays[0])} is a folder inside the folder being read. "
                    "Pass recursive=True to read it too, or a pattern that leaves it out."
                )
        files = await self._system.describe([found[name] for name in sorted(found)])
        # A commit between listing the names and the versions would give some of each output.
        committed = [folder for folder, stamp in self._stamps.items() if stamp is not None]
        for folder, stamp in zip(committed, await for_each(self._stamp, committed), strict=True):
            if stamp != self._stamps[folder]:
                raise changed(self._system.path_of(folder))
        return files

    async def _stamp(self, folder: str) -> object:
        """Differs after each commit to `folder`."""
        entry = await self._system.entry(join(folder, SUCCESS))
        if entry is None or entry.is_folder:
            return None
        return (await self._system.describe([entry]))[0].version

    async def _gather(self, entries: Sequence[Entry], files: dict[str, Entry]) -> list[str]:
        """Adds the files among `entries` to `files`, and returns the folders."""
        folders: dict[str, None] = {}
        async for some in self._pacer.portions(entries):
            folders |= {entry.name: None for entry in some if entry.is_folder}
            files |= {entry.name: entry for entry in some if not entry.is_folder}
        return list(folders)

    async def _expand_pattern(self) -> list[Entry]:
        parts = self._name.split("/")
        fixed = next((i for i, part in enumerate(parts) if re.search(r"[*?\[{]", part)), None)
        if fixed is None:
            return []
        while fixed < len(parts) - 1 and await self._system.entry("/".join(parts[: fixed + 1])):
            fixed += 1
        root = "/".join(parts[:fixed]) or ("/" if fixed else "")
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
                entries = await for_each(self._system.entry, [join(folder, part) for folder in folders])
                matches = [entry for entry in entries if entry]
        return matches

    async def _inside(self, folders: Sequence[str], pattern: str = "*", whole: bool = True) -> list[Entry]:
        """The children that match. With `whole`, they are about to be read, so must be finished output."""
        if whole and not self._system.lists_versions:
            self._stamps.update(zip(folders, await for_each(self._stamp, folders), strict=True))
        matches, fits = [], re.compile(translate(pattern)).match
        for folder, children in zip(folders, await for_each(self._system.children, folders), strict=True):
            hidden = set()
            async for some in self._pacer.portions(children):
                for child in some:
                    if (name := child.base).startswith(_HIDDEN):
                        hidden.add(name)
                        if not pattern.startswith(_HIDDEN):
                            continue
                    if pattern in ("*", name) or fits(name):
                        matches.append(child)
            if whole and SUCCESS not in hidden and hidden & {TEMPORARY, COMMITTING}:
                raise _unfinished(self._system.path_of(folder), COMMITTING in hidden)
        return matches


def _unfinished(path: str, committing: bool) -> UnfinishedOutputError:
    remedy = "`await ctx.recover_output(path)` finishes it" if committing else "run it again"
    return UnfinishedOutputError(
        f"{path} is not whole: it has {COMMITTING if committing else TEMPORARY} but no {SUCCESS}, so a save "
        f"to it has not finished. If that save has died, {remedy}."
    )
