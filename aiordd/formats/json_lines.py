"""One JSON value a line. msgspec does the bulk; whatever it would refuse or alter goes to `json`."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from functools import cache
from io import BytesIO
from itertools import filterfalse
from math import isfinite
from typing import Any

from aiordd.core.batches.streams import Batches
from aiordd.core.skipping import ErrorPolicy
from aiordd.core.task import TaskContext
from aiordd.formats.encoded import SKIP_HINT, EncodedInputFormat
from aiordd.formats.framing import Lines
from aiordd.formats.input import FileSplit
from aiordd.formats.output import OutputFormat
from aiordd.formats.values import levels
from aiordd.fs.file_errors import FileFormatError, malformed

_JSON_KINDS = frozenset({str, int, float, bool, type(None), list, tuple, dict})


@cache
def json_parser() -> Callable[[str | bytes], Any]:
    """A faster function with the results and errors of `json.loads`."""
    import json

    import msgspec

    decode = msgspec.json.Decoder().decode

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

    def __init__(self, policy: ErrorPolicy, encoding: str, errors: str, max_record_size: int | str) -> None:
        super().__init__(encoding, errors, max_record_size)
        self._policy = policy

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        # Only a reader that began at the start knows line numbers.
        number = 1 if split.start == 0 else None
        async with aclosing(self.frames(split, Lines())) as frames:
            async for offset, frame in frames:
                lines = frame.splitlines(keepends=True) if b"\r" in frame else BytesIO(frame).readlines()
                if records := self._at_once(lines):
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

    def _at_once(self, lines: list[bytes]) -> list[Any]:
        import msgspec

        # Not `decode_lines`, which accepts two values on a line, and one value over two.
        decode = msgspec.json.Decoder().decode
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
