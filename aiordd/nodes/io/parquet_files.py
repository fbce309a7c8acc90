"""Parquet files as one table: each row has all the columns that any of the files has."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

from aiordd.core.batches.columns import Columns, arrow
from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode, FirstPass
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.schemas import packed, unpacked
from aiordd.formats.key_value_folders import FolderColumns
from aiordd.formats.parquet.reader import ParquetInputFormat
from aiordd.fs.file_errors import FileChangedError, FileFormatError, malformed
from aiordd.fs.filesystems import File
from aiordd.fs.requests import for_each
from aiordd.nodes.io.file_partitions import FilePartition
from aiordd.nodes.io.files import FilesNode
from aiordd.nodes.io.tables import TypedSource


class ParquetFiles(FilesNode[Any], TypedSource):
    """The files' footers are read by a stage of their own, so that the driver need not import pyarrow."""

    input_format: ParquetInputFormat
    _all_columns: Any = None

    def first_passes(self) -> Sequence[FirstPass]:
        return self.schema_passes() if len(self._listed or ()) > 1 else ()

    def schema_passes(self) -> Sequence[FirstPass]:
        if self.schemas is not None or not self.node_state.partitions:
            return ()
        footers = _Footers(self.input_format, self._folder_columns)
        footers.on, footers.local_paths = self.on, self.local_paths
        footers.node_state.partitions = self.node_state.partitions
        return [FirstPass(self.node_state.id, "schema", footers, self._set_schemas)]

    def _set_schemas(self, parts: list[list[bytes]]) -> None:
        self.schemas = list(dict.fromkeys(chain.from_iterable(parts)))

    def __getstate__(self) -> dict[str, Any]:
        # A lone file's is found only when something asks for it, and must not change what was pickled.
        return {**super().__getstate__(), "schemas": self.schemas if len(self._listed or ()) > 1 else None}

    def _completed(self, batch: Sequence[Any], file: File) -> Sequence[Any]:
        table = _with_folder_columns(batch, file, self._folder_columns)
        if self._all_columns is None:
            fields = chain.from_iterable([*map(unpacked, self.schemas or ()), table.schema])
            self._all_columns = {}
            for field in fields:
                self._all_columns.setdefault(field.name, field.type)
        known, own = self._all_columns, set(table.schema.names)
        names = list(known) if self.input_format.columns is None else self.input_format.columns
        if unknown := [name for name in names if name not in known]:
            raise malformed(file.path, 0, f"no file has the column {unknown[0]!r}. Check columns=.")
        for name in (name for name in names if name not in own):
            table = table.append_column(name, arrow().nulls(table.num_rows, known[name]))
        return Columns(table.select(names))


def _with_folder_columns(batch: Any, file: File, folder_columns: FolderColumns) -> Any:
    return cast(Columns, folder_columns.added(batch, file)).table


class _Footers(BuiltinNode[bytes]):
    """The schemas of a partition's files, with their folders' columns."""

    def __init__(self, input_format: ParquetInputFormat, folder_columns: FolderColumns) -> None:
        self._format, self._folder_columns = input_format, folder_columns

    @property
    def indeterminate(self) -> bool:
        return False

    async def compute_batches(self, split: FilePartition, task: TaskContext) -> Batches[bytes]:
        async def schema_of(file: File) -> bytes | None:
            try:
                empty = Columns(arrow().Table.from_batches([], await self._format.schema_of(file)))
            except (FileFormatError, FileChangedError, FileNotFoundError):
                return None  # It is reported if its records turn out to be needed.
            table, wanted = _with_folder_columns(empty, file, self._folder_columns), self._format.columns
            names = table.schema.names
            return packed(
                table.select([name for name in (names if wanted is None else wanted) if name in names]).schema
            )

        schemas = await for_each(schema_of, [piece.file for piece in split.splits if piece.start == 0])
        yield list(dict.fromkeys(filter(None, schemas)))
