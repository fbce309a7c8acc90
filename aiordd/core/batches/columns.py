"""A batch held as Arrow columns. Its rows become dicts only for a reader that needs them."""

import functools
from collections.abc import Iterator
from itertools import chain
from typing import Any

from aiordd.core.batches.batch import Batch
from aiordd.core.batches.dicts import as_dicts

# Few enough that the dicts are still in the CPU's cache when the next step reads them.
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 2048, 256 * 1024
# What pandas calls an index that has no name.
_UNNAMED_INDEX = "__index_level_"


@functools.cache
def arrow() -> Any:
    """pyarrow, which is imported late: that takes 0.15 s and 55 MiB, and many jobs never need it."""
    import pyarrow
    import pyarrow.compute

    return pyarrow


class Columns(Batch[dict[str, Any]]):
    """`table` is a `pyarrow.Table`, which nothing changes. Each of its rows stands for a dict."""

    __slots__ = ("table",)

    def __init__(self, table: Any) -> None:
        self.table = table

    @classmethod
    def of(cls, data: Any) -> "Columns":
        """The rows of anything that `is_table`."""
        pa = arrow()
        table = _with_counted_index(pa.RecordBatchReader.from_stream(data).read_all())
        names = table.schema.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two columns are named {repeated[0]!r}, so a row cannot be a dict; rename one")
        if unnamed := [name for name in names if name.startswith(_UNNAMED_INDEX)]:
            table = table.drop_columns(unnamed)
        # Most kernels and writers do not take views, which Polars gives.
        schema = pa.schema([field.with_type(_without_views(field.type)) for field in table.schema])
        table = table if schema == table.schema else table.cast(schema)
        return cls(
            pa.Table.from_arrays(list(map(_unshared, table.columns)), schema=schema) if schema else table
        )

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return chain.from_iterable(self.as_lists())

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return _dicts(self.table.slice(rows, 1))[0]
        return Columns(
            self.table.slice(rows.start, len(rows)) if rows.step == 1 else self.table.take(list(rows))
        )

    def as_lists(self, clock: object = None) -> Iterator[list[dict[str, Any]]]:
        size = min(max(_BYTES_AT_ONCE * len(self) // max(self.table.nbytes, 1), 1), _ROWS_AT_ONCE)
        for start in range(0, len(self), size):
            some = self.table.slice(start, min(size, len(self) - start))
            try:
                yield _dicts(some)
            except ValueError:  # The reader may need only the rows before the one at fault.
                yield from (_dicts(some.slice(row, 1)) for row in range(some.num_rows))

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would hold the whole of its table.
        pa = arrow()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(
            sink, self.table.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)
        ) as writer:
            writer.write_table(self.table)
        return _from_stream, (sink.getvalue().to_pybytes(),)


def _from_stream(data: bytes) -> Columns:
    ipc = arrow().ipc
    return Columns(ipc.open_stream(data, options=ipc.IpcReadOptions(use_threads=False)).read_all())


def is_table(value: object) -> bool:
    """Whether it is a table or frame of Arrow, pandas, Polars, DuckDB or their like; a lone column is not."""
    kind = type(value)
    return hasattr(kind, "__arrow_c_stream__") and not (hasattr(kind, "dtype") or hasattr(kind, "chunks"))


def _with_counted_index(table: Any) -> Any:
    """pandas exports a named index as a column, but only as metadata if its values are evenly spaced."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *table.schema.names):
            values = arrow().arange(index["start"], index["stop"], index["step"])
            if len(values) == table.num_rows:
                table = table.append_column(str(index["name"]), values)
    return table


def _unshared(column: Any) -> Any:
    """Arrow takes numbers from NumPy without a copy, and their owner may yet change them."""
    pa = arrow()
    if not pa.types.is_primitive(column.type):
        return column
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)


def _without_views(kind: Any) -> Any:
    pa = arrow()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        member = kind.value_field.with_type(_without_views(kind.value_type))
        return pa.list_(member) if pa.types.is_list(kind) else pa.large_list(member)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return pa.string() if kind == pa.string_view() else pa.binary() if kind == pa.binary_view() else kind


def _dicts(table: Any) -> list[dict[str, Any]]:
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    return as_dicts(table.schema.names, zip(*map(values_of, table.schema.names, table.columns), strict=True))


@functools.cache
def _has_pandas() -> bool:
    from importlib.util import find_spec

    return find_spec("pandas") is not None


def values_of(name: str, column: Any) -> list[Any]:
    """A column as Python values. One that Python cannot hold is an error, and is never cut to fit."""
    pa = arrow()
    try:
        if getattr(column.type, "unit", None) == "ns":
            if pa.types.is_time(column.type):
                column = column.cast(pa.time64("us"))
            elif pa.types.is_timestamp(column.type) and not _has_pandas():
                from aiordd.core.nanoseconds import exact_datetimes

                return exact_datetimes(pa, column)
        values: list[Any] = column.to_pylist()
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"a value of the column {name!r} ({column.type}) has no Python form: {error}. Leave the column "
            'out, or convert it in map_batches(f, size, format="arrow").'
        ) from None
    return values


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
