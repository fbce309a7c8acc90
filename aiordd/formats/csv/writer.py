"""Writes records as CSV, with one header for all the parts of a save."""

import sys
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Literal

from aiordd.core.batches.columns import Columns
from aiordd.core.batches.conversion import values_of
from aiordd.core.batches.dicts import as_dicts
from aiordd.core.batches.streams import Batches
from aiordd.core.pacing import Pacer
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.schemas import unpacked
from aiordd.formats.csv.cells import Formulas, texts_of
from aiordd.formats.csv.dialect import USUAL_DELIMITERS, Dialect
from aiordd.formats.csv.reader import CsvInputFormat
from aiordd.formats.input import FileSplit
from aiordd.formats.output import TableOutputFormat
from aiordd.fs.filesystems import File

_ROWS_AT_ONCE = 2048
MIXED = "some records have names and others do not. Pass columns= to name the fields of tuples and lists."


class CsvOutputFormat(TableOutputFormat):
    """Its `schema` is the header's line, which is empty for rows that have no names."""

    extension = ".csv"

    def __init__(self, columns: Sequence[str] | None, delimiter: str, formulas: Formulas) -> None:
        if formulas not in (None, "escape", "keep"):
            raise ValueError(f'formulas must be "escape", "keep" or None, not {formulas!r}')
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, not {columns!r}")
        self._dialect = Dialect(delimiter or "").checked()
        self._delimiter = delimiter
        self._formulas: Formulas | Literal["escape_all"] = formulas
        self._columns = None if columns is None else list(columns)
        if self._columns is not None:
            self._header(self._columns)
        self._reader = CsvInputFormat(ErrorPolicy(), self._dialect, max_record_size=sys.maxsize)

    async def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        wanted = [name for name in self._columns or () if name not in self.folder_keys]
        if self._columns and not wanted:
            raise ValueError("partition_by has all of columns=, and leaves none for the files")
        if self.schema:
            wanted = self._names_in(self.schema)
            yield self.schema
        names, pacer = wanted, Pacer()
        async for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                rows = batch[start : start + _ROWS_AT_ONCE]
                found = by_name(rows, wanted)
                if self.schema is None:
                    names = wanted or list(found or ())
                    self.schema = b"" if found is None else self._header(names)
                    yield self.schema
                if (found is None) == bool(self.schema):
                    raise TypeError(MIXED)
                if found is None:
                    for _, run in groupby(rows, len):
                        yield self._lines(dict(enumerate(zip(*run, strict=True))), is_bare=True)
                else:
                    columns = dict.fromkeys(names, [None] * len(rows)) | found
                    if len(columns) > len(names):
                        # With this file's columns too, so that the next does not have to widen for them.
                        wider = as_dicts(list(columns), zip(*columns.values(), strict=True))
                        self.unwritten = [wider, batch[start + _ROWS_AT_ONCE :]]
                        return
                    yield self._lines(columns, is_bare=len(columns) == 1)
                await pacer.pause()

    def _lines(self, columns: Mapping[Any, Sequence[Any]], is_bare: bool) -> bytes:
        """Rows are bare if no header shows their delimiter, so that a reader could take another for it."""
        if not columns:
            raise ValueError("a record has no fields, and CSV has no row for that")
        special = f'"\r\n{self._delimiter}' + (USUAL_DELIMITERS + "\ufeff" if is_bare else "")
        texts = [texts_of(name, values, self._formulas, special) for name, values in columns.items()]
        if not all(map(str.strip, texts[0])):  # Readers skip a blank row unless it has quotes.
            texts[0] = [row[0] if "".join(row).strip() else f'"{row[0]}"' for row in zip(*texts, strict=True)]
        # One join for all the rows, with the cells put between the delimiters.
        pieces = ([self._delimiter] * (2 * len(texts) - 1) + ["\n"]) * len(texts[0])
        for position, cells in enumerate(texts):
            pieces[2 * position :: 2 * len(texts)] = cells
        return "".join(pieces).encode()

    def _header(self, names: Sequence[Any]) -> bytes:
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"a column's name must be a string, not {name!r}; convert the keys in a map")
            # An empty name at the right is taken for a spreadsheet's padding.
            if name != name.strip() or name == names[-1] == "":
                raise ValueError(f"readers would trim the name of the column {name!r}; rename it")
        for name, count in Counter(texts_of(name, [name], self._formulas)[0] for name in names).items():
            if count > 1:
                raise ValueError(f"{count} columns are named {name!r}")
        return self._lines({name: [name] for name in names}, is_bare=True)

    def _names_in(self, header: bytes) -> list[str]:
        return list(next(self._dialect.reader(header.decode())))

    def widest(self, schemas: Sequence[bytes], existing: bytes | None) -> bytes:
        if not all(schemas):
            raise TypeError(
                MIXED if any(schemas) else "to add tuples or lists to earlier output, pass columns="
            )
        names = list(dict.fromkeys(chain.from_iterable(map(self._names_in, schemas))))
        if existing is None:
            return self._header(names)
        earlier = self._names_in(existing)
        if new := [name for name in names if name not in earlier]:
            raise ValueError(
                f"the column {new[0]!r} is not in the header of the earlier output, {earlier}. Leave it out "
                "with columns=, check delimiter=, or save to another folder."
            )
        if moved := [key for key in self.folder_keys if key in earlier]:
            raise ValueError(f"the earlier output has the column {moved[0]!r} in its files, not in folders")
        return existing

    def schema_of_nothing(self) -> bytes | None:
        of_sources = (name for schema in self.source_schemas for name in unpacked(schema).names)
        names = self._columns or list(dict.fromkeys(of_sources))
        return self._header(names) if names else None

    async def schema_in(self, file: File) -> bytes | None:
        layout, _ = await self._reader.read_header(file)
        return self._header(layout.columns) if layout and layout.columns else None

    def read_back(self, file: File, task: TaskContext) -> Batches[Any]:
        return self._reader.read_batches(FileSplit(file, 0, file.size), task)


def by_name(rows: Sequence[Any], wanted: Sequence[str]) -> dict[str, Sequence[Any]] | None:
    """The values of the `wanted` columns, or of all if none is. None if the rows have no names."""
    if isinstance(rows, Columns):
        names = [name for name in rows.table.schema.names if not wanted or name in wanted]
        return {name: values_of(name, rows.table[name]) for name in names}
    kinds = set(map(type, rows))
    if kinds <= {tuple, list} and not wanted:
        return None
    if kinds <= {tuple, list} and set(map(len, rows)) == {len(wanted)}:
        return dict(zip(wanted, zip(*rows, strict=True), strict=True))
    if kinds != {dict}:
        rows = [_as_dict(row, wanted) for row in rows]
    if wanted or len(set(map(len, rows))) == 1:
        with suppress(KeyError):
            return {name: list(map(itemgetter(name), rows)) for name in wanted or rows[0]}
    return {
        name: [row.get(name) for row in rows] for name in wanted or dict.fromkeys(chain.from_iterable(rows))
    }


def _as_dict(row: Any, wanted: Sequence[str]) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    if not isinstance(row, tuple | list):
        raise TypeError(
            f"a CSV row is a dict, tuple or list, but a record is a {type(row).__name__}. Convert it in a "
            "map, or use save_as_text_file."
        )
    fields = getattr(row, "_fields", ())
    names = fields if all(name in fields for name in wanted) else wanted
    if not names:
        raise TypeError(MIXED)
    if len(row) != len(names):
        raise ValueError(f"a record has {len(row)} fields, and columns= names {len(names)}")
    return dict(zip(names, row, strict=True))
