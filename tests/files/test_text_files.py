import bz2
import gzip
import io
import lzma
import random
import re
import tarfile
import zipfile
import zlib

import lz4.frame
import pytest
import zstandard

import aiordd
from aiordd.formats import FileFormatError, TextInputFormat


async def at_every_size(context, path, buffer_sizes=(1, 2, 3, 64), **options):
    """The records, which must be the same however the file is cut."""
    size = path.stat().st_size
    rdds = []
    for split_size in range(1, size + 1):
        for buffer_size in buffer_sizes:
            lines = TextInputFormat(**options)
            lines.min_split_size, lines.buffer_size = split_size, buffer_size
            rdds.append(context.hadoop_file(path, lines, size))
    first, *others = [await rdd.collect() for rdd in rdds]
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize(
    ("content", "delimiter", "expected"),
    [
        (b"p\r\nq\r\nr\r\n", None, ["p", "q", "r"]),
        (b"p\rq\n\r\n\rr", None, ["p", "q", "", "", "r"]),
        (b"\n", None, [""]),
        (b"\xef\xbb\xbf", None, []),
        (b"\xef\xbb\xbf\na", None, ["", "a"]),
        ("\ufeffa\u2028b\x0cc\né".encode(), None, ["a\u2028b\x0cc", "é"]),
        (b"1<<<>2", "<<>", ["1<", "2"]),
        (b"a;;;b;;;;;c", ";;", ["a", ";b", "", ";c"]),
        (b"a\0b\0c\0", "\0", ["a", "b", "c"]),
    ],
)
async def test_known_lines_at_every_split_and_buffer_size(inline_ctx, write, content, delimiter, expected):
    assert await at_every_size(inline_ctx, write("a", content), delimiter=delimiter) == expected


@pytest.mark.parametrize("seed", range(20))
async def test_every_split_size_gives_the_same_lines(inline_ctx, write, seed):
    rng = random.Random(seed)
    delimiter = rng.choice([None, None, None, "é", "ab", "aba", "\n\n", "\r\n"])
    text = "".join(rng.choices(["a", "b", "é", "\n", "\r", "\r\n", delimiter or "\n"], k=14))
    expected = text.split(delimiter) if delimiter else re.split("\r\n|\r|\n", text)
    found = await at_every_size(inline_ctx, write("a", text), (rng.randint(1, 9),), delimiter=delimiter)
    assert found == (expected if expected[-1] else expected[:-1])


async def test_splits_follow_hadoop(ctx, write):
    rdd = ctx.text_file(write("a", "x\n" * 50), 3).map(lambda _: aiordd.TaskContext.get().input_file[1:])
    assert sorted(set(await rdd.collect())) == [(0, 33), (33, 33), (66, 34)]


async def test_large_input_uses_every_worker_and_small_input_one(ctx, write):
    lines = [f"line {n}" for n in range(200_000)]
    large = ctx.text_file(write("large", "\n".join(lines)))
    assert await large.get_num_partitions() == ctx.default_parallelism
    assert await large.collect() == lines
    assert await ctx.text_file(write("small", "a\nb\n")).get_num_partitions() == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig", "cp1252", "gb18030"])
async def test_encodings(inline_ctx, write, encoding):
    lines = ["café", "", "à la"] + (["\u0a0d\u010a"] if encoding != "cp1252" else [])
    assert (
        await at_every_size(
            inline_ctx, write("a", "\r\n".join(lines).encode(encoding)), (3,), encoding=encoding
        )
        == lines
    )


@pytest.mark.parametrize(
    ("encoding", "offset"), [("latin-1", 6), ("utf-16", 0), ("utf-16-le", 1), ("utf-16-be", 0)]
)
async def test_wrong_encoding_names_file_offset_and_option(ctx, write, encoding, offset):
    path = write("words.txt", "ab\ncafé\n".encode(encoding))
    with pytest.raises(FileFormatError, match=rf"words\.txt, byte {offset}: .*encoding="):
        await ctx.text_file(path).collect()


async def test_errors_replace(inline_ctx, write):
    assert await inline_ctx.text_file(write("a", b"caf\xe9\n"), errors="replace").collect() == ["caf\ufffd"]


COMPRESSORS = {
    "gz": gzip.compress,
    "GZ": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "deflate": zlib.compress,
    "zst": zstandard.compress,
    "lz4": lz4.frame.compress,
}


@pytest.mark.parametrize("extension", COMPRESSORS)
async def test_compressed_members_empty_truncated_and_damaged(inline_ctx, write, extension):
    compress = COMPRESSORS[extension]
    data = compress(b"a\n" * 100_000) + compress(b"") + compress(b"b\n")
    whole = inline_ctx.text_file(write(f"a.{extension}", data), 4)
    assert await whole.get_num_partitions() == 1
    assert await whole.collect() == ["a"] * 100_000 + ["b"]
    assert await inline_ctx.text_file(write(f"empty.{extension}", b"")).collect() == []
    for name, content in {"cut": data[:-3], "plain": b"this is plain text\n", "zeros": bytes(40)}.items():
        with pytest.raises(FileFormatError, match=rf"{name}\.{extension}, byte \d+: "):
            await inline_ctx.text_file(write(f"{name}.{extension}", content)).count()


