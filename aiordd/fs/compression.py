"""Compression codecs, fed a block at a time.

fsspec's codecs wrap blocking files, and some end quietly on truncated input; the libraries'
incremental objects need no thread and say whether a stream was whole.
"""

import asyncio
import importlib
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

from aiordd.fs.file_errors import malformed
from aiordd.fs.filesystems import BUFFER_SIZE, KB, Blocks
from aiordd.fs.optional import optional_module

_GZIP = 16 + zlib.MAX_WBITS


class _Lz4Compressor:
    def __init__(self) -> None:
        self._frame = optional_module("lz4.frame", "lz4").LZ4FrameCompressor(content_checksum=True)
        self._header: bytes = self._frame.begin()

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._frame.compress(data))

    def flush(self) -> bytes:
        return self._header + bytes(self._frame.flush())


def _expand_zlib(stream: Any, data: bytes) -> Iterator[bytes]:
    while not stream.eof and (piece := stream.decompress(data, BUFFER_SIZE)):
        yield piece
        data = stream.unconsumed_tail


def _expand_buffered(stream: Any, data: bytes) -> Iterator[bytes]:
    # `needs_input` may be true while output is still held, which a truncated file would lose.
    while not stream.eof and ((piece := stream.decompress(data, BUFFER_SIZE)) or not stream.needs_input):
        yield piece
        data = b""


def _expand_at_once(stream: Any, data: bytes) -> Iterator[bytes]:
    whole = stream.decompress(data)
    return (whole[start : start + BUFFER_SIZE] for start in range(0, len(whole), BUFFER_SIZE))


class Codec(NamedTuple):
    name: str
    extensions: tuple[str, ...]
    hadoop_class: str | None
    compressor: Callable[[], Any]
    decompressor: Callable[[], Any]
    expand: Callable[[Any, bytes], Iterator[bytes]] = _expand_buffered
    # A codec that cannot limit its output is fed little at a time.
    feed_size: int = BUFFER_SIZE

    def compress(self, data: bytes) -> bytes:
        compressor = self.compressor()
        return bytes(compressor.compress(data) + compressor.flush())


CODECS = (
    Codec(
        "gzip",
        (".gz", ".gzip"),
        "GzipCodec",
        lambda: zlib.compressobj(wbits=_GZIP),
        lambda: zlib.decompressobj(_GZIP),
        _expand_zlib,
    ),
    Codec("deflate", (".deflate",), "DefaultCodec", zlib.compressobj, zlib.decompressobj, _expand_zlib),
    Codec(
        "bz2",
        (".bz2", ".bzip2"),
        "BZip2Codec",
        lambda: importlib.import_module("bz2").BZ2Compressor(),
        lambda: importlib.import_module("bz2").BZ2Decompressor(),
    ),
    Codec(
        "xz",
        (".xz",),
        None,
        lambda: importlib.import_module("lzma").LZMACompressor(),
        lambda: importlib.import_module("lzma").LZMADecompressor(importlib.import_module("lzma").FORMAT_XZ),
    ),
    Codec(
        "zstd",
        (".zst", ".zstd"),
        "ZStandardCodec",
        lambda: optional_module("zstandard", "zstd").ZstdCompressor(write_checksum=True).compressobj(),
        lambda: optional_module("zstandard", "zstd").ZstdDecompressor().decompressobj(),
        _expand_at_once,
        2 * KB,
    ),
    Codec(
        "lz4",
        (".lz4",),
        None,
        _Lz4Compressor,
        lambda: optional_module("lz4.frame", "lz4").LZ4FrameDecompressor(),
    ),
)
HADOOP_CODECS = "org.apache.hadoop.io.compress."

_BY_EXTENSION = {extension[1:]: codec for codec in CODECS for extension in codec.extensions}


def codec_of(path: str) -> Codec | None:
    """The codec that a path's extension calls for."""
    _, dot, extension = path.partition("::")[0].rstrip("/").rpartition(".")
    return _BY_EXTENSION.get(extension.lower()) if dot else None


def codec_named(name: str) -> Codec:
    """By name, extension or Hadoop class."""
    wanted = str(name).removeprefix(HADOOP_CODECS).lower()
    for codec in CODECS:
        if wanted in (codec.name, (codec.hadoop_class or codec.name).lower()):
            return codec
    if by_extension := _BY_EXTENSION.get(wanted.removeprefix(".")):
        return by_extension
    raise ValueError(f"compression must be one of {', '.join(codec.name for codec in CODECS)}, not {name!r}")


# How a file begins, by the extension that it should have. Text never begins so.
_SIGNATURE = re.compile(
    rb"(?P<gz>\x1f\x8b\x08)|(?P<bz2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zst>\x28\xb5\x2f\xfd)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<zip>PK\x03\x04)|(?P<parquet>PAR1\x15)|(?P<tar>.{257}ustar(?:\0|  \0))",
    re.DOTALL,
)
SIGNATURE_SIZE = 265


def refuse_packed(path: str, head: bytes) -> None:
    """Raises if a file that is wanted as text is an archive, or is still compressed. `head` is its start."""
    name, found = path.partition("::")[0].lower(), _SIGNATURE.match(head)
    if name.endswith(".snappy"):  # Two of the three layouts with this extension have no signature.
        problem = "this is compressed with Snappy, which is not read as text. Write it with gzip or zstd."
    elif found is None:
        return
    elif name.endswith(".tgz"):  # fsspec does not know this extension.
        problem = 'this is a tar archive. End its name with .tar.gz, and put "tar://**::" before its path.'
    elif (kind := found.lastgroup) in ("tar", "zip"):
        problem = f'this is a {kind} archive. To read the files in it, give the path "{kind}://**::{path}".'
    elif kind == "parquet":
        problem = "this is a Parquet file. Read it with parquet_file."
    elif codec_of(path):
        problem = f"this is compressed twice. Undo the outer compression, and end its name with .{kind}."
    else:
        problem = (
            f"this is {codec_named(str(kind)).name} data. To have it decompressed, end its name with .{kind}."
        )
    raise malformed(path, 0, problem)


class Decompressor:
    """Reads streams laid end to end. Damage of any kind is a ValueError."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._stream: Any = None
        self._started = False

    def feed(self, block: bytes) -> Iterator[bytes]:
        codec = self._codec
        try:
            for start in range(0, len(block), codec.feed_size):
                data = block[start : start + codec.feed_size]
                # Tape archives and xz pad between streams with zeros.
                while data := (data.lstrip(b"\0") if self._started and not self._stream else data):
                    self._started = True
                    self._stream = stream = self._stream or codec.decompressor()
                    yield from filter(None, codec.expand(stream, data))
                    data = b""
                    if stream.eof:
                        data, self._stream = stream.unused_data or b"", None
        except ImportError:
            raise
        except Exception as error:  # Each library has its own.
            raise ValueError(f"this is damaged, or is not {codec.name} data ({error})") from None

    def finish(self) -> None:
        if self._stream is not None:
            raise ValueError(f"the {self._codec.name} data is truncated")


async def decompressed(blocks: Blocks, codec: Codec, path: str) -> Blocks:
    decompressor = Decompressor(codec)
    offset = 0
    async with aclosing(blocks):
        async for block in blocks:
            try:
                for piece in decompressor.feed(block):
                    yield piece
                    await asyncio.sleep(0)  # One block may expand to many, with no record in them.
            except ValueError as error:
                raise malformed(path, offset, f"from here on, {error}") from None
            offset += len(block)
    try:
        decompressor.finish()
    except ValueError as error:
        raise malformed(path, offset, str(error)) from None
