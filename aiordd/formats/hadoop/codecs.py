"""The compression inside a SequenceFile."""

from collections.abc import Callable, Iterator
from functools import partial

from aiordd.formats.hadoop.writables import INT
from aiordd.fs.compression import HADOOP_CODECS, Codec, Decompressor, codec_named
from aiordd.fs.optional import optional_module


def expander(java_class: str) -> Callable[[bytes, int], Iterator[bytes]]:
    """A function from a compressed buffer and a size limit to the buffer's pieces."""
    name = java_class.removeprefix(HADOOP_CODECS)
    if name in ("SnappyCodec", "Lz4Codec"):
        return partial(_chunks, _snappy if name == "SnappyCodec" else _lz4)
    try:
        return partial(_stream, codec_named("deflate" if name == "DeflateCodec" else name))
    except ValueError:
        raise ValueError(f"the codec {java_class!r} cannot be read") from None


def _stream(codec: Codec, data: bytes, limit: int) -> Iterator[bytes]:
    decompressor = Decompressor(codec)
    yield from decompressor.feed(data)
    decompressor.finish()


def _chunks(expand: Callable[[bytes, int], bytes], data: bytes, limit: int) -> Iterator[bytes]:
    """Hadoop's own framing: a block's plain size, then sized chunks until there is that much."""
    position = 0
    while position < len(data):
        (remaining,) = INT.unpack_from(data, position)
        position += INT.size
        if not 0 <= remaining <= limit:
            raise ValueError(f"a block claims {remaining:,} bytes, which is past max_record_size")
        while remaining > 0:
            (size,) = INT.unpack_from(data, position)
            chunk = data[position + INT.size : position + INT.size + max(size, 0)]
            position += INT.size + len(chunk)
            try:
                piece = expand(chunk, min(remaining, 256 * len(chunk)))  # Neither codec expands further.
            except ImportError:
                raise
            except Exception as error:  # Each library has its own.
                raise ValueError(f"a compressed chunk is damaged ({error})") from None
            remaining -= len(piece)
            yield piece


def _snappy(chunk: bytes, limit: int) -> bytes:
    size = 0
    for place, byte in enumerate(chunk[:5]):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    if size > limit:
        raise ValueError("it is larger than its block")
    return bytes(optional_module("pyarrow", "Snappy").decompress(chunk, size, "snappy", asbytes=True))


def _lz4(chunk: bytes, limit: int) -> bytes:
    return bytes(optional_module("lz4.block", "lz4").decompress(chunk, uncompressed_size=limit))
