"""Lines of text."""

import codecs
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from aiordd.core.batches.arrays import MOST_REPEATED_BYTES, NeedsRowsError, require, split_text
from aiordd.core.batches.streams import Batches
from aiordd.core.batches.vector import Vector
from aiordd.core.scan import WORTH_COLUMNS, Scan
from aiordd.core.task import TaskContext
from aiordd.formats.encoded import EncodedInputFormat
from aiordd.formats.framing import Delimited, Framing, Lines, end_of_whole
from aiordd.formats.input import MAX_RECORD_SIZE, FileSplit
from aiordd.formats.output import OutputFormat

# Longer lines cost little but copying, of which columns do more: a shuffle of 1 kB lines takes twice as long.
_LONG_LINE, _SAMPLE = 256, 32 * 1024


class TextInputFormat(EncodedInputFormat[str]):
    """Hadoop's line reader: records end at LF, CR or CRLF, or else at `delimiter`."""

    scans_from = WORTH_COLUMNS

    def __init__(
        self,
        encoding: str = "utf-8",
        errors: str = "strict",
        delimiter: str | None = None,
        max_record_size: int | str = MAX_RECORD_SIZE,
    ) -> None:
        super().__init__(encoding, errors, max_record_size)
        self._delimiter = delimiter
        self._framing: Framing = Lines()
        if delimiter is not None:
            if not isinstance(delimiter, str) or not delimiter:
                raise ValueError(f"delimiter must be a string of one or more characters, not {delimiter!r}")
            self._framing = delimited = Delimited(delimiter.encode(self.codec[0]))
            self.splittable = self.splittable and not delimited.overlaps_itself
            self.expects_nul = "\0" in delimiter

    def gives_columns(self, scan: Scan) -> bool:
        return bool(scan.as_columns) and self._delimiter is None

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[str]:
        in_columns = await self.reads_columns(split)
        async with aclosing(self.frames(split, self._framing, in_columns)) as frames:
            async for offset, frame in frames:
                if in_columns and not self.scan.parts_lines:
                    in_columns = frame.count(b"\n", 0, _SAMPLE) * _LONG_LINE > min(len(frame), _SAMPLE)
                if in_columns and (lines := self._lines(frame)):
                    yield lines
                    continue
                try:
                    text = frame.decode(*self.codec)
                except UnicodeDecodeError as error:
                    if end := end_of_whole(frame[: error.start], self._framing):
                        yield self._records(frame[:end].decode(*self.codec))
                    raise self.undecodable(split.path, offset + error.start, error.reason) from None
                yield self._records(text)

    def _lines(self, frame: bytes) -> Vector | None:
        if b"\r" in frame:
            frame = frame.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        try:
            require(len(frame) < MOST_REPEATED_BYTES)
            lines = split_text(self.as_utf8(frame), b"\n")
        except NeedsRowsError:
            return None
        return Vector(lines[:-1] if frame.endswith(b"\n") else lines)

    def _records(self, text: str) -> list[str]:
        if self._delimiter is None and "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        records = text.split(self._delimiter or "\n")
        if not records[-1] and len(records) > 1:
            records.pop()
        return records


class TextOutputFormat(OutputFormat[Any]):
    """A line for each record: the record itself if it is text or bytes, or else its `str`."""

    def __init__(self, encoding: str = "utf-8", errors: str = "strict") -> None:
        "".encode(encoding)
        codecs.lookup_error(errors)
        self._encoding = encoding
        self._errors = errors

    async def write(self, batches: AsyncIterator[Sequence[Any]]) -> AsyncIterator[bytes]:
        encoder = codecs.getincrementalencoder(self._encoding)(self._errors)
        async for batch in batches:
            try:
                text = "\n".join(batch)
            except TypeError:
                text = "\n".join(map(self._text_of, batch))
            yield encoder.encode(text + "\n")

    def _text_of(self, record: object) -> str:
        if isinstance(record, bytes):
            return record.decode(self._encoding, self._errors)
        return record if isinstance(record, str) else str(record)
