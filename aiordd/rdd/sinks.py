"""The methods of an RDD that write files. They import their larger parts late, for a quick start."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from aiordd.formats.output import OutputFormat, Overwrite
from aiordd.formats.text import TextOutputFormat
from aiordd.fs.addresses import Address, PathLike, StorageOptions
from aiordd.rdd.actions import Actions

if TYPE_CHECKING:
    from aiordd.rdd import RDD

T_co = TypeVar("T_co", covariant=True)


class Sinks(Actions[T_co]):
    """A part of RDD. Each method picks an OutputFormat, and leaves the job and the commit to `actions`."""

    async def _save(
        self,
        path: PathLike,
        options: StorageOptions | None,
        overwrite: Overwrite,
        output_format: OutputFormat[Any],
        compression: str | None = None,
        **layout: Any,
    ) -> None:
        from aiordd.actions.saving import save

        address = Address(path, self._driver.storage_options, options)
        await save(self._driver, self.node, address, output_format, compression, overwrite, **layout)

    async def save_as_hadoop_file(
        self,
        path: PathLike,
        output_format: OutputFormat[T_co],
        compression: str | None = None,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes a folder with a file for each partition, all or nothing, in any OutputFormat.

        `compression` is gzip, bz2, xz, deflate, zstd or lz4; by default it follows the extension of
        `path`. `overwrite` replaces only a folder that holds nothing but a job's output.

        >>> class Bytes(aiordd.OutputFormat):
        ...     def encode(self, records):
        ...         return bytes(records)
        >>> await ctx.range(3).save_as_hadoop_file("three-bytes", Bytes())
        >>> await ctx.binary_records("three-bytes", 1).map(ord).collect()
        [0, 1, 2]
        """
        await self._save(path, storage_options, overwrite, output_format, compression)

    async def save_as_text_file(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes each record's `str` and a line break. A record that holds one reads back as two lines.

        >>> await ctx.range(3).save_as_text_file("numbers", "gzip")
        >>> await ctx.text_file("numbers").collect()
        ['0', '1', '2']
        """
        await self._save(path, storage_options, overwrite, TextOutputFormat(encoding, errors), compression)

    async def save_as_json_lines(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        default: Callable[[Any], Any] | None = None,
        partition_by: Sequence[str] | None = None,
        append: bool = False,
        overwrite: Overwrite = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes each record as a line of JSON. Tuples become arrays; what JSON would alter is an error.

        `default` gives a stand-in for a value that JSON cannot hold, as in `json.dumps`.

        >>> await ctx.parallelize([{"id": 1}]).save_as_json_lines("saved-orders")
        >>> await ctx.json_lines("saved-orders").collect()
        [{'id': 1}]
        """
        from aiordd.formats.json_lines import JsonLinesOutputFormat

        await self._save(
            path,
            storage_options,
            overwrite,
            JsonLinesOutputFormat(default),
            compression,
            append=append,
            partition_by=partition_by,
        )

    async def save_as_csv_file(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        delimiter: str = ",",
        formulas: Literal["escape", "keep"] | None = None,
        partition_by: Sequence[str] | None = None,
        append: bool = False,
        overwrite: Overwrite = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes dicts by name, and tuples and lists by position, with the same header in each part.

        `columns` picks and orders the keys of dicts, and names the fields of tuples and lists, which
        otherwise get no header. Text that a spreadsheet would run is an error, unless `formulas` is
        "escape" or "keep".

        >>> await ctx.parallelize([(1, "Oslo")]).save_as_csv_file("towns", columns=["id", "name"])
        >>> await ctx.csv_file("towns").collect()
        [{'id': '1', 'name': 'Oslo'}]
        """
        from aiordd.formats.csv.writer import CsvOutputFormat

        await self._save(
            path,
            storage_options,
            overwrite,
            CsvOutputFormat(columns, delimiter, formulas),
            compression,
            append=append,
            partition_by=partition_by,
        )

    async def save_as_msgpack_file(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes each record as a MessagePack value. Tuples become arrays.

        >>> await ctx.parallelize([{1: b"x"}]).save_as_msgpack_file("packed")
        >>> await ctx.msgpack_file("packed").collect()
        [{1: b'x'}]
        """
        from aiordd.formats.msgpack_records import MsgpackOutputFormat

        await self._save(path, storage_options, overwrite, MsgpackOutputFormat(), compression)

    async def save_as_parquet_file(
        self,
        path: PathLike,
        compression: str | None = "snappy",
        *,
        schema: Any = None,
        partition_by: Sequence[str] | None = None,
        append: bool = False,
        overwrite: Overwrite = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes dicts as Parquet rows. All parts get the given `pyarrow.Schema`, or one that fits them all.

        `partition_by` puts rows in `key=value` folders. `append` adds to earlier output, and
        `overwrite="partitions"` replaces only the folders that are written.

        >>> await ctx.parallelize([{"id": 1}]).save_as_parquet_file("table")
        >>> await ctx.parquet_file("table").collect()
        [{'id': 1}]
        """
        from aiordd.formats.parquet.writer import ParquetOutputFormat

        await self._save(
            path,
            storage_options,
            overwrite,
            ParquetOutputFormat(schema, compression),
            append=append,
            partition_by=partition_by,
        )

    async def save_as_pickle_file(
        self,
        path: PathLike,
        batch_size: int = 1024,
        *,
        compression: str | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes records of any type in PySpark's layout, at most `batch_size` to a pickle.

        >>> await ctx.parallelize([(1, {2})]).save_as_pickle_file("pickled")
        >>> await ctx.pickle_file("pickled").collect()
        [(1, {2})]
        """
        from aiordd.formats.pickles import PickleOutputFormat

        await self._save(path, storage_options, overwrite, PickleOutputFormat(batch_size, compression))

    async def save_as_sequence_file(
        self,
        path: PathLike,
        compression: str | None = None,
        *,
        compression_type: Literal["block", "record"] = "block",
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Writes pairs as Hadoop SequenceFiles. Keys are of one scalar type, and so are values.

        >>> await ctx.parallelize([("a", 1)]).save_as_sequence_file("pairs", "deflate")
        >>> await ctx.sequence_file("pairs").collect()
        [('a', 1)]
        """
        from aiordd.formats.hadoop.sequence_writer import SequenceOutputFormat

        output_format = SequenceOutputFormat(compression, compression_type)
        await self._save(path, storage_options, overwrite, output_format)

    async def checkpoint(
        self, path: PathLike, *, resume: bool = False, storage_options: StorageOptions | None = None
    ) -> RDD[T_co]:
        """Saves the records, and returns an RDD that reads them from `path`, with no lineage.

        With `resume`, a whole checkpoint of the same steps, values and files is read, and a partial one
        completed. `ctx.checkpoint_file` reads one whatever work it came from.

        >>> squares = await ctx.range(4).map(lambda n: n * n).checkpoint("squares")
        >>> await squares.collect()
        [0, 1, 4, 9]
        """
        from aiordd.actions.checkpoint import checkpoint

        address = Address(path, self._driver.storage_options, storage_options)
        return self._rdd_of(await checkpoint(self._driver, self.node, address, resume))
