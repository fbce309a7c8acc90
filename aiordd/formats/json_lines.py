"""One JSON value a line. msgspec does the bulk; whatever it would refuse or alter goes to `json`."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from functools import lru_cache
from io import BytesIO
from itertools import filterfalse
from math import isfinite
from typing import Any, TypedDict, cast

from aiordd.core.batches.arrays import NeedsRowsError, pa, require
from aiordd.core.batches.columns import Columns, without_columns
from aiordd.core.batches.streams import Batches
from aiordd.core.scan import WORTH_COLUMNS, Scan
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext
from aiordd.formats.encoded import SKIP_HINT, EncodedInputFormat
from aiordd.formats.framing import Lines
from aiordd.formats.input import FileSplit
from aiordd.formats.output import OutputFormat
from aiordd.formats.values import levels
from aiordd.fs.file_errors import FileFormatError, malformed

_JSON_KINDS = frozenset({str, int, float, bool, type(None), list, tuple, dict})


@lru_cache(maxsize=64)
def _decoder(fields: frozenset[str] | None) -> Callable[[str | bytes], Any]:
    """With `fields`, it takes only objects, and leaves their other fields out."""
    import msgspec

    some = Any if fields is None else cast(Any, TypedDict)("Fields", dict.fromkeys(fields, Any), total=False)
    return msgspec.json.Decoder(some).decode


@lru_cache(maxsize=64)
def json_parser(fields: frozenset[str] | None = None) -> Callable[[str | bytes], Any]:
    """A faster function with the results and errors of `json.loads`, as far as `fields` go."""
    import json

    import msgspec

    decode = _decoder(fields)

    def parse(text: str | bytes) -> Any:
        if type(text) is str or type(text) is bytes:
            try:
                return decode(text)
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
        return json.loads(text)

    return parse


class JsonLinesInputFormat(EncodedInputFormat[Any]):
    """Decodes a frame at once, and line by line only if that fails."""

    reads_folder_columns = True
    scans_from = WORTH_COLUMNS

    def __init__(self, policy: ErrorPolicy, encoding: str, errors: str, max_record_size: int | str) -> None:
        super().__init__(encoding, errors, max_record_size)
        self._policy = policy

    def gives_columns(self, scan: Scan) -> bool:
        return bool(scan.as_columns) and scan.fields is not None and self._policy.raises

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        # Only a reader that began at the start knows line numbers.
        number = 1 if split.start == 0 else None
        # Where bad lines are skipped, a fault in any field changes the result.
        fields = self.scan.fields if self._policy.raises else None
        in_columns = await self.reads_columns(split)
        async with aclosing(self.frames(split, Lines(), in_columns)) as frames:
            async for offset, frame in frames:
                if in_columns and fields is not None and (rows := self._columns(frame, fields)):
                    number = number and number + len(rows)
                    yield rows
                    continue
                in_columns = False
                lines = frame.splitlines(keepends=True) if b"\r" in frame else BytesIO(frame).readlines()
                if records := self._at_once(lines, fields):
                    number = number and number + len(lines)
                else:
                    for line in lines:
                        try:
                            records += self._parse_line(line, split.path, offset, number)
                        except FileFormatError as error:
                            yield records  # The reader may want no more.
                            records = []
                            await task.skip(self._policy, self._shown(line), error)
                        offset += len(line)
                        number = number and number + 1
                yield records

    def _columns(self, frame: bytes, fields: frozenset[str]) -> Columns | None:
        from aiordd.compiler.columns.json_fields import decode_text

        try:
            require(b"\r" not in frame or frame.count(b"\r") == frame.count(b"\r\n"))
            rows = decode_text(
                memoryview(self.as_utf8(frame))[: -1 if frame.endswith(b"\n") else None], fields
            )
        except NeedsRowsError:
            return None
        return (
            Columns(pa.Table.from_arrays(rows.flatten(), schema=pa.schema(rows.type)))
            if rows.type.num_fields
            else without_columns(len(rows))
        )

    def _at_once(self, lines: list[bytes], fields: frozenset[str] | None) -> list[Any]:
        import msgspec

        # Not `decode_lines`, which accepts two values on a line, and one value over two.
        decode = _decoder(fields)
        for some in (lines, filterfalse(bytes.isspace, lines)):
            texts = some if self.codec[0] == "utf-8" else (line.decode(*self.codec) for line in some)
            with suppress(ValueError, msgspec.DecodeError, RecursionError):
                return list(map(decode, texts))
        return []

    def _parse_line(self, line: bytes, path: str, offset: int, number: int | None) -> list[Any]:
        # Joining files leaves their byte-order marks in the middle.
        text = self.decode(path, offset, line).removeprefix("\ufeff")
        try:
            return [json_parser()(text.rstrip("\r\n"))] if text.strip() else []
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 column", "column").partition(" (char")[0]
        hint = SKIP_HINT
        if text.strip() in ("[", "{"):
            hint = "If the file is one JSON document, read it with whole_text_files and json.loads."
        raise malformed(path, offset, f"this line is not a JSON value ({reason}). {hint}", number)


class JsonLinesOutputFormat(OutputFormat[Any]):
    extension = ".jsonl"

    def __init__(self, default: Callable[[Any], Any] | None = None) -> None:
        if default is not None and not callable(default):
            raise TypeError(f"default must be a function, such as str, not {default!r}")
        self._default = default or _refuse

    def encode(self, records: Sequence[Any]) -> bytes:
        import msgspec

        try:
            encoded = msgspec.json.Encoder().encode_lines(records)
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError):
            return _encode_exactly(records, self._default)
        for level in levels(records):
            plain = level.kinds <= _JSON_KINDS and level.key_kinds <= {str}
            if not (plain and isfinite(sum(level.of_kind(float)))):
                return _encode_exactly(records, self._default)
        return encoded


def _encode_exactly(records: Sequence[Any], default: Callable[[Any], Any]) -> bytes:
    import json

    written = list(records)

    def replace(value: object) -> object:
        written.append(replacement := default(value))
        return replacement

    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=replace).encode
    text = "\n".join(map(encode, records)) + "\n"
    for level in levels(written):
        for kind in level.key_kinds:
            if not issubclass(kind, str):
                raise TypeError(
                    f"JSON would turn a dict's {kind.__name__} key into a string. Convert the keys in a "
                    "map first, or use save_as_pickle_file."
                )
    # The escape for a lone surrogate is the same in Python and in JSON.
    return text.encode("utf-8", "backslashreplace")


def _refuse(value: object) -> None:
    raise TypeError(
        f"JSON cannot hold a {type(value).__name__}. Pass default=, such as default=str, convert it in a "
        "map first, or use save_as_pickle_file."
    )