@pytest.mark.parametrize("name", ["a", "a.gz"])
@pytest.mark.parametrize("length", [101, 500_000])
async def test_a_record_past_the_limit_is_refused(inline_ctx, write, name, length):
    content = b"y" * 100 + b"\n" + b"x" * length + b"\nz"
    path = write(name, gzip.compress(content) if name.endswith("gz") else content)
    with pytest.raises(FileFormatError, match=r"byte 101: .*max_record_size="):
        await inline_ctx.text_file(path, 1, max_record_size=100).count()
    assert await inline_ctx.text_file(path, max_record_size=length).count() == 3


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"errors": "shrug"},
        {"delimiter": ""},
        {"min_partitions": 0},
        {"x": 1},
    ],
)
async def test_bad_arguments_fail_where_they_are_written(inline_ctx, options):
    with pytest.raises((LookupError, ValueError, TypeError)):
        inline_ctx.text_file("a", **options)


async def test_a_piped_command_is_told_its_input_file(ctx, tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b c.txt"]
    for path in paths:
        path.write_text("line\n")
    command = ["sh", "-c", 'echo "$map_input_file|$mapreduce_map_input_file"']
    assert await ctx.text_file(paths).map(str).pipe(command).collect() == [f"{p}|{p}" for p in paths]


async def test_tasks_and_errors_name_the_input_file(ctx, tmp_path):
    path = tmp_path / "numbers.txt"
    path.write_text("1\ntwo\n")
    lines = ctx.text_file(path, 1)
    assert await lines.map(lambda _: aiordd.TaskContext.get().input_file).first() == (str(path), 0, 6)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        await lines.map(int).sum()
    assert f"input file {path}" in caught.value.__notes__[0]


TEXT_READERS = ["text_file", "json_lines", "csv_file", "whole_text_files"]


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return
    compression = {".gz": "gz", ".tgz": "gz", ".bz2": "bz2"}.get(path.suffix, "")
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz", "all.tgz", "all.tar.bz2"])
async def test_a_tar_archive_is_refused(ctx, tmp_path, reader, name):
    write_archive(tmp_path / name, {"a.txt": b"1\n2\n"})
    with pytest.raises(FileFormatError, match="tar archive"):
        await getattr(ctx, reader)(tmp_path / name, 4).collect()


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz", "all.tar.bz2", "all.zip"])
async def test_an_archive_is_refused_with_a_path_that_reads_it(ctx, write, tmp_path, reader, name):
    members = {"a.txt": b"1\n2\n", "inner/b.txt": b"1\n3\n"}
    write_archive(tmp_path / name, members)
    read = getattr(ctx, reader)
    with pytest.raises(FileFormatError, match=r"(tar|zip) archive") as refusal:
        await read(tmp_path / name, 1).collect()
    found = read(re.search(r'"(.*::.*)"', str(refusal.value))[1])
    plain = read([write(f"plain-{index}", content) for index, content in enumerate(members.values())])
    if reader == "whole_text_files":
        found, plain = found.values(), plain.values()
    assert await found.collect() == await plain.collect()


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("log", gzip.compress(b"1\n"), r"gzip data.*with \.gz"),
        ("log.txt", bz2.compress(b"1\n"), r"with \.bz2"),
        ("log", lzma.compress(b"1\n"), r"with \.xz"),
        ("log", zstandard.compress(b"1\n"), r"with \.zst"),
        ("log", lz4.frame.compress(b"1\n"), r"with \.lz4"),
        ("log.gz", gzip.compress(gzip.compress(b"1\n")), "compressed twice"),
        ("part-00000.snappy", b"\0\0\0\2\0\0\0\4\2\x041\n", "Snappy"),
        ("part-00000.snappy.parquet", b"PAR1\x15\x04\x15", "parquet_file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_compressed_bytes_are_not_taken_for_text(ctx, write, reader, encoding, name, content, advice):
    with pytest.raises(FileFormatError, match=advice):
        await getattr(ctx, reader)(write(name, content), encoding=encoding).collect()


@pytest.mark.parametrize("reader", TEXT_READERS[:3])
async def test_a_later_split_of_unnamed_gzip_names_the_cause_too(ctx, write, reader):
    path = write("log", gzip.compress(random.Random(1).randbytes(40_000)))
    later = getattr(ctx, reader)(path, 4).map_partitions_with_index(lambda i, rows: rows if i == 2 else [])
    with pytest.raises(FileFormatError, match="gzip data"):
        await later.collect()


async def test_text_that_resembles_a_signature_is_read(ctx, write):
    for text in ["PK,name", "BZh9", "PAR1", "x" * 257 + "ustar d"]:
        assert await ctx.text_file(write("near", text)).collect() == [text]


@pytest.mark.parametrize("folder", ["", "./"])
async def test_members_of_a_tar_archive_do_not_mix(ctx, tmp_path, folder):
    members = {f"{folder}{number}.txt": b"%d\n" % number * 3000 for number in range(200)}
    write_archive(tmp_path / "all.tar.gz", members)
    counts = await ctx.text_file(f"tar://**::{tmp_path}/all.tar.gz").count_by_value()
    assert counts == {str(number): 3000 for number in range(200)}
