import os
import sys

import pytest

from aiordd.formats import FileChangedError, FileFormatError, UnfinishedOutputError


@pytest.fixture
def tree(write, tmp_path):
    """Each file holds its own name."""
    names = [
        "a.txt",
        "b.txt",
        "c.log",
        "x[1].txt",
        "x1.txt",
        "a,b.txt",
        "a b.txt",
        "{a,b}.md",
        "d/e.txt",
        "d/f/g.txt",
    ]
    for name in [*names, "_SUCCESS", ".a.txt.crc", "_hidden/h.txt", "[y]/i.txt"]:
        write(name, name)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("x[1].txt", ["x[1].txt"]),
        ("a,b.txt", ["a,b.txt"]),
        ("a b.txt", ["a b.txt"]),
        ("{a,b}.md", ["{a,b}.md"]),
        ("x[0-9].txt", ["x1.txt"]),
        ("?.txt", ["a.txt", "b.txt"]),
        ("{a,c}.{txt,log}", ["a.txt", "c.log"]),
        ("{a,?}.txt", ["a.txt", "b.txt"]),
        ("{a,{b,d/e}}.txt", ["a.txt", "b.txt", "d/e.txt"]),
        pytest.param("{a" + ",none" * 60 + "}.txt", ["a.txt"], id="long"),
        ("*/*.txt", ["[y]/i.txt", "d/e.txt"]),
        ("[y]/*.txt", ["[y]/i.txt"]),
        ("d/**/*.txt", ["d/e.txt", "d/f/g.txt"]),
        ("d/**", ["d/e.txt", "d/f/g.txt"]),
        ("d/f/", ["d/f/g.txt"]),
        ("_SUCCESS", ["_SUCCESS"]),
        ("_h*", ["_hidden/h.txt"]),
    ],
)
async def test_names_and_patterns(inline_ctx, tree, pattern, expected):
    assert await inline_ctx.text_file(f"{tree}/{pattern}").collect() == expected


async def test_a_folder_is_read_without_its_hidden_files(ctx, write, tmp_path):
    for name in ("part-0", "_SUCCESS", ".part-0.crc"):
        write(name, name)
    assert await ctx.text_file(tmp_path, with_path=True).collect() == [(str(tmp_path / "part-0"), "part-0")]


async def test_lists_keep_their_order_and_relative_paths_their_folder(ctx, tree, monkeypatch):
    monkeypatch.chdir(tree)
    rdd = ctx.text_file(["b.txt", tree / "a.txt", f"file://{tree}/c.log"])
    monkeypatch.chdir("d")
    assert await rdd.collect() == ["b.txt", "a.txt", "c.log"]


async def test_subfolders_are_read_or_refused_but_never_skipped(inline_ctx, tree):
    with pytest.raises(IsADirectoryError, match="recursive=True"):
        await inline_ctx.text_file(tree / "d").collect()
    (tree / "d/f/loop").symlink_to(tree / "d")
    assert await inline_ctx.text_file(tree / "d", recursive=True).collect() == ["d/e.txt", "d/f/g.txt"]


@pytest.mark.parametrize("name", ["absent.txt", "*.absent", "absent/*"])
async def test_a_missing_path(ctx, tree, name, caplog):
    with pytest.raises(FileNotFoundError, match=r"absent.*ignore_missing"):
        await ctx.text_file([tree / "a.txt", tree / name]).collect()
    assert await ctx.text_file(tree / name, ignore_missing=True).get_num_partitions() == 0
    assert name in caplog.text


