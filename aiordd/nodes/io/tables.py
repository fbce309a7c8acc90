"""Nodes that take or give Arrow tables, and how the types of a source's columns reach them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import groupby
from typing import Any, TypeVar

from aiordd.core.batches.arrays import pa
from aiordd.core.batches.columns import Columns, is_table
from aiordd.core.batches.dictionaries import trimmed
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.builtin_node import FirstPass, scanned
from aiordd.core.lineage import parents_first
from aiordd.core.node import Node
from aiordd.core.node_state import Partition
from aiordd.core.scan import Scan
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.conversion import as_table_rows, table_of
from aiordd.formats.arrow.schemas import concatenated, known_types, packed
from aiordd.nodes.io.sources import Collection
from aiordd.nodes.unary import Unary, beside
from aiordd.storage.codec import FRAME_BYTES

T = TypeVar("T")


class TypedSource:
    """A source that can say, as packed Arrow schemas, what types its columns have."""

    schemas: Sequence[bytes] | None = None

    def schema_passes(self) -> Sequence[FirstPass]:
        """What must run before `schemas` is known."""
        return ()


class ArrowCollection(Collection[Any], TypedSource):
    def __init__(self, rows: Columns, count: int) -> None:
        super().__init__(rows, count)
        self.schemas = [packed(rows.table.schema)]

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool:
        return True


class TableReader(Unary[T]):
    """Makes tables of its parent's batches. Rows that a step has only selected keep their source's types."""

    def __init__(self, parent: Node[Any], on: str = "workers", needs_types: bool = True) -> None:
        super().__init__(parent, on=on)
        lineage = parents_first(parent, lambda node: node.node_state.typed_like)
        self._sources = [node for node in lineage if needs_types and isinstance(node, TypedSource)]
        self._schemas: list[bytes] = []

    def first_passes(self) -> Sequence[FirstPass]:
        return [first for source in self._sources for first in source.schema_passes()]

    @property
    def source_schemas(self) -> list[bytes]:
        found = (schema for source in self._sources for schema in source.schemas or ())
        return self._schemas or list(dict.fromkeys(found))

    def becomes_text(self, column: str) -> bool:
        return False

    async def rows(self, split: Partition, task: TaskContext, as_columns: bool = True) -> Batches[Any]:
        """`Columns`, or else plain sequences of records."""
        parent = scanned(self.parent, Scan(as_columns=True)) if as_columns and task.optimize else self.parent
        async with aclosing(task.open(parent, split, any_form=True)) as batches:
            async for batch in batches:
                if type(batch) is Vector:
                    batch = as_table_rows(batch, known_types(*self.source_schemas), self.becomes_text)
                for rows in batch.as_lists() if type(batch) is Vector else [batch]:
                    yield rows

    async def tables(
        self, split: Partition, task: TaskContext, schema: Any = None
    ) -> AsyncGenerator[Any, None]:
        known = known_types(*self.source_schemas)
        async with aclosing(self.rows(split, task)) as batches:
            async for batch in batches:
                yield table_of(batch, schema, known)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sources": [], "_schemas": self.source_schemas}


class Tables(TableReader[Vector]):
    """Each record is one of the parent's batches, as `Columns`."""

    def __init__(self, parent: Node[Any], schema: Any) -> None:
        super().__init__(parent)
        self.schema = schema

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Vector]:
        async with aclosing(self.tables(split, task, self.schema)) as tables:
            async for table in tables:
                # In pieces that the driver can read within a slice.
                yield list(Columns(table).in_frames(FRAME_BYTES))


class RecordBatches(TableReader[Any]):
    """Each record is a `pyarrow.RecordBatch` of `size` rows; a partition's last may be shorter."""

    mixes_files = True

    def __init__(self, parent: Node[Any], size: int) -> None:
        super().__init__(parent, beside(parent))
        self.size = size

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        pending, rows = [], 0
        async with aclosing(self.tables(split, task)) as tables:
            async for table in tables:
                pending.append(table)
                if (rows := rows + table.num_rows) >= self.size:
                    joined, whole = concatenated(pending), rows - rows % self.size
                    yield [
                        in_one_piece(joined.slice(start, self.size)) for start in range(0, whole, self.size)
                    ]
                    pending, rows = [joined.slice(whole)], rows - whole
        if rows:
            yield [in_one_piece(concatenated(pending))]


def in_one_piece(table: Any) -> Any:
    """A copy, since a slice would take the whole of its table along to another process."""
    columns = [pa.concat_arrays(column.chunks) for column in trimmed(table).columns]
    return pa.RecordBatch.from_arrays(columns, schema=table.schema)


class Unpacked(Unary[Any]):
    """Gives the rows of the tables among its parent's records. With `any_table`, of yielded ones too."""

    def __init__(self, parent: Node[Any], any_table: bool) -> None:
        super().__init__(parent, on=beside(parent))
        self.any_table = any_table

    def on_columns(self, scan: Scan, inputs: Sequence[bool]) -> bool:
        return self.any_table

    async def compute_batches(self, split: Partition, task: TaskContext) -> Batches[Any]:
        def holds_rows(record: Any) -> bool:
            return type(record) is Columns or (self.any_table and is_table(record))

        async with self.read(split, task) as batches:
            async for batch in batches:
                if not (self.any_table or Columns in map(type, batch)):
                    yield batch
                    continue
                for are_tables, records in groupby(batch, holds_rows):
                    run = list(records)
                    if not are_tables:
                        yield run
                        continue
                    for record in run:
                        yield record if type(record) is Columns else Columns.of(record)
