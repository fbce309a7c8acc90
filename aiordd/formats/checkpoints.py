"""A checkpoint's files: a manifest, and pickles whose records keep their classes from run to run.

A class that cannot be imported, such as one of `__main__`, is pickled by value, and the next run would
load a look-alike whose records equal none of its own. So a checkpoint names the class as well.
"""

import io
import pickle
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiordd.core.errors import CallSite, ShippingError
from aiordd.formats.commit.committer import part_name
from aiordd.formats.commit.earlier_output import MANIFEST
from aiordd.formats.pickles import PickleInputFormat, PickleOutputFormat
from aiordd.fs.file_errors import FileFormatError, UnfinishedOutputError, changed
from aiordd.fs.filesystems import File, Location, join
from aiordd.fs.listing import COMMITTING, SUCCESS, TEMPORARY
from aiordd.shipping.pickling import RecordPickler
from aiordd.shipping.serialized_node import SerializedNode

VERSION = 2
# The fields that are read in each version, and their types.
_FIELDS: dict[int, dict[str, Any]] = {
    1: {"partitions": int},
    2: {"partitions": int, "sizes": list, "hashing": str | None, "work": str, "files": list},
}
# The largest record that a SequenceFile can hold: what could be saved can be read back.
_ANY_RECORD = 1 << 31
NO_SITE = CallSite("checkpoint", "", 0)

_Classes = dict[tuple[str, str], type]


async def read_manifest(location: Location) -> Any:
    """None if there is none."""
    import json

    system, folder = location
    if (entry := await system.entry(join(folder, MANIFEST))) is None:
        return None
    (file,) = await system.describe([entry])
    try:
        manifest = json.loads(await file.read())
        if (version := manifest["version"]) not in _FIELDS:
            raise ValueError(f"it has version {version}, and this aiordd reads versions 1 to {VERSION}")
        for name, kind in _FIELDS[version].items():
            if not isinstance(manifest.get(name, ...), kind):
                raise ValueError(f"its field {name!r} is missing or damaged")
        if manifest["partitions"] < 0 or (version > 1 and manifest["partitions"] != len(manifest["sizes"])):
            raise ValueError("its number of partitions is wrong")
    except (ValueError, KeyError, TypeError) as error:
        raise FileFormatError(f"{file.path} cannot be read as a checkpoint's manifest: {error}") from None
    return manifest


async def part_files(location: Location, manifest: Any) -> Sequence[File]:
    """The file of each partition, if the checkpoint is whole."""
    system, path = location.system, location.path
    folder = await system.entry(location.name)
    if folder is None:
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    entries = {e.base: e for e in await system.children(location.name)} if folder.is_folder else {}
    if COMMITTING in entries or (manifest is None and TEMPORARY in entries):
        raise UnfinishedOutputError(
            f"the checkpoint {path} is not whole. If its run has died, checkpoint(path, resume=True) "
            "completes it."
        )
    if manifest is None:
        raise FileFormatError(f"{path} is not a checkpoint, since it has no {MANIFEST}")
    names = map(part_name, range(manifest["partitions"]))
    if (lacking := next((name for name in names if name not in entries), None)) or SUCCESS not in entries:
        raise UnfinishedOutputError(f"the checkpoint {path} lacks {lacking or SUCCESS}; remove it")
    files = await system.describe([entries[part_name(index)] for index in range(manifest["partitions"])])
    if await read_manifest(location) != manifest:
        raise changed(path)
    # A part that is cut between two records would read without an error.
    for file, size in zip(files, manifest.get("sizes", ()), strict=False):
        if file.seekable and file.size != size:
            raise FileFormatError(f"{file.path} is damaged: it has {file.size} bytes, and had {size}")
    return files


def classes_of_main() -> list[type]:
    found = [value for value in vars(sys.modules["__main__"]).values() if isinstance(value, type)]
    return [kind for kind in found if kind.__module__ == "__main__"]


def named_class(name: tuple[str, str], definition: bytes, python: str | None = None) -> Any:
    """Stored checkpoints call this, so it cannot move. Version 1 does not say which Python wrote it."""
    if python not in (None, sys.implementation.cache_tag):
        raise FileFormatError(
            f"the checkpoint holds the class {name[1]} as bytecode of {python}, which this Python cannot "
            "run. Define the class at the top of your script, or read the checkpoint with that Python."
        )
    return pickle.loads(definition)


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


class _NamingPickler(RecordPickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is object:
            raise ShippingError(
                "a checkpoint cannot hold a bare object(), since another run would not get the same object "
                "back. Mark such records with None or with a member of an Enum."
            )
        if isinstance(obj, type) and not _can_be_imported(obj):
            return named_class, (_name_of(obj), RecordPickler.pickled(obj), sys.implementation.cache_tag)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    classes: _Classes

    def find_class(self, module: str, name: str) -> Any:
        classes = self.classes
        if (module, name) == (__name__, named_class.__name__):
            return lambda key, *definition: classes.get(key) or named_class(key, *definition)
        return classes.get((module, name)) or super().find_class(module, name)


class CheckpointOutputFormat(PickleOutputFormat):
    def dumps_by_value(self, records: list[Any]) -> bytes:
        return _NamingPickler.pickled(records)

    def _pickled(self, records: list[Any]) -> list[bytes]:
        pickles = super()._pickled(records)
        # Plain pickle takes a bare object() in silence, but has to name its class.
        if any(pickle.SHORT_BINUNICODE + b"\x06object" in data for data in pickles):
            _NamingPickler.pickled(records)
        return pickles


class CheckpointInputFormat(PickleInputFormat):
    """Records whose class has the name of one of `classes` get that class."""

    def __init__(self, classes: Sequence[type]) -> None:
        super().__init__(_ANY_RECORD)
        classes = list({id(kind): kind for kind in classes}.values())
        uses = Counter(map(_name_of, classes))
        self.classes = {
            _name_of(kind): kind
            for kind in classes
            if uses[_name_of(kind)] == 1 and not _can_be_imported(kind) and travels(kind)
        }

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self.classes
        return unpickler.load()


def _can_be_imported(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return kind.__module__ != "__main__"


def travels(value: object, origin: CallSite = NO_SITE) -> bool:
    try:
        SerializedNode.of(value, origin)
    except ShippingError:
        return False
    return True
