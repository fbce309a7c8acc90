"""What a save finds in its folder: whether it may go there, and what it replaces."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias
from urllib.parse import unquote

from aiordd.core.pacing import Pacer
from aiordd.formats.key_value_folders import meaning_of
from aiordd.fs.compression import codec_of
from aiordd.fs.filesystems import Entry, Location, join
from aiordd.fs.listing import (
    COMMITTING,
    SUCCESS,
    TEMPORARY,
    is_hidden,
    is_key_value,
    refuse_unfinished,
)
from aiordd.fs.table_logs import STREAM_LOG, TABLE_LOGS

MANIFEST = "_checkpoint.json"

# What becomes of earlier output: it is refused, replaced, kept, or replaced only in the folders written.
Mode: TypeAlias = Literal["create", "overwrite", "append", "partitions"]
KEEPING = ("append", "partitions")

# What a job of ours or of Hadoop's leaves, with Hadoop's checksum files.
_OUTPUT = re.compile(rf"\.?(?:part-(?:[mr]-)?\d{{5,}}(?:[-.].*)?|{SUCCESS}(?:\.crc)?|{re.escape(MANIFEST)})")
_FINDER = ".DS_Store"
# Each has a list of its files, so its readers would not see a change.
_CATALOGUED = {
    MANIFEST: "a checkpoint",
    **{name: f"a {kind} table" for name, kind in TABLE_LOGS.items()},
    STREAM_LOG: "a Spark stream's output",
    "_metadata": "a Parquet dataset with a summary file",
}
_SAME_FORMAT = {"json": "jsonl", "ndjson": "jsonl", "parq": "parquet", "pq": "parquet"}


def folders_of(names: Iterable[str]) -> set[str]:
    """Every folder on the way to these files."""
    folders = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return folders


def _format_of(name: str) -> str:
    parts = name.lower().split(".")[1 : -1 if codec_of(name) else None]
    return _SAME_FORMAT.get(parts[-1], parts[-1]) if parts else ""


class EarlierOutput:
    """One look at a save's folder. Names are relative to that folder."""

    def __init__(
        self, location: Location, mode: Mode, keys: Sequence[str], extension: str, remedy: str
    ) -> None:
        self._location, self._mode, self._keys, self._remedy = location, mode, keys, remedy
        self._format = _format_of(f"part{extension}")
        # A data file that will stay beside the new ones.
        self.kept: Entry | None = None
        self.replaced: list[str] = []
        self.folders: list[str] = []

    async def survey(self, written: Collection[str], typed_keys: Collection[str]) -> None:
        """Raises if the save may not go here. Of output that stays, it reads only the `written` folders
        and enough others to find a file that stays, so adding a day costs the same however many there are."""
        system, root = self._location
        level, others, pacer = [""], list[str](), Pacer()
        # Another program, or a value of another type, may have spelt a written folder's name otherwise.
        written, meanings = set(written), {meaning_of(name, typed_keys) for name in written}
        while level:
            listings = await system.children_of([join(root, folder) if folder else root for folder in level])
            if level == [""] and self._mode in KEEPING and not all(map(is_hidden, listings[0])):
                # Our `_SUCCESS` would vouch for another program's half.
                await refuse_unfinished(
                    self._location, {entry.base for entry in listings[0]} - {COMMITTING}, has_data=True
                )
            inner = []
            for folder, entries in zip(level, listings, strict=True):
                for entry in entries:
                    name = join(folder, entry.base)
                    if self._mode in ("overwrite", "partitions") and entry.name.endswith(f"//{entry.base}"):
                        raise self._refusal(f"holds {name} behind a doubled slash, which no job writes")
                    if self._mode in KEEPING:
                        self._check_beside(name, entry, self._mode == "partitions" and folder in written)
                    elif name not in (TEMPORARY, COMMITTING, _FINDER):
                        self._check_replaced(name, entry)
                    if entry.is_folder and not is_hidden(entry):
                        inner.append(name)
                        if self._mode == "partitions" and meaning_of(name, typed_keys) in meanings:
                            written.add(name)
                        if entry.is_link and (
                            self._mode == "overwrite" or (self._mode == "partitions" and name in written)
                        ):
                            raise self._refusal(
                                f"holds the link {name}, whose files are not its own to replace"
                            )
                    await pacer.pause()
            self.folders += inner
            level = [name for name in inner if self._mode not in KEEPING or name in written]
            others += [name for name in inner if self._mode in KEEPING and name not in written]
            if others and not level and not self.kept:
                level = [others.pop()]
        if self._mode == "partitions":
            self._check_spellings(typed_keys)

    def _check_spellings(self, typed_keys: Collection[str]) -> None:
        """Where `k=7` and `k=007` both have files, they may be two texts, of which only one is replaced."""
        first: dict[object, str] = {}
        for folder in sorted({name.rpartition("/")[0] for name in self.replaced}):
            other = first.setdefault(meaning_of(folder, typed_keys), folder)
            if meaning_of(other, ()) != meaning_of(folder, ()):
                raise FileExistsError(
                    f"{self._location.path} holds both {other} and {folder}, so it is unclear which to "
                    "replace. Nothing was saved; give that key as text, spelt as its folder is."
                )

    def _check_replaced(self, name: str, entry: Entry) -> None:
        if self._mode == "create":
            raise FileExistsError(f"{self._location.path} exists and is not empty; {self._remedy}")
        if not entry.is_folder and (_OUTPUT.fullmatch(entry.base) or entry.base == _FINDER):
            self.replaced.append(name)
        elif not (entry.is_folder and is_key_value(name)):
            raise FileExistsError(
                f"{self._location.path} holds {name}, which is not a job's output, so overwrite=True "
                "will not replace it. Choose another path, or empty the folder yourself."
            )

    def _check_beside(self, name: str, entry: Entry, is_rewritten: bool) -> None:
        base, depth = entry.base, name.count("/")
        if base in _CATALOGUED:
            raise self._refusal(f"holds {name}, so it is {_CATALOGUED[base]}, which aiordd cannot add to")
        if base == COMMITTING and depth:
            raise self._refusal(f"holds {name}, so a save to that folder has not finished")
        if is_hidden(entry):
            # Hadoop would check a new file against the checksum of the old one.
            if name == SUCCESS or (is_rewritten and base.endswith(".crc") and not entry.is_folder):
                self.replaced.append(name)
            return
        key = unquote(base.partition("=")[0]) if entry.is_folder and is_key_value(name) else None
        fits = [key] == list(self._keys[depth : depth + 1]) if entry.is_folder else depth == len(self._keys)
        if not fits:
            layout = f"partition_by={list(self._keys)}" if self._keys else "a save with no partition_by"
            raise self._refusal(f"holds {name}, which does not fit the layout of {layout}")
        if not entry.is_folder:
            if _format_of(base) != self._format:
                ours = f"the extension .{self._format}" if self._format else "no extension"
                raise self._refusal(
                    f"holds {name}, which is of another format: this save's files have {ours}"
                )
            if is_rewritten:
                self.replaced.append(name)
            else:
                self.kept = self.kept or entry

    def _refusal(self, cause: str) -> FileExistsError:
        return FileExistsError(f"{self._location.path} {cause}. Nothing was saved; choose another path.")