async def test_a_pipe_is_refused_rather_than_read_as_empty(inline_ctx, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or a device"):
        await inline_ctx.text_file(tmp_path / "pipe").count()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
async def test_a_file_with_no_size_is_refused_rather_than_read_as_empty(inline_ctx):
    with pytest.raises(OSError, match="data but no size"):
        await inline_ctx.text_file("/proc/self/limits").count()


async def test_empty_files(inline_ctx, write):
    path = write("empty", "")
    assert await inline_ctx.text_file(path).get_num_partitions() == 0
    assert await inline_ctx.text_file(path, ignore_empty_splits=False).glom().collect() == [[]]
    assert await inline_ctx.whole_text_files(path).collect() == [(str(path), "")]


async def test_many_small_files_are_packed_in_order(ctx, write, tmp_path):
    paths = [str(write(f"{n:04}", f"{n}\n")) for n in range(1000)]
    rdd = ctx.text_file(tmp_path, with_path=True)
    assert 2 <= await rdd.get_num_partitions() <= 10
    assert await rdd.collect() == [(path, str(n)) for n, path in enumerate(paths)]


# Tiny files and others are checked in different ways.
@pytest.mark.parametrize("times", [1, 5000])
async def test_an_appended_file_is_read_to_its_listed_size(ctx, write, times):
    path = write("log", "a\nb\n" * times)
    rdd = ctx.text_file(path, 3)
    await rdd.count()
    with path.open("a") as file:
        file.write("c\n")
    assert await rdd.collect() == ["a", "b"] * times


@pytest.mark.parametrize("times", [1, 5000])
@pytest.mark.parametrize("content", ["a\n", "x\ny\n", "x\ny\nz\n"])
async def test_a_rewritten_file_is_an_error(ctx, write, content, times):
    rdd = ctx.text_file(write("log", "a\nb\n" * times), 3)
    await rdd.count()
    write("log", content * times)
    with pytest.raises(FileChangedError, match="log was replaced"):
        await rdd.collect()


async def test_a_file_that_a_task_cannot_see(ctx, write):
    path = write("log", "a\n")
    rdd = ctx.text_file(path)
    await rdd.get_num_partitions()
    path.unlink()
    with pytest.raises(FileNotFoundError, match="every node must see the path"):
        await rdd.count()


@pytest.mark.parametrize("marker", ["_temporary/0/part-00001", "_COMMITTING"])
@pytest.mark.parametrize(
    ("file", "patterns"),
    [
        ("out/part-0", ["out", "out/part-*", "o*", "out/part-0", "out/part-1", "out/part-{0,1}", "*/part-0"]),
        ("out/a=1/b=2/0", ["out/a=1", "out/a=1/b=2/*", "out/a=1/b=2/0", "out/{a=1,a=2}/b=2/0"]),
    ],
)
async def test_unfinished_output_is_not_read_as_whole(inline_ctx, write, tmp_path, marker, file, patterns):
    write(file, "1")
    write(f"out/{marker}", "2")
    for pattern in patterns:
        with pytest.raises(UnfinishedOutputError, match="out is not whole"):
            await inline_ctx.json_lines(tmp_path / pattern, ignore_missing=True).collect()
    assert await inline_ctx.json_lines([write("out/notes", "3"), tmp_path / "out" / marker]).count() == 2
    write("out/_SUCCESS", "")
    assert await inline_ctx.json_lines(tmp_path / file).collect() == [1]


@pytest.mark.parametrize(("log", "kind"), [("_delta_log", "Delta Lake"), (".hoodie", "Hudi")])
async def test_a_table_with_a_log_is_refused(inline_ctx, write, tmp_path, log, kind):
    write("t/k=1/a", "{}")
    write("t/0.parquet", "{}")
    write(f"t/{log}/0.json", "1")
    folders = ["t", "t/k=1", "t/k=1/*", "t/k=*", "t/*/*", "t/**", "*/k=1", "*"]
    for pattern in [*folders, "t/k=1/a", "t/0.parquet", "t/{0,1}.parquet", "*/0.parquet"]:
        with pytest.raises(FileFormatError, match=f"{log}, so it is a {kind} table"):
            await inline_ctx.json_lines(tmp_path / pattern).collect()
    assert await inline_ctx.json_lines(tmp_path / f"t/{log}/*.json").collect() == [1]


async def test_a_delta_tables_files_under_random_prefixes_are_refused(inline_ctx, write, tmp_path):
    write("t/x7/part-00000-a.parquet", "1")
    assert await inline_ctx.json_lines(tmp_path / "t/x7").collect() == [1]
    write("t/_delta_log/0.json", "1")
    for pattern in ("t/x7", "t/x7/*.parquet", "t/x7/part-00000-a.parquet", "t/*/*"):
        with pytest.raises(FileFormatError, match="Delta Lake table"):
            await inline_ctx.json_lines(tmp_path / pattern).collect()


def stream_log(*names):
    return "\n".join(["v1", *(f'{{"path": "file:///moved/{name}", "action": "add"}}' for name in names)])


@pytest.mark.parametrize("folder", ["", "k=1/"])
async def test_a_spark_streams_log_says_which_parts_count(inline_ctx, write, tmp_path, caplog, folder):
    parts = [write(f"t/{folder}part-0000{n}-a.json", str(n)) for n in range(4)]
    write(f"t/{folder}put-here-by-hand.json", "9")
    write("t/_spark_metadata/7", stream_log("part-00000-a.json", "part-00002-a.json"))
    write("t/_spark_metadata/9.compact", stream_log("part-00000-a.json"))
    write("t/_spark_metadata/10", stream_log("part-00001-a.json"))
    write("t/_spark_metadata/.11.tmp", stream_log("part-00003-a.json"))
    for pattern in ("t", f"t/{folder}", f"t/{folder}*.json", "t/**", "*"):
        assert await inline_ctx.json_lines(tmp_path / pattern).collect() == [0, 1, 9]
    assert await inline_ctx.json_lines(parts).collect() == [0, 1]
    assert "does not list 2 parts" in caplog.text
    with pytest.raises(FileExistsError, match="Spark stream"):
        await inline_ctx.parallelize([{"v": 1}]).save_as_json_lines(tmp_path / "t" / folder, append=True)


@pytest.mark.parametrize("first", [None, "", "v2\n", 'v1\n{"pa', "v1\n[]"])
async def test_a_broken_stream_log_is_refused(inline_ctx, write, tmp_path, first):
    write("part-00000-a.json", "1")
    write("_spark_metadata/1", stream_log("part-00000-a.json"))
    if first is not None:
        write("_spark_metadata/0", first)
    with pytest.raises(FileFormatError, match="_spark_metadata/0 is missing or damaged"):
        await inline_ctx.json_lines(tmp_path).collect()


async def test_a_key_may_start_with_an_underscore(inline_ctx, write, tmp_path):
    write("_day=1/part-00000.jsonl", '{"v": 2}')
    for pattern in ("", "*", "_day=*", "**"):
        assert await inline_ctx.json_lines(tmp_path / pattern).collect() == [{"v": 2, "_day": 1}]
    with pytest.raises(FileExistsError, match="does not fit the layout"):
        await inline_ctx.parallelize([{"v": 3}]).save_as_json_lines(tmp_path, append=True)
    await inline_ctx.parallelize([{"v": 3}]).save_as_json_lines(tmp_path, overwrite=True)
    assert await inline_ctx.json_lines(tmp_path).collect() == [{"v": 3}]
