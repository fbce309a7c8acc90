"""The rows of a table, as a reader or a user gave it. Table writers keep its columns' types."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from aiordd.core.batches.arrays import Array, pa, struct_of, with_leaves
from aiordd.core.batches.dictionaries import bytes_used, ordered_bytes, reconciled
from aiordd.core.batches.vector import Vector, in_one_piece, table_bytes, table_from

# What pandas calls an index that has no name.
_UNNAMED_INDEX = "__index_level_"


class Columns(Vector):
    """`table` is a `pyarrow.Table`, which nothing changes. Each of its rows stands for a dict."""

    __slots__ = ("table",)

    def __init__(self, table: Any) -> None:
        self.table = table

    @property
    def array(self) -> Array:
        return struct_of(list(self.table.schema), list(map(in_one_piece, self.table.columns)), len(self))

    @classmethod
    def of(cls, data: Any) -> "Columns":
        """The rows of anything that `is_table`."""
        table = pa.RecordBatchReader.from_stream(data).read_all()
        table = with_index(table, counted_index(table.schema, table.num_rows))
        names = table.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}, so a row cannot be a dict; rename one")
        if unnamed := [name for name in names if name.startswith(_UNNAMED_INDEX)]:
            table = table.drop_columns(unnamed)
        # Most kernels and writers do not take views, which Polars gives.
        schema = pa.schema(
            [field.with_type(with_leaves(field.type, _without_views)) for field in table.schema]
        )
        table = table if schema == table.schema else table.cast(schema)
        if schema:
            table = pa.Table.from_arrays(list(map(_unshared, table.columns)), schema=schema)
        return cls(reconciled(table))

    @property
    def size(self) -> int:
        return bytes_used(self.table)

    def in_frames(self, size: int) -> Iterator[Vector]:
        """Pieces to send one by one: of about `size` bytes, or as large as what each must repeat."""
        return self.in_batches(max(size, ordered_bytes(self.table)))

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return next(iter(Columns(self.table.slice(rows, 1))))
        return Columns(
            self.table.slice(rows.start, len(rows)) if rows.step == 1 else self.table.take(list(rows))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (table_bytes(self.table),)


def _unpacked(data: bytes) -> Columns:
    return Columns(table_from(data))


def without_columns(count: int, metadata: Any = None) -> Columns:
    return Columns(pa.Table.from_arrays([pa.nulls(count)], [""], metadata=metadata).select([]))


def is_table(value: object) -> bool:
    """Whether it is a table or frame of Arrow, pandas, Polars, DuckDB or their like; a lone column is not."""
    kind = type(value)
    return hasattr(kind, "__arrow_c_stream__") and not (hasattr(kind, "dtype") or hasattr(kind, "chunks"))


def counted_index(schema: Any, rows: int) -> dict[str, range]:
    """pandas exports a named index as a column, but only as metadata if its values are evenly spaced."""
    found = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # The metadata is anyone's text.
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] not in (None, *schema.names):
                found[str(index["name"])] = range(index["start"], index["stop"], index["step"])
    return {name: values for name, values in found.items() if len(values) == rows}


def with_index(table: Any, index: Mapping[str, range], start: int = 0) -> Any:
    """`table` holds the rows from `start` on."""
    for name, values in index.items():
        own = values[start : start + table.num_rows]
        table = table.append_column(name, pa.arange(own.start, own.stop, own.step))
    return table


def _unshared(column: Any) -> Any:
    """Arrow takes numbers from NumPy without a copy, and their owner may yet change them."""
    if not pa.types.is_primitive(column.type):
        return column
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)


def _without_views(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return pa.string() if kind == pa.string_view() else pa.binary() if kind == pa.binary_view() else kind


def items_of(result: Any) -> Any:
    """What a `map_batches` function returned, with a table as one item, for `Unpacked` to take apart."""
    if is_table(result):
        return [Columns.of(result)]
    if isinstance(result, dict) and result and all(map(_is_array, result.values())):
        raise TypeError(
            "a map_batches function returned a dict of columns, which would stand for its keys. Return "
            "pyarrow.table(columns) for its rows, or list(columns.items()) for its pairs."
        )
    return result


def _is_array(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (
        hasattr(value, "__array__") and hasattr(value, "__len__")
    )
