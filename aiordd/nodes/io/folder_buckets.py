"""Sorts a partition's rows by the folder that each belongs in, so that one file is open at a time."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import date
from functools import partial
from itertools import groupby
from operator import getitem
from typing import Any, TypeAlias, cast

from aiordd.core.batches.arrays import pa
from aiordd.core.batches.columns import Columns
from aiordd.core.batches.stalls import Spill
from aiordd.core.batches.streams import BATCH_RECORDS, Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.task import TaskContext
from aiordd.formats.arrow.schemas import concatenated
from aiordd.formats.key_value_folders import folder_of, is_misread
from aiordd.fs.filesystems import MB
from aiordd.storage.memory import MemoryPool, MemoryReservation

# Roughly what a dict costs. The worker's resident memory is watched as well.
_ROW_BYTES = 512
_MOST_HELD = 256 * MB
_PLAIN = frozenset({str, int, bool, date, type(None)})
_POSITIONS = "aiordd.positions"

# What gives some of a folder's rows: they are in memory, or in a spill file.
_Stored: TypeAlias = Callable[[], Sequence[Any]]


class FolderBuckets:
    """Keeps each folder's rows in order, without the columns that the folder's name holds.

    With `keeps_misread`, a value stays in its row if the name would not give it back.
    """

    def __init__(self, keys: Sequence[str], task: TaskContext, keeps_misread: bool) -> None:
        self._keys, self._keeps_misread = keys, keeps_misread
        self._task = task
        self._pending: list[Sequence[Any]] = []
        self._spill: Spill | None = None
        self._rows: defaultdict[str, list[_Stored]] = defaultdict(list)
        # For each folder, one row of its columns for each way that they were typed.
        self.folder_rows: defaultdict[str, dict[object, Sequence[Any]]] = defaultdict(dict)
        self.text_keys: set[str] = set()

    async def fill(self, batches: Batches[Any]) -> None:
        # The driver has no pool, and writes only to a file system in its own memory.
        workspace = getattr(self._task, "workspace", None)
        with MemoryReservation(
            workspace.memory_pool if workspace else MemoryPool(sys.maxsize)
        ) as reservation:
            async for batch in batches:
                if type(batch) is Vector or self._keeps_misread:
                    batch = list(batch)
                self._pending.append(batch)
                # Sorting them makes a copy.
                size = 2 * (batch.size if isinstance(batch, Columns) else len(batch) * _ROW_BYTES)
                if reservation.must_spill(size) or reservation.size > min(
                    reservation.memory_pool.size // 2, _MOST_HELD
                ):
                    await self._sort(spills=True)
                    reservation.spilled()
            await self._sort(spills=False)

    async def _sort(self, spills: bool) -> None:
        pending, self._pending = self._pending, []
        for schema, run in groupby(
            pending, lambda batch: batch.table.schema if isinstance(batch, Columns) else None
        ):
            for folder, rows in self._of_dicts(run) if schema is None else self._of_columns(run):
                if rows is not None and spills:
                    self._spill = self._spill or self._task.stalls.new_spill()
                    self._rows[folder].append(self._spill.put(cast(Any, rows())))
                elif rows is not None:
                    self._rows[folder].append(rows)
                await self._task.pause()

    def _check(self, names: Collection[str]) -> None:
        if missing := [key for key in self._keys if key not in names]:
            raise ValueError(
                f"a record lacks {missing[0]!r}, which is in partition_by; give it None for no value"
            )
        if len(names) == len(self._keys):
            raise ValueError("partition_by has all of a record's columns, and leaves none for the files")

    def _add_folder(self, folder: str, types: object, batch: Sequence[Any], row: dict[str, Any]) -> None:
        self.folder_rows[folder][types] = batch
        self.text_keys.update(key for key, value in row.items() if isinstance(value, str))

    def _of_dicts(self, batches: Iterable[Sequence[Any]]) -> Iterator[tuple[str, _Stored | None]]:
        """None after each batch, so that the task can pause."""
        groups: defaultdict[str, list[Any]] = defaultdict(list)
        # Typed, since 1 and True are equal. It is only for values that read the same when they are equal.
        name_of = functools.lru_cache(maxsize=None, typed=True)(lambda *values: folder_of(self._keys, values))
        for batch in batches:
            for record in batch:
                if not isinstance(record, dict):
                    raise TypeError(f"partition_by needs dicts, but a record is a {type(record).__name__}")
                row = dict(record)
                values = [row.pop(key) for key in self._keys if key in row]
                if not row or len(values) < len(self._keys):
                    self._check(record)
                types = tuple(map(type, values))
                folder = name_of(*values) if _PLAIN.issuperset(types) else folder_of(self._keys, values)
                if types not in self.folder_rows[folder]:
                    self._add_folder(folder, types, [own := dict(zip(self._keys, values, strict=True))], own)
                if self._keeps_misread:
                    row.update(pair for pair in zip(self._keys, values, strict=True) if is_misread(pair[1]))
                groups[folder].append(row)
            yield "", None
        for folder, rows in groups.items():
            for start in range(0, len(rows), BATCH_RECORDS):
                yield folder, partial(getitem, rows, slice(start, start + BATCH_RECORDS))

    def _of_columns(self, batches: Iterable[Any]) -> Iterator[tuple[str, _Stored | None]]:
        table = concatenated([batch.table for batch in batches])
        self._check(table.schema.names)
        try:
            keys = table.select(self._keys).unify_dictionaries()
            numbered = keys.append_column(_POSITIONS, pa.arange(0, table.num_rows))
            groups = numbered.group_by(self._keys, use_threads=False).aggregate([(_POSITIONS, "list")])
        except pa.ArrowException:  # It cannot group by every type.
            yield from self._of_dicts(Columns(table).as_lists())
            return
        rest, values = table.drop_columns(self._keys).combine_chunks(), Columns(groups.select(self._keys))
        types = tuple(keys.schema.types)
        for number, (row, positions) in enumerate(zip(values, groups[_POSITIONS + "_list"], strict=True)):
            folder = folder_of(self._keys, list(row.values()))
            if types not in self.folder_rows[folder]:
                self._add_folder(folder, types, values[number : number + 1], row)
            yield folder, partial(_taken, rest, positions.values)

    async def rows_of(self, folder: str) -> Batches[Any]:
        for stored in self._rows.pop(folder):
            yield stored()
            await self._task.pause()


def _taken(table: Any, positions: Any) -> Columns:
    return Columns(table.take(positions))
