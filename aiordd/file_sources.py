"""The methods of a Context that read files. They import their formats late, for a quick start."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from aiordd.core.arguments import whole_number
from aiordd.core.lifetimes import finish
from aiordd.core.node import Node
from aiordd.core.skipping import ErrorPolicy, OnError
from aiordd.driver.driver import Driver
from aiordd.executors.local import LocalExecutor
from aiordd.formats.csv import Converters
from aiordd.formats.input import MAX_RECORD_SIZE, InputFormat
from aiordd.formats.text import TextInputFormat
from aiordd.fs.addresses import Address, PathLike, StorageOptions
from aiordd.nodes.io.uploads import Readable, Upload
from aiordd.rdd import RDD

T = TypeVar("T")

Paths: TypeAlias = PathLike | Readable | Iterable[PathLike | Readable]


class FileOptions(TypedDict, total=False):
    """What every file source takes; see `hadoop_file`."""

    storage_options: StorageOptions | None
    recursive: bool
    ignore_missing: bool
    ignore_empty_splits: bool


class _TextOptions(FileOptions, total=False):
    encoding: str
    errors: str
    delimiter: str | None
    max_record_size: int | str


def _is_open_file(path: object) -> bool:
    return hasattr(path, "read") and not isinstance(path, os.PathLike)


def _reading(rdd: RDD[T], *settings: object) -> RDD[T]:
    """Adds the settings that shape a built-in reader's records to what a checkpoint knows the RDD by."""
    node_state = rdd.node.node_state
    node_state.arguments = (*(node_state.arguments or ()), *settings)
    return rdd


