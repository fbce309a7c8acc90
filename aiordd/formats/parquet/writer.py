"""Writes Parquet through pyarrow, a row group at a time."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, repeat
from numbers import Real
from typing import Any

from aiordd.core.lifetimes import finish
from aiordd.formats.output import OutputFormat
from aiordd.formats.parquet.reader import load_pyarrow
from aiordd.fs.filesystems import MB

_ROW_GROUP_SIZE = 16 * MB
_COMPRESSIONS = ("none", "snappy", "gzip", "brotli", "lz4", "zstd")


class _Outbox(io.RawIOBase):
    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


class ParquetOutputFormat(OutputFormat[Any]):
    """Without `schema`, a file's columns and types are those of its first row group."""

    extension = ".parquet"
    compressible = False
    # A file with no rows would have no columns either, and other readers take the first file's.
    writes_empty_files = False

    def __init__(self, schema: Any = None, compression: str | None = "snappy") -> None:
        self._schema = schema
        self._compression = str(compression).lower()
        if self._compression not in _COMPRESSIONS:
            raise ValueError(f"compression must be one of {', '.join(_COMPRESSIONS)}, not {compression!r}")

    async def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        arrow, parquet = await load_pyarrow()
        outbox, writer = _Outbox(), None
        try:
            async for tables in self._row_groups(arrow, batches):
                try:
                    known: list[Any] = [writer.schema.empty_table()] if writer else []
                    table = arrow.concat_tables(known + tables, promote_options="permissive")
                    if any(f.type == arrow.string() != table[f.name].type for t in tables for f in t.schema):
                        raise arrow.ArrowInvalid("a column holds both str and bytes")
                    if writer and table.schema != writer.schema:
                        raise arrow.ArrowInvalid("later records have other fields or types than the first")
                    writer = writer or parquet.ParquetWriter(
                        outbox, table.schema, compression=self._compression, write_page_checksum=True
                    )
                except arrow.ArrowException as error:
                    raise _unfit("the records", error) from None
                await finish(asyncio.to_thread(writer.write_table, table, table.num_rows))
                yield outbox.take()
        finally:
            if writer:
                writer.close()
        yield outbox.take()

    async def _row_groups(
        self, arrow: Any, batches: AsyncIterator[Sequence[Any]]
    ) -> AsyncIterator[list[Any]]:
        tables, size = [], 0
        async for batch in batches:
            tables.append(arrow.table(dict(self._columns(arrow, batch)), schema=self._schema))
            if (size := size + tables[-1].nbytes + len(batch)) >= _ROW_GROUP_SIZE:
                yield tables
                tables, size = [], 0
        if tables:
            yield tables

    def _columns(self, arrow: Any, batch: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        if not all(issubclass(kind, dict) for kind in set(map(type, batch))):
            raise TypeError("Parquet holds dicts from column names to values; map the records to dicts first")
        names = list(dict.fromkeys(chain.from_iterable(batch)))
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"Parquet's column names must be strings, not {names}")
        if self._schema is not None:
            if unknown := [name for name in names if name not in self._schema.names]:
                raise ValueError(f"a record has the field {unknown[0]!r}, which schema= lacks")
            names = self._schema.names
        for name in names:
            values = list(map(dict.get, batch, repeat(name)))
            kind = None if self._schema is None else self._schema.field(name).type
            try:
                column = arrow.array(values, kind)
                if _would_alter(arrow.types, values, column.type):
                    raise ValueError(f"they would be altered by becoming {column.type}")
            except (arrow.ArrowException, ValueError, TypeError, OverflowError) as error:
                raise _unfit(f"the values of {name!r}", error) from None
            yield name, column


def _would_alter(types: Any, values: Sequence[Any], target: Any) -> bool:
    """pyarrow cuts 1.5 to fit an integer, takes 5 for a date, and drops unknown fields."""
    kinds = set(map(type, values))
    if types.is_struct(target):
        dicts = [value for value in values if isinstance(value, dict)]
        return not set(chain.from_iterable(dicts)) <= {field.name for field in target} or any(
            _would_alter(types, list(map(dict.get, dicts, repeat(field.name))), field.type)
            for field in target
        )
    if types.is_list(target) or types.is_large_list(target):
        members = list(chain.from_iterable(value for value in values if value is not None))
        return not kinds.isdisjoint({str, bytes, set, frozenset, dict}) or _would_alter(
            types, members, target.value_type
        )
    if types.is_integer(target):
        return not kinds <= {int, type(None)} and any(value is not None and value % 1 for value in values)
    if types.is_temporal(target) and any(issubclass(kind, Real) for kind in kinds):
        return True
    if types.is_time(target):
        return any(isinstance(value, time) and value.tzinfo is not None for value in values)
    if types.is_timestamp(target):
        return any(isinstance(v, datetime) and (v.tzinfo is None) != (target.tz is None) for v in values)
    unfit = (
        (types.is_floating, bool),
        (types.is_binary, str),
        (types.is_string, bytes),
        (types.is_date, datetime),
    )
    return any(is_type(target) and issubclass(kind, base) for is_type, base in unfit for kind in kinds)


def _unfit(what: str, error: Exception) -> TypeError:
    return TypeError(
        f"{what} do not fit one Parquet schema ({error}). Pass schema=, or convert them in a map."
    )
