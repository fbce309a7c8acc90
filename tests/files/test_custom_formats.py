import asyncio

import pytest

import aiordd
from aiordd.formats import FileInputFormat, InputFormat, OutputFormat


def letters(closed):
    class Letters(FileInputFormat):
        async def read(self, split, task):
            try:
                for byte in await split.file.read(split.start, split.end):
                    if byte == ord("!"):
                        raise KeyError("bang")
                    if byte == ord("?"):
                        await asyncio.Event().wait()
                    yield chr(byte)
            finally:
                closed.touch()

    return Letters()


async def test_a_file_input_format_needs_only_read(ctx, write, tmp_path):
    rdd = ctx.hadoop_file(write("a", "abcdef"), letters(tmp_path / "closed"), 3)
    assert await rdd.glom().collect() == [["a", "b"], ["c", "d"], ["e", "f"]]


async def test_a_reader_is_closed_on_error_and_on_an_early_stop(ctx, write, tmp_path):
    with pytest.raises(KeyError) as caught:
        await ctx.hadoop_file(write("loud", "a!"), letters(tmp_path / "after error")).collect()
    assert "loud" in caught.value.__notes__[-1]
    assert await ctx.hadoop_file(write("stuck", "a?"), letters(tmp_path / "after take")).take(1) == ["a"]
    async with asyncio.timeout(10):
        while len(list(tmp_path.glob("after *"))) < 2:
            await asyncio.sleep(0.01)


async def test_splits_of_any_kind(ctx, write):
    class Sizes(InputFormat):
        async def get_splits(self, files, min_partitions):
            return [file.size for file in files]

        async def read(self, split, task):
            yield split

    assert await ctx.hadoop_file([write("a", "x"), write("b", "xyz")], Sizes()).glom().collect() == [[1], [3]]
    with pytest.raises(TypeError, match="with_path"):
        await ctx.hadoop_file(write("a", "x"), Sizes(), with_path=True).collect()


async def test_an_output_format_with_a_header(ctx, tmp_path):
    class Report(OutputFormat):
        extension = ".md"

        async def write(self, batches):
            yield f"# {aiordd.TaskContext.get().partition_id}\n".encode()
            async for batch in batches:
                yield "".join(batch).encode()

    await ctx.parallelize("abcd", 2).save_as_hadoop_file(tmp_path, Report())
    assert (tmp_path / "part-00001.md").read_text() == "# 1\ncd"
