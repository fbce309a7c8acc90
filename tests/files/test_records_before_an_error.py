import bz2
import pickle
import random
import struct
import zlib

import msgpack
import pyarrow
import pyarrow.parquet
import pytest

from aiordd import FileChangedError, FileFormatError, TooManyErrorsError

ROWS = [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
TABLE = "a,b\n1,2\n3,4\n"
LONG = "x" * 200
LONE_SURROGATE = b"\x00\xdc"


async def check(rdd, good, error=FileFormatError):
    assert await rdd.take(len(good)) == good
    with pytest.raises(error):
        await rdd.take(len(good) + 1)


def cut_gzip(data):
    compressor = zlib.compressobj(wbits=31)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


def sequence_file(values, kind=b"Text", compressed=False):
    def text(name):
        return bytes([len(name) + 21]) + b"org.apache.hadoop.io." + name

    codec = b"\1\0" + text(b"compress.DefaultCodec") if compressed else b"\0\0"
    header = b"SEQ\6" + text(b"NullWritable") + text(kind) + codec + bytes(20)
    return header + b"".join(struct.pack(">ii", len(value), 0) + value for value in values)


PAIRS = [(None, "a"), (None, "b")]
CASES = {
    "text": ("text_file", "f", b"a\nb\nc\xff\nd\n", {}, ["a", "b"]),
    "text, CR": ("text_file", "f", b"a\rb\r\xff\rd", {}, ["a", "b"]),
    "text, delimiter": ("text_file", "f", b"a;;b;;;\xff;;", {"delimiter": ";;"}, ["a", "b"]),
    "text, UTF-16": (
        "text_file",
        "f",
        "a\nb\nc".encode("utf-16") + LONE_SURROGATE + b"\n\0",
        {"encoding": "utf-16"},
        ["a", "b"],
    ),
    "text, Shift JIS": ("text_file", "f", b"\x82\xa0\n\x82\xff\n", {"encoding": "shift_jis"}, ["あ"]),
    "text, too large": ("text_file", "f", f"a\n{LONG}\nb\n{LONG}x\n", {"max_record_size": 100}, ["a"]),
    "text, truncated": ("text_file", "f.gz", cut_gzip(b"a\rb\r"), {}, ["a", "b"]),
    "JSON": ("json_lines", "f", "1\n2\noops\n4\n", {}, [1, 2]),
    "JSON, undecodable": ("json_lines", "f", b'1\n2\n"\xff"\n', {}, [1, 2]),
    "CSV": ("csv_file", "f", TABLE + "5\n6,7\n", {}, ROWS),
    "CSV, undecodable": ("csv_file", "f", TABLE.encode() + b"5,\xff\n", {}, ROWS),
    "CSV, UTF-16": ("csv_file", "f", TABLE.encode("utf-16") + LONE_SURROGATE, {"encoding": "utf-16"}, ROWS),
    "CSV, too large": ("csv_file", "f", f"{TABLE}5,{LONG}\n", {"max_record_size": 100}, ROWS),
    "CSV, too large where a split ends": (
        "csv_file",
        "f",
        f"{TABLE}5,{LONG}\n",
        {"max_record_size": 100, "min_partitions": 2},
        ROWS,
    ),
    "CSV, truncated": ("csv_file", "f.gz", cut_gzip(TABLE.encode() + b"5,"), {}, ROWS),
    "CSV, bad row and open quote": ("csv_file", "f", TABLE + '5\n6,"7\n', {}, ROWS),
    "MessagePack": ("msgpack_file", "f", msgpack.packb(1) + msgpack.packb("b") + b"\xc1", {}, [1, "b"]),
    "SequenceFile": ("sequence_file", "f", sequence_file([b"\1a", b"\1b", b"\1\xff", b"\1d"]), {}, PAIRS),
    "SequenceFile, compressed": (
        "sequence_file",
        "f",
        sequence_file([zlib.compress(b"\1a"), zlib.compress(b"\1b"), b"oops"], compressed=True),
        {},
        PAIRS,
    ),
}


@pytest.mark.parametrize(("source", "name", "content", "options", "good"), CASES.values(), ids=CASES)
async def test_the_good_records_come_first(ctx, write, source, name, content, options, good):
    await check(getattr(ctx, source)(write(name, content), **options), good)


async def test_a_bad_line_after_many_blocks(ctx, write):
    good = list(range(30_000))
    await check(ctx.json_lines(write("f", "".join(f"{n}\n" for n in good) + "oops\n"), 1), good)


@pytest.mark.parametrize(
    ("source", "content", "good"),
    [("json_lines", "1\n?\n2\n?\n", [1, 2]), ("csv_file", "a,b\n1,2\n?\n3,4\n?\n", ROWS)],
)
async def test_only_bad_records_that_are_reached_count(ctx, write, source, content, good):
    read, path, rejected = getattr(ctx, source), write("f", content), []
    rdd = read(path, on_error=lambda line, _: rejected.append(line))
    assert (await rdd.take(1), rejected) == (good[:1], [])
    assert (await rdd.take(2), rejected) == (good, ["?"])
    await check(read(path, on_error="skip", max_errors=1), good, TooManyErrorsError)


async def test_a_long_csv_row_holds_back_no_rows(ctx, write):
    good = [{"a": "1", "b": "x" * 990_000}, *ROWS * 20_000]
    table = ("a,b\n" + "".join(f"{row['a']},{row['b']}\n" for row in good)).encode()
    assert await ctx.csv_file(write("f", table), 1, max_record_size=1_000_000).count() == len(good)
    await check(ctx.csv_file(write("f.gz", cut_gzip(table[:990_015]))), good[:3])


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (b"\x8c\x08builtins", b"\xff\x08builtins", FileFormatError),
        (b"builtins", b"not_here", ModuleNotFoundError),
    ],
)
async def test_pickles(ctx, tmp_path, old, new, error):
    assert old in pickle.dumps(len, 5)
    await ctx.parallelize([1, 2, len, 4], 1).save_as_pickle_file(tmp_path / "out", batch_size=1)
    (part,) = (tmp_path / "out").glob("part-*")
    part.write_bytes(part.read_bytes().replace(old, new))
    await check(ctx.pickle_file(part), [1, 2], error)


async def test_parquet(ctx, tmp_path):
    column = pyarrow.array([b"a", b"b", b"\xff", b"d"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"s": column}), tmp_path / "f")
    await check(ctx.parquet_file(tmp_path / "f"), [{"s": "a"}, {"s": "b"}])


async def test_a_bz2_file_that_lacks_its_end(ctx, write):
    data = random.Random(0).randbytes(100) * 3000
    rdd = ctx.binary_records(write("f.bz2", bz2.compress(data)[:-10]), 100)
    await check(rdd, [data[:100]] * 3000)


@pytest.mark.parametrize("source", ["text_file", "whole_text_files", "binary_files"])
@pytest.mark.parametrize("fault", [FileNotFoundError, FileChangedError])
async def test_packed_files_before_one_that_is_gone(ctx, write, tmp_path, source, fault):
    paths = [write(f"{n:03}", str(n)) for n in range(100)]
    rdd = getattr(ctx, source)(tmp_path, 1)
    good = await rdd.take(5)
    paths[5].unlink() if fault is FileNotFoundError else paths[5].write_text("?")
    await check(rdd, good, fault)