class FileSources:
    """A part of Context. Each method checks its arguments and builds a node; none reads data."""

    default_parallelism: int
    _driver: Driver
    _storage_options: Mapping[str, Any]

    def _source(self, node: Node[T], *arguments: object) -> RDD[T]:
        """The RDD of a new node, which a checkpoint knows by the method's name and `arguments`."""
        raise NotImplementedError

    def _address(self, path: Any, storage_options: StorageOptions | None) -> Address:
        if not _is_open_file(path):
            return Address(path, self._storage_options, storage_options)
        env = self._driver.env
        # A cluster's workers cannot see this machine's copy.
        if isinstance(env.executor, LocalExecutor):
            return Upload(path, env.resources, env.settings.scratch_dir, on_loop=False)
        return Upload(path, env.resources, None, on_loop=True)

    @overload
    def hadoop_file(
        self,
        path: Paths,
        input_format: InputFormat[T],
        min_partitions: int | None = None,
        *,
        with_path: Literal[False] = False,
        **options: Unpack[FileOptions],
    ) -> RDD[T]: ...
    @overload
    def hadoop_file(
        self,
        path: Paths,
        input_format: InputFormat[T],
        min_partitions: int | None = None,
        *,
        with_path: bool,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]: ...
    def hadoop_file(
        self,
        path: Paths,
        input_format: InputFormat[T],
        min_partitions: int | None = None,
        *,
        with_path: bool = False,
        storage_options: StorageOptions | None = None,
        recursive: bool = False,
        ignore_missing: bool = False,
        ignore_empty_splits: bool = True,
    ) -> RDD[Any]:
        """Reads files through any InputFormat. The other file sources take these options too.

        `path` is a file, a folder, a glob, a URL, an `UploadFile` or a binary file object, or a list of them.
        It is listed once, at the first action. `with_path` gives `(path, record)` pairs.

        >>> await ctx.range(2).save_as_text_file("two")
        >>> await ctx.hadoop_file("two/part-*", aiordd.formats.TextInputFormat()).collect()
        ['0', '1']
        """
        from aiordd.formats.parquet.reader import ParquetInputFormat
        from aiordd.nodes.io.files import FilesNode
        from aiordd.nodes.io.parquet_files import ParquetFiles

        if not isinstance(input_format, InputFormat):
            raise TypeError(f"input_format must be an instance of an InputFormat, not {input_format!r}")
        many = isinstance(path, Iterable) and not isinstance(path, str | bytes | os.PathLike)
        given: Any = path if many and not _is_open_file(path) else [path]
        paths = list(given)
        addresses = [self._address(each, storage_options) for each in paths]
        node: Node[Any] = (ParquetFiles if isinstance(input_format, ParquetInputFormat) else FilesNode)(
            addresses,
            input_format,
            None if min_partitions is None else whole_number("min_partitions", min_partitions),
            self.default_parallelism,
            recursive=recursive,
            ignore_missing=ignore_missing,
            ignore_empty_splits=ignore_empty_splits,
            with_path=with_path,
        )
        # An address is shown without its query, which may be all that tells two URLs apart.
        queries = ["" if _is_open_file(each) else os.fspath(each).partition("?")[2] for each in paths]
        names = list(zip(map(str, addresses), queries, strict=True))
        options = with_path, recursive, ignore_empty_splits
        return self._source(node, names, input_format, min_partitions, *options)

    @overload
    def text_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        with_path: Literal[False] = False,
        **options: Unpack[_TextOptions],
    ) -> RDD[str]: ...
    @overload
    def text_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        with_path: Literal[True],
        **options: Unpack[_TextOptions],
    ) -> RDD[tuple[str, str]]: ...
    def text_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        delimiter: str | None = None,
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """The lines of text files, without their ends. Lines end at LF, CR or CRLF, or else at `delimiter`.

        >>> await ctx.parallelize(["to be", "or not"]).save_as_text_file("verse")
        >>> await ctx.text_file("verse").collect()
        ['to be', 'or not']
        """
        lines = TextInputFormat(encoding, errors, delimiter, max_record_size)
        return self.hadoop_file(path, lines, min_partitions, with_path=with_path, **options)

    def json_lines(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        on_error: OnError = "raise",
        max_errors: int | None = None,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """One JSON value from each line that is not blank. An `on_error` callback gets a bad line's text.

        >>> await ctx.parallelize(['{"id": 1}', "", "[2]"]).save_as_text_file("events")
        >>> await ctx.json_lines("events").collect()
        [{'id': 1}, [2]]
        """
        from aiordd.formats.json_lines import JsonLinesInputFormat

        values = JsonLinesInputFormat(ErrorPolicy(on_error, max_errors), encoding, errors, max_record_size)
        rdd = self.hadoop_file(path, values, min_partitions, with_path=with_path, **options)
        return _reading(rdd, encoding, errors, on_error == "raise")

    def csv_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        header: bool = True,
        delimiter: str | None = None,
        quote: str | None = '"',
        escape: str | None = None,
        converters: Converters | None = None,
        skip_rows: int = 0,
        splittable: bool = True,
        on_error: OnError = "raise",
        max_errors: int | None = None,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """Rows as dicts of strings by each file's header, or as lists with `header=False`.

        The delimiter is a comma, semicolon or tab, as the first row shows. `skip_rows` skips lines
        above the header. Blank rows are left out. `converters` has a function for each column that is not
        to stay text.

        >>> await ctx.parallelize(["id;city", "1;Oslo"], 1).save_as_text_file("cities")
        >>> await ctx.csv_file("cities", converters={"id": int}).collect()
        [{'id': 1, 'city': 'Oslo'}]
        """
        from aiordd.formats.csv.dialect import Dialect
        from aiordd.formats.csv.reader import CsvInputFormat

        rows = CsvInputFormat(
            ErrorPolicy(on_error, max_errors),
            Dialect(delimiter, quote, escape),
            header=header,
            converters=converters,
            skip_rows=skip_rows,
            splittable=splittable,
            encoding=encoding,
            errors=errors,
            max_record_size=max_record_size,
        )
        rdd = self.hadoop_file(path, rows, min_partitions, with_path=with_path, **options)
        layout = header, delimiter, skip_rows, splittable, quote, escape
        return _reading(rdd, encoding, errors, on_error == "raise", *layout, dict(converters or {}))

    def whole_text_files(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_record_size: int | str = MAX_RECORD_SIZE,
        **options: Unpack[FileOptions],
    ) -> RDD[tuple[str, str]]:
        """A `(path, text)` pair for each file, empty ones included. Line ends stay as they are.

        >>> await ctx.range(2).coalesce(1).save_as_text_file("notes")
        >>> await ctx.whole_text_files("notes").values().collect()
        ['0\\n1\\n']
        """
        from aiordd.formats.binary import WholeTextInputFormat

        texts = WholeTextInputFormat(encoding, errors, max_record_size)
        return _reading(self.hadoop_file(path, texts, min_partitions, **options), encoding, errors)

    def binary_files(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        decompress: bool = False,
        max_record_size: int | str = MAX_RECORD_SIZE,
        **options: Unpack[FileOptions],
    ) -> RDD[tuple[str, bytes]]:
        """A `(path, bytes)` pair for each file, as stored; with `decompress`, as its extension says.

        >>> await ctx.parallelize(["hi"], 1).save_as_text_file("blobs")
        >>> await ctx.binary_files("blobs").values().collect()
        [b'hi\\n']
        """
        from aiordd.formats.binary import BinaryFilesInputFormat

        contents = BinaryFilesInputFormat(decompress, max_record_size)
        return _reading(self.hadoop_file(path, contents, min_partitions, **options), decompress)

    def binary_records(
        self,
        path: Paths,
        record_length: int,
        min_partitions: int | None = None,
        *,
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """Records of `record_length` bytes each. Bytes left over at a file's end are an error.

        >>> await ctx.parallelize(["abc"], 1).save_as_text_file("fixed")
        >>> await ctx.binary_records("fixed", 2).collect()
        [b'ab', b'c\\n']
        """
        from aiordd.formats.binary import FixedLengthInputFormat

        records = FixedLengthInputFormat(record_length, max_record_size)
        rdd = self.hadoop_file(path, records, min_partitions, with_path=with_path, **options)
        return _reading(rdd, record_length)

    def parquet_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """Parquet rows as dicts, split between row groups. Only the `columns` asked for are fetched.

        Each row has all the columns that any file has, and those of its `key=value` folders.

        >>> await ctx.parallelize([{"id": 1, "city": "Oslo"}]).save_as_parquet_file("places")
        >>> await ctx.parquet_file("places", columns=["city"]).collect()
        [{'city': 'Oslo'}]
        """
        from aiordd.formats.parquet.reader import ParquetInputFormat

        rows = ParquetInputFormat(columns)
        rdd = self.hadoop_file(path, rows, min_partitions, with_path=with_path, **options)
        return _reading(rdd, None if columns is None else list(columns))

    def msgpack_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """MessagePack values laid end to end. A file is never split.

        >>> await ctx.parallelize([[1, "a"]]).save_as_msgpack_file("values")
        >>> await ctx.msgpack_file("values").collect()
        [[1, 'a']]
        """
        from aiordd.formats.msgpack_records import MsgpackInputFormat

        values = MsgpackInputFormat(max_record_size)
        return self.hadoop_file(path, values, min_partitions, with_path=with_path, **options)

    def pickle_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[Any]:
        """Records saved by `save_as_pickle_file`, here or in PySpark. A pickle can run code: trust the files.

        >>> await ctx.parallelize([{1, 2}]).save_as_pickle_file("sets")
        >>> await ctx.pickle_file("sets").collect()
        [{1, 2}]
        """
        from aiordd.formats.pickles import PickleInputFormat

        records = PickleInputFormat(max_record_size)
        return self.hadoop_file(path, records, min_partitions, with_path=with_path, **options)

    def sequence_file(
        self,
        path: Paths,
        min_partitions: int | None = None,
        *,
        max_record_size: int | str = MAX_RECORD_SIZE,
        with_path: bool = False,
        **options: Unpack[FileOptions],
    ) -> RDD[tuple[Any, Any]]:
        """The `(key, value)` pairs of Hadoop SequenceFiles, whose headers name the types and the codec.

        >>> await ctx.parallelize([(1, "one")]).save_as_sequence_file("names")
        >>> await ctx.sequence_file("names").collect()
        [(1, 'one')]
        """
        from aiordd.formats.hadoop.sequence_reader import SequenceInputFormat

        pairs = SequenceInputFormat(max_record_size)
        return self.hadoop_file(path, pairs, min_partitions, with_path=with_path, **options)

    def checkpoint_file(self, path: PathLike, *, storage_options: StorageOptions | None = None) -> RDD[Any]:
        """A whole checkpoint with its partitions, whatever work it came from. It holds pickles: trust it.

        >>> saved = await ctx.range(4, num_slices=2).checkpoint("kept")
        >>> await ctx.checkpoint_file("kept").glom().collect()
        [[0, 1], [2, 3]]
        """
        from aiordd.formats.checkpoints import classes_of_main
        from aiordd.nodes.io.checkpointed import CheckpointNode

        address = Address(path, self._storage_options, storage_options)
        return self._source(CheckpointNode(address, classes_of_main()), str(address))

    async def recover_output(self, path: PathLike, *, storage_options: StorageOptions | None = None) -> bool:
        """Finishes the commit of a save that died during it, and says whether there was one.

        Call it only when no save to `path` is running.

        >>> await ctx.range(3).save_as_text_file("whole")
        >>> await ctx.recover_output("whole")
        False
        """
        from aiordd.formats.commit.recovery import recover

        return await finish(recover(await Address(path, self._storage_options, storage_options).locate()))
