"""MessagePack values laid end to end. Nothing marks where one begins, so a file is never split."""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any, TypedDict, cast

from aiordd.core.arguments import byte_size
from aiordd.core.batches.streams import Batches
from aiordd.core.scan import WORTH_COLUMNS, Scan
from aiordd.core.task import TaskContext
from aiordd.formats.input import FileInputFormat, FileSplit
from aiordd.formats.output import OutputFormat
from aiordd.formats.values import levels
from aiordd.fs.compression import codec_of
from aiordd.fs.file_errors import FileFormatError, malformed, too_large
from aiordd.fs.filesystems import KB

# Fed after the last byte. It comes out alone and intact only if the file ended between records.
_PROBE = "aiordd: the end of the file"
# Begins an array, whose length follows in four bytes.
_ARRAY = b"\xdd"


class _Projection:
    """Decodes some fields of maps with msgspec. Only scalars, since it reads the rest unlike msgpack."""

    def __init__(self, fields: frozenset[str]) -> None:
        import msgpack
        import msgspec

        scalars = dict.fromkeys(fields, str | int | float | bool | None)
        row = cast(Any, TypedDict)("Fields", scalars, total=False)
        self._decode = msgspec.msgpack.Decoder(list[row]).decode  # type: ignore[valid-type]
        self._finder = msgpack.Unpacker(max_buffer_size=0)
        # What it has been fed but has not decoded, and where that begins.
        self.rest, self.offset = bytearray(), 0

    def records(self, data: bytes) -> list[Any] | None:
        """Those that `data` completes. None if it cannot go on."""
        import msgpack
        import msgspec

        self.rest += data
        ends: list[tuple[None, int]] = []
        try:
            self._finder.feed(data)
            with suppress(msgpack.OutOfData):
                ends.extend(zip(iter(self._finder.skip, True), iter(self._finder.tell, None), strict=True))
            size = ends[-1][1] - self.offset if ends else 0
            records = self._decode(_ARRAY + len(ends).to_bytes(4) + self.rest[:size])
        except (ValueError, RecursionError, msgspec.DecodeError, msgpack.UnpackException):
            return None
        del self.rest[:size]
        self.offset += size
        return records


class MsgpackInputFormat(FileInputFormat[Any]):
    splittable = False
    scans_from = WORTH_COLUMNS
    has_fields = True
    buffer_size = 32 * KB

    def __init__(self, max_record_size: int | str) -> None:
        self._limit = byte_size("max_record_size", max_record_size)

    def gives_columns(self, scan: Scan) -> bool:
        return False

    async def read_batches(self, split: FileSplit, task: TaskContext) -> Batches[Any]:
        import msgpack

        # A list is allocated from its header alone, so a damaged header must not be believed.
        longest = min(self._limit, (codec_of(split.path) is None and split.length) or self._limit)
        unpacker = msgpack.Unpacker(
            strict_map_key=False, timestamp=3, max_buffer_size=0, max_array_len=longest, max_map_len=longest
        )

        projection = None if self.scan.fields is None else _Projection(self.scan.fields)
        projected = 0

        def unpack(data: bytes) -> tuple[list[Any], FileFormatError | None]:
            """The records up to the first damage, and the error for it."""
            nonlocal projection, projected
            if projection is not None:
                if (some := projection.records(data)) is not None:
                    return some, None
                data, projected, projection = bytes(projection.rest), projection.offset, None
            records: list[Any] = []
            try:
                unpacker.feed(data)
                records.extend(unpacker)
            except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
                problem = f"this is damaged, or is not MessagePack ({str(error) or type(error).__name__})"
                return records, malformed(split.path, projected + unpacker.tell(), problem)
            return records, None

        fed = since_record = 0
        async with aclosing(self.blocks(split)) as blocks:
            async for block in blocks:
                # In pieces no larger than the limit, so that a record past it spans one.
                for start in range(0, len(block), self._limit):
                    piece = block[start : start + self._limit]
                    records, damage = unpack(piece)
                    yield records
                    if damage:
                        raise damage
                    fed += len(piece)
                    since_record = 0 if records else since_record + len(piece)
                    if since_record >= self._limit:
                        raise too_large(split.path, fed - since_record, self._limit)
        records, damage = unpack(msgpack.packb(_PROBE))
        if records != [_PROBE]:
            raise damage or malformed(split.path, fed, "the file is truncated: it ends inside a record")


class MsgpackOutputFormat(OutputFormat[Any]):
    extension = ".msgpack"

    def encode(self, records: Sequence[Any]) -> bytes:
        import msgpack

        def pack(*, strict_types: bool) -> bytes:
            packer = msgpack.Packer(datetime=True, strict_types=strict_types)
            header = len(packer.pack_array_header(len(records)))
            return packer.pack(list(records))[header:]  # type: ignore[no-any-return]

        try:
            # The strict packer refuses every tuple, so what it takes needs no search for one as a key.
            with suppress(TypeError):
                return pack(strict_types=True)
            encoded = pack(strict_types=False)
            if any(issubclass(kind, tuple) for level in levels(records) for kind in level.key_kinds):
                raise TypeError("a tuple as a dict's key could not be read back")
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"MessagePack cannot hold a record ({error}). Convert it in a map first, or use "
                "save_as_pickle_file."
            ) from None
        return encoded
