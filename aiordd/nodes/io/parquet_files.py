"""Parquet files as one table: each row has all the columns that any of the files has."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeAlias, cast

from aiordd.core.batches.arrays import pa
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.streams import Batches
from aiordd.core.builtin_node import BuiltinNode, FirstPass
from aiordd.core.lineage import partitions_of
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.schemas import packed, unpacked
from aiordd.formats.input import FileSplit
from aiordd.formats.key_value_folders import FolderColumns
from aiordd.formats.parquet.reader import ParquetInputFormat
from aiordd.fs.file_errors import FileChangedError, FileFormatError, malformed
from aiordd.fs.filesystems import MB, File
from aiordd.fs.local_files import LocalFileSystem
from aiordd.fs.requests import for_each
from aiordd.nodes.io.file_partitions import FilePartition
from aiordd.nodes.io.files import SMALL_FILE, FilesNode
from aiordd.nodes.io.tables import TypedSource

# The most that one source keeps of small remote files, which its schema stage has fetched whole.
_KEPT_BYTES = 16 * MB

# A partition's schemas, and the content of some of its files by the position of their split.
_Found: TypeAlias = tuple[list[bytes], dict[int, bytes]]


class ParquetFiles(FilesNode[Any], TypedSource):
    """The files' footers are read by a stage of their own, so that the driver need not import pyarrow."""

    input_format: ParquetInputFormat
    _all_columns: Any = None

    def first_passes(self) -> Sequence[FirstPass]:
        return self.schema_passes() if len(self._listed or ()) > 1 else ()

    def schema_passes(self) -> Sequence[FirstPass]:
        if self.schemas is not None or not self.node_state.partitions:
            return ()
        footers = _Footers(
            self.input_format, self._folder_columns, _KEPT_BYTES // len(self.node_state.partitions)
        )
        footers.on, footers.local_paths = self.on, self.local_paths
        footers.node_state.partitions = self.node_state.partitions
        return [FirstPass(self.node_state.id, "schema", footers, self._set_schemas)]

    def _set_schemas(self, parts: list[list[_Found]]) -> None:
        self.schemas = list(dict.fromkeys(schema for ((schemas, _),) in parts for schema in schemas))
        for partition, ((_, contents),) in zip(partitions_of(self), parts, strict=True):
            splits = partition.splits
            for i, content in contents.items():
                splits[i] = FileSplit(splits[i].file.holding(content), *splits[i][1:])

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
        names = list(filter(self.scan.wants, names))
        if unknown := [name for name in names if name not in known]:
            raise malformed(file.path, 0, f"no file has the column {unknown[0]!r}. Check columns=.")
        for name in (name for name in names if name not in own):
            table = table.append_column(name, pa.nulls(table.num_rows, known[name]))
        return Columns(table.select(names))


def _with_folder_columns(batch: Any, file: File, folder_columns: FolderColumns) -> Any:
    return cast(Columns, folder_columns.added(batch, file)).table


class _Footers(BuiltinNode[_Found]):
    """The schemas of a partition's files, with their folders' columns."""

    def __init__(self, input_format: ParquetInputFormat, folder_columns: FolderColumns, room: int) -> None:
        self._format, self._folder_columns, self._room = input_format, folder_columns, room

    @property
    def indeterminate(self) -> bool:
        return False

    async def compute_batches(self, split: FilePartition, task: TaskContext) -> Batches[_Found]:
        contents, room = {}, self._room

        async def schema_of(index: int) -> bytes | None:
            nonlocal room
            file = split.splits[index].file
            try:
                if 0 < file.size <= min(room, SMALL_FILE) and not isinstance(file.system, LocalFileSystem):
                    room -= file.size
                    contents[index] = await file.read()
                    file = file.holding(contents[index])
                empty = Columns(pa.Table.from_batches([], await self._format.schema_of(file)))
            except (FileFormatError, FileChangedError, FileNotFoundError):
                return None  # It is reported if its records turn out to be needed.
            table, wanted = _with_folder_columns(empty, file, self._folder_columns), self._format.columns
            names = table.schema.names
            return packed(
                table.select([name for name in (names if wanted is None else wanted) if name in names]).schema
            )

        schemas = await for_each(schema_of, [i for i, piece in enumerate(split.splits) if piece.start == 0])
        yield [(list(dict.fromkeys(filter(None, schemas))), contents)]
