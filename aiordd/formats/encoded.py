"""What the formats of text files share: encodings, byte-order marks and the limit on a record."""

import codecs
import re
from contextlib import aclosing
from typing import TypeVar

from aiordd.core.arguments import byte_size
from aiordd.core.batches.arrays import NeedsRowsError, load_arrow
from aiordd.core.batches.vector import BATCH_BYTES
from aiordd.core.scan import WORTH_A_CALL
from aiordd.formats.framing import Frames, Framing, framed, gathered, owned
from aiordd.formats.input import MAX_RECORD_SIZE, FileInputFormat, FileSplit
from aiordd.fs.compression import SIGNATURE_SIZE, codec_of, refuse_packed
from aiordd.fs.file_errors import FileFormatError, malformed
from aiordd.fs.filesystems import Blocks, File

T_co = TypeVar("T_co", covariant=True)

SKIP_HINT = 'To go on without such records, pass on_error="skip" and max_errors=.'
# In these, the bytes of a character never appear inside another, so a split may start anywhere.
_SELF_SYNCHRONISING = ("utf-8", "ascii", "iso8859-", "cp125", "koi8-", "mac-roman")
# Plain letters in UTF-16 or UTF-32 are also valid UTF-8, so decoding alone would not notice.
_WIDE_CHARACTERS = re.compile(rb"(?:[^\0]\0{1,3}){2,}[^\0]?|(?:\0{1,3}[^\0]){2,}\0*")


class EncodedInputFormat(FileInputFormat[T_co]):
    """Encodings that cannot be cut are read whole, and recoded to UTF-8 on the way."""

    def __init__(
        self, encoding: str = "utf-8", errors: str = "strict", max_record_size: int | str = MAX_RECORD_SIZE
    ) -> None:
        "".encode(encoding)  # Refuses names that are unknown, or are not of text encodings.
        codecs.lookup_error(errors)
        self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        self._errors = errors
        self.recodes = not self._encoding.startswith(_SELF_SYNCHRONISING)
        # How to decode frames.
        self.codec = ("utf-8", "surrogatepass") if self.recodes else (self._encoding, errors)
        self.max_record_size = byte_size("max_record_size", max_record_size)
        self.expects_nul = False

    def is_splittable(self, file: File) -> bool:
        return not self.recodes and super().is_splittable(file)

    def blocks(self, split: FileSplit) -> Blocks:
        blocks = self._unless_packed(super().blocks(split), split)
        return self._recoded(blocks, split.path) if self.recodes else blocks

    async def _unless_packed(self, blocks: Blocks, split: FileSplit) -> Blocks:
        async with aclosing(blocks):
            if (first := await anext(blocks, None)) is None:
                return
            head = b"" if split.start else first
            # Any split may be the first to fail. Zero bytes are what makes the file's start worth a request.
            if split.start and not self.expects_nul and b"\0" in first:
                head = await split.file.read(0, min(SIGNATURE_SIZE, split.file.size))
            refuse_packed(split.path, head)
            yield first
            del first, head
            async for block in blocks:
                yield block

    async def _recoded(self, blocks: Blocks, path: str) -> Blocks:
        decoder = codecs.getincrementaldecoder(self._encoding)(self._errors)
        fed = 0
        async with aclosing(blocks):
            try:
                async for block in blocks:
                    fed += len(block)
                    state = decoder.getstate()
                    try:
                        text = decoder.decode(block)
                    except UnicodeDecodeError as error:
                        decoder.setstate(state)
                        yield decoder.decode(block[: error.start - len(error.object)]).encode(*self.codec)
                        raise
                    yield text.encode(*self.codec)
                yield decoder.decode(b"", final=True).encode(*self.codec)
            except UnicodeDecodeError as error:
                raise self.undecodable(path, fed - len(error.object) + error.start, error.reason) from None
            except UnicodeError as error:
                raise self.undecodable(path, 0, str(error)) from None

    async def frames(self, split: FileSplit, framing: Framing, in_columns: bool = False) -> Frames:
        """The records that belong to `split`, in blocks, without a byte-order mark."""
        content = split.file.content
        is_as_stored = not self.recodes and codec_of(split.path) is None
        if content and is_as_stored and split.length == len(content) <= self.max_record_size:
            # A small file that was fetched whole is one frame.
            if (opened := self.opening(split.path, content))[1]:
                yield opened
            return
        blocks = self.blocks(split)
        if in_columns and codec_of(split.path) is not None:
            blocks = gathered(blocks, BATCH_BYTES)
        frames = framed(blocks, split.start, framing, split.path, self.max_record_size)
        if not split.is_whole_file:
            frames = owned(frames, split.start, split.end, framing)
        async with aclosing(frames):
            async for offset, frame in frames:
                if offset == 0:
                    offset, frame = self.opening(split.path, frame)
                if frame:
                    yield offset, frame

    def opening(self, path: str, head: bytes) -> tuple[int, bytes]:
        """The start of a file without its byte-order mark, and the offset of what is left."""
        refuse_packed(path, head)
        if (
            self.codec == ("utf-8", "strict")
            and not self.expects_nul
            and _WIDE_CHARACTERS.fullmatch(head[:32])
        ):
            raise self.undecodable(path, head.index(0), "it has the zero bytes of UTF-16 or UTF-32")
        text = head.removeprefix(codecs.BOM_UTF8) if self.codec[0] == "utf-8" else head
        return len(head) - len(text), text

    def as_utf8(self, frame: bytes) -> bytes:
        """For Arrow, which takes no other encoding and no lone surrogate."""
        try:
            return frame if frame.isascii() else frame.decode(*self.codec).encode()
        except UnicodeError:
            raise NeedsRowsError from None

    async def reads_columns(self, split: FileSplit) -> bool:
        """Only on a task's own copy can this be true. Arrow gains from fewer, larger frames."""
        if not self.gives_columns(self.scan) or split.length < WORTH_A_CALL:
            return False
        if codec_of(split.path) is None:  # A decompressor copies what is left of its input for each piece.
            self.buffer_size = BATCH_BYTES
        await load_arrow()
        return True

    def decode(self, path: str, offset: int, data: bytes) -> str:
        try:
            return data.decode(*self.codec)
        except UnicodeDecodeError as error:
            raise self.undecodable(path, offset + error.start, error.reason) from None

    def _shown(self, record: bytes) -> str:
        """A malformed record as an `on_error` callback gets it."""
        return record.rstrip(b"\r\n").decode(self.codec[0], "replace")

    def undecodable(self, path: str, offset: int, reason: str) -> FileFormatError:
        return malformed(
            path,
            offset,
            f"this is not {self._encoding} text ({reason}). Pass the file's encoding=, such as "
            '"cp1252" or "utf-16", or errors="replace".',
        )
