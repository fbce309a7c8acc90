"""Columns that are kept in folder names, as in `sales/date=2027-01-01/country=NO/part-00000.parquet`."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from math import isfinite
from numbers import Real
from typing import Any
from urllib.parse import quote, unquote

from aiordd.core.batches.arrays import may_be_absent, pa
from aiordd.core.batches.columns import Columns, without_columns
from aiordd.core.scan import Bounds
from aiordd.formats.arrow.schemas import packed, unpacked
from aiordd.fs.filesystems import File
from aiordd.fs.listing import HIDDEN

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_LONGEST_NAME = 255


def check_keys(keys: Sequence[str] | None) -> list[str]:
    if isinstance(keys, str) or not all(isinstance(key, str) for key in keys or ()):
        raise TypeError(f"partition_by must be a list of column names, not {keys!r}")
    for key in keys or ():
        if not key or key.startswith(HIDDEN) or list(keys or ()).count(key) > 1:
            raise ValueError(
                f"partition_by cannot have {key!r}: a name must come once, and readers skip a folder "
                'whose name starts with "_" or "."'
            )
    return list(keys or ())


def folder_of(keys: Sequence[str], values: Sequence[Any]) -> str:
    """Values are percent-encoded, so that none can leave its folder."""
    names = [f"{quote(key, safe='')}={_text_of(key, value)}" for key, value in zip(keys, values, strict=True)]
    if len(longest := max(names, key=len)) > _LONGEST_NAME:
        raise ValueError(f"a value of {unquote(longest.partition('=')[0])!r} is too long for a folder's name")
    return "/".join(names)


def _text_of(key: str, value: Any) -> str:
    if value is None:
        return _NULL
    if isinstance(value, str):
        return quote(str.__str__(value), safe="").replace(_NULL, "%5F" + _NULL[1:])
    if isinstance(value, bool) or type(value).__name__ == "bool":
        return str(bool(value)).lower()
    if isinstance(value, Real | date) or type(value).__name__ == "Decimal":
        return quote(str(value), safe="")
    raise TypeError(f"a {type(value).__name__} in {key!r} cannot name a folder; convert it to text in a map")


def is_misread(value: object) -> bool:
    """Whether JSON can hold `value`, and a reader could take another type from a folder's name."""
    if type(value) is str:
        return bool(_INTEGER.fullmatch(value))
    # A whole number is read as text if another folder's value is not one.
    return type(value) in (bool, int) or (type(value) is float and isfinite(value))


def texts_in(folders: str) -> dict[str, str | None]:
    """The columns that a path of folders gives, as text."""
    pairs = (name.split("=", 1) for name in folders.split("/") if name.find("=") > 0)
    return {unquote(key): None if text == _NULL else unquote(text) for key, text in pairs}


def meaning_of(folders: str, typed_keys: Collection[str]) -> tuple[object, ...]:
    """The same for all spellings of one path of folders. `typed_keys` are those whose values are not text."""
    texts = texts_in(folders).items()
    return tuple((key, _value_of(text) if text and key in typed_keys else text) for key, text in texts)


def _value_of(text: str) -> object:
    from decimal import Decimal  # Late, for a quick start.

    with suppress(ArithmeticError):
        if (number := Decimal(text)).is_finite():
            return number
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return text.lower()


class FolderColumns:
    """The columns that folders give to each of a source's files. Only folders below the given path count."""

    def __init__(self) -> None:
        # Each path that was given, up to its first wildcard.
        self._roots: list[str] = []
        # Whether all of a column's values survive the round trip through an integer.
        self.is_integer: dict[str, bool] = {}

    def add(self, given: str, files: Sequence[File]) -> None:
        given = given.rstrip("/")
        if not all(file.name == given or file.name.startswith(given + "/") for file in files):
            given = re.split(r"[*?\[{]", given)[0].rpartition("/")[0]
        self._roots = sorted({*self._roots, given + "/"}, key=len)
        for file in {file.name.rpartition("/")[0]: file for file in files if "=" in file.name}.values():
            for key, text in self._texts_of(file).items():
                fits = text is None or bool(_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63)
                self.is_integer[key] = self.is_integer.get(key, True) and fits

    def _texts_of(self, file: File) -> dict[str, str | None]:
        root = next((root for root in self._roots if file.name.startswith(root)), file.name)
        return texts_in(file.name[len(root) :].rpartition("/")[0])

    def added(self, batch: Sequence[Any], file: File) -> Sequence[Any]:
        """`batch` with the columns of its file's folders. One that the file has itself is left as it is."""
        if not self.is_integer:
            return batch
        texts = dict.fromkeys(self.is_integer) | self._texts_of(file)
        if isinstance(batch, Columns):
            if not any(may_be_absent(field) and field.name in texts for field in batch.table.schema):
                return Columns(self._in_table(batch.table, texts))
            batch = list(batch)
        values = {key: int(text) if text and self.is_integer[key] else text for key, text in texts.items()}
        for record in (record for record in batch if type(record) is dict):
            for key, value in values.items():
                record.setdefault(key, value)
        return batch

    def bounds(self, file: File, names: Collection[str], schema: Any = None) -> dict[str, Bounds]:
        """What its folders give to all rows of a file that has the columns `names`, and perhaps `schema`."""
        one: Sequence[Any] = (
            [{}] if schema is None or not self.is_integer else without_columns(1, schema.metadata)
        )
        row = self.added(one, file)[0]
        return {
            key: Bounds(value, value, value is None, True) for key, value in row.items() if key not in names
        }

    def _in_table(self, table: Any, texts: Mapping[str, str | None]) -> Any:
        written = written_types(table.schema)
        for key, text in texts.items():
            if key not in table.schema.names:
                kind = pa.int64() if self.is_integer[key] else pa.string()
                value = pa.scalar(text, pa.string())
                # Someone may have renamed the folder since.
                with suppress(pa.ArrowException):
                    if key in written.names:
                        kind = (value := value.cast(written.field(key).type)).type
                table = table.append_column(key, pa.repeat(value.cast(kind), table.num_rows))
        return table


# In a Parquet file's metadata: the types of the columns that its folders stand for.
_TYPES = b"aiordd.folder_columns"


def with_written_types(schema: Any, folder_fields: Sequence[Any]) -> Any:
    if not folder_fields:
        return schema
    return schema.with_metadata({**(schema.metadata or {}), _TYPES: packed(pa.schema(folder_fields)).hex()})


def written_types(schema: Any) -> Any:
    stored = (schema.metadata or {}).get(_TYPES)
    return unpacked(bytes.fromhex(stored.decode())) if stored else pa.schema([])
