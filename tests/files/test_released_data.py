"""What the released version wrote must always open whole. See released/write_fixtures.py."""

import shutil
import subprocess
import sys
from operator import add
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "released"
ROWS = [{"id": n, "name": f"é{n}"} for n in range(4)]
TOTALS = [(f"key {n}", 3 * n + 12) for n in range(4)]
OUTPUTS = {
    "text": ("text_file", [row["name"] for row in ROWS]),
    "json_lines": ("json_lines", ROWS),
    "msgpack": ("msgpack_file", ROWS),
    "parquet": ("parquet_file", ROWS),
    "pickle": ("pickle_file", ROWS),
    "sequence": ("sequence_file", [(row["name"], row["id"]) for row in ROWS]),
}


def test_every_folder_is_read_here():
    folders = {path.parent.name for path in RELEASED.glob("*/_SUCCESS")}
    assert folders == {*OUTPUTS, "checkpoint_v1", "checkpoint_v1_classes", "pickle_classes"}


@pytest.mark.parametrize("folder", OUTPUTS)
async def test_saved_output(ctx, folder):
    source, records = OUTPUTS[folder]
    assert await getattr(ctx, source)(RELEASED / folder).collect() == records


async def test_a_version_1_checkpoint(ctx):
    opened = ctx.checkpoint_file(RELEASED / "checkpoint_v1")
    assert await opened.get_num_partitions() == 3
    assert sorted(await opened.collect()) == TOTALS
    assert await ctx.pickle_file(RELEASED / "checkpoint_v1").collect() == await opened.collect()


async def test_resume_refuses_version_1_and_its_advice_works(inline_ctx, tmp_path):
    old = shutil.copytree(RELEASED / "checkpoint_v1", tmp_path / "old")
    pairs = inline_ctx.range(12, num_slices=3).map(lambda n: (f"key {n % 4}", n))
    with pytest.raises(FileExistsError, match=r"version 1.*checkpoint_file"):
        await pairs.reduce_by_key(add, 3).checkpoint(old, resume=True)
    assert sorted(await inline_ctx.checkpoint_file(old).collect()) == TOTALS


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        ("checkpoint_file", "checkpoint_v1_classes"),
        ("pickle_file", "checkpoint_v1_classes"),
        ("pickle_file", "pickle_classes"),
    ],
)
async def test_records_of_a_class_saved_by_value(ctx, source, folder):
    read = getattr(ctx, source)(RELEASED / folder)
    assert await read.map(lambda point: (point.x, point.y)).collect() == [(n, -n) for n in range(4)]
    if sys.version_info[:2] == (3, 11):  # The methods were saved as its bytecode.
        points = await read.collect()
        assert points == [type(points[0])(n, -n) for n in range(4)]


SCRIPT = """
import asyncio, dataclasses, sys, aiordd
@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int
async def main():
    async with aiordd.Context(workers=1) as ctx:
        points = await ctx.checkpoint_file(sys.argv[1]).collect()
        assert points == [Point(n, -n) for n in range(4)]
asyncio.run(main())
"""


def test_a_script_gets_its_own_class_on_any_python(write):
    command = [sys.executable, write("job.py", SCRIPT), RELEASED / "checkpoint_v1_classes"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
