"""An error's note names its record's own file, or none, however far steps have read ahead."""

import asyncio
import re

import pytest


def check(line):
    return int(line)


def same(lines):
    return lines


async def later(line):
    return await asyncio.sleep(0.001, line)


async def check_later(line):
    return check(await later(line))


async def stream(lines):
    async for line in lines:
        yield line


OWN = {
    "async": lambda lines: lines.map(check_later),
    "unordered": lambda lines: lines.map(check_later, ordered=False),
    "threads": lambda lines: lines.map(check, on="threads"),
    "async in workers": lambda lines: lines.map(check_later, on="workers"),
    "retried": lambda lines: lines.map(check, retries=1),
    "before async": lambda lines: lines.map(check).map(later),
    "before batches": lambda lines: lines.map(check).map_batches(same, 7),
    "after async": lambda lines: lines.map(later).map(check),
    "after threads": lambda lines: lines.filter(bool, on="threads").map(check),
    "after async in workers": lambda lines: lines.map(later, on="workers").map(check),
    "far after": lambda lines: lines.map(later).map(str).map(later).map(check_later),
}
OWN_OR_NONE = {
    "after unordered": lambda lines: lines.map(later, ordered=False).map(check),
    "batches": lambda lines: lines.map_batches(lambda batch: list(map(check, batch)), 50, on="threads"),
    "after batches": lambda lines: lines.map_batches(later, 50).map(check),
    "after timed batches": lambda lines: lines.map_batches(same, 50, max_wait=9).map(check),
    "after a partition": lambda lines: lines.map_partitions(list).map(check_later),
    "after an async partition": lambda lines: lines.map_partitions(stream).map(check),
    "a partition in a thread": lambda lines: lines.map_partitions(lambda ls: map(check, [*ls]), on="threads"),
    "after glom": lambda lines: lines.glom().flat_map(later).map(check),
    "after pipe": lambda lines: lines.pipe("cat").map(check_later),
}


async def files_named(rdd):
    with pytest.raises(ValueError, match="bad") as failure:
        await rdd.collect()
    return re.findall(r"input file \S*/(\d+)", "\n".join(failure.value.__notes__))


@pytest.mark.parametrize("chain", [*OWN, *OWN_OR_NONE])
async def test_one_bad_record_among_many_small_files(ctx, tmp_path, chain):
    for number in range(70):
        (tmp_path / f"{number:02}").write_text("1\nbad\n3\n" if number == 13 else "1\n2\n3\n")
    steps = (OWN | OWN_OR_NONE)[chain]
    named = await files_named(steps(ctx.text_file(tmp_path)))
    assert named == ["13"] or (chain in OWN_OR_NONE and not named)
    assert ctx.jobs[-1].failure.input_file == (str(tmp_path / "13") if named else None)
    assert await files_named(steps(ctx.text_file(tmp_path / "13"))) == ["13"]
